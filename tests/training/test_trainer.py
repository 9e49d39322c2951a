"""Single-process training: resuming, records and errors."""

import json
import os
import shutil
import signal
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ncd
from ncd.recipes import Option, Recipe
from ncd.recipes.builtin import BUILTIN_RECIPES
from ncd.recipes.probe import create_probe_panels
from ncd.recipes.solver import Solver
from ncd.runs.checkpoint_io import hash_tensors, read_header, read_tensors
from ncd.runs.results import list_stored_results
from ncd.runs.run import Run
from ncd.runtime import precision
from ncd.training import plan
from pipeline import Loader, open_pack
from pipeline.generator.problems import generate
from tests.commands import run_cli, run_cli_expecting_error, start_python, wait_for_exit
from tests.factories import flip_bit
from tests.training_runs import (
    NCD,
    QUICK,
    TINY,
    assert_identical_runs,
    assert_same_up_to_rounding,
    build_train_command,
    evaluate_run,
    get_evaluate_error,
    get_train_error,
    read_launches,
    read_losses,
    read_weight_files,
    read_weights_and_metrics,
    train_in_fork,
    train_run,
    write_custom_pack,
)

DATA_DIRECTORY = Path(__file__).parent.parent / "data"


def signal_at_rename(signal_number, rename_count):
    """Make this process signal itself during a save, just before its `rename_count`-th rename of a tensor file."""
    rename, destinations = os.replace, []

    def signal_and_rename(source, destination):
        if ".safetensors" in str(destination):
            destinations.append(destination)
            if len(destinations) == rename_count:
                os.kill(os.getpid(), signal_number)
        rename(source, destination)

    os.replace = signal_and_rename


@pytest.mark.parametrize(
    ("name", "rename_count", "expected_code", "saved_step"),
    [("SIGKILL", 5, -9, 6), ("SIGKILL", 20, -9, 30), ("SIGTERM", 3, 143, 7), ("SIGINT", 8, 130, 13)],
)
def test_signalled_run_resumes_bitwise(
    raven_pack, reference_run, tmp_path, name, rename_count, expected_code, saved_step
):
    prepare = partial(signal_at_rename, signal.Signals[name], rename_count)
    exit_code, output = train_in_fork(raven_pack, tmp_path, QUICK, prepare)
    assert exit_code == expected_code and "Traceback" not in output and not (tmp_path / "finished.json").exists()
    assert f"Resuming from step {saved_step} " in train_in_fork(raven_pack, tmp_path, QUICK)[1]
    assert_identical_runs(tmp_path, reference_run)


def test_sigusr1_saves_and_continues(raven_pack, reference_run, tmp_path):
    exit_code, output = train_in_fork(raven_pack, tmp_path, QUICK, partial(signal_at_rename, signal.SIGUSR1, 1))
    assert exit_code == 0 and "Saved step 4." in output
    assert_identical_runs(tmp_path, reference_run)


@pytest.mark.parametrize(("name", "expected_code"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGUSR1", 0)])
def test_signal_is_handled_during_planning(raven_pack, tmp_path, monkeypatch, name, expected_code):
    monkeypatch.setattr(plan, "_check_validation", lambda *_: signal.raise_signal(signal.Signals[name]))
    assert train_in_fork(raven_pack, tmp_path, TINY, steps=0)[0] == expected_code


def test_only_the_latest_two_checkpoints_are_retained(reference_run):
    assert [path.stem for path in Run(reference_run).list_checkpoints()] == ["step-000000027", "step-000000030"]


def test_corrupt_checkpoint_falls_back_to_the_previous_one(raven_pack, reference_run, tmp_path):
    run = shutil.copytree(reference_run, tmp_path / "run")
    flip_bit(run / "checkpoints" / "step-000000030.safetensors", -1000)
    _, output = train_in_fork(raven_pack, run, QUICK)
    assert "30.safetensors is corrupt" in output and "Resuming from step 27" in output
    assert_identical_runs(run, reference_run)
    for path in (run / "checkpoints").glob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:5000])
    assert "every checkpoint" in get_train_error(raven_pack, run, QUICK)
    shutil.rmtree(run / "checkpoints")
    assert "weights but no checkpoint" in get_train_error(raven_pack, run, QUICK)


