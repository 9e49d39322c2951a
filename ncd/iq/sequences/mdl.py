"""The `simplest` solver, which selects the answer with the minimum description length (MDL)."""

import math
import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from ncd.iq.question import Answer
from ncd.iq.sequences.arithmetic import (
    Number,
    Terms,
    count_baseline_bits,
    count_bits,
    count_literal_bits,
    divide_exactly,
    find_field_width,
    normalize_number,
)
from ncd.iq.sequences.heuristics import compute_roughness, find_common_traits, find_unique_pattern, get_traits
from ncd.iq.sequences.plain_rules import find_plain_rule
from ncd.iq.sequences.rule_families import predict_all, predict_pairs
from ncd.iq.sequences.search import Rule, find_cheapest_rule, predict_next
from ncd.iq.sequences.series import Series, count_decimal_places

_NO_RULE = (math.inf, "")
_PROPOSALS_PER_SIDE = 4  # predictions that are tested from each side of a blank

# In bits.
_REVERSAL_COST = 4.0  # for reading a series backwards
_PATTERN_COST = 8.0  # for naming a heuristic pattern, when it competes with a rule
_TRAIT_COST = 2.0  # for naming the trait that a misfit lacks
_PLACE_VALUE_COST = 20.0  # for decimals that ignore place value, as when 0.10 follows 0.9
_SMOOTHNESS_BONUS = 1.0  # for the filling with the lowest roughness
_MAX_EXCESS_COST = 6.0  # a confident rule costs less than the literal terms plus this
_MIN_MISFIT_SAVING = 2.0  # a confident misfit saves more than this, relative to the baseline cost


class _Candidate(NamedTuple):
    cost: float
    is_confident: bool
    description: str
    filling: Terms  # one value for each blank


def _format_explanation(series: Series, description: str, is_confident: bool) -> str:
    description = re.sub(r"(?<![\d/])1 \* ", "", description).replace("+ -", "- ").replace("plus -", "minus ")
    return f"{'' if is_confident else 'a weak guess: '}{'squared, ' if series.is_squared else ''}{description}"


def _predict_from_notation(series: Series) -> dict[Number, Rule]:
    """Predict the first blank by treating the two sides of each written "/" or "." as separate series."""
    rules: dict[Number, Rule] = {}
    blank_index = series.terms.index(None)
    if blank_index < 2 or series.is_squared:
        return rules
    for separator in "/.":
        pairs = [term.text.partition(separator)[::2] for term in series.known_terms[:blank_index]]
        if sum(bool(b) for _, b in pairs) < 2 or not all(re.fullmatch(r"-?\d+,\d*", f"{a},{b}") for a, b in pairs):
            continue
        left_texts, right_texts = [a for a, _ in pairs], [b or "1" * (separator == "/") for _, b in pairs]
        if not find_field_width(left_texts) or not (width := find_field_width(right_texts)):
            continue
        is_fixed_width = all(len(text) == width for text in right_texts)
        lefts, rights = tuple(map(int, left_texts)), tuple(map(int, right_texts))
        for left, right, cost, text in predict_pairs(lefts, rights, 2):
            if type(left) is type(right) is int and right > 0:
                value = normalize_number(Fraction(f"{left}{separator}{right:0{width}d}"))
                if separator == "." and not (is_fixed_width and right < 10**width):
                    cost += _PLACE_VALUE_COST
                rule = (2 + cost, f"the two sides of the '{separator}' are {text}")
                rules[value] = min(rules.get(value, _NO_RULE), rule)
    return rules


def _find_filled_rule(terms: Terms, blank_index: int, notation_rules: dict[Number, Rule], use_digits: bool) -> Rule:
    """Return the cheapest rule for the filled series `terms`, whose first blank was at `blank_index`."""
    rules = [predict_all(terms[:-1], use_digits).get(terms[-1], _NO_RULE)]
    decreases_fast = terms[0] > 20 * terms[-2] and all(a > b > 0 for a, b in pairwise(terms))
    if blank_index < len(terms) / 2 or decreases_fast:
        cost, text = predict_all(terms[:0:-1], use_digits).get(terms[0], _NO_RULE)
        rules.append((cost + _REVERSAL_COST, f"backwards, {text}"))
    cost, text = notation_rules.get(terms[blank_index], _NO_RULE)
    return min(*rules, (cost + count_literal_bits(terms[blank_index + 1 :]), text))


