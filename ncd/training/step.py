"""One training step: prepare the inputs on the host, run forward and backward on tensors alone, then update."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState
from torch import Tensor, nn
from torch.profiler import record_function

from ncd.recipes.resolve import ResolvedRecipe
from ncd.recipes.solver import Solver, StepInputs
from ncd.runs.schema import TrainerConfig
from ncd.runtime.distributed import DistributedContext
from ncd.runtime.precision import autocast, select_training_precision
from ncd.runtime.random_state import seed_everything
from ncd.runtime.whole_batch import has_batch_statistics, synchronize_batch_norm
from ncd.training.cuda_graph import CapturedFunction, GradientBuffer, make_capturable
from ncd.training.execution import select_execution_path
from pipeline.errors import UserError, format_option
from pipeline.loader import Batch, LabelledBatch

_NOISE_STREAM = 1  # separates the noise from the shuffle, which is seeded by (seed, epoch)


class _LossModule(nn.Module):
    """The solver's loss as `forward`, as DistributedDataParallel requires. It runs eagerly if compiling fails."""

    def __init__(self, solver: Solver, *, compiled: bool) -> None:
        super().__init__()
        self.solver, self.compile_error = solver, ""
        self._compiled_loss = torch.compile(solver.loss, dynamic=False) if compiled else None
        self._is_first_call = True

    def forward(self, inputs: StepInputs) -> Tensor:
        if self._compiled_loss is None:
            return self.solver.loss(inputs)
        # The code before a graph break may have updated running statistics by the time that a later graph fails.
        saved_buffers = {buffer: buffer.clone() for buffer in self.solver.buffers()} if self._is_first_call else {}
        self._is_first_call = False
        try:
            with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):  # else backward() would raise
                return self._compiled_loss(inputs)
        except torch._dynamo.exc.TorchDynamoException as error:
            self._compiled_loss, self.compile_error = None, str(error).strip().partition("\n")[0] or repr(error)
        for buffer, saved in saved_buffers.items():
            buffer.copy_(saved)
        return self.solver.loss(inputs)


@contextmanager
def isolate_accelerator_state() -> Iterator[None]:
    """Save and restore Accelerate's process-wide configuration, which the caller may also use."""
    saved_state = dict(AcceleratorState._shared_state)
    AcceleratorState._shared_state.clear()
    try:
        yield
    finally:
        AcceleratorState._shared_state.clear()
        AcceleratorState._shared_state.update(saved_state)


def validate_accumulation(solver: Solver, accumulate: int) -> None:
    """Raise `UserError` if splitting a batch into `accumulate` microbatches would change `solver`'s gradients."""
    if accumulate > 1 and (solver.compares_problems or has_batch_statistics(solver)):
        cause = (
            "loss compares the problems of a batch" if solver.compares_problems else "BatchNorm needs the full batch"
        )
        raise UserError(
            f"{format_option('accumulate', accumulate)} would change the gradients, because this model's {cause}. "
            f"Remove it. To save memory, use more processes or a lower {format_option('batch_size')}."
        )


