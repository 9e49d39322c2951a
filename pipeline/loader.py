"""The data loader: batches of problems as torch tensors on the target device."""

import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from pipeline.augmentation import sample_augmentation
from pipeline.backends import BatchReader, DaliBackend, HostBackend
from pipeline.devices import get_default_device, to_device
from pipeline.errors import UserError, format_option
from pipeline.families import validate_augmentations
from pipeline.pack.format import bits_to_rules
from pipeline.pack.reader import Indices, Pack, open_pack
from pipeline.problem import CANDIDATES, PANELS
from pipeline.remote.url import PathOrUrl
from pipeline.sampler import EvalBatchSampler, TrainBatchSampler
from pipeline.selection import match_rule_columns, match_unannotated
from pipeline.transforms import MAX_IMAGE_SIZE, Transform
from pipeline.workers import get_core_count

MAX_GPU_BATCH = 65_535 // PANELS  # inflate launches a CUDA grid whose z dimension is the number of LZ4 blocks


class Batch(NamedTuple):
    """An unlabeled batch: its `targets` and `rules` are None."""

    panels: torch.Tensor  # uint8 [B, 16, S, S], on the device
    indices: torch.Tensor  # int64 [B], into the pack, on the host

    @property
    def targets(self) -> None:
        return None

    @property
    def rules(self) -> None:
        return None


class LabelledBatch(NamedTuple):
    """A batch with labels. `panels` and `indices` are as in `Batch`."""

    panels: torch.Tensor
    indices: torch.Tensor
    targets: torch.Tensor  # int64 [B], on the device: the correct candidate after augmentation, or -1 if unknown
    rules: torch.Tensor  # uint8 [B, rules, columns], on the device; all zero for a problem with no annotation


def _get_rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:  # under a launcher, before `init_process_group`
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _normalize_indices(indices: ArrayLike, pack: Pack) -> Indices:
    array = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise UserError(f"`indices` is {array.dtype} {array.shape}. Pass a 1-D sequence of integers or a boolean mask.")
    if array.dtype.kind == "b":
        if len(array) != len(pack):
            raise UserError(
                f"`indices` is a mask of length {len(array):,}, but {pack.location} has {len(pack):,} problems. "
                "Pass one element per problem."
            )
        return np.flatnonzero(array)
    if len(array) == len(pack) > 2 and array.min() >= 0 and array.max() <= 1:
        raise UserError("`indices` looks like an integer mask: it has a 0 or 1 for every problem. Convert it to bool.")
    if len(invalid := array[(array < 0) | (array >= len(pack))]):
        raise UserError(f"`indices` contains {invalid[0]}. Use indices from 0 to {len(pack) - 1} for {pack.location}.")
    return array.astype(np.int64)


def _validate_range(name: str, value: object, minimum: int, maximum: int) -> None:
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise UserError(f"{format_option(name)} is {value!r}. It must be an integer from {minimum} to {maximum}.")


def _select_decoder(decode: str | None, device: torch.device) -> str:
    if device.type not in ("cpu", "cuda"):
        raise UserError(f"`device` is {device}. It must be cpu or cuda.")
    if decode not in (None, "gpu", "host"):
        raise UserError(f"{format_option('decode')} is {decode!r}. It must be gpu or host.")
    if decode == "gpu" and device.type != "cuda":
        raise UserError(f"{format_option('decode', decode)} requires a GPU, but the device is {device}. Omit it.")
    return decode or ("gpu" if device.type == "cuda" else "host")


