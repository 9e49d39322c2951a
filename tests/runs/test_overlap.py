"""`seen_in_training` counts the problems whose context was trained on, and is None where that cannot be known."""

import json
import shutil
import threading
from dataclasses import replace

import lz4.block
import numpy as np
import pytest

import ncd
from ncd.runs import overlap
from ncd.runs.overlap import TrainingSet, count_seen_problems, read_training_sets, write_training_sets
from ncd.runs.run import Run
from ncd.training import training_sets
from ncd.training.checkpoint import CheckpointManager
from pipeline.generator.problems import create_generated_source, generate
from pipeline.pack.writer import PackOptions, write_pack
from tests.commands import run_cli
from tests.networks import LinearNetwork
from tests.training_runs import evaluate_run, write_custom_pack

TEMPLATE = replace(generate(0, 0), family="pgm", group="neutral", rules=None, generator="", generator_seed=None)


def write_noise_pack(path, start=0, size=16, candidate_seed=0):
    """Write 12 problems, of which the first 8 are the train split. A context depends only on `start` plus its index."""

    def create_problem(index):
        seeds = (start + index, (start + index, 1 + candidate_seed))
        panels = np.concatenate([np.random.default_rng(seed).integers(4, size=(8, 16, 16)) for seed in seeds])
        panels = panels.repeat(size // 16, 1).repeat(size // 16, 2).astype(np.uint8)
        return replace(TEMPLATE, key=f"p{index:02}", split="train" if index < 8 else "test", panels=panels)

    return write_custom_pack(create_problem, 12, path)


def fit_network(pack, path, steps=1, **options):
    return ncd.fit(pack, path, "supervised", model=LinearNetwork, image_size=16, batch_size=4, steps=steps, **options)


def count_seen(run, pack, split="all"):
    return ncd.evaluate(ncd.load(run, trust_code=True), pack, split).seen_in_training


def downgrade_training_sets(run, *packs):
    """Store hashes of all 16 panels, with no panel sizes."""
    hashes = [overlap.get_problem_hashes(pack, pack.get_split_indices("train")) for pack in packs]
    write_training_sets(run, [TrainingSet.from_hashes(each) for each in hashes])
    with np.load(run.trained_on_path) as archive:
        arrays = [archive[f"arr_{index}"] for index in range(len(packs))]
    np.savez(run.trained_on_path, *arrays)


@pytest.fixture
def pack(tmp_path):
    return write_noise_pack(tmp_path / "pack")


@pytest.fixture
def other_candidates(tmp_path):
    return write_noise_pack(tmp_path / "other", candidate_seed=1)


def test_count_ignores_candidates_and_compression_and_needs_no_training_pack(pack, tmp_path, monkeypatch):
    run = fit_network(pack, tmp_path / "run")
    shutil.rmtree(pack.path)
    compress = lz4.block.compress
    monkeypatch.setattr(lz4.block, "compress", lambda data: compress(data, mode="high_compression"))
    assert count_seen(run, write_noise_pack(tmp_path / "shifted", start=3, candidate_seed=1)) == 5
    assert count_seen(run, write_noise_pack(tmp_path / "larger", size=32)) is None


@pytest.mark.parametrize(("name", "dataset", "count"), [("raven", "raven-fair", 10), ("pgm", "pgm", 36)])
def test_builtin_runs_have_seen_exactly_their_train_split(tmp_path, name, dataset, count):
    pack = write_pack([create_generated_source(count, 0, dataset)], tmp_path / "pack", PackOptions(workers=1))
    seen_count = count_seen_problems(Run(f"builtin:{name}"), 1, pack, np.arange(count))
    assert seen_count == pack.manifest.splits["train"] < count


def test_external_weights_without_a_step_are_unknown_also_in_descendants(pack, tmp_path):
    imported = fit_network(pack, tmp_path / "imported", steps=0)
    child = fit_network(pack, tmp_path / "child", init=str(imported.path))
    assert (count_seen(imported, pack), count_seen(child, pack)) == (None, None)
    assert count_seen(child, pack, "train") == 8
    trained = fit_network(pack, tmp_path / "trained")
    assert count_seen(fit_network(pack, tmp_path / "copy", steps=0, init=str(trained.path)), pack) == 8


@pytest.mark.parametrize(("weights", "expected"), [("random", 0), ("backbone.pth", None), ("imagenet", None)])
def test_untrained_ncd_is_unknown_unless_its_weights_are_random(raven_pack, ncd_runs, tmp_path, weights, expected):
    config, run = Run(ncd_runs[1]).read_config(), Run(tmp_path)
    settings = replace(config.settings, options=config.settings.options | {"weights": weights})
    run.write_config(replace(config, settings=settings))
    assert count_seen_problems(run, 0, raven_pack, np.arange(70)) == expected


def test_training_set_of_parent_without_a_step_is_not_counted(pack, tmp_path):
    options = {"recipe": "predictive", "encoder": "convolutions", "image_size": 32, "batch_size": 4, "steps": 0}
    parent = ncd.fit(pack, tmp_path / "parent", **options)
    assert count_seen(ncd.fit(pack, tmp_path / "child", **options, init=str(parent.path)), pack) == 0


def test_run_without_context_hashes_uses_its_pack_and_parent_or_reports_only_certain_counts(
    pack, other_candidates, tmp_path
):
    parent, second_pack = fit_network(pack, tmp_path / "parent"), write_noise_pack(tmp_path / "second", start=10)
    child = fit_network(second_pack, tmp_path / "child", init=str(parent.path))
    downgrade_training_sets(parent, pack)
    downgrade_training_sets(child, pack, second_pack)
    assert count_seen(child, other_candidates) == 10
    resumed = shutil.copytree(child.path, tmp_path / "resumed")
    fit_network(second_pack, resumed, init=str(parent.path))
    shutil.rmtree(parent.path)
    assert [count_seen(run, other_candidates) for run in (child, resumed)] == [None, 10]
    assert count_seen(child, pack, "train") == 8


def test_stored_count_that_compared_candidates_is_computed_again(pack, other_candidates, tmp_path):
    run = fit_network(pack, tmp_path / "run")
    evaluate_run(run.path, other_candidates, "--split", "train", "--trust-code")
    (path,) = run.evaluations_path.glob("*.json")
    fields = json.loads(path.read_text())
    del fields["seen_by"]
    path.write_text(json.dumps(fields | {"seen_in_training": 0}))
    assert "8 of 8" in run_cli("compare", run.path, "--data", other_candidates.path, "--split", "train")


def test_training_does_not_wait_for_hashing_until_its_last_step(pack, tmp_path, monkeypatch):
    is_saved, compute_hashes, save_state = (
        threading.Event(),
        overlap.compute_context_hashes,
        CheckpointManager.save_state,
    )
    monkeypatch.setattr(training_sets, "_GRACE_SECONDS", 0)
    monkeypatch.setattr(overlap, "compute_context_hashes", lambda *args: is_saved.wait(20) and compute_hashes(*args))
    monkeypatch.setattr(CheckpointManager, "save_state", lambda *args: (save_state(*args), is_saved.set()))
    (training_set,) = read_training_sets(fit_network(pack, tmp_path / "run"))
    assert (len(training_set.prefixes), training_set.panel_size) == (8, 16)


def test_training_sets_are_stored_losslessly_and_compactly(tmp_path):
    hashes, run = np.random.default_rng(0).integers(2**64, size=120_000, dtype=np.uint64), Run(tmp_path)
    expected = [TrainingSet.from_hashes(hashes[:0]), TrainingSet.from_hashes(hashes, 160)]
    write_training_sets(run, expected)
    np.testing.assert_equal(read_training_sets(run), expected)
    assert run.trained_on_path.stat().st_size < 4.1 * len(hashes)
