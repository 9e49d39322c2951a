import random
from fractions import Fraction
from itertools import accumulate, cycle, islice

import pytest

from ncd.iq.parser import detect_kind, parse_question
from ncd.iq.question import Question
from ncd.iq.sequences import mdl
from ncd.iq.sequences.arithmetic import PRIMES

SERIES_PER_FAMILY = 300


def solve_stem(stem, *options):
    kind = detect_kind(stem, options)
    series = parse_question(Question("test", "1", kind, stem, options))
    return mdl.solve_misfit(series) if kind == "misfit" else mdl.solve_series(series)


def draw_step(rng):
    return rng.choice([-1, 1]) * rng.randint(1, rng.choice([6, 30]))


def make_constant_steps(rng, length):
    first, step = rng.randint(-20, 200), draw_step(rng)
    return [first + step * i for i in range(length)]


def make_alternating_steps(rng, length):
    steps = cycle([draw_step(rng), draw_step(rng)])
    return list(islice(accumulate(steps, initial=rng.randint(0, 100)), length))


def make_changing_steps(rng, length):
    first_step, change = draw_step(rng), rng.choice([-3, -2, -1, 1, 2, 3, 5])
    return list(accumulate((first_step + change * i for i in range(length - 1)), initial=rng.randint(0, 100)))


def make_ratios(rng, length):
    first, ratio = rng.randint(1, 30), rng.choice([2, 3, 4, 5, 10, 100, -2, -3])
    return [first * ratio**i for i in range(length)]


def make_ratios_with_offset(rng, length):
    offset = draw_step(rng)
    return [term + offset for term in make_ratios(rng, length)]


def make_squares(rng, length):
    first, stride, offset = rng.randint(0, 20), rng.randint(1, 3), rng.choice([0, 0, -1, 1, 2, 10])
    return [(first + stride * i) ** 2 + offset for i in range(length)]


def make_cubes(rng, length):
    first, offset = rng.randint(0, 10), rng.choice([0, 0, -1, 1])
    return [(first + i) ** 3 + offset for i in range(length)]


def make_sums(rng, length):
    terms = [rng.randint(1, 20), rng.randint(1, 20)]
    while len(terms) < length:
        terms.append(terms[-2] + terms[-1])
    return terms


def make_interleaved_steps(rng, length):
    pairs = zip(make_constant_steps(rng, length), make_constant_steps(rng, length), strict=True)
    return [term for pair in pairs for term in pair][:length]


# The fewest known terms that distinguish each family from the others. 2, 3, 5, 8 has both sums and changing steps.
MIN_KNOWN_TERMS = {
    make_constant_steps: 3,
    make_ratios: 3,
    make_alternating_steps: 4,
    make_squares: 4,
    make_changing_steps: 5,
    make_ratios_with_offset: 5,
    make_sums: 5,
    make_cubes: 6,
    make_interleaved_steps: 6,
}
# (function from an integer to a term's text, valid separators)
NOTATIONS = [
    (str, [", ", " ", "; ", " → ", " ... "]),
    (str, [", "]),
    ("{:,}".format, ["; "]),
    ("{} kg".format, [", ", " "]),
    (lambda n: f"{'-' * (n < 0)}{abs(n) // 10}.{abs(n) % 10}", [", ", " "]),
    (lambda n: str(Fraction(n, 7)), [", "]),
]


def draw_series(rng, make_terms, min_length):
    """Return the rising or falling terms of `make_terms`. Primes, as in 7, 11, 13, 17, have their own plain answer."""
    while True:
        terms = make_terms(rng, rng.randint(min_length, 9))[:: rng.choice([1, -1])]
        if sum(term not in PRIMES for term in terms) > 1:
            return terms


@pytest.mark.parametrize(("make_terms", "min_known_terms"), MIN_KNOWN_TERMS.items())
def test_textbook_series_has_plain_answer(make_terms, min_known_terms):
    rng = random.Random(0)
    for _ in range(SERIES_PER_FAMILY):
        terms = draw_series(rng, make_terms, min_known_terms + 1)
        format_term, separators = rng.choice(NOTATIONS)
        texts = list(map(format_term, terms))
        blank_index = rng.choice([-1, -1, 0, rng.randrange(len(terms)) if len(terms) > 7 else -1])
        expected, texts[blank_index] = texts[blank_index], rng.choice(["?", "__"])
        stem = rng.choice(["", "What is missing? ", "Q3. "]) + rng.choice(separators).join(texts)
        assert solve_stem(stem).text.replace(",", "") == expected.replace(",", ""), stem


@pytest.mark.parametrize("make_terms", [make_constant_steps, make_alternating_steps, make_ratios, make_squares])
def test_altered_term_of_textbook_series_is_misfit(make_terms):
    rng = random.Random(0)
    for _ in range(50):
        terms = draw_series(rng, make_terms, 7)
        index = rng.randrange(len(terms))
        terms[index] += rng.choice([-1, 1])
        stem = f"Which number is not part of the series: {', '.join(map(str, terms))}?"
        assert solve_stem(stem).text == str(terms[index]), stem


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        ("10, 100, 1000, 10000, ?", "100000"),
        ("30, 300, 3000, ?", "30000"),
        ("101, 1001, 10001, 100001, ?", "1000001"),
        ("36, 34, 30, 28, 24, 22, ?", "18"),
        ("46, 44, 40, 38, 34, 32, ?", "28"),
        ("983,034; 245,754; 61,434; 15,354; 3,834; ?; 234; 54; 9", "954"),
        ("5, ?, 15, ?, 25", "10, 20"),
        ("10, ?, 1000, ?, 100000", "100, 10000"),
        ("11, 13, 17, 19, 23, ?", "29"),
        ("3, 6, 18, 36, 108, ?", "216"),
        ("?, 2, 3, 6, 11, 20", "1"),
    ],
)
def test_plain_rule_takes_precedence(stem, expected):
    assert solve_stem(stem).text == expected


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        ("101, 1001, 10001, ?", "100001"),
        ("10, 200, 3000, 40000, ?", "500000"),
        ("11, 202, 3003, 40004, ?", "500005"),
        ("1.1, 1.01, 1.001, ?", "1.0001"),
    ],
)
def test_digit_rules_reproduce_typed_zeros(stem, expected):
    assert solve_stem(stem).text == expected
