"""Find the run that another run was fine-tuned from."""

from contextlib import suppress
from typing import NamedTuple

from ncd.runs.checkpoint_io import read_header
from ncd.runs.run import Run
from ncd.runs.schema import CheckpointKind
from pipeline.errors import UserError


class Parent(NamedTuple):
    run: Run
    checkpoint: CheckpointKind
    step: int


def _match_parent(run: Run) -> Parent | None:
    config = run.read_config()
    if config.settings.init:
        with suppress(UserError, OSError):
            parent = Run(config.settings.init)
            parent.read_config()  # raises if the directory is not a run
            checkpoint = parent.select_checkpoint()
            header = read_header(parent.get_weights_path(checkpoint))
            if header.checksum == config.hashes.get("init"):
                return Parent(parent, checkpoint, header.notes["step"])
    return None


def find_parent(run: Run) -> Parent | None:
    """Return the `init` run of `run`, or None unless it still has the weights that `run` started from."""
    visited = {run.directory.resolve()}
    parent = ancestor = _match_parent(run)
    while ancestor:
        if (directory := ancestor.run.directory.resolve()) in visited:
            return None  # runs without steps have equal weights, so a replaced one can form a cycle
        visited.add(directory)
        ancestor = _match_parent(ancestor.run)
    return parent