def _select_cheapest(rules: dict[Number, Rule], count: int) -> list[Number]:
    return sorted(rules, key=lambda value: rules[value][0] + count_bits(value) / 4)[:count]


def _propose_fillings(
    numbers: list[Number | None], notation_rules: dict[Number, Rule], use_digits: bool
) -> Iterator[Terms]:
    """Yield candidate fillings for the blanks in `numbers`, for a question without options."""
    blank_index = numbers.index(None)
    before, after = tuple(n for n in numbers[:blank_index] if n is not None), numbers[blank_index + 1 :]
    count = 2 if None in after else _PROPOSALS_PER_SIDE
    values = _select_cheapest(predict_all(before, use_digits), count) + _select_cheapest(notation_rules, 1)
    if after and None not in after:
        values += [value for value, _, _ in predict_next(tuple(after[::-1]), 2)[:count]]
    for value in dict.fromkeys(values):
        remainders = _propose_fillings([*before, value, *after], {}, use_digits) if None in after else [()]
        yield from ((value, *remainder) for remainder in remainders)


def _fill_blanks(numbers: list[Number | None], filling: Terms) -> Terms:
    values = iter(filling)
    return tuple(next(values) if number is None else number for number in numbers)


def _generate_candidates(series: Series, scale: Number) -> Iterator[_Candidate]:
    """Yield each filling of `series` with its cheapest rule, which is found on the terms multiplied by `scale`."""
    numbers = [None if number is None else normalize_number(number * scale) for number in series.numbers]
    notation_rules = {normalize_number(value * scale): rule for value, rule in _predict_from_notation(series).items()}
    options = [tuple(normalize_number(value * scale) for value in filling) for filling in series.fillings.values()]
    use_digits = series.has_typed_digits(scale)
    # A notation rule is fitted to the terms before the blank, so it does not describe a known term after it.
    complete_rules = {} if any(series.terms[numbers.index(None) :]) else notation_rules
    for filling in options if series.options else _propose_fillings(numbers, notation_rules, use_digits):
        terms = _fill_blanks(numbers, filling)
        cost, text = _find_filled_rule(terms, numbers.index(None), complete_rules, use_digits)
        if scale != 1 and not text.startswith("the two sides"):
            text = f"counted in units of {divide_exactly(1, scale)}, {text}"
        is_confident = cost < count_literal_bits(terms) + _MAX_EXCESS_COST
        yield _Candidate(cost, is_confident, text, tuple(divide_exactly(value, scale) for value in filling))


def _list_scales(series: Series) -> list[Number]:
    """Return 1 and any factor that removes decimals or trailing zeros: 0.7, 0.8 and 700, 800 are as simple as 7, 8."""
    numbers = [number for number in series.numbers if number]
    if series.is_squared or not numbers:
        return [1]
    precisions = [count_decimal_places(number) for number in numbers]
    if any(precisions) and series.has_decimals and None not in precisions:
        return [1, 10 ** max(filter(None, precisions))]
    zero_count = min(len(str(number)) - len(str(number).rstrip("0")) for number in numbers)
    return [1, Fraction(1, 10**zero_count)] if zero_count > 1 and set(precisions) == {0} else [1]


def _guess_option(series: Series, best: _Candidate) -> Answer | None:
    """Return the option that the heuristics select, or None if the rule of `best` saves more bits or agrees."""
    fillings = {_fill_blanks(series.numbers, filling): filling for filling in series.fillings.values()}
    baseline_cost = count_baseline_bits(_fill_blanks(series.numbers, best.filling))
    rule_saving = baseline_cost - best.cost if best.is_confident else -math.inf
    if not series.is_squared and (pattern := find_unique_pattern(list(fillings))):
        pattern_saving, text, terms = pattern
        if pattern_saving - _PATTERN_COST > rule_saving:
            rule_agrees = best.is_confident and fillings[terms] == best.filling
            return None if rule_agrees else series.make_answer(fillings[terms], f"a guess: no clear rule, but {text}")
    if fillings and not best.is_confident:
        smoothest = fillings[min(fillings, key=compute_roughness)]
        return series.make_answer(smoothest, "a guess: no clear rule, but it fits the trend best")
    return None


