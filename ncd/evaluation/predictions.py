"""Convert scores to predictions. This module imports no torch, so that a report on stored results does not."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline import Pack, UserError
from pipeline.pack.format import NO_TARGET
from pipeline.pack.reader import Indices
from pipeline.problem import CONTEXT, Pixels

Scores = NDArray[Any]  # [N, 8] of any real dtype, because a cast to float32 can turn distinct scores into a tie

NO_ANSWER = NO_TARGET - 1  # equals no target, not even that of an unlabeled problem


class Predictions(NamedTuple):
    candidates: NDArray[np.int64]  # [N]: a candidate's index, or NO_ANSWER
    scores: Scores


def select_candidates(scores: Scores, read_panels: Callable[[int], Pixels]) -> NDArray[np.int64]:
    """Return the first candidate with the highest score in each row of `scores`.

    A row is `NO_ANSWER` if it contains NaN, or if candidates with different pixels share its highest score.
    `read_panels` maps a row to its problem's stored panels [16, S, S], and is called only for a tie.
    """
    is_highest = scores == scores.max(axis=1, keepdims=True)  # all false in a row that contains NaN
    candidates = np.where(is_highest.any(axis=1), is_highest.argmax(axis=1), NO_ANSWER)
    for row in np.flatnonzero(is_highest.sum(axis=1) > 1).tolist():
        tied_panels = read_panels(row)[CONTEXT:][is_highest[row]]
        if (tied_panels != tied_panels[0]).any():
            candidates[row] = NO_ANSWER
    return candidates


def select_pack_candidates(scores: Scores, pack: Pack, indices: Indices) -> NDArray[np.int64]:
    """Call `select_candidates` on the `scores` of `pack`'s problems at `indices`."""
    return select_candidates(scores, lambda row: pack.decode_records(pack.read_records(indices[row : row + 1]))[0])


def select_candidate(scores: Scores, panels: Pixels) -> int | None:
    """Call `select_candidates` on the `scores` [8] of one problem's `panels`. Return None for no answer."""
    candidate = int(select_candidates(scores[None], lambda _: panels)[0])
    return None if candidate == NO_ANSWER else candidate


def count_unanswered(candidates: NDArray[np.int64]) -> int:
    return int((candidates == NO_ANSWER).sum())


def check_run_scores(scores: Scores, get_problem_name: Callable[[int], object]) -> None:
    """Raise `UserError` if a run's `scores` show that it diverged. `get_problem_name` maps a row to its name."""
    if len(invalid_rows := np.flatnonzero(~np.isfinite(scores.max(axis=1)))):
        raise UserError(
            f"The solver's scores are not finite for problem {get_problem_name(int(invalid_rows[0]))}. "
            "Train it with a lower learning rate."
        )
