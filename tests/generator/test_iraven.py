"""The I-RAVEN generator: validity, determinism and agreement with real data."""

from collections import Counter

import numpy as np
import pytest

from pipeline import open_pack
from pipeline.families import RAVEN
from pipeline.generator.problems import create_generated_source, generate, open_dataset
from pipeline.generator.raven.dataset import encode_rule_matrix
from pipeline.generator.raven.render import render_panels
from pipeline.pack.writer import PackOptions, write_pack
from tests.commands import run_cli, run_cli_expecting_error
from tests.factories import pack_sources, read_directory
from tests.generator.raven_checker import (
    assert_only_target_is_valid,
    compute_attribute_distances,
    compute_vote_accuracy,
    find_valid_candidates,
    parse_panels,
)

NON_OVERLAPPING = list(RAVEN.groups)[:5]  # the configurations whose components do not overlap


@pytest.fixture(scope="module")
def symbolic_problems():
    return [open_dataset(7).generate_symbolic_problem(index) for index in range(14_000)]


def test_exactly_one_candidate_is_valid(symbolic_problems):
    assert_only_target_is_valid(symbolic_problems)


def test_vote_accuracy_is_at_chance_and_targets_are_uniform(symbolic_problems):
    accuracies = [
        compute_vote_accuracy(compute_attribute_distances(problem.panels[8:]), problem.target)
        for problem in symbolic_problems
    ]
    assert np.mean(accuracies) == pytest.approx(1 / 8, abs=0.008)
    target_counts = Counter(problem.target for problem in symbolic_problems)
    assert all(abs(count / len(symbolic_problems) - 1 / 8) < 0.01 for count in target_counts.values())


def test_rendered_candidates_are_distinct():
    assert all(len({panel.tobytes() for panel in generate(7, index).panels[8:]}) == 8 for index in range(2100))


def drop_angles(panel):
    return [{slot: entity[:3] for slot, entity in layout.items()} for layout in panel]


def test_parsing_rendered_panels_recovers_entities(symbolic_problems):
    for configuration in NON_OVERLAPPING[1:4:2]:
        problems = [problem for problem in symbolic_problems[:70] if problem.configuration == configuration]
        panels = [panel for problem in problems for panel in problem.panels]
        parsed_panels = parse_panels(configuration, render_panels(configuration, panels))
        for actual, expected in zip(parsed_panels, panels, strict=True):
            assert drop_angles(actual) == drop_angles(expected)


def test_problem_depends_only_on_seed_and_index(tmp_path, raven_pack):
    run_cli("generate", "--out", tmp_path / "parallel", "--problems", 70, "--workers", 3, "--shard-size", 16)
    assert read_directory(tmp_path / "parallel") == read_directory(raven_pack.path)
    assert raven_pack.manifest.splits == {"train": 42, "val": 14, "test": 14}
    run_cli("generate", "--out", tmp_path / "seed1", "--problems", 9, "--seed", 1)
    assert not np.array_equal(open_pack(tmp_path / "seed1")[0].panels, generate(0, 0).panels)


def test_fingerprint_matches_first_release(tmp_path):
    pack = write_pack([create_generated_source(700, 3)], tmp_path / "pack", PackOptions(workers=1))
    assert pack.manifest.fingerprint == "bca432b5a7999b169c0188587e607b11"


def test_packing_npz_output_preserves_fingerprint_and_generated_flag(tmp_path, raven_pack):
    run_cli("generate", "--out", tmp_path / "npz", "--problems", 70, "--npz")
    with np.load(tmp_path / "npz" / "distribute_four" / "RAVEN_0_train.npz") as arrays:
        assert arrays["image"].shape == (16, 160, 160) and arrays["predict"] == generate(0, 1).target
    pack = pack_sources(tmp_path / "npz", tmp_path / "pack")
    assert pack.manifest.fingerprint == raven_pack.manifest.fingerprint
    assert "not the published set" in run_cli("inspect", pack.path)
    message = run_cli_expecting_error("generate", "--out", tmp_path / "npz", "--problems", 9, "--npz")
    assert "is not an empty directory" in message


@pytest.mark.parametrize("configuration", NON_OVERLAPPING)
def test_real_problems_rerender_and_pass_rule_checker(real_iraven, configuration):
    start = real_iraven.find_index(f"{configuration}/RAVEN_0_train")
    problems = [real_iraven[start + offset] for offset in range(20)]
    pixels = np.concatenate([problem.panels for problem in problems])
    panels = parse_panels(configuration, pixels)
    # OpenCV versions round rotations differently, by a few gray levels along diagonal edges.
    assert np.abs(render_panels(configuration, panels).astype(int) - pixels).max() <= 10
    for index, problem in enumerate(problems):
        problem_panels = panels[16 * index : 16 * index + 16]
        assert problem.target in find_valid_candidates(configuration, problem_panels, problem.rules, [False] * 2)


def test_rule_frequencies_match_real_iraven(real_iraven, symbolic_problems):
    groups = np.array(real_iraven.manifest.groups)[real_iraven.get_column("labels")["group"]]
    for configuration in RAVEN.groups:
        problems = [problem for problem in symbolic_problems if problem.configuration == configuration]
        generated = np.stack([encode_rule_matrix(problem) for problem in problems]) @ (1 << np.arange(9))
        real = real_iraven.get_column("rules")[groups == configuration]
        for row in range(8):
            assert set(generated[:, row]) == set(real[:, row])
            for rule in set(real[:, row]):
                actual, expected = (generated[:, row] == rule).mean(), (real[:, row] == rule).mean()
                standard_error = np.sqrt(actual * (1 - actual) * (1 / len(generated) + 1 / len(real)))
                assert abs(actual - expected) <= 4 * standard_error
