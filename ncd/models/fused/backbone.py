"""The whole ResNet-18 as one autograd function, which reads the weights of `resnet.Backbone` and stores none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ncd.models.fused.convolution import Shortcut, compute_input_gradient, convolve
from ncd.models.fused.stem import compute_stem, compute_stem_gradient, rearrange_stem_weight
from ncd.models.fused.weight_gradient import compute_weight_gradient
from ncd.models.resnet import Backbone

# Each block's indices into the 20 convolutions, after the stem's 0: first, second, and the shortcut's if it has one.
_BLOCKS = ((1, 2, 0), (3, 4, 0), (5, 6, 7), (8, 9, 0), (10, 11, 12), (13, 14, 0), (15, 16, 17), (18, 19, 0))


class _FrozenResNet(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cells: Tensor, scales: Sequence[Tensor], biases: Sequence[Tensor], *weights: Tensor
    ) -> Tensor:
        folded = [
            torch.mul(weight, scale, out=cells.new_empty(weight.shape))
            for weight, scale in zip(weights, scales, strict=True)
        ]
        x, argmax = compute_stem(cells, folded[0], biases[0])
        x_mask, activations = None, []  # `argmax` holds the stem's ReLU mask
        for first, second, downsample in _BLOCKS:
            hidden, hidden_mask = convolve(x, folded[first], biases[first], 2 if downsample else 1)
            if any(ctx.needs_input_grad):
                activations += [x, x_mask, hidden, hidden_mask]
            bias = biases[second] + biases[downsample] if downsample else biases[second]
            shortcut = Shortcut(x, folded[downsample] if downsample else None)
            x, x_mask = convolve(hidden, folded[second], bias, 1, shortcut)
        ctx.save_for_backward(cells, argmax, x, *activations)
        ctx.folded, ctx.scales = folded, scales
        return x.mean((0, 1), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, feature_gradient: Tensor) -> tuple[Tensor | None, ...]:
        cells, argmax, output, *activations = ctx.saved_tensors
        folded, gradients = ctx.folded, {}
        gradient = torch.where(output > 0, (feature_gradient / len(output) ** 2).to(output.dtype), 0)
        for index, (first, second, downsample) in reversed(list(enumerate(_BLOCKS))):
            x, x_mask, hidden, hidden_mask = activations[4 * index : 4 * index + 4]
            stride = 2 if downsample else 1
            hidden_gradient = compute_input_gradient(gradient, folded[second], 1, len(hidden), hidden_mask)
            gradients[second] = compute_weight_gradient(hidden, gradient, 3, 1)
            gradients[first] = compute_weight_gradient(x, hidden_gradient, 3, stride)
            if downsample:
                gradients[downsample] = compute_weight_gradient(x, gradient, 1, stride)
            shortcut = Shortcut(gradient, folded[downsample] if downsample else None)
            gradient = compute_input_gradient(hidden_gradient, folded[first], stride, len(x), x_mask, shortcut)
        gradients[0] = compute_stem_gradient(cells, gradient, argmax)
        return None, None, None, *(gradients[index].mul_(scale) for index, scale in enumerate(ctx.scales))


def compute_features(backbone: Backbone, cells: Tensor) -> Tensor:
    """Return float32 [N, 512], as `backbone` would, for the result of `stem.gather_cells`."""
    convolutions = [module for module in backbone.modules() if isinstance(module, nn.Conv2d)]
    norms = [module for module in backbone.modules() if isinstance(module, nn.BatchNorm2d)]
    # All 20 BatchNorm layers are folded at once, which takes 9 kernels and not 100.
    gain, shift, mean, variance = (
        torch.cat([getattr(norm, name) for norm in norms]) for name in ("weight", "bias", "running_mean", "running_var")
    )
    scale, sizes = gain * (variance + norms[0].eps).rsqrt(), [norm.num_features for norm in norms]
    stem, *others = (convolution.weight for convolution in convolutions)
    weights = [rearrange_stem_weight(stem), *(weight.permute(0, 2, 3, 1) for weight in others)]
    if not torch.is_grad_enabled():  # so that the function keeps no activations
        weights = [weight.detach() for weight in weights]
    return _FrozenResNet.apply(
        cells, scale[:, None, None, None].split(sizes), (shift - mean * scale).split(sizes), *weights
    )
