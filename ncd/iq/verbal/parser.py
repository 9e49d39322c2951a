"""Parsing of a verbal question's text into the choices that a solver scores."""

import re
from collections.abc import Sequence
from itertools import combinations, dropwhile, product
from typing import NamedTuple

from ncd.iq.question import Answer, ParseError, Question, strip_labels

ChoiceWords = Sequence[tuple[str, ...]]  # `Choice.words` of each choice

_MAX_CHOICES = 100
_IS_TO = re.compile(
    r"(.+?)\s+(?:is|are)(?: to)?\s+(.+?),?\s+(?:as|like|what)\s+(.+?)\s+(?:is|are) to\b(.*)", re.IGNORECASE
)
_COLON_ANALOGY = re.compile(r"(?:[^:]+: )*?([^:]+):([^:]+)(?:::|=)([^:]+):(.*)")
_HEADING_WORD = r"\b(?:analog\w+|complete|questions?|section|part|exercise|quiz|test|verbal|vocabulary)\b"
_HEADING_LINE = re.compile(rf"[^,?]*(?:{_HEADING_WORD}|\d)[^,?]*|\W*(?:synonyms|antonyms|opposites)\W*", re.IGNORECASE)
_HEADING_PREFIX = re.compile(rf"^(?:[^:.]*{_HEADING_WORD}[^:.]*[:.]|q?\d+[.):])\s+", re.IGNORECASE)
_LEADING_SENTENCE = re.compile(r"^.*\w(?:[:?]|(?<=\w{4})\.| -) (?=\S)")
_INTERROGATIVE = re.compile(r"^\s*(what|which)\b[^?:,]*", re.IGNORECASE)  # equivalent to a blank
_PAIR = re.compile(r"([^:]+?)\s*(?::|\bis to\b)\s*([^:]+?)\s*(?:::|\bas\b|:|$)[\s?_\\:.]*", re.IGNORECASE)
_WORD_GROUP = re.compile(r"^\s*([A-Z][A-Z -]+)\s*\(([^()\n]+)", re.MULTILINE)
_ODD_ONE_OUT = re.compile(
    r"odd (one|word|man)( out)?|(not|n'?t|least likely) (belong|fit)|different (word|from)|least like|unlike the",
    re.IGNORECASE,
)
_WORD = r"[a-zA-Z'-]+(?: [a-zA-Z'-]+)?"
_WORD_LIST = re.compile(rf"{_WORD}(?: ?[,;] ?{_WORD}){{3,}}[.?]?")
_SYNONYM = re.compile(
    r"closest|most similar|similar in|synonym|same (as|meaning)|nearest in meaning|means the same", re.IGNORECASE
)
_ANTONYM = re.compile(
    r"antonym|(^|[\n:.])\W*opposite\W+\w"
    r"|\b(words?|means?|most|nearly|which)\b.* opposites?\b(?! (direction|side|end|corner|face))"
    r"|\bthe opposite (of|to)\b|opposite (in )?(meaning|word)",
    re.IGNORECASE,
)
_WORD_PUZZLE = re.compile(r"anagram|(?<!capital )letters|\d-letter|\(\s*\)", re.IGNORECASE)
_INSTRUCTION = re.compile(r"\b(?:OPPOSITES?|ANTONYMS?|SYNONYMS?|SAME|SIMILAR|CLOSEST|MOST|NEARLY|MEANING|CAPITALS)\b")
_PAIR_REQUEST = re.compile(r"\b(two|2) \w|\b(which|what) pair\b|\bpair of\b", re.IGNORECASE)
_NONE_OF_THESE = re.compile(r"none of (the above|these).*", re.IGNORECASE)


class Choice(NamedTuple):
    """A candidate `answer` and its `words`: (a, b, c, d) of an analogy, two to compare, or one to classify."""

    words: tuple[str, ...]
    answer: Answer


def _normalize_phrase(text: str) -> str:
    return " ".join(text.strip(" \t\n\xa0.,:;?\"'\u2018\u2019\u201c\u201d()_\\").lower().split())


def _has_instruction(line: str) -> bool:
    return any(pattern.search(line) for pattern in (_ODD_ONE_OUT, _SYNONYM, _ANTONYM, _WORD_PUZZLE))


