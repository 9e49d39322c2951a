"""Rule families that decompose a complete series: into groups, fractions, powers, factors or digits."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache, lru_cache, partial
from itertools import accumulate, batched, chain, combinations, groupby, islice, pairwise, product

from ncd.iq.sequences.arithmetic import (
    PRIMES,
    Number,
    Terms,
    count_bits,
    count_literal_bits,
    divide_exactly,
    find_field_width,
    normalize_number,
    raise_to_power,
)
from ncd.iq.sequences.search import (
    MAX_DEPTH,
    UNCONFIRMED_COST,
    Prediction,
    Rule,
    collect_predictions,
    find_cheapest_rule,
    generate_predictions,
    predict_next,
)

_Operator = Callable[[Number, Number], Number]
_Combiner = Callable[[Terms], Number]  # combines the leading terms x, y and z of a group into one number
_PairPrediction = tuple[Number, Number, float, str]  # (next term of each of two series, cost, description)

_MAX_POWER_TERMS = 22  # in a series such as 1^1, 2^2, 3^3
_MAX_DECOMPOSITIONS = 16  # alternatives that are tried for unreducing fractions, or for splitting digits
_OPERATORS: dict[str, _Operator] = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": divide_exactly}
# (text, (last term, combined value) -> k, (k, combined value) -> last term)
_GROUP_FORMS: list[tuple[str, _Operator, _Operator]] = [
    ("{} + k", operator.sub, operator.add),
    ("k - {}", operator.add, operator.sub),
    ("{} * k", divide_exactly, operator.mul),
    ("k / {}", operator.mul, divide_exactly),
]
_RARE_COMBINERS: dict[str, _Combiner] = {  # only for the first two terms of a triple
    "(x^2 + y^2)": lambda g: g[0] ** 2 + g[1] ** 2,
    "(x^2 + y)": lambda g: g[0] ** 2 + g[1],
    "(x + y)^2": lambda g: (g[0] + g[1]) ** 2,
    "(x - y)^2": lambda g: (g[0] - g[1]) ** 2,
    "x^y": lambda g: raise_to_power(g[0], g[1]),
    "(x + 2y)": lambda g: g[0] + 2 * g[1],
    "(x - 2y)": lambda g: g[0] - 2 * g[1],
}


def _extend_combiner(combine: _Combiner, operation: _Operator, index: int) -> _Combiner:
    return lambda group: operation(combine(group), group[index])


def _build_combiners(term_count: int) -> dict[str, _Combiner]:
    if term_count == 1:
        return {"x": operator.itemgetter(0)}
    combiners = {
        f"({text} {symbol} {'xyz'[term_count - 1]})": _extend_combiner(combine, operation, term_count - 1)
        for text, combine in _build_combiners(term_count - 1).items()
        for symbol, operation in _OPERATORS.items()
    }
    if term_count == 2:
        combiners |= {"(y - x)": lambda g: g[1] - g[0], "(y / x)": lambda g: divide_exactly(g[1], g[0])}
    return combiners


def _predict_groups(terms: Terms) -> Iterator[Prediction]:
    """Match `terms` as groups of two to four, in which the last term is a function of the others."""
    for size in (2, 3, 4):
        if len(terms) % size != size - 1 or len(terms) < 2 * size - 1:
            continue
        *groups, last_group = batched(terms, size)
        input_cost = 4 + sum(find_cheapest_rule(terms[i::size], 1)[0] for i in range(size - 1))
        common, rare = _build_combiners(size - 1), _RARE_COMBINERS if size == 3 else {}
        for (name, combine), (form, solve_k, solve_last) in product((common | rare).items(), _GROUP_FORMS):
            with suppress(ArithmeticError):
                k_values = tuple(solve_k(group[-1], combine(group)) for group in groups)
                for k, cost, text in predict_next(k_values, 1 if size == 2 else 0):
                    description = f"in groups of {size}, the last is {form.format(name)}, where k is {text}"
                    form_cost = math.log2(len(common)) + 3 * (name in rare) + UNCONFIRMED_COST * (len(groups) == 1)
                    yield solve_last(k, combine(last_group)), input_cost + cost + form_cost, description


def predict_pairs(first: Terms, second: Terms, depth: int) -> Iterator[_PairPrediction]:
    """Predict `first` and `second` to `depth`: independently, by their difference or sum, or interleaved."""
    first_predictions = predict_next(first, depth)
    for (x, x_cost, x_text), (y, y_cost, y_text) in product(first_predictions, predict_next(second, depth)):
        yield x, y, x_cost + y_cost, f"{x_text}; and {y_text}"
    for name, sign in (("difference", -1), ("sum", 1)):
        combined = predict_next(tuple(b + sign * a for a, b in zip(first, second, strict=True)), min(depth, 1))
        for (x, x_cost, x_text), (y, y_cost, y_text) in product(first_predictions, combined):
            yield x, y - sign * x, 3 + x_cost + y_cost, f"{x_text}; and their {name} is {y_text}"
    interleaved = tuple(chain.from_iterable(zip(first, second, strict=True)))
    for x, cost, text in predict_next(interleaved, 1)[:2]:
        for y, _, _ in predict_next((*interleaved, x), 1)[:1]:
            yield x, y, 3 + cost, f"read in turn, {text}"


def _predict_fraction_recurrence(numerators: Terms, denominators: Terms) -> Iterator[_PairPrediction]:
    """Predict each numerator and denominator from both parts of the previous fraction, x/y."""
    combiners: dict[str, _Combiner] = {"y": operator.itemgetter(1), **_build_combiners(1), **_build_combiners(2)}

    def predict_part(part: Terms) -> Iterator[Prediction]:
        for name, combine in combiners.items():
            with suppress(ZeroDivisionError):
                *offsets, next_offset = map(combine, zip(numerators, denominators, strict=True))
                for residual, cost, text in predict_next(tuple(map(operator.sub, part[1:], offsets)), 0):
                    yield next_offset + residual, 3 + count_bits(part[0]) + cost, f"{name} plus {text}"

    if len(numerators) > 2:
        for (x, x_cost, x_text), (y, y_cost, y_text) in product(predict_part(numerators), predict_part(denominators)):
            yield x, y, x_cost + y_cost, f"from the fraction before, x/y: {x_text}; and {y_text}"


def _scale_to_increase(values: Terms) -> Iterator[Terms]:
    """Yield increasing variants of `values`, in which a value that drops is scaled to at most twice the previous."""
    if len(values) == 1:
        yield values
        return
    last = values[-1]
    for prefix in islice(_scale_to_increase(values[:-1]), _MAX_DECOMPOSITIONS):
        factors = range(1, 2) if last > prefix[-1] else range(prefix[-1] // last + 1, 2 * prefix[-1] // last + 1)
        yield from ((*prefix, last * factor) for factor in factors)


def _unreduce_fractions(terms: Terms) -> Iterator[tuple[Terms, Terms]]:
    """Yield (numerators, denominators) for `terms`: reduced, or scaled so that one increases or is a progression."""
    numerators, denominators = tuple(term.numerator for term in terms), tuple(term.denominator for term in terms)
    yield numerators, denominators
    for scaled in islice(_scale_to_increase(denominators), _MAX_DECOMPOSITIONS):
        yield tuple(map(int, map(operator.mul, terms, scaled))), scaled
    for scaled in islice(_scale_to_increase(numerators), _MAX_DECOMPOSITIONS) if min(numerators) > 0 else ():
        yield scaled, tuple(map(int, map(divide_exactly, scaled, terms)))
    start = int(terms[0] == 0)  # 0 can have any denominator, so it does not determine a progression
    indices = range(-start, len(terms) - start)
    for m, k, use_denominators in product(range(1, 7), range(1, 7), (False, True)):
        part, other = (denominators, numerators) if use_denominators else (numerators, denominators)
        if math.gcd(m, k) > 1 or len(part) < start + 2 or not all(part[start:]) or (start and not use_denominators):
            continue
        a, b = part[start] * m, part[start + 1] * k
        for progression in ([Fraction(a + (b - a) * i) for i in indices], [a * Fraction(b, a) ** i for i in indices]):
            if all(new and new % old == 0 for new, old in zip(progression, part, strict=True)):
                scaled = tuple(int(new // old * n) for new, old, n in zip(progression, part, other, strict=True))
                integers = tuple(map(int, progression))
                yield (scaled, integers) if use_denominators else (integers, scaled)
    common_denominator = math.lcm(*denominators)
    yield tuple(int(term * common_denominator) for term in terms), (common_denominator,) * len(terms)


def _predict_fractions(terms: Terms) -> Iterator[Prediction]:
    if any(term.denominator > 1 for term in terms):
        for parts in dict.fromkeys(_unreduce_fractions(terms)):
            prefix = f"as {', '.join(map('{}/{}'.format, *parts))}, numerators and denominators are "
            for x, y, cost, text in chain(predict_pairs(*parts, 2), _predict_fraction_recurrence(*parts)):
                if y:
                    yield divide_exactly(x, y), 2 + cost, prefix + text


def _predict_near_powers(terms: Terms) -> Iterator[Prediction]:
    """Match `terms` as the nearest squares or cubes plus a residual series."""
    for power, name in ((2, "squares"), (3, "cubes")) if all(type(term) is int for term in terms) else ():
        if power == 3 or min(terms) >= -2:
            bases = [term if power == 3 else max(term, 0) for term in map(int, terms)]
            roots = tuple(round(math.copysign(abs(base) ** (1 / power), base)) for base in bases)
            residuals = tuple(term - root**power for term, root in zip(terms, roots, strict=True))
            predictions = product(predict_next(roots, 2), predict_next(residuals, 1))
            for (root, root_cost, root_text), (residual, cost, text) in predictions:
                suffix = f", plus {text}" if any(residuals) else ""
                yield root**power + residual, 2 + power + root_cost + cost, f"the {name} of {root_text}{suffix}"


@cache
def _build_power_tables() -> list[tuple[Terms, float, str]]:
    """Return (terms, cost, description) of the series of powers in which both the base and the exponent vary."""
    indices = range(_MAX_POWER_TERMS + 1)
    progressions = [(start, step) for start, step in product(range(-3, 14), (1, -1, 2, 0, -2)) if start or step]
    bases = [([start + step * i for i in indices], count_bits(start) + (step == -2)) for start, step in progressions]
    tables = []
    for (base, cost), exponent, step in product([*bases, (PRIMES, 4.0)], range(-3, 8), (1, -1)):
        table: list[Number] = []
        with suppress(ZeroDivisionError):  # the table ends at a negative power of 0
            for i in indices:
                table.append(normalize_number(Fraction(base[i]) ** (exponent + step * i)))
        text = ", ".join(f"{base[i]}^{exponent + step * i}" for i in range(3))
        tables.append((tuple(table), 7 + cost + count_bits(exponent), f"{text} and so on"))
    return tables


def _predict_varying_powers(terms: Terms) -> Iterator[Prediction]:
    for table, cost, text in _build_power_tables():
        if len(table) > len(terms) and -100 < terms[-1] - table[len(terms) - 1] < 100:
            residuals = tuple(map(operator.sub, terms, table))
            if not any(residuals):
                yield table[len(terms)], cost, text
            elif len(terms) > 2 and all(type(residual) is int for residual in residuals):
                for residual, inner_cost, inner_text in predict_next(residuals, 0):
                    yield table[len(terms)] + residual, cost + inner_cost, f"{text}, plus {inner_text}"


def _predict_power_differences(terms: Terms) -> Iterator[Prediction]:
    """Match the differences, or the sums, of consecutive `terms` as powers."""
    for sign, name in ((1, "steps"), (-1, "sums of neighbours")) if len(terms) > 3 else ():
        residuals = tuple(b - sign * a for a, b in pairwise(terms))
        for value, cost, text in chain(_predict_near_powers(residuals), _predict_varying_powers(residuals)):
            yield sign * terms[-1] + value, 3 - sign + count_bits(terms[0]) + cost, f"the {name} are {text}"


def _predict_products(terms: Terms) -> Iterator[Prediction]:
    """Match `terms` as products in which one factor is an arithmetic progression."""
    start = int(terms[0] == 0)  # a first term of 0 does not determine its other factor
    for first, step in product(range(-3, 16), (1, -1, 2, -2, 3)) if len(terms) > start + 2 else ():
        *factors, next_factor = (first + step * i for i in range(start, len(terms) + 1))
        pairs = list(zip(terms[start:], factors, strict=True))
        if not (start and first) and all(factor and term % factor == 0 for term, factor in pairs):
            for value, cost, text in predict_next(tuple(term // factor for term, factor in pairs), 2):
                description = f"each is a product of {first} in steps of {step}; and {text}"
                yield next_factor * value, 3 + count_bits(first) + count_bits(step) + cost, description


def _predict_digit_rules(terms: Terms) -> Iterator[Prediction]:
    """Match `terms` as a look-and-say sequence, or as two series split at a fixed digit position."""
    if not all(type(term) is int and term >= 0 for term in terms):
        return
    texts = [str(term) for term in terms]
    encodings = [int("".join(f"{len(list(run))}{digit}" for digit, run in groupby(text))) for text in texts]
    if list(terms[1:]) == encodings[:-1]:
        yield encodings[-1], 8 + count_bits(terms[0]), "each term reads out the digits of the one before"
    for split in (1, 2, -1, -2, 0):  # 0 means the middle
        parts = [(text[: split or len(text) // 2], text[split or len(text) // 2 :]) for text in texts]
        if all(left for left, _ in parts) and (width := find_field_width([right for _, right in parts])):
            lefts, rights = (tuple(map(int, side)) for side in zip(*parts, strict=True))
            for left, right, cost, text in predict_pairs(lefts, rights, 1):
                if type(left) is type(right) is int and min(left, right) >= 0:
                    description = f"the digits split in two, as {'|'.join(parts[-1])}: {text}"
                    yield int(f"{left}{right:0{width}d}"), 7 + cost, description


def _split_into_fields(texts: list[str], previous_widths: list[int]) -> Iterator[list[list[str]]]:
    """Yield each split of `texts` into fields, in which a field keeps its previous width or grows by one digit."""
    for widened in combinations(range(len(previous_widths)), len(texts[0]) - sum(previous_widths)):
        widths = [width + (i in widened) for i, width in enumerate(previous_widths)]
        fields = [texts[0][start:end] for start, end in pairwise(accumulate(widths, initial=0))]
        yield from ([fields, *rows] for rows in (_split_into_fields(texts[1:], widths) if texts[1:] else [[]]))


def _predict_concatenations(terms: Terms) -> Iterator[Prediction]:
    """Match `terms` as concatenations of up to four series, as in 1|2|3, 2|4|9, 3|8|27."""
    texts = list(map(str, terms))
    for count in (2, 3, 4) if len(terms) > 2 and all(map(str.isdigit, texts)) else ():
        can_split = all(0 <= b - a <= count for a, b in pairwise((count, *map(len, texts))))
        for rows in islice(_split_into_fields(texts, [1] * count), _MAX_DECOMPOSITIONS) if can_split else ():
            fields = list(zip(*rows, strict=True))
            if not all(widths := [find_field_width(field) or 0 for field in fields]):
                continue
            columns = [predict_next(tuple(map(int, field)), 1) for field in fields]
            if all(column and type(column[0][0]) is int and column[0][0] >= 0 for column in columns):
                values, costs, descriptions = zip(*(column[0] for column in columns), strict=True)
                digits = "".join(str(value).zfill(width) for value, width in zip(values, widths, strict=True))
                description = f"the digits split as {'|'.join(rows[-1])}: {'; and '.join(descriptions)}"
                yield int(digits), 5 + count + sum(costs), description


def _predict_digit_permutations(terms: Terms) -> Iterator[Prediction]:
    """Match `terms` as slices of one digit cycle, or as a fixed permutation of the previous term's digits."""
    texts, width = list(map(str, terms)), len(str(terms[0]))
    digits = "".join(texts)
    if len(terms) < 3 or width < 3 or not digits.isdigit() or set(map(len, texts)) != {width}:
        return
    for period in range(2, len(digits) - width):
        if digits[period:] == digits[:-period]:
            next_digits = (digits[-period:] * width)[:width]
            yield int(next_digits), 8 + count_bits(int(digits[:period])), f"the digits {digits[:period]} repeat"
    columns = list(zip(*texts, strict=True))
    last_digit_by_prefix = {column[:-1]: column[-1] for column in columns}
    if sorted(column[1:] for column in columns) == sorted(last_digit_by_prefix):
        value = int("".join(last_digit_by_prefix[column[1:]] for column in columns))
        yield value, 6 + width + count_bits(terms[0]), "the digits change places in the same way at each step"