class Loader:
    """An iterable over this rank's batches. Each loop yields a new epoch, unless the position has just been set.

    Args:
        pack: An open pack, or its path or URL.
        split: "train" (the default), "val", "test" or "all".
        batch_size: Problems per step over all ranks. Each rank yields its part as `accumulate` microbatches.
        image_size: The output side length in pixels, up to 1024. Defaults to the pack's panel size.
        negatives: How many of the last candidates, 0 to 8, come from another problem. Incompatible with `labels`.
        labels: Whether batches include `targets` and `rules`.
        augment: Any of "shuffle-candidates", "flip", "swap-rows" and "transpose".
        seed: Determines the shuffle and the augmentation.
        smooth: Whether to resize with an antialiased linear filter instead of nearest neighbor.
        training: Whether to shuffle and drop the incomplete last batch, rather than yield every problem once, in
            order. Defaults to true for the train split and with `negatives`.
        rank: The index of this process. Defaults to the launcher's, under `torchrun` or Accelerate.
        world_size: The number of processes, likewise. With 1, this process gets every problem.
        accumulate: Gradient accumulation microbatches per training step.
        indices: Problems to load instead of a split: a list, range, array or tensor of indices, or a boolean mask.
        device: The device of the batches. Defaults to the GPU if there is one.
        decode: "gpu" (DALI, the default on a GPU) or "host". Both give the same batches.
        threads: Host decoding or DALI threads. Defaults to 1 for a CPU, and up to 4 for a GPU.
    """

    def __init__(
        self,
        pack: Pack | PathOrUrl,
        split: str | None = None,
        *,
        batch_size: int,
        image_size: int | None = None,
        negatives: int = 0,
        labels: bool = False,
        augment: Iterable[str] = (),
        seed: int = 0,
        smooth: bool = False,
        training: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        accumulate: int = 1,
        indices: ArrayLike | None = None,
        device: torch.device | str | None = None,
        decode: str | None = None,
        threads: int | None = None,
    ) -> None:
        self.pack = pack if isinstance(pack, Pack) else open_pack(pack)
        self.device = get_default_device() if device is None else torch.device(device)
        panel_size = self.pack.manifest.panel_size
        self.transform = Transform(panel_size, panel_size if image_size is None else image_size, negatives, smooth)
        self.labels, self.seed = labels, seed
        self.augment = validate_augmentations(augment, self.pack.family, labels=labels)
        launcher_rank, launcher_world_size = _get_rank_and_world_size()
        world_size = launcher_world_size if world_size is None else world_size
        if rank is None:
            rank = 0 if world_size == 1 else launcher_rank
        _validate_range("batch_size", batch_size, 1, 2**31)
        _validate_range("image_size", self.transform.image_size, 1, MAX_IMAGE_SIZE)
        _validate_range("negatives", negatives, 0, CANDIDATES)
        _validate_range("seed", seed, 0, 2**32 - 1)
        _validate_range("world_size", world_size, 1, 2**31)
        _validate_range("rank", rank, 0, world_size - 1)
        _validate_range("accumulate", accumulate, 1, batch_size)

        if indices is None:
            split = split or "train"
            self.indices = self.pack.get_split_indices(split)
        else:
            self.indices = _normalize_indices(indices, self.pack)
            if split == "train" and not np.isin(self.indices, self.pack.get_split_indices(split)).all():
                raise UserError("`indices` contains problems outside `split='train'`. Remove them, or omit `split`.")
        self.training = (split == "train" or negatives > 0) if training is None else training
        if negatives and not self.training:
            raise UserError(f"`negatives={negatives}` requires `training=True`. Set `negatives=0` to evaluate.")
        if negatives and labels:
            raise UserError(
                f"Cannot combine `negatives={negatives}` with `labels=True`: a negative can replace the correct "
                "candidate, which invalidates the label. Omit one of them."
            )
        self.batch_sampler = (
            TrainBatchSampler(len(self.indices), batch_size, seed, rank, world_size, accumulate, paired=negatives > 0)
            if self.training
            else EvalBatchSampler(len(self.indices), batch_size, rank, world_size)
        )

        self.decode = _select_decoder(decode, self.device)
        self._output_device: torch.device = self.device
        if self.device.type == "cuda" and self.device.index is None:  # the current CUDA device is thread-local
            self._output_device = torch.device("cuda", torch.cuda.current_device())
        self.decoder_gpu_index = self._output_device.index if self.decode == "gpu" else None
        if self.decode == "gpu" and self.batch_sampler.microbatch_size > MAX_GPU_BATCH:
            raise UserError(
                f"The microbatch size is {self.batch_sampler.microbatch_size}, but a GPU decodes at most "
                f"{MAX_GPU_BATCH} problems at once. Lower {format_option('batch_size')}."
            )
        self.pack.ensure_shards(self.indices)  # last, so that invalid arguments fail before any download
        self.threads = threads or (1 if self.device.type == "cpu" else min(get_core_count(), 4))
        self._batch_index, self._is_position_set = 0, False
        self._backend: HostBackend | DaliBackend | None = None
        self._backend_pid = 0

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_backend": None}

    @property
    def tick(self) -> int:
        """The index of the next batch, over all epochs. After it is set, a training loop continues from there."""
        return self._batch_index

    @tick.setter
    def tick(self, batch_index: int) -> None:
        _validate_range("tick", batch_index, 0, 2**63 - 1)
        self._batch_index, self._is_position_set = int(batch_index), True

    def state_dict(self) -> dict[str, int]:
        """Return the position, for a checkpoint."""
        return {"tick": self.tick}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Continue from the `state` that `state_dict` returned."""
        self.tick = state["tick"]

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop yield `epoch`: from its start, or from a position within it that has just been set."""
        _validate_range("epoch", epoch, 0, 2**31)
        if not (self._is_position_set and epoch * len(self) <= self.tick < (epoch + 1) * len(self)):
            self.tick = epoch * len(self)

    @property
    def sampler(self) -> Self:
        """The loader itself. Lightning, and loops written for `DistributedSampler`, call `sampler.set_epoch`."""
        return self

    def create_reader(self) -> BatchReader:
        """Return a new reader of this loader's batches as compressed records. The caller must close it."""
        return BatchReader(self.pack, self.indices, self.batch_sampler)

    def _create_backend(self) -> HostBackend | DaliBackend:
        if self.decoder_gpu_index is None:
            return HostBackend(self.create_reader(), self.transform, self.threads, self._output_device)
        return DaliBackend(self.create_reader(), self.transform, self.threads, self.decoder_gpu_index)

    def _load_panels(self) -> torch.Tensor:
        if torch.utils.data.get_worker_info() is not None:
            raise UserError(
                "A Loader cannot run in a DataLoader worker, because the worker's copy would repeat one epoch. Iterate "
                "over the Loader directly, which already prefetches, or pass the pack to the DataLoader."
            )
        if self._backend is None or self._backend_pid != os.getpid():  # threads do not survive a fork
            self._backend, self._backend_pid = self._create_backend(), os.getpid()
        try:
            return self._backend.get_panels(self._batch_index)
        except BaseException:
            self.close()  # discards the prefetched batches, so that the next call retries the read
            raise

    def _match_ordered_rows(self, indices: Indices) -> Any:
        """Return a mask over `indices` of the problems that may have a column rule that depends on the row order."""
        family = self.pack.family
        if not (family.column_rules and self.labels):
            return np.zeros(len(indices), bool)
        masks = [match_rule_columns(self.pack, indices, (relation,)) for relation in family.ordered_relations]
        return np.any([match_unannotated(self.pack, indices), *masks], axis=0)

    def take(self) -> Batch | LabelledBatch:
        """Return the batch at `tick` and increment `tick`, continuing across epoch boundaries."""
        if not len(self):
            raise UserError("Cannot take a batch: `indices` is empty. Pass at least one index.")
        panels, indices = self._load_panels(), self.indices[self.batch_sampler.get_positions(self._batch_index)]
        augmentation = None
        if self.augment:
            span = self.batch_sampler.get_span(self._batch_index)
            augmentation = sample_augmentation(self.augment, self.seed, span, self._match_ordered_rows(indices))
            panels = augmentation.transform_panels(panels)
        self._batch_index, self._is_position_set = self._batch_index + 1, False
        if not self.labels:
            return Batch(panels, torch.from_numpy(indices))
        targets = self.pack.targets[indices]
        if augmentation is not None:
            targets = augmentation.remap_targets(targets)
        rules = bits_to_rules(self.pack.get_rule_bits(indices), len(self.pack.family.rule_columns))
        device = panels.device
        return LabelledBatch(panels, torch.from_numpy(indices), to_device(targets, device), to_device(rules, device))

    def __iter__(self) -> Iterator[Batch | LabelledBatch]:
        """Yield one epoch. Each iterator has its own batch index, so a nested iteration does not affect it."""
        if not len(self):
            return
        start = self.tick if self.training and self._is_position_set else self.tick + -self.tick % len(self)
        stop = start - start % len(self) + len(self)
        for batch_index in range(start, stop):
            self._batch_index = batch_index
            yield self.take()
        self._batch_index = stop

    def close(self) -> None:
        if self._backend is not None and self._backend_pid == os.getpid():
            self._backend.close()
        self._backend = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
