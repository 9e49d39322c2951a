"""Compare generated PGM problems with DeepMind's files of the regime attr.rel.pairs, parsed into symbolic form."""

from collections import namedtuple
from itertools import count, islice

import numpy as np
import pytest

from pipeline.generator.pgm import symbolic
from pipeline.generator.pgm.regimes import REGIMES
from pipeline.generator.pgm.render import render_panels
from pipeline.generator.pgm.rules import RULE_WEIGHTS, Rule, enumerate_rule_sets
from pipeline.generator.problems import open_dataset
from tests.generator.fidelity import FULL_FIDELITY, find_mismatched_features
from tests.generator.pgm_checker import count_violations, find_satisfied_directions, find_valid_candidates, get_levels
from tests.generator.pgm_parser import parse_panel

REGIME = "attr.rel.pairs"
ATTRIBUTES = sorted({tuple(rule.triple[:2]) for rule in RULE_WEIGHTS})

AnnotatedProblem = namedtuple("AnnotatedProblem", "is_test rules panels target")


@pytest.fixture(scope="module")
def real_paths(real_data):
    return sorted((real_data / "pgm" / REGIME).glob("*.npz"))


def get_pixels(arrays):
    return arrays["image"].reshape(16, 160, 160)


@pytest.fixture(scope="module")
def real_problems(real_paths):
    problems = []
    for path in real_paths:
        with np.load(path) as arrays:
            rules = list(map(tuple, arrays["relation_structure"].astype(str).tolist()))
            panels = list(map(parse_panel, get_pixels(arrays)))
            problems.append(AnnotatedProblem("_test_" in path.name, rules, panels, int(arrays["target"])))
    return problems


def generate_matching_sample(real_problems, multiplier):
    """Generate `multiplier` times as many problems as `real_problems`, with the same fraction of test problems."""
    dataset, problems = open_dataset(11, "pgm", REGIME), []
    for is_test in (False, True):
        indices = (index for index in count() if (dataset.get_split(index) == "test") == is_test)
        problem_count = multiplier * sum(problem.is_test == is_test for problem in real_problems)
        for rules, panels, target in map(dataset.generate_symbolic_problem, islice(indices, problem_count)):
            problems.append(AnnotatedProblem(is_test, [tuple(rule.triple) for rule in rules], panels, target))
    return problems


def iter_rule_features(problem, rule):
    object_type, attribute, relation = rule
    values = [set(get_levels(panel, object_type, attribute)) for panel in problem.panels]
    answer, category = values[8 + problem.target], "line type" if rule[:2] == ("line", "type") else "others"
    directions = find_satisfied_directions(relation, [*values[:8], answer])
    if len(directions) != 1:
        return
    (rows,) = directions.values()
    yield "along rows", "rows" in directions
    if relation == "progression":
        yield "progression: start", np.mean([min(row[0]) for row in rows])
    if relation in ("progression", "consistent_union"):
        yield f"{relation}: values among the candidates", len(set(map(frozenset, values[8:])))
        return
    yield f"{relation}: size of the result", np.mean([len(row[2]) for row in rows])
    yield f"sets of {category}: overlap", np.mean([len(a & b) for a, b, _ in rows])
    groups = {"first": [row[0] for row in rows], "second": [row[1] for row in rows]}
    groups["wrong"] = [value for value in values[8:] if value != answer]
    for name, group in groups.items():
        for size in range(1, 6) if group else ():
            yield f"sets of {category}: {name} has size {size}", np.mean([len(value) == size for value in group])


