"""Selection of a pack's problems by group (configuration or regime), by rule, and by a seeded fraction."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import UserError, format_option
from pipeline.families import Family

if TYPE_CHECKING:
    from pipeline.pack.reader import Indices, Pack

Mask = NDArray[np.bool_]

_RANDOM_STREAM_ID = (0, 3)  # distinguishes this stream from those of the shuffle and the augmentation


def match_rule_columns(pack: "Pack", indices: "Indices", columns: Iterable[str]) -> Mask:
    """Return a mask over `indices` of the problems in `pack` that have all `columns` set in one rule."""
    required_bits = sum(1 << pack.family.rule_columns.index(column) for column in columns)
    return np.asarray((pack.get_rule_bits(indices) & required_bits == required_bits).any(axis=1))


def match_unannotated(pack: "Pack", indices: "Indices") -> Mask:
    """Return a mask over `indices` of the problems in `pack` that have no rule annotation."""
    return np.asarray(~pack.get_rule_bits(indices).any(axis=1))


def match_group(pack: "Pack", indices: "Indices", group: str) -> Mask:
    """Return a mask over `indices` of the problems in `pack` that belong to `group`."""
    group_mask = np.array([name == group for name in pack.manifest.groups])
    return np.asarray(group_mask[pack.get_column("labels")["group"][indices]])


def _match_filter(pack: "Pack", indices: "Indices", value: str, option: str) -> Mask:
    group = next((name for name, title in pack.family.groups.items() if title == value), None)
    unannotated = match_unannotated(pack, indices) if group is None else match_group(pack, indices, "")
    if unannotated.any():
        metadata = "rule annotations" if group is None else pack.family.group_kind
        raise UserError(
            f"Cannot apply {format_option(option, value)}: {unannotated.sum():,} problems in {pack.location}, such as "
            f"{pack.get_key(indices[unannotated][0])}, have no {metadata}. "
            "Pack the original files, or use a different filter."
        )
    return match_rule_columns(pack, indices, value.split("+")) if group is None else match_group(pack, indices, group)


def _format_choices(family: Family) -> str:
    groups, columns = ", ".join(family.groups.values()), ", ".join(family.rule_columns)
    return f"Choose a {family.group_kind} ({groups}), or columns of one rule joined by + ({columns})."


def _normalize_filter(value: str, family: Family, option: str) -> str:
    lowercase = str(value).strip().lower()
    for name, title in family.groups.items():
        if lowercase in (name.lower(), title.lower()):
            return title
    parts = {part.strip() for part in lowercase.split("+")}
    columns = [column for column in family.rule_columns if column.lower() in parts]
    if len(columns) != len(parts):
        raise UserError(
            f"Unknown {format_option(option)} value {value!r} for {family.title}. {_format_choices(family)}"
        )
    return "+".join(columns)


@dataclass(frozen=True)
class Selection:
    only: tuple[str, ...] = ()  # selects the problems that match any of these filters, or all if there is none
    without: tuple[str, ...] = ()  # excludes the problems that match any of these filters
    fraction: float = 1.0  # of the remaining problems
    seed: int = 0  # determines which problems are in the fraction

    @classmethod
    def from_options(
        cls, family: Family, only: Iterable[str] = (), without: Iterable[str] = (), fraction: float = 1.0, seed: int = 0
    ) -> Self:
        """Validate and normalize the fields for `family`, so that equality ignores the filters' spelling and order."""

        def normalize_filters(values: Iterable[str], option: str) -> tuple[str, ...]:
            values = [values] if isinstance(values, str) else values or ()
            return tuple(sorted({_normalize_filter(value, family, option) for value in values}))

        if not 0 < fraction <= 1:
            raise UserError(f"{format_option('fraction')} is {fraction}. It must be greater than 0 and at most 1.")
        if seed < 0:
            raise UserError(f"{format_option('seed')} is {seed}. It must be at least 0.")
        seed = seed if fraction < 1 else 0
        return cls(normalize_filters(only, "only"), normalize_filters(without, "without"), float(fraction), seed)

    @property
    def description(self) -> str:
        """Text such as "only Center or L-R, without Arithmetic, a fraction of 0.1". Empty if nothing is excluded."""
        filters = {"only": self.only, "without": self.without}
        parts = [f"{option} {' or '.join(values)}" for option, values in filters.items() if values]
        if self.fraction < 1:
            parts.append(f"a fraction of {self.fraction}")
        return ", ".join(parts)

    def find_indices(self, pack: "Pack", split: str) -> "Indices":
        """Return the sorted indices of the selected problems in `split` of `pack`. The result may be empty."""
        indices = pack.get_split_indices(split)
        mask = np.full(len(indices), not self.only)
        for value in self.only:
            mask |= _match_filter(pack, indices, value, "only")
        for value in self.without:
            mask &= ~_match_filter(pack, indices, value, "without")
        indices = indices[mask]
        if self.fraction == 1:
            return indices
        # Taking the lowest of one random key per problem makes a smaller fraction a subset of a larger one.
        sort_keys = np.random.PCG64((self.seed, *_RANDOM_STREAM_ID)).random_raw(len(pack))[indices]
        return np.sort(indices[np.argsort(sort_keys)[: round(self.fraction * len(indices))]])

    def select_indices(self, pack: "Pack", split: str) -> "Indices":
        """Return `find_indices(pack, split)`, or raise `UserError` if it is empty."""
        if not len(indices := self.find_indices(pack, split)):
            raise UserError(
                f"The selection ({self.description}) matches none of the {len(pack.get_split_indices(split)):,} "
                f"problems in split {split} of {pack.location}. {_format_choices(pack.family)}"
            )
        return indices
