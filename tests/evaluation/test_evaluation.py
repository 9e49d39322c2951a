"""Evaluating runs, and their stored results."""

import csv
import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import pytest

from ncd.evaluation.metrics import compute_accuracy
from ncd.runs.results import list_stored_results, store_result
from ncd.runs.run import Run
from tests import factories
from tests.commands import run_cli, run_cli_expecting_error, start_launcher, start_python, wait_for_exit
from tests.training_runs import (
    NCD,
    TINY,
    evaluate_run,
    get_evaluate_error,
    get_train_error,
    train_run,
    write_custom_pack,
)


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def parse_scores(row):
    return [float(row[f"score_{index}"]) for index in range(8)]


@pytest.fixture
def run(raven_pack, tmp_path):
    return train_run(raven_pack, tmp_path / "run", TINY)


def test_accuracy_has_wilson_interval():
    assert compute_accuracy(81, 263).interval == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert compute_accuracy(0, 20).interval == pytest.approx([0, 0.1611], abs=1e-4)


def test_result_matches_csv_and_two_ranks(ncd_runs, raven_pack, tmp_path):
    result = evaluate_run(ncd_runs[0], raven_pack, "--split", "all", "--csv", tmp_path / "one.csv")
    rows, problems = read_csv(tmp_path / "one.csv"), list(raven_pack)
    assert [(row["key"], int(row["answer"])) for row in rows] == [(problem.key, problem.target) for problem in problems]
    assert all(int(row["prediction"]) == np.argmax(parse_scores(row)) for row in rows)
    is_correct = np.array([row["answer"] == row["prediction"] for row in rows])
    assert (result["problems"], result["correct"], result["accuracy"]) == (70, is_correct.sum(), is_correct.mean())
    assert list(result["by"]["configuration"]) == ["Center", "2x2Grid", "3x3Grid", "L-R", "U-D", "O-IC", "O-IG"]
    grid = is_correct[[problem.group == "distribute_nine" for problem in problems]]
    assert result["by"]["configuration"]["3x3Grid"]["correct"] == grid.sum()
    subset = is_correct[[bool((problem.rules[:, 2] & problem.rules[:, 7]).any()) for problem in problems]]
    expected = json.loads(json.dumps(asdict(compute_accuracy(int(subset.sum()), len(subset)))))
    assert result["by"]["rule and attribute"]["Arithmetic on Size"] == expected

    command = ["evaluate", ncd_runs[0], "--data", raven_pack.path, "--split", "all", "--csv", tmp_path / "two.csv"]
    wait_for_exit(start_launcher(2, "-m", "ncd", *command))
    for actual, expected in zip(read_csv(tmp_path / "two.csv"), rows, strict=True):
        assert actual["key"] == expected["key"]
        assert float(actual["score_3"]) == pytest.approx(float(expected["score_3"]), rel=1e-4)


def test_pgm_breakdowns_are_computed_for_a_run_trained_on_raven(run, pgm_pack):
    result = evaluate_run(run, pgm_pack, "--split", "all")
    counts = {heading: {name: row["problems"] for name, row in rows.items()} for heading, rows in result["by"].items()}
    assert counts["object"] == {"shape": 25, "line": 12} and counts["number of rules"] == {"1": 13, "2": 12}
    assert counts["relation"] == {"progression": 9, "XOR": 8, "OR": 8} and set(counts["attribute"].values()) == {5}
    assert result["fingerprint"] != result["trained_on"]["fingerprint"] and result["seen_in_training"] == 0


def test_unlabelled_problems_train_and_are_counted_separately(tmp_path):
    for index in range(6):
        label = {"target": 1} if index == 5 else {}
        name = f"RAVEN_{index}_{'train' if index < 4 else 'test'}.npz"
        factories.save_npz(tmp_path / "in" / name, {"image": factories.create_panels(index, 80), **label})
    pack = factories.pack_sources(tmp_path / "in", tmp_path / "pack")
    run = train_run(pack, tmp_path / "run", TINY)
    result = evaluate_run(run, pack)
    assert (result["problems"], result["unlabelled"]) == (1, 1)
    assert "4 problems have no label" in run_cli("evaluate", run, "--data", pack.path, "--split", "train")
    assert "no 'val' split" in get_evaluate_error(run, pack, "--split", "val")
    assert "has a label" in get_train_error(pack, tmp_path / "supervised", {"recipe": "supervised"})
    run_cli("report", run, "--out", tmp_path / "report.html")


def test_audit_shows_that_ncd_ignores_first_two_rows_and_survives_reevaluation(ncd_runs, raven_pack):
    audit = evaluate_run(ncd_runs[1], raven_pack, "--audit")["audit"]
    unchanged = {name: row["answers_unchanged"] for name, row in audit.items()}
    assert unchanged["first two rows blanked"] == unchanged["first two rows from another problem"] == 1
    assert unchanged["context blanked"] < 1 and unchanged["context from another problem"] < 1
    assert "audit" not in evaluate_run(ncd_runs[1], raven_pack)
    (stored,) = list_stored_results(Run(ncd_runs[1]))
    assert {name: row.answers_unchanged for name, row in stored.audit.items()} == unchanged


