"""The trainer's options, and the typed records that a run stores. docs/format.md describes the files.

A new field needs a default that describes the runs stored without it. Any other change needs a new version and a
migration in `serialization.py`.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from ncd.recipes.options import Option, pop_options
from ncd.recipes.recipe import Recipe
from ncd.recipes.settings import RunSettings
from ncd.runtime.environment import Hardware
from ncd.user_code.loading import CodeRecord
from ncd.user_code.runtime_files import RuntimeFile
from pipeline.errors import UserError, format_option

FORMAT, VERSION = "ncd-run", 2
CheckpointKind = Literal["best", "last"]  # the weights with the best validation accuracy, or the latest

EPOCHS = Option("epochs", None, "Number of epochs. A higher value extends a run.", kind=int, at_least=0)
STEPS = Option("steps", None, "Number of steps, instead of epochs. 0 skips training.", kind=int, at_least=0)
ACCUMULATE = Option("accumulate", 1, "Microbatches per process and step, for gradient accumulation.", at_least=1)
COMPILE = Option("compile", None, "Use torch.compile.  [default: on a GPU]", kind=bool)
DECODE = Option("decode", None, "Where panels are decoded.  [default: on the GPU, if any]", choices=("gpu", "host"))
NAME = Option("name", None, "Label of the run. Runs with one name share a row of `ncd compare`.")
EXECUTION_OPTIONS = (
    ACCUMULATE,
    COMPILE,
    Option("fused_kernels", None, "Use NCD's Triton kernels instead of torch.compile.", kind=bool),
    Option("cuda_graph", None, "Replay the step as a CUDA graph.", kind=bool),
    DECODE,
)
TRAINER_OPTIONS = (
    EPOCHS,
    STEPS,
    NAME,
    Option("patience", None, "With labels: stop after this many non-improving validations.", kind=int, at_least=1),
    *EXECUTION_OPTIONS,
    Option("checkpoint_every", 500, "Steps between checkpoints.", at_least=1),
    Option("validate_every", None, "Interval in steps; 0 disables.  [default: each epoch]", kind=int, at_least=0),
    Option("log_every", 20, "Steps between log entries.", at_least=1),
    Option("tracker", None, "One of Accelerate's trackers, such as tensorboard.", many=True),
)


@dataclass(frozen=True)
class TrainerConfig:
    """The values of `TRAINER_OPTIONS` for one launch. Any of them may change when a run is resumed."""

    epochs: int | None = None
    steps: int | None = None
    patience: int | None = None
    accumulate: int = 1
    compile: bool | None = None  # None: only on a GPU
    fused_kernels: bool | None = None
    cuda_graph: bool | None = None
    decode: str | None = None  # None: on the GPU, if there is one
    checkpoint_every: int = 500
    validate_every: int | None = None  # None: each epoch; 0: never
    log_every: int = 20
    trackers: tuple[str, ...] = ()
    name: str | None = None  # None: keep the run's name

    def __post_init__(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise UserError(f"Pass either {format_option('epochs')} or {format_option('steps')}, not both.")
        if self.compile and self.fused_kernels:
            raise UserError(f"Pass either {format_option('compile')} or {format_option('fused_kernels')}, not both.")

    def get_total_steps(self, default_epochs: int, steps_per_epoch: int) -> int:
        """Return `steps`, or else `epochs` (by default `default_epochs`) times `steps_per_epoch`."""
        if self.steps is not None:
            return self.steps
        return (default_epochs if self.epochs is None else self.epochs) * steps_per_epoch


def get_trainer_options(recipe: Recipe | None) -> list[Option]:
    """Return `TRAINER_OPTIONS`, without `name` if `recipe` declares an option of that name or is not known."""
    omit_name = recipe is None or any(NAME.name in (option.name, *option.aliases) for option in recipe.options)
    return [option for option in TRAINER_OPTIONS if not (omit_name and option is NAME)]


def pop_trainer_config(overrides: dict[str, Any], recipe: Recipe | None = None) -> TrainerConfig:
    """Remove the options of `get_trainer_options(recipe)` from `overrides`, and return their values."""
    values = pop_options(get_trainer_options(recipe), overrides)
    return TrainerConfig(trackers=values.pop("tracker", ()), **values)


@dataclass(frozen=True, kw_only=True)
class DatasetInfo:
    """The fields of a pack's manifest that identify its data."""

    dataset: str
    family: str
    regime: str
    generated: bool
    generator: str
    generator_seed: int | None
    fingerprint: str


