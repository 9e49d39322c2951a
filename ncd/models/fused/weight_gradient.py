"""The gradient of a convolution's weight. Its partial sums are added in a fixed order, so it is deterministic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ncd.models.fused.tiles import describe_tiles, load_tile, store_block
from ncd.models.fused.tuning import TileConfig, launch_tuned

_CONFIGS = tuple(TileConfig(64, 128, 4, 3, programs) for programs in (264, 528, 1056))
_WIDE_CONFIGS = tuple(TileConfig(64, 256, 8, 4, programs) for programs in (132, 264, 528))
_ROW_CONFIGS = (TileConfig(32, 64, 4, 3, 396), TileConfig(32, 64, 4, 4, 264))
_TILE_OUTPUT_CHANNELS = 128


@triton.jit(do_not_specialize=["image_blocks", "source_side", "side"])
def _tap_gradient_kernel(
    source: tl.tensor_descriptor,
    gradient: tl.tensor_descriptor,
    partial_sums: tl.tensor,
    image_blocks: tl.tensor,
    source_side: tl.tensor,
    side: tl.tensor,
    SOURCE_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """Sum one block of one tap over a part of the images, at the positions where that tap is not in the padding."""
    ROWS: tl.constexpr = gradient.block_shape[3]
    COLUMNS: tl.constexpr = source.block_shape[3]
    split, split_count = tl.program_id(1), tl.num_programs(1)
    source_channel = tl.program_id(0) % (SOURCE_CHANNELS // COLUMNS) * COLUMNS
    channel = tl.program_id(0) // (SOURCE_CHANNELS // COLUMNS) % (CHANNELS // ROWS) * ROWS
    tap = tl.program_id(0) // (SOURCE_CHANNELS // COLUMNS * (CHANNELS // ROWS))
    shift_y, shift_x = tap // KERNEL_SIZE - KERNEL_SIZE // 2, tap % KERNEL_SIZE - KERNEL_SIZE // 2
    first_y, first_x = (shift_y < 0).to(tl.int32), (shift_x < 0).to(tl.int32)
    height = tl.minimum(side, (source_side - 1 - shift_y + STRIDE) // STRIDE) - first_y
    width = tl.minimum(side, (source_side - 1 - shift_x + STRIDE) // STRIDE) - first_x
    area = height * width
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(image_blocks * area * split // split_count, image_blocks * area * (split + 1) // split_count):
        image, y, x = step // area * source.block_shape[2], first_y + step % area // width, first_x + step % width
        tile = load_tile(source, y * STRIDE + shift_y, x * STRIDE + shift_x, image, source_channel)
        total = tl.dot(load_tile(gradient, y, x, image, channel).T, tile, total)
    row, column = split * CHANNELS + channel, tap * SOURCE_CHANNELS + source_channel
    store_block(partial_sums, KERNEL_SIZE * KERNEL_SIZE * SOURCE_CHANNELS, row, column, total)


@triton.jit(do_not_specialize=["image_blocks", "side"])
def _row_gradient_kernel(
    source: tl.tensor_descriptor,
    gradient: tl.tensor_descriptor,
    partial_sums: tl.tensor,
    image_blocks: tl.tensor,
    side: tl.tensor,
) -> None:
    """Sum the three taps of one kernel row, at 64 channels and stride 1. Two positions a step share their loads."""
    tap_y, split, split_count = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    width = (side + 1) // 2
    area = side * width
    left, center, right = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)
    for step in range(image_blocks * area * split // split_count, image_blocks * area * (split + 1) // split_count):
        image, y, x = step // area * source.block_shape[2], step % area // width, step % width * 2
        first, second = load_tile(gradient, y, x, image, 0).T, load_tile(gradient, y, x + 1, image, 0).T
        source_y = y + tap_y - 1
        tile_0, tile_1 = load_tile(source, source_y, x - 1, image, 0), load_tile(source, source_y, x, image, 0)
        tile_2, tile_3 = load_tile(source, source_y, x + 1, image, 0), load_tile(source, source_y, x + 2, image, 0)
        left = tl.dot(second, tile_1, tl.dot(first, tile_0, left))
        center = tl.dot(second, tile_2, tl.dot(first, tile_1, center))
        right = tl.dot(second, tile_3, tl.dot(first, tile_2, right))
    store_block(partial_sums, 9 * 64, split * 64, tap_y * 3 * 64, left)
    store_block(partial_sums, 9 * 64, split * 64, tap_y * 3 * 64 + 64, center)
    store_block(partial_sums, 9 * 64, split * 64, tap_y * 3 * 64 + 128, right)


def compute_weight_gradient(source: Tensor, gradient: Tensor, kernel_size: int, stride: int) -> Tensor:
    """Return float32 [C_out, kernel_size, kernel_size, C_in], from a convolution's input and its output's gradient."""
    (source_side, _, image_count, source_channels), (side, _, _, channels) = source.shape, gradient.shape
    by_row = channels == 64

    def launch_kernel(config: TileConfig) -> Tensor:
        rows, columns = min(channels, _TILE_OUTPUT_CHANNELS), min(source_channels, config.channels)
        block_count = 3 if by_row else kernel_size**2 * channels // rows * source_channels // columns
        image_blocks = triton.cdiv(image_count, config.images)
        split_count = max(min(config.programs // block_count, image_blocks * side), 1)
        shape = (split_count, channels, kernel_size, kernel_size, source_channels)
        partial_sums = source.new_empty(shape, dtype=torch.float32)
        sizes = (side,) if by_row else (source_side, side, source_channels, channels, kernel_size, stride)
        kernel[block_count, split_count](
            describe_tiles(source, config.images, columns),
            describe_tiles(gradient, config.images, rows),
            *(partial_sums, image_blocks, *sizes),
            **config.launch_options,
        )
        return partial_sums.sum(0)

    kernel = _row_gradient_kernel if by_row else _tap_gradient_kernel
    candidates = _ROW_CONFIGS if by_row else _CONFIGS + _WIDE_CONFIGS * (source_channels >= 256)
    return launch_tuned(kernel, launch_kernel, candidates, source, channels, kernel_size)
