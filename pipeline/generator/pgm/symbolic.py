"""Sample a symbolic PGM problem: its rules, the values that they determine, and distractors for other attributes."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from random import Random
from typing import NamedTuple

from pipeline.generator.pgm.regimes import Regime, get_allowed_levels, sample_rules
from pipeline.generator.pgm.rules import (
    LINE_COLOR,
    LINE_TYPE,
    MAX_LINES,
    MAX_SHAPES,
    NUMBER,
    POSITION,
    SHAPE_COLOR,
    SHAPE_SIZE,
    SHAPE_TYPE,
    RuleSet,
    Value,
    sample_incorrect_value,
    sample_items,
    sample_matrix_values,
)
from pipeline.problem import CANDIDATES, CONTEXT, PANELS

Shape = tuple[int, int, int, int]  # levels of position, type, size and color
Line = tuple[int, int]  # levels of type and color
RuleValues = Mapping[str, Sequence[Value]]  # for each attribute that has a rule, its value in each of the 16 panels
Levels = Mapping[str, Sequence[int]]  # the allowed levels of each attribute

_APPEARANCE_ATTRIBUTES = (SHAPE_TYPE, SHAPE_SIZE, SHAPE_COLOR)
_CONSTANT_PROBABILITY = 0.5  # that an attribute without a rule is constant across the panels
_CONSTANT_NUMBER_PROBABILITY = 0.7  # likewise for the shape count if a rule needs several shapes; published: 35 of 50
_NO_SHAPES_PROBABILITY = 0.03  # given that no rule applies to shapes


class Panel(NamedTuple):
    """The `shapes` and `lines` of one panel."""

    shapes: list[Shape]
    lines: list[Line]  # in rendering order


class SymbolicProblem(NamedTuple):
    """A problem before rendering: its `rules`, its `panels`, and the index of the correct candidate, `target`."""

    rules: RuleSet
    panels: list[Panel]  # eight context panels, then eight candidates
    target: int


def _sample_levels(rng: Random, attribute: str, counts: list[int], values: RuleValues, levels: Levels) -> list[int]:
    """Return a flat list with the `attribute` level of every object, given the object `counts` of the panels."""
    if attribute in values:
        sampled = []
        for value, count in zip(values[attribute], counts, strict=True):
            required = sample_items(rng, sorted(value), len(value))  # unshuffled, the lighter line is always on top
            sampled += required + rng.choices(required, k=count - len(required))
        return sampled
    if rng.random() < _CONSTANT_PROBABILITY:
        return [rng.choice(levels[attribute])] * sum(counts)
    return rng.choices(levels[attribute], k=sum(counts))


def _sample_unique_levels(
    rng: Random, attribute: str, counts: list[int], values: RuleValues, levels: Levels
) -> list[int]:
    """Sample like `_sample_levels` for shape positions and line types, which are unique within a panel."""
    sampled = []
    for panel_index, count in enumerate(counts):
        population = sorted(values[attribute][panel_index]) if attribute in values else levels[attribute]
        sampled += sample_items(rng, population, count)
    return sampled


def _group_by_panel[Item](objects: list[Item], counts: list[int]) -> list[list[Item]]:
    return [objects[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


def _sample_shape_counts(rng: Random, values: RuleValues) -> list[int]:
    if NUMBER in values:
        return [count for (count,) in values[NUMBER]]
    if POSITION in values:
        return [len(value) for value in values[POSITION]]
    appearance_values = [values[attribute] for attribute in _APPEARANCE_ATTRIBUTES if attribute in values]
    if not appearance_values:
        return [0] * PANELS if rng.random() < _NO_SHAPES_PROBABILITY else rng.choices(range(MAX_SHAPES + 1), k=PANELS)
    min_counts = [max(map(len, panel_values)) for panel_values in zip(*appearance_values, strict=True)]
    if rng.random() < (_CONSTANT_NUMBER_PROBABILITY if max(min_counts) > 1 else _CONSTANT_PROBABILITY):
        return [max(min_counts)] * PANELS
    return [rng.randint(min_count, MAX_SHAPES) for min_count in min_counts]


def _sample_shapes(rng: Random, values: RuleValues, levels: Levels) -> list[list[Shape]]:
    counts = _sample_shape_counts(rng, values)
    positions = _sample_unique_levels(rng, POSITION, counts, values, levels)
    appearances = [_sample_levels(rng, attribute, counts, values, levels) for attribute in _APPEARANCE_ATTRIBUTES]
    return _group_by_panel(list(zip(positions, *appearances, strict=True)), counts)


def _sample_lines(rng: Random, values: RuleValues, levels: Levels) -> list[list[Line]]:
    if LINE_TYPE not in values and LINE_COLOR not in values and rng.random() < _CONSTANT_PROBABILITY:
        values = {LINE_TYPE: [{rng.choice(levels[LINE_TYPE])}] * PANELS}
    if line_values := values.get(LINE_TYPE) or values.get(LINE_COLOR):
        counts = [len(value) for value in line_values]
    else:
        counts = rng.choices(range(1, MAX_LINES + 1), k=PANELS)
    types = _sample_unique_levels(rng, LINE_TYPE, counts, values, levels)
    colors = _sample_levels(rng, LINE_COLOR, counts, values, levels)
    return _group_by_panel(list(zip(types, colors, strict=True)), counts)


def _sample_violated_rules(rng: Random, rules: RuleSet) -> RuleSet:
    while True:
        if violated := tuple(rule for rule in rules if rng.random() < 0.5):
            return violated


def sample_problem(rng: Random, regime: Regime, is_test: bool) -> SymbolicProblem:
    """Sample a problem from the test (`is_test`) or training distribution of `regime`."""
    rules, levels = sample_rules(rng, regime, is_test), dict(get_allowed_levels(regime, is_test))
    if any(rule.triple[0] == "shape" and rule.attribute != NUMBER for rule in rules):
        levels[NUMBER] = levels[NUMBER][1:]  # a panel without shapes could not show that rule
    target = rng.randrange(CANDIDATES)
    violations = [() if index == target else _sample_violated_rules(rng, rules) for index in range(CANDIDATES)]
    values = {}
    for rule in rules:
        allowed = levels[rule.attribute]
        matrix = sample_matrix_values(rng, rule, allowed)
        values[rule.attribute] = matrix[:CONTEXT] + [
            sample_incorrect_value(rng, rule, allowed, matrix) if rule in violated else matrix[-1]
            for violated in violations
        ]
    panels = map(Panel, _sample_shapes(rng, values, levels), _sample_lines(rng, values, levels))
    return SymbolicProblem(rules, list(panels), target)
