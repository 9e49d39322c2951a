"""Install a finished run as a built-in solver: `python -m tools.ship_solver RUN`.

The run must use its recipe's defaults and generated problems, so that the two commands in commands.txt reproduce it.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import click

from ncd.cli.base import OUTPUT_PARENT, PATH, Command
from ncd.recipes.resolve import resolve_recipe
from ncd.runs.identity import get_builtin_recipe
from ncd.runs.overlap import resolve_training_sets, write_training_sets
from ncd.runs.run import BUILTIN_DIRECTORY, Run
from ncd.runs.schema import RunConfig
from pipeline import Pack, UserError, open_pack


def _format_commands(run: Run, config: RunConfig, pack: Pack, data_path: str) -> str:
    settings = config.settings
    defaults = resolve_recipe(pack.family, {"recipe": settings.recipe, "precision": settings.precision})
    if not run.is_finished or config.data.generator_seed is None or settings != defaults.settings:
        raise UserError(
            f"Cannot install {run.path} as a built-in solver. "
            "Pass a finished run with default settings, trained on a pack from a single `ncd generate` command."
        )
    regime = f" --regime {config.data.regime}" if config.data.regime else ""
    return (
        f"ncd generate --dataset {config.data.generator}{regime} --seed {config.data.generator_seed} "
        f"--problems {len(pack)} --out {data_path}\n"
        f"NCD_THREADS={config.launches[0].hardware.torch_threads} ncd train --recipe {settings.recipe} "
        f"--precision {settings.precision} --steps {config.steps} --data {data_path} --out runs/{settings.family}\n"
    )


@click.command("ship-solver", cls=Command, help=__doc__)
@click.argument("path", metavar="RUN", type=PATH)
@click.option("--into", type=OUTPUT_PARENT, default=BUILTIN_DIRECTORY, help="The directory of the built-in solvers.")
def run_ship_command(path: Path, into: Path) -> None:
    run = Run(path)
    config = run.read_config()
    pack = open_pack(config.data.path)
    settings = get_builtin_recipe(run).fill_defaults(config.settings)
    config = replace(config, settings=settings, panel_size=pack.manifest.panel_size)
    data_path, builtin_run = f"packs/{settings.family}", Run(into / settings.family)
    commands = _format_commands(run, config, pack, data_path)
    if builtin_run.config_path.exists() and not (builtin_run.path / "commands.txt").exists():
        raise UserError(f"Cannot replace {builtin_run.path}: it is not a built-in solver. Use another --into.")
    builtin_run.path.mkdir(parents=True, exist_ok=True)
    write_training_sets(builtin_run, resolve_training_sets(run, config.steps, pack))
    for file in (run.get_weights_path("last"), run.metrics_path, run.finished_path):
        shutil.copy(file, builtin_run.path)
    builtin_run.write_config(replace(config, data=replace(config.data, path=data_path)))
    (builtin_run.path / "commands.txt").write_text(commands)
    click.echo(builtin_run.path)


if __name__ == "__main__":
    run_ship_command()
