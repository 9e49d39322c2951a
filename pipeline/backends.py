"""Backends that decode a batch, given its index, on the host or with DALI. Both prefetch its records."""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.profiler import record_function

from pipeline.errors import UserError, format_option
from pipeline.pack.reader import PARALLEL_READS, Indices, Pack, Records
from pipeline.prefetch import Prefetcher
from pipeline.problem import PANELS, Pixels
from pipeline.sampler import EvalBatchSampler, TrainBatchSampler
from pipeline.transforms import Transform, transform_records

_MIN_PREFETCH_DEPTH, _MAX_PREFETCH_DEPTH = 2, 8  # in batches
_PREFETCH_BYTES = 2**27  # of decoded pixels


class BatchReader:
    """A callable from batch index to verified records of `pack`. `sampler` draws the batches from `indices`."""

    def __init__(self, pack: Pack, indices: Indices, sampler: TrainBatchSampler | EvalBatchSampler) -> None:
        self.pack, self.indices, self.sampler = pack, indices, sampler
        self._pool = ThreadPoolExecutor(PARALLEL_READS, "reader")  # starts no thread unless storage is slow

    def __call__(self, batch_index: int) -> Records:
        return self.pack.read_records(self.indices[self.sampler.get_positions(batch_index)], self._pool)

    def close(self) -> None:
        self._pool.shutdown()


