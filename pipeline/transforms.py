"""The pixel transform of a batch, and its host implementation. `dali_graph.py` has the GPU implementation."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.pack.format import decompress_record
from pipeline.pack.reader import Records
from pipeline.problem import PANELS, Pixels
from pipeline.sampler import get_swap_indices

MAX_IMAGE_SIZE = 1024


@dataclass(frozen=True)
class Transform:
    panel_size: int  # P: the stored side length in pixels
    image_size: int  # S: the output side length
    negatives: int = 0  # how many of the last candidates paired problems exchange
    smooth: bool = False  # an antialiased linear filter instead of nearest neighbor


@lru_cache(maxsize=16)
def _get_nearest_indices(input_size: int, output_size: int, panel_count: int) -> NDArray[np.int64]:
    """Return the input row for each output row of `panel_count` vertically stacked panels."""
    return np.arange(panel_count * output_size) * input_size // output_size


@lru_cache(maxsize=16)
def _build_filter_matrix(input_size: int, output_size: int, panel_count: int) -> Any:
    """Return a sparse triangle filter over the rows of `panel_count` stacked panels, with edge replication."""
    from scipy import sparse

    radius = max(input_size / output_size, 1)
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    rows = np.arange(-math.ceil(radius), input_size + math.ceil(radius))
    weights = np.maximum(1 - np.abs(rows - centers[:, None]) / radius, 0)
    matrix = np.zeros((output_size, input_size), np.float32)
    np.add.at(matrix.T, rows.clip(0, input_size - 1), (weights / weights.sum(axis=1, keepdims=True)).T)
    return sparse.block_diag([sparse.csr_array(matrix)] * panel_count, format="csr")


def _resize_problem(panels: Pixels, transform: Transform, out: Pixels) -> None:
    """Resize `panels` [16, P, P] into `out` [16, S, S].

    Row copies run at memory bandwidth and pixel gathers do not, so columns are resized as rows of the transposed
    stack. At 96 px that takes half the time of a gather, and an eighth of the time of DALI on a CPU.
    """
    import cv2  # slow to import, and modifies the process environment

    sizes = input_size, output_size = transform.panel_size, transform.image_size
    stack, output_stack = panels.reshape(-1, input_size), out.reshape(-1, output_size)
    if output_size == input_size:
        output_stack[:] = stack
    elif transform.smooth:
        transposed = cv2.transpose(_build_filter_matrix(*sizes, PANELS) @ stack.astype(np.float32))
        cv2.transpose(cv2.convertScaleAbs(_build_filter_matrix(*sizes, 1) @ transposed), output_stack)
    elif output_size < input_size:
        transposed = cv2.transpose(stack.take(_get_nearest_indices(*sizes, PANELS), axis=0))
        cv2.transpose(transposed.take(_get_nearest_indices(*sizes, 1), axis=0), output_stack)
    else:  # the transposes dominate the cost, so they run before the rows are repeated
        widened = cv2.transpose(cv2.transpose(stack).take(_get_nearest_indices(*sizes, 1), axis=0))
        widened.take(_get_nearest_indices(*sizes, PANELS), axis=0, out=output_stack, mode="clip")


def resize_panels(pixels: Pixels, size: int, *, smooth: bool = False) -> Pixels:
    """Resize `pixels` [B, 16, P, P] to [B, 16, `size`, `size`], by nearest neighbor unless `smooth`."""
    out = np.empty((len(pixels), PANELS, size, size), np.uint8)
    for panels, output_panels in zip(pixels, out, strict=True):
        _resize_problem(panels, Transform(pixels.shape[-1], size, smooth=smooth), output_panels)
    return out


def transform_records(records: Records, transform: Transform, out: Pixels | None = None) -> Pixels:
    """Decode `records` and apply `transform`, into `out` [B, 16, S, S] or a new array."""
    if out is None:
        out = np.empty((len(records.data), PANELS, transform.image_size, transform.image_size), np.uint8)
    # Resize each problem directly after decoding it, while its pixels are in the CPU cache.
    for record, blocks, output_panels in zip(records.data, records.blocks.tolist(), out, strict=True):
        _resize_problem(decompress_record(record.data, blocks, transform.panel_size), transform, output_panels)
    if transform.negatives:
        negatives = out[:, PANELS - transform.negatives :]
        for index, paired_index in enumerate(get_swap_indices(len(out)).tolist()):
            if index < paired_index:
                negatives[index], negatives[paired_index] = negatives[paired_index], negatives[index].copy()
    return out