def test_result_is_stored_per_selection(run, raven_pack):
    full, subset = evaluate_run(run, raven_pack), evaluate_run(run, raven_pack, "--only", "center", "--only", "L-R")
    non_empty_rows = {name: row for name, row in subset["by"]["configuration"].items() if row["problems"]}
    assert non_empty_rows == {name: full["by"]["configuration"][name] for name in ("Center", "L-R")}
    for seed in (1, 2):
        assert evaluate_run(run, raven_pack, "--fraction", 0.5, "--seed", seed)["problems"] == 7
    actual = sorted(result.selection for result in list_stored_results(Run(run)))
    assert actual == ["", "a fraction of 0.5 by seed 1", "a fraction of 0.5 by seed 2", "only Center or L-R"]
    assert "test split (only Center) of" in run_cli("compare", run, "--data", raven_pack.path, "--only", "Center")
    assert "Center, 2x2Grid" in get_evaluate_error(run, raven_pack, "--only", "XOR")


def test_overlap_is_detected_by_pixels_after_training_pack_is_deleted(raven_pack, tmp_path):
    original = write_custom_pack(raven_pack.__getitem__, 70, tmp_path / "original")
    run, untrained = (train_run(original, tmp_path / str(n), TINY, without="Center", steps=n) for n in (2, 0))
    shutil.rmtree(original.path)
    problems = [replace(problem, key=f"x{index}", split="test", target=0) for index, problem in enumerate(raven_pack)]
    renamed = write_custom_pack(problems.__getitem__, 70, tmp_path / "renamed")
    assert [evaluate_run(path, renamed)["seen_in_training"] for path in (run, untrained)] == [36, 0]
    assert "Seen in training: 36 of these 70" in run_cli("evaluate", run, "--data", renamed.path)
    assert "36 of 70" in run_cli("compare", run, "--data", renamed.path)
    run_cli("report", run, "--out", tmp_path / "report.html")
    assert "Seen in training: 36 of these 70" in (tmp_path / "report.html").read_text()
    Run(run).trained_on_path.unlink()
    assert evaluate_run(run, renamed)["seen_in_training"] is None


@pytest.mark.parametrize("new_options", [{**TINY, "lr": 0.1}, {**NCD, "steps": 2}])
def test_stored_result_is_keyed_by_weights_and_not_by_directory_or_step(run, raven_pack, new_options):
    old = evaluate_run(run, raven_pack, "--audit")
    (run / "model.safetensors").unlink()
    shutil.rmtree(run / "checkpoints")
    train_run(raven_pack, run, new_options)
    assert not list_stored_results(Run(run))
    run_cli("compare", run, "--data", raven_pack.path)
    (new,) = list_stored_results(Run(run))
    assert new.audit is None and new.examples[0].scores != old["examples"][0]["scores"]


def test_concurrent_writes_preserve_every_result_and_the_audit(run, raven_pack):
    evaluate_run(run, raven_pack, "--audit")
    (audited,) = list_stored_results(Run(run))
    shutil.rmtree(run / "evaluations")
    results = [replace(audited, audit=None, split=split) for split in ("val", "test") * 15]
    results[7] = audited
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda result: store_result(Run(run), result, lambda path: path.touch()), results))
    actual = [(result.split, result.audit) for result in list_stored_results(Run(run))]
    assert actual == [("test", audited.audit), ("val", None)]


def test_read_only_run_can_be_evaluated(run, raven_pack, tmp_path, monkeypatch):
    mkdir = os.mkdir

    def reject_mkdir(path, *arguments):  # file permissions do not apply to root
        if str(path).startswith(str(run)):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)
        mkdir(path, *arguments)

    monkeypatch.setattr(os, "mkdir", reject_mkdir)
    accuracy = f"{100 * evaluate_run(run, raven_pack)['accuracy']:.1f} ("
    run_cli("report", run, "--out", tmp_path / "report.html")
    assert accuracy in run_cli("compare", run, "--data", raven_pack.path)
    assert accuracy in (tmp_path / "report.html").read_text() and not (run / "evaluations").exists()


def test_csv_to_stdout_is_the_only_output(run, raven_pack):
    command = ["evaluate", run, "--data", raven_pack.path, "--csv", "/dev/stdout"]
    output = wait_for_exit(start_python("-m", "ncd", *command, merge_stderr=False))
    assert len(list(csv.DictReader(output.splitlines()))) == 14


def test_solve_matches_evaluate_and_overwrites_only_its_images(run, raven_pack, tmp_path):
    evaluate_run(run, raven_pack, "--csv", tmp_path / "rows.csv")
    rows = read_csv(tmp_path / "rows.csv")[:2]
    arrays = [{"image": raven_pack[row["key"]].panels} for row in rows]
    files = [factories.save_npz(tmp_path / str(index) / "mine.npz", arrays[index]) for index in range(2)]
    command = ["solve", run, *files, "--draw", tmp_path / "drawn", "--json"]
    for answer, row in zip(json.loads(run_cli(*command))["answers"], rows, strict=True):
        assert answer["scores"] == pytest.approx(parse_scores(row), rel=0.02)
    run_cli(*command)
    assert len(list((tmp_path / "drawn").glob("*.png"))) == 2
    (tmp_path / "drawn" / "mine.png").write_text("the user's")
    assert "mine.png: it is not an image that ncd wrote" in run_cli_expecting_error(*command)
    assert "absent.npz" in run_cli_expecting_error("solve", run, tmp_path / "absent.npz")
