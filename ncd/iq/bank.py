"""Question banks (the MAIQ release and an XML format), their answer keys, and MAIQ submissions."""

import json
import re
import tarfile
import xml.etree.ElementTree as ET
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import click
from click import ClickException

from ncd.iq.parser import detect_kind
from ncd.iq.question import CATEGORY_BY_KIND, Answer, ParseError, Question, strip_labels
from ncd.iq.sequences.lexer import PLAIN
from ncd.iq.sequences.parser import parse_filling, parse_misfit, parse_series
from pipeline.atomic_io import write_bytes, write_json

BUILTIN_BANK_PATH = Path(__file__).with_name("questions.xml")
_MAX_FILE_BYTES = 64 * 2**20
_INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_TEXT_TAGS = ("stem", "option", "key", "answer", "hint")
_CHILD_TAGS = {"question": (*_TEXT_TAGS, "options"), "options": ("option",)}
_QUESTION_ATTRIBUTES = ("suite", "id", "category", "kind")
_BANK_HINT = "Pass a MAIQ directory or tar archive, or an XML bank."
_KEY_HINT = "Put a 1-based option number in <key>, or the answer text in <answer>"


def has_same_words(answer: str, key: str) -> bool:
    """Return whether `answer` and `key` consist of the same words, ignoring order and case."""
    return sorted(re.findall(r"\w+", answer.casefold())) == sorted(re.findall(r"\w+", key.casefold()))


def has_same_terms(question: Question, answer: str, key: str) -> bool:
    """Return whether `answer`, which uses a decimal point, equals `key`, which uses the notation of `question`."""
    try:
        series = parse_misfit(question) if question.kind == "misfit" else parse_series(question)
        blank_count = series.terms.count(None) or 1
        actual = parse_filling(answer, PLAIN, blank_count, question.stem) or ()
        expected = parse_filling(key, series.number_format, blank_count, question.stem) or ()
    except ParseError:
        return False
    return bool(actual) and [term.square for term in actual] == [term.square for term in expected]


def _find_key_error(question: Question) -> str:
    """Return the reason why no selection of options can match the answer key, or "" if one can."""
    key, options = question.answer, strip_labels(question.options)

    def is_option(text: str) -> bool:
        return any(has_same_words(option, text) or has_same_terms(question, option, text) for option in options)

    if isinstance(key, tuple) and not all(1 <= number <= len(options) for number in key):
        return f"key {' '.join(map(str, key))} is out of range for {len(options)} options"
    if isinstance(key, str) and options and not is_option(key) and not all(map(is_option, key.split(","))):
        return f"answer {key!r} does not match any option"
    return ""


def _read_json_files(path: Path) -> Iterator[tuple[PurePosixPath, bytes]]:
    if path.is_dir():
        yield from ((PurePosixPath(file), file.read_bytes()) for file in sorted(path.rglob("*.json")))
        return
    with tarfile.open(path) as archive:
        for entry in archive:
            if entry.name.endswith(".json") and (file := archive.extractfile(entry)):
                if entry.size > _MAX_FILE_BYTES:
                    raise ClickException(f"{entry.name} in {path} exceeds {_MAX_FILE_BYTES:,} bytes. {_BANK_HINT}")
                yield PurePosixPath(entry.name), file.read()


def _parse_maiq_question(suite: str, entry: Any, keys: dict[str, Any]) -> Question:
    if not entry.keys() >= {"stem", "options"} and (unknown := entry.keys() - {"stem", "options", "category", "id"}):
        raise ValueError(f"unknown field {min(unknown)} in place of stem or options")
    stem, options = str(entry.get("stem") or ""), tuple(map(str, entry.get("options") or ()))
    key = keys.get(str(entry["id"]), {})
    answer = key.get("answer")
    if isinstance(answer, list):
        answer = tuple(map(int, answer)) if options else ", ".join(map(str, answer))
    elif answer is not None:
        answer = str(answer)
    kind = detect_kind(stem, options)
    if kind == "other" and suite.startswith("seq"):  # it must count as a failure of the sequence solvers
        kind = "sequence"
    question = Question(suite, str(entry["id"]), kind, stem, options, answer or None, str(key.get("hint") or ""))
    if key_error := _find_key_error(question):  # only a warning, because users cannot correct a published release
        click.echo(f"Question {question.id} of suite {suite} is not scored: {key_error}.", err=True)
        return replace(question, answer=None)
    return question


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object from `pairs`. By default, `json` would keep the last of two answers to one question."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"duplicate key {key!r}")
    return dict(pairs)


