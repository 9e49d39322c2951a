"""Plain rules, such as constant steps or ratios. One that the known terms confirm takes precedence over the search.

The search compares thousands of rules by cost, and an unusual rule can match a plain series at a lower cost by chance.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ncd.iq.sequences.arithmetic import PRIMES, Number, Terms, compute_signed_root, divide_exactly, normalize_number


class _Recurrence(NamedTuple):
    """A rule in which each term is a function of the `order` terms before it, which `predict` takes in order."""

    order: int
    min_terms: int  # known terms that are needed to confirm it
    predict: Callable[..., Number]
    describe: Callable[..., str]  # takes the first `order` terms
    predict_backwards: Callable[..., Number] | None = None  # None if `predict` also holds for the reversed series
    interpolate: Callable[[Number, Number], Number | None] | None = None  # returns the term between two terms


def _get_adjacent_prime(first: Number, second: Number) -> Number:
    """Return the prime that follows the consecutive primes `first` and `second`, in their direction."""
    start, end = PRIMES.index(int(first)), PRIMES.index(int(second))
    if (PRIMES[start], PRIMES[end]) != (first, second) or abs(end - start) != 1 or not 0 < end < len(PRIMES) - 1:
        raise ValueError(f"{first} and {second} are not consecutive primes with a successor in PRIMES")
    return PRIMES[2 * end - start]


def _describe_step_ratio(a: Number, b: Number, c: Number) -> str:
    ratio = divide_exactly(c - b, b - a)
    return f"a(n) = {ratio} * a(n-1) + {b - ratio * a}"


_RECURRENCES = (  # of two that match, the earlier is used
    _Recurrence(1, 3, lambda a: a, lambda a: f"always {a}"),
    _Recurrence(
        2,
        3,
        lambda a, b: 2 * b - a,
        lambda a, b: f"{a} in steps of {b - a}",
        interpolate=lambda a, c: divide_exactly(a + c, 2),
    ),
    _Recurrence(
        2,
        3,
        lambda a, b: divide_exactly(b * b, a),
        lambda a, b: f"{a} times {divide_exactly(b, a)} at each step",
        interpolate=lambda a, c: compute_signed_root(a * max(c, -c)),
    ),
    _Recurrence(2, 4, _get_adjacent_prime, lambda a, b: f"{'falling ' * (b < a)}primes from {a}"),
    _Recurrence(2, 4, lambda a, b: a + b, lambda a, b: "a(n) = a(n-1) + a(n-2)", lambda a, b: a - b),
    _Recurrence(2, 4, lambda a, b: a - b, lambda a, b: "a(n) = a(n-2) - a(n-1)", lambda a, b: a + b),
    _Recurrence(
        3,
        4,
        lambda a, b, c: a + 3 * (c - b),
        lambda a, b, c: f"the steps start at {b - a} and change by {a - 2 * b + c}",
    ),
    _Recurrence(3, 4, lambda a, b, c: c + b - a, lambda a, b, c: f"the steps are {b - a} and {c - b} in turn"),
    _Recurrence(3, 4, lambda a, b, c: c + divide_exactly((c - b) ** 2, b - a), _describe_step_ratio),
    _Recurrence(
        3,
        5,
        lambda a, b, c: divide_exactly(c * b, a),
        lambda a, b, c: f"the ratios are {divide_exactly(b, a)} and {divide_exactly(c, b)} in turn",
    ),
    _Recurrence(
        3, 5, lambda a, b, c: a + b + c, lambda a, b, c: "a(n) = a(n-1) + a(n-2) + a(n-3)", lambda a, b, c: a - b - c
    ),
    _Recurrence(
        4,
        6,
        lambda a, b, c, d: 2 * c - a,
        lambda a, b, c, d: f"2 interleaved series, in steps of {c - a} and {d - b}",
    ),
    _Recurrence(
        4,
        6,
        lambda a, b, c, d: 4 * (b + d) - 6 * c - a,
        lambda *terms: f"the third differences are always {terms[3] - terms[0] - 3 * (terms[2] - terms[1])}",
    ),
)


def _fill_forwards(numbers: Sequence[Number | None], order: int, predict: Callable[..., Number]) -> list[Number | None]:
    """Return `numbers` with each blank filled that follows `order` terms. Raise `ValueError` on a mismatch."""
    filled = list(numbers)
    for index in range(order, len(filled)):
        if None not in (previous := filled[index - order : index]):
            filled[index] = normalize_number(predict(*previous))
            if numbers[index] not in (None, filled[index]):
                raise ValueError(f"expected {filled[index]} at index {index}, found {numbers[index]}")
    return filled


def find_plain_rule(numbers: Sequence[Number | None], extra_terms: int = 0) -> tuple[Terms, str] | None:
    """Return (a value for each None in `numbers`, description) of the first plain rule that matches, or None.

    A rule needs `extra_terms` more known terms than its minimum.
    """
    for order, min_terms, predict, describe, predict_backwards, interpolate in _RECURRENCES:
        if len(numbers) - numbers.count(None) >= min_terms + extra_terms:
            with suppress(ValueError, ZeroDivisionError):
                filled = _fill_forwards(numbers, order, predict)
                if interpolate and len(filled) > 4 and filled[1] is filled[3] is None:  # as in 5, ?, 15, ?, 25
                    filled[1] = None if filled[0] is None or filled[2] is None else interpolate(filled[0], filled[2])
                    filled = _fill_forwards(filled, order, predict)
                if None in filled:
                    filled = _fill_forwards(filled[::-1], order, predict_backwards or predict)[::-1]
                if None not in filled:
                    terms = tuple(value for value in filled if value is not None)
                    filling = tuple(term for term, number in zip(terms, numbers, strict=True) if number is None)
                    return filling, describe(*terms[:order])
    return None
