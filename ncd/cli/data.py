"""The commands that create and examine packs: `pack`, `generate`, `inspect`, `verify` and `show`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ncd.cli.base import OUTPUT_FILE, OUTPUT_PACK, PATH_OR_URL, POSITIVE, SEED, Command, echo_json, json_option
from pipeline.errors import UserError
from pipeline.families import DEFAULT_GENERATOR, DEFAULT_REGIME, FAMILIES, GENERATORS, PGM, format_generated_title
from pipeline.remote.url import Location, Url, parse_local_path

if TYPE_CHECKING:
    from pipeline.sources.entries import Source


def _add_pack_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--skip-space-check", is_flag=True, help="Continue if the size estimate exceeds the free space."),
        click.option("--shard-size", type=click.IntRange(1, 100_000), help="Problems per shard.  [default: 10000]"),
        click.option("--workers", type=POSITIVE, help="Number of worker processes.  [default: one per core]"),
        click.option("--format", "container", type=click.Choice(["webdataset", "zarr"]), help="[default: webdataset]"),
        click.option("--out", type=OUTPUT_PACK, required=True, help="A new directory or URL, or a pack to resume."),
    ):
        function = option(function)
    return function


def _pack_sources(sources: list["Source"], out: Location, options: dict[str, Any]) -> None:
    """Write `sources` to a pack at `out` and print its summary. A None in `options` selects the default."""
    from pipeline.pack.writer import PackOptions, write_pack
    from pipeline.remote.upload import write_and_upload
    from pipeline.workers import retain_freed_memory

    retain_freed_memory()
    overrides = {name: value for name, value in options.items() if value is not None}
    write = partial(write_pack, sources, options=PackOptions(**overrides))
    manifest = write_and_upload(write, out) if isinstance(out, Url) else write(out).manifest
    splits = ", ".join(f"{count:,} {split}" for split, count in manifest.splits.items())
    skipped = f"; {len(manifest.skipped):,} skipped (listed in the manifest)" if manifest.skipped else ""
    click.echo(f"{out}: {manifest.title}; {splits}{skipped}; fingerprint {manifest.fingerprint}")


@click.command("pack", cls=Command)
@click.argument("sources", nargs=-1, required=True, type=PATH_OR_URL)
@_add_pack_options
@click.option("--name", help="The dataset name in results, such as I-RAVEN. RAVEN variants cannot be detected.")
@click.option("--family", type=click.Choice(list(FAMILIES)), help="Accept only this family; assume it if undetectable.")
@click.option(
    "--split", type=click.Choice(["train", "val", "test"]), help="Accept only this split; assume it if undetectable."
)
@click.option(
    "--exclude", multiple=True, metavar="GLOB", help="Omit matching files and directories, such as '*.small.npz'."
)
@click.option("--skip-damaged", is_flag=True, help="Skip corrupt and non-problem files, and list them in the manifest.")
def run_pack_command(sources: tuple[Location, ...], out: Location, **options: Any) -> None:
    """Pack PGM or RAVEN problems into shards.

    SOURCES are directories, packs, or npz, parquet, zip and tar files, as local paths or as https://, s3://, gs:// or
    hf:// URLs. Run the same command again to resume an unfinished pack.
    """
    from pipeline.sources.decode import SourceDefaults
    from pipeline.sources.discovery import open_source

    defaults = SourceDefaults(options["family"] or "", options["split"] or "")
    _pack_sources([open_source(source, defaults, options["exclude"]) for source in sources], out, options)


@click.command("generate", cls=Command)
@_add_pack_options
@click.option("--problems", type=POSITIVE, required=True, help="Total problem count, split 60:20:20 (PGM: 60:1:10).")
@click.option(
    "--dataset",
    type=click.Choice(list(GENERATORS), case_sensitive=False),
    default=DEFAULT_GENERATOR,
    show_default=True,
    help="The dataset to imitate.",
)
@click.option(
    "--regime",
    type=click.Choice(list(PGM.groups), case_sensitive=False),
    help=f"The PGM regime.  [default: {DEFAULT_REGIME}]",
)
@click.option("--seed", type=SEED, default=0, show_default=True)
@click.option("--npz", is_flag=True, help="Write npz files in the published directory layout instead of a pack.")
def run_generate_command(
    out: Location, problems: int, dataset: str, regime: str | None, seed: int, npz: bool, **options: Any
) -> None:
    """Generate problems in the style of a RAVEN dataset or of PGM."""
    from pipeline.generator import problems as generator
    from pipeline.workers import get_core_count

    generated = generator.open_dataset(seed, dataset, regime or "")
    generator.validate_problem_count(problems, generated)
    if not npz:
        _pack_sources([generator.create_generated_source(problems, seed, dataset, generated.regime)], out, options)
    elif options["container"] or options["shard_size"]:
        flag = f"--format {options['container']}" if options["container"] else f"--shard-size {options['shard_size']}"
        raise UserError(f"{flag} applies only to packs, but --npz writes npz files. Remove one of the two options.")
    else:
        worker_count = options["workers"] or get_core_count()
        generator.write_npz_directory(parse_local_path(out), problems, seed, worker_count, dataset, generated.regime)
        click.echo(f"{out}: {problems:,} files of {format_generated_title(dataset, generated.regime, seed)}")


@click.command("inspect", cls=Command)
@click.argument("path", metavar="PACK", type=PATH_OR_URL)
@json_option
def run_inspect_command(path: Location, as_json: bool) -> None:
    """Print a pack's problem counts, size and label distribution."""
    from ncd.reports.text import format_pack_summary
    from pipeline import open_pack
    from pipeline.pack.verify import summarize_pack

    summary = summarize_pack(open_pack(path))
    if as_json:
        echo_json(summary)
    else:
        click.echo(format_pack_summary(summary))


@click.command("verify", cls=Command)
@click.argument("path", metavar="PACK", type=PATH_OR_URL)
def run_verify_command(path: Location) -> None:
    """Check the integrity of every record and file of a pack."""
    from pipeline import open_pack
    from pipeline.pack.verify import find_pack_errors

    pack = open_pack(path)
    if errors := list(find_pack_errors(pack)):
        raise UserError("\n  ".join([f"{path} is corrupt. Copy or pack the data again.", *errors]))
    click.echo(f"{path} is valid: {len(pack):,} problems in {len(pack.manifest.files):,} files.")


@click.command("show", cls=Command)
@click.argument("path", metavar="PACK", type=PATH_OR_URL)
@click.argument("key", required=False)
@click.option("--out", type=OUTPUT_FILE, required=True, help="The PNG file to write.")
@click.option("--answer", is_flag=True, help="Mark the correct candidate.")
def run_show_command(path: Location, key: str | None, out: Path, answer: bool) -> None:
    """Render a problem and a description of its rules to a PNG file.

    KEY is the problem's key, original file name or index in the pack. To render an npz file, pass it without KEY.
    """
    from ncd.reports.render import render_npz_file, render_pack_problem
    from pipeline import open_pack
    from pipeline.atomic_io import is_standard_output, write_bytes

    is_directory = path.suffix.lower() != ".npz" if isinstance(path, Url) else path.is_dir()
    if key is not None:
        name, png = render_pack_problem(open_pack(path), key, answer=answer)
    elif is_directory:
        raise UserError(f"KEY is required for pack {path}. Pass a problem's key, file name or index.")
    else:
        name, png = str(path), render_npz_file(path, answer=answer)
    write_bytes(out, png)
    click.echo(f"{out}: {name}", err=is_standard_output(out))


COMMANDS = (run_pack_command, run_generate_command, run_inspect_command, run_verify_command, run_show_command)
