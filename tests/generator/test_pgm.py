"""The PGM generator: validity, regimes and output formats."""

import json
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import xxhash

from pipeline import open_pack
from pipeline.families import PGM
from pipeline.generator.pgm.regimes import REGIMES
from pipeline.generator.problems import generate, open_dataset
from tests.commands import run_cli
from tests.factories import pack_sources, read_directory
from tests.generator.pgm_checker import find_valid_candidates, get_levels
from tests.generator.pgm_parser import parse_panel

PROBLEMS_PER_REGIME = 18 * 71  # 10,224 in total
ORDINAL_LEVEL_COUNTS = {("shape", "size"): 9, ("shape", "color"): 10, ("line", "color"): 10}


def get_triples(problem):
    return [tuple(rule.triple) for rule in problem.rules]


def get_held_out(regime):
    return set(map(frozenset, REGIMES[regime].held_out))


@pytest.fixture(scope="module")
def problems_by_regime():
    """A list of (split, symbolic problem) pairs for each regime."""
    datasets = [open_dataset(7, "pgm", regime) for regime in PGM.groups]
    indices = range(PROBLEMS_PER_REGIME)
    return {
        dataset.regime: [(dataset.get_split(index), dataset.generate_symbolic_problem(index)) for index in indices]
        for dataset in datasets
    }


def test_exactly_one_candidate_is_valid_and_targets_are_uniform(problems_by_regime):
    target_counts = Counter()
    for regime, problems in problems_by_regime.items():
        for _, problem in problems:
            actual = find_valid_candidates(problem.panels, get_triples(problem), skips_levels=regime == "interpolation")
            assert actual == [problem.target]
            target_counts[problem.target] += 1
    assert all(target_counts[target] / target_counts.total() == pytest.approx(1 / 8, abs=0.013) for target in range(8))


def test_neutral_has_all_29_rules_and_published_rule_count_distribution(problems_by_regime):
    rule_sets = [get_triples(problem) for _, problem in problems_by_regime["neutral"]]
    assert len({rule for rules in rule_sets for rule in rules}) == 29
    frequencies = np.bincount([len(rules) for rules in rule_sets], minlength=5)[1:] / len(rule_sets)
    assert frequencies == pytest.approx([0.685, 0.271, 0.043, 0.001], abs=0.04)
    for rules in rule_sets:
        attributes = [attribute for _, attribute, _ in rules]
        assert len(set(attributes)) == len(attributes) and not {"number", "position"} <= set(attributes)


@pytest.mark.parametrize(
    ("regime", "expected_count"),
    [("attr.rel.pairs", 40), ("attr.rels", 7), ("attrs.pairs", 4), ("attrs.shape.color", 1), ("attrs.line.type", 1)],
)
def test_held_out_combinations_occur_in_exactly_the_test_problems(problems_by_regime, regime, expected_count):
    held_out = get_held_out(regime)
    assert len(held_out) == expected_count
    if expected_count == 1:
        assert held_out == {frozenset([regime.removeprefix("attrs.").replace(".", " ")])}
    for split, problem in problems_by_regime[regime]:
        present = {" ".join(triple[:length]) for triple in get_triples(problem) for length in (2, 3)}
        assert any(combination <= present for combination in held_out) == (split == "test")


@pytest.mark.parametrize(
    ("regime", "expected_hash"),
    [("attr.rel.pairs", "1c4ee954b54ac2b0"), ("attr.rels", "ce9b4f434d232d4a"), ("attrs.pairs", "66b38c621356271c")],
)
def test_held_out_combinations_are_stable_across_releases(regime, expected_hash):
    assert xxhash.xxh3_64_hexdigest(repr(sorted(map(sorted, get_held_out(regime)))).encode()) == expected_hash


def test_every_held_out_pair_occurs_and_training_covers_every_rule(problems_by_regime):
    dataset = open_dataset(1, "pgm", "attr.rel.pairs")
    test_indices = [index for index in range(8_000) if dataset.get_split(index) == "test"]
    test_problems = map(dataset.generate_symbolic_problem, test_indices)
    pairs = {frozenset(pair) for problem in test_problems for pair in combinations(map(str, problem.rules), 2)}
    assert get_held_out("attr.rel.pairs") <= pairs
    training_problems = [problem for split, problem in problems_by_regime["attr.rel.pairs"] if split == "train"]
    assert len({rule for problem in training_problems for rule in problem.rules}) == 29


