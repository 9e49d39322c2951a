"""The IQ10k paper's comparison: the accuracy of each solver by kind and by number of options."""

import hashlib
import re
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import click
from scipy.stats import binomtest
from tabulate import tabulate

from ncd.iq.bank import has_same_terms, has_same_words
from ncd.iq.parser import parse_question
from ncd.iq.question import (
    CATEGORY_BY_KIND,
    NUMERIC_KINDS,
    SOLVABLE_KINDS,
    Answer,
    MissingResourceError,
    ParseError,
    Question,
)
from ncd.iq.solvers import KINDS_BY_SOLVER, SolverSuite

# The paper's accuracies in percent, on its 500 sequences. The last three are read from its chart.
_PAPER_ACCURACIES = {"people": 55.1, "ANN": 29.8, "BatchSeq": 28.1, "Mathematica": 20.4, "OEIS": 16.7}

_Outcomes = Sequence[tuple[int, bool]]  # for each question: (option count, whether the answer is correct)


def is_held_out(question: Question) -> bool:
    """Return whether `question` is in the held-out split: a third of the series and half of the other questions.

    A series is hashed by its first three numbers and other questions by their word set, so duplicates share a split.
    """
    if question.kind in NUMERIC_KINDS:
        return zlib.crc32(",".join(re.findall(r"\d+", question.stem)[:3]).encode()) % 3 == 0
    words = set(re.findall(r"[a-z]{2,}", " ".join((question.stem, *question.options)).lower()))
    return hashlib.sha256(" ".join(sorted(words)).encode()).digest()[0] % 2 == 0


def is_correct(question: Question, answer: Answer | None) -> bool:
    """Return whether `answer` matches the key of `question`. An abstention is incorrect."""
    if answer is None or question.answer is None:
        return False
    if isinstance(question.answer, tuple):
        return sorted(question.answer) == sorted(answer.option_numbers)
    if question.kind in NUMERIC_KINDS:
        return has_same_terms(question, answer.text, question.answer)
    return has_same_words(answer.text, question.answer)


def _compute_accuracy(outcomes: _Outcomes) -> dict[str, Any]:
    total, correct_count = len(outcomes), sum(correct for _, correct in outcomes)
    low, high = binomtest(correct_count, total).proportion_ci(method="wilson")
    chance = sum(1 / option_count for option_count, _ in outcomes if option_count) / total
    metrics = {"accuracy": correct_count / total, "interval": [float(low), float(high)], "guessing": chance}
    return {"questions": total, "correct": correct_count, **metrics}


def _summarize_outcomes(outcomes: _Outcomes, seconds_per_question: float) -> dict[str, Any]:
    groups: dict[str, list[tuple[int, bool]]] = {"open": [], "multiple choice": []}
    for option_count, correct in sorted(outcomes, key=lambda outcome: outcome[0]):
        groups.setdefault(f"{option_count} options" if option_count else "open", []).append((option_count, correct))
    groups["multiple choice"] = [outcome for outcome in outcomes if outcome[0]]
    by_form = {form: _compute_accuracy(group) for form, group in groups.items() if group}
    return {**_compute_accuracy(outcomes), "seconds_per_question": seconds_per_question, "by_form": by_form}


def _find_parse_errors(questions: Sequence[Question]) -> Iterator[dict[str, str]]:
    for question in questions:
        try:
            if question.kind in SOLVABLE_KINDS:
                parse_question(question)
        except ParseError as error:
            yield {"suite": question.suite, "id": question.id, "stem": question.stem, "reason": str(error)}


def compare_solvers(questions: Sequence[Question], solvers: SolverSuite, names: Sequence[str]) -> dict[str, Any]:
    """Return the JSON report of the `solvers` in `names` on `questions`. Parse errors count as incorrect answers."""
    results, skipped = [], {}
    for name in names:
        scored = [q for q in questions if q.kind in KINDS_BY_SOLVER[name] and q.answer is not None]
        click.echo(f"{name}: {len(scored):,} questions", err=True)
        start_time = time.perf_counter()
        try:
            pairs = list(zip(scored, solvers.solve_questions(name, scored), strict=True))
        except MissingResourceError as error:
            skipped[name] = error.message
            continue
        seconds_per_question = (time.perf_counter() - start_time) / max(len(scored), 1)
        for kind in KINDS_BY_SOLVER[name]:
            if outcomes := [(len(q.options), is_correct(q, answer)) for q, answer in pairs if q.kind == kind]:
                results.append({"solver": name, "kind": kind, **_summarize_outcomes(outcomes, seconds_per_question)})
    kind_counts = Counter(question.kind for question in questions)
    return {
        "questions": {kind: kind_counts[kind] for kind in CATEGORY_BY_KIND},
        "without_answer": sum(question.answer is None for question in questions),
        "unparsed": list(_find_parse_errors(questions)),
        "results": results,
        "skipped": skipped,
        "quoted_sequence_percent": _PAPER_ACCURACIES,
    }


def _format_accuracy(row: dict[str, Any]) -> str:
    return "{:.1f} ({:.1f}-{:.1f})".format(*(100 * value for value in (row["accuracy"], *row["interval"])))


def format_report(report: dict[str, Any]) -> str:
    """Return `report`, a result of `compare_solvers`, as text with one table for each kind."""
    counts = ", ".join(f"{count:,} {kind}" for kind, count in report["questions"].items())
    lines = [f"Questions: {counts}. Diagram and other questions have no solver.", "Accuracy in %, with a 95% interval."]
    for kind in CATEGORY_BY_KIND:
        if results := [result for result in report["results"] if result["kind"] == kind]:
            columns = [{"all": result, **result["by_form"]} for result in results]
            rows = [
                [form, row["questions"], f"{100 * row['guessing']:.1f}", *(_format_accuracy(c[form]) for c in columns)]
                for form, row in columns[0].items()
            ]
            header = [kind.capitalize(), "Questions", "Guessing", *(result["solver"] for result in results)]
            lines += ["", tabulate(rows, header, disable_numparse=True)]
            if kind == "sequence":
                quoted = ", ".join(f"{name} {accuracy}" for name, accuracy in _PAPER_ACCURACIES.items())
                lines.append(f"Quoted from the paper, on its own 500 questions: {quoted}.")
    error_count = len(report["unparsed"])
    lines += ["", f"{error_count} questions cannot be parsed and count as wrong; --list-unparsed shows them."]
    if report["without_answer"]:
        lines.append(f"{report['without_answer']:,} questions have no published answer, and are not scored.")
    return "\n".join([*lines, *(f"Skipped {name}. {reason}" for name, reason in report["skipped"].items())])
