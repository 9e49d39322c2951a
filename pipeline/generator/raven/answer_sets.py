"""Sample the candidates of I-RAVEN, RAVEN and RAVEN-FAIR, and assemble a symbolic problem.

I-RAVEN takes the Cartesian product of a few attribute values, so that all values are equally frequent. RAVEN and
RAVEN-FAIR derive each incorrect candidate from another candidate by mutating one attribute.
"""

import math
from collections.abc import Iterator
from functools import cache
from itertools import combinations, product
from random import Random
from typing import NamedTuple

from pipeline.families import RAVEN_FAIR_GENERATOR, RAVEN_GENERATOR
from pipeline.generator.raven.grammar import (
    COMPONENTS,
    ENTITY_ATTRIBUTES,
    Component,
    Layout,
    Panel,
    replace_level,
    sample_entities,
)
from pipeline.generator.raven.render import get_appearance_key
from pipeline.generator.raven.rules import (
    Arrangement,
    ComponentMatrix,
    get_start_levels,
    sample_arrangement,
    sample_component_matrix,
    sample_distinct_arrangements,
)
from pipeline.problem import CANDIDATES, CONTEXT


class SymbolicProblem(NamedTuple):
    """A problem before rendering: one of `matrices` per component of `configuration`, its `panels` and `target`."""

    configuration: str
    matrices: list[ComponentMatrix]
    panels: list[Panel]  # eight context panels, then eight candidates
    target: int


class _Axis(NamedTuple):
    """An attribute that the rules determine in the answer, so that changing it makes a candidate incorrect."""

    component_index: int
    attribute: str
    value_count: int


def _list_axes(matrices: list[ComponentMatrix]) -> list[_Axis]:
    """Return the axes of each of `matrices`, in the order Number, Position, entity attributes."""
    axes = []
    for index, (component, (layout_rule, *entity_rules), is_uniform, layouts) in enumerate(matrices):
        axes.append(_Axis(index, "Number", len(component.slots)))
        if layout_rule.attribute == "Position":
            axes.append(_Axis(index, "Position", math.comb(len(component.slots), len(layouts[-1]))))
        for rule in entity_rules:
            if rule.relation != "Constant" or is_uniform or layout_rule.preserves_entities:
                axes.append(_Axis(index, rule.attribute, len(component.get_levels(rule.attribute))))
    return [axis for axis in axes if axis.value_count > 1]


def _get_attribute_value(layout: Layout, attribute: str) -> object:
    if attribute == "Number":
        return len(layout)
    if attribute == "Position":
        return set(layout)
    field = ENTITY_ATTRIBUTES.index(attribute)
    return tuple(sorted(entity[field] for entity in layout.values()))


def _expand_layouts(
    rng: Random, component: Component, layouts: list[Layout], attribute: str, count: int, varies_position: bool
) -> list[Layout]:
    """Return `count` variants of each of `layouts` that differ in `attribute`, starting with the layout itself."""
    slot_count = len(component.slots)
    if attribute == "Number":
        (layout,) = layouts
        max_number = slot_count - 1 if varies_position else slot_count  # a full grid has only one arrangement
        numbers = rng.sample([number for number in range(1, max_number + 1) if number != len(layout)], count - 1)
        entities = list(layout.values()) * slot_count
        arrangements = [sample_arrangement(rng, slot_count, number) for number in numbers]
        return [layout, *(dict(zip(arrangement, entities, strict=False)) for arrangement in arrangements)]
    if attribute == "Position":
        return [
            dict(zip(arrangement, layout.values(), strict=True))
            for layout in layouts
            for arrangement in sample_distinct_arrangements(rng, slot_count, tuple(layout), count)
        ]
    field, levels = ENTITY_ATTRIBUTES.index(attribute), component.get_levels(attribute)

    def shift_levels(layout: Layout, shift: int) -> Layout:
        return {
            slot: replace_level(entity, field, levels[(entity[field] - levels[0] + shift) % len(levels)])
            for slot, entity in layout.items()
        }

    # Two shifts can give the same levels in a different order, as for {0, 3} among six sizes.
    shifts: dict[object, int] = {}
    for shift in (0, *rng.sample(range(1, len(levels)), len(levels) - 1)):
        shifts.setdefault(_get_attribute_value(shift_levels(layouts[0], shift), attribute), shift)
        if len(shifts) == count:
            break
    return [shift_levels(layout, shift) for layout in layouts for shift in shifts.values()]


