"""Parsing of a question's text into a `Series`.

`_find_term_span` tokenizes a stem and separates the terms from labels, prose and listed options. `parse_stem` runs it
under each possible number format and selects one. `parse_series` and `parse_misfit` add the blanks and the options.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import groupby, pairwise
from typing import NamedTuple

from ncd.iq.question import ParseError, Question, strip_labels
from ncd.iq.sequences import lexer
from ncd.iq.sequences.arithmetic import MAX_TERMS, Number, Terms, count_literal_bits
from ncd.iq.sequences.lexer import CURRENCY, DECIMAL_COMMA, NBSP, PLAIN, THOUSANDS_COMMA, UNIT, NumberFormat, Term
from ncd.iq.sequences.plain_rules import find_plain_rule
from ncd.iq.sequences.search import find_cheapest_rule
from ncd.iq.sequences.series import Series

_MISFIT_TERM_COUNTS = range(4, 17)  # every term is tried as the misfit, so a longer series would be slow
_MAX_COST_RATIO = 0.8  # a parse is clearly simpler than another if it has less than this fraction of its cost

_BREAK = "¶"  # a token that a series cannot span
_ELLIPSIS = "..."
_ATTACHED_MARK = "¿"  # a question mark attached to a term; it is a blank only if there is no other blank

_ELLIPSES = r"(?:\.{2,}|(?:\. ){2,}\.)"
_BETWEEN_BRACKETED_ROWS = r"[)\]}][\s,;]*[(\[{](?=\s*[^\s,;)\]}]+[\s,;]+[^\s)\]}])"  # not between "(1/2) (?)"
# (pattern between rows, fewest rows and columns). A slash without spaces is more often a fraction bar.
_ROW_SEPARATORS = ((r"(?<![,;])\n", 2), (";", 2), (_BETWEEN_BRACKETED_ROWS, 2), ("/", 3))
_FULL_STOP = r"(?<!\.)\.(?=\s|$)"
_NAMED_NUMBER = r"(?:question|q|no|nr|problem|puzzle|exercise|ex|item|task|test|level|round|part|#)\.? ?#?\d+[\d.a-z]*"
_QUESTION_LABEL = re.compile(
    rf"^{_NAMED_NUMBER}(?: ?(?:of|/) ?\d+)?(?: -|[.:)])?\s+(?![,;])"  # "Q3. ", "Question 3 of 10 - "
    rf"|\b{_NAMED_NUMBER}(?: -\s|:)"  # "Now problem 3:"
    r"|^(?:[^\W\d]{2,} )?\d+ - (?=[^\s,;]+[,;] )"  # "Series 3 - "
    r"|^(?:[(\[][^\W_]{1,2}[)\]](?! *[(\[])|[①-⑳]|\*)\s+(?![,;])",  # "(3) ", "[b] "
    re.IGNORECASE,
)
_NOTE = re.compile(r"[(\[](?:\d+ [^\W\d]{2}[^()\[\]\d]*|[^\W\d]{2}[^()\[\]\d]*\d+)[)\]]")  # "(2 marks)", "[level 3]"
_PLACEHOLDER = r"[(\[]\s*(?:\?+|_+|\.{2,})?\s*[)\]]|(?:\\?_)+|[□▢◻☐]"
_BLANK = re.compile(rf"(?:{CURRENCY}{NBSP}?)?(?:{_PLACEHOLDER}|\?+)(?:{NBSP}{UNIT}|[%°]\w?)?")
_SEPARATOR = re.compile(rf"((?:[^\S{NBSP}]|[,;])+)")
_MISFIT_REQUEST = re.compile(
    r"(not|n't|(do|does|is|should)nt) ((an?|be|really|quite|supposed to) )*"
    r"(fit|belong|match|follow|(part|member|term|in|t?here|go|obey|conform|like|correct|right)\b)"
    r"|\bodd(?! numbers)\b|wrong|incorrect|differ(s|ent)?\b|out of (place|order|sequence|pattern)|stands out|except"
    r"|error|mistake|intruder|unlike|least like|misfit|misplaced|outlier|breaks|spoils|violates|remove|exclude",
    re.IGNORECASE,
)
_UNSUPPORTED_REQUEST = re.compile(
    r"\b(sum|product|total|average|mean|median|many|before|previous|preced\w+|after next|(\d+|n-?)(st|nd|rd|th)"
    r"|(four|fif|six|seven|eigh|nin|ten|eleven|twelf|\w+teen|\w+tie|hundred)th|(term|number) \d+)\b",
    re.IGNORECASE,
)
NEXT_TERM_REQUEST = re.compile(
    r"next|follows|following (number|term|letter)\b|continu|complet|missing|(comes?|is|goes) after|extend|fill|predict"
)
_HEADING = re.compile(r"(the|this|an?|solve|numbers?|letters?|series|sequence|pattern|puzzle|question|\W*\d*\W*)")
_NUMBER_WORDS = {"two": 2, "three": 3, "four": 4, "five": 5}


class _Token(NamedTuple):
    text: str
    term: Term | None
    follows_comma: bool  # or a semicolon

    @property
    def is_blank(self) -> bool:
        return self.text in ("?", _ELLIPSIS, _ATTACHED_MARK)


class TermSpan(NamedTuple):
    """The `terms` that were found in a stem, and the remaining words as `prose`."""

    terms: list[Term | None]  # None is a blank
    prose: list[str]
    has_explicit_blank: bool  # an ellipsis or the sentence's question mark does not count
    error: str  # why the terms may not be the complete series; empty if they are

    @property
    def term_count(self) -> int:
        return sum(term is not None for term in self.terms)

    @property
    def values(self) -> list[Number | None]:
        """The value of each term. A blank and an irrational root are None."""
        return [term.value if term else None for term in self.terms]

    @property
    def asks_for_misfit(self) -> bool:
        """Whether the prose asks which term does not fit. A final blank may be the sentence's question mark."""
        prose = " ".join(self.prose).lower()
        has_other_request = re.search(r"next|missing|replace|instead", prose) or _UNSUPPORTED_REQUEST.search(prose)
        return bool(_MISFIT_REQUEST.search(prose)) and not has_other_request and None not in self.terms[:-1]


