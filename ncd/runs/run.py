"""The layout of a run directory, which docs/format.md describes, and its replication to other ranks."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ncd.runs.schema import CheckpointKind, Metric, RunConfig
from ncd.runs.serialization import read_config, read_metrics, serialize_config
from pipeline.atomic_io import TEMPORARY_SUFFIX, write_json
from pipeline.errors import UserError, format_option
from pipeline.remote.url import parse_local_path

if TYPE_CHECKING:
    from ncd.runtime.distributed import DistributedContext

BUILTIN_DIRECTORY = Path(__file__).with_name("builtin")  # finished runs without checkpoints
_BUILTIN_PREFIX = "builtin:"


def _find_builtin_run(name: str) -> Path:
    directories = {_BUILTIN_PREFIX + path.name: path for path in sorted(BUILTIN_DIRECTORY.iterdir())}
    if name.lower() not in directories:
        raise UserError(f"Unknown built-in run {name}. Use {' or '.join(directories)}.")
    return directories[name.lower()]


class Run(os.PathLike[str]):
    """The run at `path`, a directory or "builtin:NAME". If `replica` is given, files are read from there instead."""

    def __init__(self, path: str | os.PathLike[str], replica: Path | None = None) -> None:
        self.path = parse_local_path(path)
        self.is_builtin = str(self.path).startswith(_BUILTIN_PREFIX)
        self.directory = replica or (_find_builtin_run(str(self.path)) if self.is_builtin else self.path)
        self.config_path = self.directory / "config.json"
        self.metrics_path = self.directory / "metrics.jsonl"
        self.finished_path = self.directory / "finished.json"
        self.trained_on_path = self.directory / "trained-on.npz"
        self.lock_path = self.directory / ".lock"
        self.checkpoints_path = self.directory / "checkpoints"
        self.evaluations_path = self.directory / "evaluations"
        self.code_path = self.directory / "code"
        self.trackers_path = self.directory / "trackers"

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def read_config(self) -> RunConfig:
        if not self.config_path.is_file():
            reason = "is not a run: it has no config.json" if self.path.exists() else "does not exist"
            raise UserError(f"{self.path} {reason}. Pass the output directory of a training run.")
        return read_config(self.config_path)

    def write_config(self, config: RunConfig) -> None:
        write_json(self.config_path, serialize_config(config))

    def read_metrics(self) -> list[Metric]:
        return read_metrics(self.metrics_path) if self.metrics_path.exists() else []

    def get_weights_path(self, checkpoint: CheckpointKind = "last") -> Path:
        return self.directory / ("best.safetensors" if checkpoint == "best" else "model.safetensors")

    def select_checkpoint(self, requested: str | None = None) -> CheckpointKind:
        """Validate `requested`. By default, select "best" if the run has best weights, and otherwise "last"."""
        has_best = self.get_weights_path("best").exists()
        if requested not in (None, "best", "last"):
            raise UserError(f"{format_option('checkpoint')} is {requested!r}. It must be best or last.")
        if requested == "best" and not has_best:
            raise UserError(
                f"{self.path} has no best weights: they are saved only by training with labels and a validation "
                f"split. Remove {format_option('checkpoint')}."
            )
        return "best" if has_best and requested != "last" else "last"

    def list_checkpoints(self) -> list[Path]:
        """Return the checkpoint paths, oldest first."""
        return sorted(self.checkpoints_path.glob("step-*.safetensors"))

    @property
    def has_weights(self) -> bool:
        return self.get_weights_path("last").exists() or self.get_weights_path("best").exists()

    @property
    def has_training_state(self) -> bool:
        """Whether the run has weights or checkpoints, which starting again would overwrite."""
        return self.has_weights or bool(self.list_checkpoints())

    @property
    def is_finished(self) -> bool:
        return self.finished_path.exists()

    def check_writable(self) -> None:
        """Raise `UserError` unless the path is a user's run, an empty directory, or does not exist."""
        if self.is_builtin:
            raise UserError(
                f"{self.path} is a built-in run and is read-only. To fine-tune it, pass "
                f"{format_option('init', str(self.path))} and set {format_option('out')} to a directory."
            )
        if self.config_path.exists():
            self.read_config()
        elif self.path.exists() and (
            not self.path.is_dir()
            or any(file != self.lock_path and file.suffix != TEMPORARY_SUFFIX for file in self.path.iterdir())
        ):
            raise UserError(f"{self.path} is not a run. Set {format_option('out')} to a new or empty directory.")


def _read_run_files(run: Run, weight_paths: list[Path]) -> dict[Path, bytes]:
    run.read_config()  # raises if the directory is not a run
    paths = [run.config_path, run.finished_path, *run.code_path.rglob("*.py"), *weight_paths]
    return {path.relative_to(run.directory): path.read_bytes() for path in paths if path.is_file()}


@contextmanager
def broadcast_run(run: Run, distributed: "DistributedContext", *, weights: bool = False) -> Iterator[Run]:
    """Replicate the config, the code and optionally the `weights` of `run` from rank 0 to all ranks of `distributed`.

    Every rank must call this. Only the weights are deleted on exit, because user code may import lazily.
    """
    if distributed.world_size == 1:
        yield run
        return
    paths = [run.get_weights_path("last"), run.get_weights_path("best")] if weights else []
    contents = distributed.broadcast_from_main(lambda: _read_run_files(run, paths))
    if distributed.is_main:
        yield run
        return
    directory = Path(tempfile.mkdtemp(prefix="ncd-run-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    try:
        for name, content in contents.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        yield Run(run.path, replica=directory)
    finally:
        for path in paths:
            (directory / path.name).unlink(missing_ok=True)
