"""A self-contained HTML report on one or more runs. Its template is page.html."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import jinja2
import numpy as np
from matplotlib.figure import Figure

from ncd.evaluation.summary import CSV_ERRORS, read_stored_scores, upgrade_result
from ncd.reports import published, text
from ncd.reports.render import render_problem
from ncd.runs.overlap import count_seen_problems, find_recorded_pack
from ncd.runs.results import list_stored_results
from ncd.runs.run import Run
from ncd.runs.schema import Example, Metric, RunConfig, RunResult
from pipeline import Pack, UserError
from pipeline.atomic_io import write_bytes
from pipeline.console import log_message
from pipeline.pack.reader import Indices

TITLE = "Raven's Progressive Matrices: report"
_COLORS = ("#0b63b6", "#c4540a", "#14803c", "#9340b3", "#b3245a", "#0c7f87", "#6b5b00", "#444444")
_MAX_POINTS, _MAX_MARKERS = 300, 30
_CHARTS = (  # the title, the `Metric` fields for x and y, and the scale of y
    ("Validation accuracy, %", "val_seconds", "val_accuracy", 100),
    ("Training loss", "seconds", "loss", 1),
    ("Problems per second", "seconds", "problems_per_second", 1),
)


class _TrainingTotals(NamedTuple):
    step: int
    seconds: float
    problems_per_second: float
    data_wait_fraction: float


class _RunSummary(NamedTuple):
    color_index: int
    run: Run
    config: RunConfig
    metrics: list[Metric]
    results: list[RunResult]

    @property
    def totals(self) -> _TrainingTotals | None:
        """The totals over all logging intervals, in which each interval is weighted by its duration."""
        step, seconds, wait_seconds = 0, 0.0, 0.0
        for metric in self.metrics:
            if metric.seconds is not None and metric.waiting_share is not None:
                wait_seconds += metric.waiting_share * (metric.seconds - seconds)
                step, seconds = metric.step, metric.seconds
        problem_count = step * self.config.settings.batch_size
        return _TrainingTotals(step, seconds, problem_count / seconds, wait_seconds / seconds) if step else None


class _ResultEntry(NamedTuple):
    summary: _RunSummary
    result: RunResult
    images: list[tuple[Example, list[str], str]]  # an example, its rule descriptions and its base64 PNG


def _try_ensure_shards(pack: Pack, indices: Indices, section: str) -> bool:
    """Return whether the shards are available. They may require credentials, which no run records."""
    try:
        pack.ensure_shards(indices)
    except UserError as error:
        log_message(f"The report omits {section}: {error}")
        return False
    return True


def _fill_overlap(run: Run, result: RunResult) -> RunResult:
    """Compute `seen_in_training`, if the stored result lacks it."""
    if result.seen_in_training is None and (pack := find_recorded_pack(result.data, result.fingerprint)):
        try:
            indices = pack.get_split_indices(result.split)
            if result.selection:
                indices, _ = read_stored_scores(run, result, pack)
            return replace(result, seen_in_training=count_seen_problems(run, result.step, pack, indices))
        except (UserError, *CSV_ERRORS) as error:
            log_message(f"The report omits the count of problems seen in training: {error}")
    return result


def _iter_stored_results(run: Run) -> Iterator[RunResult]:
    for result in list_stored_results(run):
        if result.unanswered is not None:
            yield result
        elif upgraded := upgrade_result(run, result, find_recorded_pack(result.data, result.fingerprint)):
            yield upgraded
        else:
            log_message(
                f"The report omits the stored result of {run.path} on {result.data}: it may count ties as correct, "
                "and its CSV file or its pack is unavailable. Run `ncd evaluate` again."
            )


def _collect_results(run: Run, config: RunConfig, evaluate_run: Callable[[Run, Pack], RunResult]) -> list[RunResult]:
    if stored_results := list(_iter_stored_results(run)):
        return [_fill_overlap(run, result) for result in stored_results]
    pack = find_recorded_pack(config.data.path, config.data.fingerprint)
    if pack is None or "test" not in pack.manifest.splits or not run.has_weights:
        return []
    is_available = _try_ensure_shards(pack, pack.get_split_indices("test"), f"the result of {run.path}")
    return [evaluate_run(run, pack)] if is_available else []


def _render_examples(result: RunResult) -> list[tuple[Example, list[str], str]]:
    if (pack := find_recorded_pack(result.data, result.fingerprint)) is None:
        return []
    indices = np.array([pack.find_index(example.key) for example in result.examples], int)
    images = []
    if _try_ensure_shards(pack, indices, "the example images"):
        for example in result.examples:
            problem = pack[example.key]
            rules = pack.family.describe_rules(problem.rules, problem.group)
            png = render_problem(problem.panels, target=problem.target, scores=np.array(example.scores), rules=rules)
            images.append((example, rules, base64.b64encode(png).decode()))
    return images


def _render_chart(summaries: Sequence[_RunSummary], x_field: str, y_field: str, y_scale: int) -> str | None:
    """Return a base64 SVG with a line for each run, averaged to at most `_MAX_POINTS`, or None if there is no data."""
    figure = Figure(figsize=(4.4, 2.6))
    axes = figure.add_axes((0.14, 0.19, 0.83, 0.77))
    for summary in summaries:
        metrics = [metric for metric in summary.metrics if getattr(metric, y_field) is not None]
        if points := [(getattr(metric, x_field) / 60, getattr(metric, y_field) * y_scale) for metric in metrics]:
            chunks = np.array_split(np.array(points), min(len(points), _MAX_POINTS))
            x, y = np.array([chunk.mean(axis=0) for chunk in chunks]).T
            axes.plot(x, y, color=_COLORS[summary.color_index], marker="o" if len(x) < _MAX_MARKERS else "", ms=4)
    if not axes.lines:
        return None
    axes.set(xlabel="minutes of training", xlim=(0, None), ylim=(min(axes.dataLim.ymin, 0), None))
    axes.grid(axis="y", color="#e4e7ea")
    axes.spines[["top", "right"]].set_visible(False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()


def write_report(runs: Sequence[Run], path: Path, evaluate_run: Callable[[Run, Pack], RunResult]) -> None:
    """Write the report on `runs` to `path`. `evaluate_run` scores a run with no result on its pack's test split."""
    summaries = []
    sections: dict[tuple[str, ...], list[_ResultEntry]] = {}  # one for each evaluation set
    for index, run in enumerate(runs):
        config, metrics = run.read_config(), run.read_metrics()
        summary = _RunSummary(index % len(_COLORS), run, config, metrics, _collect_results(run, config, evaluate_run))
        summaries.append(summary)
        for result in summary.results:
            key = (result.fingerprint, result.split, result.selection, published.find_comparable_dataset(result))
            sections.setdefault(key, []).append(_ResultEntry(summary, result, _render_examples(result)))
    charts = {title: svg for title, x, y, scale in _CHARTS if (svg := _render_chart(summaries, x, y, scale))}
    template_loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=template_loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.globals.update(title=TITLE, colors=_COLORS, published=published, text=text, unquote=unquote)
    page = environment.get_template("page.html").render(summaries=summaries, sections=sections.values(), charts=charts)
    write_bytes(path, page.encode(errors="replace"))
