"""The mean and standard deviation of accuracy over runs that differ only in their seed."""

import statistics
from collections.abc import Sequence

from ncd.evaluation.eval_set import EvalSet
from ncd.evaluation.metrics import compute_breakdowns
from ncd.reports.grouping import group_results
from ncd.reports.text import Table, describe_problems, describe_unanswered, format_accuracy
from ncd.runs.run import Run
from ncd.runs.schema import AccuracyStats, RunResult

ACCURACY_NOTE = "Accuracy in %: mean ± standard deviation over seeds, or the 95% interval for a single seed."
OVERLAP_HEADING = "Seen in training"


def format_mean_accuracy(stats_per_seed: Sequence[AccuracyStats]) -> str:
    """Format the mean and standard deviation of `stats_per_seed`, or a single seed's confidence interval."""
    accuracies = [100 * stats.accuracy for stats in stats_per_seed if stats.accuracy is not None]
    if len(accuracies) < 2:
        return format_accuracy(stats_per_seed[0])
    return f"{statistics.mean(accuracies):.1f} ± {statistics.stdev(accuracies):.1f}"


def format_overlap_range(results: Sequence[RunResult]) -> str:
    """Format the range of `seen_in_training` over `results`."""
    counts = [result.seen_in_training for result in results if result.seen_in_training is not None]
    if len(counts) < len(results):
        return "unknown"
    count_range = f"{min(counts):,}" if min(counts) == max(counts) else f"{min(counts):,} to {max(counts):,}"
    return f"{count_range} of {results[0].problems + results[0].unlabelled:,}"


def compare_runs(runs: Sequence[Run], results: Sequence[RunResult], eval_set: EvalSet) -> Table:
    """Tabulate the `results` of `runs` on `eval_set`, with one row for the runs that differ only in their seed."""
    # A stored result can lack a column: it may come from a pack with the same fingerprint and other annotations.
    pack, indices = eval_set.pack, eval_set.indices
    breakdowns = compute_breakdowns(pack, eval_set.split, indices, pack.targets[indices])
    heading, breakdown = next(iter(breakdowns.items()), ("", {}))
    columns = {
        name: stats.problems
        for name, stats in breakdown.items()
        if not stats.problems or all(name in result.by.get(heading, {}) for result in results)
    }
    rows = []
    for name, group in group_results(runs, results):
        cells = [
            format_mean_accuracy([result.by[heading][column] for result in group]) if problem_count else "empty"
            for column, problem_count in columns.items()
        ]
        rows.append([name, str(len(group)), format_mean_accuracy(group), *cells, format_overlap_range(group)])
    manifest = pack.manifest
    problems = describe_problems(eval_set.split, eval_set.selection_description, manifest.title)
    notes = [f"On {problems}; fingerprint {manifest.fingerprint}.", ACCURACY_NOTE]
    notes += [f"{result.run}: {describe_unanswered(result)}" for result in results if result.unanswered]
    return Table(["Runs", "Seeds", "All", *columns, OVERLAP_HEADING], rows, notes)
