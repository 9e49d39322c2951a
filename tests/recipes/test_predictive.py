"""The predictive recipe's losses and negative sampling."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ncd.recipes.solver import StepInputs
from pipeline.families import PGM, RAVEN
from pipeline.generator.problems import generate
from tests.models.inputs import build_solver, create_random_panels, generate_panels
from tests.networks import CONVOLUTIONAL
from tests.training_runs import evaluate_run, train_run, write_custom_pack


def test_convolutional_loss_and_scores_match_reference():
    solver, panels = build_solver(RAVEN, **CONVOLUTIONAL).eval(), create_random_panels(3, 32)
    for norm in (module for module in solver.modules() if isinstance(module, nn.BatchNorm1d)):
        norm.running_var /= 30  # so that the untrained features differ enough to detect an incorrect formula
    features = solver.model.encoder(1 - F.avg_pool2d(panels / 255, 2))

    def score_keys(problem_index, context, keys):
        """Return [keys, slots]."""
        mean, precision = solver.model.predictor(features[problem_index, list(context)])
        return -(precision * (keys.flatten(-2) - mean) ** 2).sum(-1)

    losses = []
    for index in range(3):
        for *context, last in ((0, 1, 2, 3, 4, 5), (3, 4, 5, 0, 1, 2)):
            scores, target = score_keys(index, context, features[:, :6].flatten(0, 1)), 6 * index + last
            losses.append(-scores.sum(1).log_softmax(0)[target] - (3 * scores).log_softmax(0)[target].mean())
    torch.testing.assert_close(solver.loss(StepInputs(panels, None)), sum(losses) / 6, rtol=1e-3, atol=0)
    expected = sum(score_keys(1, (*row, 6, 7), features[1, 8:]).sum(1) for row in ((0, 1, 2), (3, 4, 5)))
    torch.testing.assert_close(solver.scores(panels)[1], expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("problem_count", [1, 3])
@pytest.mark.parametrize("intensity", [0, 255, None])
def test_blank_or_random_panels_give_finite_scores_and_gradients(problem_count, intensity):
    solver, panels = build_solver(PGM, recipe="predictive"), create_random_panels(problem_count, 17)
    if intensity is not None:
        panels.fill_(intensity)
    solver.loss(StepInputs(panels, solver.noise(problem_count, torch.Generator().manual_seed(0)))).backward()
    assert all(parameter.grad.isfinite().all() for parameter in solver.get_trainable_parameters())
    assert solver.eval().scores(panels).isfinite().all()


def test_negatives_come_from_same_problem_and_nearest_neighbor():
    solver = build_solver(RAVEN, recipe="predictive", neighbours=1, candidates=1)
    attributes = solver.model.encoder(generate_panels("iraven", [0, 3, 7, 10])[:, :9])  # Center and L-R, twice
    keys = solver._sample_keys(attributes, solver.noise(4, torch.Generator()))
    problem_indices, panel_indices = np.divmod(keys.numpy(), 9)
    assert panel_indices[0, :, :4].tolist() == [[5, 6, 7, 8], [2, 6, 7, 8]] and panel_indices[..., 4:].max() == 7
    actual = [[set(indices[:, :4].flat), set(indices[:, 4:].flat)] for indices in problem_indices]
    assert actual == [[{i}, {i ^ 2}] for i in range(4)]


def test_targets_add_answer_cross_entropy_to_loss():
    solver = build_solver(RAVEN, recipe="supervised").eval()
    panels, targets = generate_panels("iraven", [0, 1]), torch.tensor([3, 6])
    inputs = StepInputs(panels, solver.noise(2, torch.Generator()), progress=torch.tensor(0.5))
    actual = solver.loss(inputs._replace(targets=targets)) - solver.loss(inputs)
    torch.testing.assert_close(actual, F.cross_entropy(solver.scores(panels), targets), rtol=1e-3, atol=0)


@pytest.mark.parametrize("columns", [True, False])
def test_loss_and_scores_are_transpose_invariant_only_with_columns(columns):
    solver, panels = build_solver(PGM, recipe="predictive", columns=columns).eval(), generate_panels("pgm", [0, 1])
    transposed = panels[:, [0, 3, 6, 1, 4, 7, 2, 5, *range(8, 16)]]
    noise = 0 * solver.noise(2, torch.Generator())  # every in-batch negative is panel 0, which is on the diagonal
    assert torch.allclose(solver.scores(transposed), solver.scores(panels), atol=1e-3) == columns
    losses = [solver.loss(StepInputs(batch, noise)) for batch in (transposed, panels)]
    assert torch.allclose(*losses, atol=1e-3) == columns


def generate_center_problem(index):
    return generate(3, 7 * index)


def test_training_without_labels_improves_accuracy(tmp_path):
    pack = write_custom_pack(generate_center_problem, 1000, tmp_path / "pack")
    options = {"recipe": "predictive", "batch_size": 12, "validate_every": 0}
    untrained, trained = (
        evaluate_run(train_run(pack, tmp_path / str(steps), options, steps=steps), pack)["accuracy"]
        for steps in (0, 150)
    )
    assert untrained < 0.4 and trained > 0.8