@dataclass(frozen=True, kw_only=True)
class DatasetRef(DatasetInfo):
    path: str


@dataclass(frozen=True, kw_only=True)
class LaunchRecord:
    from_step: int
    to_step: int  # the end of the schedule that it followed
    processes: int
    precision: str
    compiled: bool
    fused_kernels: bool = False
    cuda_graph: bool = False
    options: TrainerConfig
    hardware: Hardware
    versions: dict[str, str]
    separate_shares: int = 1  # microbatches per batch that BatchNorm normalized separately, as version 1 did


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The content of config.json."""

    settings: RunSettings
    data: DatasetRef
    steps: int
    steps_per_epoch: int
    starting_weights_hash: str
    launches: list[LaunchRecord]
    labels: bool = False  # whether the recipe trains on labels
    inherited_labels: bool = False  # whether the `init` weights were trained on labels
    annotations: str = ""  # a hash of the rules and groups that training uses
    scheduled: bool = False  # whether the learning rate depends on the run's length
    code: dict[str, CodeRecord] = field(default_factory=dict)  # user code, by role
    network: list[str] = field(default_factory=list)  # with user code, the lines of the printed network
    importable: bool = True  # whether the snapshot reproduces the user code; if not, only `name` pools the run
    runtime_files: dict[str, RuntimeFile] = field(default_factory=dict)  # by import path; see `runtime_files.py`
    parent_configuration: str = ""  # `hash_configuration` of the `init` run; empty if it was not recorded
    name: str = ""
    hashes: dict[str, str] = field(default_factory=dict)  # content hashes of settings that name code, a file or a run
    panel_size: int | None = None  # of the training pack, before any resizing; None if not known
    first_version: int = VERSION

    @property
    def uses_labels(self) -> bool:
        return self.labels or self.inherited_labels

    @property
    def starts_from_external_weights(self) -> bool:
        """Whether the initial weights may have been trained outside any run. User code can load them anywhere."""
        return not self.settings.init and (
            bool(self.code) or self.settings.options.get("weights", "random") != "random"
        )


@dataclass(frozen=True)
class Metric:
    """A line of metrics.jsonl: training statistics since the previous line, or a validation result."""

    step: int
    epoch: float | None = None
    seconds: float | None = None  # cumulative training time
    loss: float | None = None
    problems_per_second: float | None = None
    waiting_share: float | None = None
    val_accuracy: float | None = None
    val_seconds: float | None = None


@dataclass
class TrainerState:
    """The counters that a checkpoint stores with its tensors."""

    step: int = 0
    seconds: float = 0.0  # of training, without validation, over all launches
    logged_step: int = 0
    logged_seconds: float = 0.0
    loss_sum: float = 0.0  # since `logged_step`
    waiting_seconds: float = 0.0  # since `logged_step`
    best_step: int | None = None
    best_accuracy: float = -1.0
    validations_since_best: int = 0


@dataclass(frozen=True, kw_only=True)
class AccuracyStats:
    problems: int  # labeled problems only
    correct: int
    accuracy: float | None  # from 0 to 1; None if no problem has a label
    interval: tuple[float, float] | None  # 95% Wilson score interval


@dataclass(frozen=True, kw_only=True)
class AuditRow(AccuracyStats):
    unanswered: int | None = None  # None if it was stored before ties were counted
    answers_unchanged: float


@dataclass(frozen=True)
class Example:
    key: str
    solved: bool
    scores: list[float]


@dataclass(frozen=True, kw_only=True)
class EvalResult(AccuracyStats, DatasetInfo):
    """A solver's accuracy on a selection of a pack's problems."""

    data: str  # the pack's path
    split: str
    selection: str = ""  # a description; empty for the entire split
    unlabelled: int
    unanswered: int | None = None  # labeled or not; None in a stored result that gave ties to the first candidate
    seen_in_training: int | None = None  # problems whose context is in the training set; None if not known
    by: dict[str, dict[str, AccuracyStats]]
    examples: list[Example]
    audit: dict[str, AuditRow] | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingSetRef(DatasetRef):
    split: str
    selection: str = ""


@dataclass(frozen=True, kw_only=True)
class RunResult(EvalResult):
    """An `EvalResult` with the run and the weights that produced it."""

    run: str
    recipe: str
    labels: bool = False  # whether this run or an `init` ancestor trained on labels
    init: str | None = None
    checkpoint: CheckpointKind = "last"
    step: int
    weights_hash: str
    finished: bool
    precision: str
    trained_on: TrainingSetRef
