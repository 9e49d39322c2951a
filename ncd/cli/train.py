"""`ncd train`."""

from pathlib import Path
from typing import Any

import click

from ncd.cli.base import OUTPUT_RUN, data_option
from ncd.cli.options import RecipeCommand, add_options, trust_option
from ncd.recipes.settings import COMMON_OPTIONS
from ncd.runs.schema import TRAINER_OPTIONS
from pipeline.remote.url import Location


@add_options(*COMMON_OPTIONS, *TRAINER_OPTIONS)
@click.command("train", cls=RecipeCommand)
@data_option
@click.option("--out", type=OUTPUT_RUN, required=True, help="The run directory.")
@trust_option
def run_train_command(data: Location, out: Path, **options: Any) -> None:
    """Train a solver, with or without labels. Run the same command again to resume."""
    from pipeline import open_pack

    pack = open_pack(data)  # rejects an invalid path before torch is imported

    from ncd.api import fit
    from ncd.runtime.distributed import get_distributed_context

    fit(pack, out, **options)
    get_distributed_context().log_on_main(f"Training of {out} is complete. Run `ncd evaluate` to score it.")
