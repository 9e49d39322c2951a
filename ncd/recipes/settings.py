"""The options that all recipes share, and the settings that define a run."""

from dataclasses import dataclass, field, fields
from typing import Any

from ncd.recipes.options import Option
from pipeline.families import AUGMENTATIONS

SPLIT = Option("split", "train", "Train on this split.", choices=("train", "val", "test", "all"))
SEED = Option("seed", 0, "Seed the weights, the data order and all noise.", at_least=0, at_most=2**32 - 1)
IMAGE_SIZE = Option("image_size", None, "Resize panels to this side, in pixels.", kind=int, at_least=16, at_most=1024)
BATCH_SIZE = Option("batch_size", None, "Use this many problems per step, over all processes.", kind=int, at_least=1)
_PRECISIONS = ("auto", "fp32", "bf16", "fp16")
PRECISION = Option("precision", "auto", "Set the precision; auto selects the device's fastest.", choices=_PRECISIONS)
AUGMENT = Option("augment", None, "Apply this random augmentation. Repeat for more.", choices=AUGMENTATIONS, many=True)
SMOOTH = Option("smooth", None, "Resize with antialiasing, or by nearest neighbor.", kind=bool, opposite="nearest")
_ONLY_HELP = "Select a configuration, regime or rule, such as Center or line+XOR. Repeat for more."
SELECTION_OPTIONS = (
    Option("only", None, _ONLY_HELP, many=True),
    Option("without", None, "Exclude a configuration, regime or rule. Repeat for more.", many=True),
    Option("fraction", 1.0, "Select this fraction of the problems, sampled with the seed.", above=0, at_most=1),
)

# Each recipe supplies the defaults of batch_size, image_size, learning_rate and smooth.
COMMON_OPTIONS = (
    BATCH_SIZE,
    IMAGE_SIZE,
    Option("learning_rate", None, "Set the peak learning rate.", kind=float, above=0, aliases=("lr",)),
    SEED,
    SPLIT,
    *SELECTION_OPTIONS,
    AUGMENT,
    SMOOTH,
    Option("init", None, "Initialize the weights from this run."),
    PRECISION,
)


@dataclass(frozen=True)
class RunSettings:
    """The recipe, the dataset family and all option values. A run resumes only with equal settings."""

    # A new field needs a default that describes the runs stored before it was added.
    recipe: str
    family: str
    image_size: int
    batch_size: int
    learning_rate: float
    smooth: bool
    split: str = "train"
    seed: int = 0
    precision: str = "auto"  # a stored run has the resolved precision of its first launch
    only: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    fraction: float = 1.0
    augment: tuple[str, ...] = ()
    init: str | None = None
    options: dict[str, bool | int | float | str | list[str] | None] = field(default_factory=dict)  # recipe-specific

    def __getitem__(self, name: str) -> Any:
        return self.options[name]

    def to_dict(self) -> dict[str, Any]:
        """Return the common and the recipe-specific settings in one flat dictionary."""
        return {name: getattr(self, name) for name in COMMON_NAMES} | self.options


COMMON_NAMES = tuple(setting.name for setting in fields(RunSettings) if setting.name != "options")
