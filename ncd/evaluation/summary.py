"""Summarize predictions as a result's fields, also for a stored result that lacks `unanswered`. Imports no torch."""

import csv
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ncd.evaluation.metrics import compute_breakdowns, score_predictions
from ncd.evaluation.predictions import Predictions, Scores, count_unanswered, select_pack_candidates
from ncd.evaluation.predictions_csv import iter_csv_scores
from ncd.runs.results import get_predictions_path
from ncd.runs.run import Run
from ncd.runs.schema import Example, RunResult
from pipeline import Pack, UserError
from pipeline.pack.format import NO_TARGET
from pipeline.pack.reader import Indices
from pipeline.problem import CANDIDATES

CSV_ERRORS = (OSError, csv.Error, KeyError, TypeError, ValueError)  # from a missing or corrupt file
_EXAMPLE_COUNT = 3  # the report shows this many solved problems, and as many failed ones


def _select_examples(pack: Pack, indices: Indices, predictions: Predictions) -> list[Example]:
    """Spread the examples evenly over the split, and so over the configurations."""
    targets = pack.targets[indices]
    is_correct = predictions.candidates == targets
    examples = []
    for solved, mask in ((True, is_correct), (False, ~is_correct & (targets != NO_TARGET))):
        for rows in filter(len, np.array_split(np.flatnonzero(mask), _EXAMPLE_COUNT)):
            row = rows[len(rows) // 2]
            examples.append(Example(pack.get_key(indices[row]), solved, predictions.scores[row].astype(float).tolist()))
    return examples


def summarize_predictions(pack: Pack, split: str, indices: Indices, predictions: Predictions) -> dict[str, Any]:
    """Return the fields of an `EvalResult` that `predictions` for `indices` of `pack`'s `split` determine."""
    candidates, targets = predictions.candidates, pack.targets[indices]
    return {
        **asdict(score_predictions(candidates, targets)),
        "unlabelled": int((targets == NO_TARGET).sum()),
        "unanswered": count_unanswered(candidates),
        "by": compute_breakdowns(pack, split, indices, candidates),
        "examples": _select_examples(pack, indices, predictions),
    }


def read_stored_scores(run: Run, result: RunResult, pack: Pack) -> tuple[Indices, Scores]:
    """Return the indices in `pack` and the scores of the problems of `result`, from its CSV file in `run`."""
    path, row_count = get_predictions_path(run, result), result.problems + result.unlabelled
    indices, scores = np.empty(row_count, np.int64), np.empty((row_count, CANDIDATES), np.float32)
    for row, (key, row_scores) in enumerate(iter_csv_scores(path, row_count)):
        if (index := pack.find_index(key)) is None:
            raise ValueError(f"{path} has key {key}, which is not in {pack.location}. Run `ncd evaluate` again.")
        indices[row], scores[row] = index, row_scores
    return indices, scores


def upgrade_result(run: Run, result: RunResult, pack: Pack | None) -> RunResult | None:
    """Recompute a stored `result` that gave ties to the first candidate from its CSV file in `run`, and `pack`.

    Return None if that file is unreadable, or if it has a tie and the pixels in `pack` are unavailable. An audit's
    scores are not stored, so it is retained only for a solver that left no problem unanswered.
    """
    path, row_count = get_predictions_path(run, result), result.problems + result.unlabelled
    with suppress(*CSV_ERRORS):
        if pack is not None:
            with suppress(UserError):  # a remote pack may require credentials
                indices, scores = read_stored_scores(run, result, pack)
                predictions = Predictions(select_pack_candidates(scores, pack, indices), scores)
                fields = summarize_predictions(pack, result.split, indices, predictions)
                return replace(result, **fields, audit=None if fields["unanswered"] else result.audit)
        if all((row == row.max()).sum() == 1 for _, row in iter_csv_scores(path, row_count)):
            return replace(result, unanswered=0)
    return None
