"""From scores to predictions: ties, NaN, dtypes, random state and memory."""

import csv
import gc
import json
import random
import re
import shutil
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ncd
from ncd.evaluation.predictions import NO_ANSWER, Predictions, select_candidates
from ncd.evaluation.predictions_csv import write_predictions_csv
from ncd.evaluation.scoring import Scorer
from ncd.runs.run import Run
from ncd.runtime.distributed import get_distributed_context
from pipeline import Batch, UserError
from tests import factories
from tests.commands import run_cli, run_cli_expecting_error
from tests.training_runs import evaluate_run, write_custom_pack

PROBLEM_COUNT = 12


NETWORK_SOURCE = """
import random
import numpy as np
import torch
import torch.nn.functional as F

class Network(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, panels):
        brightness = panels[:, 8:].mean((2, 3)) + self.bias * 0
        return {}
"""
SCORE_EXPRESSIONS = {
    "exact": "brightness",
    "zeros": "brightness * 0",
    "nan": "brightness * torch.nan",
    "float64": "brightness.double() * 1e-60",
    "offset": "F.linear(brightness + 1000, torch.eye(8))",  # bf16 rounds all eight scores to 1000
    "dropout": "F.dropout(brightness, 0.5) + np.random.rand() * random.random() * torch.arange(8)",
}


@pytest.fixture(scope="module")
def pack(raven_pack, tmp_path_factory):
    """Problem i has uniform panels, and the brightest candidate, i % 8, is its target. Problem 0 has no label."""

    def create_problem(index):
        levels = np.roll(np.arange(8, 0, -1) * 20 + index, index).astype(np.uint8)
        panels = np.tile(np.tile(levels, 2)[:, None, None], (1, 16, 16))
        split = "val" if index > 7 else "train"
        return replace(
            raven_pack[0], key=f"p{index:02}", split=split, panels=panels, target=index % 8 if index else None
        )

    return write_custom_pack(create_problem, PROBLEM_COUNT, tmp_path_factory.mktemp("brightness") / "pack")


def create_run(pack, path, mode, **options):
    (file := path.with_suffix(".py")).write_text(NETWORK_SOURCE.format(SCORE_EXPRESSIONS[mode]))
    options = {"image_size": 16, "batch_size": 2, "steps": 0, "precision": "fp32", **options}
    return ncd.fit(pack, path, "supervised", model=f"{file}:Network", **options).path


def evaluate_all(run, pack, *options):
    return evaluate_run(run, pack, "--split", "all", "--trust-code", *options)


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def is_brightest(panels):
    levels = panels[:, 8:, 0, 0]
    return levels == levels.amax(1, keepdim=True)


@pytest.mark.parametrize(
    "function",
    [
        is_brightest,
        lambda panels: is_brightest(panels).numpy(),
        lambda panels: is_brightest(panels).bfloat16(),
        lambda panels: is_brightest(panels).float().log(),
        lambda panels: torch.where(is_brightest(panels), torch.inf, 1.0),
        lambda panels: is_brightest(panels).long() + 2**62,
        lambda panels: is_brightest(panels).numpy().astype(np.uint64) + np.uint64(2**63),
        lambda panels: np.where(is_brightest(panels), 1e-50, 1e-60),
        lambda panels: np.where(is_brightest(panels), 1e60, 1e50),
        lambda panels: 1 + is_brightest(panels).double() * 1e-12,
    ],
)
def test_scores_are_compared_in_their_own_dtype(pack, function):
    result = ncd.evaluate(function, pack, "all")
    assert (result.correct, result.problems, result.unanswered) == (11, 11, 0)


@pytest.mark.parametrize(
    "row",
    [[0.0] * 8, [False] * 8, [1, 1, *[0] * 6], [-np.inf] * 8, [np.inf, np.inf, *[0] * 6], [np.nan, 9, *[0] * 6]],
)
def test_tie_or_nan_from_a_function_is_unanswered_and_wrong(pack, row):
    result = ncd.evaluate(lambda panels: np.tile(row, (len(panels), 1)), pack, "all", audit=True)
    for stats in (result, *result.audit.values()):
        assert (stats.correct, stats.problems, stats.unanswered) == (0, 11, PROBLEM_COUNT)
    assert not any(stats.correct for rows in result.by.values() for stats in rows.values())
    assert not any(example.solved for example in result.examples)


def test_tie_is_an_answer_only_if_all_tied_candidates_have_equal_pixels():
    panels = np.zeros((16, 4, 4), np.uint8)
    panels[8 + 7, 3, 3] = 1
    scores = np.array([[0, 0, 1, 0, 0, 1, 0, 0], [0, 0, 1, 0, 0, 1, 0, 1], [0, 0, 0, 0, 0, 0, 0, 1]])
    assert select_candidates(scores, lambda _: panels).tolist() == [2, NO_ANSWER, 7]


