"""A 3x3 convolution with its bias, shortcut and ReLU, and the gradient of its input with the ReLU before it."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ncd.models.fused.tiles import (
    allocate_relu_mask,
    apply_relu,
    apply_relu_mask,
    describe_tiles,
    describe_weight,
    get_block_pointers,
    load_tile,
    pack_relu_mask,
    store_tile,
)
from ncd.models.fused.tuning import TileConfig, launch_tuned

_CONFIGS = {  # by the number of output channels
    64: (TileConfig(128, 64, 4, 3),),
    128: (TileConfig(128, 128, 4, 3), TileConfig(256, 128, 8, 4)),
    256: (TileConfig(128, 128, 4, 3), TileConfig(128, 256, 8, 4)),
    512: (TileConfig(128, 128, 4, 3), TileConfig(128, 256, 8, 4)),
}
_SLIDING_CONFIGS = (TileConfig(64, 64, 4, 2), TileConfig(128, 64, 8, 3))


class Shortcut(NamedTuple):
    """What is added to a convolution's result: `source` itself, or its 1x1 convolution with stride 2 by `weight`."""

    source: Tensor
    weight: Tensor | None = None


@triton.jit
def _get_tap_range(
    index: tl.tensor, source_side: tl.tensor, STRIDE: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tuple:
    """Along one axis, return the first tap, its source index, and the number of taps for the output at `index`."""
    if TRANSPOSED:
        source = tl.minimum((index + 1) // STRIDE, source_side - 1)
        tap = index + 1 - source * STRIDE
        count = tl.minimum((2 - tap + STRIDE) // STRIDE, source + 1)
    else:
        tap = tl.maximum(1 - index * STRIDE, 0)
        source = index * STRIDE - 1 + tap
        count = tl.minimum(3 - tap, source_side - source)
    return tap, source, count


@triton.jit
def _load_weight(
    weight: tl.tensor_descriptor,
    tap: tl.tensor,
    source_channel: tl.tensor,
    channel: tl.tensor,
    SOURCE_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Return a block [source channels, output channels] of one tap."""
    if TRANSPOSED:
        block = weight.load([source_channel, tap * CHANNELS + channel])
    else:
        block = weight.load([channel, tap * SOURCE_CHANNELS + source_channel]).T
    return block


@triton.jit(do_not_specialize=["source_side", "side", "mask_images"])
def _convolution_kernel(
    source: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    shortcut: tl.tensor_descriptor,
    shortcut_weight: tl.tensor_descriptor,
    bias: tl.tensor,
    output: tl.tensor_descriptor,
    relu_mask: tl.tensor,
    source_side: tl.tensor,
    side: tl.tensor,
    mask_images: tl.tensor,
    SOURCE_CHANNELS: tl.constexpr,
    SHORTCUT_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Compute one tile of the output. The forward pass writes `relu_mask`, and the transposed pass reads it."""
    TILE_IMAGES: tl.constexpr = output.block_shape[2]
    TILE_CHANNELS: tl.constexpr = output.block_shape[3]
    position = tl.program_id(0) // (CHANNELS // TILE_CHANNELS)
    channel = tl.program_id(0) % (CHANNELS // TILE_CHANNELS) * TILE_CHANNELS
    y, x, image = position // side, position % side, tl.program_id(1) * TILE_IMAGES
    first_tap_y, source_y, count_y = _get_tap_range(y, source_side, STRIDE, TRANSPOSED)
    first_tap_x, source_x, count_x = _get_tap_range(x, source_side, STRIDE, TRANSPOSED)
    if relu_mask is not None:
        mask_pointers = get_block_pointers(
            relu_mask, CHANNELS // 16, position * mask_images + image, channel // 16, TILE_IMAGES, TILE_CHANNELS // 16
        )
        if TRANSPOSED:
            mask = tl.load(mask_pointers)

    total = tl.zeros((TILE_IMAGES, TILE_CHANNELS), tl.float32)
    for step in range(count_y * count_x * (SOURCE_CHANNELS // 64)):
        k, tap_index = step % (SOURCE_CHANNELS // 64) * 64, step // (SOURCE_CHANNELS // 64)
        dy = (tap_index >= count_x).to(tl.int32) + (tap_index >= 2 * count_x).to(tl.int32)
        dx = tap_index - dy * count_x
        if TRANSPOSED:
            tile = load_tile(source, source_y - dy, source_x - dx, image, k)
            tap = (first_tap_y + dy * STRIDE) * 3 + first_tap_x + dx * STRIDE
        else:
            tile = load_tile(source, source_y + dy, source_x + dx, image, k)
            tap = (first_tap_y + dy) * 3 + first_tap_x + dx
        total = tl.dot(tile, _load_weight(weight, tap, k, channel, SOURCE_CHANNELS, CHANNELS, TRANSPOSED), total)

    if shortcut_weight is not None:
        if TRANSPOSED:  # only the positions that the stride keeps have a gradient
            shortcut_y, shortcut_x, depth = y // 2, x // 2, tl.where((y | x) % 2 == 0, SHORTCUT_CHANNELS, 0)
        else:
            shortcut_y, shortcut_x, depth = y * 2, x * 2, SHORTCUT_CHANNELS
        for k in range(0, depth, 64):
            block = _load_weight(shortcut_weight, 0, k, channel, SHORTCUT_CHANNELS, CHANNELS, TRANSPOSED)
            total = tl.dot(load_tile(shortcut, shortcut_y, shortcut_x, image, k), block, total)
    elif shortcut is not None:
        total += load_tile(shortcut, y, x, image, channel).to(tl.float32)

    if not TRANSPOSED:
        total = apply_relu(total + tl.load(bias + channel + tl.arange(0, TILE_CHANNELS))[None, :])
        tl.store(mask_pointers, pack_relu_mask(total))
    elif relu_mask is not None:
        total = apply_relu_mask(total, mask)
    store_tile(output, y, x, image, channel, total)


@triton.jit
def _multiply_column(tiles: tl.tuple, weights: tl.tuple, total: tl.tensor) -> tl.tensor:
    return tl.dot(tiles[2], weights[2], tl.dot(tiles[1], weights[1], tl.dot(tiles[0], weights[0], total)))


@triton.jit
def _load_weight_column(weight: tl.tensor_descriptor, X: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """Return the three taps of kernel column `X`, from the top. A transposed convolution mirrors the kernel."""
    top = _load_weight(weight, 8 - X if TRANSPOSED else X, 0, 0, 64, 64, TRANSPOSED)
    middle = _load_weight(weight, 5 - X if TRANSPOSED else 3 + X, 0, 0, 64, 64, TRANSPOSED)
    bottom = _load_weight(weight, 2 - X if TRANSPOSED else 6 + X, 0, 0, 64, 64, TRANSPOSED)
    return top, middle, bottom


@triton.jit(do_not_specialize=["side", "mask_images"])
def _sliding_kernel(
    source: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    shortcut: tl.tensor_descriptor,
    bias: tl.tensor,
    output: tl.tensor_descriptor,
    relu_mask: tl.tensor,
    side: tl.tensor,
    mask_images: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Compute one output row at 64 channels and stride 1, where `_convolution_kernel` is bound by its loads.

    All weights stay in shared memory, and each source tile contributes to three output tiles.
    """
    TILE_IMAGES: tl.constexpr = output.block_shape[2]
    y, image = tl.program_id(0), tl.program_id(1) * TILE_IMAGES
    left_taps = _load_weight_column(weight, 0, TRANSPOSED)
    center_taps = _load_weight_column(weight, 1, TRANSPOSED)
    right_taps = _load_weight_column(weight, 2, TRANSPOSED)
    if not TRANSPOSED:
        bias_row = tl.load(bias + tl.arange(0, 64))[None, :]
    # The tiles are negated, which makes Triton keep them in registers. The sums are negated back by a factor that it
    # cannot fold, since ptxas serializes all matrix products if an accumulator is merely renamed.
    one = (side > 0).to(tl.float32)
    previous, current = tl.zeros((TILE_IMAGES, 64), tl.float32), tl.zeros((TILE_IMAGES, 64), tl.float32)
    for x in range(side + 1):
        tiles = (
            -load_tile(source, y - 1, x, image, 0),
            -load_tile(source, y, x, image, 0),
            -load_tile(source, y + 1, x, image, 0),
        )
        if relu_mask is not None:
            mask_row = (y * side + tl.maximum(x - 1, 0)) * mask_images + image
            mask_pointers = get_block_pointers(relu_mask, 4, mask_row, 0, TILE_IMAGES, 4)
            if TRANSPOSED:
                mask = tl.load(mask_pointers)
        following = _multiply_column(tiles, left_taps, None)
        current = _multiply_column(tiles, center_taps, current)
        total = -_multiply_column(tiles, right_taps, previous)
        previous, current = current * one, following * one

        if shortcut is not None:
            total += load_tile(shortcut, y, x - 1, image, 0).to(tl.float32)
        if not TRANSPOSED:
            total = apply_relu(total + bias_row)
            tl.store(mask_pointers, pack_relu_mask(total), tl.full((TILE_IMAGES, 4), 0, tl.int32) < x)
        elif relu_mask is not None:
            total = apply_relu_mask(total, mask)
        store_tile(output, y, tl.where(x > 0, x - 1, side), image, 0, total)


def _launch_convolution(
    source: Tensor,
    weight: Tensor,
    stride: int,
    shortcut: Shortcut | None,
    bias: Tensor | None,
    output: Tensor,
    relu_mask: Tensor | None,
) -> None:
    """Without a `bias`, the convolution is transposed."""
    side, _, image_count, channels = output.shape
    transposed, source_channels = bias is None, source.shape[3]
    shortcut_source, shortcut_weight = shortcut or (None, None)
    shortcut_channels = 0 if shortcut_source is None else shortcut_source.shape[3]
    mask_images = 0 if relu_mask is None else relu_mask.shape[2]

    def launch_general_kernel(config: TileConfig) -> None:
        weight_block = (64, config.channels) if transposed else (config.channels, 64)
        _convolution_kernel[side**2 * channels // config.channels, triton.cdiv(image_count, config.images)](
            describe_tiles(source, config.images, 64),
            describe_weight(weight, *weight_block),
            describe_tiles(shortcut_source, config.images, config.channels if shortcut_weight is None else 64),
            describe_weight(shortcut_weight, *weight_block),
            bias,
            describe_tiles(output, config.images, config.channels),
            relu_mask,
            *(len(source), side, mask_images, source_channels, shortcut_channels, channels, stride, transposed),
            **config.launch_options,
        )

    def launch_sliding_kernel(config: TileConfig) -> None:
        _sliding_kernel[side, triton.cdiv(image_count, config.images)](
            describe_tiles(source, config.images, 64),
            describe_weight(weight, 64, 64),
            describe_tiles(shortcut_source, config.images, 64),
            bias,
            describe_tiles(output, config.images, 64),
            *(relu_mask, side, mask_images, transposed),
            **config.launch_options,
        )

    variant = (channels, shortcut_channels, transposed, relu_mask is None)
    if channels == source_channels == 64:
        launch_tuned(_sliding_kernel, launch_sliding_kernel, _SLIDING_CONFIGS, source, *variant)
    else:
        launch_tuned(_convolution_kernel, launch_general_kernel, _CONFIGS[channels], source, *variant)


def convolve(
    source: Tensor, weight: Tensor, bias: Tensor, stride: int, shortcut: Shortcut | None = None
) -> tuple[Tensor, Tensor]:
    """Return `relu(conv(source) + bias + shortcut)`, and its ReLU mask for `compute_input_gradient`."""
    side = triton.cdiv(len(source), stride)
    output = source.new_empty(side, side, source.shape[2], len(weight))
    relu_mask = allocate_relu_mask(output)
    _launch_convolution(source, weight, stride, shortcut, bias, output, relu_mask)
    return output, relu_mask


def compute_input_gradient(
    output_gradient: Tensor,
    weight: Tensor,
    stride: int,
    input_side: int,
    relu_mask: Tensor | None,
    shortcut: Shortcut | None = None,
) -> Tensor:
    """Return the gradient of a convolution's input, before the ReLU that produced that input.

    Args:
        output_gradient: The gradient of the convolution's output, before its own ReLU.
        weight: As in the forward pass.
        stride: As in the forward pass.
        input_side: The input's height and width.
        relu_mask: The mask that `convolve` returned with the input, or None to apply no mask.
        shortcut: The gradient of the block's output, if the input also feeds the block's shortcut.
    """
    gradient = output_gradient.new_empty(input_side, input_side, output_gradient.shape[2], weight.shape[3])
    _launch_convolution(output_gradient, weight, stride, shortcut, None, gradient, relu_mask)
    return gradient
