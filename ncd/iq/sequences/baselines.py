"""The sequence solvers that the IQ10k paper compares. All but OEIS use only the terms before the first blank."""

import gzip
import math
import operator
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import product
from pathlib import Path

import numpy as np
from click import ClickException
from numpy.lib.stride_tricks import sliding_window_view

from ncd.iq.question import Answer
from ncd.iq.sequences.arithmetic import normalize_number
from ncd.iq.sequences.series import Series

_Column = list[Fraction]  # an expression's value at each position of the series, and then at the next position
_Fit = tuple[str, Fraction]  # (expression, its value at the next position)

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def read_oeis(path: Path) -> str:
    """Return the sequence lines of the OEIS `stripped` file at `path`, sorted by A-number."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        lines = sorted(line.strip() for line in file if re.match(r"A\d{6} ,", line))
    if not lines:
        raise ClickException(f"--oeis {path} is not an OEIS `stripped` file. Download stripped.gz from oeis.org.")
    return "\n".join(lines)


def solve_with_oeis(table: str, series: Series) -> Answer | None:
    """Fill the blanks of `series` from the first sequence in `table`, a result of `read_oeis`, that contains it."""
    pattern = "".join(r",(-?\d+)" if number is None else f",{number}" for number in series.numbers)
    if match := re.search(pattern + ",", table):
        line_start = table.rfind("\n", 0, match.start()) + 1
        return series.make_answer(tuple(map(int, match.groups())), f"OEIS {table[line_start : line_start + 7]}")
    return None


def _solve_right_operand(target: _Column, left: _Column) -> Iterator[tuple[str, _Column]]:
    """Yield each operator with the right operand for which `left <operator> right == target`."""
    yield "+", list(map(operator.sub, target, left))
    yield "-", list(map(operator.sub, left, target))
    if all(left):
        yield "*", list(map(operator.truediv, target, left))
    if all(target) and all(left):
        yield "/", list(map(operator.truediv, left, target))


def _fit_expression(target: _Column, atoms: list[tuple[str, _Column]], size: int, allow_auxiliary: bool) -> _Fit | None:
    """Return an expression over `atoms` that has `size` operators and equals `target`."""
    if size == 0:
        if len(set(target)) == 1 and target[0].denominator < 10:
            return str(target[0]), target[0]
        if fit := next(((text, column[-1]) for text, column in atoms if column[:-1] == target), None):
            return fit
        fit = _induce_formula(target, (0, 1), allow_auxiliary=False) if allow_auxiliary else None
        return fit and (f"b(n), with b(n) = {fit[0].replace('a(', 'b(')}", fit[1])
    squares = [(f"{text}^2", [value * value for value in column]) for text, column in atoms]
    constants = [(str(c), [Fraction(c)] * (len(target) + 1)) for c in (1, 2, 3)] if size > 1 else []
    for text, left in (*atoms, *squares, *constants):
        for symbol, right in _solve_right_operand(target, left):
            if (fit := _fit_expression(right, atoms, size - 1, allow_auxiliary)) and (fit[1] or symbol != "/"):
                return f"{text} {symbol} ({fit[0]})", _OPERATORS[symbol](left[-1], fit[1])
    return None


def _induce_formula(terms: _Column, sizes: Sequence[int], *, allow_auxiliary: bool) -> _Fit | None:
    for size, order in product(sizes, range(4)):
        if len(terms) - order >= 2 + (size > 1):
            indices = range(order, len(terms) + 1)
            atoms = [(f"a(n-{lag})", [terms[i - lag] for i in indices]) for lag in range(1, order + 1)]
            atoms.append(("n", [Fraction(i + 1) for i in indices]))
            if fit := _fit_expression(terms[order:], atoms, size, allow_auxiliary):
                return fit
    return None


def solve_semi_analytic(series: Series) -> Answer | None:
    """Solve `series` after Siebers and Schmid (2012): smallest expression first, with at most one auxiliary series."""
    terms = [Fraction(term) for term in series.numbers_before_blank]
    for sizes, allow_auxiliary in (((0, 1), False), ((1,), True), ((2,), False)):
        if fit := _induce_formula(terms, sizes, allow_auxiliary=allow_auxiliary):
            return series.make_answer((normalize_number(fit[1]),), f"a(n) = {fit[0]}")
    return None


def _train_networks(windows: list[np.ndarray]) -> np.ndarray:
    """Train one network per `[examples + 1, 4]` array in `windows`, batched. Return the last rows' predictions."""
    max_length = max(map(len, windows))
    data = np.stack([np.pad(rows, ((max_length - len(rows), 0), (0, 0))) for rows in windows])
    mask = np.stack([np.arange(max_length) >= max_length - len(rows) for rows in windows])[..., None] * 1.0
    mask[:, -1] = 0
    learning_rate = 0.125 * mask / np.maximum(mask.sum(1, keepdims=True) / 4, 1)  # or long series would diverge
    inputs, targets = np.concatenate([data[..., :3], np.ones_like(mask)], -1), data[..., 3:]
    rng = np.random.default_rng(0)
    hidden_weights, output_weights, bias = (
        np.tile(rng.uniform(-0.5, 0.5, shape), (len(data), 1, 1)) for shape in ((4, 3), (3, 1), (1, 1))
    )
    for _ in range(10_000):
        hidden = np.tanh(inputs @ hidden_weights)
        outputs = hidden @ output_weights + bias
        error = (outputs - targets) * learning_rate
        hidden_weights -= inputs.mT @ (error * output_weights.mT * (1 - hidden**2))
        output_weights -= hidden.mT @ error
        bias -= error.sum(1, keepdims=True)
    return np.asarray(outputs[:, -1, 0])


