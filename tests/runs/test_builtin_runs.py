"""The trained runs that ship with the package."""

import json
from dataclasses import replace

import numpy as np
import pytest

import ncd
from ncd.recipes.options import resolve_default
from ncd.recipes.resolve import resolve_recipe
from ncd.reports.render import solve_files
from ncd.runs.run import BUILTIN_DIRECTORY, Run
from pipeline.families import FAMILIES
from pipeline.generator.problems import create_generated_source, generate, write_npz_directory
from pipeline.pack.writer import PackOptions, write_pack
from pipeline.transforms import resize_panels
from tests.commands import run_cli, run_cli_expecting_error, start_python, wait_for_exit
from tests.factories import pack_sources
from tests.training_runs import evaluate_run, read_weights_and_metrics, train_run, write_custom_pack


def create_half_size_problem(index):
    problem = generate(0, index)
    return replace(problem, panels=resize_panels(problem.panels[None], 80)[0])


def create_noisy_problem(index):
    problem = generate(0, index)
    return replace(
        problem, panels=problem.panels ^ np.random.default_rng(0).integers(2, size=(160, 160), dtype=np.uint8)
    )


def read_builtin_files():
    return {path: path.read_bytes() for path in BUILTIN_DIRECTORY.rglob("*") if path.is_file()}


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_builtin_run_has_default_settings_and_no_labels(family):
    config = Run(f"builtin:{family.name}").read_config()
    expected = resolve_recipe(family, {"recipe": "predictive", "precision": "fp32"})
    assert config.settings == expected.settings and not config.uses_labels
    assert config.steps == resolve_default(expected.recipe.epochs, family) * config.steps_per_epoch
    assert config.data.generated and config.data.path == f"packs/{family.name}"


@pytest.mark.parametrize(("name", "dataset", "min_accuracy"), [("raven", "iraven", 0.93), ("pgm", "pgm", 0.82)])
def test_builtin_run_solves_unseen_problems_from_context_and_is_not_modified(tmp_path, name, dataset, min_accuracy):
    original_files = read_builtin_files()
    pack = write_pack([create_generated_source(100, 99, dataset)], tmp_path / "pack", PackOptions(workers=1))
    result = evaluate_run(f"builtin:{name}", pack, "--split", "all", "--audit")
    assert result["accuracy"] >= min_accuracy and result["seen_in_training"] == 0 and result["run"] == f"builtin:{name}"
    assert all(row["accuracy"] < 0.3 for audit, row in result["audit"].items() if audit.startswith("context"))
    assert read_builtin_files() == original_files


def test_builtin_run_solves_real_problems(real_data, tmp_path):
    for name, source, min_accuracy in (("pgm", "pgm", 0.78), ("raven", "raven", 0.9)):
        pack = pack_sources(real_data / source, tmp_path / name)
        assert ncd.evaluate(ncd.load(f"builtin:{name}"), pack, "all").accuracy >= min_accuracy


def test_builtin_run_is_accepted_by_all_commands(raven_pack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_npz_directory(tmp_path / "npz", 3, 99, workers=1)
    answers = json.loads(run_cli("solve", "builtin:RAVEN", *tmp_path.glob("npz/*/*.npz"), "--json"))["answers"]
    assert [answer["prediction"] == answer["answer"] for answer in answers] == [True] * 3
    assert "predictive" in run_cli("compare", "builtin:raven", "--data", raven_pack.path)
    run_cli("report", "builtin:raven", "--out", "report.html")
    assert "builtin:raven" in (tmp_path / "report.html").read_text()
    tuned = train_run(raven_pack, tmp_path / "tuned", {"init": "builtin:raven", "recipe": "supervised", "steps": 0})
    result = evaluate_run(tuned, raven_pack, "--split", "train")
    assert (
        result["accuracy"] > 0.9 and result["seen_in_training"] == 42
    )  # it was trained on the same generated problems
    assert sorted(path.name for path in tmp_path.iterdir()) == ["npz", "report.html", "tuned"]


def test_resized_panels_warn_once(raven_pack, tmp_path, capfd):
    solver, panels = ncd.load("builtin:raven"), raven_pack[0].panels[None]
    solver.scores(panels)
    assert "px" not in capfd.readouterr().err
    solver.scores(resize_panels(panels, 96))
    solver.scores(resize_panels(panels, 96))
    assert capfd.readouterr().err.count("trained on panels of 160 px, and these have 96") == 1
    half_size_pack = write_custom_pack(create_half_size_problem, 3, tmp_path / "pack")
    ncd.evaluate(solver, half_size_pack, "all")
    assert "these have 80" in capfd.readouterr().err


def test_noisy_panels_and_other_family_warn(raven_pack, tmp_path, capfd):
    write_npz_directory(tmp_path / "npz", 1, 99, workers=1)
    (file,) = tmp_path.glob("npz/*/*.npz")
    solve_files(ncd.load("builtin:raven"), [file], None)
    assert "Use " not in capfd.readouterr().err
    solve_files(ncd.load("builtin:pgm"), [file], None)
    assert "trained on PGM only. Use builtin:raven" in capfd.readouterr().err
    ncd.fit(
        write_custom_pack(create_noisy_problem, 2, tmp_path / "pack"),
        tmp_path / "run",
        "predictive",
        batch_size=2,
        steps=0,
    )
    assert "panels are noisy" in capfd.readouterr().err


def test_invalid_builtin_run_errors_name_the_fix(raven_pack):
    assert "builtin:pgm or builtin:raven" in run_cli_expecting_error(
        "evaluate", "builtin:iraven", "--data", raven_pack.path
    )
    assert "--init builtin:pgm" in run_cli_expecting_error("train", "--data", raven_pack.path, "--out", "builtin:pgm")


def test_shipped_commands_reproduce_the_run(raven_pack, reference_run, tmp_path, monkeypatch):
    run = train_run(raven_pack, tmp_path / "run", {"recipe": "predictive", "steps": 2, "validate_every": 0})
    wait_for_exit(start_python("-m", "tools.ship_solver", run, "--into", tmp_path))
    assert "default settings" in wait_for_exit(
        start_python("-m", "tools.ship_solver", reference_run, "--into", tmp_path), expect_success=False
    )
    monkeypatch.chdir(tmp_path)
    for line in (tmp_path / "raven" / "commands.txt").read_text().splitlines():
        run_cli(*line.partition("ncd ")[2].split())
    actual, expected = (read_weights_and_metrics(tmp_path / path)[0] for path in ("runs/raven", "raven"))
    assert actual == expected != {}
