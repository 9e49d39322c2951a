"""Loads and stores that the kernels share: tiles through tensor descriptors, partial sums, and ReLU masks as bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

MAX_TILE_IMAGES = 256


def describe_tiles(activations: Tensor | None, images: int, channels: int) -> TensorDescriptor | None:
    """Describe [H, W, N, C] for `load_tile` and `store_tile`. Out of bounds, loads give 0 and stores are dropped."""
    return None if activations is None else TensorDescriptor.from_tensor(activations, [1, 1, images, channels])


def describe_weight(weight: Tensor | None, rows: int, columns: int) -> TensorDescriptor | None:
    """Describe a weight as the matrix [C_out, taps * C_in]."""
    return None if weight is None else TensorDescriptor.from_tensor(weight.flatten(1), [rows, columns])


def allocate_relu_mask(activations: Tensor) -> Tensor:
    """Allocate one bit for each element. N is padded to whole tiles, so that no access needs a bounds check."""
    side, _, image_count, channels = activations.shape
    padded_count = triton.cdiv(image_count, MAX_TILE_IMAGES) * MAX_TILE_IMAGES
    return activations.new_empty(side, side, padded_count, channels // 16, dtype=torch.int16)


@triton.jit
def load_tile(
    tiles: tl.tensor_descriptor, y: tl.tensor, x: tl.tensor, image: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    tile = tiles.load([y, x, image, channel])
    return tile.reshape(tile.shape[2], tile.shape[3])


@triton.jit
def store_tile(
    tiles: tl.tensor_descriptor, y: tl.tensor, x: tl.tensor, image: tl.tensor, channel: tl.tensor, tile: tl.tensor
) -> None:
    tiles.store([y, x, image, channel], tile.to(tiles.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))


@triton.jit
def get_block_pointers(
    matrix: tl.tensor, width: tl.constexpr, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    return matrix + (row + tl.arange(0, ROWS))[:, None] * width + column + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def store_block(matrix: tl.tensor, width: tl.constexpr, row: tl.tensor, column: tl.tensor, block: tl.tensor) -> None:
    """Store without a descriptor, whose staging buffer would add to the main loop's shared memory."""
    tl.store(get_block_pointers(matrix, width, row, column, block.shape[0], block.shape[1]), block)


@triton.jit
def _get_mask_bits() -> tl.tensor:
    """Return each channel's bit, with 64 channels viewed as [8, 4, 2].

    A thread of the accumulator holds one index of the middle axis, so packing along the others needs no shuffle.
    """
    return 1 << (tl.arange(0, 8)[None, None, :, None, None] * 2 + tl.arange(0, 2)[None, None, None, None, :])


@triton.jit
def pack_relu_mask(tile: tl.tensor) -> tl.tensor:
    """[images, channels] to int16 [images, channels / 16], with a bit set for each positive element."""
    bits = tl.where(tile.reshape(tile.shape[0], tile.shape[1] // 64, 8, 4, 2) > 0, _get_mask_bits(), 0)
    return tl.sum(tl.sum(bits, 4), 2).reshape(tile.shape[0], tile.shape[1] // 16).to(tl.int16)


@triton.jit
def apply_relu_mask(tile: tl.tensor, mask: tl.tensor) -> tl.tensor:
    groups: tl.constexpr = tile.shape[1] // 64
    is_positive = (mask.to(tl.int32).reshape(tile.shape[0], groups, 1, 4, 1) & _get_mask_bits()) != 0
    return tl.where(is_positive, tile.reshape(tile.shape[0], groups, 8, 4, 2), 0.0).reshape(
        tile.shape[0], tile.shape[1]
    )


@triton.jit
def apply_relu(tile: tl.tensor) -> tl.tensor:
    return tl.maximum(tile, 0.0, propagate_nan=tl.PropagateNan.ALL)