class TrainStep:
    """Owns the optimizers and the execution path. Every rank must construct it and call its methods.

    Args:
        solver: Gives the loss and the optimizers.
        resolved: Gives the settings and the learning rate schedule.
        trainer_config: Gives the number of microbatches and the requested execution path.
        distributed: The ranks that share each batch.
    """

    def __init__(
        self, solver: Solver, resolved: ResolvedRecipe, trainer_config: TrainerConfig, distributed: DistributedContext
    ) -> None:
        self.solver, self.settings, self._schedule = solver.train(), resolved.settings, resolved.recipe.schedule
        self.distributed, self.device = distributed, distributed.device
        self.precision = select_training_precision(self.settings.precision, self.device)
        self._microbatch_count = count = distributed.world_size * trainer_config.accumulate  # over all ranks
        self._local_microbatches = range(distributed.rank, count, distributed.world_size)
        self._syncs_batch_norm = distributed.world_size > 1 and (has_batch_statistics(solver) or not solver.regular)
        self._generator = torch.Generator(self.device)

        # On a CPU, searching for unused parameters stops DDP from reordering its buckets after a launch's first step.
        # That would change the order of the sums, and so the bits of a resumed run.
        is_cuda = self.device.type == "cuda"
        ddp_options = DistributedDataParallelKwargs(
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=not (is_cuda and solver.regular),
        )
        # Accelerate's mixed precision is not used: it allows one precision per process, and wraps the compiled loss.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        self.accelerator = Accelerator(cpu=not is_cuda, mixed_precision="no", kwargs_handlers=[ddp_options])
        self.optimizers = solver.optimisers()
        self._peak_learning_rates = [[group["lr"] for group in optimizer.param_groups] for optimizer in self.optimizers]
        self.execution_path = select_execution_path(solver, trainer_config, self.precision, distributed)
        solver.fused_kernels = self.execution_path.fused_kernels
        self._loss = _LossModule(solver, compiled=self.execution_path.compiled)
        self._parallel_loss: nn.Module = self._loss
        self._run_forward_backward: Callable[..., Tensor] = self._forward_backward
        self._run_optimizers: Callable[[], None] = self._step_optimizers
        self._gradients: GradientBuffer | None = None
        self._syncs_gradients = self._is_first_step = True
        if self.execution_path.cuda_graph:
            self._gradients = GradientBuffer(solver, distributed.world_size)
            for optimizer in self.optimizers:
                make_capturable(optimizer, self.device)
            self._run_forward_backward = CapturedFunction(self._forward_backward, self.device)
            self._run_optimizers = CapturedFunction(self._step_optimizers, self.device)
        else:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate has no other name
                self._parallel_loss = self.accelerator.prepare_model(self._loss)

    def run_step(self, take_batch: Callable[[], Batch | LabelledBatch], step_index: int, total_steps: int) -> Tensor:
        """Run step `step_index` of `total_steps`, on microbatches from `take_batch`. Return this rank's loss."""
        progress, losses = (step_index + 0.5) / total_steps, []
        for index, inputs in self._prepare_inputs(take_batch, step_index, progress):
            with self._enter_microbatch(index):
                losses.append(self._run_forward_backward(*inputs).clone())  # a replay overwrites its previous result
        self._update_parameters(progress)
        if self._is_first_step:
            self._is_first_step = False
            self.check_compilation()
        return torch.stack(losses).sum()

    def _prepare_inputs(
        self, take_batch: Callable[[], Batch | LabelledBatch], step_index: int, progress: float
    ) -> Iterator[tuple[int, StepInputs]]:
        """Yield each local microbatch's index and inputs. All of a step's loading and seeding happens here."""
        sequence = np.random.SeedSequence((self.settings.seed, step_index, _NOISE_STREAM))
        noise_seed, *microbatch_seeds = sequence.generate_state(1 + self._microbatch_count, np.uint64).tolist()
        # Drawn for the global batch and then split, so that it does not depend on the number of ranks.
        global_noise = self.solver.noise(self.settings.batch_size, self._generator.manual_seed(noise_seed))
        noise = global_noise.chunk(self._microbatch_count)
        progress_tensor = torch.full([], progress, device=self.device)  # a float would be compiled into the loss
        for index in self._local_microbatches:
            batch = take_batch()
            if not self.solver.regular:
                seed_everything(microbatch_seeds[index], self.device)
            yield index, StepInputs(batch.panels, noise[index], batch.targets, batch.rules, progress_tensor)

    def _enter_microbatch(self, index: int) -> ExitStack:
        stack = ExitStack()
        if index != self._local_microbatches[-1]:
            stack.enter_context(self.no_sync())
        if self._syncs_batch_norm:
            stack.enter_context(synchronize_batch_norm())
        return stack

    def _forward_backward(self, *input_fields: Any) -> Tensor:
        """Accumulate one microbatch's gradients, and return its part of the loss. It reads only tensors."""
        with record_function("forward"), autocast(self.precision, self.device):
            loss = self._parallel_loss(StepInputs(*input_fields)) / len(self._local_microbatches)
        with record_function("backward"):
            self.scaler.scale(loss).backward()
        return loss.detach()

    def _update_parameters(self, progress: float) -> None:
        with record_function("optimizer"):
            if self._gradients is not None and self._syncs_gradients:
                self._gradients.average_over_ranks()
            factor = self._schedule(progress)
            for optimizer, peaks in zip(self.optimizers, self._peak_learning_rates, strict=True):
                for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                    if self.execution_path.cuda_graph:
                        group["lr"].fill_(peak * factor)
                    else:
                        group["lr"] = peak * factor
            self._run_optimizers()

    def _step_optimizers(self) -> None:
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        if self._gradients is None:
            self.solver.zero_grad()
        else:
            self._gradients.zero_gradients()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Disable gradient averaging across ranks, like `DistributedDataParallel.no_sync`."""
        previous, self._syncs_gradients = self._syncs_gradients, False
        try:
            with self.accelerator.no_sync(self._parallel_loss):
                yield
        finally:
            self._syncs_gradients = previous

    def check_compilation(self) -> None:
        """If compiling has failed on any rank, log it once and correct `execution_path`."""
        if self.execution_path.compiled and (error := self.distributed.gather_first_message(self._loss.compile_error)):
            self.distributed.log_on_main(
                f"torch.compile failed, so training continues without it, which is slower. The cause: {error}"
            )
            self.execution_path = self.execution_path._replace(compiled=False)