def _sample_iraven_candidates(rng: Random, matrices: list[ComponentMatrix]) -> list[Panel]:
    """Return the product of values on up to three axes, answer first. Too few values give fewer than 8 panels."""
    axes = _list_axes(matrices)
    selected = rng.sample(axes, min(3, len(axes)))
    if [axis.attribute for axis in selected] == ["Number", "Position"]:
        selected.reverse()  # four arrangements always exist, but a 2x2 grid that is not full has only three counts
    counts = dict(zip(selected, {1: (8,), 2: (4, 2), 3: (2, 2, 2)}[len(selected)], strict=True))
    if any(count > axis.value_count for axis, count in counts.items()):
        return []
    variants = [[matrix.layouts[-1]] for matrix in matrices]
    for axis in axes:  # Number must be expanded first
        if axis in counts:
            index, attribute, _ = axis
            varies_position = any(other[:2] == (index, "Position") for other in counts)
            component = matrices[index].component
            variants[index] = _expand_layouts(rng, component, variants[index], attribute, counts[axis], varies_position)
    return list(product(*variants))


@cache
def _list_arrangements(slot_count: int, entity_count: int) -> tuple[Arrangement, ...]:
    return tuple(combinations(range(slot_count), entity_count))


def _pop_random_item[Item](rng: Random, items: list[Item]) -> Item:
    return items.pop(rng.randrange(len(items)))


def _iter_number_mutations(rng: Random, matrix: ComponentMatrix, layout: Layout) -> Iterator[Layout]:
    # All entities are resampled, as for the first panel of a row. A count can repeat, with another arrangement.
    component, slot_count = matrix.component, len(matrix.component.slots)
    levels = [*(get_start_levels(rule, component) for rule in matrix.rules[1:]), component.entity_levels[-1]]
    unused = [list(_list_arrangements(slot_count, count)) for count in range(1, slot_count + 1) if count != len(layout)]
    while unused := [arrangements for arrangements in unused if arrangements]:
        arrangement = _pop_random_item(rng, rng.choice(unused))
        yield dict(zip(arrangement, sample_entities(rng, levels, len(arrangement)), strict=True))


def _iter_position_mutations(rng: Random, component: Component, layout: Layout) -> Iterator[Layout]:
    unused = list(_list_arrangements(len(component.slots), len(layout)))
    unused.remove(tuple(sorted(layout)))
    while unused:
        yield dict(zip(rng.sample(_pop_random_item(rng, unused), len(layout)), layout.values(), strict=True))


def _iter_level_mutations(rng: Random, component: Component, layout: Layout, attribute: str) -> Iterator[Layout]:
    # Each entity takes its other levels in an independent random order.
    field, levels = ENTITY_ATTRIBUTES.index(attribute), component.get_levels(attribute)
    unused = {slot: [level for level in levels if level != entity[field]] for slot, entity in layout.items()}
    for _ in levels[1:]:
        yield {slot: replace_level(layout[slot], field, _pop_random_item(rng, unused[slot])) for slot in layout}


def _iter_mutations(rng: Random, matrices: list[ComponentMatrix], panel: Panel, axis: _Axis) -> Iterator[Panel]:
    """Yield `panel` with every other value on `axis`, in random order."""
    index = axis.component_index
    if axis.attribute == "Number":
        layouts = _iter_number_mutations(rng, matrices[index], panel[index])
    elif axis.attribute == "Position":
        layouts = _iter_position_mutations(rng, matrices[index].component, panel[index])
    else:
        layouts = _iter_level_mutations(rng, matrices[index].component, panel[index], axis.attribute)
    return ((*panel[:index], layout, *panel[index + 1 :]) for layout in layouts)