def _validate_unique_ids(suite_id_pairs: Iterable[tuple[str, str]], bank_path: Path) -> None:
    for (suite, name), count in Counter(suite_id_pairs).items():
        if count > 1:
            raise ClickException(f"{bank_path} has {count} questions with id {name} in suite {suite}. Use unique ids.")


def _read_maiq(path: Path) -> list[Question]:
    files = {name: data for name, data in _read_json_files(path) if not name.name.startswith("._")}

    def load_json(name: PurePosixPath) -> Any:
        if name not in files:
            raise ClickException(f"{path} is missing {name.name}, which its config lists. Download the release again.")
        try:
            return json.loads(files[name], object_pairs_hook=_reject_duplicate_keys)
        except ValueError as error:
            raise ClickException(f"{name} is not valid JSON ({error}). Download the release again.") from None

    suites: dict[PurePosixPath, str] = {}
    for config in sorted(name for name in files if name.name.endswith("config.json")):
        for group in load_json(config).get("test_suites", {}).values():
            suites |= {config.with_name(f"{suite}.json"): suite for suite in group}
    if not suites:
        raise ClickException(f"{path} is not a MAIQ release: no config.json in it lists test_suites. {_BANK_HINT}")
    questions = []
    for name, suite in suites.items():
        keys = load_json(key_file) if (key_file := name.with_suffix(".answer.json")) in files else {}
        try:
            questions += [_parse_maiq_question(suite, entry, keys) for entry in load_json(name)]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            message = f"{name} or its answer file is not in the MAIQ format ({error!r}). Download the release again."
            raise ClickException(message) from None
    _validate_unique_ids(((question.suite, question.id) for question in questions), path)
    return questions


def _find_structure_errors(element: ET.Element) -> Iterator[str]:
    """Yield a reason for each element, attribute or text in the question `element` that would not be read."""
    for parent in element.iter():
        attributes, child_tags = _QUESTION_ATTRIBUTES if parent is element else (), _CHILD_TAGS.get(parent.tag, ())
        for name in parent.attrib:
            if name not in attributes:
                hint = f"Use {', '.join(attributes)}" if attributes else "Remove it"
                yield f"unknown attribute {name!r} of <{parent.tag}>. {hint}"
        if parent.tag in _TEXT_TAGS:
            if len(parent):
                yield f"<{parent.tag}> contains nested elements, such as <{parent[0].tag}>. Write it as plain text"
            continue
        hint = f"Use {', '.join(f'<{tag}>' for tag in child_tags)}"
        for tag, count in Counter(child.tag for child in parent).items():
            if tag not in child_tags:
                yield f"unknown element <{tag}> in <{parent.tag}>. {hint}"
            elif count > 1 and tag != "option":
                yield f"found {count} <{tag}> elements. Keep only one"
        for text in (parent.text, *(child.tail for child in parent)):
            if text and text.strip():
                yield f"text {text.strip()!r} is directly in <{parent.tag}>. {hint}"


def _parse_xml_question(number: int, element: ET.Element, path: Path) -> Question:
    def make_error(reason: str) -> ClickException:
        return ClickException(f"Question {number} of {path}: {reason}.")

    if element.tag != "question":
        raise make_error(f"unknown element <{element.tag}>. Use <question>")
    if structure_error := next(_find_structure_errors(element), ""):
        raise make_error(structure_error)
    stem, options = element.findtext("stem", ""), tuple(option.text or "" for option in element.iter("option"))
    kind = element.get("kind") or detect_kind(stem, options)
    if kind not in CATEGORY_BY_KIND:
        raise make_error(f"unknown kind {kind!r}. Use one of {', '.join(CATEGORY_BY_KIND)}")
    key, answer_text = element.findtext("key", "").split(), element.findtext("answer", "")
    if not all(map(str.isdecimal, key)):
        raise make_error(f"key {' '.join(key)!r} is not an option number. {_KEY_HINT}")
    answer = tuple(map(int, key)) or (answer_text if answer_text.strip() else None)
    suite, question_id = element.get("suite", path.stem), element.get("id", str(number))
    question = Question(suite, question_id, kind, stem, options, answer, element.findtext("hint", ""))
    if key_error := _find_key_error(question):
        raise make_error(f"{key_error}. {_KEY_HINT}")
    return question


