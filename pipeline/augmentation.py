"""Label-preserving augmentation, as a pure function of the seed and a problem's position in its epoch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.devices import to_device
from pipeline.families import FLIP, SHUFFLE_CANDIDATES, SWAP_ROWS, TRANSPOSE
from pipeline.pack.format import NO_TARGET
from pipeline.problem import CANDIDATES, CONTEXT, PANELS
from pipeline.sampler import BatchSpan

_RANDOM_STREAM_ID = 2  # distinguishes this stream from the shuffle's, which is seeded by (seed, epoch)
_DRAWS_PER_PROBLEM = CANDIDATES + 4  # a sort key for each candidate, and four Bernoulli draws
_ROW_SWAP_INDICES = [3, 4, 5, 0, 1, 2, 6, 7]
_TRANSPOSE_INDICES = [0, 3, 6, 1, 4, 7, 2, 5]


class AugmentationParams(NamedTuple):
    """The sampled augmentation of each problem in a batch."""

    source_indices: NDArray[np.int64]  # [B, 16]: the input panel for each output panel
    horizontal_flips: NDArray[np.bool_]  # [B]: applies to all 16 panels
    vertical_flips: NDArray[np.bool_]  # [B]

    def remap_targets(self, targets: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return `targets` [B] as indices into the shuffled candidates. A missing label stays missing."""
        remapped = (self.source_indices[:, CONTEXT:] == CONTEXT + targets[:, None]).argmax(axis=1)
        return np.where(targets == NO_TARGET, NO_TARGET, remapped)

    def transform_panels(self, panels: torch.Tensor) -> torch.Tensor:
        """Permute and flip `panels` [B, 16, S, S] on their device, without a host synchronization."""
        # Contiguous copies are far faster than scatters, so sort by flip type, flip each slice, and undo the sort.
        flip_types = self.horizontal_flips + 2 * self.vertical_flips
        order = np.argsort(flip_types, kind="stable")
        source_indices = to_device((self.source_indices[order] + PANELS * order[:, None]).ravel(), panels.device)
        grouped = panels.flatten(0, 1).index_select(0, source_indices).view(panels.shape)
        if not flip_types.any():
            return grouped
        _, horizontal, vertical, both = grouped.split(np.bincount(flip_types, minlength=4).tolist())
        for group, axis in ((horizontal, -1), (vertical, -2), (both, -1), (both, -2)):
            group.copy_(group.flip(axis))
        return grouped.index_select(0, to_device(np.argsort(order), panels.device))


def sample_augmentation(
    names: Sequence[str], seed: int, span: BatchSpan, has_ordered_rows: NDArray[np.bool_]
) -> AugmentationParams:
    """Sample the augmentations `names` from `seed` for the problems in `span`.

    All but the candidate shuffle apply with probability 0.5. Rows are never swapped where `has_ordered_rows` [B].
    """
    problem_count = span.stop - span.start
    generator = np.random.PCG64((seed, span.epoch, _RANDOM_STREAM_ID)).advance(span.start * _DRAWS_PER_PROBLEM)
    draws = generator.random_raw((problem_count, _DRAWS_PER_PROBLEM))
    swapped, transposed, horizontal_flips, vertical_flips = (draws[:, CANDIDATES:] >= 2**63).T
    source_indices = np.tile(np.arange(PANELS), (problem_count, 1))
    if SHUFFLE_CANDIDATES in names:
        source_indices[:, CONTEXT:] = CONTEXT + np.argsort(draws[:, :CANDIDATES], axis=1)
    if SWAP_ROWS in names:
        source_indices[swapped & ~has_ordered_rows, :CONTEXT] = _ROW_SWAP_INDICES
    if TRANSPOSE in names:
        source_indices[transposed, :CONTEXT] = source_indices[transposed][:, _TRANSPOSE_INDICES]
    return AugmentationParams(source_indices, horizontal_flips & (FLIP in names), vertical_flips & (FLIP in names))