class _AnswerSet:
    """Accumulate distinct candidates in `panels`, starting with the answer."""

    def __init__(self, configuration: str, matrices: list[ComponentMatrix]) -> None:
        self.answer = tuple(matrix.layouts[-1] for matrix in matrices)
        self.axes = _list_axes(matrices)
        self.panels = [self.answer]
        self._configuration = configuration
        self._appearance_keys = {get_appearance_key(configuration, self.answer)}

    def add_candidate(self, panel: Panel) -> bool:
        """Add `panel` and return True, unless it renders like another candidate or satisfies the rules."""
        key = get_appearance_key(self._configuration, panel)
        if key in self._appearance_keys or all(  # a mutation can satisfy the rules, e.g. by swapping two sizes
            _get_attribute_value(panel[index], attribute) == _get_attribute_value(self.answer[index], attribute)
            for index, attribute, _ in self.axes
        ):
            return False
        self._appearance_keys.add(key)
        self.panels.append(panel)
        return True


def _sample_raven_candidates(rng: Random, configuration: str, matrices: list[ComponentMatrix]) -> list[Panel]:
    """Return the answer and seven mutations of it. Every configuration has at least nine mutations."""
    answer_set = _AnswerSet(configuration, matrices)
    iterators = [_iter_mutations(rng, matrices, answer_set.answer, axis) for axis in answer_set.axes]
    while len(answer_set.panels) < CANDIDATES:
        mutations = rng.choice(iterators)
        if (panel := next(mutations, None)) is None:
            iterators.remove(mutations)
        else:
            answer_set.add_candidate(panel)
    return answer_set.panels


def _sample_raven_fair_candidates(rng: Random, configuration: str, matrices: list[ComponentMatrix]) -> list[Panel]:
    """Return a tree of mutations rooted at the answer, in which no path mutates an attribute name twice."""
    answer_set = _AnswerSet(configuration, matrices)
    mutated_attributes: list[set[str]] = [set()]  # on the path to each candidate
    while len(answer_set.panels) < CANDIDATES:
        parent = rng.randrange(len(answer_set.panels))
        if axes := [axis for axis in answer_set.axes if axis.attribute not in mutated_attributes[parent]]:
            axis = rng.choice(axes)
            panel = next(_iter_mutations(rng, matrices, answer_set.panels[parent], axis), None)
            if panel is not None and answer_set.add_candidate(panel):  # a full grid has no Position mutation
                mutated_attributes.append(mutated_attributes[parent] | {axis.attribute})
    return answer_set.panels


def sample_problem(rng: Random, configuration: str, generator_name: str) -> SymbolicProblem:
    """Sample a problem in `configuration`, with the answer set of the data set `generator_name`."""
    # I-RAVEN's candidates are always sampled, so that a seed gives the same matrix in all three data sets.
    while True:
        matrices = [sample_component_matrix(rng, component) for component in COMPONENTS[configuration]]
        candidates = _sample_iraven_candidates(rng, matrices)
        if len({get_appearance_key(configuration, panel) for panel in candidates}) == CANDIDATES:
            break
    if generator_name == RAVEN_GENERATOR.name:
        candidates = _sample_raven_candidates(rng, configuration, matrices)
    elif generator_name == RAVEN_FAIR_GENERATOR.name:
        candidates = _sample_raven_fair_candidates(rng, configuration, matrices)
    order = rng.sample(range(CANDIDATES), CANDIDATES)
    context = [tuple(matrix.layouts[index] for matrix in matrices) for index in range(CONTEXT)]
    return SymbolicProblem(configuration, matrices, context + [candidates[index] for index in order], order.index(0))
