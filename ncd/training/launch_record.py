"""Starting a run, and what each launch records: config.json and the copy of the user's code."""

from dataclasses import replace
from pathlib import Path

from ncd.recipes.recipe import get_constant_factor
from ncd.recipes.solver import Solver
from ncd.runs.checkpoint_io import hash_tensors, load_weights
from ncd.runs.identity import compute_identity, copy_code
from ncd.runs.run import Run
from ncd.runs.schema import DatasetRef, LaunchRecord, RunConfig
from ncd.runtime.environment import get_hardware, get_package_versions
from ncd.training.execution import ExecutionPath
from ncd.training.plan import TrainingPlan, compute_annotations_hash
from ncd.training.step import TrainStep
from pipeline.atomic_io import compute_file_checksum
from pipeline.errors import format_option


def _load_initial_weights(solver: Solver, plan: TrainingPlan) -> dict[str, str]:
    """Return a hash for each setting that names a file or a run."""
    settings = plan.resolved.settings
    if settings.init and plan.parent:
        tensors, header = plan.parent.weights
        hint = f"Set {format_option('init')} to a run of the same recipe and network."
        load_weights(solver.network(), tensors, Path(settings.init), hint)
        return {"init": header.checksum}
    solver.load_starting_weights()
    return {
        option.name: compute_file_checksum(Path(settings[option.name]))
        for option in plan.resolved.recipe.options
        if option.file and settings[option.name] != option.default and Path(settings[option.name]).is_file()
    }


def initialize_run(solver: Solver, plan: TrainingPlan) -> RunConfig:
    """Load the initial weights of `plan`'s new run into the newly built `solver`, and return the run's config."""
    resolved, identity = plan.resolved, compute_identity(plan.resolved, solver)
    identity["hashes"] |= _load_initial_weights(solver, plan)
    return RunConfig(
        **identity,
        data=DatasetRef(path=plan.pack.address, **plan.pack.manifest.dataset_info),
        steps=0,
        steps_per_epoch=plan.steps_per_epoch,
        starting_weights_hash=hash_tensors(solver.network().state_dict()),
        launches=[],
        labels=resolved.recipe.labels,
        inherited_labels=plan.parent is not None and plan.parent.uses_labels,
        parent_configuration=plan.parent.configuration if plan.parent else "",
        annotations=compute_annotations_hash(plan.pack, resolved),
        scheduled=resolved.recipe.schedule is not get_constant_factor,
        panel_size=plan.pack.manifest.panel_size,
    )


def record_launch(plan: TrainingPlan, step: TrainStep, steps: range, new_config: RunConfig | None) -> None:
    """Create or update the run's records. Only rank 0 calls this, while it holds the run's lock.

    Args:
        plan: The launch to record.
        step: Gives the precision and the execution path.
        steps: From the run's current step to the end of its schedule. If it is empty, a resumed run gets no record.
        new_config: What `initialize_run` returned, or None if `plan` resumes a run.
    """
    run, is_new = plan.run, not plan.run.has_training_state
    config = new_config if new_config and is_new else run.read_config()
    if steps or is_new:
        run.finished_path.unlink(missing_ok=True)
        record = LaunchRecord(
            from_step=steps.start,
            to_step=steps.stop,
            processes=step.distributed.world_size,
            precision=step.precision,
            **step.execution_path._asdict(),
            options=plan.trainer_config,
            hardware=get_hardware(step.device),
            versions=get_package_versions(),
        )
        config = replace(config, launches=[*config.launches, record], steps=steps.stop)
    data = DatasetRef(path=plan.pack.address, **plan.pack.manifest.dataset_info)  # the pack may have moved
    name = config.name if plan.trainer_config.name is None else plan.trainer_config.name
    run.write_config(replace(config, data=data, steps_per_epoch=plan.steps_per_epoch, name=name))
    if is_new:
        copy_code(run, plan.resolved.code)


def record_execution_path(run: Run, execution_path: ExecutionPath) -> None:
    """Correct the latest launch record of `run`, after `execution_path` has changed during training."""
    config = run.read_config()
    *earlier, current = config.launches
    run.write_config(replace(config, launches=[*earlier, replace(current, **execution_path._asdict())]))
