"""Check RAVEN's rules independently of the generator's logic, and parse pixels into symbolic panels."""

import itertools
from functools import cache

import numpy as np

from pipeline.generator.raven.dataset import encode_rule_matrix
from pipeline.generator.raven.grammar import COMPONENTS
from pipeline.generator.raven.render import draw_entity

RELATIONS = ("Constant", "Progression", "Arithmetic", "Distribute_Three")


def is_latin_square(rows):
    return all(len(set(line)) == 3 and set(line) == set(rows[0]) for line in (*rows, *zip(*rows, strict=True)))


def satisfies_scalar_relation(relation, rows):
    if relation == "Constant":
        return all(a == b == c for a, b, c in rows)
    if relation == "Progression":
        return any(all(b - a == c - b == step for a, b, c in rows) for step in (-2, -1, 1, 2))
    if relation == "Arithmetic":
        return any(all(a + sign * b == c for a, b, c in rows) for sign in (1, -1))
    return is_latin_square(rows)


def satisfies_set_relation(relation, rows, slot_count):
    if relation == "Progression":
        return any(
            all({(slot + step) % slot_count for slot in x} == y for a, b, c in rows for x, y in ((a, b), (b, c)))
            for step in (-2, -1, 1, 2)
        )
    if relation == "Arithmetic":
        return all(a | b == c for a, b, c in rows) or all(a - b == c for a, b, c in rows)
    return satisfies_scalar_relation(relation, rows)


def satisfies_rules(layouts, rules, slot_count, is_uniform):
    """Check nine `layouts` against `rules`, four rows of a rule matrix, which give no step or sign."""

    def map_rows(function):
        return [tuple(map(function, layouts[start : start + 3])) for start in (0, 3, 6)]

    layout_relation, *entity_relations = (RELATIONS[list(row[:4]).index(1)] for row in rules)
    has_position_rule = rules[0][5]
    if has_position_rule:
        if not satisfies_set_relation(layout_relation, map_rows(frozenset), slot_count):
            return False
    elif not satisfies_scalar_relation(layout_relation, map_rows(len)):
        return False
    preserves_entities = has_position_rule and layout_relation != "Arithmetic"
    for field, relation in enumerate(entity_relations):
        values = map_rows(lambda layout, field=field: tuple(sorted(entity[field] for entity in layout.values())))
        if relation == "Constant" and not is_uniform:
            if preserves_entities and not satisfies_scalar_relation(relation, values):
                return False
        elif any(len(set(value)) > 1 for row in values for value in row) or not satisfies_scalar_relation(
            relation, [tuple(value[0] + (field == 1) for value in row) for row in values]
        ):
            return False
    return True


def find_valid_candidates(configuration, panels, rules, is_uniform):
    def is_valid(candidate):
        for index, component in enumerate(COMPONENTS[configuration]):
            layouts = [panel[index] for panel in (*panels[:8], candidate)]
            if not satisfies_rules(layouts, rules[4 * index : 4 * index + 4], len(component.slots), is_uniform[index]):
                return False
        return True

    return [index for index, candidate in enumerate(panels[8:]) if is_valid(candidate)]


def compute_attribute_distances(candidates):
    """Return the pairwise Hamming distances `[8, 8]` of `candidates`, over five attributes per component."""

    def iter_attribute_values(panel):
        for layout in panel:
            yield from (len(layout), frozenset(layout))
            yield from (frozenset(entity[field] for entity in layout.values()) for field in range(3))

    hashes = np.array([[hash(value) for value in iter_attribute_values(panel)] for panel in candidates])
    return (hashes[:, None] != hashes).sum(axis=2)


def compute_vote_accuracy(distances, target):
    """Return the probability that the medoid under `distances`, with random tie-breaking, is `target`."""
    totals = distances.sum(axis=1)
    is_medoid = totals == totals.min()
    return is_medoid[target] / is_medoid.sum()


def flatten_inverted_crops(images, box):
    return 255 - images[:, *box].reshape(len(images), -1).astype(np.float32)


@cache
def render_templates(component, slot):
    entities = list(itertools.product(*component.entity_levels))
    extent, row, column = int(slot.side * 72) + 2, int(slot.row * 160), int(slot.column * 160)
    box = np.s_[max(row - extent, 0) : row + extent + 1, max(column - extent, 0) : column + extent + 1]
    images = np.full((len(entities), 160, 160), 255, np.uint8)
    for image, entity in zip(images, entities, strict=True):
        draw_entity(image, slot, entity)
    return entities, box, flatten_inverted_crops(images, box)


def parse_panels(configuration, pixels):
    """Return the symbolic panels nearest to `pixels` (`[N, 160, 160]`). `configuration` must have no overlap."""
    panels = [tuple({} for _ in COMPONENTS[configuration]) for _ in pixels]
    for component_index, component in enumerate(COMPONENTS[configuration]):
        for slot_index, slot in enumerate(component.slots):
            entities, box, templates = render_templates(component, slot)
            # Squared errors, relative to that of an empty slot.
            errors = (templates * templates).sum(1) - 2 * flatten_inverted_crops(pixels, box) @ templates.T
            for panel, error in zip(panels, errors, strict=True):
                if error.min() < 0:
                    panel[component_index][slot_index] = entities[error.argmin()]
    render_templates.cache_clear()
    return panels


def assert_only_target_is_valid(symbolic_problems):
    for problem in symbolic_problems:
        is_uniform = [matrix.is_uniform for matrix in problem.matrices]
        actual = find_valid_candidates(problem.configuration, problem.panels, encode_rule_matrix(problem), is_uniform)
        assert actual == [problem.target], (problem.configuration, actual, problem.target)
