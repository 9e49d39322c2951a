"""Checkpoints of the model, the optimizers and the trainer's state.

A checkpoint holds named tensors and JSON metadata. Optimizer state is keyed by its parameter's name.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from ncd.recipes.probe import ProbeScores, compute_probe_scores, matches_probe
from ncd.runs.checkpoint_io import Checkpoint, load_weights, read_latest_checkpoint, save_checkpoint, write_tensors
from ncd.runs.schema import TrainerState
from ncd.training.plan import TrainingPlan, check_resumable
from ncd.training.step import TrainStep
from pipeline.atomic_io import write_json
from pipeline.errors import UserError, format_option

_MODEL_PREFIX, _OPTIMIZER_PREFIX = "model/", "optimiser/"


def _list_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def validate_checkpoint_coverage(step: TrainStep) -> None:
    """Raise `UserError` if a checkpoint would omit any state of `step`, which resuming would then lose."""
    recipe, network = step.settings.recipe, step.solver.network()
    if non_tensors := [name for name, value in network.state_dict().items() if not isinstance(value, Tensor)]:
        raise UserError(f"Recipe {recipe}: state_dict() entry {non_tensors[0]} is not a tensor. Store it in a buffer.")
    saved = {*network.parameters(), *network.buffers()}
    optimized = [parameter for optimizer in step.optimizers for parameter in _list_parameters(optimizer)]
    missing = [name for name, value in step.solver.state_dict(keep_vars=True).items() if value not in saved]
    if missing or not saved.issuperset(optimized):
        raise UserError(
            f"Recipe {recipe}: `Solver.network()` does not contain {', '.join(missing) or 'an optimized parameter'}, "
            "which checkpoints would omit. Register every weight on that module."
        )
    if len(set(optimized)) < len(optimized):
        raise UserError(f"Recipe {recipe}: two of `Solver.optimisers()` share a parameter. Assign it to only one.")


def _select_stored_entries(group: dict[str, Any]) -> dict[str, Any]:
    """Return a parameter group's numbers, such as a step count, without those that each launch sets itself."""
    numbers = {key: value for key, value in group.items() if isinstance(value, int | float)}
    return {key: value for key, value in numbers.items() if key not in ("lr", "capturable")}


def _match_memory_format(value: Any, parameter: Tensor) -> Any:
    """Give a stored, contiguous moment the strides of its parameter, as fused Adam requires."""
    if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value