def test_extended_ncd_run_matches_uninterrupted_run(raven_pack, ncd_runs, tmp_path):
    for steps in (0, 2, 3):
        train_run(raven_pack, tmp_path, NCD, steps=steps)
    assert read_weight_files(tmp_path) == read_weight_files(ncd_runs[0])
    assert "at step 3, past the requested 1" in get_train_error(raven_pack, tmp_path, NCD, steps=1)


def test_resume_restores_fp16_loss_scale(raven_pack, tmp_path):
    for steps in (1, 2):
        train_run(raven_pack, tmp_path, TINY, precision="fp16", steps=steps)
    scalers = [read_header(path).notes["scaler"] for path in Run(tmp_path).list_checkpoints()]
    (scale, growth_count), actual = ((scaler["scale"], scaler["_growth_tracker"]) for scaler in scalers)
    assert actual in ((scale / 2, 0), (scale, growth_count + 1))  # the second step overflows, or it does not


@pytest.mark.parametrize("options", [TINY, {**NCD, "image_size": 16, "batch_size": 2, "validate_every": 0}])
def test_precision_is_bf16_if_supported_and_is_restored_on_resume(raven_pack, tmp_path, monkeypatch, options):
    for flags, steps, name, expected in (
        ("avx2 avx512_bf16", 0, "a", "bf16"),
        ("avx2", 1, "a", "bf16"),
        ("avx2", 0, "b", "fp32"),
        ("avx2 amx_bf16", 1, "b", "fp32"),
    ):
        monkeypatch.setattr(precision, "read_cpu_field", lambda _, flags=flags: flags)
        monkeypatch.setattr(precision, "has_bf16", cache(precision.has_bf16.__wrapped__))
        _, output = train_in_fork(raven_pack, tmp_path / name, options, steps=steps, precision=None)
        assert "on the CPU (" in output and f"in {expected}." in output
        assert read_launches(tmp_path / name)[-1].precision == expected
    message = get_train_error(raven_pack, tmp_path / "b", options, precision="bf16")
    assert "precision was fp32 and is now bf16" in message


@pytest.mark.parametrize(("compiler", "expected"), [("absent-compiler", "no C++ compiler"), ("false", "Python.h")])
def test_unusable_compiler_is_logged_and_training_is_eager(raven_pack, tmp_path, monkeypatch, compiler, expected):
    monkeypatch.setenv("CXX", compiler)
    exit_code, output = train_in_fork(raven_pack, tmp_path, TINY, compile=True)
    assert exit_code == 0 and "without torch.compile" in output and expected in output
    assert not read_launches(tmp_path)[0].compiled


def test_resume_rejects_changed_settings_or_data_and_names_both_values(raven_pack, pgm_pack, reference_run):
    expected = read_weights_and_metrics(reference_run)
    assert "seed was 0 and is now 5" in get_train_error(raven_pack, reference_run, QUICK, seed=5)
    assert "without was none and is now Center" in get_train_error(raven_pack, reference_run, QUICK, without="center")
    assert "augment was none and is now flip" in get_train_error(raven_pack, reference_run, QUICK, augment="flip")
    message = get_train_error(pgm_pack, reference_run, QUICK, no_columns=True)
    assert raven_pack.manifest.fingerprint in message and pgm_pack.manifest.fingerprint in message
    assert read_weights_and_metrics(reference_run) == expected


