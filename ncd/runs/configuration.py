"""A run's configuration: the attributes that determine its weights, except the seed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import xxhash

from ncd.recipes.builtin import BUILTIN_RECIPES
from ncd.runs.checkpoint_io import read_header
from ncd.runs.lineage import find_parent
from ncd.runs.overlap import get_training_selection
from ncd.runs.run import Run
from ncd.runs.schema import CheckpointKind, RunConfig
from pipeline.errors import UserError

_EXCLUDED_SETTINGS = ("recipe", "family", "seed", "split", "only", "without", "fraction")


@dataclass(frozen=True)
class Attribute:
    name: str
    value: str  # a hash, for a file, a run or code
    label: str = field(compare=False)
    always_shown: bool = field(default=False, compare=False)  # even if all rows have it


def _describe_setting(name: str, value: object, config: RunConfig) -> Attribute:
    if name in config.hashes:
        return Attribute(name, config.hashes[name], f"{name}={value}", name in config.code)
    text = "+".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    return Attribute(name, text, f"{name}={'none' if value is None or not text else text}")


def _describe_parent(run: Run, config: RunConfig) -> Attribute:
    value = config.parent_configuration
    if not value:
        parent = find_parent(run)
        value = hash_configuration(parent.run, parent.checkpoint) if parent else config.hashes["init"]
    return Attribute("init", value, f"init={config.settings.init}", always_shown=True)


def describe_settings(run: Run, config: RunConfig) -> Iterator[Attribute]:
    """Yield the recipe of `run`, whose record is `config`, and then its other settings."""
    settings = config.settings
    yield Attribute("recipe", config.hashes.get("recipe", settings.recipe), settings.recipe, always_shown=True)
    if settings.recipe in BUILTIN_RECIPES:
        settings = BUILTIN_RECIPES[settings.recipe].fill_defaults(settings)
    for name, value in sorted(settings.to_dict().items()):
        if name == "init" and name in config.hashes:
            yield _describe_parent(run, config)
        elif name not in _EXCLUDED_SETTINGS:
            yield _describe_setting(name, value, config)
    # A run without file hashes gains these when it resumes, which must not separate it from its other seeds.
    file_hashes = sorted({file.hash for file in config.runtime_files.values()} - {""})
    if file_hashes and all(record.files is not None for record in config.code.values()):
        yield Attribute("files", str(file_hashes), "loaded files")
    if not config.importable:  # its files do not determine its behavior, so it equals no other run
        yield Attribute("run", str(run.path.resolve()), f"run={run.path}", always_shown=True)


def _read_step(run: Run, checkpoint: CheckpointKind) -> int:
    try:
        return int(read_header(run.get_weights_path("last")).notes["step"])
    except (UserError, FileNotFoundError):  # the best weights are usable without the last
        return int(read_header(run.get_weights_path(checkpoint)).notes["step"])


def describe_training(
    run: Run, config: RunConfig, checkpoint: CheckpointKind, test_fingerprint: str = ""
) -> Iterator[Attribute]:
    """Yield the schedule and the data of `run`. The data is always shown unless it has `test_fingerprint`."""
    step, options = _read_step(run, checkpoint), config.launches[-1].options
    if not run.is_finished:
        yield Attribute("steps", f"{step} of {config.steps}", f"unfinished at step {step} of {config.steps}", True)
    else:
        step = config.steps if options.patience else step  # one early-stopping rule stops seeds at different steps
        yield Attribute("steps", str(step), f"steps={step}")
    # Extending a run raises its scheduled learning rate again.
    changes = [(a.to_step, b.from_step) for a, b in pairwise(config.launches) if a.to_step != b.to_step and b.from_step]
    if run.is_finished and step != config.steps:
        changes.append((config.steps, step))
    if config.scheduled and changes:
        label = ", ".join(f"scheduled for {total} steps until step {until}" for total, until in changes)
        yield Attribute("schedule", label, label, always_shown=True)
    if (microbatch_count := max(launch.separate_shares for launch in config.launches)) > 1:
        yield Attribute("microbatches", str(microbatch_count), f"batches split in {microbatch_count}", True)
    if len(precisions := sorted({launch.precision for launch in config.launches})) > 1:
        yield Attribute("precisions", str(precisions), f"in {' and '.join(precisions)}", always_shown=True)
    if config.annotations:
        yield Attribute("annotations", config.annotations, "annotations")
    if config.labels:
        yield Attribute("checkpoint", checkpoint, f"{checkpoint} weights")
        yield _describe_setting("patience", options.patience, config)
        yield _describe_setting("validate_every", options.validate_every, config)
    data, split = config.data, config.settings.split
    yield Attribute("data", data.fingerprint, f"trained on {data.dataset}", data.fingerprint != test_fingerprint)
    if split != "train":
        label = "trained on all splits" if split == "all" else f"trained on the {split} split"
        yield Attribute("split", split, label, always_shown=True)
    if selection := get_training_selection(config.settings).description:
        yield Attribute("selection", selection, selection, always_shown=True)


def hash_configuration(run: Run, checkpoint: CheckpointKind) -> str:
    """Return a hash that is equal for the `checkpoint` weights of runs that differ only in their seed."""
    config = run.read_config()
    attributes = (*describe_settings(run, config), *describe_training(run, config, checkpoint))
    values = {attribute.name: attribute.value for attribute in attributes}
    if not config.importable:  # its path may be reused for other code
        values["run"] = config.name or read_header(run.get_weights_path(checkpoint)).checksum
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())
