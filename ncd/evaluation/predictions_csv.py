"""The CSV file of predictions, with one row per problem. It is written and read row by row, to bound memory."""

import codecs
import csv
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from ncd.evaluation.predictions import NO_ANSWER, Predictions, Scores
from pipeline import Pack
from pipeline.atomic_io import open_atomic
from pipeline.pack.format import NO_TARGET
from pipeline.pack.reader import Indices
from pipeline.problem import CANDIDATES

_RELEASE_INTERVAL = 4096  # rows
_SCORE_COLUMNS = [f"score_{index}" for index in range(CANDIDATES)]


def write_predictions_csv(pack: Pack, indices: Indices, predictions: Predictions, path: Path) -> None:
    """Write the `predictions` for `pack`'s problems at `indices` to `path`. The `name` column is the unescaped key."""
    with open_atomic(path) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file), lineterminator="\n")
        writer.writerow(["key", "answer", "prediction", *_SCORE_COLUMNS, "name"])
        for row, (index, candidate, scores) in enumerate(zip(indices, *predictions, strict=True)):
            if row % _RELEASE_INTERVAL == 0:
                pack.release_column_pages()
            key, target = pack.get_key(index), pack.targets[index]
            choices = ("" if choice in (NO_TARGET, NO_ANSWER) else choice for choice in (target, candidate))
            writer.writerow([key, *choices, *map(str, scores), unquote(key, errors="backslashreplace")])


def iter_csv_scores(path: Path, row_count: int) -> Iterator[tuple[str, Scores]]:
    """Yield the key and the scores [8] of each row at `path`. Raise `ValueError` unless there are `row_count` rows."""
    with path.open(encoding="utf-8", newline="") as file:
        for row, _ in zip(csv.DictReader(file), range(row_count), strict=True):
            yield row["key"], np.array([float(row[column]) for column in _SCORE_COLUMNS])
