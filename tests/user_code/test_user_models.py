"""User-defined networks and recipes, through the CLI and the Python API."""

import json
import random
import shutil
import signal
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ncd
from ncd.recipes.resolve import resolve_recipe
from ncd.runs import identity
from ncd.runs.run import Run
from ncd.runs.schema import TrainerConfig
from ncd.runtime.distributed import get_distributed_context
from ncd.studies.workloads import create_train_step
from pipeline import Loader, UserError
from pipeline.families import PGM, RAVEN
from pipeline.generator.problems import generate
from tests import factories, networks
from tests.commands import run_cli, run_cli_expecting_error, run_cli_in_fork, start_python, wait_for_exit
from tests.networks import LinearNetwork
from tests.training.test_trainer import signal_at_rename
from tests.training_runs import (
    TINY,
    build_train_command,
    evaluate_run,
    read_weights_and_metrics,
    train_run,
    write_custom_pack,
)

NETWORKS = Path(networks.__file__)
MODEL_OPTIONS = {
    "recipe": "supervised",
    "model": f"{NETWORKS}:IrregularNetwork",
    "image_size": 16,
    "batch_size": 8,
    "steps": 12,
}
MODEL_OPTIONS |= {"validate_every": 2, "checkpoint_every": 3, "augment": ["shuffle-candidates", "flip"]}
RECIPE_OPTIONS = {
    "recipe": f"{NETWORKS}:USER_RECIPE",
    "width": 5,
    "batch_size": 8,
    "steps": 12,
    "checkpoint_every": 3,
    "log_every": 1,
}
RECIPE_OPTIONS |= {"precision": "fp32"}


@pytest.fixture(scope="module")
def irregular_run(raven_pack, tmp_path_factory):
    return train_run(raven_pack, tmp_path_factory.mktemp("irregular"), MODEL_OPTIONS)


@pytest.mark.parametrize("options", [MODEL_OPTIONS, RECIPE_OPTIONS])
def test_killed_run_resumes_bit_exactly_including_best_weights(raven_pack, tmp_path, options):
    expected = read_weights_and_metrics(train_run(raven_pack, tmp_path / "uninterrupted", options))
    for rename_index in (2, 5, 7):
        run = tmp_path / str(rename_index)
        command = build_train_command(raven_pack, run, options)
        assert run_cli_in_fork(command, partial(signal_at_rename, signal.SIGKILL, rename_index))[0] == -9
        assert read_weights_and_metrics(train_run(raven_pack, run, options)) == expected
        assert Run(run).read_config().launches[-1].from_step > 0


def test_random_draws_differ_between_steps_and_microbatches_and_first_microbatch_keeps_its_seed(raven_pack):
    resolved, batch = resolve_recipe(RAVEN, {"recipe": networks.USER_RECIPE}), Loader(raven_pack, batch_size=8).take()
    draws = []

    def record_draws(*_):
        draws.append((torch.initial_seed(), np.random.rand(), random.random()))

    for accumulate, step_index in ((1, 0), (2, 0), (1, 1)):
        train_step = create_train_step(resolved, TrainerConfig(accumulate=accumulate), get_distributed_context())
        train_step.solver.layers.register_forward_pre_hook(record_draws)
        train_step.run_step(lambda: batch, step_index, 9)
    assert draws[0] == draws[1] and all(len(set(column)) == 3 for column in zip(*draws, strict=True))
    assert draws[0][0] == np.random.SeedSequence((0, 0, 1)).generate_state(2, np.uint64)[1]  # stored runs depend on it


def test_schedule_scales_each_parameter_group_learning_rate(raven_pack):
    resolved = resolve_recipe(
        RAVEN, {"recipe": "supervised", "model": networks.IrregularNetwork, "image_size": 16, "lr": 0.01}
    )
    train_step = create_train_step(resolved, TrainerConfig(), get_distributed_context())
    train_step.run_step(Loader(raven_pack, batch_size=8, image_size=16, labels=True).take, 6, 10)
    assert [group["lr"] for group in train_step.optimizers[0].param_groups] == pytest.approx([0.005, 0.00005])


def test_weight_decay_excludes_biases_and_norms():
    solver = resolve_recipe(PGM, {"recipe": "supervised", "model": LinearNetwork, "weight_decay": 0.3}).build_solver(
        torch.device("cpu")
    )
    decays = {
        (p.ndim > 1, group["weight_decay"]) for group in solver.optimisers()[0].param_groups for p in group["params"]
    }
    assert decays == {(True, 0.3), (False, 0)}


def test_best_weights_match_best_validation_and_are_default(raven_pack, irregular_run):
    accuracies = {m.step: m.val_accuracy for m in Run(irregular_run).read_metrics() if m.val_accuracy is not None}
    step = max(accuracies, key=accuracies.get)
    best, last = (
        evaluate_run(irregular_run, raven_pack, "--split", "val", "--trust-code", *flags)
        for flags in ([], ["--checkpoint", "last"])
    )
    assert (best["checkpoint"], best["step"], best["accuracy"]) == ("best", step, accuracies[step])
    assert (last["checkpoint"], last["step"], last["accuracy"]) == ("last", 12, accuracies[12])


