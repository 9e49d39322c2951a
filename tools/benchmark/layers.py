"""Benchmarks of each layer of NCD's ResNet-18, on the fused kernels and on cuDNN."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from ncd.models.fused import find_hardware_obstacle
from ncd.runtime.precision import DTYPES, get_fastest_precision
from pipeline.console import log_message
from tools.benchmark.case import BenchmarkCase, Row

LayerPair = tuple[str, Callable[[], object], Callable[[], object]]  # the row title, the fused call and the cuDNN call


def _to_channels_last(activations: Tensor) -> Tensor:
    """Convert `activations` from `[H, W, N, C]` to cuDNN's `[N, C, H, W]`."""
    return activations.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _run_cudnn_backward(gradient: Tensor, inputs: Tensor, weight: Tensor, *, for_weight: bool) -> Tensor:
    """Return a 3x3 convolution's weight gradient if `for_weight`, otherwise its input gradient."""
    geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1  # stride, padding, dilation, transposed, output padding, groups
    output_mask = [not for_weight, for_weight, False]
    return torch.ops.aten.convolution_backward(gradient, inputs, weight, None, *geometry, output_mask)[for_weight]


def _create_stem_pairs(randn: Callable[..., Tensor], image_count: int, size: int) -> Iterator[LayerPair]:
    from ncd.models.fused.stem import compute_stem, compute_stem_gradient, rearrange_stem_weight

    cells = randn(image_count, size // 2 + 3, size // 2 + 3, 16)
    images = _to_channels_last(randn(size, size, image_count, 3))
    weight, bias = randn(64, 7, 7, 3).permute(0, 3, 1, 2).requires_grad_(), randn(64)
    run_fused = partial(compute_stem, cells, rearrange_stem_weight(weight.detach()), bias.float())

    def run_cudnn() -> Tensor:
        return F.max_pool2d(F.conv2d(images, weight, bias, 2, 3), 3, 2, 1).relu_()

    yield "stem, forward", run_fused, run_cudnn
    gradient, argmax = run_fused()
    run_backward = partial(torch.autograd.grad, run_cudnn(), weight, _to_channels_last(gradient), retain_graph=True)
    yield "stem, weight gradient", partial(compute_stem_gradient, cells, gradient, argmax), run_backward


def _create_conv_pairs(randn: Callable[..., Tensor], image_count: int, size: int, channels: int) -> Iterator[LayerPair]:
    """Yield the passes of a 3x3 convolution with a shortcut. cuDNN's input gradient omits the shortcut and the ReLU."""
    from ncd.models.fused.convolution import Shortcut, compute_input_gradient, convolve
    from ncd.models.fused.weight_gradient import compute_weight_gradient

    inputs, shortcut, gradient = (randn(size, size, image_count, channels).relu_() for _ in range(3))
    weight, bias = randn(channels, 3, 3, channels), randn(channels)
    cudnn_inputs, cudnn_shortcut, cudnn_gradient = map(_to_channels_last, (inputs, shortcut, gradient))
    cudnn_weight = weight.permute(0, 3, 1, 2)
    run_forward = partial(convolve, inputs, weight, bias.float(), 1, Shortcut(shortcut))
    cudnn_arguments = cudnn_inputs, cudnn_weight, cudnn_shortcut, 1.0, bias, [1, 1], [1, 1], [1, 1], 1
    yield f"{channels} channels, forward", run_forward, partial(torch.cudnn_convolution_add_relu, *cudnn_arguments)

    run_cudnn = partial(_run_cudnn_backward, cudnn_gradient, cudnn_inputs, cudnn_weight)
    run_fused = partial(compute_input_gradient, gradient, weight, 1, size, run_forward()[1], Shortcut(shortcut))
    yield f"{channels} channels, input gradient", run_fused, partial(run_cudnn, for_weight=False)
    run_fused = partial(compute_weight_gradient, inputs, gradient, 3, 1)
    yield f"{channels} channels, weight gradient", run_fused, partial(run_cudnn, for_weight=True)


def measure_layers(case: BenchmarkCase) -> Iterator[Row]:
    """Compare each layer's fused kernels with cuDNN, at the sizes of `case`."""
    settings, precision = case.resolve_ncd_recipe().settings, get_fastest_precision(case.device)
    if obstacle := find_hardware_obstacle(case.device, precision):
        log_message(f"Skipping the layers part, because the fused kernels cannot run: {obstacle}.")
        return
    image_count = settings.batch_size * (20 if settings["columns"] else 10)
    timer = replace(case.timer, seconds=case.timer.seconds / 25)  # a layer takes about 1/25 of a step
    randn = partial(torch.randn, dtype=DTYPES[precision], device=case.device)

    def run_batch(run_layer: Callable[[], object]) -> int:
        run_layer()
        return settings.batch_size

    groups = [_create_stem_pairs(randn, image_count, settings.image_size)]
    for channels in (64, 128, 256, 512):
        groups.append(_create_conv_pairs(randn, image_count, math.ceil(settings.image_size * 16 / channels), channels))
    for title, run_fused, run_cudnn in chain(*groups):
        rates = timer.measure_rates({"ours": partial(run_batch, run_fused), "cuDNN": partial(run_batch, run_cudnn)})
        yield case.create_row(title, "per_second", rates, settings, panels="random", precision=precision)
