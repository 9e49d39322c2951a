"""Normalization of a series' notation (symbols, digit separators, units), and exact parsing of one term."""

import re
import unicodedata
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

from ncd.iq.question import ParseError
from ncd.iq.sequences.arithmetic import MAX_DIGITS, Number, compute_signed_root, normalize_number

NBSP = "\xa0"  # marks a space inside a term, as in "1 1/2" or "5 kg"
VULGAR = "¼½¾⅐⅑⅒⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"  # Unicode's vulgar fractions
CURRENCY = r"(?:[A-Z]{0,2}[$£¥₠-⃀]|Rs\.?|USD|EUR|GBP|INR|CHF|CNY|JPY|AUD|CAD)"
UNIT = r"(?:[%‰°¢$£¥₠-⃀'\"]|[^\W\d_¼-¾⅐-⅞₀-₉])(?:[^\W\d_¼-¾⅐-⅞₀-₉]|/)*"  # %, °C, km/h, m²

_SUPERSCRIPTS, _SUBSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹", "₀₁₂₃₄₅₆₇₈₉"
_ASCII_REPLACEMENTS = {
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"),
    **dict.fromkeys("\u2044\u2215", "/"),
    **dict.fromkeys("\uff0c\u3001\u060c", ", "),  # these commas are never part of a number
    **dict.fromkeys("\u2018\u2019\u2032", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff", ""),
    "\u3002": ". ",
    "\u22ef": "...",
}
_ARROW = r"\s*(?:-+>|=>|[→⇒➔➜|•])\s*"
_CONJUNCTIONS = r"(?<=[\d,?_])\s+(?:(?:and|then|followed by|&)\s+)+(?=\W?[\d?_])"
_TERM_END = rf"[\d{VULGAR})]"
_TRAILING_UNIT = rf"(?>{UNIT})(?!-?\(*-?\d)"  # the $ of "5 $10" belongs to the next term
_DECIMAL = r"(?:\d+(?:\.\d+)?|\.\d+)"
_FACTOR = r"(?:\([^()]+\)|[^()/]+?)(?:\^(?:\([^()]+\)|[^()/]+))?"
_TERM = re.compile(
    rf"(?P<sign>[-+]?)(?P<prefix>{CURRENCY}{NBSP}?)?(?P<number>.*?[\d){VULGAR}])(?P<suffix>{NBSP}?{UNIT})?"
)


class NumberFormat(NamedTuple):
    """The `decimal` and `thousands` separators of a series. A comma that is neither separates terms."""

    decimal: str = "."
    thousands: str = ""


PLAIN = NumberFormat()
THOUSANDS_COMMA = NumberFormat(".", ",")
THOUSANDS_SPACE = NumberFormat(".", " ")
DECIMAL_COMMA = NumberFormat(",", ".")
DECIMAL_COMMA_AND_SPACE = NumberFormat(",", " ")


class Term(NamedTuple):
    """A parsed term. `text` excludes its `prefix` (a currency symbol) and its `suffix` (a unit)."""

    text: str
    square: Number  # has the term's sign; keeps square roots exact
    value: Number | None  # None for an irrational root
    prefix: str = ""
    suffix: str = ""

    @property
    def is_letter(self) -> bool:
        return self.text.isalpha()

    @property
    def unit(self) -> str:
        """The normalized unit, which is equal for "1 day" and "2 days", and for "$5" and "5 $"."""
        return _normalize_unit(self.prefix) + _normalize_unit(self.suffix)


def _normalize_unit(text: str) -> str:
    name = text.strip(f"{NBSP}.")
    return name.lower().removesuffix("s").removesuffix("e") if len(name) > 2 else name


def _normalize_digits(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-")


def normalize_symbols(text: str) -> str:
    """Return `text` with one spelling for each operator, separator and quotation mark, in ASCII where possible."""
    text = re.sub(r"(?<=\d)[\u2009\u202f'\u2019](?=\d{3}\b)", "", text).translate(str.maketrans(_ASCII_REPLACEMENTS))
    text = re.sub(rf"[{_SUPERSCRIPTS}]+/[{_SUBSCRIPTS}]+", lambda match: f" {_normalize_digits(match[0])}", text)
    text = re.sub(rf"(?<=[\d)])⁻?[{_SUPERSCRIPTS}]+", lambda match: f"^{_normalize_digits(match[0])}", text)
    # Category No is excluded, because NFKC would turn "4²" into 42 and "1½" into 11/2.
    text = "".join(c if unicodedata.category(c) == "No" else unicodedata.normalize("NFKC", c) for c in text)
    text = re.sub(r"(?<=[\d)]) ?(?:\^|\*\*) ?(?=[-+(\d])", "^", text)
    text = re.sub(r"(?<=\d) ?([x*\u00d7]) ?(?=10\^)", r"\1", text)
    text = re.sub(r"(?<=\d) / (?=\d)", "/", text)
    text = re.sub(r"(?:sqrt|√) ?", "√", text)
    text = re.sub(_ARROW, "; ", text)
    text = re.sub(_CONJUNCTIONS, " ", text, flags=re.IGNORECASE)
    return re.sub(r"(^|[,;:] *)([-+]) (?=\d)", r"\1\2", text.strip())


def is_punctuated(text: str) -> bool:
    """Return whether commas or semicolons separate the terms in `text`, so that a term may contain a space."""
    return len(re.findall(rf"[,;]\s*(?:{CURRENCY}\s?)?[^\w\s]*(?:[\d{VULGAR}?_(\[]|\.\.|x\b)", text)) > 1


def normalize_numerals(text: str, number_format: NumberFormat) -> str | None:
    """Convert the numerals in `text` from `number_format` to `PLAIN`. Return None if one is not in that format."""
    if number_format == PLAIN:
        return text
    decimal, thousands = number_format
    if thousands == " ":
        spaced_numeral = r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?: \d{3})+(?![\d/])"
        text = re.sub(spaced_numeral, lambda match: match[0].replace(" ", ""), text)
        return normalize_numerals(text, DECIMAL_COMMA if decimal == "," else PLAIN)
    group = re.escape(thousands)
    in_thousands, in_lakhs = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+", rf"[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"
    numeral = re.compile(rf"\d+(?:[.,]\d+)+[{VULGAR}]?")
    valid_numeral = re.compile(rf"(?:\d+|{in_thousands}|{in_lakhs})(?:{re.escape(decimal)}\d+)?")
    if not all(map(valid_numeral.fullmatch, numeral.findall(text))):
        return None
    return numeral.sub(lambda match: match[0].replace(thousands, "").replace(decimal, "."), text)


def join_mixed_numbers(text: str) -> str:
    """Return `text` with `NBSP` between each integer and a proper fraction that follows it, as in "1 1/2"."""

    def join_match(match: re.Match[str]) -> str:
        is_proper = match["numerator"] is None or int(match["numerator"]) < int(match["denominator"])
        return f"{match['integer']}{NBSP}{match['fraction']}" if is_proper else match[0]

    fraction = rf"[{VULGAR}]|(?P<numerator>\d{{1,9}})/(?P<denominator>\d{{1,9}})\b"
    return re.sub(rf"(?<![\d./^√])(?P<integer>\d+)[ -](?P<fraction>{fraction})", join_match, text)


def join_units(text: str, min_count: int) -> str:
    """Return `text` with `NBSP` in "$ 5" and "5 kg". A word is a unit if it follows at least `min_count` numbers."""
    first_currency = re.search(rf"({_TERM_END} ?)?{CURRENCY}", text)
    if first_currency and not first_currency[1]:  # the currency symbols precede their numbers
        text = re.sub(rf"(?<![^\W\d])({CURRENCY}) (?=-?[\d?_])", rf"\1{NBSP}", text)
    counts = Counter(map(_normalize_unit, re.findall(rf"{_TERM_END} ?({_TRAILING_UNIT})", text)))
    unit = re.compile(rf"(?<=[\d{VULGAR})?_]) ({_TRAILING_UNIT})")
    return unit.sub(lambda match: NBSP + match[1] if counts[_normalize_unit(match[1])] >= min_count else match[0], text)


def parse_vulgar_fraction(character: str) -> Fraction:
    """Return the value of `character`, which is in `VULGAR`."""
    return Fraction(unicodedata.numeric(character)).limit_denominator(10)


def _make_size_error(text: str) -> ParseError:
    return ParseError(f"the term {text!r} has more than {MAX_DIGITS} digits; use smaller numbers")


def _parse_signed_square(text: str) -> Fraction:
    """Return the square of the number in `text`, with its sign. Raise `ValueError` or `ZeroDivisionError`."""
    if re.fullmatch(rf"{_DECIMAL}(?:[eE][-+]?\d\d?)?", text):
        return Fraction(text) ** 2
    if text.startswith(("-", "+")):
        return -_parse_signed_square(text[1:]) if text[0] == "-" else _parse_signed_square(text[1:])
    if match := re.fullmatch(r"\(([^()]+)\)", text):
        return _parse_signed_square(match[1])
    if match := re.fullmatch(rf"(\d*){NBSP}?([{VULGAR}])", text):
        return (int(match[1] or 0) + parse_vulgar_fraction(match[2])) ** 2
    if match := re.fullmatch(rf"(\d+){NBSP}(\d+/\d+)", text):
        return (int(match[1]) + Fraction(match[2])) ** 2
    if match := re.fullmatch(rf"({_DECIMAL})\^(?:1/2|\(1/2\)|0\.5|½)", text):
        return Fraction(match[1])
    if match := re.fullmatch(rf"({_DECIMAL})?√(?:({_DECIMAL})|\(({_DECIMAL})\))", text):
        return Fraction(match[1] or 1) ** 2 * Fraction(match[2] or match[3])
    if match := re.fullmatch(rf"({_DECIMAL})[x*\u00d7](10\^.+)", text):
        return _parse_signed_square(match[1]) * _parse_signed_square(match[2])
    if match := re.fullmatch(rf"({_DECIMAL}|\([^()]+\))\^(?:([-+]?\d+)|\(([-+]?\d+)\))", text):
        base, exponent = _parse_signed_square(match[1]), int(match[2] or match[3])
        if abs(exponent) > 4 * MAX_DIGITS:
            raise _make_size_error(text)
        return base**exponent  # negative only for a negative base and an odd exponent, like the number itself
    if match := re.fullmatch(rf"({_FACTOR})/({_FACTOR})", text):
        return _parse_signed_square(match[1]) / _parse_signed_square(match[2])
    raise ValueError(f"{text!r} is not a number")


def parse_term(word: str) -> Term | None:
    """Return `word` as a term, or None if it is not one. A letter's value is its position in the alphabet."""
    if re.fullmatch("[A-Za-z]", word):
        position = ord(word.upper()) - ord("A") + 1
        return Term(word, position * position, position)
    if not (match := _TERM.fullmatch(word)):
        return None
    text = match["sign"] + match["number"]
    if sum(map(str.isdigit, text)) > MAX_DIGITS:
        raise _make_size_error(text)
    if len(text) > 2 * MAX_DIGITS:
        return None
    try:
        square = normalize_number(_parse_signed_square(text))
    except ParseError:
        raise
    except (ValueError, ZeroDivisionError):
        return None
    if max(abs(square.numerator), square.denominator) > 10 ** (2 * MAX_DIGITS):
        raise _make_size_error(text)
    if parenthesized := re.fullmatch(r"\(([^()]+)\)", text):
        text = parenthesized[1]
    return Term(text, square, compute_signed_root(square), match["prefix"] or "", match["suffix"] or "")
