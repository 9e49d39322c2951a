"""Check symbolic panels against PGM's rules as the paper defines them, independently of the generator's code."""

SHAPE_FIELDS = ("position", "type", "size", "color")
LINE_FIELDS = ("type", "color")


def get_levels(panel, object_type, attribute):
    """Return the `attribute` level of each object of `object_type` in `panel`."""
    if attribute == "number":
        return [len(panel.shapes)]
    if object_type == "shape":
        return [shape[SHAPE_FIELDS.index(attribute)] for shape in panel.shapes]
    return [line[LINE_FIELDS.index(attribute)] for line in panel.lines]


def satisfies_relation(relation, rows, step):
    if relation in ("XOR", "OR", "AND"):
        return all({"XOR": a ^ b, "OR": a | b, "AND": a & b}[relation] == c for a, b, c in rows)
    if any(len(value) != 1 for row in rows for value in row):
        return False
    levels = [[min(value) for value in row] for row in rows]
    if relation == "progression":
        return all(b - a == c - b == step for a, b, c in levels)
    assert relation == "consistent_union"
    return len(set(levels[0])) == 3 and all(set(row) == set(levels[0]) for row in levels)


def find_satisfied_directions(relation, matrix, step=1):
    """Return the "rows" and "columns" of `matrix` (nine sets), omitting a direction that violates `relation`."""
    directions = {
        "rows": [matrix[0:3], matrix[3:6], matrix[6:9]],
        "columns": [matrix[0::3], matrix[1::3], matrix[2::3]],
    }
    return {name: rows for name, rows in directions.items() if satisfies_relation(relation, rows, step)}


def count_violations(panels, rules, skips_levels=False):
    """Return how many of `rules` each candidate violates. A rule is (object, attribute, relation), in any direction."""
    counts = [0] * 8
    for object_type, attribute, relation in rules:
        step = 2 if skips_levels and attribute in ("size", "color") else 1
        values = [set(get_levels(panel, object_type, attribute)) for panel in panels]
        for candidate in range(8):
            counts[candidate] += not find_satisfied_directions(relation, [*values[:8], values[8 + candidate]], step)
    return counts


def find_valid_candidates(panels, rules, skips_levels=False):
    return [candidate for candidate, count in enumerate(count_violations(panels, rules, skips_levels)) if not count]