def test_run_records_its_provenance_and_logs_to_tensorboard(raven_pack, reference_run):
    config, metrics = json.loads((reference_run / "config.json").read_text()), Run(reference_run).read_metrics()
    assert config["data"]["fingerprint"] == raven_pack.manifest.fingerprint
    assert (config["data"]["generator"], config["data"]["generator_seed"]) == ("iraven", 0)
    assert config["settings"]["columns"] is False and "torch" in config["launches"][0]["versions"]
    assert [metric.step for metric in metrics if metric.val_accuracy is not None] == [5, 10, 15, 20, 25, 30]
    events = EventAccumulator(str(reference_run / "trackers" / reference_run.name)).Reload().Scalars("loss")
    assert {event.step: event.value for event in events} == pytest.approx(read_losses(reference_run))
    assert not (reference_run / "best.safetensors").exists()


def test_tracker_that_cannot_start_reports_its_error(raven_pack, tmp_path):
    (train_run(raven_pack, tmp_path, TINY, steps=0) / "trackers").touch()
    assert "File exists" in get_train_error(raven_pack, tmp_path, TINY, tracker="tensorboard")


def generate_mislabelled_problem(index):
    problem = generate(0, index)
    return replace(problem, target=(problem.target + 1 + index % 7) % 8, rules=None, group="")


def test_weights_do_not_depend_on_labels_or_annotations(reference_run, ncd_runs, tmp_path):
    pack = write_custom_pack(generate_mislabelled_problem, 70, tmp_path / "pack")
    assert read_weight_files(train_run(pack, tmp_path / "predictive", QUICK)) == read_weight_files(reference_run)
    assert read_weight_files(train_run(pack, tmp_path / "ncd", NCD)) == read_weight_files(ncd_runs[0])


def test_training_on_a_selection_matches_a_pack_of_those_problems(raven_pack, tmp_path):
    indices = raven_pack.select("train", without=["Center"], fraction=0.5, seed=3).tolist()
    subset = write_custom_pack(lambda index: raven_pack[indices[index]], len(indices), tmp_path / "pack")
    run = train_run(subset, tmp_path / "packed", TINY, seed=3)
    assert_identical_runs(train_run(raven_pack, tmp_path / "subset", TINY, without="Center", fraction=0.5, seed=3), run)
    augmented = train_run(subset, tmp_path / "flipped", TINY, seed=3, augment="flip")
    assert read_weights_and_metrics(augmented) != read_weights_and_metrics(run)


def test_gradient_accumulation_matches_full_batch(raven_pack, ncd_runs, tmp_path):
    assert_same_up_to_rounding(train_run(raven_pack, tmp_path, NCD, accumulate=4), *ncd_runs)


def test_init_inherits_weights_and_recipe_and_resumes_without_its_parent(raven_pack, pgm_pack, reference_run, tmp_path):
    parent, child = shutil.copytree(reference_run, tmp_path / "parent"), tmp_path / "child"
    options = {"init": parent, "batch_size": 4, "validate_every": 0}
    settings = Run(train_run(pgm_pack, child, options, steps=0)).read_config().settings
    assert settings.image_size == 32 and settings["columns"]
    actual, expected = (read_tensors(run / "model.safetensors").tensors for run in (child, parent))
    assert hash_tensors(actual) == hash_tensors(expected)
    assert "another network" in get_train_error(pgm_pack, tmp_path / "other", options, windows=2)
    assert "same directory" in get_train_error(raven_pack, parent, options)
    shutil.rmtree(parent)
    train_run(pgm_pack, child, options, steps=1)
    seen_counts = [evaluate_run(child, pack, "--split", "all")["seen_in_training"] for pack in (raven_pack, pgm_pack)]
    assert seen_counts == [42, 15]


