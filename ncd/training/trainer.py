"""The training loop: restore, then step, log, validate and save."""

from contextlib import ExitStack

import numpy as np

from ncd.recipes.resolve import ResolvedRecipe
from ncd.runs.identity import record_runtime_files, remember_code
from ncd.runs.inference import NOISE_SAMPLE_SIZE, warn_if_noisy
from ncd.runs.overlap import select_training_indices
from ncd.runs.schema import TrainerConfig
from ncd.runtime.distributed import DistributedContext
from ncd.runtime.environment import enable_cudnn_benchmark, get_hardware
from ncd.runtime.random_state import fork_random_state
from ncd.runtime.signals import SAVE_AND_CONTINUE, SignalHandler, install_signal_handler
from ncd.training.checkpoint import CheckpointManager, validate_checkpoint_coverage
from ncd.training.launch_record import initialize_run, record_execution_path, record_launch
from ncd.training.metrics import MetricsLogger
from ncd.training.plan import TrainingPlan
from ncd.training.step import TrainStep, isolate_accelerator_state, validate_accumulation
from ncd.training.training_sets import TrainingSetRecorder
from ncd.training.validation import Validator
from ncd.user_code.loading import run_in_user_scope
from pipeline import Loader, Pack
from pipeline.atomic_io import lock_file
from pipeline.console import create_progress_bar
from pipeline.errors import format_option
from pipeline.pack.reader import Indices
from pipeline.workers import retain_freed_memory


def create_training_loader(
    pack: Pack,
    resolved: ResolvedRecipe,
    trainer_config: TrainerConfig,
    distributed: DistributedContext,
    indices: Indices | None = None,
) -> Loader:
    """Return the loader of `pack` that `resolved` and `trainer_config` describe, for this rank of `distributed`.

    `indices` are the training problems, if a plan has already selected them.
    """
    recipe, settings = resolved.recipe, resolved.settings
    return Loader(
        pack,
        indices=select_training_indices(pack, settings, labels=recipe.labels) if indices is None else indices,
        training=True,
        batch_size=settings.batch_size,
        image_size=settings.image_size,
        smooth=settings.smooth,
        negatives=recipe.negatives(settings),
        labels=recipe.labels,
        augment=settings.augment,
        seed=settings.seed,
        rank=distributed.rank,
        world_size=distributed.world_size,
        accumulate=trainer_config.accumulate,
        decode=trainer_config.decode,
        device=distributed.device,
    )


