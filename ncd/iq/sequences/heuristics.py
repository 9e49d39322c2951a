"""Evidence for an option when no rule is clear: a trait of all terms, their digit sums, or their smoothness."""

import math
from collections import Counter

from ncd.iq.sequences.arithmetic import Number, Terms, compute_differences, count_literal_bits
from ncd.iq.sequences.search import find_cheapest_rule

_DIVISORS = (2, 3, 4, 5, 7, 9, 11, 13)


def get_traits(number: Number) -> dict[str, float]:
    """Return the traits of an integer `number`, each with its information in bits among numbers of that size."""
    from sympy import integer_nthroot, isprime

    if type(number) is not int:
        return {}
    magnitude, text = abs(number), str(abs(number))
    digits, log_magnitude = list(map(int, text)), math.log2(magnitude + 2)
    traits = {f"has the digit sum {sum(digits)}": 3.5}
    for divisor in _DIVISORS:
        if number % divisor == 0:
            traits["is even" if divisor == 2 else f"is a multiple of {divisor}"] = math.log2(divisor)
        elif divisor < 10:
            name = "is odd" if divisor == 2 else f"leaves {number % divisor} when divided by {divisor}"
            traits[name] = 0.9 * math.log2(divisor)  # discounted for the cost of stating the remainder
    has_middle_product = len(digits) == 3 and digits[0] * digits[2] == digits[1]
    candidates = (
        ("is prime", isprime(number), math.log2(1 + log_magnitude)),
        ("is not prime", not isprime(number), 0.4),
        ("is a square", number >= 0 and integer_nthroot(magnitude, 2)[1], 1 + log_magnitude / 2),
        ("is a cube", integer_nthroot(magnitude, 3)[1], 1.5 + log_magnitude * 2 / 3),
        ("reads the same backwards", magnitude > 9 and text == text[::-1], 3.3),
        ("has a digit that is the sum of its others", magnitude > 99 and 2 * max(digits) == sum(digits), 2.5),
        ("has a middle digit that is the product of its others", has_middle_product, 4),
        (f"has the digits {''.join(sorted(text))}", magnitude > 99, 7),
    )
    return traits | {name: bits for name, is_present, bits in candidates if is_present}


def find_common_traits(terms: Terms) -> dict[str, float]:
    """Return the traits that all `terms` have, each with its total information in bits, in descending order."""
    rows = [get_traits(term) for term in terms]
    totals = {name: sum(row[name] for row in rows) for name in rows[0] if all(name in row for row in rows)}
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def _find_patterns(terms: Terms) -> dict[str, float]:
    patterns = {f"every term {trait}": bits for trait, bits in find_common_traits(terms).items()}
    if all(type(term) is int for term in terms) and sum(term < 10 for term in terms) < 2:
        digit_sums = tuple(sum(map(int, str(term).lstrip("-"))) for term in terms)
        cost, text = find_cheapest_rule(digit_sums, 0)
        if (saved_bits := count_literal_bits(digit_sums) - cost) > 0:
            patterns[f"the digit sums are {text}"] = saved_bits
    return patterns


def find_unique_pattern(candidates: list[Terms]) -> tuple[float, str, Terms] | None:
    """Return (saved bits, description, series) of the best pattern that only one series in `candidates` has."""
    patterns = [(saved_bits, text, terms) for terms in candidates for text, saved_bits in _find_patterns(terms).items()]
    counts = Counter(text for _, text, _ in patterns)
    return max((pattern for pattern in patterns if counts[pattern[1]] == 1), default=None)


def _compute_curvature(values: Terms) -> float:
    """Return the mean absolute second difference of `values` on a signed logarithmic scale."""
    logs = [math.asinh(max(-1e300, min(value, 1e300))) for value in values]  # a prediction can overflow a float
    return sum(abs(a - 2 * b + c) for a, b, c in zip(logs, logs[1:], logs[2:], strict=False)) / max(len(logs) - 2, 1)


def compute_roughness(terms: Terms) -> float:
    """Return how unevenly `terms` and their differences grow. Its minimum solves half of MAIQ's tuning split."""
    return _compute_curvature(terms) + _compute_curvature(compute_differences(terms))
