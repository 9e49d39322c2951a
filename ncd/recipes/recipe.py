"""The declaration of a recipe: its solver, options, defaults and learning-rate schedule."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any

from ncd.recipes.options import Option, resolve_default
from ncd.recipes.settings import RunSettings
from pipeline.families import FAMILIES, Family

if TYPE_CHECKING:
    from ncd.recipes.solver import Solver


def get_constant_factor(progress: float) -> float:
    """Return the learning-rate factor 1 at every `progress`."""
    return 1.0


def _get_no_overrides(family: Family, options: Mapping[str, Any]) -> Mapping[str, Any]:
    return {}


def _get_zero_negatives(settings: RunSettings) -> int:
    return 0


@dataclass(frozen=True)
class Recipe:
    """A training method. `image_size`, `batch_size`, `learning_rate` and `epochs` may be functions of the family.

    Args:
        name: The name in messages and help texts.
        solver: Builds the `Solver` from the run's settings, with a keyword argument for each `code` option that is set.
        labels: Whether batches contain labels. If so, the weights with the best validation accuracy are also saved.
        options: The recipe-specific options.
        image_size: The default side of a panel, in pixels.
        batch_size: The default global batch size.
        learning_rate: The default peak learning rate.
        smooth: Whether panels are resized with antialiasing by default, instead of by nearest-neighbor sampling.
        epochs: The default number of epochs.
        other_defaults: Maps the family and the values of `options` to overrides of the five defaults above.
        schedule: Maps the completed fraction of the run to a factor on every learning rate.
        negatives: Maps the settings to the number of candidates that the loader takes from another problem.
        small_cpu_batches: Whether to score and profile in smaller batches on a CPU, where a full one takes a minute.
    """

    name: str
    solver: Callable[..., "Solver"]
    _: KW_ONLY
    labels: bool = False
    options: tuple[Option, ...] = ()
    image_size: int | Callable[[Family], int] = 80
    batch_size: int | Callable[[Family], int] = 64
    learning_rate: float | Callable[[Family], float] = 1e-3
    smooth: bool = True
    epochs: int | Callable[[Family], int] = 10
    other_defaults: Callable[[Family, Mapping[str, Any]], Mapping[str, Any]] = _get_no_overrides
    schedule: Callable[[float], float] = get_constant_factor
    negatives: Callable[[RunSettings], int] = _get_zero_negatives
    small_cpu_batches: bool = False

    def fill_defaults(self, settings: RunSettings) -> RunSettings:
        """Return a stored run's `settings` with the defaults of the options that were added after it was saved."""
        defaults = {option.name: resolve_default(option.default, FAMILIES[settings.family]) for option in self.options}
        return replace(settings, options=defaults | settings.options)