def test_scores_that_are_not_real_numbers_are_rejected(pack):
    with pytest.raises(UserError, match="dtype object"):
        ncd.evaluate(lambda panels: np.full((len(panels), 8), None), pack, "all")


def test_ties_of_a_run_are_unanswered_in_every_output(pack, tmp_path):
    run = create_run(pack, tmp_path / "run", "zeros")
    result = evaluate_all(run, pack, "--csv", tmp_path / "rows.csv")
    assert (result["correct"], result["unanswered"]) == (0, PROBLEM_COUNT)
    assert [row["prediction"] for row in read_rows(tmp_path / "rows.csv")] == [""] * PROBLEM_COUNT
    text = run_cli("evaluate", run, "--data", pack.path, "--split", "all", "--trust-code")
    run_cli("report", run, "--out", tmp_path / "report.html")
    assert all("Unanswered: 12 of these 12" in output for output in (text, (tmp_path / "report.html").read_text()))
    file = factories.save_npz(tmp_path / "a.npz", {"image": factories.create_panels(0)})
    assert "a.npz: no answer" in run_cli("solve", run, file, "--trust-code", "--draw", tmp_path)
    assert json.loads(run_cli("solve", run, file, "--trust-code", "--json"))["answers"][0]["prediction"] is None
    assert Image.open(tmp_path / "a.png").info["Description"].startswith("No answer")


def test_nan_from_a_run_is_an_error(pack, tmp_path):
    run = create_run(pack, tmp_path / "run", "nan")
    file = factories.save_npz(tmp_path / "a.npz", {"image": factories.create_panels(0)})
    for command in (["evaluate", run, "--data", pack.path, "--split", "all"], ["solve", run, file]):
        assert "lower learning rate" in run_cli_expecting_error(*command, "--trust-code")


@pytest.mark.parametrize(("mode", "expected"), [("zeros", 0), ("offset", 1)])
def test_validation_counts_ties_as_wrong_unless_rounding_caused_them(pack, tmp_path, monkeypatch, mode, expected):
    monkeypatch.setattr("ncd.runtime.precision.has_bf16", lambda _: True)
    run = create_run(pack, tmp_path / "run", mode, steps=1, precision="bf16")
    assert Run(run).read_metrics()[-1].val_accuracy == expected
    result = ncd.evaluate(ncd.load(run, trust_code=True), pack, "all")
    assert (result.precision, result.accuracy) == ("bf16", expected)


def test_float64_scores_of_a_run_are_kept_except_by_scores(pack, tmp_path):
    run = create_run(pack, tmp_path / "run", "float64")
    assert evaluate_all(run, pack, "--csv", tmp_path / "rows.csv")["correct"] == 11
    assert float(read_rows(tmp_path / "rows.csv")[0]["score_0"]) == pytest.approx(160 / 255 * 1e-60, abs=0, rel=1e-6)
    assert ncd.load(run, trust_code=True).scores(pack[0].panels[None]).dtype == torch.float32


def test_random_network_is_reproducible_and_leaves_the_random_state_unchanged(pack, tmp_path):
    solver = ncd.load(create_run(pack, tmp_path / "run", "dropout"), trust_code=True)
    panels = np.stack([problem.panels for problem in pack])

    def draw_after(function, seed):
        for set_seed in (torch.manual_seed, np.random.seed, random.seed):
            set_seed(seed)
        return function(), (torch.rand(1).item(), np.random.rand(), random.random())

    for function in (
        lambda: ncd.evaluate(solver, pack, "all", audit=True),
        lambda: ncd.evaluate(lambda panels: solver.model(panels / 255), pack, "all"),
        lambda: solver.scores(panels).tolist(),
    ):
        (first, draws), (second, _) = draw_after(function, 1), draw_after(function, 2)
        assert first == second and draws == draw_after(lambda: None, 1)[1]


def test_solve_marks_the_rules_as_the_annotation(pack, tmp_path):
    run = create_run(pack, tmp_path / "run", "exact")
    file = factories.save_npz(tmp_path / "a.npz", factories.create_pgm_arrays(3))
    run_cli("solve", run, file, "--trust-code", "--draw", tmp_path)
    run_cli("show", file, "--out", tmp_path / "shown.png")
    solved, shown = Image.open(tmp_path / "a.png"), Image.open(tmp_path / "shown.png")
    assert solved.info["Description"].endswith(f"annotation, not the solver's reasons: {shown.info['Description']}")
    assert solved.height > shown.height


def test_csv_has_the_key_and_the_readable_name(tmp_path):
    factories.save_npz(
        tmp_path / "in/center_single/test/问题, 1%.npz", {"image": factories.create_panels(0, 80), "target": 1}
    )
    pack = factories.pack_sources(tmp_path / "in", tmp_path / "pack")
    write_predictions_csv(pack, pack.select(), Predictions(np.array([0]), np.eye(1, 8)), tmp_path / "rows.csv")
    (row,) = read_rows(tmp_path / "rows.csv")
    assert (row["key"], row["name"]) == (
        "center_single/test/%E9%97%AE%E9%A2%98%2C%201%25",
        "center_single/test/问题, 1%",
    )