def _strip_question_label(stem: str) -> str:
    """Return `stem` without its question number, quotation marks, and notes such as "(2 marks)"."""
    stem = re.sub(r"(?<!\S)(['\"])(.*?)\1", r"\2", stem)
    stem = _QUESTION_LABEL.sub(f"{_BREAK} ", _NOTE.sub(" ", stem))
    return re.sub(r"(?<!\S)\w\w?\)", f" {_BREAK} ", stem) if stem.count(")") > stem.count("(") else stem


def _mark_blanks(text: str) -> str:
    """Make each blank in `text` a separate token, and each sentence's question mark a break."""
    if lexer.is_punctuated(text):
        text = re.sub(r"_( _)+", "_", text)
    text = re.sub(rf"({_PLACEHOLDER}|\.{{2,}}) ?\?+", r"\1", text)
    text = re.sub(r"(?<![^ \n])([^\W\d_]{2,}) \?(?! *[,;])|(?<![^ \n,;])([^\W\d_]{2,})\?+", rf"\1\2 {_BREAK} ", text)
    text = re.sub(r"(?<=[^\s,;:(\[?=>$£€-])\?+", f" {_ATTACHED_MARK} ", text)
    return re.sub(_ELLIPSES, f" {_ELLIPSIS} ", _BLANK.sub(" ? ", text))


def _mark_breaks(text: str) -> str:
    """Insert breaks in `text`. A dash, a full stop or a colon separates terms only if it is used throughout."""
    is_punctuated = lexer.is_punctuated(text)

    def is_separator(pattern: str) -> bool:
        return not is_punctuated and len(re.findall(rf"\d *{pattern} *(?=-?\d)", text)) > 1

    if is_separator("-") and not re.search(r"\d +-?\d", text):
        text = re.sub(r"(?<=[\d?]) *- *", " ", text)
    text = re.sub(_FULL_STOP, " " if is_separator(_FULL_STOP) else f" {_BREAK} ", text)
    if is_separator(":") and not re.search(r"\d:\d+[\s,;]+\d+:", text):
        text = text.replace(":", " ")
    elif len(re.findall(r"\d:\d", text)) < 2:  # two or more are times or ratios, which stay intact and are rejected
        text = text.replace(":", f" {_BREAK} ")
    lines = text.splitlines()
    if any(map(lexer.is_punctuated, lines)):  # a line without commas is then a heading or an option
        lines = [line if re.search("[,;]", line) else f"{_BREAK} {line} {_BREAK}" for line in lines]
    return " ".join(lines)


