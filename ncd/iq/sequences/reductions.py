"""Reductions of a series a(n) to a simpler residual series r(n), from which the next term of a(n) follows."""

import math
import operator
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from ncd.iq.sequences.arithmetic import (
    MAX_TERMS,
    PRIMES,
    Number,
    Terms,
    compute_signed_root,
    count_bits,
    divide_exactly,
    raise_to_power,
)

Formula = Callable[..., Number]


class Reduction(NamedTuple):
    """a(n) = `offset` + `scale` * r(n). Both are functions of the 1-based n and `order` earlier terms, latest first."""

    text: str
    cost: float
    order: int
    offset: Formula | None = None
    scale: Formula | None = None

    def reduce_terms(self, terms: Terms) -> tuple[Terms, Number, Number]:
        """Return (r, next offset, next scale) for `terms`. Raise `ArithmeticError` if a formula is undefined."""
        residuals: list[Number] = []
        for i in range(self.order, len(terms) + 1):
            previous = terms[i - self.order : i][::-1]
            offset = self.offset(i + 1, *previous) if self.offset else 0
            scale = self.scale(i + 1, *previous) if self.scale else 1
            if i < len(terms):
                residuals.append(divide_exactly(terms[i] - offset, scale) if self.scale else terms[i] - offset)
        return tuple(residuals), offset, scale


def _get_digits(value: Number) -> list[int]:
    if value.denominator != 1 or value < 0:
        raise ArithmeticError
    return [int(digit) for digit in str(int(value))]


def _compute_root(square: Number) -> Number:
    if (root := compute_signed_root(square)) is None:
        raise ArithmeticError
    return root


_A, _B, _C = "a(n-1)", "a(n-2)", "a(n-3)"

