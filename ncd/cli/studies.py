"""The commands `demo`, `experiment` and `profile`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ncd.cli.base import OUTPUT_FILE, OUTPUT_PARENT, PATH_OR_URL, POSITIVE, Command, data_option, echo_json, json_option
from ncd.cli.options import RecipeCommand, add_options, table_option
from ncd.recipes.builtin import DEMO_OPTIONS
from ncd.recipes.settings import AUGMENT, BATCH_SIZE, IMAGE_SIZE, PRECISION, SMOOTH, SPLIT
from ncd.runs.schema import DECODE, EPOCHS, EXECUTION_OPTIONS, STEPS, pop_trainer_config
from ncd.studies import paper
from pipeline.atomic_io import is_standard_output, write_json
from pipeline.errors import UserError
from pipeline.remote.url import Location

_POSITIVE_FLOAT = click.FloatRange(0, min_open=True)
_PAPER_SPLIT = replace(SPLIT, default=paper.SPLIT)


@add_options(*DEMO_OPTIONS, DECODE)
@click.command("demo", cls=Command)
@click.option(
    "--out", type=OUTPUT_PARENT, default="demo", show_default=True, help="The directory for data, runs and report."
)
@click.option("--scale", type=_POSITIVE_FLOAT, default=1.0, help="A multiplier of the problem and step counts.")
def run_demo_command(out: Path, scale: float, **options: Any) -> None:
    """Generate data, train two recipes without labels, and write a report."""
    from ncd.runtime.distributed import get_distributed_context
    from ncd.studies.demo import run_demo

    click.echo(run_demo(out, scale, options, get_distributed_context()).render())


@add_options(_PAPER_SPLIT, EPOCHS, STEPS, BATCH_SIZE, IMAGE_SIZE, *paper.OPTIONS, PRECISION, *EXECUTION_OPTIONS)
@click.command("experiment", cls=Command)
@click.argument("name", type=click.Choice(list(paper.EXPERIMENTS)))
@click.option("--data", type=PATH_OR_URL, multiple=True, help="A pack. Repeat the option for each dataset or regime.")
@click.option("--generate", type=POSITIVE, help="Generate this many problems per dataset, instead of using --data.")
@click.option("--out", type=OUTPUT_PARENT, required=True, help="The directory of runs, which experiments reuse.")
@click.option("--seeds", type=POSITIVE, default=1, show_default=True, help="Number of seeds, starting at 0.")
@table_option
def run_experiment_command(
    name: str,
    data: tuple[Location, ...],
    generate: int | None,
    out: Path,
    seeds: int,
    table_format: str,
    **options: Any,
) -> None:
    """Run or resume an experiment of the NCD paper."""
    if bool(data) == bool(generate):
        raise UserError("Pass exactly one of --data (a pack) and --generate (a problem count).")
    pop_trainer_config(dict(options))  # rejects invalid options before any pack is generated

    from ncd.runtime.distributed import get_distributed_context
    from ncd.studies.experiments import generate_packs, run_experiment
    from pipeline import open_pack

    distributed = get_distributed_context()
    packs = list(generate_packs(name, generate, out, distributed) if generate else map(open_pack, data))
    table = run_experiment(name, packs, out, seeds, options, distributed)
    if distributed.is_main:
        click.echo(table.render(table_format))


@add_options(BATCH_SIZE, IMAGE_SIZE, SMOOTH, AUGMENT, PRECISION, *EXECUTION_OPTIONS)
@click.command("profile", cls=RecipeCommand)
@data_option
@click.option("--seconds", type=_POSITIVE_FLOAT, default=1.0, help="Minimum duration of one measurement.")
@click.option("--repeats", type=POSITIVE, default=3, show_default=True, help="Measurements per stage.")
@click.option("--out", type=OUTPUT_FILE, help="Also write the JSON result to this file.")
@click.option("--trace", type=OUTPUT_FILE, help="Write a Perfetto trace of labeled training stages to this file.")
@json_option
def run_profile_command(
    data: Location, seconds: float, repeats: int, out: Path | None, trace: Path | None, as_json: bool, **options: Any
) -> None:
    """Measure each stage's throughput, and identify the bottleneck."""
    from ncd.runtime.distributed import get_distributed_context
    from ncd.studies.profiler import format_profile, profile_pack
    from ncd.studies.timing import Timer
    from pipeline import open_pack

    trainer_config, pack, distributed = pop_trainer_config(options), open_pack(data), get_distributed_context()
    result = profile_pack(pack, options, trainer_config, Timer(distributed, seconds, repeats), trace)
    if not distributed.is_main:
        return
    use_stderr = any(path is not None and is_standard_output(path) for path in (out, trace))
    if as_json:
        echo_json(result, err=use_stderr)
    else:
        click.echo(format_profile(result), err=use_stderr)
    if out:
        write_json(out, result)


COMMANDS = (run_demo_command, run_experiment_command, run_profile_command)