def _split_lines(stem: str) -> list[str]:
    """Return the nonempty lines of `stem`, without the heading lines that precede a complete question."""
    lines = [" ".join(line.split()) for line in stem.replace("\u2019", "'").splitlines() if line.strip()]
    for index, line in enumerate(lines):
        if _IS_TO.match(line) or _COLON_ANALOGY.match(line):
            return lines[index:]
    body = list(dropwhile(_HEADING_LINE.fullmatch, lines))
    if body and _has_instruction(body[0]):
        return body
    return body if _WORD_LIST.fullmatch("\n".join(body)) and not any(map(_has_instruction, lines)) else lines


def _match_stem_pair(lines: list[str]) -> re.Match[str] | None:
    """Return the match of the last of `lines` that is a pair such as "hand : glove". A heading can also match."""
    texts = (text for line in lines[::-1] for text in (_HEADING_PREFIX.sub("", line), line))
    return next(filter(None, map(_PAIR.fullmatch, texts)), None)


def detect_verbal_kind(stem: str, options: tuple[str, ...]) -> str:
    """Return the verbal kind that the wording of `stem` and `options` implies, or "" if there is none."""
    lines = _split_lines(stem)
    text, first_line = "\n".join(lines), next(iter(lines), "")
    has_pairs = options and _match_stem_pair(lines) and all(map(_PAIR.fullmatch, strip_labels(options)[:2]))
    if _COLON_ANALOGY.match(first_line) or _IS_TO.match(first_line) or has_pairs:
        return "analogy"
    if len(_WORD_GROUP.findall(stem)) == 2 and "analogy" in stem.lower():
        return "analogy"
    is_word_list = not options and _WORD_LIST.fullmatch(text)
    if _ODD_ONE_OUT.search(text) or is_word_list or (not lines and len(options) > 2):
        return "classification"
    if _WORD_PUZZLE.search(text):
        return ""
    if _ANTONYM.search(text):
        return "antonym"
    if _SYNONYM.search(text) or (re.fullmatch(rf"(?:to )?{_WORD}", _normalize_phrase(text)) and len(options) > 1):
        return "synonym"
    return "analogy" if re.fullmatch(rf"{_WORD} ?(?::| is to ) ?{_WORD}[ :?]*", text) and not options else ""


def _split_word_list(text: str) -> list[str]:
    text = re.sub(r"(?:^|\s)\(?[a-hA-H][.)]\s", ",", _NONE_OF_THESE.sub("", text))
    parts = re.split(r"[,\n()]|\s(?:or|and)\s(?!.*,)" if "," in text else r"\s+(?:or\s+)?", text)
    return [word for part in parts if (word := _normalize_phrase(part))]


def _split_open_question(lines: list[str]) -> tuple[str, str]:
    """Return (instruction, word list). The list is on later lines, or else before or after the instruction."""
    lines = [line.replace(";", ",") for line in lines]
    if len(lines) != 1:
        return next(iter(lines), ""), "\n".join(lines[1:])
    parts = [part for part in re.split(r"[?:(]| - |(?<=\w\w)\. ", lines[0], maxsplit=1) if _normalize_phrase(part)]
    if len(parts) == 2:
        return (parts[1], parts[0]) if parts[0].count(",") > max(1, parts[1].count(",")) else (parts[0], parts[1])
    match = _ODD_ONE_OUT.search(lines[0])
    return lines[0], lines[0][match.end() :] if match else lines[0] if "," in lines[0] else ""


def _parse_candidates(question: Question, word_list: str = "") -> list[Choice]:
    """Return a one-word choice for each option of `question`, or for each word in `word_list` if it has none."""
    if not question.options:
        return [Choice((word,), Answer(word, "")) for word in _split_word_list(word_list)]
    return [
        Choice((word,), Answer(text, "", (number,)))
        for number, text in enumerate(strip_labels(question.options), 1)
        if (word := _normalize_phrase(text)) and not _NONE_OF_THESE.match(text)
    ]


