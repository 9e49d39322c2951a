"""Filler rows are not rules, and a selection removes no row from an accuracy table."""

import numpy as np
import pytest

from ncd.evaluation.eval_set import EvalSet
from ncd.evaluation.metrics import compute_breakdowns
from pipeline import Loader
from pipeline.selection import Selection
from pipeline.sources.standalone import read_standalone_problem
from tests.commands import run_cli
from tests.factories import create_raven_arrays, pack_sources, save_npz


def count_problems(pack, split, **filters):
    eval_set = EvalSet(pack, split, Selection.from_options(pack.family, **filters))
    tables = compute_breakdowns(pack, eval_set.split, eval_set.indices, pack.targets[eval_set.indices])
    return {heading: {name: row.problems for name, row in rows.items()} for heading, rows in tables.items()}


def test_mesh_filler_rows_are_stored_but_ignored(tmp_path):
    stored = np.zeros((12, 9), np.uint8)
    stored[[0, 1, 2, 3, 8], [1, 1, 1, 1, 2]] = stored[[0, 1, 2, 3, 8], [4, 6, 7, 8, 5]] = 1
    expected = stored.copy()
    stored[9:, 0] = stored[[9, 10, 11], [6, 7, 8]] = 1
    path = save_npz(tmp_path / "center_single/RAVEN_0_test.npz", create_raven_arrays(0) | {"meta_matrix": stored})
    pack = pack_sources(path, tmp_path / "pack")

    assert np.array_equal(pack[0].rules, stored)
    assert count_problems(pack, "test", without=["Constant"])["rule"] == {"Progression": 1, "Arithmetic": 1}
    assert read_standalone_problem(path).rules[4:] == ["arithmetic on position"]
    assert np.array_equal(pack.__getitems__([0])[0].rules, expected)
    with Loader(pack, "test", batch_size=1, labels=True) as loader:
        assert np.array_equal(loader.take().rules[0], expected)


def test_real_mesh_counts_by_rule(real_data, tmp_path):
    pack = pack_sources(real_data / "iraven-mesh-280.tar.xz", tmp_path / "pack")
    counts = count_problems(pack, "test")["rule and attribute"]
    assert [counts[f"Constant on {name}"] for name in ("Type", "Size", "Color")] == [32, 22, 26]
    assert len(pack.select("test", without=["Constant+Type"])) == 56 - 32


@pytest.mark.parametrize("split", ["train", "all"])
def test_selection_keeps_the_rows_of_the_split(pgm_pack, split):
    whole, selected = count_problems(pgm_pack, split), count_problems(pgm_pack, split, without=["XOR"])
    assert {heading: list(rows) for heading, rows in selected.items()} == {
        heading: list(rows) for heading, rows in whole.items()
    }
    assert selected["relation"]["XOR"] == 0 < whole["relation"]["XOR"]
    assert "AND" not in selected["relation"]  # the split has none


def test_emptied_configuration_is_shown(raven_pack, tmp_path):
    run, data = tmp_path / "run", ("--data", raven_pack.path)
    run_cli("train", *data, "--out", run, "--recipe", "predictive", "--steps", 0, "--batch-size", 2, "--image-size", 32)
    selection = (*data, "--without", "Constant+Color")

    lines = run_cli("evaluate", run, *selection).splitlines()
    assert [" ".join(line.split()) for line in lines if line.startswith("O-I")] == ["O-IC 0 empty", "O-IG 0 empty"]
    header, _, row = (line.replace(" ", "").split("|") for line in run_cli("compare", run, *selection).splitlines()[:3])
    assert [row[header.index(name)] for name in ("O-IC", "O-IG")] == ["empty", "empty"]
    run_cli("report", run, "--out", run / "report.html")
    assert "<td>O-IG<td>0" in (run / "report.html").read_text()
