"""The problems to evaluate on. This module imports no torch, so that a command can reject a selection quickly."""

from dataclasses import dataclass, field
from functools import cached_property

from pipeline.pack.reader import Indices, Pack
from pipeline.selection import Selection


@dataclass(frozen=True)
class EvalSet:
    """The problems of `pack`'s `split` that match `selection`. `decode` is passed to the loader."""

    pack: Pack
    split: str = "test"
    selection: Selection = field(default_factory=Selection)
    decode: str | None = None

    @cached_property
    def indices(self) -> Indices:
        return self.selection.select_indices(self.pack, self.split)

    @property
    def selection_description(self) -> str:
        """With the split and the pack's fingerprint, this text identifies the problems in a stored result."""
        description = self.selection.description
        return f"{description} by seed {self.selection.seed}" if self.selection.fraction < 1 else description