def _strip_brackets(word: str) -> str:
    """Return `word` without the brackets that may enclose a complete series."""
    word = re.sub(r"^[`*{\[]+|[`*}\]]+$", "", word) or word
    if word.count("(") > word.count(")"):
        return word.removeprefix("(")
    return word.removesuffix(")") if word.count(")") > word.count("(") else word


def _split_tokens(text: str) -> list[_Token]:
    pieces = ["", *_SEPARATOR.split(text)]
    pairs = zip(pieces[::2], map(_strip_brackets, pieces[1::2]), strict=True)
    return [_Token(word, lexer.parse_term(word), bool(separator.strip())) for separator, word in pairs if word]


def _strip_heading(tokens: list[_Token]) -> list[_Token]:
    """Remove a heading such as "Riddle 3" from "Riddle 3 2, 4, 8". No comma follows the 3, so it is not a term."""
    if len(tokens) > 4 and tokens[0].text.isalpha() and not tokens[0].term and tokens[1].text.isdigit():
        comma_flags = [token.follows_comma for token in tokens[1:5]]
        if tokens[2].term and comma_flags == [False, False, True, True]:
            return tokens[2:]
    return tokens


def _replace_variables(tokens: list[_Token]) -> list[_Token]:
    """Return `tokens` with a blank for each variable, such as the x in "2, 4, x, 16"."""
    tokens = list(tokens)
    for i, token in enumerate(tokens):
        neighbors = [tokens[i - 1]] if i and token.follows_comma else []
        neighbors += [following for following in tokens[i + 1 : i + 2] if following.follows_comma]
        is_among_numbers = neighbors and all(other.is_blank or re.search(r"\d", other.text) for other in neighbors)
        letters = {text.lower() for text, term, follows_comma in tokens if term and term.is_letter and follows_comma}
        if token.text.lower() in ("x", "y", "n", "*") and is_among_numbers and letters <= {"x", "y", "n"}:
            tokens[i] = _Token("?", None, token.follows_comma)
    return tokens


def _find_spans(tokens: list[_Token]) -> list[range]:
    """Return the index ranges of consecutive terms and blanks. Letters and numbers form separate ranges."""
    spans, start, previous_term = [], 0, None
    for i, token in enumerate(tokens):
        if not token.term and not token.is_blank:
            spans.append(range(start, i))
            start, previous_term = i + 1, None
        elif token.term:
            if previous_term and previous_term.is_letter != token.term.is_letter:
                spans.append(range(start, i))
                start = i
            previous_term = token.term
    return [*spans, range(start, len(tokens))]


def _trim_listed_options(tokens: list[_Token], span: range) -> range:
    """End `span` at its last comma-separated blank, as in "2, 4, 8, ? (1) 10 (2) 16"."""
    comma_indices = [i for i in span[1:] if tokens[i].follows_comma]
    if len(comma_indices) > 1 and tokens[comma_indices[-1]].is_blank:
        return range(span.start, next((i for i in span if i > comma_indices[-1] and not tokens[i].is_blank), span.stop))
    return span


def _find_unparsed_neighbor(tokens: list[_Token], span: range) -> str:
    """Return a token next to `span` that appears to belong to the series but is not a term, or "" if none does."""

    def is_numeric(i: int) -> bool:
        return 0 <= i < len(tokens) and (tokens[i].is_blank or any(map(str.isnumeric, tokens[i].text)))

    before, after = span.start - 1, span.stop
    if before >= 0 and tokens[before].text != _BREAK:
        is_operator = re.fullmatch(r"[-+*/^=\u00d7÷]", tokens[before].text)
        if is_numeric(before) or (is_numeric(before - 1) and (tokens[span.start].follows_comma or is_operator)):
            return tokens[before].text
    if after < len(tokens) and tokens[after].text != _BREAK:
        if tokens[after - 1].is_blank and not tokens[after].follows_comma:
            return ""
        if is_numeric(after) or (is_numeric(after + 1) and tokens[after + 1].text != _ATTACHED_MARK):
            return tokens[after].text
    return ""


