"""Evaluation results stored in a run, each tied to the hash of the weights that produced it."""

import fcntl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import xxhash

from ncd.runs.checkpoint_io import read_header
from ncd.runs.run import Run
from ncd.runs.schema import CheckpointKind, RunResult
from ncd.runs.serialization import read_result, serialize_result
from pipeline.atomic_io import write_json
from pipeline.errors import UserError


def _get_result_path(run: Run, fingerprint: str, split: str, selection: str, checkpoint: CheckpointKind) -> Path:
    parts = [split, fingerprint[:12]]
    if selection:
        parts.append(xxhash.xxh3_64_hexdigest(selection.encode())[:8])
    if checkpoint == "best":
        parts.append(checkpoint)
    return run.evaluations_path / f"{'-'.join(parts)}.json"


def get_predictions_path(run: Run, result: RunResult) -> Path:
    """Return the path of the CSV file that `run` stores with `result`."""
    path = _get_result_path(run, result.fingerprint, result.split, result.selection, result.checkpoint)
    return path.with_suffix(".csv")


def _read_current_result(run: Run, path: Path) -> RunResult | None:
    """Read the result at `path`. Return None if `run` no longer has the weights that produced it."""
    result, config = read_result(path), run.read_config()
    try:
        weights = read_header(run.get_weights_path(result.checkpoint))
    except (UserError, FileNotFoundError):
        return None  # a new evaluation reports the error
    if not result.weights_hash and config.first_version == 1:  # version 1 stored no hash of the weights
        expected = (weights.notes["step"], config.settings.recipe, config.data.fingerprint)
        if (result.step, result.recipe, result.trained_on.fingerprint) == expected:
            result = replace(result, weights_hash=weights.checksum)
    if result.weights_hash != weights.checksum:
        return None
    return replace(result, run=str(run.path), finished=run.is_finished)


def list_stored_results(run: Run) -> list[RunResult]:
    """Return the stored results of the current weights of `run`."""
    results = (_read_current_result(run, path) for path in sorted(run.evaluations_path.glob("*.json")))
    return [result for result in results if result is not None]


def find_stored_result(
    run: Run, fingerprint: str, split: str, selection: str, checkpoint: CheckpointKind
) -> RunResult | None:
    """Return the current result of `checkpoint` of `run` on the given pack `fingerprint`, `split` and `selection`."""
    path = _get_result_path(run, fingerprint, split, selection, checkpoint)
    return _read_current_result(run, path) if path.exists() else None


def store_result(run: Run, result: RunResult, write_csv: Callable[[Path], None]) -> Path:
    """Store `result` in `run`, keeping an earlier audit of the same weights. Return the path passed to `write_csv`."""
    csv_path = get_predictions_path(run, result)
    path = csv_path.with_suffix(".json")
    run.evaluations_path.mkdir(exist_ok=True)
    with (run.evaluations_path / ".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with suppress(UserError, FileNotFoundError):
            previous = _read_current_result(run, path)
            if result.audit is None and previous is not None and previous.weights_hash == result.weights_hash:
                has_uncounted_ties = result.unanswered and previous.unanswered is None
                result = replace(result, audit=None if has_uncounted_ties else previous.audit)
        write_csv(csv_path)
        write_json(path, serialize_result(result))
    return csv_path
