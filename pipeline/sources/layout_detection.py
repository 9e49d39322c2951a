"""Detection of the memory layout of an image's 16 panels, and of panels that a wrong conversion has scrambled.

PGM's `image` has shape `[160, 160, 16]` but is stored panels-first, whereas a copy with that shape may be panels-last.
Shapes and names do not distinguish the two, and the wrong layout decodes to noise. Detection therefore uses smoothness:
adjacent pixels differ less than distant pixels, and less than corresponding pixels of adjacent panels.
"""

import math
import statistics
from collections.abc import Sequence
from enum import Enum

import numpy as np

from pipeline.errors import UserError
from pipeline.problem import PANELS, Pixels

_PGM_SIDE = 160
_DECISIVE_SMOOTHNESS = 1.5  # a log smoothness ratio above this needs no other evidence
_MIN_SMOOTH_SIDE = 64  # from this size, real panels are always smoother in the correct layout
_MIN_SUBSAMPLED_BYTES = 2**17
_CHUNK_BYTES = 509  # a prime, so that the sampled chunks cover all parts of the panels
_CONCLUSIVE_SCORE = 1.0  # far above any score that real problems give for the wrong layout


class Layout(Enum):
    """The memory layout of an image with shape `[S, S, 16]`."""

    PANELS_FIRST = "panels-first (as in DeepMind's PGM)"
    PANELS_LAST = "panels-last"


def _compute_distance(first: Pixels, second: Pixels) -> float:
    """Return the mean absolute difference of `first` and `second`, plus an epsilon so that it can be a divisor."""
    difference = np.maximum(first, second)
    difference -= np.minimum(first, second)
    return int(difference.sum(dtype=np.uint32)) / difference.size + 1e-3


def _compute_variation(flat: Pixels, stride: int) -> float:
    """Return the distance between bytes of `flat` that are `stride` apart. Sample every fifth chunk if it is large."""
    if len(flat) < _MIN_SUBSAMPLED_BYTES:
        return _compute_distance(flat[stride:], flat[:-stride])
    length = (len(flat) - stride) // _CHUNK_BYTES * _CHUNK_BYTES
    first, second = (flat[start : start + length].reshape(-1, _CHUNK_BYTES)[::5] for start in (0, stride))
    return _compute_distance(first, second)


def _compute_variation_growth(flat: Pixels, stride: int) -> float:
    """Return the log growth of variation over multiples of `stride`. It grows along a row, but not across panels."""
    single, double, triple = (_compute_variation(flat, multiple * stride) for multiple in (1, 2, 3))
    return math.log(double * triple / single**2)


def _compute_border_deviation(panels: Pixels) -> float:
    """Return the log deviation of the borders of `panels`. It matters most in small images, which are not smooth."""
    borders = np.concatenate([panels[:, 0], panels[:, -1], panels[:, :, 0], panels[:, :, -1]], axis=1)
    return math.log(np.abs(borders - borders.mean(axis=0)).mean() + 2)


def _view_as_panels(pixels: Pixels, layout: Layout) -> Pixels:
    side = pixels.shape[1]
    if layout is Layout.PANELS_FIRST:
        return pixels.reshape(PANELS, side, side)
    return pixels.reshape(side, side, PANELS).transpose(2, 0, 1)


def _is_clearly_smooth(panels: Pixels) -> bool:
    """Test a quarter of up to three `panels`. This fast path skips the full tests for nearly every valid problem."""
    flat, side = panels.reshape(-1), panels.shape[1]
    area = side * side
    for panel_index in (0, 4, 7):
        start, end = panel_index * area + area // 4, panel_index * area + area // 2
        sample = flat[start:end]
        next_column, third_column, far_column, next_row, next_panel = [
            np.count_nonzero(sample != flat[start + stride : end + stride]) for stride in (1, 3, PANELS, side, area)
        ]
        if 1.3 * next_column < min(third_column, far_column, next_panel) and 1.3 * next_row < far_column:
            return True
    return False


def _compute_layout_score(pixels: Pixels) -> float:
    """Return a sum of log ratios that is positive if `pixels` are panels-first and negative if they are panels-last."""
    flat, side = pixels.reshape(-1), pixels.shape[1]
    # The variation to the next column, row and panel, assuming panels-first and panels-last.
    first = [_compute_variation(flat, stride) for stride in (1, side, side * side)]
    last = [_compute_variation(flat, stride) for stride in (PANELS, PANELS * side, 1)]
    smoothness = math.log(sum(last[:2]) / sum(first[:2]))
    if abs(smoothness) > _DECISIVE_SMOOTHNESS:
        return smoothness
    first_border, last_border = (_compute_border_deviation(_view_as_panels(pixels, layout)) for layout in Layout)
    score = math.log(math.prod(last) / math.prod(first)) + last_border - first_border
    score += _compute_variation_growth(flat, 1) - _compute_variation_growth(flat, PANELS)
    if side >= _MIN_SMOOTH_SIDE and score * smoothness <= 0:  # the signs never disagree for a real problem
        return 0.0
    return score