def _resolve_blanks(tokens: list[_Token]) -> tuple[list[Term | None], str]:
    """Return (terms, error). If there is an explicit blank, an ellipsis means an unknown number of terms."""
    tokens = [token for token in tokens if token.text != _ATTACHED_MARK]
    has_explicit_blank = any(token.text == "?" for token in tokens)
    if has_explicit_blank or (tokens and tokens[0].text == tokens[-1].text == _ELLIPSIS):
        while tokens and tokens[0].text == _ELLIPSIS:
            tokens.pop(0)
    if not has_explicit_blank:
        return [token.term for token in tokens], ""
    omits_terms = any(first.text == _ELLIPSIS and second.term for first, second in pairwise(tokens))
    error = "the series omits terms at '...'; list every term" if omits_terms else ""
    return [token.term for token in tokens if token.text != _ELLIPSIS], error


def _is_separated_by_ellipses(tokens: list[_Token]) -> bool:
    """Return whether `tokens` have at least three terms, with an ellipsis and no comma between each two."""
    indices = [i for i, token in enumerate(tokens) if token.term]
    gaps = [tokens[start + 1 : end + 1] for start, end in pairwise(indices)]
    return len(gaps) > 1 and all(
        any(token.text == _ELLIPSIS for token in gap) and not any(token.follows_comma for token in gap) for gap in gaps
    )


def _find_term_span(text: str) -> TermSpan:
    """Return the series in `text`, which has normalized symbols and numerals and no question label."""
    if lexer.is_punctuated(text):
        text = lexer.join_mixed_numbers(text)
    if re.search(r"\d *::", text):
        raise ParseError("analogies between numbers ('::') are not supported; enter a series instead")
    marked_text = _mark_breaks(_mark_blanks(lexer.join_units(text, min_count=2)))
    tokens = _replace_variables(_strip_heading(_split_tokens(marked_text)))

    def rank_span(span: range) -> tuple[bool, bool]:
        term_count = sum(tokens[i].term is not None for i in span)
        return term_count > 1 and any(tokens[i].text in ("?", _ELLIPSIS) for i in span), term_count > 2

    spans = [_trim_listed_options(tokens, span) for span in _find_spans(tokens)]
    span = max(spans, key=lambda span: (rank_span(span), len(span)))
    if _is_separated_by_ellipses([tokens[i] for i in span]):
        return _find_term_span(re.sub(rf"{_ELLIPSES}(?![.\s]*$)", " ", text))
    terms, error = _resolve_blanks([tokens[i] for i in span])
    if span and (unparsed := _find_unparsed_neighbor(tokens, span)):
        error = f"{unparsed.replace(NBSP, ' ')!r} is not a valid term; write it as a number"
    elif rank_span(span)[1] and sum(rank_span(other) == rank_span(span) for other in spans) > 1:
        error = "the stem contains more than one series; enter one at a time, and pass choices as options"
    prose = [token.text for i, token in enumerate(tokens) if i not in span and token.text != _BREAK]
    return TermSpan(terms, prose, any(tokens[i].text == "?" for i in span), error)


def _get_longest_segment(span: TermSpan) -> Terms:
    """Return the longest sequence of consecutive terms in `span` that has no blank or irrational root."""
    segments = [list(group) for _, group in groupby(span.values, lambda value: value is None)]
    return max((tuple(value for value in segment if value is not None) for segment in segments), key=len)[:MAX_TERMS]


def _compute_relative_cost(span: TermSpan) -> float:
    """Return the cost of the simplest rule for `span`, as a fraction of the cost of listing its terms."""
    if find_plain_rule(span.values):
        return 0.0
    terms = _get_longest_segment(span)
    return find_cheapest_rule(terms, 1)[0] / count_literal_bits(terms) if len(terms) > 2 else 1.0


def _compute_max_ratio(span: TermSpan) -> Number:
    magnitudes = [abs(Fraction(term.square)) for term in span.terms if term and term.square]
    return max((Fraction(max(pair), min(pair)) for pair in pairwise(magnitudes)), default=1)


def _is_monotonic(span: TermSpan) -> bool:
    squares = [term.square for term in span.terms if term]
    return squares in (sorted(set(squares)), sorted(set(squares), reverse=True))


