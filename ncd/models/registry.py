"""The built-in networks by name. Importing this module does not import torch."""

from pkgutil import resolve_name
from typing import Any, NamedTuple


class ModelEntry(NamedTuple):
    """A registered network. `constructor` is a "module:callable" path, which is imported on first use."""

    constructor: str


MODELS = {
    "ncd": ModelEntry("ncd.models.ncd:NcdModel"),
    "regions": ModelEntry("ncd.models.regions.model:RegionModel"),
    "convolutions": ModelEntry("ncd.models.conv_predictor:ConvPredictor"),
}


def create_model(name: str, **arguments: Any) -> Any:
    """Return the `nn.Module` registered as `name`, constructed from `arguments` with random weights."""
    return resolve_name(MODELS[name].constructor)(**arguments)
