"""A step's execution paths, as far as a CPU can test them. `tests/gpu` tests the rest."""

import json
import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from ncd.recipes.optim import Muon
from ncd.recipes.resolve import resolve_recipe
from ncd.recipes.solver import StepInputs
from ncd.runs.checkpoint_io import read_header
from ncd.runs.run import Run
from ncd.training import execution
from pipeline.families import PGM
from tests.commands import start_launcher, start_python, wait_for_exit
from tests.networks import CONVOLUTIONAL, DEVICE_ONLY_RECIPES, LinearNetwork
from tests.training import compiled_gradients
from tests.training_runs import (
    NCD,
    QUICK,
    assert_identical_runs,
    assert_same_up_to_rounding,
    build_train_command,
    get_train_error,
    read_launches,
    train_in_fork,
    train_run,
)

# A CPU has no CUDA graphs, so this runs the rest of a captured step: gradient buffer, all-reduce, tensor learning rate.
TRAIN_WITH_GRADIENT_BUFFER = """
import json, sys, ncd
from ncd.training import execution, step
execution._find_graph_obstacle = lambda *_: ""
step.CapturedFunction = lambda function, device: function
step.make_capturable = lambda optimizer, device, original=step.make_capturable: [
    original(optimizer, device), *(group.update(capturable=False) for group in optimizer.param_groups)
]
for steps in (2, 3):
    ncd.fit(sys.argv[1], sys.argv[2], cuda_graph=True, accumulate=2, **{**json.loads(sys.argv[3]), "steps": steps})
"""


def write_compiler(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_inductor_gradients_match_eager_on_two_ranks(raven_pack, tmp_path_factory, monkeypatch):
    compiler = write_compiler(tmp_path_factory.mktemp("compiler") / "g++", 'exec g++ "$@" -O0')  # -O3 is much slower
    monkeypatch.setenv("CXX", compiler)
    launcher = start_launcher(2, "-m", compiled_gradients.__name__, raven_pack.path, *compiled_gradients.RECIPES)
    errors = json.loads(re.search("errors: (.*)", wait_for_exit(launcher))[1])
    assert errors.keys() == compiled_gradients.RECIPES.keys()
    assert all(0 < error < 0.01 for error in errors.values()), errors


def test_failed_compilation_is_logged_once_and_falls_back_to_eager(raven_pack, tmp_path, monkeypatch):
    """The network updates its BatchNorm statistics in eager code, before the graph that cannot be built."""
    (tmp_path / "net.py").write_text("""
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 8)
    @torch.compiler.disable
    def pool_and_normalize(self, panels):
        return self.norm(panels.mean((2, 3)))
    def forward(self, panels):
        return self.head(self.pool_and_normalize(panels).tanh())
""")
    options = {**QUICK, "recipe": "supervised", "model": f"{tmp_path}/net.py:Net", "steps": 4, "precision": "fp32"}
    monkeypatch.setenv("CXX", write_compiler(tmp_path / "g++", '[ "$1" = -fsyntax-only ]'))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    run = tmp_path / "failed"
    output = wait_for_exit(start_python("-m", "ncd", *build_train_command(raven_pack, run, options, compile=True)))
    assert output.count("torch.compile failed") == 1 and "Traceback" not in output
    assert not read_launches(run)[0].compiled
    assert_identical_runs(run, train_run(raven_pack, tmp_path / "eager", options))


def test_gradient_buffer_on_two_ranks_resumes_and_matches_one_rank(raven_pack, ncd_runs, tmp_path):
    (tmp_path / "script.py").write_text(TRAIN_WITH_GRADIENT_BUFFER)
    wait_for_exit(start_launcher(2, tmp_path / "script.py", raven_pack.path, tmp_path / "run", json.dumps(NCD)))
    run = Run(tmp_path / "run")
    assert [(launch.processes, launch.cuda_graph) for launch in read_launches(run)] == [(2, True), (2, True)]
    assert_same_up_to_rounding(run.path, *ncd_runs)
    groups = read_header(run.list_checkpoints()[-1]).notes["groups"]
    assert all({"lr", "capturable"}.isdisjoint(group) for group in groups)


def test_muon_step_is_unchanged_by_tensor_learning_rate():
    matrices = [torch.nn.Parameter(torch.eye(4, 6)) for _ in range(2)]
    for matrix, learning_rate in zip(matrices, (0.1, torch.tensor(0.1)), strict=True):
        matrix.grad = torch.arange(24.0).view(4, 6).sin()
        Muon([matrix], learning_rate, weight_decay=0.5, momentum=0.9).step()
    torch.testing.assert_close(*matrices)
    assert not torch.allclose(matrices[0], torch.eye(4, 6) * 0.95)


def test_unavailable_mode_is_logged_and_not_recorded(raven_pack, tmp_path):
    exit_code, output = train_in_fork(raven_pack, tmp_path, NCD, steps=1, fused_kernels=True, cuda_graph=True)
    assert exit_code == 0 and "without fused kernels: they need a Hopper GPU" in output
    assert "without a CUDA graph: the device is not a GPU" in output
    (record,) = read_launches(tmp_path)
    assert (record.compiled, record.fused_kernels, record.cuda_graph) == (False, False, False)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({"compile": True, "fused_kernels": True}, "--compile or --fused-kernels"), ({"decode": "gpu"}, "--decode gpu")],
)
def test_invalid_mode_is_rejected_before_the_run_is_written(raven_pack, tmp_path, overrides, expected):
    assert expected in get_train_error(raven_pack, tmp_path / "run", NCD, **overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "precision", "world_size", "expected"),
    [
        ({}, "bf16", 8, ""),
        ({}, "fp16", 1, "loss scaler"),
        ({"batchnorm": "train"}, "bf16", 1, ""),
        ({"batchnorm": "train"}, "bf16", 2, "other processes"),
        (CONVOLUTIONAL, "fp32", 1, ""),
        (CONVOLUTIONAL, "fp32", 2, "other processes"),
        ({"recipe": "predictive"}, "bf16", 1, "supports_cuda_graph"),
        ({"recipe": "supervised", "model": LinearNetwork}, "bf16", 1, "supports_cuda_graph"),
    ],
)
def test_cuda_graph_requires_a_replayable_step(options, precision, world_size, expected):
    solver = resolve_recipe(PGM, options).build_solver(torch.device("cpu"))
    distributed = SimpleNamespace(device=torch.device("cuda"), world_size=world_size)
    obstacle = execution._find_graph_obstacle(solver, precision, distributed)
    assert expected in obstacle and bool(obstacle) == bool(expected)


@pytest.mark.parametrize("name", [*DEVICE_ONLY_RECIPES, "batchnorm"])
def test_loss_reads_no_value_on_the_host_and_reaches_every_parameter(name, monkeypatch):
    """A meta tensor has no values, so any synchronization, which would abort a capture, raises here."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which has no meta backend
    options = {**DEVICE_ONLY_RECIPES, "batchnorm": {"batchnorm": "train"}}[name]
    solver = resolve_recipe(PGM, options).build_solver(torch.device("cpu")).to("meta")
    panels, rules = (torch.empty(shape, dtype=torch.uint8, device="meta") for shape in ((2, 16, 32, 32), (2, 4, 12)))
    noise, targets = solver.noise(2, torch.Generator()).to("meta"), torch.arange(2, device="meta")
    solver.loss(StepInputs(panels, noise, targets, rules, torch.zeros([], device="meta"))).backward()
    assert all(parameter.grad is not None for parameter in solver.get_trainable_parameters())
