"""The definitions of the NCD paper's experiments. `ncd --help` lists them, so this module imports no torch."""

from typing import Any, NamedTuple

from ncd.recipes.builtin import NCD, WEIGHTS
from pipeline.families import IRAVEN_GENERATOR, PGM, PGM_GENERATOR, RAVEN, RAVEN_GENERATOR, Family

RECIPE = NCD
SPLIT = "all"  # the paper trains on every split, without labels
OPTIONS = (WEIGHTS,)  # the recipe options that a user may override


class Variant(NamedTuple):
    name: str
    run_name: str
    options: dict[str, Any]
    table_iv_row: str = ""  # the row with its published accuracy, if that differs from `name`


class Experiment(NamedTuple):
    variants: tuple[Variant, ...]
    datasets: tuple[tuple[str, str], ...]  # the generator and the regime of each
    family: Family | None = None  # the required family, if any
    by_group: bool = False
    legend: str = ""


def _create_variant(name: str, negatives: int = 4, *, decentralize: bool = True, table_iv_row: str = "") -> Variant:
    run_name = f"k{negatives}" if decentralize else f"k{negatives}-no-decentralise"
    return Variant(name, run_name, {"negatives": negatives, "decentralise": decentralize}, table_iv_row)


_FULL_METHOD = _create_variant("NCD")
_ABLATIONS = (
    Variant("NCD#", "untrained", {"epochs": None, "steps": 0}),
    _create_variant("NCD-(NA+D)", 0, decentralize=False),
    _create_variant("NCD-NA", 0),
    _create_variant("NCD-D", decentralize=False),
    _FULL_METHOD,
)
_ABLATION_LEGEND = "NCD# is untrained. -NA disables negative answers, and -D disables decentralization."
_FIGURE_7_ROWS = {0: "NCD-NA", 4: "NCD"}  # the paper's text gives no other value of Figure 7
_PGM_DATASETS = tuple((PGM_GENERATOR.name, regime) for regime in ("neutral", "interpolation", "extrapolation"))
_RAVEN_DATASETS = ((RAVEN_GENERATOR.name, ""), (IRAVEN_GENERATOR.name, ""))

EXPERIMENTS = {
    "table1": Experiment((_FULL_METHOD,), _PGM_DATASETS[:1], PGM),
    "table2": Experiment((_FULL_METHOD,), _RAVEN_DATASETS, RAVEN, by_group=True),
    "table3": Experiment((_FULL_METHOD,), _PGM_DATASETS, PGM),
    "table4": Experiment(_ABLATIONS, (_PGM_DATASETS[0], *_RAVEN_DATASETS), legend=_ABLATION_LEGEND),
    "figure7": Experiment(
        tuple(_create_variant(f"k = {k}", k, table_iv_row=_FIGURE_7_ROWS.get(k, "")) for k in (0, 2, 4, 6, 8)),
        (_PGM_DATASETS[0], *_RAVEN_DATASETS),
        legend="k is the number of candidates that are replaced by those of another problem.",
    ),
}
