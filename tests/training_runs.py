"""Options for small training runs, and helpers that train, evaluate and compare them."""

import json
from functools import partial

import pytest
from safetensors.torch import load_file

from ncd.runs.run import Run
from pipeline.pack.writer import PackOptions, write_pack
from pipeline.sources.entries import Source, SourceRecord
from tests.commands import format_arguments, run_cli, run_cli_expecting_error, run_cli_in_fork

NCD = {"image_size": 32, "batch_size": 8, "weights": "random", "steps": 3, "log_every": 1, "lr": 2e-5}
NCD |= {"precision": "fp32"}
# An epoch is 5 steps, so the validation, logging and checkpoint intervals are coprime.
QUICK = {"recipe": "predictive", "image_size": 32, "batch_size": 8, "log_every": 4, "checkpoint_every": 3, "steps": 30}
TINY = {"recipe": "predictive", "image_size": 16, "batch_size": 4, "steps": 2, "validate_every": 0, "precision": "fp32"}
# A counter, and biases that a BatchNorm cancels. Their gradient is only rounding error, which Adam amplifies.
_IGNORED_SUFFIXES = ("num_batches_tracked", "encoder.describe.6.bias", "encoder.mix.3.bias")


def build_train_command(pack, run_directory, base_options, **overrides):
    return ["train", *format_arguments({"data": pack.path, "out": run_directory, **base_options}, **overrides)]


def train_run(pack, run_directory, base_options, **overrides):
    """Run `ncd train` in this process, and return `run_directory`."""
    run_cli(*build_train_command(pack, run_directory, base_options, **overrides))
    return run_directory


def train_in_fork(pack, run_directory, base_options, prepare=lambda: None, **overrides):
    """Run `prepare` and `ncd train` in a fork, and return its exit code and output."""
    return run_cli_in_fork(build_train_command(pack, run_directory, base_options, **overrides), prepare)


def get_train_error(pack, run_directory, base_options, **overrides):
    """Assert that `ncd train` fails, and return its error message."""
    return run_cli_expecting_error(*build_train_command(pack, run_directory, base_options, **overrides))


def evaluate_run(run, pack, *options):
    return json.loads(run_cli("evaluate", run, "--data", pack.path, "--json", *options))


def get_evaluate_error(run, pack, *options):
    return run_cli_expecting_error("evaluate", run, "--data", pack.path, *options)


def read_launches(path):
    return Run(path).read_config().launches


def read_losses(path):
    losses = [(metric.step, metric.loss) for metric in Run(path).read_metrics() if metric.loss is not None]
    assert [step for step, _ in losses] == sorted(dict(losses))  # each step once, in order
    return dict(losses)


def read_weight_files(path):
    return {file.name: file.read_bytes() for file in path.glob("*.safetensors")}


def read_weights_and_metrics(path):
    """Return the weight files of the run at `path` as bytes, and its metrics without the timings."""
    metrics = [(metric.step, metric.loss, metric.val_accuracy) for metric in Run(path).read_metrics()]
    return read_weight_files(path), metrics


def assert_identical_runs(path, expected_path):
    assert read_weights_and_metrics(path) == read_weights_and_metrics(expected_path)


def assert_same_up_to_rounding(path, expected_path, untrained_path):
    """Assert that two runs differ by at most 1% of the distance that training moved from `untrained_path`."""
    actual, expected, initial = (load_file(run / "model.safetensors") for run in (path, expected_path, untrained_path))
    for is_statistic in (False, True):  # separately, since BatchNorm's statistics change far more than weights do
        names = [name for name in actual if ("running" in name) == is_statistic]
        error, update_norm = (_compute_distance(weights, expected, names) for weights in (actual, initial))
        assert error <= 0.01 * update_norm and (update_norm > 0 or is_statistic)
    assert read_losses(path) == pytest.approx(read_losses(expected_path), rel=1e-3)


def _compute_distance(first, second, names):
    differences = (first[name] - second[name] for name in names if not name.endswith(_IGNORED_SUFFIXES))
    return sum(float(difference.double().square().sum()) for difference in differences) ** 0.5


def write_custom_pack(create_problem, count, output_directory):
    """Write a pack of `create_problem(index)` for each index below `count`."""
    records = [SourceRecord(str(index), 1, 1, partial(create_problem, index)) for index in range(count)]
    return write_pack([Source("made", "", count, lambda: iter(records))], output_directory, PackOptions(workers=1))