def _is_transposed_pgm(panels: Pixels) -> bool:
    """Detect `panels` that are one-pixel shifts of each other, with rows that repeat 16 times, even after resizing."""
    flat, side = panels.reshape(-1), panels.shape[1]
    next_panel = _compute_variation(flat, side * side)
    if next_panel > 0.6 * _compute_variation(flat, 3 * side * side):
        return False
    periods = {max(round(multiple * side / PANELS), 2) for multiple in (1, 2, 3, 4)}
    adjacent = {stride: _compute_variation(flat, stride) for stride in (1, side)}  # `image.T` swaps rows and columns
    is_periodic = any(
        _compute_variation(flat, stride * period) < 0.8 * adjacent[stride] for stride in adjacent for period in periods
    )
    return is_periodic and next_panel < 0.6 * min(adjacent.values())


def _is_reshaped_panels_last(panels: Pixels) -> bool:
    restored = _view_as_panels(panels, Layout.PANELS_LAST)
    return _compute_layout_score(panels) < -_CONCLUSIVE_SCORE and _is_clearly_smooth(np.ascontiguousarray(restored))


def _compute_boundary_ratio(pixels: Pixels) -> float:
    """Return the distance across the boundaries of 16-byte groups of `pixels`, relative to that inside a group."""
    groups = pixels.reshape(-1, PANELS)
    interior = max(_compute_distance(groups[:, index], groups[:, index + 1]) for index in (0, 7, 14))
    starts = np.arange(1, len(groups))
    starts = starts[starts * PANELS % len(pixels) != 0]  # a discontinuity is expected at the end of a row
    return _compute_distance(groups[starts - 1, -1], groups[starts, 0]) / interior if len(starts) else 1.0


def _create_scrambled_error(cause: str) -> UserError:
    # Not an `InvalidProblemError`: skipping the detected files would still pack the undetected ones.
    return UserError(
        f"the panels in 'image' are scrambled: {cause}. Use the original files, or convert them again: use "
        "image.reshape(16, 160, 160) for PGM, and transpose only an image that is stored panels-last."
    )


def is_layout_conclusive(pixels: Pixels) -> bool:
    """Return whether `pixels` alone determine the layout of their source."""
    length = len(pixels)
    return length == PANELS or (length == _PGM_SIDE and abs(_compute_layout_score(pixels)) > _CONCLUSIVE_SCORE)


def detect_layout(images: Sequence[Pixels]) -> Layout | None:
    """Return the layout of those `images` that have shape `[S, S, 16]`, or None if it is ambiguous."""
    images = [pixels for pixels in images if len(pixels) != PANELS]
    if not images:
        return None
    score, side = statistics.fmean(map(_compute_layout_score, images)), len(images[0])
    if abs(score) < max(0.08, 6 / side / math.sqrt(len(images))):  # random pixels score within this bound
        return None
    if score < 0:
        return Layout.PANELS_LAST
    # One real image may have an edge at every 16th column, but the median of many images does not.
    if side != _PGM_SIDE and statistics.median(map(_compute_boundary_ratio, images)) > (2.2 if len(images) >= 8 else 7):
        raise _create_scrambled_error("PGM's image was resized as 16 channels before it was reshaped")
    return Layout.PANELS_FIRST


def _resolve_layout(pixels: Pixels, source_layout: Layout | None) -> Layout:
    if source_layout:
        score = _compute_layout_score(pixels)
        file_layout = Layout.PANELS_FIRST if score > 0 else Layout.PANELS_LAST
        if file_layout is not source_layout and abs(score) > _CONCLUSIVE_SCORE:
            raise UserError(
                f"array 'image' is stored {file_layout.value}, but the source's first files are {source_layout.value}. "
                "Move each layout into a separate directory, and pass both directories as sources."
            )
        return source_layout
    if layout := detect_layout([pixels]):
        return layout
    if len(pixels) == _PGM_SIDE or pixels.min() == pixels.max():
        return Layout.PANELS_FIRST
    raise UserError(
        f"cannot detect whether array 'image' with shape {pixels.shape} is stored panels-first or panels-last. "
        f"Save it with shape {(PANELS, *pixels.shape[:2])}."
    )


def to_panels_first(pixels: Pixels, source_layout: Layout | None) -> Pixels:
    """Convert contiguous `pixels`, `[16, S, S]` or `[S, S, 16]` in `source_layout` if known, to `[16, S, S]`."""
    is_panels_first = len(pixels) == PANELS
    expected_layout = Layout.PANELS_FIRST if is_panels_first else source_layout
    if expected_layout:
        panels = np.ascontiguousarray(_view_as_panels(pixels, expected_layout))
        if _is_clearly_smooth(panels):
            return panels
    if not is_panels_first:
        panels = np.ascontiguousarray(_view_as_panels(pixels, _resolve_layout(pixels, source_layout)))
    if _is_transposed_pgm(panels):
        raise _create_scrambled_error("PGM's image was transposed instead of reshaped")
    if is_panels_first and _is_reshaped_panels_last(panels):
        raise _create_scrambled_error("a panels-last image was reshaped instead of transposed")
    return panels
