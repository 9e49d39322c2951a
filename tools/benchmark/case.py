"""The inputs that all parts of the benchmark use, and the format of a result row."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from ncd.recipes.resolve import ResolvedRecipe, resolve_recipe
from ncd.recipes.settings import RunSettings
from ncd.runs.schema import TrainerConfig
from ncd.studies.timing import Rate, Timer
from ncd.studies.workloads import create_train_step
from ncd.training.step import TrainStep
from ncd.training.trainer import create_training_loader
from pipeline import Loader, Pack
from pipeline.families import IRAVEN_GENERATOR, PGM, PGM_GENERATOR, RAVEN, Family
from pipeline.generator.problems import write_npz_directory
from pipeline.pack.writer import PackOptions, write_pack
from pipeline.sources.decode import SourceDefaults
from pipeline.sources.discovery import open_source
from pipeline.workers import get_core_count
from tools.benchmark.baselines import load_released_batches, load_tuned_batches
from tools.replicate import list_npz_files, replicate_files

Row = dict[str, Any]

_CPU_BATCH_SIZES = {PGM: 8, RAVEN: 2}  # for NCD: at the paper's batch size, a step takes a minute on a CPU
_GENERATORS = {PGM: PGM_GENERATOR, RAVEN: IRAVEN_GENERATOR}
_MAX_GENERATED_PROBLEMS = 200


@dataclass
class BenchmarkCase:
    """One family's data and settings. The files and the pack are created in `scratch_directory` on first use."""

    family: Family
    source_directory: Path | None  # contains npz files; None generates problems instead
    scratch_directory: Path
    timer: Timer
    problem_count: int
    image_size: int | None = None  # None selects the recipe's default, as for `batch_size`
    batch_size: int | None = None

    @property
    def device(self) -> torch.device:
        return self.timer.distributed.device

    @cached_property
    def files(self) -> list[Path]:
        source = self.source_directory
        if source is None:
            source, count = self.scratch_directory / "generated", min(self.problem_count, _MAX_GENERATED_PROBLEMS)
            write_npz_directory(source, count, 0, get_core_count(), _GENERATORS[self.family].name)
        replicate_files(source, self.scratch_directory / "npz", self.problem_count)
        return list_npz_files(self.scratch_directory / "npz")

    @cached_property
    def pack(self) -> Pack:
        return self.create_pack("pack")

    def create_pack(self, name: str, container: str = "webdataset") -> Pack:
        """Pack the files into the subdirectory `name`, as four shards in the `container` format."""
        options = PackOptions(container, shard_size=math.ceil(self.problem_count / 4))
        return write_pack([open_source(self.files[0].parent, SourceDefaults())], self.scratch_directory / name, options)

    def resolve_recipe(self, **overrides: Any) -> ResolvedRecipe:
        """Resolve a recipe, by default NCD, with this case's sizes and `overrides`."""
        sizes = {"image_size": self.image_size, "batch_size": self.batch_size}
        return resolve_recipe(self.family, {**sizes, "split": "all", **overrides})

    def resolve_ncd_recipe(self) -> ResolvedRecipe:
        """Resolve NCD for timing its model, with a smaller default batch size on a CPU."""
        default_batch_size = _CPU_BATCH_SIZES[self.family] if self.device.type == "cpu" else None
        return self.resolve_recipe(batch_size=self.batch_size or default_batch_size)

    def create_step(self, resolved: ResolvedRecipe, **trainer_options: Any) -> TrainStep:
        """Create a training step for `resolved`. `trainer_options` are fields of `TrainerConfig`."""
        return create_train_step(resolved, TrainerConfig(**trainer_options), self.timer.distributed)

    def create_loader(self, resolved: ResolvedRecipe, pack: Pack | None = None, decode: str | None = None) -> Loader:
        """Create the trainer's loader for `resolved` and `decode`, over `pack` or by default this case's pack."""
        pack = self.pack if pack is None else pack
        return create_training_loader(pack, resolved, TrainerConfig(decode=decode), self.timer.distributed)

    def start_baseline_loader(self, name: str, settings: RunSettings) -> Callable[[], torch.Tensor]:
        """Return a function that takes baseline `name`'s next batch. Freeing the function stops the workers."""
        if name == "released":
            return partial(next, load_released_batches(self.files, settings, self.device))
        return partial(next, load_tuned_batches(self.pack, settings, self.device))

    def create_row(
        self, title: str, unit: str, rates: dict[str, Rate], settings: RunSettings | None = None, **metadata: Any
    ) -> Row:
        """Return the result row `title`, with the ratio in `unit` of `rates["ours"]` to every other rate."""
        ratios = {name: rates["ours"][unit] / rate[unit] for name, rate in rates.items() if name != "ours"}
        row = {"what": title, "family": self.family.name, "panels": "real" if self.source_directory else "generated"}
        if settings:
            metadata |= {name: getattr(settings, name) for name in ("image_size", "batch_size", "smooth")}
        return {**row, **metadata, "unit": unit, "rates": rates, "ratios": ratios}
