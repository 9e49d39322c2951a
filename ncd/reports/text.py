"""Tables as plain text, Markdown or LaTeX, and the text output of `ncd inspect` and `ncd evaluate`."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from ncd.runs.schema import AccuracyStats, RunResult

_LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX_ESCAPES |= {char: f"${char}$" for char in "<>|"} | {char: "\\" + char for char in "&%$#_{}"} | {"[": "{[}"}
_TABULATE_FORMATS = {"text": "plain", "markdown": "pipe", "latex": "latex_raw"}


def _escape_cell(text: str, table_format: str) -> str:
    text = " ".join(text.splitlines())
    if table_format == "markdown":
        return re.sub(r"[\\|*_<`\[]", r"\\\g<0>", text)
    return text.translate(str.maketrans(_LATEX_ESCAPES)) if table_format == "latex" else text


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()  # lines below the table

    def render(self, table_format: str = "text") -> str:
        """Return the table in `table_format`: "text", "markdown" or "latex". Markup in cells and notes is escaped."""
        lines = (self.header, *self.rows, self.notes)
        header, *rows, notes = ([_escape_cell(cell, table_format) for cell in line] for line in lines)
        alignment = ["left", *("right" for _ in header[1:])]
        table = tabulate(rows, header, _TABULATE_FORMATS[table_format], colalign=alignment, disable_numparse=True)
        if table_format == "latex":
            return "\n".join([table, *(f"% {note}" for note in notes)])
        return "\n".join([table, "", *notes]) if notes else table


def format_pack_summary(summary: dict[str, Any]) -> str:
    """Format `summary`, the result of `summarize_pack`."""
    official_counts = summary["official_per_group"]
    rows = [
        [group or "unknown", *(f"{count:,} of {official_counts[split]:,}" for split, count in splits.items())]
        for group, splits in summary["groups"].items()
    ]
    rows.append(["All", *(f"{summary['splits'].get(split, 0):,}" for split in official_counts)])
    size = f"{summary['bytes'] / 1e6:,.1f} MB, {summary['bytes'] / summary['problems'] / 1e3:.1f} kB per problem"
    lines = [
        f"{summary['dataset']}: {summary['problems']:,} problems at {summary['panel_size']} px",
        f"{summary['shards']:,} {summary['format']} shards, {size}",
        f"Fingerprint {summary['fingerprint']}",
        f"\n{Table(['Problems, of the official count', *official_counts], rows).render()}\n",
        f"Answers 0-7: {' '.join(map(str, summary['targets']))}; no label: {summary['unlabelled']:,}",
        f"Problems that occur in two splits: {summary['in_two_splits']:,}",
        *("  " + " = ".join(keys) for keys in summary["in_two_splits_examples"]),
        f"Files skipped during packing: {len(summary['skipped']):,}",
        *(f"  {entry['file']}: {entry['reason']}" for entry in summary["skipped"]),
    ]
    return "\n".join(lines)


def format_accuracy(stats: AccuracyStats) -> str:
    """Format the accuracy and confidence interval of `stats` in percent, such as "48.2 (45.6-50.8)"."""
    if stats.accuracy is None or stats.interval is None:
        return "empty" if type(stats) is AccuracyStats else "no labels"  # only breakdown rows have the base type
    return "{:.1f} ({:.1f}-{:.1f})".format(*(100 * value for value in (stats.accuracy, *stats.interval)))


def describe_problems(split: str, selection: str, dataset: str) -> str:
    """Return a phrase such as "the `split` split (`selection`) of `dataset`"."""
    splits = "all splits" if split == "all" else f"the {split} split"
    return f"{splits} ({selection}) of {dataset}" if selection else f"{splits} of {dataset}"


def describe_training(result: RunResult) -> str:
    """Return a sentence on the recipe, checkpoint and training set that produced `result`."""
    checkpoint = f"at step {result.step:,}"
    if result.checkpoint == "best":
        checkpoint += " (the best by validation)"
    if not result.finished:
        checkpoint += " of an unfinished run"
    labels = "with labels" if result.labels else "without labels"
    training_set = describe_problems(result.trained_on.split, result.trained_on.selection, result.trained_on.dataset)
    initialization = f", starting from {result.init}" if result.init else ""
    return f"Recipe {result.recipe} {checkpoint}, trained {labels} on {training_set}{initialization}."


def describe_overlap(result: RunResult) -> str:
    """Return a sentence on how many of `result`'s problems are also in the training set."""
    if result.seen_in_training is None:
        return "Seen in training: unknown. The weights' training data is not recorded, or has another panel size."
    return f"Seen in training: {result.seen_in_training:,} of these {result.problems + result.unlabelled:,} problems."


def describe_unanswered(result: RunResult) -> str:
    """Return sentences on how many of `result`'s problems have no prediction."""
    return (
        f"Unanswered: {result.unanswered:,} of these {result.problems + result.unlabelled:,} problems. "
        "Different candidates tie for the highest score, which counts as wrong."
    )


def format_result(result: RunResult) -> str:
    """Format `result` with its breakdown and audit tables."""
    problems = describe_problems(result.split, result.selection, result.dataset)
    lines = [f"{result.run} on {problems}; fingerprint {result.fingerprint}"]
    lines += [describe_training(result), describe_overlap(result)]
    if result.problems:
        counts = f"{result.correct:,} of {result.problems:,}"
        lines.append(f"Accuracy, % (95% interval): {format_accuracy(result)}; {counts}")
    if result.unanswered:
        lines.append(describe_unanswered(result))
    if result.unlabelled:
        lines.append(f"{result.unlabelled:,} problems have no label, and are excluded from the accuracy.")
    for heading, breakdown in result.by.items():
        rows = [[name, f"{stats.problems:,}", format_accuracy(stats)] for name, stats in breakdown.items()]
        lines += ["", Table([f"By {heading}", "Problems", "Accuracy"], rows).render()]
    if result.audit:
        rows = [
            [
                name,
                format_accuracy(row),
                "unknown" if row.unanswered is None else f"{row.unanswered:,}",
                f"{row.answers_unchanged:.1%}",
            ]
            for name, row in result.audit.items()
        ]
        lines += ["", Table(["Audit (chance is 12.5)", "Accuracy", "Unanswered", "Answers unchanged"], rows).render()]
    return "\n".join(lines)
