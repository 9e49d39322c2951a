"""Checkpoints and weights as safetensors files: written atomically, checksummed, and never pickled.

torch is imported lazily, because reports read only headers.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash
from safetensors import SafetensorError, safe_open

from ncd.runs.run import Run
from ncd.runs.schema import CheckpointKind
from pipeline.atomic_io import write_bytes
from pipeline.errors import UserError, format_option

if TYPE_CHECKING:
    from torch import Tensor, nn

_RETAINED_CHECKPOINTS = 2


class CheckpointHeader(NamedTuple):
    notes: dict[str, Any]  # JSON metadata, such as the step
    checksum: str  # of the metadata and the tensors


class Checkpoint(NamedTuple):
    tensors: dict[str, "Tensor"]
    header: CheckpointHeader


def hash_tensors(tensors: Mapping[str, "Tensor"]) -> str:
    """Return the XXH3-128 of the names and bytes of `tensors`."""
    import torch

    digest = xxhash.xxh3_128()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _compute_checksum(tensors: Mapping[str, "Tensor"], metadata: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([hash_tensors(tensors), metadata], sort_keys=True).encode())


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], metadata: dict[str, Any]) -> None:
    """Write `tensors` and the JSON-serializable `metadata` to `path`."""
    import torch
    from safetensors.torch import save

    # safetensors rejects tied weights, so the tensors are copied. It orders several metadata entries randomly.
    copies = {n: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for n, t in tensors.items()}
    header = CheckpointHeader(metadata, _compute_checksum(copies, metadata))
    write_bytes(path, save(copies, {"ncd": json.dumps(header._asdict())}))


def read_tensors(path: Path, *, header_only: bool = False) -> Checkpoint:
    """Read `path` and verify its checksum. With `header_only`, read no tensors and verify nothing."""
    try:
        with safe_open(path, "np" if header_only else "pt") as file:
            header = CheckpointHeader(**json.loads(file.metadata()["ncd"]))
            tensors = {} if header_only else {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header_only or _compute_checksum(tensors, header.notes) == header.checksum:
            return Checkpoint(tensors, header)
    except (SafetensorError, ValueError, KeyError, TypeError):
        pass
    raise UserError(f"{path} is corrupt")  # callers append the fix


def read_header(path: Path) -> CheckpointHeader:
    """Read the header of `path` without importing torch."""
    return read_tensors(path, header_only=True).header


def save_checkpoint(run: Run, step: int, tensors: Mapping[str, "Tensor"], metadata: dict[str, Any]) -> None:
    """Write `tensors` and `metadata` as the checkpoint of `run` at `step`, and delete all but the latest two."""
    path = run.checkpoints_path / f"step-{step:09d}.safetensors"
    write_tensors(path, tensors, metadata)
    for old_path in [other for other in run.list_checkpoints() if other <= path][:-_RETAINED_CHECKPOINTS]:
        old_path.unlink()


def read_latest_checkpoint(run: Run, log: Callable[[str], None]) -> tuple[Checkpoint, list[Path]]:
    """Return the latest valid checkpoint of `run`, and the corrupt ones after it, which are reported to `log`."""
    corrupt_paths: list[Path] = []
    for path in reversed(run.list_checkpoints()):
        try:
            return read_tensors(path), corrupt_paths
        except UserError as error:
            log(f"{error}. Falling back to the previous checkpoint.")
            corrupt_paths.append(path)
    hint = f"Restore a checkpoint, or set {format_option('out')} to a new directory."
    if corrupt_paths:
        raise UserError(f"Cannot resume {run.path}: every checkpoint in {run.checkpoints_path} is corrupt. {hint}")
    raise UserError(f"Cannot resume {run.path}: it has weights but no checkpoint. {hint}")


def read_weights(run: Run, checkpoint: CheckpointKind) -> Checkpoint:
    """Read the weights of `run` that `checkpoint` selects."""
    path = run.get_weights_path(checkpoint)
    if not path.is_file():
        raise UserError(f"{run.path} has no weights: {path.name} is missing. Rerun its training command.")
    try:
        return read_tensors(path)
    except UserError as error:
        if checkpoint == "last":
            raise UserError(f"{error}. Rerun the training command, which rewrites the file.") from None
        raise UserError(f"{error}. Restore it from a backup, or pass {format_option('checkpoint', 'last')}.") from None


def load_weights(network: "nn.Module", tensors: Mapping[str, "Tensor"], source: Path, hint: str) -> None:
    """Load `tensors` into `network`. If a name or shape differs, the error names `source` and ends with `hint`."""
    expected = {name: list(value.shape) for name, value in network.state_dict().items()}
    actual = {name: list(value.shape) for name, value in tensors.items()}
    for name in expected | actual:
        if expected.get(name) != actual.get(name):
            raise UserError(
                f"The weights of {source} belong to another network: {name} is {actual.get(name, 'absent')} in the "
                f"file and {expected.get(name, 'absent')} in this network. {hint}"
            )
    network.load_state_dict(tensors)
