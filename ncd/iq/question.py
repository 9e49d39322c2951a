"""Questions, answers and errors, and the parsing of option lists with labels such as "A." or "2)"."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from click import ClickException

NUMERIC_KINDS = ("sequence", "misfit")
VERBAL_KINDS = ("analogy", "classification", "synonym", "antonym")
SOLVABLE_KINDS = (*NUMERIC_KINDS, *VERBAL_KINDS)
CATEGORY_BY_KIND = {  # the IQ10k paper's categories
    **dict.fromkeys(NUMERIC_KINDS, "Sequence"),
    **dict.fromkeys(VERBAL_KINDS, "Verbal"),
    "diagram": "Diagram",
    "other": "Other",
}

_LABEL = re.compile(
    r"(?:option )?[(\[]?(?:"
    r"(?P<letter>[a-z]|[ivx]+)(?: ?[.:)\]=]\s*| - |\s+)"
    r"|(?P<number>\d\d?)(?:[)\]]\s*|[.:]\s+| - )"  # 1.5 is a number, and "1. 5" is a labeled option
    r")",
    re.IGNORECASE,
)
_LABEL_SEQUENCES = (
    list(string.ascii_lowercase),
    ["i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x"],
    [str(n) for n in range(1, 100)],
)
_GROUPED_NUMERAL = re.compile(r"\D*[1-9]\d{0,2}(,\d{3})+(\.\d+)?\D*")


class MissingResourceError(ClickException):
    """A model, file or package that a solver needs is unavailable. The message says how to get it."""


class ParseError(ValueError):
    """A question has a solvable kind, but its text cannot be parsed. The message gives the cause."""


@dataclass(frozen=True)
class Question:
    """Question `id` of `suite`: its `kind` (a key of `CATEGORY_BY_KIND`), `stem` text, `options` and answer key."""

    suite: str
    id: str
    kind: str
    stem: str
    options: tuple[str, ...] = ()
    answer: tuple[int, ...] | str | None = None  # 1-based option numbers, or text; None if unpublished
    hint: str = ""


class Answer(NamedTuple):
    """A solver's answer `text`, its `explanation`, and the 1-based `option_numbers` that it selects."""

    text: str
    explanation: str
    option_numbers: tuple[int, ...] = ()


def _are_consecutive(labels: list[re.Match[str]]) -> bool:
    names = sorted((label["letter"] or label["number"]).lower() for label in labels)
    windows = (sequence[start : start + len(names)] for sequence in _LABEL_SEQUENCES for start in range(len(sequence)))
    return len(names) > 1 and names in map(sorted, windows)


def strip_labels(options: Sequence[str]) -> list[str]:
    """Return `options` without their labels. Labels must be consecutive, so that "a cat" keeps its article."""
    texts = [option.strip() for option in options]
    labels = [label for text in texts if (label := _LABEL.match(text)) and label.end() < len(text)]
    if len(labels) < len(texts) or not _are_consecutive(labels):
        return texts
    return [text[label.end() :] for text, label in zip(texts, labels, strict=True)]


def _split_at_labels(line: str) -> list[str]:
    starts = [match.end() for match in re.finditer(r"^|[\s,;]+", line)]
    labels = [label for start in starts if (label := _LABEL.match(line, start)) and re.search(r"[^\w\s]", label[0])]
    if not _are_consecutive(labels) or labels[0].start():
        return []
    ends = [*(label.start() for label in labels[1:]), len(line)]
    return [line[label.start() : end].strip(" \n,;") for label, end in zip(labels, ends, strict=True)]


def split_options(arguments: Sequence[str]) -> tuple[str, ...]:
    """Return the options in the command-line `arguments`, which hold either one option each or all in one."""
    if labeled_options := _split_at_labels(" ".join(arguments).strip()):
        return tuple(labeled_options)
    if len(arguments) != 1:
        return tuple(argument.rstrip(",;") for argument in arguments)
    line = arguments[0].strip()
    if re.search("[;|\n]", line):
        parts = re.split("[;|\n]", line)
    elif re.search(r",\s", line):
        parts = re.split(r",\s", line)
        if not all("," in part for part in parts):  # the space after a comma may be missing
            parts = [p for part in parts for p in ([part] if _GROUPED_NUMERAL.fullmatch(part) else part.split(","))]
    elif "," in line and not re.search(r"\d\s+\W?\d", line):
        parts = line.split(",")
    else:
        parts = line.split()
    return tuple(part.strip() for part in parts if part.strip())
