"""Fine-tuned runs share a row if their parents differ only in the seed."""

import shutil

import pytest

from ncd.runs.lineage import find_parent
from ncd.runs.run import Run
from tests.runs.test_identity import NET, edit_config, fit_model, get_row_labels, isolated_imports  # noqa: F401


@pytest.fixture
def fit_run(raven_pack, tmp_path):
    (tmp_path / "net.py").write_text(NET.format(imports="", statement="", factor=1))
    return lambda path, **options: fit_model(raven_pack, path, "net.py:Net", **{"validate_every": 0} | options)


def test_children_of_seeds_share_a_row_after_their_parents_are_deleted(raven_pack, fit_run):
    variants = [{"seed": 0}, {"seed": 1}, {"seed": 2, "lr": 0.1}, {"seed": 3, "steps": 1}, {"seed": 4, "split": "val"}]
    for index, options in enumerate(variants):
        fit_run(f"parent{index}", **options)
        fit_run(f"child{index}", init=f"parent{index}", seed=index)
    fit_run("same-seed", init="parent1", seed=0)
    for index in range(3):
        fit_run(f"grandchild{index}", init=f"child{index}", seed=index)
    for index in range(5):
        shutil.rmtree(f"parent{index}")
    runs = [*(f"child{index}" for index in range(5)), "same-seed", *(f"grandchild{index}" for index in range(3))]
    parents = ["parent0 and other seeds", "parent2", "parent3", "parent4", "child0 and other seeds", "child2"]
    assert get_row_labels(runs, raven_pack) == [f"supervised, init={name}, model=net.py:Net" for name in parents]


def test_child_without_a_record_of_its_parent_uses_the_unchanged_parent(raven_pack, fit_run):
    for seed in (0, 1):
        fit_run(f"parent{seed}", seed=seed)
        fit_run(f"child{seed}", init=f"parent{seed}", seed=seed)
    edit_config("child1", lambda config: config.pop("parent_configuration"))
    assert len(get_row_labels(["child0", "child1"], raven_pack)) == 1
    fit_run("parent1", seed=1, steps=3)
    assert len(get_row_labels(["child0", "child1"], raven_pack)) == 2


def test_cycle_of_runs_with_equal_weights_has_no_parent(fit_run):
    fit_run("a", steps=0)
    fit_run("b", steps=0, init="a")
    shutil.rmtree("a")
    fit_run("a", steps=0, init="b")
    assert find_parent(Run("a")) is None