def extract_features(problem):
    """Return the compared features of `problem`, omitting those that do not apply to it."""
    features = {"rules in test" if problem.is_test else "rules in training": len(problem.rules)}
    features["target"] = problem.target
    rule_attributes = {rule[:2] for rule in problem.rules}
    if not problem.is_test:  # the rules of test problems depend on the held-out pairs, which differ from DeepMind's
        features |= {f"has {rule}": tuple(rule.triple) in problem.rules for rule in RULE_WEIGHTS}
        features |= {f"has a rule on {' '.join(attribute)}": attribute in rule_attributes for attribute in ATTRIBUTES}
    for rule in problem.rules:
        features |= iter_rule_features(problem, rule)
    if len(problem.rules) > 1:
        features["rules that a candidate violates"] = np.mean(count_violations(problem.panels, problem.rules))
    for attribute in ATTRIBUTES:
        panel_levels = [get_levels(panel, *attribute) for panel in problem.panels]
        prefix = f"{'ruled' if attribute in rule_attributes else 'free'} {' '.join(attribute)}"
        if all_levels := [level for levels in panel_levels for level in levels]:
            features[f"{prefix}: constant"] = len(set(all_levels)) == 1
            features[f"{prefix}: mean level"] = np.mean(all_levels)
            features[f"{prefix}: values in a panel"] = np.mean([len(set(levels)) for levels in panel_levels])
    for number in range(10):
        features[f"panels with {number} shapes"] = np.mean([len(panel.shapes) == number for panel in problem.panels])
    for number in range(1, 7):
        features[f"panels with {number} lines"] = np.mean([len(panel.lines) == number for panel in problem.panels])
    return features


def compute_classifier_auc(real, generated):
    """Return the cross-validated ROC AUC of a random forest that separates `real` from `generated`."""
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.metrics import roc_auc_score
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    samples = [extract_features(problem) for problem in (*real, *generated)]
    names = sorted(set().union(*samples))
    inputs = np.array([[features.get(name, -1) for name in names] for features in samples], float)
    is_real = np.arange(len(inputs)) < len(real)
    tree_count = 300 if FULL_FIDELITY else 50
    forest = RandomForestClassifier(tree_count, min_samples_leaf=3, class_weight="balanced", random_state=0)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    auc = roc_auc_score(is_real, cross_val_predict(forest, inputs, is_real, cv=folds, method="predict_proba")[:, 1])
    print(f"ROC AUC {auc:.3f}, on {len(real)} real and {len(generated)} generated problems")
    return auc


def test_real_panels_rerender_within_three_gray_levels(real_paths, real_problems):
    errors = [
        abs(render_panels(problem.panels) - get_pixels(np.load(path))).max(axis=(1, 2))
        for path, problem in zip(real_paths, real_problems, strict=True)
    ]
    matching_fraction = np.mean(np.concatenate(errors) <= 3)
    print(f"{matching_fraction:.1%} of {16 * len(real_problems)} panels")
    assert matching_fraction >= 0.98


def test_rule_checker_accepts_published_answers(real_problems):
    solutions = [find_valid_candidates(problem.panels, problem.rules) for problem in real_problems]
    accepted_count = sum(problem.target in valid for problem, valid in zip(real_problems, solutions, strict=True))
    ambiguous_count = sum(len(valid) > 1 for valid in solutions)
    print(f"accepted {accepted_count} of {len(real_problems)}; {ambiguous_count} have several valid candidates")
    assert accepted_count / len(real_problems) >= 0.96 and max(map(len, solutions)) == 1


def test_regime_allows_rules_of_every_real_problem_in_its_split(real_problems):
    for problem in real_problems:
        rules = tuple(Rule(f"{object_type} {name}", relation) for object_type, name, relation in problem.rules)
        assert set(rules) in map(set, enumerate_rule_sets(len(rules)))
        assert REGIMES[REGIME].allows_rules(rules, problem.is_test)


def test_npz_dtypes_and_shapes_match_real_files(real_paths):
    generated = open_dataset(0, "pgm").generate_npz(0)
    with np.load(real_paths[0]) as arrays:
        for name, expected in arrays.items():
            actual = generated[name]
            if name == "relation_structure":  # the row count and the string length depend on the rules
                assert (actual.dtype.kind, actual.shape[1:]) == (expected.dtype.kind, expected.shape[1:])
            else:
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)


def test_feature_means_match_within_sampling_error(real_problems):
    generated = generate_matching_sample(real_problems, 50 if FULL_FIDELITY else 8)
    expected, actual = (list(map(extract_features, problems)) for problems in (real_problems, generated))
    assert not find_mismatched_features(expected, actual)


def test_classifier_separates_only_a_miscalibrated_generator_from_real_data(real_problems, monkeypatch):
    multiplier = 10 if FULL_FIDELITY else 3
    assert compute_classifier_auc(real_problems, generate_matching_sample(real_problems, multiplier)) < 0.6
    monkeypatch.setattr(symbolic, "_CONSTANT_PROBABILITY", 0.2)
    assert compute_classifier_auc(real_problems, generate_matching_sample(real_problems, multiplier)) > 0.65
