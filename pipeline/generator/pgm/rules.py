"""PGM's attributes and 29 rules: which rules can be combined, how often, and which values satisfy them."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations
from random import Random
from typing import NamedTuple

from pipeline.families import PGM

PROGRESSION, XOR, OR, AND, CONSISTENT_UNION = PGM.relations
_SET_OPERATORS = {XOR: operator.xor, OR: operator.or_, AND: operator.and_}

# An attribute is "<object> <name>", spelled as in the published annotations.
NUMBER, POSITION = "shape number", "shape position"
SHAPE_TYPE, SHAPE_SIZE, SHAPE_COLOR = "shape type", "shape size", "shape color"
LINE_TYPE, LINE_COLOR = "line type", "line color"

LEVELS = {  # `render` defines the appearance of each level
    NUMBER: range(10),
    POSITION: range(9),  # a 3x3 grid in row-major order
    SHAPE_TYPE: range(10),
    SHAPE_SIZE: range(9),
    SHAPE_COLOR: range(10),
    LINE_TYPE: range(6),
    LINE_COLOR: range(10),
}
MAX_SHAPES, MAX_LINES = len(LEVELS[POSITION]), len(LEVELS[LINE_TYPE])  # per panel


class Rule(NamedTuple):
    """A `relation` that holds for one `attribute` along the rows or the columns of the matrix."""

    attribute: str
    relation: str

    def __str__(self) -> str:
        return f"{self.attribute} {self.relation}"

    @property
    def triple(self) -> list[str]:
        """The object, attribute name and relation: the three columns that this rule sets in a rule matrix."""
        return str(self).split()


RuleSet = tuple[Rule, ...]
Value = set[int]  # an attribute's value in a panel: the set of its objects' levels

# Each attribute's relations, and its frequency among the published problems that have one rule.
_ATTRIBUTES = {
    SHAPE_SIZE: (PGM.relations, 0.14),
    SHAPE_TYPE: (PGM.relations, 0.11),
    SHAPE_COLOR: (PGM.relations, 0.10),
    NUMBER: ((PROGRESSION, CONSISTENT_UNION), 0.07),
    POSITION: ((XOR, OR, AND), 0.12),
    LINE_COLOR: (PGM.relations, 0.26),
    LINE_TYPE: ((XOR, OR, AND, CONSISTENT_UNION), 0.20),
}
RULE_WEIGHTS = {
    Rule(attribute, relation): frequency / len(relations)
    for attribute, (relations, frequency) in _ATTRIBUTES.items()
    for relation in relations
}
RULE_COUNT_PROBABILITIES = {1: 0.685, 2: 0.271, 3: 0.043, 4: 0.001}  # in the neutral regime


def _constrains_object_count(rule: Rule) -> bool:
    return rule.attribute in (NUMBER, LINE_TYPE, LINE_COLOR) or rule.relation in _SET_OPERATORS


def _are_compatible(first: Rule, second: Rule) -> bool:
    # No published problem has two rules with the same attribute name, or two that constrain one object's count.
    if first.triple[1] == second.triple[1]:
        return False
    return first.triple[0] != second.triple[0] or not all(map(_constrains_object_count, (first, second)))


@cache
def enumerate_rule_sets(rule_count: int) -> dict[RuleSet, float]:
    """Return every compatible set of `rule_count` rules, with its probability in the neutral regime."""
    compatible_pairs = {pair for pair in combinations(RULE_WEIGHTS, 2) if _are_compatible(*pair)}
    weights = {
        rules: math.prod(RULE_WEIGHTS[rule] for rule in rules)
        for rules in combinations(RULE_WEIGHTS, rule_count)
        if compatible_pairs.issuperset(combinations(rules, 2))
    }
    total = math.fsum(weights.values())
    return {rules: RULE_COUNT_PROBABILITIES[rule_count] * weight / total for rules, weight in weights.items()}


def sample_items[Item](rng: Random, items: Iterable[Item], count: int) -> list[Item]:
    """Sample `count` of `items` without replacement."""
    # Called about 50 times per problem, on lists so short that `Random.sample` takes three times as long.
    pool, random = list(items), rng.random
    return [pool.pop(int(random() * len(pool))) for _ in range(count)]


def _sample_subset(rng: Random, levels: Sequence[int]) -> Value:
    return set(sample_items(rng, levels, rng.randint(1, min(4, len(levels) // 2))))


def _sample_logical_row(rng: Random, rule: Rule, levels: Sequence[int]) -> list[Value]:
    while True:
        first = _sample_subset(rng, levels)
        second = _sample_subset(rng, levels) | {rng.choice(sorted(first))}
        third = _SET_OPERATORS[rule.relation](first, second)
        if third and (rule.attribute != LINE_COLOR or len(third) <= MAX_LINES):  # each color needs a line
            return [first, second, third]


def _sample_progression_row(rng: Random, rule: Rule, levels: Sequence[int]) -> list[Value]:
    # No published progression reaches its attribute's highest level.
    reachable = [level for level in levels if level != LEVELS[rule.attribute][-1]]
    start = rng.randrange(len(reachable) - 2)
    return [{level} for level in reachable[start : start + 3]]


def sample_matrix_values(rng: Random, rule: Rule, levels: Sequence[int]) -> list[Value]:
    """Sample nine values over `levels`, in row-major order, that satisfy `rule` along the rows or the columns."""
    if rule.relation == CONSISTENT_UNION:
        values = [{level} for level in sample_items(rng, levels, 3)]
        rows = [sample_items(rng, values, 3) for _ in range(3)]
    elif rule.relation == PROGRESSION:
        rows = [_sample_progression_row(rng, rule, levels) for _ in range(3)]
    else:
        rows = [_sample_logical_row(rng, rule, levels) for _ in range(3)]
    if rng.random() < 0.5:
        return [value for row in rows for value in row]
    return [value for column in zip(*rows, strict=True) for value in column]


def sample_incorrect_value(rng: Random, rule: Rule, levels: Sequence[int], matrix: list[Value]) -> Value:
    """Sample a value over `levels` that violates `rule` as the last element of `matrix`."""
    while True:
        if rule.relation == CONSISTENT_UNION:
            value = rng.choice(matrix)
        elif rule.relation == PROGRESSION:
            value = {rng.choice(levels)}
        else:
            value = _sample_subset(rng, levels)
        if value != matrix[-1]:  # if the context satisfies the rule in both directions, both imply this one answer
            return value
