"""NCD's solver against the paper's equations and torchvision, and its starting weights."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.models import resnet18

from ncd.models.resnet import _fetch_imagenet_weights
from ncd.recipes.solver import StepInputs, score_panels
from pipeline import UserError
from pipeline.families import PGM, RAVEN
from tests.models.inputs import build_solver, create_random_panels


def compute_paper_logits(resnet, head, panels, dropout_mask, settings):
    """Evaluate equations 1 and 5-7 for one problem, with 1-based panel indices as in the paper."""

    def encode_line(line):
        image = torch.stack([panels[i - 1] for i in line]).double()
        if settings["input_scale"] == "imagenet":
            mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
            image = (image / 255 - mean) / std
        return resnet(image[None])[0]

    features = [encode_line(row) for row in [(1, 2, 3), (4, 5, 6)] + [(7, 8, j + 6) for j in range(3, 11)]]
    if settings["columns"]:
        columns = [(1, 4, 7), (2, 5, 8)] + [(3, 6, j + 6) for j in range(3, 11)]
        features = [row + encode_line(column) for row, column in zip(features, columns, strict=True)]
    centroid = (features[0] + features[1]) / 2 if settings["decentralise"] else 0
    lines = zip(features, dropout_mask, strict=True)
    return torch.cat([head((feature - centroid) * mask / (1 - settings["dropout"])) for feature, mask in lines])


def compute_paper_loss(logits):
    """Evaluate equation 3."""
    target, p = torch.tensor([1.0, 1, 0, 0, 0, 0, 0, 0, 0, 0]), torch.sigmoid(logits)
    return -(target * torch.log(p) + (1 - target) * torch.log(1 - p)).sum()


def build_solver_and_reference(family, **options):
    """Return a float64 solver, and a torchvision ResNet and a linear head with the same weights."""
    solver, resnet = build_solver(family, **options).double(), resnet18().double()
    resnet.fc = nn.Identity()
    for norm in (module for module in resnet.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.weight.data.uniform_(-0.5, 1)
        norm.bias.data.normal_(0, 0.2)
        norm.running_mean.normal_(0, 0.2)
        norm.running_var.uniform_(0.5, 2)
    solver.model.backbone.load_state_dict(resnet.state_dict())
    solver.model.head.weight.data /= 50 if solver.settings["input_scale"] == "raw" else 1
    return solver, resnet, copy.deepcopy(solver.model.head)


@pytest.mark.parametrize(
    ("family", "size", "options"),
    [(RAVEN, 37, {"dropout": 0.2}), (PGM, 32, {}), (RAVEN, 32, {"decentralise": False, "input_scale": "raw"})],
)
def test_logits_and_gradients_match_paper_equations(family, size, options):
    solver, resnet, head = build_solver_and_reference(family, **options)
    settings = solver.settings
    panels, dropout_mask = create_random_panels(2, size), solver.noise(2, torch.Generator().manual_seed(1))
    assert float(dropout_mask.float().mean()) == pytest.approx(1 - settings["dropout"], abs=0.02)
    problems = zip(panels, dropout_mask, strict=True)
    expected = torch.stack([compute_paper_logits(resnet.eval(), head, *problem, settings) for problem in problems])
    torch.testing.assert_close(solver.train().compute_logits(panels, dropout_mask), expected, rtol=1e-4, atol=1e-5)

    (sum(map(compute_paper_loss, expected)) / 2).backward()
    solver.loss(StepInputs(panels, dropout_mask)).backward()
    reference = dict(resnet.named_parameters("backbone")) | dict(head.named_parameters("head"))
    assert sum(parameter.numel() for parameter in solver.parameters()) == 11_177_025
    for name, parameter in solver.network().named_parameters():
        if ".bn" in name or "downsample.1" in name:
            assert parameter.grad is None
        else:
            assert (parameter.grad - reference[name].grad).norm() <= 1e-4 * reference[name].grad.norm(), name

    logits = solver.compute_logits(panels, torch.tensor(1 - settings["dropout"]))[:, 2:]  # this mask cancels dropout
    scores = score_panels(solver.float(), panels, "fp32").double()
    torch.testing.assert_close(scores - scores[:, :1], logits - logits[:, :1], rtol=1e-3, atol=1e-4)


def test_trainable_batchnorm_matches_torchvision():
    solver, resnet, _ = build_solver_and_reference(RAVEN, batchnorm="train")
    images = torch.randn(6, 3, 32, 32, dtype=torch.double)
    torch.testing.assert_close(solver.model.backbone(images), resnet(images), check_dtype=False)
    torch.testing.assert_close(solver.model.backbone.state_dict(), resnet.state_dict())


def load_backbone(**options):
    solver = build_solver(RAVEN, **options)
    solver.load_starting_weights()
    return solver.model.backbone


def test_starting_weights_default_to_imagenet():
    actual, expected = load_backbone().state_dict(), load_file(_fetch_imagenet_weights())
    assert all(torch.equal(value, expected[name]) for name, value in actual.items())


def test_weights_option_loads_valid_files_and_rejects_invalid_files(tmp_path):
    state = resnet18().state_dict()
    save_file(state, tmp_path / "a.safetensors")
    torch.save({name: value for name, value in state.items() if "num_batches" not in name}, tmp_path / "b.pth")
    for name in ("a.safetensors", "b.pth"):
        backbone = load_backbone(weights=tmp_path / name)
        assert torch.equal(backbone.layer4[1].conv2.weight, state["layer4.1.conv2.weight"])
    torch.save({"conv1.weight": state["conv1.weight"]}, tmp_path / "partial.pth")
    torch.save(nn.Linear(1, 1), tmp_path / "object.pth")
    (tmp_path / "text.pth").write_text("<html>")
    for name in ("partial.pth", "object.pth", "text.pth", "absent.pth"):
        with pytest.raises(UserError, match=name):
            load_backbone(weights=tmp_path / name)
