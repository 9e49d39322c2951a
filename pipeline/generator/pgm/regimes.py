"""PGM's eight regimes: what each excludes from training and requires of every test problem.

DeepMind did not publish its held-out lists, so the lists below are specific to this project.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from random import Random
from typing import Literal

from pipeline.generator.pgm.rules import (
    LEVELS,
    LINE_COLOR,
    LINE_TYPE,
    NUMBER,
    POSITION,
    RULE_COUNT_PROBABILITIES,
    SHAPE_COLOR,
    SHAPE_SIZE,
    SHAPE_TYPE,
    RuleSet,
    enumerate_rule_sets,
)

_ORDINAL_ATTRIBUTES = (SHAPE_SIZE, SHAPE_COLOR, LINE_COLOR)

_HELD_OUT_RULES = (
    "shape size XOR",
    "shape type progression",
    "shape color consistent_union",
    "shape number progression",
    "shape position OR",
    "line color AND",
    "line type XOR",
)
_HELD_OUT_ATTRIBUTE_PAIRS = (
    (LINE_COLOR, SHAPE_TYPE),
    (LINE_TYPE, POSITION),
    (NUMBER, SHAPE_SIZE),
    (SHAPE_COLOR, SHAPE_TYPE),
)
_HELD_OUT_RULE_PAIRS = (
    # Each of these is the complete rule set of a published test problem, so DeepMind held it out too.
    ("line color AND", "shape size consistent_union"),
    ("line color OR", "shape size OR"),
    ("line color OR", "shape type progression"),
    ("line color XOR", "shape position AND"),
    ("line color XOR", "shape type OR"),
    ("line color progression", "shape size OR"),
    ("line type XOR", "shape color XOR"),
    ("line type XOR", "shape size XOR"),
    ("line type consistent_union", "shape color progression"),
    ("line type consistent_union", "shape position OR"),
    ("line type consistent_union", "shape size OR"),
    ("shape color progression", "shape type OR"),
    ("shape number consistent_union", "shape size progression"),
    ("shape size AND", "shape type consistent_union"),
    # A minimal cover of the published test problems that have more rules and none of the pairs above.
    ("line color XOR", "shape type progression"),
    ("line type OR", "shape color consistent_union"),
    # A fixed random sample of the pairs absent from the available published training and validation problems.
    ("line color AND", "shape type OR"),
    ("line color OR", "shape size XOR"),
    ("line color XOR", "shape number consistent_union"),
    ("line color XOR", "shape number progression"),
    ("line color consistent_union", "shape position XOR"),
    ("line color consistent_union", "shape size OR"),
    ("line color progression", "shape type progression"),
    ("line type AND", "shape size OR"),
    ("line type AND", "shape size progression"),
    ("line type OR", "shape position OR"),
    ("line type OR", "shape size progression"),
    ("line type XOR", "shape color consistent_union"),
    ("line type XOR", "shape size AND"),
    ("line type consistent_union", "shape number consistent_union"),
    ("shape color AND", "shape size progression"),
    ("shape color XOR", "shape size consistent_union"),
    ("shape color consistent_union", "shape number consistent_union"),
    ("shape color progression", "shape position XOR"),
    ("shape color progression", "shape size OR"),
    ("shape color progression", "shape type XOR"),
    ("shape color progression", "shape type consistent_union"),
    ("shape number progression", "shape type progression"),
    ("shape size AND", "shape type progression"),
    ("shape size OR", "shape type consistent_union"),
)


@dataclass(frozen=True, eq=False)
class Regime:
    """The difference between the training and test distributions.

    Args:
        held_out: Combinations of rules or attributes. Training problems contain none, test problems at least one.
        level_partition: How the size and color levels are partitioned between training and test, if at all.
    """

    held_out: tuple[tuple[str, ...], ...] = ()
    level_partition: Literal["even_odd", "low_high"] | None = None

    def allows_rules(self, rules: RuleSet, is_test: bool) -> bool:
        """Return whether a problem can have `rules` in the test split (`is_test`) or in the other splits."""
        if self.level_partition:
            return any(rule.attribute in _ORDINAL_ATTRIBUTES for rule in rules)
        if not self.held_out:
            return True
        present = {*map(str, rules), *(rule.attribute for rule in rules)}
        return any(present.issuperset(combination) for combination in self.held_out) == is_test


REGIMES = {
    "neutral": Regime(),
    "interpolation": Regime(level_partition="even_odd"),
    "extrapolation": Regime(level_partition="low_high"),
    "attr.rel.pairs": Regime(_HELD_OUT_RULE_PAIRS),
    "attr.rels": Regime(tuple((rule,) for rule in _HELD_OUT_RULES)),
    "attrs.pairs": Regime(_HELD_OUT_ATTRIBUTE_PAIRS),
    "attrs.shape.color": Regime(((SHAPE_COLOR,),)),
    "attrs.line.type": Regime(((LINE_TYPE,),)),
}


@cache
def get_allowed_levels(regime: Regime, is_test: bool) -> Mapping[str, Sequence[int]]:
    """Return the levels that `regime` allows for each attribute, with or without a rule, given `is_test`."""
    allowed = {attribute: tuple(levels) for attribute, levels in LEVELS.items()}
    for attribute in _ORDINAL_ATTRIBUTES:
        levels = allowed[attribute]
        if regime.level_partition == "even_odd":
            allowed[attribute] = levels[1::2] if is_test else levels[::2]
        elif regime.level_partition == "low_high":
            allowed[attribute] = levels[len(levels) // 2 :] if is_test else levels[: len(levels) // 2]
    return allowed


@cache
def _build_rule_distribution(regime: Regime, is_test: bool) -> tuple[list[RuleSet], list[float]]:
    weights: dict[RuleSet, float] = {}
    for rule_count, probability in RULE_COUNT_PROBABILITIES.items():
        rule_sets = enumerate_rule_sets(rule_count)
        allowed = {rules: weight for rules, weight in rule_sets.items() if regime.allows_rules(rules, is_test)}
        if regime.held_out and not is_test:
            # As in the published files, holding out rules does not change the distribution of training rule counts.
            total = sum(allowed.values())
            allowed = {rules: probability * weight / total for rules, weight in allowed.items()}
        weights |= allowed
    return list(weights), list(accumulate(weights.values()))


def sample_rules(rng: Random, regime: Regime, is_test: bool) -> RuleSet:
    """Sample a rule set that `regime` allows given `is_test`, in random order."""
    rule_sets, cumulative_weights = _build_rule_distribution(regime, is_test)
    (rules,) = rng.choices(rule_sets, cum_weights=cumulative_weights)
    return tuple(rng.sample(rules, len(rules)))
