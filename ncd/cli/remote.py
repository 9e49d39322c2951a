"""The `ncd upload` and `ncd cache` commands."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ncd.cli.base import OUTPUT_PACK, PATH_OR_URL, SPLIT, Command, echo_json, json_option
from pipeline.errors import UserError
from pipeline.remote.url import Location, Url, to_url

if TYPE_CHECKING:
    from pipeline.remote.cache import CacheEntry


@click.command("upload", cls=Command)
@click.argument("location", metavar="PACK", type=PATH_OR_URL)
@click.argument("url", type=OUTPUT_PACK)
def run_upload_command(location: Location, url: Location) -> None:
    """Upload PACK to an s3://, gs:// or file:// URL.

    The manifest is uploaded last. Rerun the command to resume an interrupted upload.
    """
    from pipeline import open_pack
    from pipeline.remote.upload import upload_pack

    if not isinstance(url, Url):
        raise UserError(f"The destination {url} is not a URL. Use a URL such as s3://bucket/packs/pgm.")
    pack = open_pack(location)
    upload_pack(pack, url)
    click.echo(f"{url}: {pack.manifest.title}; fingerprint {pack.manifest.fingerprint}")


@click.group("cache")
def run_cache_command() -> None:
    """List, fetch and clear locally cached packs.

    The cache directory is NCD_CACHE, or ~/.cache/ncd by default.
    """


@run_cache_command.command("list", cls=Command)
@json_option
def run_list_command(as_json: bool) -> None:
    """List the packs in the cache."""
    from ncd.reports.text import Table
    from pipeline.console import format_bytes
    from pipeline.remote.cache import get_cache_directory, list_cache_entries

    packs = [(entry.urls, entry.size, entry.is_in_use, str(entry.directory)) for entry in list_cache_entries()]
    if as_json:
        records = [dict(zip(("urls", "bytes", "in_use", "folder"), pack, strict=True)) for pack in packs]
        echo_json({"folder": str(get_cache_directory()), "packs": records})
        return
    rows = []
    for urls, size, in_use, directory in packs:
        rows.append([", ".join(urls), format_bytes(size), "yes" if in_use else "no", directory])
    if rows:
        click.echo(Table(["URL", "Size", "In use", "Directory"], rows, []).render("markdown"))
    total_bytes = sum(size for _, size, _, _ in packs)
    click.echo(f"{get_cache_directory()} contains {len(packs)} pack(s), {format_bytes(total_bytes)} in total.")


@run_cache_command.command("fetch", cls=Command)
@click.argument("location", metavar="PACK", type=PATH_OR_URL)
@click.option("--split", "splits", type=SPLIT, multiple=True, help="Split to fetch; repeatable.  [default: all]")
def run_fetch_command(location: Location, splits: tuple[str, ...]) -> None:
    """Prefetch PACK into the cache, from a URL or a slow disk."""
    import numpy as np

    from pipeline import open_pack

    pack = open_pack(to_url(location))
    if splits and "all" not in splits:
        pack.ensure_shards(np.concatenate([pack.get_split_indices(split) for split in splits]))
    else:
        pack.store.fetch_files(list(pack.manifest.files))
    url = f"the URL {Path(os.path.abspath(location)).as_uri()}" if isinstance(location, Path) else "the same URL"
    click.echo(f"Fetched into {pack.path}. To read the cached copy, use {url}")


def _select_cache_entries(locations: tuple[Location, ...]) -> list["CacheEntry"]:
    from pipeline.remote.cache import list_cache_entries

    entries, selected = list_cache_entries(), {}
    for location in locations:
        url = to_url(location)
        matches = [entry for entry in entries if str(url) in entry.urls or url == to_url(entry.directory)]
        if not matches:
            raise UserError(f"The cache has no entry for {location}. Run `ncd cache list` to list its entries.")
        selected.update(dict.fromkeys(matches))
    return list(selected) if locations else entries


@run_cache_command.command("clear", cls=Command)
@click.argument("locations", metavar="[PACK]...", nargs=-1, type=PATH_OR_URL)
def run_clear_command(locations: tuple[Location, ...]) -> None:
    """Remove each PACK, or all packs, from the cache. Packs in use are skipped."""
    from pipeline.console import format_bytes

    skipped_urls = []
    for entry in _select_cache_entries(locations):
        urls, size_bytes = ", ".join(entry.urls), entry.size
        if entry.clear():
            click.echo(f"Removed the cached copy of {urls}: {format_bytes(size_bytes)}.")
        else:
            skipped_urls.append(urls)
    if skipped_urls:
        raise UserError(f"Cannot clear {' and '.join(skipped_urls)}: in use by a process. Retry after it exits.")


COMMANDS = (run_upload_command, run_cache_command)