def test_toml_file_sets_options_and_command_line_overrides_them(raven_pack, tmp_path):
    file = tmp_path / "sweep.toml"
    text = f"""data = "{raven_pack.path}"\nout = "{tmp_path / "a"}"\nrecipe = "predictive"\nepochs = 9\nlr = 1e-3
        image-size = 16\nbatch_size = 8\nsmooth = false\nonly = ["L-R", "Center"]\naugment = "flip"\n"""
    file.write_text(text, "utf-8-sig", newline="\r\n")
    run_cli("train", "--config", file, "--batch-size", 4, "--steps", 1, "--precision", "fp32")
    train_run(raven_pack, tmp_path / "b", TINY, lr=0.001, nearest=True, only=["center", "l-r"], augment="flip", steps=1)
    assert Run(tmp_path / "a").read_config().settings == Run(tmp_path / "b").read_config().settings
    for line, expected in (
        ("sead = 1", "sead is not a valid"),
        ("seed = 1.5", "--seed"),
        ("seed = [1, 2]", "one file per run"),
        ("compile = 'no'", "true or false"),
        ("trust_code = true", "is not a valid --config key"),
        ("seed = ", "not valid TOML"),
    ):
        file.write_text(text + line)
        assert expected in run_cli_expecting_error("train", "--config", file)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"data": "absent"}, "absent does not exist"),
        ({"data": ["a", "b"]}, "--data has conflicting values a and b"),
        ({"smooth": True, "nearest": True}, "conflicting values --smooth and --nearest"),
        ({"learning_rate": 1}, "conflicting values 2e-05 and 1"),
        ({"lr": "nan"}, "finite"),
        ({"dropout": "inf"}, "finite"),
        ({"dropout": 1}, "--dropout is 1.0. It must be below 1"),
        ({"batch_size": 7}, "--batch-size a multiple of 2"),
        ({"batch_size": 64}, "fewer than one batch"),
        ({"weights": "absent.pth"}, "absent.pth"),
        ({"tracker": "nonesuch"}, "nonesuch"),
        ({"epochs": 1}, "not both"),
        ({"recipe": "predictive"}, "--weights belongs to the ncd recipe"),
        ({"recipe": "predictive", "weights": None, "encoder": "convolutions", "windows": 2}, "--encoder regions"),
        (
            {"recipe": "supervised", "weights": None, "weight_decay": 0.5},
            "--weight-decay has no effect without --model",
        ),
        ({"recipe": "nonesuch"}, "Choose from ncd, predictive, supervised"),
        ({"model": "net.py:Net"}, "pass --recipe supervised"),
        ({"patience": 2}, "--patience 2 requires a recipe that uses labels"),
        ({"only": "Centre"}, "Center, 2x2Grid"),
        ({"augment": "transpose"}, "along rows only"),
        ({"init": "absent"}, "absent does not exist"),
        ({"batchnorm": "train", "accumulate": 2}, "BatchNorm needs the full batch"),
        ({"recipe": "predictive", "weights": None, "accumulate": 2}, "compares the problems"),
    ],
)
def test_invalid_option_gives_one_error_and_writes_nothing(raven_pack, tmp_path, overrides, expected):
    assert expected in get_train_error(raven_pack, tmp_path / "run", NCD, **overrides)
    assert not (tmp_path / "run").exists()


def test_failed_weights_download_suggests_a_local_file(raven_pack, tmp_path):
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    _, *options = build_train_command(raven_pack, tmp_path / "run", {"batch_size": 2})
    output = wait_for_exit(start_python("ncd/train.py", *options, env=environment), expect_success=False)
    assert "--weights FILE" in output and "Traceback" not in output


def test_non_finite_loss_saves_no_weights(raven_pack, tmp_path):
    assert "not finite at step 2" in get_train_error(raven_pack, tmp_path, NCD, lr=1e12)
    assert "no weights" in get_evaluate_error(tmp_path, raven_pack)
    assert not (tmp_path / "finished.json").exists()