class _Trainer:
    """One launch of a plan. Only rank 0 reads or writes the run's directory."""

    def __init__(
        self, plan: TrainingPlan, distributed: DistributedContext, signals: SignalHandler, stack: ExitStack
    ) -> None:
        self.plan, self.distributed, self.signals = plan, distributed, signals
        pack, run, resolved, config = plan.pack, plan.run, plan.resolved, plan.trainer_config
        # The loaders come last, so that no error waits for a download.
        with signals.exit_immediately(), distributed.sync_errors():
            solver = resolved.build_solver(distributed.device)
            validate_accumulation(solver.train(), config.accumulate)
            self.new_config = None if plan.is_resuming else initialize_run(solver, plan)
            pack.store.check_free_space(pack.list_files(np.concatenate([plan.train_indices, plan.validation_indices])))
            loader = create_training_loader(pack, resolved, config, distributed, plan.train_indices)
            self.loader = stack.enter_context(loader)
            self.validator = Validator(plan, solver, distributed)
            stack.callback(self.validator.close)
            if distributed.is_main and solver.exact_pixels:
                warn_if_noisy(solver, pack.decode_records(pack.read_records(plan.train_indices[:NOISE_SAMPLE_SIZE])))

        self.step = TrainStep(solver, resolved, config, distributed)
        self.recorded_path = self.step.execution_path
        self.checkpoints = CheckpointManager(plan, self.step)
        with distributed.sync_errors():
            validate_checkpoint_coverage(self.step)
            if distributed.is_main:
                run.path.mkdir(parents=True, exist_ok=True)
                message = f"Another job is writing {run.path}. Set {format_option('out')} to a different directory."
                stack.enter_context(lock_file(run.lock_path, message))
        with distributed.sync_errors():
            self.state = self.checkpoints.load_state()
        self.loader.tick = self.state.step * config.accumulate
        self.metrics = MetricsLogger(plan, self.state, distributed)
        stack.callback(self.metrics.close)
        self.training_sets = TrainingSetRecorder(plan)
        distributed.run_on_main(self._start_records)
        remember_code(run, resolved.code)

    def _start_records(self) -> None:
        plan, state, distributed, settings = self.plan, self.state, self.distributed, self.plan.resolved.settings
        is_resuming = plan.run.has_training_state
        steps = range(state.step, state.step if self.validator.should_stop(state) else plan.total_steps)
        self.checkpoints.quarantine_corrupt_files()
        record_launch(plan, self.step, steps, self.new_config)
        self.training_sets.start_hashing()
        if is_resuming:  # the previous launch may have been killed between its checkpoint and its weights
            self.checkpoints.save_weights(state)
        self.metrics.start_logging()
        mode = f"in {settings.precision}{self.recorded_path.describe_modes()}"
        distributed.log_on_main(
            f"Training {settings.recipe} on {len(plan.train_indices):,} problems, with {distributed.world_size} "
            f"process(es) on {get_hardware(distributed.device)}, {mode}."
        )

    def _save_checkpoint(self) -> None:
        with self.distributed.sync_errors():
            if self.distributed.is_main:
                self.metrics.flush()
                record_runtime_files(self.plan.run, self.plan.resolved.code)
                self.checkpoints.save_state(self.state)
                self.training_sets.save_hashes()

    def _run_periodic_tasks(self, has_request: bool) -> str:
        """Log, validate and save, where each is due. Return the progress bar's new text, or an empty string."""
        plan, state, config = self.plan, self.state, self.plan.trainer_config
        intervals = (config.log_every, config.validate_every or plan.steps_per_epoch, config.checkpoint_every)
        should_log, should_validate, should_save = (
            state.step % interval == 0 or state.step == plan.total_steps for interval in intervals
        )
        if should_log or should_validate or should_save or has_request:
            self.metrics.collect_losses()  # before every save, so that no checkpoint follows a NaN loss
            self.step.check_compilation()
        if self.step.execution_path != self.recorded_path:
            self.recorded_path = self.step.execution_path
            self.distributed.run_on_main(lambda: record_execution_path(plan.run, self.recorded_path))
        text = self.metrics.log_training() if should_log else ""
        if should_validate and len(plan.validation_indices):
            self.metrics.log_validation(self.validator.run_validation(state))
        should_stop = self.validator.should_stop(state)
        if should_stop and not should_log:
            text = self.metrics.log_training()
        if should_save or has_request or should_stop or state.best_step == state.step:
            self._save_checkpoint()
        return text

    def run_loop(self) -> None:
        distributed, state, total_steps = self.distributed, self.state, self.plan.total_steps
        first_step = state.step + 1
        take_batch = self.metrics.time_loader(self.loader)
        with create_progress_bar("Training", total_steps, initial=state.step, show=distributed.is_main) as bar:
            while state.step < total_steps and not self.validator.should_stop(state):
                with self.metrics.time_training():
                    self.metrics.add_loss(self.step.run_step(take_batch, state.step, total_steps))
                state.step += 1
                if state.step == first_step:  # the loss has run, and its files have had little time to be edited
                    distributed.run_on_main(lambda: record_runtime_files(self.plan.run, self.plan.resolved.code))
                request = distributed.all_reduce_max(self.signals.pop_request())
                if text := self._run_periodic_tasks(has_request=bool(request)):
                    bar.set_postfix_str(text, refresh=False)
                bar.update()
                if request == SAVE_AND_CONTINUE:
                    distributed.log_on_main(f"Saved step {state.step}.")
                elif request:
                    distributed.log_on_main(f"Saved step {state.step}. Run the same command to resume.")
                    raise SystemExit(128 + request)
        if total_steps == 0:
            self._save_checkpoint()
        if self.validator.should_stop(state):
            distributed.log_on_main(f"Stopped early at step {state.step}: step {state.best_step} is still the best.")
        with self.signals.exit_immediately():
            distributed.run_on_main(lambda: self.training_sets.save_hashes(block=True))
        distributed.run_on_main(lambda: self.checkpoints.mark_finished(state))


def run_training(plan: TrainingPlan, distributed: DistributedContext) -> None:
    """Execute `plan`, from its run's latest checkpoint if there is one. Every rank of `distributed` must call this."""
    retain_freed_memory()
    with (
        run_in_user_scope(plan.resolved.code.values()),
        distributed.abort_on_rank_failure(),
        install_signal_handler() as signals,
        fork_random_state(plan.resolved.settings.seed, distributed.device),
        isolate_accelerator_state(),
        enable_cudnn_benchmark(),
        ExitStack() as stack,
    ):
        _Trainer(plan, distributed, signals, stack).run_loop()
