"""Segment panels into connected regions of uniform intensity. This step is fixed, and assumes no shape or layout."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from pipeline.problem import Pixels

CROP_SIZE = 14  # samples along the side of a region's crop
THUMBNAIL_SIZE = 20  # samples along the side of a panel's thumbnail
WHITE = 255
_MIN_BACKGROUND_INTENSITY = 251
_MIN_AREA_PIXELS = 4  # smaller regions are artifacts of slanted edges
_MAX_REGIONS_PER_PANEL = 64  # bounds the memory for any image
_CROP_MARGIN_PIXELS = 2.5  # so that a crop includes the region's outline
_CHUNK_SIZE = 32  # this many panels fit in the CPU cache

Array = NDArray[Any]


class Regions(NamedTuple):
    """The arrays that describe R regions. Lengths are fractions of the panel's side."""

    panel_index: Array  # [R]
    intensity: Array  # [R]
    center: Array  # [R, 2]
    extent: Array  # [R, 2]: the distance to the farthest pixel, and the square root of the area
    crop: Array  # [R, 2 * CROP_SIZE**2], scaled to the region: its mask, and how much darker each sample is


def _find_uniform_pixels(pixels: Pixels) -> NDArray[np.bool_]:
    """Return a mask of the pixels that are the top left corner of a uniform 2x2 block."""
    side, flat = pixels.shape[-1], pixels.reshape(-1)
    flat_mask, corners = np.zeros(len(flat), bool), flat[: -side - 1]
    flat_mask[: len(corners)] = (corners == flat[1:-side]) & (corners == flat[side:-1]) & (corners == flat[side + 1 :])
    mask = flat_mask.reshape(pixels.shape)
    mask[:, -1] = mask[:, :, -1] = False
    return mask


def _select_largest_regions(labels: Array, panel_index: Array, area: Array) -> Array:
    ordered: Array = labels[np.lexsort((-area[labels], panel_index[labels]))]
    rank = np.arange(len(ordered)) - np.searchsorted(panel_index[ordered], panel_index[ordered])
    return ordered[rank < _MAX_REGIONS_PER_PANEL]


def _get_crop_indices(panel_index: Array, center: Array, radius: Array, side: int) -> Array:
    """Return [R, CROP_SIZE**2]: a regular grid over each region, as indices into the flattened panels."""
    offsets = (2 * (np.arange(CROP_SIZE) + 0.5) / CROP_SIZE - 1) * (radius[:, None] + _CROP_MARGIN_PIXELS)
    x, y = (center.T[:, :, None] + offsets).clip(0, side - 1).astype(int)
    rows: Array = (panel_index[:, None] * side + y) * side
    return (rows[:, :, None] + x[:, None]).reshape(-1, CROP_SIZE**2)


def _extract_chunk(pixels: Pixels, panel_offset: int) -> Regions:
    side, uniform = pixels.shape[-1], _find_uniform_pixels(pixels)
    count, labels = cv2.connectedComponents(uniform.view(np.uint8).reshape(-1, side))

    # Statistics from the run-length encoding of the rows take a third of the time of OpenCV's per-pixel statistics.
    start, end = np.flatnonzero(np.diff(uniform.reshape(-1), prepend=False)).reshape(-1, 2).T
    run_label: Array = labels.take(start)
    length, half = end - start, (end - start - 1) / 2
    run_panel, y, x = np.unravel_index(start, pixels.shape)
    panel_index, intensity = np.zeros(count, int), np.zeros(count, np.uint8)
    panel_index[run_label], intensity[run_label] = run_panel, pixels.take(start)
    area = np.bincount(run_label, length, count)
    center_x, center_y = (np.bincount(run_label, length * middle, count) / area.clip(1) for middle in (x + half, y))
    squared_radius, farthest_x = np.zeros(count), np.abs(x + half - center_x[run_label]) + half
    np.maximum.at(squared_radius, run_label, farthest_x**2 + (y - center_y[run_label]) ** 2)

    at_border = np.bincount(run_label, (x == 0) | (y == 0) | (x + length == side - 1) | (y == side - 2), count) > 0
    is_background = at_border & (intensity >= _MIN_BACKGROUND_INTENSITY)
    selected = _select_largest_regions(np.flatnonzero((area >= _MIN_AREA_PIXELS) & ~is_background), panel_index, area)

    # A uniform pixel represents a 2x2 block, whose center is one pixel from that pixel's top left corner.
    center, radius = np.stack([center_x[selected], center_y[selected]], 1) + 1, np.sqrt(squared_radius[selected]) + 1
    crop_indices, fill = _get_crop_indices(panel_index[selected], center - 0.5, radius, side), intensity[selected, None]
    darkening = (fill - np.minimum(pixels.take(crop_indices), fill)) / fill.clip(1).astype(np.float32)
    return Regions(
        panel_index=panel_index[selected] + panel_offset,
        intensity=intensity[selected].astype(np.int64),
        center=(center / side).astype(np.float32),
        extent=(np.stack([radius, np.sqrt(area[selected])], 1) / side).astype(np.float32),
        crop=np.concatenate([labels.take(crop_indices) == selected[:, None], darkening], 1),
    )


def extract_regions(pixels: Pixels) -> Regions:
    """Return the regions of `pixels` [N, S, S], without the background: white that touches a panel's border."""
    chunks = [_extract_chunk(pixels[i : i + _CHUNK_SIZE], i) for i in range(0, len(pixels), _CHUNK_SIZE)]
    return Regions(*map(np.concatenate, zip(*chunks, strict=True)))


def compute_thumbnails(pixels: Pixels) -> Array:
    """Return [N, THUMBNAIL_SIZE**2] for `pixels` [N, S, S]: the fraction of each cell that is not white."""
    rows = pixels.reshape(-1, pixels.shape[-1])
    mask = cv2.threshold(rows, _MIN_BACKGROUND_INTENSITY - 1, WHITE, cv2.THRESH_BINARY_INV)[1]
    resized: Array = cv2.resize(mask, (THUMBNAIL_SIZE, THUMBNAIL_SIZE * len(pixels)), interpolation=cv2.INTER_AREA)
    return resized.reshape(len(pixels), -1).astype(np.float32) / WHITE
