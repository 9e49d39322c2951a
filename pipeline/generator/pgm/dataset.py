"""Map an index to a PGM-style problem, or to its npz file in DeepMind's format."""

from dataclasses import dataclass
from itertools import compress
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.families import PGM, PGM_GENERATOR
from pipeline.generator.pgm.regimes import REGIMES
from pipeline.generator.pgm.render import render_panels
from pipeline.generator.pgm.rules import RULE_COUNT_PROBABILITIES, RuleSet
from pipeline.generator.pgm.symbolic import SymbolicProblem, sample_problem
from pipeline.problem import PANELS, Problem
from pipeline.sources.filenames import sanitize_key

_HALF_CYCLE = (("train",) * 6 + ("test",)) * 5


def _encode_rule_matrix(rules: RuleSet) -> NDArray[np.uint8]:
    matrix = np.zeros((max(RULE_COUNT_PROBABILITIES), len(PGM.rule_columns)), np.uint8)
    for row, rule in enumerate(rules):
        for column in rule.triple:
            matrix[row, PGM.rule_columns.index(column)] = 1
    return matrix


@dataclass(frozen=True)
class PgmDataset:
    """The unbounded data set for a `seed` and a `regime`. Each method takes the `index` of a problem."""

    seed: int
    regime: str

    name = PGM_GENERATOR.name
    split_cycle = (*_HALF_CYCLE, "val", *_HALF_CYCLE)  # 60 : 1 : 10, like the official 1,200,000 : 20,000 : 200,000
    compress_npz = True  # the published format has 8 bytes per pixel

    def get_split(self, index: int) -> str:
        return self.split_cycle[index % len(self.split_cycle)]

    def _get_file_stem(self, index: int) -> str:
        # As in the published files, ids start at 0 in each split.
        cycle_count, offset = divmod(index, len(self.split_cycle))
        split = self.get_split(index)
        file_id = cycle_count * self.split_cycle.count(split) + self.split_cycle[:offset].count(split)
        return f"PGM_{self.regime}_{split}_{file_id}"

    def get_npz_path(self, index: int) -> str:
        return f"{self.regime}/{self._get_file_stem(index)}.npz"

    def generate_symbolic_problem(self, index: int) -> SymbolicProblem:
        rng = Random(f"{self.regime}/{self.seed}/{index}")
        return sample_problem(rng, REGIMES[self.regime], is_test=self.get_split(index) == "test")

    def generate_problem(self, index: int) -> Problem:
        symbolic = self.generate_symbolic_problem(index)
        return Problem(
            key=sanitize_key(self._get_file_stem(index)),
            split=self.get_split(index),
            panels=render_panels(symbolic.panels),
            target=symbolic.target,
            family=PGM.name,
            group=self.regime,
            rules=_encode_rule_matrix(symbolic.rules),
            generator=self.name,
            generator_seed=self.seed,
        )

    def generate_npz(self, index: int) -> dict[str, Any]:
        """Return the arrays of the npz file of problem `index`."""
        problem = self.generate_problem(index)
        assert problem.rules is not None and problem.target is not None
        size, rule_matrix = problem.panels.shape[-1], problem.rules.astype(np.int64)
        triples = [list(compress(PGM.rule_columns, row)) for row in rule_matrix if row.any()]
        return {
            "image": problem.panels.astype(np.int64).reshape(size, size, PANELS),  # reshaped, not transposed
            "target": np.int64(problem.target),
            "meta_target": rule_matrix.max(axis=0),
            "relation_structure": np.array(triples, "S"),
            "relation_structure_encoded": rule_matrix,
            "regime": np.bytes_(self.regime),
        }
