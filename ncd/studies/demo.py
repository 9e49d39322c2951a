"""`ncd demo`: data generation, training, evaluation and a report, in a few minutes."""

import math
from pathlib import Path
from typing import Any

from ncd.evaluation.eval_set import EvalSet
from ncd.evaluation.evaluate import get_or_compute_result
from ncd.recipes.builtin import get_demo_configs
from ncd.reports.html import TITLE, write_report
from ncd.reports.text import Table, format_accuracy
from ncd.runs.run import Run
from ncd.runs.schema import RunResult
from ncd.runtime.distributed import DistributedContext
from ncd.studies.experiments import generate_pack
from ncd.training.plan import build_training_plan
from ncd.training.trainer import run_training
from pipeline import Pack
from pipeline.errors import UserError, format_option
from pipeline.workers import get_core_count

_DEFAULT_PROBLEMS, _MIN_PROBLEMS = 7_000, 140


def _check_outputs_writable(report_path: Path, runs: list[Run]) -> None:
    for run in runs:
        run.check_writable()
    is_resuming = all(run.has_training_state for run in runs)
    if report_path.exists() and not (is_resuming and f"<title>{TITLE}".encode() in report_path.read_bytes()):
        hint = f"Move it, or pass another directory as {format_option('out')}."
        raise UserError(f"Cannot overwrite {report_path}: it was not written by `ncd demo`. {hint}")


def run_demo(output_directory: Path, scale: float, overrides: dict[str, Any], distributed: DistributedContext) -> Table:
    """Run or resume the demo in `output_directory` with the option values in `overrides`, and tabulate its accuracies.

    The workload depends on `scale` and on the hardware of `distributed`, not on elapsed time, so that it can resume.
    """

    def evaluate_run(run: Run, pack: Pack) -> RunResult:
        return get_or_compute_result(run, EvalSet(pack, decode=overrides["decode"]), distributed)

    on_gpu = distributed.device.type == "cuda"
    scale *= 4 if on_gpu else min(get_core_count() / 2, 2)  # a factor of 1 on two cores
    configs, report_path = get_demo_configs(on_gpu=on_gpu), output_directory / "report.html"
    runs = [Run(output_directory / config.recipe.name) for config in configs]
    _check_outputs_writable(report_path, runs)
    problem_count = max(round(_DEFAULT_PROBLEMS * min(scale, 5)), _MIN_PROBLEMS)
    pack = generate_pack(output_directory / "pack", problem_count, distributed)
    rows = []
    for (recipe, demo_options, default_steps, validation_count), run in zip(configs, runs, strict=True):
        steps = max(round(default_steps * scale), 1)
        options = {option.name: overrides.get(option.name) for option in recipe.options} | demo_options
        options |= {"steps": steps, "validate_every": math.ceil(steps / validation_count) if validation_count else 0}
        options |= {"recipe": recipe, "decode": overrides["decode"], "compile": False}  # compiling outlasts training
        run_training(build_training_plan(pack, run, options, distributed), distributed)
        rows.append([recipe.name, format_accuracy(evaluate_run(run, pack))])
    write_report(runs, report_path, evaluate_run)
    notes = [f"On {pack.manifest.title}. Chance accuracy is 12.5.", f"Report: {report_path}"]
    return Table(["Recipe", "Test accuracy, % (95% interval)"], rows, notes)
