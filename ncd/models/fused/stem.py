"""The 7x7 convolution, max pooling and ReLU as one kernel. The convolution's output never reaches memory.

The input is in space-to-depth form: a cell holds 2x2 pixels of 4 channels, of which the last is zero. The convolution
is then 4x4 cells with stride 1, and the four cells of a kernel row are 64 consecutive values, called a strip.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ncd.models.fused.tiles import apply_relu, describe_tiles, describe_weight, load_tile, store_block, store_tile
from ncd.models.fused.tuning import TileConfig, launch_tuned

_CONFIGS = (TileConfig(64, 64, 4, 2), TileConfig(32, 64, 4, 3))
_GRADIENT_CONFIGS = (TileConfig(16, 64, 4, 3, 264), TileConfig(32, 64, 4, 2, 264))
_GATHER_CELLS = 128


@triton.jit
def _gather_kernel(
    panels: tl.tensor,
    lines: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    cells: tl.tensor,
    line_count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    SIDE: tl.constexpr = SIZE // 2 + 3
    image = tl.program_id(0)
    cell, k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, 16)[None, :]
    channel = tl.minimum(k // 4, 2)
    y, x = cell // SIDE * 2 + k // 2 % 2 - 3, cell % SIDE * 2 + k % 2 - 3
    panel = image // line_count * 16 + tl.load(lines + image % line_count * 3 + channel)
    is_inside = (k < 12) & (y >= 0) & (y < SIZE) & (x >= 0) & (x < SIZE)
    pixel = tl.load(panels + panel * SIZE * SIZE + y * SIZE + x, is_inside, 0).to(tl.float32)
    value = tl.where(is_inside, pixel * tl.load(gain + channel) + tl.load(shift + channel), 0.0)
    tl.store(cells + image.to(tl.int64) * SIDE * SIDE * 16 + cell * 16 + k, value, cell < SIDE * SIDE)


def gather_cells(panels: Tensor, lines: Tensor, gain: Tensor, shift: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the normalized, padded image of each line of each problem, as [B * L, S / 2 + 3, S / 2 + 3, 16].

    Args:
        panels: uint8 [B, 16, S, S].
        lines: int64 [L, 3]: the panel of each channel.
        gain: [3], which multiplies each channel.
        shift: [3], which is then added.
        dtype: Of the result.
    """
    size = panels.shape[-1]
    side = size // 2 + 3
    cells = panels.new_empty(len(panels) * len(lines), side, side, 16, dtype=dtype)
    _gather_kernel[len(cells), triton.cdiv(side**2, _GATHER_CELLS)](
        panels.contiguous(),
        lines.contiguous(),
        gain,
        shift,
        cells,
        len(lines),
        size,
        _GATHER_CELLS,
        enable_fp_fusion=True,
    )
    return cells


def rearrange_stem_weight(weight: Tensor) -> Tensor:
    """[64, 3, 7, 7] to [64, 4, 4, 16], the kernel over cells."""
    return F.pad(weight, (0, 1, 0, 1, 0, 1)).reshape(64, 4, 4, 2, 4, 2).permute(0, 2, 4, 1, 3, 5).reshape(64, 4, 4, 16)