def _predict_symmetric(terms: Terms) -> Iterator[Prediction]:
    """Match `terms` as a palindrome, or by the sums or differences of terms that are paired from both ends."""
    first_half = terms[: len(terms) // 2 + 1]
    if len(terms) > 3 and terms[1:] == terms[:0:-1]:
        yield terms[0], 5 + find_cheapest_rule(first_half, 1)[0], "it reads the same from both ends"
    pairs = list(zip(terms[1 : (len(terms) + 1) // 2], terms[::-1], strict=False))[::-1]
    for name, sign in (("sum", 1), ("difference", -1)) if len(pairs) > 1 else ():
        for value, cost, text in predict_next(tuple(right + sign * left for left, right in pairs), 0):
            description = f"paired from the middle outwards, the terms' {name} is {text}"
            yield value - sign * terms[0], 7 + cost + count_literal_bits(first_half), description


def _predict_alternating(terms: Terms) -> Iterator[Prediction]:
    """Match `terms` as additions and multiplications in a cycle of two or three, as in +2, *3, +4, *5."""
    if len(terms) < 5 or not all(terms):
        return
    operations = [("add", operator.add, operator.sub), ("multiply", operator.mul, divide_exactly)]
    for cycle in chain(product(operations, repeat=2), product(operations, repeat=3) if len(terms) > 5 else ()):
        if len(set(cycle)) > 1:
            names, functions, inverses = zip(*cycle, strict=True)
            operands = tuple(inverses[i % len(cycle)](b, a) for i, (a, b) in enumerate(pairwise(terms)))
            for operand, cost, text in predict_next(operands, 2):
                value = functions[len(operands) % len(cycle)](terms[-1], operand)
                description = f"{', '.join(names)} in turn; the amounts are {text}"
                yield value, 2 * len(cycle) + count_bits(terms[0]) + cost, description


def _predict_without_first_term(terms: Terms) -> Iterator[Prediction]:
    """Skip the first of `terms` as a seed or a misprint. Before fractions, 0 or 1 can have any denominator."""
    if len(tail := terms[1:]) > 2:
        others = chain(predict_next(tail, 2), _predict_near_powers(tail)) if len(tail) > 3 else predict_next(tail, 0)
        for value, cost, text in chain(others, _predict_fractions(tail) if terms[0] in (0, 1) else ()):
            yield value, 8 + count_bits(terms[0]) + cost, f"after the first term, {text}"


_DIGIT_FAMILIES = (_predict_digit_rules, _predict_concatenations, _predict_digit_permutations)
_FAMILIES = (  # of two rules with equal cost, the earlier is reported
    _predict_groups,
    _predict_fractions,
    _predict_near_powers,
    _predict_varying_powers,
    _predict_power_differences,
    _predict_products,
    *_DIGIT_FAMILIES,
    _predict_symmetric,
    _predict_alternating,
    _predict_without_first_term,
)


def _generate_all_predictions(terms: Terms, use_digits: bool) -> Iterator[Prediction]:
    yield from generate_predictions(terms, MAX_DEPTH)
    for predict in _FAMILIES if len(terms) > 1 else ():
        if use_digits or predict not in _DIGIT_FAMILIES:
            yield from predict(terms)


@lru_cache(maxsize=64)
def predict_all(terms: Terms, use_digits: bool) -> dict[Number, Rule]:
    """Return the cheapest rule for each term that can follow `terms`, from the full search and all rule families.

    `use_digits` is whether `terms` have the digits that were typed, which 1100 for 1.1, or 2 for √2, does not.
    """
    return collect_predictions(terms, partial(_generate_all_predictions, use_digits=use_digits)) if terms else {}
