"""Compare captured steps with uncaptured ones, on one rank and on two that share the GPU through gloo."""

import json

import pytest
import torch
from safetensors.torch import load_file

import ncd
from tests.commands import find_free_port, start_python, wait_for_exit
from tests.gpu import GPU_MARKS
from tests.networks import CONVOLUTIONAL
from tests.training_runs import assert_same_up_to_rounding, read_launches

pytestmark = GPU_MARKS

BASE_OPTIONS = {"image_size": 32, "batch_size": 8, "steps": 6, "log_every": 1, "compile": False}
NCD = {**BASE_OPTIONS, "weights": "random", "lr": 2e-5}
RECIPES = {
    "ncd": {**NCD, "precision": "fp32", "accumulate": 2},
    "batchnorm": {**NCD, "precision": "fp32", "batchnorm": "train"},
    "compiled": {**NCD, "precision": "fp32", "compile": True},
    "fused": {**NCD, "fused_kernels": True},
    "muon": {**BASE_OPTIONS, **CONVOLUTIONAL, "precision": "fp32"},  # its learning rate changes at every step
}
TRAIN_ON_GLOO = """
import json, sys, torch, ncd
torch.distributed.init_process_group("gloo")
for cuda_graph in (False, True):
    ncd.fit(sys.argv[1], f"{sys.argv[2]}/{cuda_graph}", cuda_graph=cuda_graph, **json.loads(sys.argv[3]))
"""


@pytest.fixture(autouse=True)
def deterministic_kernels(monkeypatch):
    monkeypatch.setattr("ncd.recipes.optim.has_bf16", lambda device: False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("options", RECIPES.values(), ids=RECIPES)
def test_captured_run_matches_uncaptured_run(raven_pack, tmp_path, options):
    captured = ncd.fit(raven_pack, tmp_path / "captured", cuda_graph=True, **options)
    uncaptured = ncd.fit(raven_pack, tmp_path / "uncaptured", cuda_graph=False, **{**options, "compile": False})
    untrained = ncd.fit(raven_pack, tmp_path / "untrained", **{**options, "steps": 0})
    assert [read_launches(run)[0].cuda_graph for run in (captured, uncaptured)] == [True, False]
    assert_same_up_to_rounding(captured.path, uncaptured.path, untrained.path)


def test_resume_is_bitwise_with_capture_and_close_when_capture_is_toggled(raven_pack, tmp_path):
    options = {**RECIPES["fused"], "steps": 9}
    reference = ncd.fit(raven_pack, tmp_path / "reference", cuda_graph=True, **options)
    if not read_launches(reference)[0].fused_kernels:
        pytest.skip("only the fused kernels are deterministic")
    for steps in (3, 9):
        resumed = ncd.fit(raven_pack, tmp_path / "resumed", cuda_graph=True, **{**options, "steps": steps})
    for steps, cuda_graph in ((3, False), (6, True), (9, False)):
        mixed = ncd.fit(raven_pack, tmp_path / "mixed", cuda_graph=cuda_graph, **{**options, "steps": steps})
    weights = [load_file(run.get_weights_path("last")) for run in (resumed, reference)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    untrained = ncd.fit(raven_pack, tmp_path / "untrained", **{**options, "steps": 0})
    assert_same_up_to_rounding(mixed.path, reference.path, untrained.path)


def test_two_ranks_match_gradient_accumulation(raven_pack, tmp_path):
    options = RECIPES["fused"]
    environment = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    arguments = ["-c", TRAIN_ON_GLOO, raven_pack.path, tmp_path, json.dumps(options)]
    for process in [start_python(*arguments, env={**environment, "RANK": rank}) for rank in "01"]:
        wait_for_exit(process)
    accumulated = ncd.fit(raven_pack, tmp_path / "accumulated", accumulate=2, cuda_graph=False, **options)
    untrained = ncd.fit(raven_pack, tmp_path / "untrained", **{**options, "steps": 0})
    for cuda_graph in (False, True):
        (launch,) = ncd.load(tmp_path / str(cuda_graph)).config.launches
        assert (launch.processes, launch.cuda_graph) == (2, cuda_graph)
        assert_same_up_to_rounding(tmp_path / str(cuda_graph), accumulated.path, untrained.path)
