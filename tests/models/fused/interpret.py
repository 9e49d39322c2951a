"""Run with TRITON_INTERPRET=1: print the fused kernels' relative errors against PyTorch, as JSON."""

import json
import sys
from dataclasses import replace

import torch
import torch.nn.functional as F
from triton.runtime.interpreter import interpreter_builder

from ncd.models.fused import convolution, stem, weight_gradient
from ncd.recipes.solver import score_panels
from tests.models.fused.reference import build_solver, compute_features_and_gradients, get_relative_errors

IMAGE_COUNT = 131  # more than one tile, and not a multiple of the tile size


def check_backbone():
    """Compare the backbones at 20 px, where the feature maps have the sides 5, 3, 2 and 1."""
    solver, results = build_solver(20, torch.device("cpu")), []
    panels = torch.randint(256, (1, 16, 20, 20), dtype=torch.uint8)
    for fused in (True, False):
        results.append(compute_features_and_gradients(solver, 1, "fp32", fused=fused))
        results[-1]["scores"] = score_panels(solver, panels, "fp32")
    return get_relative_errors(*results)


def to_nchw(activations):
    return activations.permute(2, 3, 0, 1)


def check_block(side, source_channels, stride):
    """Compare a residual block's two convolutions, after a convolution that produces the input's ReLU mask."""
    channels = source_channels * stride
    shapes = [(source_channels, 3, 3, source_channels), (channels, 3, 3, source_channels), (channels, 3, 3, channels)]
    weights = [torch.randn(shape) / 30 for shape in (*shapes, (channels, 1, 1, source_channels))]
    biases = [torch.randn(len(weight)) for weight in weights]
    source = torch.randn(side, side, IMAGE_COUNT, source_channels)
    downsample = weights[3] if stride == 2 else None

    x, x_mask = convolution.convolve(source, weights[0], biases[0], 1)
    hidden, hidden_mask = convolution.convolve(x, weights[1], biases[1], stride)
    output, _ = convolution.convolve(hidden, weights[2], biases[2], 1, convolution.Shortcut(x, downsample))
    gradient = torch.randn_like(output)
    hidden_gradient = convolution.compute_input_gradient(gradient, weights[2], 1, len(hidden), hidden_mask)
    shortcut = convolution.Shortcut(gradient, downsample)
    x_gradient = convolution.compute_input_gradient(hidden_gradient, weights[1], stride, side, x_mask, shortcut)
    actual = {
        "x": to_nchw(x),
        "output": to_nchw(output),
        "x gradient": to_nchw(x_gradient),
        "first weight": weight_gradient.compute_weight_gradient(x, hidden_gradient, 3, stride),
        "second weight": weight_gradient.compute_weight_gradient(hidden, gradient, 3, 1),
    }

    def apply_conv(inputs, index, stride):
        weight = weights[index].requires_grad_().permute(0, 3, 1, 2)
        return F.conv2d(inputs, weight, biases[index] if index < 3 else None, stride, weight.shape[2] // 2)

    # Reuse the kernels' ReLU masks, since an input within rounding of 0 could fall on either side.
    x_preactivation = apply_conv(to_nchw(source), 0, 1)
    reference_x = x_preactivation * (to_nchw(x) > 0)
    reference_hidden = apply_conv(reference_x, 1, stride) * (to_nchw(hidden) > 0)
    total = apply_conv(reference_hidden, 2, 1) + (apply_conv(reference_x, 3, 2) if stride == 2 else reference_x)
    gradients = torch.autograd.grad(total, [x_preactivation, *weights[1 : 2 + stride]], to_nchw(gradient))
    if stride == 2:
        actual["shortcut weight"] = weight_gradient.compute_weight_gradient(x, gradient, 1, 2)
    expected = [x_preactivation.relu().detach(), total.relu().detach(), *gradients]
    return get_relative_errors(actual, dict(zip(actual, expected, strict=True)))


def check_stem(size):
    panels, lines = torch.randint(256, (7, 16, size, size), dtype=torch.uint8), torch.randint(16, (10, 3))
    gain, shift, weight, bias = torch.rand(3) / 99, torch.randn(3), torch.randn(64, 3, 7, 7) / 12, torch.randn(64)
    cells = stem.gather_cells(panels, lines, gain, shift, torch.float32)
    output, argmax = stem.compute_stem(cells, stem.rearrange_stem_weight(weight), bias)
    gradient = torch.randn_like(output)
    actual = {"output": to_nchw(output), "weight": stem.compute_stem_gradient(cells, gradient, argmax)}

    images = panels[:, lines].flatten(0, 1) * gain[:, None, None] + shift[:, None, None]
    pooled = F.max_pool2d(F.conv2d(images, weight.requires_grad_(), bias, 2, 3), 3, 2, 1).relu()
    actual["weight"] *= stem.rearrange_stem_weight(torch.ones_like(weight))  # the padding's gradient is discarded
    (reference_gradient,) = torch.autograd.grad(pooled, weight, to_nchw(gradient))
    return get_relative_errors(
        actual, {"output": pooled.detach(), "weight": stem.rearrange_stem_weight(reference_gradient)}
    )


def check_layers():
    checks = {f"stem at {size}": check_stem(size) for size in (8, 12)}
    for side, channels, stride in ((4, 64, 1), (3, 64, 1), (4, 64, 2), (3, 128, 2)):
        checks[f"{channels} channels at {side}, stride {stride}"] = check_block(side, channels, stride)
    return {f"{check}: {name}": error for check, errors in checks.items() for name, error in errors.items()}


if __name__ == "__main__":
    torch.manual_seed(0)
    # The overflow checks take a third of the time, and only assert in Triton's debug mode.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    print(json.dumps({"backbone": check_backbone, "layers": check_layers}[sys.argv[1]]()))
