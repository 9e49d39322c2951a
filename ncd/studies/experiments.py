"""Run the experiments that `paper.py` defines, as sets of resumable runs."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ncd.evaluation.eval_set import EvalSet
from ncd.evaluation.evaluate import get_or_compute_result
from ncd.recipes.options import resolve_default
from ncd.recipes.resolve import resolve_recipe
from ncd.reports import published
from ncd.reports.compare import ACCURACY_NOTE, OVERLAP_HEADING, format_mean_accuracy, format_overlap_range
from ncd.reports.text import Table
from ncd.runs.run import Run
from ncd.runs.schema import DatasetInfo, RunResult
from ncd.runtime.distributed import DistributedContext
from ncd.studies import paper
from ncd.training.plan import build_training_plan
from ncd.training.trainer import run_training
from pipeline import Pack, UserError, open_pack
from pipeline.errors import format_option
from pipeline.families import DEFAULT_GENERATOR
from pipeline.generator.problems import create_generated_source, open_dataset, validate_problem_count
from pipeline.pack.format import MANIFEST
from pipeline.pack.writer import PackOptions, write_pack

_PUBLISHED_PANEL_SIZE = 160


def generate_pack(
    path: Path, count: int, distributed: DistributedContext, generator: str = DEFAULT_GENERATOR, regime: str = ""
) -> Pack:
    """Write or resume a pack of `count` problems of `generator` and `regime` at `path`. Every rank must call this."""

    def write_problems() -> None:
        validate_problem_count(count, open_dataset(0, generator, regime))
        write_pack([create_generated_source(count, 0, generator, regime)], path, PackOptions())

    distributed.broadcast_from_main(write_problems)
    with distributed.sync_errors():  # a machine without rank 0's file system generates an identical copy
        if os.environ.get("LOCAL_RANK") == "0" and not (path / MANIFEST).exists():
            write_problems()
    return open_pack(path)


def generate_packs(name: str, count: int, output_directory: Path, distributed: DistributedContext) -> Iterator[Pack]:
    """Yield a generated pack of `count` problems under `output_directory` for each dataset of experiment `name`."""
    for generator, regime in paper.EXPERIMENTS[name].datasets:
        path = output_directory / "packs" / "-".join(filter(None, (generator, regime, str(count))))
        yield generate_pack(path, count, distributed, generator, regime)


def _list_deviations(pack: Pack, run: Run) -> Iterator[str]:
    """Yield each difference between `run`, which trains the full method on `pack`, and the paper's protocol."""
    config, family, manifest = run.read_config(), pack.family, pack.manifest
    if manifest.generated:
        yield "generated problems"
    elif published.find_published_dataset(config.data) not in published.NCD.figures:
        yield "data that is not identified as one of the paper's datasets"
    if len(pack) != (official_count := sum(family.official_totals.values())):
        yield f"{len(pack):,} problems instead of {official_count:,}"
    if manifest.panel_size != _PUBLISHED_PANEL_SIZE:
        yield f"panels stored at {manifest.panel_size} px"
    paper_options = {"recipe": paper.RECIPE, "split": paper.SPLIT, "precision": "fp32"}
    expected = resolve_recipe(family, paper_options).settings.to_dict()
    for name, value in config.settings.to_dict().items():
        if name != "seed" and value != expected[name]:
            yield f"{name.replace('_', ' ')} {value}"
    paper_epochs = resolve_default(paper.RECIPE.epochs, family)
    if config.steps != paper_epochs * config.steps_per_epoch:
        yield f"{config.steps / config.steps_per_epoch:.3g} epochs ({config.steps:,} steps) instead of {paper_epochs}"


def _describe_protocol(pack: Pack, run: Run) -> str:
    deviations = ", ".join(_list_deviations(pack, run))
    protocol = f"deviates from the paper's protocol by {deviations}" if deviations else "follows the paper's protocol"
    return f"{pack.manifest.title}, fingerprint {pack.manifest.fingerprint[:12]}: {protocol}."


def _build_rows(pack: Pack, variant: paper.Variant, results: list[RunResult], by_group: bool) -> Iterator[list[str]]:
    title, dataset = pack.manifest.title, published.find_published_dataset(DatasetInfo(**pack.manifest.dataset_info))

    def quote_accuracy(accuracies: dict[str, Any], key: str) -> str:
        return "-" if accuracies.get(key) is None else f"{accuracies[key]:g} ({dataset})"

    ablations = {"NCD": published.NCD.figures.get(dataset), **published.NCD_ABLATIONS.get(dataset, {})}
    quoted = quote_accuracy(ablations, variant.table_iv_row or variant.name)
    yield [title, variant.name, format_mean_accuracy(results), quoted, format_overlap_range(results)]
    if by_group:
        for group in results[0].by.get(pack.family.group_kind, ()):
            measured = format_mean_accuracy([result.by[pack.family.group_kind][group] for result in results])
            yield [title, group, measured, quote_accuracy(published.NCD_BY_CONFIGURATION.get(dataset, {}), group), ""]


def run_experiment(
    name: str,
    packs: Sequence[Pack],
    output_directory: Path,
    seed_count: int,
    overrides: dict[str, Any],
    distributed: DistributedContext,
) -> Table:
    """Train each variant of experiment `name` on each of `packs` with `seed_count` seeds, and tabulate the accuracies.

    `overrides` holds training options. A run's path under `output_directory` depends only on its data, variant and
    seed, so experiments reuse each other's runs.
    """

    def train_variant(pack: Pack, variant: paper.Variant, seed: int) -> Run:
        pack_directory = output_directory / f"{pack.family.name}-{pack.manifest.fingerprint[:8]}"
        run = Run(pack_directory / f"{variant.run_name}-seed{seed}")
        distributed.log_on_main(f"{variant.name}, seed {seed}: {run.path}")
        options = {**overrides, **variant.options, "recipe": paper.RECIPE, "seed": seed, "validate_every": 0}
        options["split"] = overrides.get("split") or paper.SPLIT
        run_training(build_training_plan(pack, run, options, distributed), distributed)
        return run

    experiment = paper.EXPERIMENTS[name]
    for pack in packs:
        pack.get_split_indices("test")  # raises before any training if the split is missing
        if experiment.family and pack.family is not experiment.family:
            hint = f"Pass a {experiment.family.title} pack as {format_option('data')}."
            raise UserError(f"Experiment {name} cannot use {pack.location}, a {pack.family.title} pack. {hint}")
    rows, notes = list[list[str]](), list(filter(None, (ACCURACY_NOTE, experiment.legend)))
    for pack in packs:
        eval_set = EvalSet(pack, decode=overrides.get("decode"))
        for variant in experiment.variants:
            runs = [train_variant(pack, variant, seed) for seed in range(seed_count)]
            results = [get_or_compute_result(run, eval_set, distributed) for run in runs]
            rows += _build_rows(pack, variant, results, experiment.by_group)
            if "NCD" in (variant.name, variant.table_iv_row):
                notes.append(distributed.broadcast_from_main(partial(_describe_protocol, pack, runs[0])))
    return Table(["Test split of", "Row", "Ours", "Paper (quoted)", OVERLAP_HEADING], rows, notes)
