"""Run NCD's backbone with or without the fused kernels, on the same inputs."""

import torch
from torch import nn

from ncd.recipes.resolve import resolve_recipe
from ncd.runtime.precision import autocast
from pipeline.families import RAVEN


def build_solver(image_size, device):
    """Return NCD's solver with random BatchNorm statistics and parameters, so that incorrect folding is detected."""
    solver = resolve_recipe(RAVEN, {"image_size": image_size}).build_solver(device)
    generator = torch.Generator(device).manual_seed(0)
    for norm in (module for module in solver.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.weight.uniform_(-0.5, 1.5, generator=generator)
        norm.bias.normal_(0, 0.2, generator=generator)
        norm.running_mean.normal_(0, 0.2, generator=generator)
        norm.running_var.uniform_(0.5, 2, generator=generator)
    return solver


def compute_features_and_gradients(solver, problem_count, precision, *, fused):
    device, size = solver.model.line_indices.device, solver.settings.image_size
    generator = torch.Generator(device).manual_seed(1)
    panels = torch.randint(256, (problem_count, 16, size, size), dtype=torch.uint8, device=device, generator=generator)
    solver.fused_kernels = fused
    with autocast(precision, device):
        features = solver.model.compute_features(panels, solver.model.line_indices, fused=solver._can_fuse(panels))
    parameters = {name: value for name, value in solver.model.backbone.named_parameters() if value.requires_grad}
    feature_gradient = torch.randn(features.shape, device=device, generator=generator)
    gradients = torch.autograd.grad(features, list(parameters.values()), feature_gradient)
    return {"features": features.detach(), **dict(zip(parameters, gradients, strict=True))}


def get_relative_errors(actual, expected):
    return {name: float((actual[name] - value).norm() / value.norm()) for name, value in expected.items()}
