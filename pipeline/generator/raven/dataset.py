"""Map an index to a RAVEN-style problem, or to its npz file in RAVEN's format."""

from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.families import RAVEN
from pipeline.generator.raven.answer_sets import SymbolicProblem, sample_problem
from pipeline.generator.raven.render import render_panels
from pipeline.problem import Problem
from pipeline.sources.decode import encode_meta_structure, get_structure


def encode_rule_matrix(problem: SymbolicProblem) -> NDArray[np.uint8]:
    """Encode the rules of `problem` as RAVEN's multi-hot `meta_matrix`, of shape `[8, 9]`."""
    columns = RAVEN.rule_columns
    encoded = np.zeros((8, len(columns)), np.uint8)
    for row, rule in enumerate(rule for matrix in problem.matrices for rule in matrix.rules):
        encoded[row, columns.index(rule.relation)] = encoded[row, columns.index(rule.attribute)] = 1
        if (rule.relation, rule.attribute) == ("Constant", "Position"):
            encoded[row, columns.index("Number")] = 1
    return encoded


@dataclass(frozen=True)
class RavenDataset:
    """The unbounded data set for a `seed` and a generator `name`. Each method takes the `index` of a problem."""

    seed: int
    name: str

    regime = ""
    split_cycle = ("train",) * 6 + ("val",) * 2 + ("test",) * 2  # 10 and 7 are coprime: every 70 problems are balanced
    compress_npz = False

    def get_split(self, index: int) -> str:
        return self.split_cycle[index % len(self.split_cycle)]

    def _get_configuration(self, index: int) -> str:
        return list(RAVEN.groups)[index % len(RAVEN.groups)]

    def get_npz_path(self, index: int) -> str:
        return f"{self._get_configuration(index)}/RAVEN_{index // len(RAVEN.groups)}_{self.get_split(index)}.npz"

    def generate_symbolic_problem(self, index: int) -> SymbolicProblem:
        return sample_problem(Random(f"{self.seed}/{index}"), self._get_configuration(index), self.name)

    def generate_problem(self, index: int) -> Problem:
        symbolic = self.generate_symbolic_problem(index)
        return Problem(
            key=self.get_npz_path(index).removesuffix(".npz"),
            split=self.get_split(index),
            panels=render_panels(symbolic.configuration, symbolic.panels),
            target=symbolic.target,
            family=RAVEN.name,
            group=symbolic.configuration,
            rules=encode_rule_matrix(symbolic),
            generator=self.name,
            generator_seed=self.seed,
        )

    def generate_npz(self, index: int) -> dict[str, Any]:
        """Return the arrays of the npz file of problem `index`."""
        problem = self.generate_problem(index)
        assert problem.rules is not None and problem.target is not None
        return {
            "image": problem.panels,
            "target": np.int64(problem.target),
            "predict": np.int64(problem.target),
            "meta_matrix": problem.rules,
            "meta_target": problem.rules.max(axis=0),
            "structure": np.array(get_structure(problem.group), "S"),
            "meta_structure": encode_meta_structure(problem.group),
        }
