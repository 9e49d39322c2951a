"""Text tables, problem images and the HTML report."""

import json
import shutil
import statistics
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision.models import resnet18

from ncd.reports import published
from ncd.reports.text import Table
from ncd.runs.results import list_stored_results
from ncd.runs.run import Run
from tests import factories
from tests.commands import run_cli, run_cli_expecting_error
from tests.training_runs import NCD, TINY, evaluate_run, train_run


def test_show_renders_context_candidates_and_rules(pgm_pack, tmp_path):
    run_cli("show", pgm_pack.path, "PGM_neutral_val_3.npz", "--out", tmp_path / "a.png")
    image = Image.open(tmp_path / "a.png")
    assert image.info["Description"] == "progression on shape size; progression on line size"
    pixels = np.asarray(image.convert("L"))
    assert np.array_equal(pixels[184:344, 270:430], factories.create_panels(3)[4])
    assert np.array_equal(pixels[768:928, 528:688], factories.create_panels(3)[15])
    assert pixels[984:, :350].min() == pixels[984:, 350:].min() == 0
    file = factories.save_npz(tmp_path / "standalone.npz", factories.create_pgm_arrays(3))
    for arguments in ([file], [pgm_pack.path, file]):
        run_cli("show", *arguments, "--out", tmp_path / "b.png")
        assert (tmp_path / "b.png").read_bytes() == (tmp_path / "a.png").read_bytes()


def test_show_resolves_unambiguous_names_and_rejects_others(raven_pack, tmp_path):
    def resolve_key(name):
        return run_cli("show", raven_pack.path, name, "--out", tmp_path / "a.png").split()[-1]

    for name in ("RAVEN_1_val.npz", "I-RAVEN/center_single/RAVEN_1_val.NPZ"):
        assert resolve_key(name) == "center_single/RAVEN_1_val"
    assert resolve_key("3") == raven_pack.get_key(3)
    for name, expected in (
        ("RAVEN_0_train", "RAVEN_0_train matches 6 problems"),
        ("distribute_four/RAVEN_1_val", "matches no problem"),
        ("1_val", "matches no problem"),
        ("70", "index below 70"),
    ):
        assert expected in run_cli_expecting_error("show", raven_pack.path, name, "--out", tmp_path / "b.png")


def test_report_is_self_contained_escapes_html_and_marks_quoted_accuracies(reference_run, raven_pack, tmp_path):
    run = shutil.copytree(
        reference_run, tmp_path / "<img src=x onerror=alert(1)>", ignore=shutil.ignore_patterns("eval*")
    )
    slow, fast = {"step": 10, "seconds": 8.0, "waiting_share": 0.5}, {"step": 20, "seconds": 9.0, "waiting_share": 0}
    lines = [{"loss": 1, "problems_per_second": 80, **row} for row in (slow, fast, {**fast, "step": 30, "seconds": 10})]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    command = ["report", run, "--out", tmp_path / "report.html"]
    assert "--decode gpu requires a GPU" in run_cli_expecting_error(*command, "--decode", "gpu")
    run_cli(*command, "--decode", "host")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;img src=x" in page and "<img src=x" not in page and "://" not in page
    assert f"{100 * evaluate_run(run, raven_pack)['accuracy']:.1f} (" in page and "<td>24.0<td>40.0%" in page
    for expected in ("48.22", "SSLvMB", "Quoted", "seed 0 (not the published set)", "image/png", "image/svg"):
        assert expected in page
    assert "constant on number and position" in page and "97.2" not in page


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "I-RAVEN"),
        ({"generator": "raven"}, "RAVEN"),
        ({"generator": "raven-fair"}, "RAVEN-FAIR"),
        ({"generator": "", "dataset": "i_raven"}, "I-RAVEN"),
        ({"generator": "", "dataset": "RAVEN family"}, ""),
        ({"generator": "pgm", "family": "pgm", "regime": "neutral"}, "PGM neutral"),
        ({"generator": "", "family": "pgm", "regime": "attr.rels"}, ""),
        ({"split": "val"}, ""),
        ({"selection": "only Center"}, ""),
    ],
)
def test_comparable_dataset_requires_complete_test_split_and_same_regime(
    reference_run, raven_pack, overrides, expected
):
    evaluate_run(reference_run, raven_pack)
    stored_result = next(result for result in list_stored_results(Run(reference_run)) if result.split == "test")
    result = replace(stored_result, **overrides)
    same_regime, other_regime = (replace(result.trained_on, regime=regime) for regime in (result.regime, "other"))
    assert published.find_comparable_dataset(replace(result, trained_on=same_regime)) == expected
    assert published.find_comparable_dataset(replace(result, trained_on=other_regime)) == ""


