"""Indices of the panels in each line of the matrix. A line is a row or, if `columns` is true, also a column."""

# Two complete lines, then the first two panels of the line that a candidate completes.
_ROWS = ((0, 1, 2), (3, 4, 5), (6, 7))
_COLUMNS = ((0, 3, 6), (1, 4, 7), (2, 5))
_CANDIDATE_PANELS = range(8, 16)


def _get_directions(columns: bool) -> tuple[tuple[tuple[int, ...], ...], ...]:
    return (_ROWS, _COLUMNS) if columns else (_ROWS,)


def get_prediction_tasks(columns: bool) -> list[tuple[int, ...]]:
    """Return [2 * directions, 6]: the two complete lines in both orders, as five context panels and the target."""
    return [(*a, *b) for first, second, _ in _get_directions(columns) for a, b in ((first, second), (second, first))]


def get_answer_contexts(columns: bool) -> list[tuple[int, ...]]:
    """Return [2 * directions, 5]: each complete line, followed by the two given panels of the third line."""
    return [(*example, *third) for first, second, third in _get_directions(columns) for example in (first, second)]


def get_line_indices(columns: bool) -> list[list[tuple[int, ...]]]:
    """Return [directions, 10, 3]: the two complete lines, then the third line with each candidate."""
    return [
        [first, second, *((*third, candidate) for candidate in _CANDIDATE_PANELS)]
        for first, second, third in _get_directions(columns)
    ]