def _resolve_mixed_numbers(text: str) -> str:
    """Join "1 1/2" into one term in a space-separated `text`, if that gives a clear rule that is also simpler."""
    joined_text = lexer.join_mixed_numbers(text)
    if joined_text == text or lexer.is_punctuated(text):
        return text
    split, joined = _find_term_span(text), _find_term_span(joined_text)
    if joined.term_count < 3:
        if split.term_count == 3 and text.count("/") == 1 and not _is_monotonic(split):  # as in "1 1/2 2"
            raise ParseError("the mixed number leaves only 2 terms; add terms, or separate them with commas")
        return text
    if len(_get_longest_segment(joined)) < 3:  # a blank in the middle leaves too few terms for a rule
        return joined_text if _is_monotonic(joined) and not _is_monotonic(split) else text
    joined_cost, split_cost = (find_cheapest_rule(_get_longest_segment(span), 2)[0] for span in (joined, split))
    return joined_text if joined_cost < split_cost and _compute_relative_cost(joined) < _MAX_COST_RATIO else text


def _list_number_formats(text: str) -> list[NumberFormat]:
    """Return the number formats that `text` may use, most common first."""
    inner_comma_count = len(re.findall(r"\d,\d", text))
    if re.search(rf"\d,-\d|(?:[{lexer.VULGAR})]|\^\d+),\d", text):  # a comma without a space separates these terms
        return [PLAIN]
    if not inner_comma_count:
        formats = [PLAIN, DECIMAL_COMMA]  # points may be thousands separators
    elif re.search(r"\d,[?_(]", text) and re.search(r"\d, \d", text):  # spaces after commas are inconsistent
        formats = [THOUSANDS_COMMA, PLAIN]
    elif inner_comma_count == 1 and re.search(r"\d,\s", text):  # a missing space is equally likely
        formats = [THOUSANDS_COMMA, PLAIN, DECIMAL_COMMA]
    else:
        formats = [THOUSANDS_COMMA, DECIMAL_COMMA, PLAIN]
    if len(re.findall(r";|,\s", text)) > 1 and lexer.normalize_numerals(text, lexer.THOUSANDS_SPACE) != text:
        return [lexer.DECIMAL_COMMA_AND_SPACE if inner_comma_count else lexer.THOUSANDS_SPACE, *formats]
    return formats


def _has_split_numeral(terms: Sequence[Term | None]) -> bool:
    """Return whether one of `terms` is the tail of a numeral, such as 000. Uniform zero padding does not count."""
    texts = [term.text for term in terms if term]
    return any(re.fullmatch(r"0\d\d(\.\d+)?", text) for text in texts) and len(set(map(len, texts))) > 1


def _find_spans_by_format(text: str) -> dict[NumberFormat, TermSpan]:
    """Return the distinct parses of `text` that have at least three terms, most common format first."""
    spans: dict[NumberFormat, TermSpan] = {}
    for number_format in _list_number_formats(text):
        if (normalized := lexer.normalize_numerals(text, number_format)) is not None:
            span = _find_term_span(normalized)
            if span.term_count > 2 and not _has_split_numeral(span.terms) and span not in spans.values():
                spans[number_format] = span
    if THOUSANDS_COMMA in spans and re.search(r"\d[^\s;]*,\s", text):
        spans.pop(DECIMAL_COMMA, None)  # commas separate the terms, so none is a decimal separator
    elif re.search(r"\d,\d", text) and not re.search(r"\d,\s+\W?\d|\d,\s*[?_]", text) and len(spans) > 1:
        spans.pop(PLAIN, None)  # commas do not separate the terms
    return spans


def _differ_only_in_scale(spans: list[TermSpan]) -> bool:
    """Return whether `spans` are like the two parses of "1.125, 1.250, 1.375", which give the same answer text."""
    if len({len(span.terms) for span in spans}) > 1:
        return False
    pairs = zip(spans[0].terms, spans[-1].terms, strict=True)
    return all(first.square != second.square for first, second in pairs if first and second)