# (text, cost, order, formula), tried as the offset. The common formulas are also tried as the scale.
_COMMON_FORMULAS: list[tuple[str, float, int, Formula]] = [
    (f"{_A} + {_B}", 3, 2, lambda n, a, b: a + b),
    (f"{_A} * {_B}", 4, 2, lambda n, a, b: a * b),
    (f"{_A} - {_B}", 5, 2, lambda n, a, b: a - b),
    (f"{_B} - {_A}", 5, 2, lambda n, a, b: b - a),
    (_B, 4, 2, lambda n, a, b: b),
    (f"{_A} + {_B} + {_C}", 4.5, 3, lambda n, a, b, c: a + b + c),
    (f"{_A}^2", 5, 1, lambda n, a: a * a),
    (f"{_B} / {_A}", 6, 2, lambda n, a, b: divide_exactly(b, a)),
    (f"{_A} / {_B}", 6, 2, lambda n, a, b: divide_exactly(a, b)),
]
_RARE_FORMULAS: list[tuple[str, float, int, Formula]] = [
    (f"the root of {_A}", 6, 1, lambda n, a: _compute_root(a)),
    (f"({_A} + 1)^2", 8, 1, lambda n, a: (a + 1) ** 2),
    (f"({_A} - 1)^2", 8, 1, lambda n, a: (a - 1) ** 2),
    (f"{_A}^3", 7, 1, lambda n, a: a**3),
    (f"{_A}^2 + {_A}", 7.5, 1, lambda n, a: a * a + a),
    (f"{_A}^2 - {_A}", 7.5, 1, lambda n, a: a * a - a),
    (f"{_B}^{_A}", 8, 2, lambda n, a, b: raise_to_power(b, a)),
    (f"{_A}^{_B}", 8, 2, lambda n, a, b: raise_to_power(a, b)),
    (f"({_A} + 1) * ({_B} + 1)", 8, 2, lambda n, a, b: (a + 1) * (b + 1)),
    (f"({_A} - 1) * ({_B} - 1)", 8, 2, lambda n, a, b: (a - 1) * (b - 1)),
    (f"the distance between {_A} and {_B}", 7, 2, lambda n, a, b: max(a - b, b - a)),
    (f"({_A} - {_B})^2", 7, 2, lambda n, a, b: (a - b) ** 2),
    (f"({_A} + {_B})^2", 7.5, 2, lambda n, a, b: (a + b) ** 2),
    (f"{_A}^2 + {_B}^2", 8, 2, lambda n, a, b: a * a + b * b),
    (f"{_A}^2 - {_B}^2", 8, 2, lambda n, a, b: a * a - b * b),
    (f"-{_A} - {_B}", 6, 2, lambda n, a, b: -a - b),
    (f"{_B} * {_C}", 8, 3, lambda n, a, b, c: b * c),
    (f"{_A} * {_B} * {_C}", 8, 3, lambda n, a, b, c: a * b * c),
    (f"{_A} * {_B} + {_C}", 9, 3, lambda n, a, b, c: a * b + c),
    (f"{_A} * ({_B} + {_C})", 9, 3, lambda n, a, b, c: a * (b + c)),
    (f"{_A} + {_B} + {_C} + a(n-4)", 7, 4, lambda n, a, b, c, d: a + b + c + d),
    (f"{_A} + its digit sum", 7, 1, lambda n, a: a + sum(_get_digits(a))),
    (f"{_A} - its digit sum", 8, 1, lambda n, a: a - sum(_get_digits(a))),
    (f"{_A} + its digit product", 9, 1, lambda n, a: a + math.prod(_get_digits(a))),
    (f"the digit product of {_A}", 8, 1, lambda n, a: math.prod(_get_digits(a))),
    (f"the last digit of {_A} times the rest of it", 9, 1, lambda n, a: _get_digits(a)[-1] * (a // 10)),
    (f"the digit sums of {_A} and {_B}", 9, 2, lambda n, a, b: sum(_get_digits(a) + _get_digits(b))),
    (f"{_A} reversed", 8, 1, lambda n, a: int("".join(map(str, _get_digits(a)[::-1])))),
    (f"the last digit of {_A} + {_B}", 7, 2, lambda n, a, b: _get_digits(a + b)[-1]),
    (f"the last digit of {_A} * {_B}", 7, 2, lambda n, a, b: _get_digits(a * b)[-1]),
]
_QUADRATIC_FORMULAS: list[tuple[str, float, Formula]] = [
    (f"{_A}^2", 6, lambda a, b: a * a),
    (f"{_B}^2", 6, lambda a, b: b * b),
    (f"{_A} * {_B}", 6, lambda a, b: a * b),
]
_HALF = Fraction(1, 2)
_WEIGHT_COSTS: dict[Number, float] = {1: 0, -1: 1, 2: 1.5, 3: 2.5, -2: 3, 4: 3.5, _HALF: 3, 5: 4.5, -3: 4, -4: 5}


def _make_linear_formula(*weights: Number) -> Formula:
    return lambda n, *previous: sum(map(operator.mul, weights, previous))


def _add_linear_terms(quadratic: Formula, p: Number, q: Number) -> Formula:
    return lambda n, a, b: quadratic(a, b) + p * a + q * b


def _make_lookup_formula(table: list[Number]) -> Formula:
    return lambda n: table[n]


def _generate_index_tables() -> Iterator[tuple[str, float, list[Number]]]:
    """Yield (text, cost, value for each n) of the functions of n that are tried as the offset and as the scale."""
    indices = range(MAX_TERMS + 4)
    for shift in range(-1, 4):
        text, cost = f"(n{shift:+d})" if shift else "n", 1.2 * abs(shift)
        yield text, 4 + cost, [n + shift for n in indices]
        yield f"{text}^2", 5.5 + cost, [(n + shift) ** 2 for n in indices]
        yield f"{text}^3", 6 + cost, [(n + shift) ** 3 for n in indices]
        for base in (2, 3):
            yield f"{base}^{text}", 4 + base + cost, [base ** max(n + shift, 0) for n in indices]
    for shift in (-1, 1):
        yield f"(2n{shift:+d})", 6.5, [2 * n + shift for n in indices]
    yield "prime(n)", 7, [1, *PRIMES]
    yield "prime(n+1)", 8.5, [*PRIMES]
    yield "n!", 8, [math.factorial(n) for n in indices]
    yield "n^n", 8.5, [n**n for n in indices]
    yield "(-1)^n", 4, [(-1) ** n for n in indices]


def _generate_multiplier_reductions(first: Number, step: Number) -> Iterator[Reduction]:
    """Yield reductions for a multiplier that starts at `first` and changes by `step`, as in *1 - 2, *2 - 3, *3 - 4."""

    def multiply_term(n: int, a: Number) -> Number:
        return (first + step * (n - 2)) * a

    text, cost = f"({first}, {first + step}, {first + 2 * step}, ...)", count_bits(first) + count_bits(step) - 1
    yield Reduction(f"{text} * {_A} + r(n)", cost, 1, multiply_term)
    yield Reduction(f"{text} * ({_A} + r(n))", cost + 1, 1, multiply_term, lambda n, a: multiply_term(n, 1))


def _generate_common_reductions(exhaustive: bool) -> Iterator[Reduction]:
    yield Reduction(f"{_A} + r(n)", 1.5, 1, offset=lambda n, a: a)
    yield Reduction(f"{_A} * r(n)", 2, 1, scale=lambda n, a: a)
    yield Reduction(f"r(n) - {_A}", 4, 1, offset=lambda n, a: -a)
    yield Reduction("(-1)^n * r(n)", 4, 0, scale=lambda n: (-1) ** n)
    yield Reduction("1/2 * r(n)", 4, 0, scale=lambda n: _HALF)
    yield Reduction("2 * r(n)", 4, 0, scale=lambda n: 2)
    for p in (2, 3, 4, 5, -2, _HALF, 6, 7, -3, 10, 3 * _HALF, -_HALF) if exhaustive else (2, 3):
        yield Reduction(f"{p} * {_A} + r(n)", 1.5 + count_bits(p), 1, offset=partial(lambda p, n, a: p * a, p))
    for text, cost, order, formula in (*_COMMON_FORMULAS, *_RARE_FORMULAS) if exhaustive else _COMMON_FORMULAS[:2]:
        yield Reduction(f"{text} + r(n)", cost, order, offset=formula)


def _generate_rare_reductions() -> Iterator[Reduction]:
    firsts_by_step: dict[Number, Terms] = {1: (1, 2, 3, 4, 5), -1: (4, 5, 6, 7), 2: (1, 2, 3), _HALF: (_HALF, 1)}
    for step, firsts in firsts_by_step.items():
        for first in firsts:
            yield from _generate_multiplier_reductions(first, step)
    yield Reduction(f"r(n) / {_A}", 6, 1, scale=lambda n, a: divide_exactly(1, a))
    yield Reduction(f"the digit sum of {_A} * r(n)", 8, 1, scale=lambda n, a: sum(_get_digits(a)))
    for text, cost, order, formula in _COMMON_FORMULAS:
        yield Reduction(f"({text}) * r(n)", cost + 1.5, order, scale=formula)
    for k in (-2, -1, 1, 2, 3):
        yield Reduction(f"{_A} * r(n) {k:+d}", 4 + count_bits(k), 1, partial(lambda k, n, a: k, k), lambda n, a: a)
        yield Reduction(f"({_A} {k:+d}) * r(n)", 4 + count_bits(k), 1, scale=partial(lambda k, n, a: a + k, k))
    for sign, symbol in ((1, "+"), (-1, "-")):
        yield Reduction(f"{_B} * r(n) {symbol} {_A}", 7, 2, _make_linear_formula(sign, 0), lambda n, a, b: b)
        yield Reduction(f"{_A} * r(n) {symbol} {_B}", 7, 2, _make_linear_formula(0, sign), lambda n, a, b: a)
    for p, p_cost in _WEIGHT_COSTS.items():
        for q, q_cost in _WEIGHT_COSTS.items():
            if 1 < p_cost + q_cost <= 6.5:
                yield Reduction(f"{p} * {_A} + {q} * {_B} + r(n)", 4 + p_cost + q_cost, 2, _make_linear_formula(p, q))
        for text, cost, quadratic in _QUADRATIC_FORMULAS if p_cost <= 3 else ():
            yield Reduction(f"{text} + {p} * {_A} + r(n)", cost + p_cost, 2, _add_linear_terms(quadratic, p, 0))
            yield Reduction(f"{text} + {p} * {_B} + r(n)", cost + p_cost, 2, _add_linear_terms(quadratic, 0, p))
    for signs in product((1, 0, -1), (1, 0, -1), (1, -1)):
        text = " + ".join(f"{sign} * {term}" for sign, term in zip(signs, (_A, _B, _C), strict=True) if sign)
        yield Reduction(f"{text} + r(n)", 7 + (-1 in signs), 3, _make_linear_formula(*signs))
    for text, cost, table in _generate_index_tables():
        yield Reduction(f"{text} + r(n)", cost + 0.5, 0, offset=_make_lookup_formula(table))
        if all(table[1:]):
            reciprocals = [divide_exactly(1, value or 1) for value in table]
            yield Reduction(f"{text} * r(n)", cost, 0, scale=_make_lookup_formula(table))
            yield Reduction(f"r(n) / {text}", cost, 0, scale=_make_lookup_formula(reciprocals))


@cache
def get_reductions(exhaustive: bool) -> list[Reduction]:
    """Return all reductions if `exhaustive`, and otherwise the few that are tried at every depth of the search."""
    return [*_generate_common_reductions(exhaustive), *(_generate_rare_reductions() if exhaustive else ())]