def test_compare_reports_mean_and_standard_deviation_over_seeds(raven_pack, tmp_path):
    runs = [train_run(raven_pack, tmp_path / str(seed), TINY, seed=seed) for seed in range(3)]
    command = ["compare", *runs, "--data", raven_pack.path, "--split", "all"]
    accuracies = [100 * evaluate_run(run, raven_pack, "--split", "all")["accuracy"] for run in runs]
    mean, stdev = statistics.mean(accuracies), statistics.stdev(accuracies)
    assert stdev > 0 and f"| predictive | 3 | {mean:.1f} ± {stdev:.1f}" in " ".join(run_cli(*command).split())
    assert f"{mean:.1f} $\\pm$ {stdev:.1f}" in run_cli(*command, "--format", "latex")
    assert "same settings and seed" in run_cli_expecting_error(*command, runs[0])


def get_row_names(runs, pack):
    table = run_cli("compare", *runs, "--data", pack.path).replace("\\", "")
    return [line.split("|")[1].strip() for line in table.splitlines() if line.startswith("|")][2:]


def test_compare_row_names_include_every_difference_that_affects_weights(raven_pack, pgm_pack, tmp_path):
    def train_seed(seed, pack=raven_pack, **overrides):
        return train_run(pack, tmp_path / str(seed), TINY, seed=seed, **overrides)

    baseline, unfinished, _ = train_seed(0), train_seed(1), train_seed(2, steps=1)
    (unfinished / "finished.json").unlink()
    for run, expected in (
        (unfinished, "unfinished at step 2 of 2"),
        (train_seed(2), "scheduled for 1 steps until step 1"),
        (train_seed(3, split="all"), "trained on all splits"),
        (train_seed(4, only="Center"), "only Center"),
        (train_seed(5, init=baseline), f"init={baseline}"),
        (train_seed(6, pgm_pack), "trained on PGM neutral"),
    ):
        assert expected in get_row_names([run], raven_pack)[0]
        assert [expected in name for name in get_row_names([baseline, run], raven_pack)] == [False, True]
    for run, expected in (
        (train_seed(7, precision="fp16"), "precision=fp16"),
        (train_seed(8, augment="flip"), "augment=flip"),
        (train_seed(9, steps=3), "steps=3"),
    ):
        assert get_row_names([baseline, run], raven_pack)[1] == f"predictive, {expected}"
    assert get_row_names([baseline, train_seed(10, log_every=1, checkpoint_every=1)], raven_pack) == ["predictive"]


def test_compare_identifies_initial_weights_by_content_hash(raven_pack, tmp_path):
    runs, options = [], {**NCD, "image_size": 16, "steps": 0}
    for seed, (name, weights_seed) in enumerate([("a", 0), ("b", 0), ("a", 1)]):
        torch.manual_seed(weights_seed)
        save_file(resnet18().state_dict(), file := tmp_path / f"{name}.safetensors")
        runs.append(train_run(raven_pack, tmp_path / str(seed), options, seed=seed, weights=file))
    assert [len(get_row_names(pair, raven_pack)) for pair in (runs[:2], runs[::2])] == [1, 2]


def test_table_escapes_markdown_and_latex():
    table = Table(["a", "b"], [["x|y_1 & 5% \\end\nz", "007"]])
    assert r"| x\|y\_1 & 5% \\end z | 007 |" in table.render("markdown")
    assert r"x$|$y\_1 \& 5\% \textbackslash{}end z & 007 \\" in table.render("latex")
