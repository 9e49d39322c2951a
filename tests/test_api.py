"""`ncd.fit`, `ncd.load` and `ncd.evaluate`."""

import numpy as np
import pytest
import torch
from torch import nn

import ncd
from pipeline import UserError
from tests.commands import start_python, wait_for_exit
from tests.training_runs import QUICK, TINY, assert_identical_runs, evaluate_run


def test_fit_matches_cli_and_preserves_random_state(raven_pack, reference_run, tmp_path):
    state = torch.get_rng_state()
    assert_identical_runs(ncd.fit(raven_pack.path, tmp_path / "a", **QUICK).path, reference_run)
    ncd.fit(raven_pack, tmp_path / "b", **{**TINY, "recipe": "supervised"})
    assert torch.equal(torch.get_rng_state(), state) and not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"batch_size": 64}, "Lower `batch_size`"),
        ({"epochs": 1}, "`epochs` or `steps`"),
        ({"learning_rate": float("nan")}, "`learning_rate` is nan"),
        ({"steps": 2.5}, "an integer"),
        ({"smooth": "no"}, "true or false"),
        ({"split": "validation"}, "one of train, val"),
        ({"epoch": 1}, "no option `epoch`"),
        ({"model": nn.Linear}, "pass `recipe='supervised'`"),
        ({"recipe": "supervised", "model": nn.Linear(1, 1)}, "Pass the class itself"),
    ],
)
def test_fit_error_names_the_argument_and_no_flag(raven_pack, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message) as raised:
        ncd.fit(raven_pack, tmp_path / "run", **{**TINY, **overrides})
    assert "--" not in str(raised.value) and not (tmp_path / "run").exists()


def test_scores_and_evaluate_match_cli(raven_pack, reference_run):
    solver, indices = ncd.load(reference_run), raven_pack.select("test")
    panels = np.stack([raven_pack[index].panels for index in indices])
    scores, expected = solver.scores(panels), evaluate_run(reference_run, raven_pack)
    example = expected["examples"][0]
    row = indices.tolist().index(raven_pack.find_index(example["key"]))
    assert scores[row].tolist() == pytest.approx(example["scores"], rel=1e-3)
    assert torch.equal(solver.scores(torch.from_numpy(panels)), scores) and solver.scores(panels[:0]).shape == (0, 8)
    assert solver.scores(panels[..., ::-2, ::2]).shape == (14, 8)
    for scorer in (solver, solver.scores):
        result = ncd.evaluate(scorer, raven_pack)
        assert (result.problems, result.correct, result.accuracy) == (14, expected["correct"], expected["accuracy"])
    float64, float32 = panels / 255, torch.ones(1, 16, 8, 8)
    for invalid_panels, message in ((float64, "float64"), (float32, "float32"), (panels[0], r"panels\[None\]")):
        with pytest.raises(UserError, match=message):
            solver.scores(invalid_panels)


def test_evaluate_applies_selection_to_any_function_and_rejects_invalid_scores(raven_pack):
    def predict_three(panels):
        assert panels.dtype == torch.uint8 and panels.shape[1:] == (16, 160, 160)
        return np.tile(np.eye(8)[3], (len(panels), 1))

    result = ncd.evaluate(predict_three, raven_pack, "all", without=["Center"])
    assert (result.problems, result.selection, result.seen_in_training) == (60, "without Center", None)
    assert result.correct == (raven_pack.targets[raven_pack.select(without="Center")] == 3).sum()
    with pytest.raises(UserError, match="a score for each candidate"):
        ncd.evaluate(lambda panels: np.zeros(len(panels)), raven_pack)


def test_evaluate_uses_eval_mode_and_restores_training_mode(raven_pack):
    class Net(nn.Dropout):
        def forward(self, panels):
            assert not self.training and not torch.is_grad_enabled()
            return torch.zeros(len(panels), 8)

    net = Net()
    assert ncd.evaluate(net, raven_pack).problems == 14 and net.training


def test_audit_replaces_only_the_context_with_white_or_the_next_problem(raven_pack):
    batches = []
    ncd.evaluate(lambda panels: batches.append(panels.clone()) or torch.zeros(len(panels), 8), raven_pack, audit=True)
    original, *audits = torch.cat(batches).split(14)
    contexts = (torch.full_like(original, 255), original.roll(-1, 0))
    expected = [torch.cat([context[:, :count], original[:, count:]], 1) for count in (8, 6) for context in contexts]
    assert len(audits) == 4 and all(map(torch.equal, audits, expected))


CHECK_GLOBAL_STATE = """
import os, signal, sys, numpy as np, torch, tqdm
def get_global_state():
    return dict(os.environ), tqdm.tqdm.monitor_interval, signal.getsignal(signal.SIGTERM), list(sys.path)
before, random_state, threads = get_global_state(), torch.get_rng_state(), torch.get_num_threads()
import ncd, pipeline
ncd.fit, pipeline.Loader
assert get_global_state() == before
ncd.load(sys.argv[1]).scores(np.zeros((1, 16, 50, 50), np.uint8))
assert torch.equal(torch.get_rng_state(), random_state) and torch.get_num_threads() == threads
import ncd.models.ncd, tools.benchmark.model_suites, tests.recipes.test_solvers, tests.gpu.test_step
assert "nvidia.dali" not in sys.modules
"""


def test_import_preserves_global_state_and_models_do_not_import_dali(reference_run):
    wait_for_exit(start_python("-c", CHECK_GLOBAL_STATE, reference_run))


@pytest.mark.parametrize(
    ("code", "forbidden"),
    [
        ("import ncd.cli", ["numpy", "torch"]),
        ("import pipeline.pack.writer, pipeline.sources.discovery, pipeline.generator.problems", ["torch", "ncd"]),
        ("import ncd.reports.html, ncd.reports.render", ["torch"]),
    ],
)
def test_import_does_not_load_heavy_modules(code, forbidden):
    loaded = wait_for_exit(start_python("-c", f"{code}; import sys; print(*sys.modules)")).split()
    assert "sys" in loaded and not {*forbidden, "nvidia.dali"} & set(loaded)