class CheckpointManager:
    """Saves and restores `step` in `plan`'s run. Every rank calls `load_state`, and only rank 0 the other methods."""

    def __init__(self, plan: TrainingPlan, step: TrainStep) -> None:
        self._plan, self._run, self._step, self._network = plan, plan.run, step, step.solver.network()
        self._parameter_names: dict[Tensor, str] = {value: name for name, value in self._network.named_parameters()}
        self._corrupt_paths: list[Path] = []

    def _list_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._step.optimizers for group in optimizer.param_groups]

    def _serialize_optimizers(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, numbers = {}, {}
        for optimizer in self._step.optimizers:
            for parameter in _list_parameters(optimizer):
                for slot, value in optimizer.state.get(parameter, {}).items():
                    key = f"{_OPTIMIZER_PREFIX}{self._parameter_names[parameter]}/{slot}"
                    if isinstance(value, Tensor):
                        tensors[key] = value
                    elif isinstance(value, int | float | None):
                        numbers[key] = value
                    else:
                        raise UserError(
                            f"Cannot checkpoint {key}, which is a {type(value).__name__}. "
                            "Use an optimizer whose state is only tensors and numbers."
                        )
        groups = [_select_stored_entries(group) for group in self._list_groups()]
        return tensors, {"scaler": self._step.scaler.state_dict(), "numbers": numbers, "groups": groups}

    def _restore_optimizers(self, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
        slots: dict[str, dict[str, Any]] = {}
        for key, value in (tensors | metadata.get("numbers", {})).items():
            if key.startswith(_OPTIMIZER_PREFIX):
                name, _, slot = key.removeprefix(_OPTIMIZER_PREFIX).rpartition("/")
                slots.setdefault(name, {})[slot] = value
        for optimizer in self._step.optimizers:
            state = {
                index: {slot: _match_memory_format(value, parameter) for slot, value in slots[name].items()}
                for index, parameter in enumerate(_list_parameters(optimizer))
                if (name := self._parameter_names[parameter]) in slots
            }
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        for group, stored in zip(self._list_groups(), metadata.get("groups", ()), strict=False):
            group.update(_select_stored_entries(stored))
        if metadata["scaler"]:
            self._step.scaler.load_state_dict(metadata["scaler"])

    def _read_checkpoint(self) -> Checkpoint | None:
        if not self._run.has_training_state:
            return None
        # Read again, since another job may have written it before this one held the lock.
        check_resumable(self._plan, self._run.read_config(), self._step.solver)
        checkpoint, self._corrupt_paths = read_latest_checkpoint(self._run, self._step.distributed.log_on_main)
        return checkpoint

    def load_state(self) -> TrainerState:
        """Restore the latest valid checkpoint and return its state, or return the initial state if there is none."""
        step, run, total_steps = self._step, self._run, self._plan.total_steps
        if (checkpoint := step.distributed.broadcast_from_main(self._read_checkpoint)) is None:
            return TrainerState()
        tensors, header = checkpoint
        state = msgspec.convert(header.notes["progress"], TrainerState)
        alternative = f"or set {format_option('out')} to a new directory"
        if state.step > total_steps:
            raise UserError(
                f"Cannot resume {run.path}: it is at step {state.step}, past the requested {total_steps}. "
                f"Increase {format_option('steps')} or {format_option('epochs')}, {alternative}."
            )
        hint = f"Use the network that the run started with, {alternative}."
        weights = {key.removeprefix(_MODEL_PREFIX): tensors[key] for key in tensors if key.startswith(_MODEL_PREFIX)}
        load_weights(self._network, weights, run.path, hint)
        if not matches_probe(step.solver, step.device, header.notes.get("probe")):
            raise UserError(f"Cannot resume {run.path}: the network's probe scores differ from the saved ones. {hint}")
        self._restore_optimizers(tensors, header.notes)
        step.distributed.log_on_main(f"Resuming from step {state.step} of {total_steps}.")
        return state

    def quarantine_corrupt_files(self) -> None:
        """Rename the checkpoints that `load_state` skipped, so that new ones do not overwrite them."""
        for path in self._corrupt_paths:
            path.rename(path.with_suffix(".damaged"))

    def _compute_probe(self) -> dict[str, ProbeScores | None]:
        return {"probe": compute_probe_scores(self._step.solver, self._step.device)} if self._plan.resolved.code else {}

    def save_state(self, state: TrainerState) -> None:
        """Write a checkpoint at `state`, and then the weights."""
        optimizer_tensors, metadata = self._serialize_optimizers()
        if not all(bool(parameter.isfinite().all()) for parameter in self._step.solver.get_trainable_parameters()):
            learning_rate = format_option("learning_rate", self._step.settings.learning_rate)
            raise UserError(f"The weights are not finite at step {state.step}. Lower {learning_rate}.")
        tensors = {_MODEL_PREFIX + name: value for name, value in self._network.state_dict().items()}
        probe = self._compute_probe()
        metadata = {"progress": asdict(state), **metadata, **probe}
        save_checkpoint(self._run, state.step, tensors | optimizer_tensors, metadata)
        self.save_weights(state, probe)

    def save_weights(self, state: TrainerState, probe: dict[str, ProbeScores | None] | None = None) -> None:
        """Write the latest weights, also as the best if `state` is at its best step. `probe` saves recomputing it."""
        weights, metadata = self._network.state_dict(), {"step": state.step, **(probe or self._compute_probe())}
        if state.best_step == state.step:
            write_tensors(self._run.get_weights_path("best"), weights, metadata)
        write_tensors(self._run.get_weights_path("last"), weights, metadata)

    def mark_finished(self, state: TrainerState) -> None:
        write_json(self._run.finished_path, {"step": state.step, "seconds": state.seconds})