def store_legacy_result(run, pack):
    """Store a result as releases without `unanswered` did, with a false count that shows whether it is reused."""
    evaluate_all(run, pack, "--audit")
    (path,) = Run(run).evaluations_path.glob("*.json")
    fields = json.loads(path.read_text()) | {"correct": 1, "accuracy": 1 / 11}
    for stats in (fields, *fields["audit"].values()):
        del stats["unanswered"]
    path.write_text(json.dumps(fields))
    return path.with_suffix(".csv")


def render_report(run, tmp_path):
    run_cli("report", run, "--out", tmp_path / "report.html")
    return re.sub(r"base64,[^\"]*", "", (tmp_path / "report.html").read_text())


def test_legacy_result_is_recomputed_from_its_csv_without_running_user_code(pack, tmp_path):
    run = create_run(pack, tmp_path / "run", "zeros")
    csv_path = store_legacy_result(run, pack)
    command = ["compare", run, "--data", pack.path, "--split", "all"]
    table, page = run_cli(*command), render_report(run, tmp_path)
    assert all(" 0.0 (0.0-" in output and "9.1 (" not in output for output in (table, page))
    assert all("Unanswered: 12 of these 12" in output for output in (table, page)) and "Audit of" not in page
    csv_path.write_text("".join(csv_path.read_text().splitlines(keepends=True)[:-1]))
    assert "--trust-code" in run_cli_expecting_error(*command)
    assert run_cli(*command, "--trust-code") == table


def test_report_recounts_seen_problems_of_a_legacy_result_with_a_selection(raven_pack, tmp_path):
    run = ncd.fit(raven_pack, tmp_path / "run", "predictive", image_size=16, batch_size=4, steps=1, validate_every=0)
    run_cli("evaluate", run.path, "--data", raven_pack.path, "--split", "all", "--only", "Center")
    (path,) = run.evaluations_path.glob("*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"seen_by": None, "seen_in_training": 0}))
    assert "Seen in training: 6 of these 10" in render_report(run.path, tmp_path)


def test_legacy_result_without_ties_retains_its_audit(pack, tmp_path):
    run = create_run(pack, tmp_path / "run", "exact")
    store_legacy_result(run, pack)
    assert "Audit of" in render_report(run, tmp_path)
    evaluate_all(run, pack)
    assert "Audit of" in render_report(run, tmp_path)


@pytest.mark.parametrize(("mode", "is_reported"), [("zeros", False), ("exact", True)])
def test_legacy_result_without_its_pack_is_reported_unless_it_has_ties(pack, tmp_path, mode, is_reported):
    copied_pack = type(pack)(shutil.copytree(pack.path, tmp_path / "pack"))
    run = create_run(copied_pack, tmp_path / "run", mode)
    store_legacy_result(run, copied_pack)
    shutil.rmtree(copied_pack.path)
    assert ("9.1 (" in render_report(run, tmp_path)) == is_reported


def test_compare_evaluates_again_if_a_legacy_result_has_16_bit_ties(pack, tmp_path, monkeypatch):
    monkeypatch.setattr("ncd.runtime.precision.has_bf16", lambda _: True)
    run = create_run(pack, tmp_path / "run", "offset", precision="bf16")
    csv_path = store_legacy_result(run, pack)
    csv_path.write_text(re.sub(r"1000\.\d+", "1000", csv_path.read_text()))
    assert "100.0 (" in run_cli("compare", run, "--data", pack.path, "--split", "all", "--trust-code")


def measure_resident_column_bytes(pack):
    mappings = re.findall(
        rf"{re.escape(str(pack.path))}/index/.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S
    )
    assert mappings
    return 1024 * sum(map(int, mappings))


def test_no_allocation_or_mapped_page_outlives_its_batch(pack):
    distributed, block_counts = get_distributed_context(), []

    def iter_batches():
        for index in range(400):
            if index in (100, 399):
                gc.collect()
                block_counts.append(sys.getallocatedblocks())
            pack.get_key(0)
            yield Batch(torch.empty(1), torch.tensor([index]))

    Scorer(lambda _: torch.eye(1, 8), distributed.device, distributed, 16).predict(iter_batches(), pack, np.arange(400))
    assert block_counts[1] - block_counts[0] < 100 and measure_resident_column_bytes(pack) == 0


def test_csv_is_streamed(pack, tmp_path):
    indices, path = np.zeros(3000, np.int64), tmp_path / "rows.csv"
    predictions = Predictions(indices, np.random.default_rng(0).random((len(indices), 8)))
    tracemalloc.start()
    try:
        write_predictions_csv(pack, indices, predictions, path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < path.stat().st_size
