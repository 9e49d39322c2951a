"""Declarations of the built-in recipes. Their solvers are imported lazily, because torch would slow `ncd --help`."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ncd.recipes.options import Option, resolve_default
from ncd.recipes.recipe import Recipe
from ncd.recipes.settings import RunSettings
from pipeline.errors import UserError, format_option
from pipeline.families import FAMILIES, PGM, Family

if TYPE_CHECKING:
    from ncd.recipes.solver import Solver

_WARMUP_FRACTION, _DECAY_FRACTION = 0.03, 0.7

_COLUMNS = Option("columns", lambda family: family.column_rules, "Use the columns of the matrix as well as its rows.")
WEIGHTS = Option("weights", "imagenet", "Initialize the ResNet from imagenet, random or a file path.", file=True)
_NCD_OPTIONS = (
    Option("negatives", 4, "Take this many candidates from another problem.", at_least=0, at_most=8, aliases=("k",)),
    Option("decentralise", True, "Subtract the mean feature of the first two rows.", inherited=True),
    Option("dropout", 0.5, "Set the dropout probability before the linear head.", at_least=0, below=1),
    Option("batchnorm", "frozen", "Freeze or train BatchNorm.", choices=("frozen", "train"), inherited=True),
    Option("input_scale", "imagenet", "Scale pixels; raw keeps 0-255.", choices=("imagenet", "raw"), inherited=True),
)

_ENCODER_HELP = "Select the network. With convolutions, the defaults are batch size 64 and 16 epochs."
_CANDIDATES_HELP = "Use this many of the problem's candidates as negatives."
_MEASURE_WEIGHT_HELP = "Set the weight of the windows' measures in a candidate's score."
_ENCODER = Option("encoder", "regions", _ENCODER_HELP, choices=("regions", "convolutions"), inherited=True)
_REGION_OPTIONS = (
    Option("windows", 6, "Measure this many regions per panel.", at_least=1, at_most=6, inherited=True),
    Option("sets", True, "Also encode each panel as sets of attribute values.", inherited=True),
    # Many attributes are constant within a PGM problem, so only the same problem's panels are hard negatives.
    Option("candidates", lambda family: 4 if family.column_rules else 0, _CANDIDATES_HELP, at_least=0, at_most=8),
    Option("neighbours", 4, "Sample in-batch negatives from this many most similar problems.", at_least=1),
    Option("balance", 1.0, "Set the weight of the early loss that keeps all shape and size codes in use.", at_least=0),
    # On PGM, the sets encode most of the measures more exactly.
    Option("measure_weight", lambda family: 0.2 if family.column_rules else 1.0, _MEASURE_WEIGHT_HELP, at_least=0),
)

_MODEL_HELP = (
    "Train this network, given as FILE.py:Class or package.module:Class. "
    "The default is the predictive recipe's network, with that recipe's sizes, learning rate and epochs."
)
_USER_MODEL_OPTIONS = (
    Option("rule_weight", 1.0, "Set the weight of the rule loss, if the network predicts rules.", at_least=0),
    Option("weight_decay", 0.01, "Set AdamW's weight decay, which excludes biases and norm layers.", at_least=0),
)


def get_trapezoid_factor(progress: float) -> float:
    """Return the learning-rate factor at `progress`: linear warmup, a constant phase, and linear decay to zero."""
    return min(progress / _WARMUP_FRACTION, 1.0, (1 - progress) / _DECAY_FRACTION)


def _reject_unused_options(options: Iterable[Option], settings: RunSettings, required_option: str) -> None:
    for option in options:
        if (value := settings[option.name]) != resolve_default(option.default, FAMILIES[settings.family]):
            name = format_option(option.name)
            raise UserError(f"{name} has no effect without {required_option}, but is set to {value}. Remove it.")


def _build_ncd_solver(settings: RunSettings) -> "Solver":
    from ncd.recipes.ncd import NcdSolver

    return NcdSolver(settings)


def _build_region_solver(settings: RunSettings) -> "Solver":
    from ncd.recipes.predictive import RegionSolver

    family = FAMILIES[settings.family]  # the supervised recipe lacks these options, and gets their defaults
    defaults = {option.name: resolve_default(option.default, family) for option in (_COLUMNS, *_REGION_OPTIONS)}
    return RegionSolver(settings, defaults | settings.options)


def _build_predictive_solver(settings: RunSettings) -> "Solver":
    if settings["encoder"] == "regions":
        return _build_region_solver(settings)
    from ncd.recipes.predictive import ConvSolver

    _reject_unused_options(_REGION_OPTIONS, settings, format_option("encoder", "regions"))
    return ConvSolver(settings)


def _build_supervised_solver(settings: RunSettings, model: type | None = None) -> "Solver":
    if model is None:
        _reject_unused_options(_USER_MODEL_OPTIONS, settings, format_option("model"))
        return _build_region_solver(settings)
    from ncd.recipes.supervised import SupervisedSolver

    return SupervisedSolver(settings, model)


def _get_predictive_defaults(family: Family, options: Mapping[str, Any]) -> dict[str, Any]:
    return {"batch_size": 64, "epochs": 16} if options["encoder"] == "convolutions" else {}


def _get_supervised_defaults(family: Family, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the predictive recipe's defaults if its network is trained, which is when `model` is not set."""
    names = ("image_size", "batch_size", "learning_rate", "epochs") if options["model"] is None else ()
    return {name: getattr(PREDICTIVE, name) for name in names}


NCD = Recipe(
    "ncd",
    _build_ncd_solver,
    options=(_COLUMNS, *_NCD_OPTIONS, WEIGHTS),
    image_size=lambda family: 96 if family is PGM else 256,
    batch_size=lambda family: 256 if family is PGM else 64,
    learning_rate=2e-4,
    smooth=False,
    epochs=20,
    negatives=lambda settings: settings["negatives"],
    small_cpu_batches=True,
)
PREDICTIVE = Recipe(
    "predictive",
    _build_predictive_solver,
    options=(_COLUMNS, _ENCODER, *_REGION_OPTIONS),
    image_size=160,
    batch_size=32,
    learning_rate=4e-3,
    epochs=lambda family: 1 if family.column_rules else 5,  # PGM is large enough for a single epoch
    other_defaults=_get_predictive_defaults,
    schedule=get_trapezoid_factor,
)
SUPERVISED = Recipe(
    "supervised",
    _build_supervised_solver,
    labels=True,
    options=(Option("model", None, _MODEL_HELP, code=True, inherited=True), *_USER_MODEL_OPTIONS),
    learning_rate=2e-3,
    epochs=16,
    other_defaults=_get_supervised_defaults,
    schedule=get_trapezoid_factor,
)
BUILTIN_RECIPES = {recipe.name: recipe for recipe in (NCD, PREDICTIVE, SUPERVISED)}
DEFAULT_RECIPE = NCD
DEMO_OPTIONS = (WEIGHTS,)


class DemoConfig(NamedTuple):
    """The settings with which `ncd demo` trains one recipe."""

    recipe: Recipe
    options: dict[str, Any]
    steps: int  # sized for two CPU cores
    validations: int


def get_demo_configs(*, on_gpu: bool) -> list[DemoConfig]:
    """Return the demo's runs. NCD uses larger images if `on_gpu`, and skips validation, which is slow for it."""
    return [
        DemoConfig(NCD, {"image_size": 96 if on_gpu else 48, "batch_size": 16}, 200, validations=0),
        DemoConfig(PREDICTIVE, {}, 500, validations=4),
    ]