def solve_series(series: Series) -> Answer | None:
    """Return the filling of the blanks that gives `series` a plain or the cheapest rule, a guess, or None."""
    if plain_rule := find_plain_rule(series.numbers):
        filling, description = plain_rule
        if answer := series.make_answer(filling, _format_explanation(series, description, is_confident=True)):
            return answer
    if not (candidates := [c for scale in _list_scales(series) for c in _generate_candidates(series, scale)]):
        return None
    smoothest = min(candidates, key=lambda c: compute_roughness(_fill_blanks(series.numbers, c.filling))).filling
    best = min(candidates, key=lambda c: (c.cost - _SMOOTHNESS_BONUS * (c.filling == smoothest), c))
    if (guess := _guess_option(series, best)) or best.cost == math.inf:
        return guess
    return series.make_answer(best.filling, _format_explanation(series, best.description, best.is_confident))


def _explain_misfit(series: Series, before: Terms, misfit: Number, after: Terms) -> Iterator[Rule]:
    """Yield rules under which `misfit`, between `before` and `after`, is extra, is wrong, or lacks a common trait."""
    baseline_cost = count_baseline_bits(before + after)
    if before and after:
        cost, text = find_cheapest_rule(before + after, 2)
        if cost < baseline_cost:
            yield cost + 1, f"without it, {text}"
    replacements = [value for side in (before, after[::-1]) if side for value, _, _ in predict_next(side, 2)[:3]]
    rules = {value: find_cheapest_rule((*before, value, *after), 2) for value in replacements}
    if len(before) > 2 and (predictions := predict_all(before, series.has_typed_digits())):
        value = min(predictions, key=predictions.__getitem__)  # the full search is slow, so only this one is checked
        terms = (*before, value, *after)
        rules[value] = predict_all(terms[:-1], series.has_typed_digits()).get(terms[-1], _NO_RULE)
    for value, (cost, text) in rules.items():
        if value != misfit and cost < baseline_cost:
            yield cost, f"it should be {series.format_number(value)}: {text}"
    if not series.is_squared and not series.known_terms[0].is_letter:
        for trait, saved_bits in find_common_traits(before + after).items():
            if trait not in get_traits(misfit):
                yield _TRAIT_COST + baseline_cost - saved_bits, f"each of the others {trait}"


def _find_plain_misfit(series: Series, terms: Terms) -> Answer | None:
    """Return the only one of `terms` whose replacement or removal gives a well-confirmed plain rule, or None."""
    explanations = {}
    for index, term in enumerate(terms):
        before, after = terms[:index], terms[index + 1 :]
        if plain_rule := find_plain_rule((*before, None, *after), extra_terms=1):
            (value,), description = plain_rule
            explanations[term] = f"it should be {series.format_number(value)}: {description}"
        elif plain_rule := find_plain_rule(before + after, extra_terms=1):
            explanations[term] = f"without it, {plain_rule[1]}"
    if len(explanations) != 1 or find_plain_rule(terms):
        return None
    misfit, text = explanations.popitem()
    return series.make_answer((misfit,), _format_explanation(series, text, is_confident=True))


def solve_misfit(series: Series) -> Answer | None:
    """Return the term without which `series` is cheapest to describe, or None if a rule for all terms is cheaper."""
    terms = tuple(map(series.get_number, series.known_terms))
    if answer := _find_plain_misfit(series, terms):
        return answer
    candidates = [
        (cost, text, term)
        for index, term in enumerate(terms)
        if not series.options or (term,) in series.fillings.values()
        for cost, text in _explain_misfit(series, terms[:index], term, terms[index + 1 :])
    ]
    if not candidates:
        return None
    cost, text, misfit = min(candidates, key=lambda candidate: candidate[0] + count_bits(candidate[2]))
    if find_cheapest_rule(terms, 2)[0] < cost:
        return None
    is_confident = cost + count_bits(misfit) + _MIN_MISFIT_SAVING < count_baseline_bits(terms)
    return series.make_answer((misfit,), _format_explanation(series, text, is_confident))