def parse_stem(stem: str) -> tuple[TermSpan, NumberFormat]:
    """Return the terms in `stem` and their format. For an ambiguous "1,250", rule cost decides, then convention."""
    text = _resolve_mixed_numbers(_strip_question_label(lexer.normalize_symbols(stem)))
    ambiguity_error = "the commas or spaces between terms are ambiguous; separate the terms with semicolons"
    if not (spans := _find_spans_by_format(text)):
        span = _find_term_span(text)
        return span._replace(error=ambiguity_error) if _has_split_numeral(span.terms) else span, PLAIN
    default = next(iter(spans))
    if len(spans) == 1 or _differ_only_in_scale(list(spans.values())):
        return spans[default], default
    costs = {number_format: _compute_relative_cost(span) for number_format, span in spans.items()}
    best, second_best, *_ = sorted(costs, key=costs.__getitem__)
    if costs[best] < _MAX_COST_RATIO * costs[second_best]:
        return spans[best], best
    if default == DECIMAL_COMMA:  # no convention says whether "1,5, 2,7, 3,4" has three terms or six
        return spans[default]._replace(error=ambiguity_error), default
    if default == THOUSANDS_COMMA and PLAIN in spans:  # "6, 24, 60,120" lacks a space, but "5, 30, 1,680" does not
        default = min((default, PLAIN), key=lambda number_format: _compute_max_ratio(spans[number_format]))
    return spans[default], default


def rejoin_mixed_numbers(stem: str, options: tuple[str, ...]) -> tuple[str, ...]:
    """Return `options` with "3", "1/2" merged into "3 1/2", if the series in `stem` also has mixed numbers."""
    with suppress(ParseError):  # it is reported when the question is parsed
        has_mixed_number = any(term and NBSP in term.text for term in parse_stem(stem)[0].terms)
        if has_mixed_number and options and not any(" " in option for option in options):
            return tuple(option.replace(NBSP, " ") for option in lexer.join_mixed_numbers(" ".join(options)).split(" "))
    return options


def parse_filling(text: str, number_format: NumberFormat, blank_count: int, stem: str) -> tuple[Term, ...] | None:
    """Return the terms in `text`, an option or answer key for a `stem` in `number_format`, or None if it has none.

    A parse with `blank_count` terms is preferred. There can be more terms if the stem marks too few blanks.
    """
    formats = [lexer.THOUSANDS_SPACE, THOUSANDS_COMMA]
    if number_format.decimal == ",":
        formats.insert(0, lexer.DECIMAL_COMMA_AND_SPACE)
    elif "," not in stem:
        formats.append(DECIMAL_COMMA)
    text = lexer.join_units(lexer.normalize_symbols(text).rstrip(". "), min_count=1)
    filling = None
    for normalized in filter(None, (lexer.normalize_numerals(text, candidate) for candidate in (*formats, PLAIN))):
        for variant in (lexer.join_mixed_numbers(normalized), normalized):
            terms = [token.term for token in _split_tokens(variant)]
            filling = tuple(filter(None, terms)) if terms and all(terms) else None
            if filling and len(filling) == blank_count:
                return filling
    return filling


def _count_requested_terms(span: TermSpan) -> int:
    """Return how many terms the prose requests, for a `span` without an explicit blank."""
    prose = " ".join(span.prose).lower()
    if span.asks_for_misfit:
        raise ParseError('the question asks for the term that does not fit; set kind="misfit"')
    has_only_heading = all(_HEADING.fullmatch(word.lower()) for word in span.prose)
    has_other_request = _UNSUPPORTED_REQUEST.search(prose) or re.search("wrong|incorrect", prose)
    if has_other_request or not (has_only_heading or None in span.terms or NEXT_TERM_REQUEST.search(prose)):
        raise ParseError("the question does not ask for the next term; mark the missing term with '?'")
    match = re.search(rf"next (\d|{'|'.join(_NUMBER_WORDS)})\b", prose)
    return (_NUMBER_WORDS.get(match[1]) or int(match[1])) if match else 1


def _validate_units(terms: list[Term], option_terms: list[Term]) -> None:
    """Raise if units differ. A missing suffix may change the scale, as in "500, 1k"; a missing currency may not."""
    has_suffix = any(term.suffix for term in terms)
    if units := {term.unit for term in terms if term.unit or has_suffix}:
        units |= {term.unit for term in option_terms if term.unit}
    if len(units) > 1:
        names = {term.unit: (term.prefix + term.suffix).strip() or "none" for term in (*terms, *option_terms)}
        raise ParseError(f"the units differ ({', '.join(names[unit] for unit in sorted(units))}); use a single unit")


