"""RAVEN's rules, and the sampling of a 3x3 matrix that satisfies them, one component at a time."""

from collections.abc import Sequence
from itertools import product
from random import Random
from typing import NamedTuple

from pipeline.generator.raven.grammar import Component, Layout, replace_level, sample_entities

Arrangement = tuple[int, ...]  # the indices of the occupied slots

_STEPS = {"Constant": (0,), "Progression": (-2, -1, 1, 2), "Arithmetic": (-1, 1), "Distribute_Three": (0,)}
_RULE_CHOICES = (  # (relation, attribute) pairs for the layout, type, size and color
    [pair for pair in product(_STEPS, ("Number", "Position")) if pair != ("Constant", "Number")],
    [(relation, "Type") for relation in _STEPS if relation != "Arithmetic"],
    [(relation, "Size") for relation in _STEPS],
    [(relation, "Color") for relation in _STEPS],
)


class Rule(NamedTuple):
    """A `relation`, parameterized by `step`, that holds for one `attribute` along the rows of the matrix."""

    relation: str
    attribute: str  # Constant on the layout has the attribute Position, and also fixes Number
    step: int  # the step of a Progression, or the sign of Arithmetic

    @property
    def preserves_entities(self) -> bool:
        """Whether this layout rule reuses the entities along a row instead of resampling them."""
        return self.attribute == "Position" and self.relation != "Arithmetic"

    @property
    def level_offset(self) -> int:
        """The difference between an Arithmetic operand and its level: sizes count from 1."""
        return 1 if self.attribute == "Size" else 0


class ComponentMatrix(NamedTuple):
    """The `rules` of one `component`, and its `layouts` across the 3x3 matrix."""

    component: Component
    rules: list[Rule]  # for the layout, type, size and color
    is_uniform: bool  # whether all entities of a layout are identical
    layouts: list[Layout]  # nine, in row-major order


def _is_satisfiable(rule: Rule, component: Component) -> bool:
    levels = component.get_levels(rule.attribute)
    if rule.relation == "Progression":
        return len(levels) > 2 * abs(rule.step)
    if rule.relation == "Arithmetic":
        return len(levels) > 1 and 2 * levels[0] + rule.level_offset <= levels[-1]
    return rule.relation == "Constant" or len(levels) >= 3


def _sample_rule(rng: Random, component: Component, choices: Sequence[tuple[str, str]]) -> Rule:
    while True:
        relation, attribute = rng.choice(choices)
        rule = Rule(relation, attribute, rng.choice(_STEPS[relation]))
        if _is_satisfiable(rule, component):
            return rule


def _sample_latin_square[Value](rng: Random, values: list[Value]) -> list[list[Value]]:
    shift = rng.choice((1, 2))
    return [[values[(column + row * shift) % 3] for column in range(3)] for row in range(3)]


def get_start_levels(rule: Rule, component: Component) -> range:
    """Return the levels or entity counts with which a row of `component` can start under `rule`."""
    levels, offset = component.get_levels(rule.attribute), rule.level_offset
    low, high = levels[0], levels[-1]
    if rule.relation == "Progression":
        return levels[: -2 * rule.step] if rule.step > 0 else levels[-2 * rule.step :]
    if rule.relation == "Arithmetic":
        return range(low, high - low - offset + 1) if rule.step > 0 else range(2 * low + offset, high + 1)
    return levels


def _sample_arithmetic_row(rng: Random, rule: Rule, component: Component) -> list[int]:
    levels, offset = component.get_levels(rule.attribute), rule.level_offset
    first = rng.choice(get_start_levels(rule, component))
    second = rng.randint(levels[0], levels[-1] - first - offset if rule.step > 0 else first - levels[0] - offset)
    return [first, second, first + rule.step * (second + offset)]


