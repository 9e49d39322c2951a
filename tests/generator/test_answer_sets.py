"""The answer sets of RAVEN and RAVEN-FAIR."""

import numpy as np
import pytest

from pipeline import open_pack
from pipeline.families import RAVEN
from pipeline.generator.problems import generate, open_dataset
from tests.commands import run_cli
from tests.factories import pack_sources
from tests.generator.fidelity import FULL_FIDELITY, find_mismatched_features
from tests.generator.raven_checker import (
    assert_only_target_is_valid,
    compute_attribute_distances,
    compute_vote_accuracy,
    parse_panels,
)

CONFIGURATIONS = list(RAVEN.groups)
NON_OVERLAPPING, OVERLAPPING = CONFIGURATIONS[:5], CONFIGURATIONS[5:]
FINGERPRINTS = {"raven": "f9a539dd719f115cccb11768b74e7677", "raven-fair": "4a6b1e241a1994efc121dce12f2162b2"}


@pytest.fixture(scope="module", params=["raven", "raven-fair"])
def dataset(request):
    return open_dataset(7, request.param)


@pytest.fixture(scope="module")
def symbolic_problems(dataset):
    return [dataset.generate_symbolic_problem(index) for index in range(14_000 if FULL_FIDELITY else 2_100)]


@pytest.fixture(scope="module")
def real_pack(dataset, real_data, tmp_path_factory):
    return pack_sources(real_data / f"{dataset.name}-1400.tar.xz", tmp_path_factory.mktemp("real") / "pack")


def read_problems(pack, configuration):
    indices = np.flatnonzero(pack.get_column("labels")["group"] == pack.manifest.groups.index(configuration))
    return [pack[int(index)] for index in indices[: None if FULL_FIDELITY else 80]]


def test_exactly_one_candidate_is_valid(symbolic_problems):
    assert_only_target_is_valid(symbolic_problems)


def test_context_and_answer_match_iraven_and_candidates_are_distinct(dataset):
    for index in range(140):
        actual, iraven = dataset.generate_problem(index), generate(dataset.seed, index)
        assert np.array_equal(actual.panels[:8], iraven.panels[:8])
        assert np.array_equal(actual.panels[8 + actual.target], iraven.panels[8 + iraven.target])
        assert len({panel.tobytes() for panel in actual.panels[8:]}) == 8


def test_vote_accuracy_is_high_for_raven_and_low_for_raven_fair(dataset, symbolic_problems):
    accuracies = [
        compute_vote_accuracy(compute_attribute_distances(problem.panels[8:]), problem.target)
        for problem in symbolic_problems
    ]
    low, high = {"raven": (0.9, 1), "raven-fair": (0.19, 0.27)}[dataset.name]
    assert low <= np.mean(accuracies) <= high


def test_pack_and_npz_files_record_generator(dataset, tmp_path):
    command = ("generate", "--dataset", dataset.name, "--problems", 70, "--seed", 2, "--workers", 1)
    assert f"generated {dataset.name.upper()}-style problems, seed 2" in run_cli(*command, "--out", tmp_path / "pack")
    run_cli(*command, "--out", tmp_path / "npz", "--npz")
    dataset_info = open_pack(tmp_path / "pack").manifest.dataset_info
    assert dataset_info == pack_sources(tmp_path / "npz", tmp_path / "repacked").manifest.dataset_info
    assert dataset_info["fingerprint"] == FINGERPRINTS[dataset.name]


def extract_features(panels, target):
    distances = compute_attribute_distances(panels[8:])
    answer_distances = np.delete(distances[target], target)
    return {
        "vote accuracy": compute_vote_accuracy(distances, target),
        "mean distance between candidates": distances.sum() / 56,
        "mean distance from the answer": answer_distances.mean(),
        **{f"at distance {distance} from the answer": np.mean(answer_distances == distance) for distance in (1, 2, 3)},
    }


def test_attribute_distances_and_vote_accuracy_match_real_data(real_pack, symbolic_problems):
    pooled_real, pooled_generated = [], []
    for configuration in NON_OVERLAPPING if FULL_FIDELITY else NON_OVERLAPPING[:2]:
        print(real_pack.path, configuration)
        problems = read_problems(real_pack, configuration)
        panels = parse_panels(configuration, np.concatenate([problem.panels for problem in problems]))
        real = [extract_features(panels[16 * i : 16 * i + 16], problem.target) for i, problem in enumerate(problems)]
        generated = [
            extract_features(problem.panels, problem.target)
            for problem in symbolic_problems
            if problem.configuration == configuration
        ]
        assert not find_mismatched_features(real, generated)
        pooled_real += real
        pooled_generated += generated
    assert not find_mismatched_features(pooled_real, pooled_generated)


def extract_pixel_features(problem):
    candidates = problem.panels[8:, ::2, ::2]
    distances = (candidates[:, None] != candidates).sum(axis=(2, 3))
    return {"pixel vote accuracy": compute_vote_accuracy(distances, problem.target)}


def test_pixel_vote_accuracy_matches_real_data_in_overlapping_configurations(real_pack, dataset):
    real = [extract_pixel_features(problem) for name in OVERLAPPING for problem in read_problems(real_pack, name)]
    indices = [index for index in range(7_000 if FULL_FIDELITY else 700) if CONFIGURATIONS[index % 7] in OVERLAPPING]
    generated = [extract_pixel_features(dataset.generate_problem(index)) for index in indices]
    assert not find_mismatched_features(real, generated)
