"""Batch samplers. A rank's batch is a pure function of the seed and the batch index, which counts over all epochs."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import UserError, format_option


class BatchSpan(NamedTuple):
    """The slice that a batch occupies in its epoch's order. That order does not depend on the world size."""

    epoch: int
    start: int
    stop: int


@lru_cache(maxsize=2)
def compute_permutation(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Shuffle `range(count)` by `seed` and `epoch`. Unlike `Generator.permutation`, raw PCG64 is version-stable."""
    return np.argsort(np.random.PCG64((seed, epoch)).random_raw(count))


def get_swap_indices(microbatch_size: int) -> NDArray[np.int32]:
    """Pair problems 2i and 2i + 1 to exchange candidates. An even `microbatch_size` keeps each pair on one rank."""
    return np.arange(microbatch_size, dtype=np.int32) ^ 1


@dataclass(frozen=True)
class TrainBatchSampler:
    """Shuffles `count` problems, and splits each batch of `batch_size` into `world_size * accumulate` microbatches."""

    count: int  # each epoch drops a different `count % batch_size` problems
    batch_size: int
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    accumulate: int = 1
    paired: bool = False  # whether microbatch sizes must be even, for `get_swap_indices`

    def __post_init__(self) -> None:
        divisor, option = self.world_size * self.accumulate * (2 if self.paired else 1), format_option("batch_size")
        if self.batch_size % divisor:
            raise UserError(
                f"Cannot split a batch of {self.batch_size} into microbatches of {'even' if self.paired else 'equal'} "
                f"size for {self.world_size} process(es) and {self.accumulate} accumulation step(s). "
                f"Make {option} a multiple of {divisor}."
            )
        if self.count < self.batch_size:
            raise UserError(
                f"The training set has {self.count} problems, fewer than one batch of {self.batch_size}. "
                f"Lower {option}."
            )

    @property
    def microbatch_size(self) -> int:
        return self.batch_size // (self.world_size * self.accumulate)

    def __len__(self) -> int:
        return self.count // self.batch_size * self.accumulate

    def get_span(self, batch_index: int) -> BatchSpan:
        epoch, index_in_epoch = divmod(batch_index, len(self))
        start = (index_in_epoch * self.world_size + self.rank) * self.microbatch_size
        return BatchSpan(epoch, start, start + self.microbatch_size)

    def get_positions(self, batch_index: int) -> NDArray[np.int64]:
        """Return the positions, in `range(count)`, of the problems in this rank's microbatch `batch_index`."""
        epoch, start, stop = self.get_span(batch_index)
        return compute_permutation(self.count, self.seed, epoch)[start:stop]


@dataclass(frozen=True)
class EvalBatchSampler:
    """Assigns `count` problems, in order, round-robin to `world_size` ranks, which all get equally many batches.

    The last batches shrink so that none is empty, unless there are fewer problems than batches.
    """

    count: int
    batch_size: int
    rank: int = 0
    world_size: int = 1

    @property
    def microbatch_size(self) -> int:
        return -(-self.batch_size // self.world_size)

    def __len__(self) -> int:
        return -(-self.count // (self.microbatch_size * self.world_size))

    def _get_start(self, global_index: int) -> int:
        remaining_batches = len(self) * self.world_size - global_index
        max_start = max(self.count - remaining_batches, global_index)  # reserves a problem for each later batch
        return min(global_index * self.microbatch_size, max_start, self.count)

    def get_span(self, batch_index: int) -> BatchSpan:
        epoch, index_in_epoch = divmod(batch_index, len(self))
        global_index = index_in_epoch * self.world_size + self.rank
        return BatchSpan(epoch, self._get_start(global_index), self._get_start(global_index + 1))

    def get_positions(self, batch_index: int) -> NDArray[np.int64]:
        """Return the positions, in `range(count)`, of the problems in this rank's batch `batch_index`."""
        _, start, stop = self.get_span(batch_index)
        return np.arange(start, stop)
