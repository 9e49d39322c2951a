"""The commands that use trained runs: `evaluate`, `solve`, `report` and `compare`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ncd.cli.base import (
    FILE_OR_URL,
    OUTPUT_DIRECTORY,
    OUTPUT_FILE,
    PATH,
    SPLIT,
    Command,
    data_option,
    echo_json,
    json_option,
)
from ncd.cli.options import add_options, table_option, trust_option
from ncd.recipes.options import pop_options
from ncd.recipes.settings import SEED, SELECTION_OPTIONS
from ncd.runs.schema import DECODE, RunResult
from pipeline.atomic_io import is_standard_output
from pipeline.remote.url import Location

if TYPE_CHECKING:
    from ncd.evaluation.eval_set import EvalSet

_EVAL_SET_OPTIONS = (*SELECTION_OPTIONS, replace(SEED, help="The seed of the sample that --fraction selects."), DECODE)

split_option = click.option("--split", type=SPLIT, default="test", show_default=True)
checkpoint_option = click.option(
    "--checkpoint",
    type=click.Choice(["best", "last"]),
    help="The weights to load.  [default: best after training with labels, otherwise last]",
)


def _open_eval_set(options: dict[str, Any]) -> "EvalSet":
    """Remove the options that define the evaluation set from `options`, and return that set."""
    from ncd.evaluation.eval_set import EvalSet
    from pipeline import open_pack
    from pipeline.selection import Selection

    pack, values = open_pack(options.pop("data")), pop_options(_EVAL_SET_OPTIONS, options)
    decode = values.pop(DECODE.name, None)
    eval_set = EvalSet(pack, options.pop("split"), Selection.from_options(pack.family, **values), decode)
    _ = eval_set.indices  # rejects an invalid selection before torch is imported
    return eval_set


@add_options(*_EVAL_SET_OPTIONS)
@click.command("evaluate", cls=Command)
@click.argument("path", metavar="RUN", type=PATH)
@data_option
@split_option
@click.option("--audit", is_flag=True, help="Also score with the context blanked, or taken from another problem.")
@click.option("--csv", "csv_path", type=OUTPUT_FILE, help="Also write the per-problem predictions to this file.")
@json_option
@checkpoint_option
@trust_option
def run_evaluate_command(path: Path, audit: bool, csv_path: Path | None, as_json: bool, **options: Any) -> None:
    """Measure a run's accuracy on any pack.

    The result and a CSV file of predictions are stored in RUN/evaluations. RUN may also be a built-in trained solver:
    builtin:raven or builtin:pgm.
    """
    from ncd.runs.run import Run

    run, eval_set = Run(path), _open_eval_set(options)
    if os.environ.get("RANK", "0") == "0":  # other machines need not have the run directory
        run.read_config()  # rejects an invalid path before torch is imported

    from ncd.evaluation.evaluate import evaluate_solver, load_on_all_ranks, try_store_result
    from ncd.evaluation.predictions_csv import write_predictions_csv
    from ncd.reports.text import format_result
    from ncd.runs.serialization import serialize_result
    from ncd.runtime.distributed import get_distributed_context

    distributed = get_distributed_context()
    evaluation = evaluate_solver(load_on_all_ranks(run, distributed, **options), eval_set, distributed, audit=audit)
    if not distributed.is_main:
        return
    use_stderr = csv_path is not None and is_standard_output(csv_path)
    if as_json:
        echo_json(serialize_result(evaluation.result), err=use_stderr)
    else:
        click.echo(format_result(evaluation.result), err=use_stderr)
    distributed.log_on_main(try_store_result(run, eval_set, evaluation))
    if csv_path:
        write_predictions_csv(eval_set.pack, eval_set.indices, evaluation.predictions, csv_path)


@click.command("solve", cls=Command)
@click.argument("path", metavar="RUN", type=PATH)
@click.argument("files", nargs=-1, required=True, type=FILE_OR_URL)
@click.option("--draw", type=OUTPUT_DIRECTORY, help="Write an image of each problem and its scores to this directory.")
@json_option
@checkpoint_option
@trust_option
def run_solve_command(path: Path, files: Sequence[Location], draw: Path | None, as_json: bool, **options: Any) -> None:
    """Predict the answers of npz files with a trained run.

    RUN may also be builtin:raven or builtin:pgm. Candidates are numbered from 0, as in the files.
    """
    from ncd.api import load
    from ncd.reports.render import solve_files

    answers = solve_files(load(path, **options), files, draw)
    if as_json:
        echo_json({"answers": answers})
        return
    for answer in answers:
        line = f"{answer['file']}: choice {answer['prediction']}"
        if answer["prediction"] is None:
            line = f"{answer['file']}: no answer (different candidates tie for the highest score)"
        elif answer["answer"] == answer["prediction"]:
            line += " (right)"
        elif answer["answer"] is not None:
            line += f" (wrong: the answer is {answer['answer']})"
        click.echo(line)


@add_options(DECODE)
@click.command("report", cls=Command)
@click.argument("paths", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option("--out", type=OUTPUT_FILE, required=True, help="The HTML file to write.")
@trust_option
def run_report_command(paths: tuple[Path, ...], out: Path, trust_code: bool, decode: str | None) -> None:
    """Write a self-contained HTML report on runs."""
    from ncd.evaluation.eval_set import EvalSet
    from ncd.reports.html import write_report
    from ncd.runs.run import Run
    from pipeline import Pack

    def evaluate_run(run: Run, pack: Pack) -> RunResult:  # imports torch, which a run with results does not need
        from ncd.evaluation.evaluate import get_or_compute_result
        from ncd.runtime.distributed import get_distributed_context

        eval_set = EvalSet(pack, decode=decode)
        return get_or_compute_result(run, eval_set, get_distributed_context(), trust_code=trust_code)

    write_report([Run(path) for path in paths], out, evaluate_run)
    click.echo(out, err=is_standard_output(out))


@add_options(*_EVAL_SET_OPTIONS)
@click.command("compare", cls=Command)
@click.argument("paths", metavar="RUN...", nargs=-1, required=True, type=PATH)
@data_option
@split_option
@table_option
@checkpoint_option
@trust_option
def run_compare_command(paths: tuple[Path, ...], table_format: str, **options: Any) -> None:
    """Tabulate accuracy statistics over seeds.

    Runs that differ only in their seed form one row, with their mean and standard deviation.
    """
    eval_set = _open_eval_set(options)

    from ncd.evaluation.evaluate import get_or_compute_result
    from ncd.reports.compare import compare_runs
    from ncd.runs.run import Run
    from ncd.runtime.distributed import get_distributed_context

    runs, distributed = [Run(path) for path in paths], get_distributed_context()
    results = [get_or_compute_result(run, eval_set, distributed, **options) for run in runs]
    if distributed.is_main:
        click.echo(compare_runs(runs, results, eval_set).render(table_format))


COMMANDS = (run_evaluate_command, run_solve_command, run_report_command, run_compare_command)
