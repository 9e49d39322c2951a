"""A depth-limited search that reduces a series repeatedly until a base rule matches it.

A rule's cost is approximately the number of bits that describe it, including its initial terms.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache, partial
from itertools import pairwise, product

from ncd.iq.sequences.arithmetic import (
    MAX_DIGITS,
    PRIMES,
    Number,
    Terms,
    compute_differences,
    count_bits,
    count_literal_bits,
    divide_exactly,
    normalize_number,
)
from ncd.iq.sequences.reductions import get_reductions

Rule = tuple[float, str]  # (cost, description)
Prediction = tuple[Number, float, str]  # (next term, cost of the rule, description of the rule)

MAX_DEPTH = 3
UNCONFIRMED_COST = 3.0  # added to a rule that the terms barely test, such as a cycle in which only one term repeats
_BEAM_WIDTH = 6  # predictions for a reduced series that are passed to the level above
_MAX_MAGNITUDE = 10 ** (2 * MAX_DIGITS)

_FIBONACCI = [0, 1]
while len(_FIBONACCI) < 30:
    _FIBONACCI.append(sum(_FIBONACCI[-2:]))

# (name, cost, terms, the start index that is cheapest)
_KNOWN_SEQUENCES: list[tuple[str, float, list[int], int]] = [
    ("primes", 4, PRIMES, 0),
    ("squares", 4, [n * n for n in range(-12, 40)], 13),
    ("cubes", 5, [n**3 for n in range(-8, 25)], 9),
    ("Fibonacci numbers", 6, _FIBONACCI, 1),
    ("composite numbers", 7, [n for n in range(4, 80) if n not in PRIMES], 0),
    ("factorials", 7, [math.factorial(n) for n in range(14)], 1),
    ("squares of primes", 8, [p * p for p in PRIMES[:20]], 0),
    ("powers n^n", 9, [n**n for n in range(1, 11)], 0),
    ("fourth powers", 8, [n**4 for n in range(14)], 1),
    ("digits of pi", 12, [int(digit) for digit in "314159265358979323846"], 0),
]
# (stride, cost, description)
_STRIDES = ((1, 0, ""), (-1, 2, "falling "), (2, 2.5, "every other of the "), (-2, 4.5, "every other of the falling "))


@cache
def _index_known_sequences() -> dict[Terms, list[tuple[list[int], float, str]]]:
    """Index slices of the known sequences by their first one and two differences, which a constant shift preserves."""
    index: dict[Terms, list[tuple[list[int], float, str]]] = {}
    for (name, cost, terms, origin), (stride, stride_cost, prefix) in product(_KNOWN_SEQUENCES, _STRIDES):
        for start in range(len(terms)):
            if len(sequence := terms[start::stride]) > 3:
                entry = (sequence, cost + stride_cost + 1.25 * math.log2(1 + abs(start - origin)), prefix + name)
                for count in (2, 3):
                    index.setdefault(compute_differences(sequence[:count]), []).append(entry)
    return index


def _predict_with_base_rules(terms: Terms) -> Iterator[Prediction]:
    """Match two or more `terms` against arithmetic and geometric progressions, cycles and known sequences."""
    first, count, steps = terms[0], len(terms), compute_differences(terms)
    if steps.count(step := steps[0]) == len(steps):
        if step:
            step_cost = count_bits(1 if step == first else max(step, -step))  # multiples need only one number
            yield terms[-1] + step, 1.5 + count_bits(first) + step_cost, f"{first} in steps of {step}"
        else:
            yield first, count_bits(first), f"always {first}"
        if count > 2 or not step:
            return
    if first and terms[1] and all(b * first == a * terms[1] for a, b in pairwise(terms[1:])):
        ratio = divide_exactly(terms[1], first)
        ratio_cost = min(count_bits(ratio), count_bits(divide_exactly(1, ratio)) + 1)
        cost = 2 + min(count_bits(first), count_bits(terms[-1]) + 1) + ratio_cost
        yield normalize_number(terms[-1] * ratio), cost, f"{first} times {ratio} at each step"
    for period in range(2, min(count, 5)):
        if terms[period:] == terms[:-period]:
            cost = 3 + count_literal_bits(terms[:period]) + UNCONFIRMED_COST * (count == period + 1)
            yield terms[-period], cost, f"the cycle {', '.join(map(str, terms[:period]))}"
            break
    for known, cost, name in _index_known_sequences().get(steps[:2], ()):
        if len(known) > count and compute_differences(known[:count]) == steps and (count > 2 or first == known[0]):
            shift = first - known[0]
            cost += (1 + count_bits(shift) if shift else 0) + UNCONFIRMED_COST * (count == 2)
            yield known[count] + shift, cost, f"{name} from {known[0]}" + (f" plus {shift}" if shift else "")


def _nest_description(outer: str, inner: str) -> str:
    """Define the r(n) of `outer` by `inner`, whose series a, r and s are renamed to r, s and t."""
    for old, new in ("st", "rs", "ar"):
        inner = inner.replace(f"{old}(n", f"{new}(n").replace(f"where {old} ", f"where {new} ")
    return f"a(n) = {outer}, where {inner if inner.startswith('r(n)') else f'r is {inner}'}"


def _predict_with_reductions(terms: Terms, depth: int) -> Iterator[Prediction]:
    are_integers = all(type(term) is int for term in terms)
    for reduction in get_reductions(depth == MAX_DEPTH):
        if len(terms) <= reduction.order:
            continue
        try:
            residuals, offset, scale = reduction.reduce_terms(terms)
        except ArithmeticError:
            continue
        if are_integers and reduction.scale and max(value.denominator for value in residuals) > 12:
            continue
        cost = reduction.cost + count_literal_bits(terms[: reduction.order])
        if not any(residuals):
            suffix = ", where r is 0" if reduction.scale else ""
            yield offset, cost, f"a(n) = {reduction.text.replace(' + r(n)', '')}{suffix}"
            continue
        cost += UNCONFIRMED_COST * (len(set(residuals)) == len(residuals) < 3)  # any two terms form a progression
        # Expensive reductions, and those that enlarge the numbers, are searched less deeply.
        has_grown = count_literal_bits(residuals) > count_literal_bits(terms[reduction.order :]) + 2
        inner_depth = 0 if has_grown else depth - 1 if reduction.cost <= 4 else min(depth - 1, 1)
        for value, inner_cost, text in predict_next(residuals, inner_depth):
            yield offset + scale * value, cost + inner_cost, _nest_description(reduction.text, text)


def _predict_interleaved(terms: Terms, depth: int) -> Iterator[Prediction]:
    for stride in (2, 3):
        if len(terms) >= 2 * stride:
            target, *others = (terms[(len(terms) + i) % stride :: stride] for i in range(stride))
            cost = 1 + stride + sum(find_cheapest_rule(other, depth - 1)[0] for other in others)
            for value, inner_cost, text in predict_next(target, depth - 1):
                yield value, cost + inner_cost, f"{stride} interleaved series, of which the blank's is {text}"


def _predict_reciprocals(terms: Terms, depth: int) -> Iterator[Prediction]:
    if all(terms) and any(term.denominator > 1 for term in terms):
        lcm = math.lcm(*(term.numerator for term in terms))
        for value, cost, text in predict_next(tuple(divide_exactly(lcm, term) for term in terms), depth - 1):
            if value:
                yield divide_exactly(lcm, value), count_bits(lcm) + cost, _nest_description(f"{lcm} / r(n)", text)


def generate_predictions(terms: Terms, depth: int) -> Iterator[Prediction]:
    """Yield every prediction for the term after `terms` that needs at most `depth` nested reductions."""
    if len(terms) == 1:
        yield terms[0], count_bits(terms[0]) + 1, f"always {terms[0]}"
        return
    yield from _predict_with_base_rules(terms)
    if depth > 0:
        yield from _predict_reciprocals(terms, depth)
    if depth > 0 and len(terms) > 2:
        yield from _predict_with_reductions(terms, depth)
    if depth > 1:
        yield from _predict_interleaved(terms, depth)


def collect_predictions(terms: Terms, predict: Callable[[Terms], Iterable[Prediction]]) -> dict[Number, Rule]:
    """Return the cheapest rule for each next term that `predict` yields for `terms`."""
    rules: dict[Number, Rule] = {}
    if all(abs(term.numerator) < _MAX_MAGNITUDE > term.denominator for term in terms):
        for value, cost, text in predict(tuple(map(normalize_number, terms))):
            if value not in rules or cost < rules[value][0]:
                rules[normalize_number(value)] = cost, text
    return rules


@lru_cache(maxsize=50_000)
def predict_next(terms: Terms, depth: int) -> list[Prediction]:
    """Return the cheapest predictions for the term after `terms`, sorted by cost, from a search to `depth`."""
    rules = collect_predictions(terms, partial(generate_predictions, depth=depth))
    return sorted(((value, *rule) for value, rule in rules.items()), key=lambda prediction: prediction[1])[:_BEAM_WIDTH]


def find_cheapest_rule(terms: Terms, depth: int) -> Rule:
    """Return the cheapest rule for `terms` from a search to `depth`, or their literal cost if that is lower."""
    literal_cost = count_literal_bits(terms)
    rules = ((cost, text) for _, cost, text in predict_next(terms, depth) if cost < literal_cost)
    return next(rules, (literal_cost, "free"))