def solve_with_networks(batch: Sequence[Series]) -> list[Answer | None]:
    """Solve each series in `batch` after Ragni and Klein (2011): a new 3-3-1 tanh network on sliding windows."""
    answers: list[Answer | None] = [None] * len(batch)
    # Zero padding gives a short series one training window.
    inputs = {i: [0] * (4 - len(terms)) + terms for i, s in enumerate(batch) if (terms := s.numbers_before_blank)}
    scales = {i: 10.0 ** len(str(math.ceil(max(max(terms), -min(terms))))) for i, terms in inputs.items()}
    windows = [sliding_window_view(np.array([*terms, 0], float) / scales[i], 4) for i, terms in inputs.items()]
    with np.errstate(all="ignore"):
        outputs = _train_networks(windows).tolist() if windows else []
    for i, output in zip(inputs, outputs, strict=True):
        if math.isfinite(prediction := output * scales[i]):
            fillings = list(batch[i].fillings.values()) or [(round(prediction),)]
            nearest = min(fillings, key=lambda filling, prediction=prediction: abs(filling[0] - prediction))
            answers[i] = batch[i].make_answer(nearest, f"the network gives {prediction:.4g}")
    return answers


def solve_with_sympy(series: Series) -> Answer | None:
    """Solve `series` with SymPy, as a substitute for Mathematica: a linear recurrence, then a rational function."""
    import sympy
    from sympy.concrete.guess import find_simple_recurrence_vector
    from sympy.polys.polyfuncs import rational_interpolate

    terms = [sympy.Rational(term.numerator, term.denominator) for term in series.numbers_before_blank[-12:]]
    n = sympy.Symbol("n")

    def generate_predictions() -> Iterator[tuple[sympy.Expr, str]]:
        with suppress(ArithmeticError, IndexError):
            leading, *weights = find_simple_recurrence_vector(terms)
            if weights and leading:
                value = -sum(map(operator.mul, weights, terms[::-1])) / leading
                yield value, f"the recurrence with coefficients {[leading, *weights]}"
        for degree in reversed(range(len(terms) - 1)):  # fitted to all terms but the last, which validates the fit
            with suppress(ArithmeticError, ValueError):
                formula = sympy.cancel(rational_interpolate(list(enumerate(terms[:-1], 1)), degree, X=n))
                if formula.subs(n, len(terms)) == terms[-1]:
                    yield formula.subs(n, len(terms) + 1), f"a(n) = {formula}"

    for value, explanation in generate_predictions() if len(terms) > 2 else ():
        if value.is_Rational:
            return series.make_answer((normalize_number(Fraction(int(value.p), int(value.q))),), explanation)
    return None
