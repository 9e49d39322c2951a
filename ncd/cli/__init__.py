"""The `ncd` command."""

import click

from ncd.cli import data, evaluate, remote, studies, train
from ncd.cli.base import Group
from ncd.cli.iq import run_iq_command


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="ncd-rpm")
def main() -> None:
    """Machine learning on Raven's Progressive Matrices. Start with `ncd demo`."""


for command in (
    *data.COMMANDS,
    *remote.COMMANDS,
    train.run_train_command,
    *evaluate.COMMANDS,
    *studies.COMMANDS,
    run_iq_command,
):
    main.add_command(command)
