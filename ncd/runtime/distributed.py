"""The process group: initialization, collectives on the host, and error handling across ranks."""

import atexit
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from ncd.runtime.launcher import exit_if_arguments_contain_secrets, get_cpu_thread_count, is_launched_by_accelerate
from pipeline.console import log_message
from pipeline.devices import get_default_device
from pipeline.errors import UserError
from pipeline.workers import set_parent_death_signal

_COLLECTIVE_TIMEOUT = timedelta(hours=12)  # one machine may be downloading a pack that the others have cached


class DistributedContext:
    """This process's rank and device. Every rank must call the collective methods, in the same order."""

    def __init__(self) -> None:
        exit_if_arguments_contain_secrets()
        self.rank, self.world_size, self.device = 0, 1, get_default_device()
        self._host_group: Any = None  # gloo, whose collectives do not synchronize with the GPU
        self._has_failed = False
        if is_launched_by_accelerate():  # its launcher forwards few signals
            set_parent_death_signal(signal.SIGTERM)
        if "LOCAL_RANK" in os.environ:
            self._init_process_group()
        if self.device.type == "cpu" and (threads := get_cpu_thread_count()):
            torch.set_num_threads(threads)
        self.is_main = self.rank == 0

    def _init_process_group(self) -> None:
        from accelerate import PartialState

        state = PartialState(cpu=self.device.type == "cpu")
        self.rank, self.world_size = state.process_index, state.num_processes
        if self.device.type == "cuda":
            self.device = state.device
        if self.world_size > 1:
            atexit.register(self._destroy_process_group)
            self._host_group = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)

    def _destroy_process_group(self) -> None:
        """Exit at once after an error: NCCL's shutdown would deadlock with ranks that are waiting in a collective."""
        if self._has_failed or hasattr(sys, "last_value"):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)
        if dist.is_initialized():
            dist.destroy_process_group()

    def all_gather_object[Value](self, value: Value) -> list[Value]:
        """Return every rank's `value`, in rank order."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None for _ in range(self.world_size)]
        dist.all_gather_object(values, value, self._host_group)
        return values

    def gather_first_message(self, message: str) -> str:
        """Return the non-empty `message` of the lowest rank that has one, or an empty string."""
        return next(filter(None, self.all_gather_object(message)), "")

    def run_on_main[Value](self, function: Callable[[], Value]) -> Value | None:
        """Call `function` on rank 0 only, under `sync_errors`. The other ranks wait, and return None."""
        with self.sync_errors():
            return function() if self.is_main else None

    def broadcast_from_main[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` on rank 0, and return its result on every rank.

        Within a `sync_errors` block, no code that can fail on only some ranks may precede this call.
        """
        values: list[Any] = [self.run_on_main(function)]
        if self.world_size > 1:
            dist.broadcast_object_list(values, 0, self._host_group)
        return values[0]

    def check_equal_across_ranks(self, subject: str, value: object, hint: str) -> None:
        """Stop all ranks, with a message of `subject` and `hint`, unless they have the same `value`."""
        values = self.all_gather_object(value)
        with self.sync_errors():
            if ranks := [rank for rank, rank_value in enumerate(values) if rank_value != values[0]]:
                raise UserError(f"{subject} differs between rank {ranks[0]} and rank 0. {hint}")

    def all_reduce_max(self, number: int) -> int:
        """Return the maximum of `number` over the ranks. It runs on the host, so it is cheap enough for every step."""
        if self.world_size == 1:
            return number
        value = torch.tensor(number)
        dist.all_reduce(value, dist.ReduceOp.MAX, self._host_group)
        return int(value)

    def synchronize_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def log_on_main(self, message: str) -> None:
        if self.is_main:
            log_message(message)

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Synchronize the ranks on exit. If any raised `UserError` or `OSError`, log it once and exit with status 1."""
        if self.world_size == 1:
            yield
            return
        message = ""
        try:
            yield
        except (UserError, OSError) as error:
            message = str(error)
        if first_message := self.gather_first_message(message):
            self.log_on_main(f"Error: {first_message}")
            self.all_gather_object(None)  # the launcher kills the other ranks once one exits
            raise SystemExit(1)

    @contextmanager
    def abort_on_rank_failure(self) -> Iterator[None]:
        """Wrap collective work, so that a rank that raises exits without waiting for the others."""
        self._has_failed = False
        try:
            yield
        except Exception as error:
            self._has_failed = True
            if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error)):
                raise UserError(
                    f"Rank {self.rank} cannot reach the other processes. If one has exited, its message or exit code "
                    f"gives the cause. Fix that, then run the same command again. This rank's error: {error}"
                ) from None
            raise


@cache
def get_distributed_context() -> DistributedContext:
    """Return the process's context. Only entry points call this; other functions take it as an argument."""
    return DistributedContext()