def _sample_level_rows(rng: Random, rule: Rule, component: Component) -> list[list[int]]:
    """Sample 3x3 levels or entity counts that satisfy `rule`, which must not be Constant."""
    if rule.relation == "Distribute_Three":
        return _sample_latin_square(rng, rng.sample(component.get_levels(rule.attribute), 3))
    if rule.relation == "Progression":
        starts = rng.choices(get_start_levels(rule, component), k=3)
        return [[start + column * rule.step for column in range(3)] for start in starts]
    while True:
        rows = [_sample_arithmetic_row(rng, rule, component) for _ in range(3)]
        if rows[0][1] or rows[1][1] or rule.level_offset:  # adding 0 in both complete rows leaves the sign ambiguous
            return rows


def sample_arrangement(rng: Random, slot_count: int, entity_count: int) -> Arrangement:
    """Sample `entity_count` distinct slot indices below `slot_count`."""
    return tuple(rng.sample(range(slot_count), entity_count))


def sample_distinct_arrangements(rng: Random, slot_count: int, first: Arrangement, count: int) -> list[Arrangement]:
    """Return `count` distinct arrangements of equal length over `slot_count` slots, starting with `first`."""
    arrangements = {frozenset(first): first}
    while len(arrangements) < count:
        arrangement = sample_arrangement(rng, slot_count, len(first))
        arrangements.setdefault(frozenset(arrangement), arrangement)
    return list(arrangements.values())


def _sample_set_arithmetic_row(rng: Random, slot_count: int, sign: int) -> list[Arrangement]:
    first = sample_arrangement(rng, slot_count, rng.randint(1 if sign > 0 else (slot_count + 1) // 2, slot_count - 1))
    while True:
        second = sample_arrangement(rng, slot_count, rng.randint(1, slot_count))
        third = set(first) | set(second) if sign > 0 else set(first) - set(second)
        if third and (sign < 0 or len(third) > len(first)):
            return [first, second, tuple(sorted(third))]


def _sample_arrangement_rows(rng: Random, rule: Rule, component: Component) -> list[list[Arrangement]]:
    """Sample 3x3 arrangements that satisfy `rule`. If it preserves entities, element i is the slot of entity i."""
    slot_count = len(component.slots)
    if rule.attribute == "Number":
        entity_counts = _sample_level_rows(rng, rule, component)
        return [[sample_arrangement(rng, slot_count, count) for count in row] for row in entity_counts]
    if rule.relation == "Arithmetic":
        return [_sample_set_arithmetic_row(rng, slot_count, rule.step) for _ in range(3)]
    if rule.relation == "Distribute_Three":
        first = sample_arrangement(rng, slot_count, rng.randint(1, slot_count - 1))
        return _sample_latin_square(rng, sample_distinct_arrangements(rng, slot_count, first, 3))
    starts = [sample_arrangement(rng, slot_count, rng.randint(1, slot_count - 2 * abs(rule.step))) for _ in range(3)]
    return [[tuple((slot + i * rule.step) % slot_count for slot in start) for i in range(3)] for start in starts]


def sample_component_matrix(rng: Random, component: Component) -> ComponentMatrix:
    """Sample four rules for `component`, and nine layouts that satisfy them."""
    rules = [_sample_rule(rng, component, choices) for choices in _RULE_CHOICES]
    is_uniform = len(component.slots) > 1 and rng.random() < 0.25
    levels_by_field = {
        field: _sample_level_rows(rng, rule, component)
        for field, rule in enumerate(rules[1:])
        if rule.relation != "Constant"
    }
    layouts = []
    for row, arrangements in enumerate(_sample_arrangement_rows(rng, rules[0], component)):
        if is_uniform:
            entities = sample_entities(rng, component.entity_levels, 1) * len(component.slots)
        else:
            entities = sample_entities(rng, component.entity_levels, len(arrangements[0]))
        for column, arrangement in enumerate(arrangements):
            if column and not is_uniform and not rules[0].preserves_entities:
                entities = sample_entities(rng, component.entity_levels, len(arrangement))
            for field, levels in levels_by_field.items():
                entities = [replace_level(entity, field, levels[row][column]) for entity in entities]
            layouts.append(dict(zip(arrangement, entities, strict=False)))
    return ComponentMatrix(component, rules, is_uniform, layouts)