def _describe_strips(cells: Tensor, images: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(cells.flatten(2).transpose(0, 1), [1, images, 64])


@triton.jit
def _load_strip(strips: tl.tensor_descriptor, y: tl.tensor, x: tl.tensor, image: tl.tensor) -> tl.tensor:
    strip = strips.load([y, image, x * 16])
    return strip.reshape(strip.shape[1], 64)


@triton.jit
def _multiply_strips(weights: tl.tuple, strips: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    total = tl.dot(weights[0], strips[FIRST].T)
    for row in tl.static_range(1, 4):
        total = tl.dot(weights[row], strips[FIRST + row].T, total)
    return total


@triton.jit
def _tag_value(value: tl.tensor, code: tl.constexpr) -> tl.tensor:
    """Put `code` in the 4 lowest mantissa bits, so that one maximum gives both the value and its index."""
    return ((value.to(tl.int32, bitcast=True) & -16) | code).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["side"])
def _stem_kernel(
    strips: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    output: tl.tensor_descriptor,
    argmax: tl.tensor_descriptor,
    side: tl.tensor,
) -> None:
    """Compute one row of the pooled output. `argmax` is 4 * dx + dy within the window, or 15 where the ReLU is off."""
    y, image = tl.program_id(0), tl.program_id(1) * output.block_shape[2]
    # The maximum changes no value, but makes Triton keep the weights in registers.
    weights = (
        tl.maximum(weight.load([0, 0]), -float("inf")).to(weight.dtype),
        tl.maximum(weight.load([0, 64]), -float("inf")).to(weight.dtype),
        tl.maximum(weight.load([0, 128]), -float("inf")).to(weight.dtype),
        tl.maximum(weight.load([0, 192]), -float("inf")).to(weight.dtype),
    )
    bias_column = tl.load(bias + tl.arange(0, 64))[:, None]
    best = tl.full((64, output.block_shape[2]), -3e38, tl.float32)
    for x in range(2 * side):
        rows = (
            _load_strip(strips, 2 * y - 1, x, image),
            _load_strip(strips, 2 * y, x, image),
            _load_strip(strips, 2 * y + 1, x, image),
            _load_strip(strips, 2 * y + 2, x, image),
            _load_strip(strips, 2 * y + 3, x, image),
            _load_strip(strips, 2 * y + 4, x, image),
        )
        top = tl.where(y > 0, _tag_value(_multiply_strips(weights, rows, 0), 0), -3e38)
        middle = _tag_value(_multiply_strips(weights, rows, 1), 1)
        column = tl.maximum(tl.maximum(top, middle), _tag_value(_multiply_strips(weights, rows, 2), 2))
        best = tl.maximum(best, (column.to(tl.int32, bitcast=True) | (4 + x % 2 * 4)).to(tl.float32, bitcast=True))
        if x % 2 == 1:
            pooled = best + bias_column
            store_tile(output, y, x // 2, image, 0, apply_relu(pooled).T)
            store_tile(argmax, y, x // 2, image, 0, tl.where(pooled > 0, best.to(tl.int32, bitcast=True) & 15, 15).T)
            best = column  # an odd column is also the first of the next window


def compute_stem(cells: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the stem's output [S / 4, S / 4, N, 64], and the int8 `argmax` that its gradient needs."""
    image_count, side = len(cells), (cells.shape[1] - 3) // 2
    output = cells.new_empty(side, side, image_count, 64)
    argmax = torch.empty_like(output, dtype=torch.int8)

    def launch_kernel(config: TileConfig) -> None:
        _stem_kernel[side, triton.cdiv(image_count, config.images)](
            _describe_strips(cells, config.images),
            describe_weight(weight, 64, 64),
            bias,
            describe_tiles(output, config.images, 64),
            describe_tiles(argmax, config.images, 64),
            side,
            **config.launch_options,
        )

    launch_tuned(_stem_kernel, launch_kernel, _CONFIGS, output)
    return output, argmax


@triton.jit
def _load_window(
    gradient: tl.tensor_descriptor, argmax: tl.tensor_descriptor, y: tl.tensor, x: tl.tensor, image: tl.tensor
) -> tl.tuple:
    return load_tile(gradient, y, x, image, 0), load_tile(argmax, y, x, image, 0)


@triton.jit
def _route_gradient(window: tl.tuple, DY: tl.constexpr, DX: tl.constexpr) -> tl.tensor:
    """Return the gradient that a pooling window sends to its element (DY, DX)."""
    return tl.where(window[1] == 4 * DX + DY, window[0], tl.zeros_like(window[0]))


@triton.jit(do_not_specialize=["image_blocks", "side"])
def _stem_gradient_kernel(
    strips: tl.tensor_descriptor,
    gradient: tl.tensor_descriptor,
    argmax: tl.tensor_descriptor,
    partial_sums: tl.tensor,
    image_blocks: tl.tensor,
    side: tl.tensor,
) -> None:
    """Sum the weight's gradient over convolution rows 2y and 2y + 1, for a part of the images."""
    y, split, split_count = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row_0, row_1 = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)
    row_2, row_3 = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)
    for step in range(image_blocks * side * split // split_count, image_blocks * side * (split + 1) // split_count):
        image, x = step // side * gradient.block_shape[2], step % side
        window, right = _load_window(gradient, argmax, y, x, image), _load_window(gradient, argmax, y, x + 1, image)
        below = _load_window(gradient, argmax, y + 1, x, image)
        diagonal = _load_window(gradient, argmax, y + 1, x + 1, image)
        for dx in tl.static_range(2):
            upper = _route_gradient(window, 1, 1 + dx)
            lower = _route_gradient(window, 2, 1 + dx) + _route_gradient(below, 0, 1 + dx)
            if dx:
                upper += _route_gradient(right, 1, 0)
                lower += _route_gradient(right, 2, 0) + _route_gradient(diagonal, 0, 0)
            strip_0 = _load_strip(strips, 2 * y, 2 * x + dx, image)
            strip_1 = _load_strip(strips, 2 * y + 1, 2 * x + dx, image)
            strip_2 = _load_strip(strips, 2 * y + 2, 2 * x + dx, image)
            strip_3 = _load_strip(strips, 2 * y + 3, 2 * x + dx, image)
            strip_4 = _load_strip(strips, 2 * y + 4, 2 * x + dx, image)
            row_0 = tl.dot(lower.T, strip_1, tl.dot(upper.T, strip_0, row_0))
            row_1 = tl.dot(lower.T, strip_2, tl.dot(upper.T, strip_1, row_1))
            row_2 = tl.dot(lower.T, strip_3, tl.dot(upper.T, strip_2, row_2))
            row_3 = tl.dot(lower.T, strip_4, tl.dot(upper.T, strip_3, row_3))
    first_row = (split * side + y) * 64
    store_block(partial_sums, 256, first_row, 0, row_0)
    store_block(partial_sums, 256, first_row, 64, row_1)
    store_block(partial_sums, 256, first_row, 128, row_2)
    store_block(partial_sums, 256, first_row, 192, row_3)


def compute_stem_gradient(cells: Tensor, gradient: Tensor, argmax: Tensor) -> Tensor:
    """Return the float32 gradient of the rearranged weight, from the gradient of the stem's output."""
    side, _, image_count, _ = gradient.shape

    def launch_kernel(config: TileConfig) -> Tensor:
        image_blocks = triton.cdiv(image_count, config.images)
        split_count = max(min(config.programs // side, image_blocks), 1)
        partial_sums = cells.new_empty(side * split_count, 64, 4, 4, 16, dtype=torch.float32)
        _stem_gradient_kernel[side, split_count](
            _describe_strips(cells, config.images),
            describe_tiles(gradient, config.images, 64),
            describe_tiles(argmax, config.images, 64),
            *(partial_sums, image_blocks, side),
            **config.launch_options,
        )
        return partial_sums.sum(0)

    return launch_tuned(_stem_gradient_kernel, launch_kernel, _GRADIENT_CONFIGS, gradient)
