"""Detection of a question's kind, and dispatch to the sequence or the verbal parser."""

import re

from ncd.iq.question import VERBAL_KINDS, ParseError, Question, strip_labels
from ncd.iq.sequences.parser import NEXT_TERM_REQUEST, parse_filling, parse_misfit, parse_series, parse_stem
from ncd.iq.sequences.series import Series
from ncd.iq.verbal.parser import Choice, detect_verbal_kind, parse_choices

_NUMBER = re.compile(r"[-+$£€]?\d[\d.,/ ]*%?")


def detect_kind(stem: str, options: tuple[str, ...]) -> str:
    """Return the kind that the wording of `stem` and `options` implies. MAIQ's category field is unreliable."""
    if any("![" in text for text in (stem, *options)):
        return "diagram"
    option_texts = strip_labels(options)
    try:
        span, number_format = parse_stem(stem)
        is_numeric = not options or any(parse_filling(text, number_format, 1, stem) for text in option_texts)
    except ParseError:
        return "sequence"  # it exceeds a limit, which `parse_question` reports
    has_series, verbal_kind = span.term_count > 2, detect_verbal_kind(stem, options)
    if verbal_kind == "analogy" and span.error:
        return verbal_kind
    if has_series and is_numeric and span.asks_for_misfit:
        return "misfit"
    options_are_terms = not has_series and len(list(filter(_NUMBER.fullmatch, option_texts))) > 2
    if options_are_terms and (verbal_kind == "classification" or span.asks_for_misfit):
        return "misfit"
    if has_series and len(span.prose) <= (3 if span.error else 1):
        return "sequence"
    if has_series and (None in span.terms or re.search(r"series|sequence|next|missing", stem, re.IGNORECASE)):
        return "sequence" if is_numeric else "other"
    if has_series and is_numeric and not any(term and term.is_letter for term in span.terms):
        # No verbal solver handles numbers.
        return "sequence" if verbal_kind or NEXT_TERM_REQUEST.search(stem.lower()) else "other"
    return verbal_kind or "other"


def parse_question(question: Question) -> Series | list[Choice]:
    """Return the choices of a verbal `question`, or the series of a numeric one. Raise `ParseError` on failure."""
    if question.kind in VERBAL_KINDS:
        return parse_choices(question)
    return parse_misfit(question) if question.kind == "misfit" else parse_series(question)