def _parse_options(
    question: Question, span: TermSpan, number_format: NumberFormat, blank_count: int
) -> list[tuple[Term, ...] | None]:
    texts = strip_labels(question.options)
    options = [parse_filling(text, number_format, blank_count, question.stem) for text in texts]
    if texts and not any(options):
        raise ParseError(f"none of the options {texts} is a number; pass numeric options")
    for text, option in zip(texts, options, strict=True):
        if any(map(str.isnumeric, text)) and (not option or len({term.is_letter for term in option}) > 1):
            raise ParseError(f"option {text!r} is not a valid term; write it as a number")
    option_terms = [term for option in options for term in option or ()]
    if _has_split_numeral(option_terms):
        raise ParseError(f"the commas in the options {texts} are ambiguous; separate the options with semicolons")
    _validate_units([term for term in span.terms if term], option_terms)
    return options


def _reject_grid(stem: str, span: TermSpan, number_format: NumberFormat) -> None:
    """Raise if `stem` has rows of equal length, unless `span` has all their cells and follows a plain rule."""
    if re.search(r"\d, *\?\s*\n[^,?]*$", stem):  # the lines without commas list the options
        return
    stem = re.sub(r"(?m)^ *\||\| *$", "", re.sub(r"\s/+\s|//|\\\\", "; ", stem))  # a table's borders are not rows
    text = _strip_question_label(lexer.normalize_symbols(stem))
    text = lexer.normalize_numerals(text, number_format) or text
    if any(term and NBSP in term.text for term in span.terms):
        text = lexer.join_mixed_numbers(text)
    for separator, min_size in _ROW_SEPARATORS:
        rows = map(_find_term_span, re.split(separator, text)) if re.search(separator, text) else ()
        lengths = [len(row.terms) for row in rows if len(row.terms) > 1 or (row.terms and not row.prose)]
        if len(lengths) < min_size or (width := lengths[0]) < min_size:
            continue
        may_omit_blank = min(len(lengths), width) > 2
        is_grid = set(lengths[:-1]) == {width} and width - may_omit_blank <= lengths[-1] <= width
        if is_grid and not (len(span.terms) == sum(lengths) and find_plain_rule(span.values)):
            reason = f"the terms form a grid of {len(lengths)} rows of {width}, and grids are not supported"
            raise ParseError(f"{reason}; if they are one series, separate all terms with commas")


def parse_series(question: Question) -> Series:
    """Return the series of a sequence `question`, with one or two blanks. Raise `ParseError` on failure."""
    span, number_format = parse_stem(question.stem)
    _reject_grid(question.stem, span, number_format)
    terms = list(span.terms)
    if len(terms) > MAX_TERMS:
        raise ParseError(f"expected at most {MAX_TERMS} terms, found {len(terms)}; shorten the series")
    if span.error:
        raise ParseError(span.error)
    if span.term_count < 3:
        raise ParseError(f"expected at least 3 terms, found {span.term_count}; add more terms")
    blank_count = max(terms.count(None), 1 if span.has_explicit_blank else _count_requested_terms(span))
    if options := _parse_options(question, span, number_format, blank_count):
        blank_count = max(len(option) for option in options if option)
        while terms[-2:] == [None, None] and terms.count(None) > blank_count:
            terms.pop()
    terms += [None] * (blank_count - terms.count(None))
    if terms.count(None) > 2:
        raise ParseError(f"expected at most 2 blanks, found {terms.count(None)}; ask for fewer terms")
    fillings = tuple(option if option and len(option) == terms.count(None) else None for option in options)
    return Series(tuple(terms), fillings, number_format)


def parse_misfit(question: Question) -> Series:
    """Return the series of a misfit `question`, without blanks. If the stem has no terms, the options are used."""
    span, number_format = parse_stem(question.stem)
    _reject_grid(question.stem, span, number_format)
    if span.term_count < 3:
        span, number_format = parse_stem("; ".join(filter(re.compile(r"\d").search, strip_labels(question.options))))
    if span.error:
        raise ParseError(span.error)
    if span.term_count not in _MISFIT_TERM_COUNTS:
        raise ParseError(f"found {span.term_count} terms; give {_MISFIT_TERM_COUNTS[0]} to {_MISFIT_TERM_COUNTS[-1]}")
    options = _parse_options(question, span, number_format, 1)
    fillings = tuple(option if option and len(option) == 1 else None for option in options)
    return Series(tuple(filter(None, span.terms)), fillings, number_format)