class ConstantNetwork(nn.Linear):
    """Its predictions never change, so its first validation remains the best."""

    def __init__(self):
        super().__init__(1, 1)

    def forward(self, panels):
        return torch.arange(8.0).expand(len(panels), 8) + self.bias


def test_early_stopping_resumes_with_higher_patience(raven_pack, tmp_path):
    options = {"recipe": "supervised", "model": ConstantNetwork, "batch_size": 8, "steps": 50, "validate_every": 3}
    for patience, step in ((2, 9), (2, 9), (3, 12)):
        run = ncd.fit(raven_pack, tmp_path, **options, patience=patience)
        assert json.loads(run.finished_path.read_text())["step"] == run.read_metrics()[-1].step == step
    assert ncd.load(tmp_path, trust_code=True).step == 3


def create_darkest_target_problem(index):
    panels = np.full((16, 16, 16), 200, np.uint8)
    panels[8 + index % 8] = 100 - index // 8
    return replace(generate(0, index), panels=panels, target=None if index % 11 == 0 else index % 8)


def test_labels_stay_aligned_with_shuffled_candidates(tmp_path):
    class Darkest(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)

        def forward(self, panels):
            return super().forward(panels[:, 8:].mean((2, 3)) - 0.7)

    pack = write_custom_pack(create_darkest_target_problem, 100, tmp_path / "pack")
    options = {"model": Darkest, "image_size": 16, "batch_size": 16, "lr": 0.2, "augment": "shuffle-candidates"}
    run = ncd.fit(pack, tmp_path / "run", "supervised", **options, steps=40, validate_every=0)
    result = ncd.evaluate(ncd.load(run, trust_code=True), pack)
    assert (result.problems, result.unlabelled, result.accuracy) == (18, 2, 1)
    command = ["evaluate", run.path, "--data", pack.path, "--trust-code"]
    assert "defined in a notebook or a function" in run_cli_in_fork(command, identity._trained_code.clear)[1]
    assert isinstance(ncd.load(run, model=Darkest).model, Darkest)


def test_cli_commands_accept_user_network(raven_pack, irregular_run, tmp_path):
    runs = [
        shutil.copytree(irregular_run, tmp_path / "0"),
        train_run(raven_pack, tmp_path / "1", MODEL_OPTIONS, seed=1),
    ]
    assert len(evaluate_run(runs[0], raven_pack, "--audit", "--trust-code")["audit"]) == 4
    table = " ".join(run_cli("compare", *runs, "--data", raven_pack.path, "--trust-code").split())
    assert "| supervised, model=networks.py:IrregularNetwork | 2 |" in table
    run_cli("report", *runs, "--out", tmp_path / "report.html")  # from stored results, so no code is needed
    page = (tmp_path / "report.html").read_text()
    assert "trained with labels" in page and "PredRNet" in page and "Zhuo" not in page
    file = factories.save_npz(tmp_path / "a.npz", factories.create_raven_arrays(0))
    assert "choice" in run_cli("solve", runs[0], file, "--trust-code")
    for options in (
        ["--recipe", "supervised", "--model", MODEL_OPTIONS["model"]],
        ["--recipe", RECIPE_OPTIONS["recipe"], "--width", 3],
    ):
        timing = ["--seconds", 0.001, "--repeats", 1, "--image-size", 16, "--batch-size", 2, "--json"]
        profile = json.loads(run_cli("profile", "--data", raven_pack.path, *options, *timing))
        assert "networks.py:" in str(profile["settings"]) and profile["projected_epoch"]["pgm"]["image_size"] == 16


NET = """
import pathlib, torch
from parts.sizes import WIDTH
pathlib.Path({marker!r}).touch()
class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Flatten(), torch.nn.LazyLinear(WIDTH), torch.nn.Linear(WIDTH, 8))
"""


@pytest.mark.parametrize("reference", ["lab/net.py:Net", "net:Net"])
def test_snapshot_is_imported_only_with_trust_code(raven_pack, tmp_path, monkeypatch, reference):
    marker, runs = tmp_path / "imported", [tmp_path / "3", tmp_path / "5"]
    options = {**TINY, "recipe": "supervised", "model": reference}
    for run in runs:
        (tmp_path / "lab/parts").mkdir(parents=True)
        (tmp_path / "lab/net.py").write_text(NET.format(marker=str(marker)))
        (tmp_path / "lab/parts/sizes.py").write_text(f"WIDTH = {run.name}")
        monkeypatch.chdir(tmp_path if "/" in reference else tmp_path / "lab")
        assert run_cli_in_fork(build_train_command(raven_pack, run, options))[0] == 0
        (tmp_path / "lab/net.py").write_text(NET.format(marker=str(marker)) + "# comments are ignored")
        assert run_cli_in_fork(build_train_command(raven_pack, run, options, steps=3))[0] == 0
        (tmp_path / "lab/net.py").write_text(NET.format(marker=str(marker)).replace("Flatten()", "Flatten(1)"))
        assert (
            "differs from the run's snapshot"
            in run_cli_in_fork(build_train_command(raven_pack, run, options, steps=4))[1]
        )
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(tmp_path / "lab")
    marker.unlink()
    data, file = ["--data", raven_pack.path], factories.save_npz(tmp_path / "a.npz", factories.create_raven_arrays(0))
    for command in (
        ["evaluate", runs[0], *data],
        ["compare", *runs, *data],
        ["solve", runs[0], file],
        ["report", runs[0], "--out", tmp_path / "a.html"],
        build_train_command(raven_pack, tmp_path / "tuned", {"init": runs[0]}),
    ):
        assert "pass --trust-code" in run_cli_expecting_error(*command)
    with pytest.raises(UserError, match="`trust_code=True`"):
        ncd.load(runs[0])
    assert not marker.exists()
    assert [ncd.load(run, trust_code=True).model[1].out_features for run in runs] == [3, 5] and marker.exists()
    assert "parts" not in sys.modules and not list(tmp_path.glob("*/code/**/__pycache__"))
    assert run_cli("compare", *runs, *data, "--trust-code").count(":Net #") == 2
    train_run(raven_pack, tmp_path / "tuned", {"init": runs[0], "trust_code": True, "batch_size": 4, "steps": 1})
    assert ncd.load(tmp_path / "tuned", trust_code=True).model[1].out_features == 3


