"""Losses and timings, written to metrics.jsonl and to Accelerate's trackers."""

import json
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from accelerate.tracking import GeneralTracker

from ncd.runs.schema import Metric, TrainerState
from ncd.runs.serialization import serialize_metric
from ncd.runtime.distributed import DistributedContext
from ncd.training.plan import TrainingPlan
from ncd.training.trackers import start_tracker
from pipeline import Batch, LabelledBatch, Loader
from pipeline.atomic_io import write_bytes
from pipeline.errors import UserError, format_option


def _format_line(metric: Metric) -> str:
    return json.dumps(serialize_metric(metric)) + "\n"


class MetricsLogger:
    """Accumulates losses and timings in `state`, so that checkpoints hold them, and writes them on rank 0.

    Args:
        plan: Gives the run to write to.
        state: The trainer's state, which is updated in place.
        distributed: The ranks whose losses are averaged.
    """

    def __init__(self, plan: TrainingPlan, state: TrainerState, distributed: DistributedContext) -> None:
        self._plan, self._state, self._distributed = plan, state, distributed
        self._trackers: list[GeneralTracker] = []
        self._losses: list[torch.Tensor] = []

    def start_logging(self) -> None:
        """On rank 0, start the trackers, and drop the lines of steps after the checkpoint, which are run again."""
        run, step = self._plan.run, self._state.step
        retained = [metric for metric in run.read_metrics() if metric.step <= step] if step else []
        write_bytes(run.metrics_path, "".join(map(_format_line, retained)).encode())
        for name in dict.fromkeys(self._plan.trainer_config.trackers):
            self._trackers.append(start_tracker(name, self._plan, step))

    def time_loader(self, loader: Loader) -> Callable[[], Batch | LabelledBatch]:
        """Return `loader.take`, wrapped so that its duration counts as time spent waiting for data."""

        def take_batch() -> Batch | LabelledBatch:
            start = time.perf_counter()
            batch = loader.take()
            self._state.waiting_seconds += time.perf_counter() - start
            return batch

        return take_batch

    @contextmanager
    def time_training(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._state.seconds += time.perf_counter() - start

    def add_loss(self, loss: torch.Tensor) -> None:
        """Buffer one step's `loss` on the device, without synchronizing."""
        self._losses.append(loss)

    def collect_losses(self) -> None:
        """Wait for the device, average the buffered losses over the ranks, and raise if one is not finite."""
        with self.time_training():
            losses_by_rank = self._distributed.all_gather_object(torch.stack(self._losses).tolist())
        first_step = self._state.step - len(self._losses) + 1
        self._losses.clear()
        with self._distributed.sync_errors():
            for step, losses in enumerate(zip(*losses_by_rank, strict=True), first_step):
                if not math.isfinite(loss := sum(losses) / len(losses)):
                    learning_rate = format_option("learning_rate", self._plan.resolved.settings.learning_rate)
                    raise UserError(
                        f"The loss is not finite at step {step}. "
                        f"Lower {learning_rate}, or set {format_option('precision', 'fp32')}."
                    )
                self._state.loss_sum += loss

    def _write_metric(self, metric: Metric) -> None:
        if self._distributed.is_main:
            with self._plan.run.metrics_path.open("a") as file:
                file.write(_format_line(metric))
            values = serialize_metric(metric)
            del values["step"]
            for tracker in self._trackers:
                tracker.log(values, step=metric.step)

    def log_training(self) -> str:
        """Write the means since the previous call, and return them as text for the progress bar."""
        plan, state = self._plan, self._state
        step_count, seconds = state.step - state.logged_step, state.seconds - state.logged_seconds
        loss, waiting_fraction = state.loss_sum / step_count, state.waiting_seconds / seconds
        throughput = step_count * plan.resolved.settings.batch_size / seconds
        state.logged_step, state.logged_seconds, state.loss_sum, state.waiting_seconds = state.step, state.seconds, 0, 0
        epoch = state.step / plan.steps_per_epoch
        self._write_metric(Metric(state.step, epoch, state.seconds, loss, throughput, waiting_fraction))
        return (
            f"step {state.step}/{plan.total_steps}, loss {loss:.4f}, {throughput:,.1f} problems/s, "
            f"{waiting_fraction:.1%} waiting for data"
        )

    def log_validation(self, accuracy: float) -> None:
        self._write_metric(Metric(self._state.step, val_accuracy=accuracy, val_seconds=self._state.seconds))

    def flush(self) -> None:
        """Sync metrics.jsonl to disk, so that a power failure cannot keep a checkpoint and lose its metrics."""
        with self._plan.run.metrics_path.open("a") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.finish()