class HostBackend:
    """Applies `transform` to the batches of `reader` on `threads` host threads, and copies them to `device`."""

    def __init__(self, reader: BatchReader, transform: Transform, threads: int, device: torch.device) -> None:
        self._reader = reader
        shape = (reader.sampler.microbatch_size, PANELS, transform.image_size, transform.image_size)
        free_buffers: deque[Pixels] = deque(maxlen=2)
        copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

        def load_cpu_batch(batch_index: int) -> torch.Tensor:
            try:  # page faults in a new buffer take a fifth of the time, so reuse those of released batches
                buffer = free_buffers.pop()
            except IndexError:
                buffer = np.empty(shape, np.uint8)
            records = reader(batch_index)
            pixels = buffer[: len(records.data)]
            weakref.finalize(pixels, free_buffers.append, buffer)
            return torch.from_numpy(transform_records(records, transform, pixels))

        def load_gpu_batch(batch_index: int) -> torch.Tensor:
            records = reader(batch_index)
            with torch.cuda.stream(copy_stream):
                pinned = torch.empty(shape, dtype=torch.uint8, pin_memory=True)[: len(records.data)]
                transform_records(records, transform, pinned.numpy())
                return pinned.to(device)  # blocks only this thread

        depth = max(min(_PREFETCH_BYTES // math.prod(shape), _MAX_PREFETCH_DEPTH), _MIN_PREFETCH_DEPTH, threads)
        self._prefetcher = Prefetcher(load_cpu_batch if copy_stream is None else load_gpu_batch, depth, threads)

    def get_panels(self, batch_index: int) -> torch.Tensor:
        """Return batch `batch_index` as uint8 [B, 16, S, S]."""
        with record_function("wait for the loader"):
            panels = self._prefetcher.get_item(batch_index)
        if panels.is_cuda:  # otherwise the next copy could reuse this memory while the consumer's kernels are queued
            panels.record_stream(torch.cuda.current_stream(panels.device))
        return panels

    def close(self) -> None:
        self._prefetcher.close()
        self._reader.close()


def _create_dali_error(cause: str) -> UserError:
    return UserError(
        f"{cause}. Pass {format_option('decode', 'host')} to decode without DALI, or check that exactly one DALI "
        "package is installed and that it supports the NVIDIA driver; `make gpu-check` tests both."
    )


@contextmanager
def _translate_dali_errors() -> Iterator[None]:
    try:
        yield
    except (ImportError, RuntimeError) as error:
        raise _create_dali_error(f"DALI cannot decode on this GPU ({str(error).strip()})") from None


class DaliBackend:
    """Applies `transform` to the batches of `reader` on GPU `gpu_index`, with `threads` DALI threads.

    With `gpu_index=None`, the host decompresses and the other operators run on the CPU. That is slow, and for tests.
    """

    def __init__(self, reader: BatchReader, transform: Transform, threads: int, gpu_index: int | None) -> None:
        with _translate_dali_errors():
            from pipeline.dali_graph import build_dali_pipeline, get_inflate_inputs  # DALI takes a second to import

        self._reader, self._transform = reader, transform
        self._device = torch.device("cpu") if gpu_index is None else torch.device("cuda", gpu_index)
        self._is_verified = False
        self._in_flight: deque[list[Any]] = deque()  # keeps the inputs alive while DALI reads them
        self._next_feed_index = 0
        pack, batch_size, inflate = reader.pack, reader.sampler.microbatch_size, gpu_index is not None

        def load_inputs(batch_index: int) -> list[Any]:
            if len(reader.sampler.get_positions(batch_index)):
                records = reader(batch_index)
            else:  # DALI rejects an empty batch, so pad it with one problem, which `get_panels` drops
                records = pack.read_records(pack.get_split_indices("all")[:1])
            return get_inflate_inputs(records) if inflate else [pack.decode_records(records)]

        self._prefetcher = Prefetcher(load_inputs, _MAX_PREFETCH_DEPTH)
        with _translate_dali_errors():
            self._pipeline = build_dali_pipeline(
                self._feed_inputs, transform, batch_size, inflate=inflate, device_id=gpu_index, threads=threads
            )

    def _feed_inputs(self) -> list[Any]:
        """Return the inputs of the next batch. DALI calls this inside `Pipeline.run`, ahead of the consumer."""
        self._in_flight.append(self._prefetcher.get_item(self._next_feed_index))
        self._next_feed_index += 1
        return self._in_flight[-1]

    def _run_pipeline(self) -> torch.Tensor:
        """Return a torch-owned copy of the next output. Freeing DALI's memory through DLPack would synchronize."""
        from nvidia.dali.plugin.pytorch import feed_ndarray

        with _translate_dali_errors():
            stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
            (batch,) = self._pipeline.run(stream)
        self._in_flight.popleft()
        source = batch.as_tensor()
        return feed_ndarray(source, torch.empty(source.shape(), dtype=torch.uint8, device=self._device), stream)

    def _verify_panels(self, actual: torch.Tensor, batch_index: int) -> None:
        """Compare `actual` with the host's output, because a failing inflate gives wrong pixels, never an error."""
        expected = torch.from_numpy(transform_records(self._reader(batch_index), self._transform))
        max_error = int((torch.maximum(actual, expected) - torch.minimum(actual, expected)).max())
        if max_error > (2 if self._transform.smooth else 0):  # the backends round filtered pixels differently
            location = self._reader.pack.location
            raise _create_dali_error(f"GPU and host decoding of {location} differ by up to {max_error} gray levels")

    def get_panels(self, batch_index: int) -> torch.Tensor:
        """Return batch `batch_index` as uint8 [B, 16, S, S]. The first nonempty batch is verified on the host."""
        if self._next_feed_index - len(self._in_flight) != batch_index:
            self._next_feed_index = batch_index
            for _ in range(len(self._in_flight)):  # drain the queue, because rebuilding a pipeline can leak GPU memory
                self._run_pipeline()
        with record_function("wait for the loader"):
            panels = self._run_pipeline()[: len(self._reader.sampler.get_positions(batch_index))]
        if not self._is_verified and len(panels):
            self._verify_panels(panels.cpu(), batch_index)
            self._is_verified = True
        return panels

    def close(self) -> None:
        del self._pipeline  # breaks a reference cycle that would hold GPU memory until the next garbage collection
        self._prefetcher.close()
        self._reader.close()