@pytest.mark.parametrize("regime", ["interpolation", "extrapolation"])
def test_ordinal_levels_are_disjoint_across_splits_and_always_have_a_rule(problems_by_regime, regime):
    problems = problems_by_regime[regime]
    assert all(any(triple[:2] in ORDINAL_LEVEL_COUNTS for triple in get_triples(problem)) for _, problem in problems)
    for attribute, level_count in ORDINAL_LEVEL_COUNTS.items():
        actual = {False: set(), True: set()}
        for split, problem in problems:
            actual[split == "test"].update(level for panel in problem.panels for level in get_levels(panel, *attribute))
        training_levels = set(range(0, level_count, 2) if regime == "interpolation" else range(level_count // 2))
        assert actual == {False: training_levels, True: set(range(level_count)) - training_levels}


def test_npz_files_are_solvable_from_pixels_and_pack_to_same_dataset(tmp_path):
    command = ("generate", "--dataset", "pgm", "--regime", "attr.rels", "--problems", 36)
    run_cli(*command, "--out", tmp_path / "npz", "--npz")
    dataset, npz_directory = open_dataset(0, "pgm", "attr.rels"), tmp_path / "npz" / "attr.rels"
    file_ids = Counter()
    for index in range(36):
        split, symbolic = dataset.get_split(index), dataset.generate_symbolic_problem(index)
        with np.load(npz_directory / f"PGM_attr.rels_{split}_{file_ids[split]}.npz") as arrays:
            panels = [parse_panel(pixels) for pixels in arrays["image"].reshape(16, 160, 160)]
            rules, encoded = arrays["relation_structure"].astype(str).tolist(), arrays["relation_structure_encoded"]
            assert find_valid_candidates(panels, rules) == [arrays["target"]]
            assert [[PGM.rule_columns[i] for i in np.flatnonzero(row)] for row in encoded if row.any()] == rules
            assert np.array_equal(arrays["meta_target"], encoded.max(axis=0))
        for actual, expected in zip(panels, symbolic.panels, strict=True):
            assert (actual.shapes, set(actual.lines)) == (sorted(expected.shapes), set(expected.lines))
        file_ids[split] += 1

    run_cli(*command, "--out", tmp_path / "direct")
    expected_info = open_pack(tmp_path / "direct").manifest.dataset_info
    assert pack_sources(npz_directory, tmp_path / "pack").manifest.dataset_info == expected_info
    renamed = (npz_directory / "PGM_attr.rels_val_0.npz").rename(tmp_path / "a_val_problem.npz")
    assert pack_sources(renamed, tmp_path / "renamed").manifest.regime == "attr.rels"


def test_pack_has_official_split_ratios_and_metadata_for_any_worker_count(tmp_path):
    for workers in (1, 2):
        options = ("--out", tmp_path / str(workers), "--workers", workers)
        run_cli("generate", "--dataset", "pgm", "--problems", 142, "--seed", 3, *options)
    assert read_directory(tmp_path / "1") == read_directory(tmp_path / "2")
    summary = json.loads(run_cli("inspect", tmp_path / "1", "--json"))
    assert summary["splits"] == {split: count // 10_000 for split, count in PGM.official_counts.items()}
    assert (summary["generator"], summary["regime"], summary["generator_seed"]) == ("pgm", "neutral", 3)
    assert summary["dataset"] == "generated PGM-style problems, regime neutral, seed 3 (not the published set)"
    assert summary["fingerprint"] == "a90959c85ee9c9ad781dbc2a62b3c8c1"
    pack = open_pack(tmp_path / "1")
    assert np.array_equal(pack[pack.find_index("PGM_neutral_val_1")].panels, generate(3, 71 + 35, "pgm").panels)
    assert not np.array_equal(generate(3, 0, "pgm").panels, generate(4, 0, "pgm").panels)