def _read_xml(path: Path) -> list[Question]:
    try:
        root = ET.parse(path).getroot()
    except (LookupError, ValueError) as error:
        message = f'{path} declares an unsupported encoding ({error}). Save it as UTF-8, with encoding="UTF-8".'
        raise ClickException(message) from None
    if not (elements := [root] if root.tag == "question" else list(root)):
        raise ClickException(f"{path} has no <question> elements. Add one for each question, as in docs/iq.md.")
    return [_parse_xml_question(number, element, path) for number, element in enumerate(elements, 1)]


def read_bank(path: Path) -> list[Question]:
    """Return the questions in `path`, which is a MAIQ directory or tar archive, or an XML file."""
    if not path.exists():
        raise ClickException(f"Bank {path} does not exist. {_BANK_HINT}")
    try:
        return _read_xml(path) if path.suffix.lower() == ".xml" else _read_maiq(path)
    except (tarfile.TarError, EOFError, OSError, ET.ParseError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise ClickException(f"Bank {path} is corrupt or has an unsupported format ({reason}). {_BANK_HINT}") from None


def write_xml(questions: Sequence[Question], path: Path) -> None:
    """Write `questions` to `path` as an XML bank."""
    root = ET.Element("bank")
    for question in questions:
        suite, kind = question.suite, question.kind
        attributes = {"suite": suite, "id": question.id, "category": CATEGORY_BY_KIND[kind], "kind": kind}
        element = ET.SubElement(root, "question", attributes)
        children = [("stem", question.stem), *(("option", option) for option in question.options)]
        if isinstance(question.answer, tuple):
            children.append(("key", " ".join(map(str, question.answer))))
        elif question.answer is not None:
            children.append(("answer", question.answer))
        if question.hint:
            children.append(("hint", question.hint))
        for tag, text in children:
            if match := _INVALID_XML_CHARACTER.search(text):
                reason = f"contains the control character {match[0]!r}, which XML does not allow"
                raise ClickException(f"The {tag} of question {question.id} in suite {suite} {reason}. Remove it.")
            ET.SubElement(element, tag).text = text
    ET.indent(root)
    write_bytes(path, ET.tostring(root, "utf-8", xml_declaration=True).replace(b"\r", b"&#13;") + b"\n")


def _get_answer_filename(question: Question) -> str:
    return f"{PurePosixPath(question.suite).name}.answer.json"


def validate_submission(questions: Sequence[Question], bank_path: Path, output_directory: Path) -> None:
    """Raise if the `questions` from `bank_path` have duplicate ids, or would overwrite a file in `output_directory`."""
    _validate_unique_ids(((PurePosixPath(question.suite).name, question.id) for question in questions), bank_path)
    for name in dict.fromkeys(map(_get_answer_filename, questions)):
        if (output_directory / name).exists():  # it could be the release's answer key
            raise ClickException(f"{output_directory / name} already exists. Pass a new directory as --out.")


def write_submission(questions: Sequence[Question], answers: Sequence[Answer | None], output_directory: Path) -> None:
    """Write the `answers` to `questions` as `output_directory`/<suite>.answer.json. An abstention is written empty."""
    entries_by_path: dict[Path, dict[str, Any]] = {}
    for question, answer in zip(questions, answers, strict=True):
        text, explanation, option_numbers = answer or Answer("", "")
        entry = {"answer": list(option_numbers) if question.options else text, "hint": explanation}
        entries_by_path.setdefault(output_directory / _get_answer_filename(question), {})[question.id] = entry
    with ExitStack() as rollback:  # a partial submission would make `validate_submission` reject a retry
        for path, entries in entries_by_path.items():
            write_json(path, entries)
            rollback.callback(path.unlink)
        rollback.pop_all()