def test_corrupt_shard_and_non_run_output_directory_are_rejected(raven_pack, tmp_path):
    copy = shutil.copytree(raven_pack.path, tmp_path / "pack")
    flip_bit(copy / "train-000002.tar", 700)
    assert "train-000002.tar" in get_train_error(raven_pack, tmp_path / "run", QUICK, data=copy)
    assert "not a run" in get_train_error(raven_pack, copy, QUICK)


@pytest.mark.parametrize("version", [1, 2])
def test_every_stored_format_version_reports_evaluates_and_resumes(tmp_path, version):
    run = shutil.copytree(DATA_DIRECTORY / f"run-v{version}", tmp_path / "run")
    pack, (expected,) = open_pack(DATA_DIRECTORY / "pack-v1-zarr"), list_stored_results(Run(run))
    assert "2 of 3" in run_cli("compare", run, "--data", pack.path, "--split", "all", "--trust-code")
    run_cli("report", run, "--out", tmp_path / "report.html")
    actual = evaluate_run(run, pack, "--split", "all", "--trust-code")
    assert actual["examples"][0]["scores"] == pytest.approx(expected.examples[0].scores, rel=1e-2)
    options = {"recipe": "predictive", "image_size": 32, "batch_size": 2}
    if version == 2:
        options |= {"recipe": "supervised", "model": f"{run}/code/model/net.py:Net"}
    train_run(pack, run, options, steps=3)
    assert [launch.from_step for launch in read_launches(run)] == [0, 2] and not list_stored_results(Run(run))


def test_stored_run_accepts_new_recipe_option_and_rejects_invalid_config(raven_pack, tmp_path, monkeypatch):
    train_run(raven_pack, tmp_path, TINY)
    recipe = BUILTIN_RECIPES["predictive"]
    monkeypatch.setitem(BUILTIN_RECIPES, "predictive", replace(recipe, options=(*recipe.options, Option("new", 1))))
    assert evaluate_run(train_run(raven_pack, tmp_path, TINY, steps=3), raven_pack)["step"] == 3
    config = json.loads((tmp_path / "config.json").read_text())
    for overrides, expected in (({"version": 3}, "version 3"), ({"steps": "many"}, "config.json is corrupt")):
        (tmp_path / "config.json").write_text(json.dumps(config | overrides))
        assert expected in get_evaluate_error(tmp_path, raven_pack)


class RecordingSolver(Solver):
    """Records the panels that it receives. Its loss is the step number."""

    train_panels: ClassVar[list] = []
    validation_panels: ClassVar[list] = []

    def __init__(self, settings):
        super().__init__(settings)
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def loss(self, inputs):
        self.train_panels.append(inputs.panels.clone())
        return 0 * self.weight.sum() + len(self.train_panels)

    def scores(self, panels):
        if not torch.equal(panels, create_probe_panels(20, panels.device)):
            self.validation_panels.append(panels.clone())
        return torch.zeros(len(panels), 8)


def test_every_setting_reaches_the_loaders_and_logged_loss_is_a_mean(raven_pack, tmp_path):
    loader_options = {"image_size": 20, "smooth": True, "batch_size": 4}
    selection = {"without": ["Center"], "fraction": 0.5, "seed": 7}
    recipe = Recipe("recorder", RecordingSolver, negatives=lambda _: 3, **loader_options)
    run = ncd.fit(raven_pack, tmp_path, recipe, **selection, augment=["flip"], steps=4, log_every=3)
    indices = raven_pack.select("train", **selection)
    expected = Loader(raven_pack, indices=indices, negatives=3, augment=["flip"], seed=7, **loader_options)
    assert torch.equal(torch.cat(RecordingSolver.train_panels), torch.cat([batch.panels for batch in expected]))
    expected = Loader(raven_pack, indices=raven_pack.select("val", without=["Center"]), **loader_options)
    assert torch.equal(torch.cat(RecordingSolver.validation_panels), torch.cat([batch.panels for batch in expected]))
    assert read_losses(run) == {3: 2, 4: 4}
