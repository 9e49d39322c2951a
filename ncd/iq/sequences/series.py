"""A sequence question as exact numbers with blanks, and the formatting of answers in the question's notation."""

from dataclasses import dataclass
from fractions import Fraction

from ncd.iq.question import Answer
from ncd.iq.sequences.arithmetic import MAX_DIGITS, Number, Terms, compute_signed_root
from ncd.iq.sequences.lexer import NBSP, THOUSANDS_COMMA, VULGAR, NumberFormat, Term, parse_vulgar_fraction


def count_decimal_places(value: Number) -> int | None:
    """Return the number of decimal places of `value`, or None if its decimal expansion does not terminate."""
    return next((count for count in range(2 * MAX_DIGITS) if 10**count % value.denominator == 0), None)


@dataclass(frozen=True)
class Series:
    """The `terms` of a question, its `options` (each has one term per blank) and their `number_format`."""

    terms: tuple[Term | None, ...]  # None is a blank
    options: tuple[tuple[Term, ...] | None, ...]  # None is an option such as "none of these"
    number_format: NumberFormat

    @property
    def known_terms(self) -> list[Term]:
        return [term for term in self.terms if term]

    @property
    def is_squared(self) -> bool:
        """Whether solvers work on the squares of the terms, because some term is an irrational root."""
        return any(term.value is None for term in self.known_terms)

    @property
    def has_decimals(self) -> bool:
        return any("." in term.text or "e-" in term.text for term in self.known_terms)

    @property
    def numbers(self) -> list[Number | None]:
        return [term and self.get_number(term) for term in self.terms]

    @property
    def numbers_before_blank(self) -> list[Number]:
        return [self.get_number(term) for term in self.terms[: self.terms.index(None)] if term]

    @property
    def fillings(self) -> dict[int, Terms]:
        """The values for the blanks that each numeric option gives, by 1-based option number."""
        return {number: tuple(map(self.get_number, terms)) for number, terms in enumerate(self.options, 1) if terms}

    def get_number(self, term: Term) -> Number:
        """Return the number that represents `term` for solvers: its value, or its square if `is_squared`."""
        return term.square if self.is_squared or term.value is None else term.value

    def has_typed_digits(self, scale: Number = 1) -> bool:
        """Return whether each term's number, multiplied by `scale`, has the digits that were typed for it."""
        return all(term.text.replace(".", "") == str(self.get_number(term) * scale) for term in self.known_terms)

    def _format_integer(self, value: int) -> str:
        return f"{value:,}" if self.number_format == THOUSANDS_COMMA else str(value)

    def _format_fraction(self, value: Fraction) -> str:
        uses_vulgar = any(term.text[-1] in VULGAR for term in self.known_terms)
        uses_mixed = uses_vulgar or any(NBSP in term.text for term in self.known_terms)
        integer, fraction = divmod(value, 1) if uses_mixed else (0, value)
        if uses_vulgar and (symbol := next((c for c in VULGAR if parse_vulgar_fraction(c) == fraction), None)):
            return f"{integer or ''}{symbol}"
        return f"{integer} {fraction}" if integer else str(fraction)

    def _format_magnitude(self, value: Number) -> str:
        if self.is_squared:
            root = compute_signed_root(value)
            return f"√{value}" if root is None else str(root)
        if self.has_decimals and (precision := count_decimal_places(value)) is not None:
            min_precision = min(len(term.text.partition(".")[2].partition("e")[0]) for term in self.known_terms)
            precision = max(precision, min_precision)
            integer, decimals = divmod(int(value * 10**precision), 10**precision)
            return self._format_integer(integer) + (f".{decimals:0{precision}d}" if precision else "")
        return self._format_integer(int(value)) if value.denominator == 1 else self._format_fraction(Fraction(value))

    def format_number(self, value: Number) -> str:
        """Return `value` in the notation of this series, with its unit."""
        first, last = self.known_terms[0], self.known_terms[-1]
        if first.is_letter and value.denominator == 1:
            return chr(ord("A" if first.text.isupper() else "a") + (int(value) - 1) % 26)
        sign = "-" if value < 0 else ""
        currency = "" if last.suffix else last.prefix or first.prefix
        return f"{sign}{currency}{self._format_magnitude(max(value, -value))}{last.suffix}".replace(NBSP, " ")

    def make_answer(self, values: Terms, explanation: str) -> Answer | None:
        """Return the answer that fills the blanks with `values`, or None if there are options and none matches."""
        matches = [number for number, filling in self.fillings.items() if filling[: len(values)] == values]
        text = ", ".join(map(self.format_number, values))
        return Answer(text, explanation, tuple(matches[:1])) if matches or not self.options else None

    def __str__(self) -> str:
        def format_term(term: Term) -> str:
            is_plain = term.is_letter or term.text.lstrip("-").replace(".", "").isdigit()
            return term.text if is_plain or term.value is None else str(term.value)

        return ", ".join(format_term(term) if term else "?" for term in self.terms)
