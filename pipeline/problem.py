"""The in-memory representation of a problem."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]

PANELS = 16
CONTEXT = 8  # panels 0-7 are the matrix, 8-15 the candidates
CANDIDATES = PANELS - CONTEXT
SPLITS = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class Problem:
    key: str
    split: str
    panels: Pixels  # [16, S, S]
    target: int | None  # the index of the correct candidate, 0-7; None if the problem has no label
    family: str  # a key of FAMILIES
    group: str = ""  # RAVEN's configuration or PGM's regime; empty if unknown
    rules: NDArray[np.uint8] | None = None  # [rules, columns] of 0 and 1; see Family.rule_columns
    generator: str = ""  # a key of GENERATORS; empty for published data
    generator_seed: int | None = None  # None for published data, or if the seed is unknown

    @property
    def generated(self) -> bool:
        """Whether the problem comes from `ncd generate` rather than a published dataset."""
        return bool(self.generator)
