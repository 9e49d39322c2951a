"""The built-in solvers in a training step, the Muon optimizer, and the supervised loss."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from ncd.recipes.optim import Muon
from ncd.recipes.resolve import resolve_recipe
from ncd.recipes.solver import StepInputs
from ncd.runs.checkpoint_io import hash_tensors
from ncd.runs.schema import TrainerConfig
from ncd.runtime.distributed import get_distributed_context
from ncd.studies.workloads import count_flops_per_problem, create_train_step
from pipeline import Batch, LabelledBatch
from pipeline.families import PGM
from tests.models.inputs import build_solver, create_random_panels
from tests.networks import DEVICE_ONLY_RECIPES, LinearNetwork

REGION_OPTIONS = {"recipe": "supervised"}  # which has all terms of the predictive loss, and the cross-entropy


def create_labeled_batch(count):
    rules = torch.ones(count, 4, 12, dtype=torch.uint8)
    return LabelledBatch(create_random_panels(count, 32), torch.arange(count), torch.arange(count), rules)


def create_step_inputs(solver):
    batch = create_labeled_batch(2)
    return StepInputs(batch.panels, solver.noise(2, torch.Generator()), batch.targets, batch.rules)


def build_train_step(**options):
    return create_train_step(
        resolve_recipe(PGM, {"image_size": 32, "batch_size": 2, **options}), TrainerConfig(), get_distributed_context()
    )


@pytest.mark.parametrize(
    "options", [*DEVICE_ONLY_RECIPES.values(), REGION_OPTIONS], ids=[*DEVICE_ONLY_RECIPES, "regions"]
)
def test_bf16_step_approximates_fp32_step(options):
    losses = {}
    for precision in ("fp32", "bf16"):
        train_step = build_train_step(**options, precision=precision)
        initial_hash = hash_tensors(dict(train_step.solver.named_parameters()))
        losses[precision] = float(train_step.run_step(lambda: create_labeled_batch(2), 0, 10))
        assert hash_tensors(dict(train_step.solver.named_parameters())) != initial_hash
        assert all(p.dtype == torch.float32 and p.isfinite().all() for p in train_step.solver.parameters())
    assert losses["bf16"] != losses["fp32"] and losses["bf16"] == pytest.approx(losses["fp32"], rel=0.1)


def test_dropout_mask_depends_on_step_and_seed():
    def compute_loss(step, seed=0):
        train_step = build_train_step(recipe="ncd")
        train_step.settings = replace(train_step.settings, seed=seed)  # the weights stay those of seed 0
        return float(train_step.run_step(lambda: Batch(create_random_panels(2, 32), torch.arange(2)), step, 10))

    assert compute_loss(1) == compute_loss(1)
    assert len({compute_loss(0), compute_loss(1), compute_loss(0, seed=1)}) == 3


def test_learning_rate_warms_up_stays_constant_and_decays_to_zero():
    train_step = build_train_step(recipe="predictive")  # its rules have ten times the learning rate of its layers
    for step, factor in ((1, 0.5), (10, 1), (64, 0.355 / 0.7), (99, 0.005 / 0.7)):
        train_step.run_step(lambda: create_labeled_batch(2), step, 100)
        actual = [group["lr"] for optimizer in train_step.optimizers for group in optimizer.param_groups]
        assert actual == pytest.approx([0.004 * factor, 0.004 * factor, 0.04 * factor])


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_matches_pytorch(shape):
    generator = torch.Generator().manual_seed(0)
    initial = torch.randn(shape, generator=generator)
    actual, expected = nn.Parameter(initial.clone()), nn.Parameter(initial.clone())
    options = {"lr": 0.01, "weight_decay": 0.5, "momentum": 0.9}
    optimizers = Muon([actual], **options), torch.optim.Muon([expected], **options, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        actual.grad = expected.grad = torch.randn(shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < 0.02 * (expected - initial).norm()


def test_supervised_loss_adds_rule_loss_for_annotated_problems_only():
    solver = build_solver(PGM, recipe="supervised", model=LinearNetwork, rule_weight=3.0).eval()
    panels, targets, rules = create_random_panels(2, 32), torch.tensor([5, 1]), torch.zeros(2, 4, 12, dtype=torch.uint8)
    rules[0, 0, [0, 2, 7]] = rules[0, 1, [1, 2, 8]] = 1
    logits, rule_logits = solver.network()(panels / 255)
    present, p = torch.tensor([1, 1, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0]), rule_logits[0].sigmoid()
    expected = -logits.log_softmax(1)[[0, 1], targets].mean() - 3 * torch.where(present == 1, p, 1 - p).log().mean() / 2
    network_inputs = []
    solver.network().register_forward_pre_hook(lambda _, arguments: network_inputs.extend(arguments))
    torch.testing.assert_close(solver.loss(StepInputs(panels, None, targets, rules)), expected)
    assert torch.equal(*network_inputs, panels / 255)


def test_flop_count_uses_two_problems_at_any_batch_size():
    solver, image_counts = build_solver(PGM), []
    solver.model.backbone.register_forward_pre_hook(lambda _, arguments: image_counts.append(len(arguments[0])))
    small, large = (count_flops_per_problem(solver, create_labeled_batch(count)) for count in (2, 64))
    assert small == large
    assert image_counts == [2 * 20, 2 * 20]


@pytest.mark.parametrize("options", DEVICE_ONLY_RECIPES.values(), ids=DEVICE_ONLY_RECIPES)
def test_loss_compiles_without_graph_breaks(options):
    solver = build_solver(PGM, **options)
    inputs = create_step_inputs(solver)
    compiled_loss = torch.compile(solver.loss, fullgraph=True, dynamic=False, backend="eager")
    torch.testing.assert_close(compiled_loss(inputs), solver.loss(inputs))


def test_region_encoder_is_the_only_graph_break_in_its_loss():
    solver = build_solver(PGM, **REGION_OPTIONS)
    inputs = create_step_inputs(solver)
    compiled_loss = torch.compile(solver.loss, fullgraph=True, dynamic=False, backend="eager")
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"AttributeEncoder\.forward"):
        compiled_loss(inputs)
    with torch.no_grad():
        attributes = solver.model.encoder(inputs.panels)
    solver.model.encoder.forward = lambda panels: attributes
    torch.testing.assert_close(compiled_loss(inputs), solver.loss(inputs))
