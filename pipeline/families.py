"""Dataset families (RAVEN, PGM), their generators and valid augmentations. It imports neither NumPy nor torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.errors import UserError, format_option

AUGMENTATIONS = SHUFFLE_CANDIDATES, FLIP, SWAP_ROWS, TRANSPOSE = "shuffle-candidates", "flip", "swap-rows", "transpose"


@dataclass(frozen=True, eq=False)
class Family:
    """All properties of a dataset family that the rest of the project depends on."""

    name: str  # the identifier in manifests and options
    title: str
    group_kind: str  # the term for a group of problems: "configuration" or "regime"
    groups: Mapping[str, str]  # directory name -> name in the papers, in the papers' order
    mixes_groups: bool  # whether one dataset contains all groups, rather than one group
    official_counts: Mapping[str, int]  # split -> problem count of one group
    rule_columns: tuple[str, ...]  # the column names of a rule matrix
    relations: tuple[str, ...]  # the columns that name a rule's relation; the others name its subject
    subject_separator: str  # joins the subject columns in a rule's description
    column_rules: bool  # whether rules apply along the columns of the panel matrix as well as its rows
    breakdowns: Mapping[str, Mapping[str, tuple[str, ...]]]  # accuracy table -> row -> columns required in one rule
    ordered_relations: tuple[str, ...] = ()  # relations that break if a column's first two panels are swapped
    counts_rules: bool = False  # whether the rule count varies, so that accuracy is also reported by rule count
    components: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # group -> names, if it has several
    rules_per_component: int = 0  # rows of the rule matrix
    filler_rows: tuple[int, ...] = ()  # rows of the rule matrix that are not rules, even if their columns are set

    @property
    def official_totals(self) -> dict[str, int]:
        """The problem count of each split of one complete dataset."""
        group_count = len(self.groups) if self.mixes_groups else 1
        return {split: count * group_count for split, count in self.official_counts.items()}

    def describe_rules(self, rules: Iterable[Iterable[int]] | None, group: str) -> list[str]:
        """Describe each row of the rule matrix `rules` of a problem in `group`, as in "inner: arithmetic on size"."""
        lines, components = [], self.components.get(group, ())
        for row_index, row in enumerate(() if rules is None else rules):
            columns = [column for column, is_set in zip(self.rule_columns, row, strict=True) if is_set]
            if not columns or row_index in self.filler_rows:
                continue
            relation = " ".join(column for column in columns if column in self.relations)
            subject = self.subject_separator.join(column for column in columns if column not in self.relations)
            line = f"{relation if relation.isupper() else relation.lower()} on {subject.lower()}".replace("_", " ")
            if row_index < len(components) * self.rules_per_component:
                line = f"{components[row_index // self.rules_per_component]}: {line}"
            lines.append(line)
        return lines


_RAVEN_RELATIONS = ("Constant", "Progression", "Arithmetic", "Distribute_Three")
_RAVEN_ATTRIBUTES = ("Number", "Position", "Type", "Size", "Color")

RAVEN = Family(
    name="raven",
    title="RAVEN",
    group_kind="configuration",
    groups={
        "center_single": "Center",
        "distribute_four": "2x2Grid",
        "distribute_nine": "3x3Grid",
        "left_center_single_right_center_single": "L-R",
        "up_center_single_down_center_single": "U-D",
        "in_center_single_out_center_single": "O-IC",
        "in_distribute_four_out_center_single": "O-IG",
    },
    mixes_groups=True,
    official_counts={"train": 6_000, "val": 2_000, "test": 2_000},
    rule_columns=(*_RAVEN_RELATIONS, *_RAVEN_ATTRIBUTES),
    relations=_RAVEN_RELATIONS,
    subject_separator=" and ",
    column_rules=False,
    breakdowns={
        "rule": {name: (name,) for name in _RAVEN_RELATIONS},
        "rule and attribute": {
            f"{relation} on {attribute}": (relation, attribute)
            for relation in _RAVEN_RELATIONS
            for attribute in _RAVEN_ATTRIBUTES
        },
    },
    components={
        "left_center_single_right_center_single": ("left", "right"),
        "up_center_single_down_center_single": ("upper", "lower"),
        "in_center_single_out_center_single": ("outer", "inner"),
        "in_distribute_four_out_center_single": ("outer", "inner"),
    },
    rules_per_component=4,
    filler_rows=(9, 10, 11),  # I-RAVEN-Mesh marks the type, size and color of its mesh as constant, but it has none
)

_PGM_OBJECTS = ("shape", "line")
_PGM_ATTRIBUTES = ("color", "number", "position", "size", "type")
_PGM_RELATIONS = ("progression", "XOR", "OR", "AND", "consistent_union")
_PGM_REGIMES = (
    *("neutral", "interpolation", "extrapolation", "attr.rel.pairs", "attr.rels", "attrs.pairs"),
    *("attrs.shape.color", "attrs.line.type"),
)

PGM = Family(
    name="pgm",
    title="PGM",
    group_kind="regime",
    groups={regime: regime for regime in _PGM_REGIMES},
    mixes_groups=False,
    official_counts={"train": 1_200_000, "val": 20_000, "test": 200_000},
    rule_columns=(*_PGM_OBJECTS, *_PGM_ATTRIBUTES, *_PGM_RELATIONS),
    relations=_PGM_RELATIONS,
    subject_separator=" ",
    column_rules=True,
    breakdowns={
        "relation": {name: (name,) for name in _PGM_RELATIONS},
        "object": {name: (name,) for name in _PGM_OBJECTS},
        "attribute": {name: (name,) for name in _PGM_ATTRIBUTES},
    },
    ordered_relations=("progression",),
    counts_rules=True,
)

FAMILIES = {family.name: family for family in (PGM, RAVEN)}


class GeneratorSpec(NamedTuple):
    name: str  # the identifier in manifests, npz files and `ncd generate --dataset`
    dataset_title: str  # the title of the published dataset
    family: Family


IRAVEN_GENERATOR = GeneratorSpec("iraven", "I-RAVEN", RAVEN)
RAVEN_GENERATOR = GeneratorSpec("raven", "RAVEN", RAVEN)
RAVEN_FAIR_GENERATOR = GeneratorSpec("raven-fair", "RAVEN-FAIR", RAVEN)
PGM_GENERATOR = GeneratorSpec("pgm", "PGM", PGM)

GENERATORS = {spec.name: spec for spec in (IRAVEN_GENERATOR, RAVEN_GENERATOR, RAVEN_FAIR_GENERATOR, PGM_GENERATOR)}
DEFAULT_GENERATOR = IRAVEN_GENERATOR.name
DEFAULT_REGIME = "neutral"


def get_v1_generator_name(generated: bool) -> str:
    """Convert the `generated` flag of pack format 1 and its npz files, which had only one generator, to a name."""
    return IRAVEN_GENERATOR.name if generated else ""


def format_generated_title(generator: str, regime: str, seed: int | None) -> str:
    """Return the title that results show for data from `generator`. `regime` may be empty and `seed` unknown."""
    regime_text = f", regime {regime}" if regime else ""
    seed_text = "seed unknown or mixed" if seed is None else f"seed {seed}"
    title = GENERATORS[generator].dataset_title
    return f"generated {title}-style problems{regime_text}, {seed_text} (not the published set)"


def validate_augmentations(names: Iterable[str], family: Family, *, labels: bool) -> tuple[str, ...]:
    """Return `names` in canonical order. Reject any that could invalidate a problem of `family`, given `labels`."""
    selected, option = {names} if isinstance(names, str) else set(names), format_option("augment")
    if unknown := selected.difference(AUGMENTATIONS):
        raise UserError(f"Unknown {option} value {unknown.pop()!r}. Choose from {', '.join(AUGMENTATIONS)}.")
    if TRANSPOSE in selected and not family.column_rules:
        raise UserError(
            f"Cannot transpose {family.title}: rules apply along rows only. Remove {TRANSPOSE} from {option}."
        )
    if SWAP_ROWS in selected and family.column_rules and not labels:
        raise UserError(
            f"{SWAP_ROWS} requires labels on {family.title}: it breaks a column-wise progression, and only the labels "
            f"identify the problems that have one. Remove {SWAP_ROWS} from {option}, or train with labels."
        )
    return tuple(name for name in AUGMENTATIONS if name in selected)
