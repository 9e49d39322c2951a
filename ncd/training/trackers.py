"""Start Accelerate's trackers so that a run is one entry in the user's project, with its logs in its directory.

`Accelerator.init_trackers` passes one name to all trackers, which some use as the run's name and others as the project.
"""

import os
from collections.abc import Callable
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker

from ncd.training.plan import TrainingPlan
from pipeline.atomic_io import write_bytes

_DEFAULT_PROJECT = "ncd"
# By tracker: the argument that continues an entry, and a function that returns the id of a started tracker's entry.
_ID_ACCESSORS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "wandb": ("id", lambda tracker: tracker.run.id),
    "mlflow": ("run_id", lambda tracker: tracker.active_run.info.run_id),
    "comet_ml": ("experiment_key", lambda tracker: tracker.writer.get_key()),
    "aim": ("run_hash", lambda tracker: tracker.writer.hash),
}


def _get_project(variable: str) -> str:
    return os.environ.get(variable) or _DEFAULT_PROJECT


def _build_arguments(name: str, plan: TrainingPlan, step: int) -> dict[str, Any]:
    """Return the constructor arguments of tracker `name`. Most of Accelerate's classes call the project `run_name`."""
    directory, run_name = str(plan.run.trackers_path), plan.run.path.resolve().name
    arguments_by_tracker: dict[str, dict[str, Any]] = {
        "tensorboard": {"run_name": run_name, "logging_dir": directory, "purge_step": step + 1},
        "wandb": {
            "run_name": _get_project("WANDB_PROJECT"),
            "name": os.environ.get("WANDB_NAME", run_name),
            "dir": directory,
            "resume": "allow",
        },
        "mlflow": {"experiment_name": _DEFAULT_PROJECT, "run_name": run_name},  # MLFLOW_EXPERIMENT_NAME overrides it
        "comet_ml": {"run_name": _get_project("COMET_PROJECT_NAME")},
        "aim": {"run_name": run_name, "logging_dir": directory},
        "clearml": {"run_name": run_name, "project_name": _get_project("CLEARML_PROJECT")},
        "dvclive": {"dir": f"{directory}/dvclive", "resume": plan.is_resuming},
        "swanlab": {"run_name": _get_project("SWANLAB_PROJ_NAME"), "experiment_name": run_name, "logdir": directory},
        "trackio": {"run_name": _DEFAULT_PROJECT, "name": run_name},
    }
    return arguments_by_tracker.get(name, {"run_name": run_name})


def start_tracker(name: str, plan: TrainingPlan, step: int) -> GeneralTracker:
    """Start the tracker `name` for the run of `plan`, which is at `step`. Only rank 0 calls this."""
    arguments, id_path = _build_arguments(name, plan, step), plan.run.trackers_path / f"{name}.id"
    if has_entry := plan.is_resuming and id_path.exists():
        arguments[_ID_ACCESSORS[name][0]] = id_path.read_text()
    plan.run.trackers_path.mkdir(exist_ok=True)
    tracker = LOGGER_TYPE_TO_CLASS[name](**arguments)
    tracker.start()
    if name in _ID_ACCESSORS:
        write_bytes(id_path, _ID_ACCESSORS[name][1](tracker).encode())
    if not (has_entry and name == "mlflow"):  # MLflow's parameters are immutable
        settings = plan.resolved.settings.to_dict().items()
        tracker.store_init_configuration({key: x if isinstance(x, int | float) else str(x) for key, x in settings})
    return tracker
