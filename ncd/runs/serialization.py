"""Convert run records to and from JSON. Reading migrates earlier versions in memory and validates the types."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from ncd.recipes.settings import COMMON_NAMES
from ncd.runs.schema import FORMAT, VERSION, Metric, RunConfig, RunResult, TrainerConfig
from pipeline.errors import UserError
from pipeline.families import get_v1_generator_name

Json = dict[str, Any]

# Version 1 stored these for both of its recipes, although only `ncd` used them.
_V1_NCD_OPTIONS = ("negatives", "decentralise", "batchnorm", "input_scale", "dropout", "weights")
_V1_EPOCHS = {"ncd": 20, "predictive": 16}
_SEEN_BY = "context"  # the panels that a result's `seen_in_training` compares


def _add_generator_fields(dataset: Json) -> None:
    dataset |= {"generator": get_v1_generator_name(dataset["generated"]), "generator_seed": None}


def _migrate_config(config: Json, version: int) -> None:
    if version < 2:
        settings = config["settings"]
        for launch in config["launches"]:
            length = TrainerConfig(epochs=launch["options"]["epochs"], steps=launch["options"]["steps"])
            launch["to_step"] = length.get_total_steps(_V1_EPOCHS[settings["recipe"]], config["steps_per_epoch"])
            if settings["batchnorm"] == "train":
                launch["separate_shares"] = launch["processes"] * launch["options"]["accumulate"]
        settings |= {"family": config["data"]["family"], "precision": config["launches"][0]["precision"]}
        if settings["recipe"] == "predictive":
            config["scheduled"] = True
            for name in _V1_NCD_OPTIONS:
                del settings[name]
        _add_generator_fields(config["data"])
        config["first_version"] = 1
    if config["settings"]["recipe"] == "predictive":
        config["settings"].setdefault("encoder", "convolutions")  # the only encoder before the option existed


@contextmanager
def _translate_parse_errors(path: Path, hint: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, msgspec.ValidationError) as error:
        raise UserError(f"{path} is corrupt ({error}). {hint}") from None


def _get_version(fields: Json, path: Path) -> int:
    if (version := fields.get("version", 1)) > VERSION:
        raise UserError(f"{path} has format version {version}; this release reads {VERSION}. Upgrade ncd-rpm.")
    return version


def read_config(path: Path) -> RunConfig:
    """Read the config.json at `path`."""
    with _translate_parse_errors(path, "Restore it from a backup."):
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise UserError(f"{path.parent} is not a run: {path.name} is not in {FORMAT} format. Check the path.")
        _migrate_config(fields, _get_version(fields, path))
        settings = fields["settings"]
        common = {name: settings.pop(name) for name in COMMON_NAMES if name in settings}
        return msgspec.convert({**fields, "settings": {**common, "options": settings}}, RunConfig)


def serialize_config(config: RunConfig) -> Json:
    """Convert `config` to JSON, with the recipe's options flattened into its settings."""
    return {"format": FORMAT, "version": VERSION, **msgspec.to_builtins(config), "settings": config.settings.to_dict()}


def read_result(path: Path) -> RunResult:
    """Read the evaluation result at `path`."""
    with _translate_parse_errors(path, "Delete it, and evaluate again."):
        fields = json.loads(path.read_bytes())
        if _get_version(fields, path) < 2:
            _add_generator_fields(fields)
            _add_generator_fields(fields["trained_on"])
            fields["weights_hash"] = ""  # unknown
        if fields.get("seen_by") != _SEEN_BY:
            fields["seen_in_training"] = None  # it compared candidates too, and is computed again
        return msgspec.convert(fields, RunResult)


def serialize_result(result: RunResult) -> Json:
    """Convert `result` to JSON, omitting an absent audit."""
    fields = {"version": VERSION, **msgspec.to_builtins(result), "seen_by": _SEEN_BY}
    if result.audit is None:
        del fields["audit"]
    return fields


def read_metrics(path: Path) -> list[Metric]:
    """Read the complete lines of `path`. A killed process can leave a partial last line."""
    with _translate_parse_errors(path, "Remove the line that is not JSON."):
        return [msgspec.convert(json.loads(line), Metric) for line in path.read_text().split("\n")[:-1]]


def serialize_metric(metric: Metric) -> Json:
    """Convert `metric` to JSON, omitting unset fields."""
    return {name: value for name, value in vars(metric).items() if value is not None}
