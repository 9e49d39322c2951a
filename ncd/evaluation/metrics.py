"""Accuracy with intervals: overall, per configuration, and per rule."""

import math

import numpy as np
from numpy.typing import NDArray

from ncd.runs.schema import AccuracyStats
from pipeline.pack.format import NO_TARGET
from pipeline.pack.reader import Indices, Pack
from pipeline.selection import Mask, match_group, match_rule_columns

_Z_95 = 1.959964


def compute_accuracy(correct_count: int, problem_count: int) -> AccuracyStats:
    """Return `correct_count / problem_count`, with Wilson's 95% interval, which is valid at small counts too."""
    if not problem_count:
        return AccuracyStats(problems=0, correct=0, accuracy=None, interval=None)
    accuracy, correction = correct_count / problem_count, _Z_95**2 / problem_count
    center = (accuracy + correction / 2) / (1 + correction)
    radius = math.sqrt(correction * accuracy * (1 - accuracy) + correction**2 / 4) / (1 + correction)
    interval = max(center - radius, 0.0), min(center + radius, 1.0)
    return AccuracyStats(problems=problem_count, correct=correct_count, accuracy=accuracy, interval=interval)


def score_predictions(predictions: NDArray[np.int64], targets: NDArray[np.int64]) -> AccuracyStats:
    """Return the accuracy of `predictions`, over the problems that have a label in `targets`."""
    is_labelled = targets != NO_TARGET
    return compute_accuracy(int((predictions == targets)[is_labelled].sum()), int(is_labelled.sum()))


def _build_subset_masks(pack: Pack, indices: Indices) -> dict[str, dict[str, Mask]]:
    """A problem has several rules, and counts under each of them."""
    family, subsets = pack.family, {}
    if family.mixes_groups:
        titles = {**family.groups, "": "unknown"}
        subsets[family.group_kind] = {title: match_group(pack, indices, name) for name, title in titles.items()}
    for heading, rows in family.breakdowns.items():
        subsets[heading] = {name: match_rule_columns(pack, indices, columns) for name, columns in rows.items()}
    if family.counts_rules:
        counts = np.count_nonzero(pack.get_rule_bits(indices), axis=1)
        subsets["number of rules"] = {str(count): counts == count for count in range(1, counts.max() + 1)}
    return subsets


def compute_breakdowns(
    pack: Pack, split: str, indices: Indices, predictions: NDArray[np.int64]
) -> dict[str, dict[str, AccuracyStats]]:
    """Return the accuracy of `predictions` for `pack`'s problems at `indices`, by heading and row.

    The rows are those with a labelled problem in all of `split`, so a row that a selection empties has 0 problems.
    """
    split_indices = pack.get_split_indices(split)
    positions, targets = np.searchsorted(split_indices, indices), pack.targets[indices]
    is_labelled, tables = pack.targets[split_indices] != NO_TARGET, {}
    for heading, split_masks in _build_subset_masks(pack, split_indices).items():
        if masks := {name: mask[positions] for name, mask in split_masks.items() if is_labelled[mask].any()}:
            tables[heading] = {
                name: score_predictions(predictions[mask], targets[mask]) for name, mask in masks.items()
            }
    return tables