def _parse_analogy(question: Question, lines: list[str]) -> list[Choice]:
    if len(groups := _WORD_GROUP.findall(question.stem)) == 2 and not question.options:
        (a, b_list), (c, d_list) = groups
        pairs = product(_split_word_list(b_list), _split_word_list(d_list))
        return [Choice((_normalize_phrase(a), b, _normalize_phrase(c), d), Answer(f"{b}, {d}", "")) for b, d in pairs]
    first_line = re.sub(r"(?i)^q?\d+[.)] ", "", next(iter(lines), ""))
    if match := _IS_TO.match(first_line) or _COLON_ANALOGY.match(first_line):
        parts = [_INTERROGATIVE.sub("", part) for part in (_LEADING_SENTENCE.sub("", match[1]), *match.groups()[1:])]
        words = list(map(_normalize_phrase, parts))
        blank_indices = [index for index, word in enumerate(words) if not word]
        if blank_indices[-2:] != [2, 3]:
            index = blank_indices[-1] if blank_indices else 3
            candidates = _parse_candidates(question, "\n".join(["" if blank_indices else parts[3], *lines[1:]]))
            return [Choice((*words[:index], word, *words[index + 1 :]), answer) for (word,), answer in candidates]
        lines = [f"{words[0]} : {words[1]}"]  # the options are pairs
    if not (stem_pair := _match_stem_pair(lines)):
        return []
    return [
        Choice(tuple(map(_normalize_phrase, (*stem_pair.groups(), *option_pair.groups()))), answer)
        for (text,), answer in _parse_candidates(question)
        if (option_pair := _PAIR.fullmatch(text))
    ]


def _parse_word_pairs(question: Question, word_list: str) -> list[Choice]:
    """Return the options if they are pairs, else the product of two parenthesized groups, else all word pairs."""
    options = _parse_candidates(question)
    choices = [Choice(tuple(re.split(r" ?[,:/] ?| - | and ", text)), answer) for (text,), answer in options]
    if choices and all(len(choice.words) == 2 for choice in choices):
        return choices
    groups = [_parse_candidates(question, group) for group in re.findall(r"\(([^()]+,[^()]+)\)", question.stem)]
    has_groups = len(groups) == 2 and not question.options
    pairs = product(*groups) if has_groups else combinations(_parse_candidates(question, word_list), 2)
    return [
        Choice(x_words + y_words, Answer(f"{x.text}, {y.text}", "", x.option_numbers + y.option_numbers))
        for (x_words, x), (y_words, y) in pairs
    ]


def _find_query_word(stem: str, instruction: str) -> str:
    """Return the word whose synonym or antonym is requested, identified by capitals, quotes or position."""
    for pattern, text in (
        (r"\b([A-Z][A-Z -]+[A-Z])\b", "" if instruction.isupper() else _INSTRUCTION.sub("", stem)),
        (r"(?<!\w)[\"'\u2018\u201c](.+?)[\"'\u2019\u201d](?!\w)", stem),
        (rf"[:\n]\s*({_WORD})\W*$", instruction),
        (r"(?i).*\b(?:to|as|of|for)\s+(?:the word\s+)?(.+)", instruction),
        (r"(?i)\b(?:opposite|antonym|synonym)\W+(\w.*)", instruction),
        (r"(?i)(.+?)(?:\W+(?:opposite|antonym|synonym)\W*)?$", instruction),
    ):
        if match := re.search(pattern, text):
            return _normalize_phrase(match[1])
    return ""


def _parse_synonym_or_antonym(question: Question, lines: list[str]) -> list[Choice]:
    instruction, word_list = ("\n".join(lines), "") if question.options else _split_open_question(lines)
    if _PAIR_REQUEST.search(instruction):
        return _parse_word_pairs(question, word_list)
    query_word, candidates = _find_query_word("\n".join(lines), instruction), _parse_candidates(question, word_list)
    return [Choice((query_word, word), answer) for (word,), answer in candidates if word != query_word]


def parse_choices(question: Question) -> list[Choice]:
    """Return the choices of the verbal `question`. Raise `ParseError` if there are too few or too many."""
    lines = _split_lines(question.stem)
    if question.kind == "classification":
        choices = _parse_candidates(question, _split_open_question(lines)[1])
    else:
        choices = (_parse_analogy if question.kind == "analogy" else _parse_synonym_or_antonym)(question, lines)
    min_count = 3 if question.kind == "classification" else 2
    if (count := len({choice.words for choice in choices})) < min_count:
        raise ParseError(f"expected at least {min_count} distinct options, found {count}; pass them with --options")
    if len(choices) > _MAX_CHOICES:
        raise ParseError(f"expected at most {_MAX_CHOICES} choices, found {len(choices)}; remove some options")
    return choices