def test_recipe_name_in_config_is_never_imported(raven_pack, reference_run, tmp_path):
    run = shutil.copytree(reference_run, tmp_path / "run")
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    config = json.loads((run / "config.json").read_text())
    config["settings"]["recipe"] = f"{tmp_path}/net.py:Net"
    (run / "config.json").write_text(json.dumps(config))
    run_cli_expecting_error("evaluate", run, "--data", raven_pack.path)
    run_cli_expecting_error(*build_train_command(raven_pack, tmp_path / "tuned", {"init": run}))
    assert not (tmp_path / "imported").exists()


SCRIPT = """
import sys, torch, ncd
SIZES = {"in": 16}
SIZES["out"] = 8
def compute_mean(panels):
    return panels.mean((2, 3))
class MyNet(torch.nn.Linear):
    def __init__(self):
        super().__init__(SIZES["in"], SIZES["out"])
    def forward(self, panels):
        run = compute_mean(panels)
        return super().forward(run)
run = ncd.fit(sys.argv[1], out=sys.argv[2], recipe="supervised", model=MyNet, epochs=1, batch_size=8)
assert type(ncd.load(run, trust_code=True).model) is MyNet
"""


def test_loading_script_network_does_not_rerun_training(raven_pack, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    wait_for_exit(start_python(tmp_path / "script.py", raven_pack.path, tmp_path / "run"))
    assert (tmp_path / "run/code/model/script.py").read_text() == SCRIPT
    model = ncd.load(tmp_path / "run", trust_code=True).model
    assert not model.training and model.state_dict().keys() == load_file(tmp_path / "run/best.safetensors").keys()


@pytest.mark.parametrize(
    ("body", "name", "message"),
    [
        ("", "Other", "does not define Other. Set --model to one of its names: ['Net']"),
        ("", "", "Use FILE.py:Name"),
        ("import absent_library", "Net", "line 5 (No module named"),
        ("def broken(:", "Net", "SyntaxError"),
        ("Net = 3", "Net", "not a subclass of torch.nn.Module"),
        ("Net.__init__ = lambda self, width: None", "Net", "width"),
        ("Net.forward = lambda self, x: x.mean((2, 3))", "Net", "returns [2, 16]. It must return logits [2, 8]"),
        ("Net.forward = lambda self, x: (x[:, :8, 0, 0], x[:, :12, 0, 0])", "Net", "[2, 9] for RAVEN's rule columns"),
        ("Net.forward = lambda self, x: x.view(-1, 7)", "Net", "line 5 (shape"),
    ],
)
def test_invalid_network_reports_one_error_and_creates_no_run(raven_pack, tmp_path, body, name, message):
    class_source = (
        "import torch\nclass Net(torch.nn.Linear):\n    def __init__(self):\n        super().__init__(16, 8)\n"
    )
    (tmp_path / "net.py").write_text(class_source + body)
    options = {**TINY, "recipe": "supervised", "model": f"{tmp_path}/net.py:{name}"}
    assert message in run_cli_expecting_error(*build_train_command(raven_pack, tmp_path / "run", options))
    assert not (tmp_path / "run").exists()


def test_user_recipe_accepts_only_declared_options(raven_pack, tmp_path):
    assert "--width" in run_cli("train", "--recipe", RECIPE_OPTIONS["recipe"], "--help")
    assert "--width is 0. It must be at least 1" in run_cli_expecting_error(
        *build_train_command(raven_pack, tmp_path, RECIPE_OPTIONS, width=0)
    )
    assert "--dropout" in run_cli_expecting_error(
        *build_train_command(raven_pack, tmp_path, RECIPE_OPTIONS, dropout=0.1)
    )
    assert "is not a recipe" in run_cli_expecting_error(
        *build_train_command(raven_pack, tmp_path, RECIPE_OPTIONS, recipe=MODEL_OPTIONS["model"])
    )
