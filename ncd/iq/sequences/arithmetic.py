"""Exact arithmetic on terms, and their costs. A cost is an approximate description length in bits."""

import math
import operator
from collections.abc import Sequence
from fractions import Fraction

Number = int | Fraction
Terms = tuple[Number, ...]

MAX_TERMS, MAX_DIGITS = 40, 30
PRIMES = [n for n in range(2, 400) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1))]


def normalize_number(value: Number) -> Number:
    """Return `value` as an `int` if it is an integer, because `int` is many times faster than `Fraction`."""
    return value.numerator if value.denominator == 1 else value


def divide_exactly(dividend: Number, divisor: Number) -> Number:
    """Return `dividend / divisor` without rounding."""
    if type(dividend) is int and type(divisor) is int and dividend % divisor == 0:
        return dividend // divisor
    return normalize_number(Fraction(dividend, divisor))


def raise_to_power(base: Number, exponent: Number) -> Number:
    """Return `base ** exponent` exactly. Raise `ArithmeticError` unless `exponent` is a small integer."""
    if exponent.denominator != 1 or abs(exponent.numerator) > 12:
        raise ArithmeticError
    return normalize_number(Fraction(base) ** int(exponent))


def compute_signed_root(square: Number) -> Number | None:
    """Return the square root of `abs(square)` with the sign of `square`, or None if it is irrational."""
    root = Fraction(math.isqrt(abs(square.numerator)), math.isqrt(square.denominator))
    return normalize_number(root if square >= 0 else -root) if root * root == abs(square) else None


def compute_differences(terms: Sequence[Number]) -> Terms:
    """Return the differences between consecutive `terms`."""
    return tuple(map(operator.sub, terms[1:], terms))


def find_field_width(texts: Sequence[str]) -> int | None:
    """Return the zero-padded width in which the values of the integers `texts` reproduce them, or None if none does.

    A rule over the values of "0", "00" and "000" would describe other terms than those that were given.
    """
    width = min(map(len, texts))
    return width if width and all(f"{int(text):0{width}d}" == text for text in texts) else None


def count_bits(value: Number) -> float:
    """Return the cost of the single number `value`."""
    cost = 1.5 + 1.25 * math.log2(1 + abs(value.numerator)) + (value < 0)
    return cost if value.denominator == 1 else cost + 1 + 1.25 * math.log2(value.denominator)


def count_literal_bits(terms: Terms) -> float:
    """Return the cost of listing `terms` one by one."""
    return sum(map(count_bits, terms))


def count_baseline_bits(terms: Terms) -> float:
    """Return the cost of `terms` without a rule: listed literally or delta-encoded, whichever is cheaper."""
    return min(count_literal_bits(terms), count_bits(terms[0]) + count_literal_bits(compute_differences(terms)))
