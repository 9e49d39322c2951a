"""Creation of a `Source` from a path or URL: a directory, a single file, an archive or a pack."""

import os
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import xxhash

from pipeline.errors import InvalidProblemError, UserError
from pipeline.pack.format import FORMAT, MANIFEST, PLAN, UNFINISHED, create_unfinished_error, get_storage_order
from pipeline.pack.reader import Pack, open_pack
from pipeline.pack.store import RemoteStore, read_remote_manifest
from pipeline.prefetch import Prefetcher
from pipeline.problem import Problem
from pipeline.remote import transfer
from pipeline.remote.errors import (
    RemoteFileNotFoundError,
    RequestRejectedError,
    create_changed_error,
    get_not_found_hint,
    reject_web_page,
)
from pipeline.remote.filesystems import PARALLEL_REQUESTS
from pipeline.remote.url import Location, PathOrUrl, Url, parse_location
from pipeline.sources.archives import (
    ARCHIVE_SUFFIXES,
    HEAD_BYTES,
    count_zip_entries,
    detect_archive_format,
    iter_tar_entries,
    iter_zip_entries,
)
from pipeline.sources.decode import SourceDefaults
from pipeline.sources.entries import (
    FileEntry,
    FileFilter,
    Source,
    SourceRecord,
    create_unfinished_source_error,
    detect_source_layout,
    get_loaded_bytes,
)
from pipeline.sources.filenames import UNFINISHED_MARKER, get_ignored_kind
from pipeline.sources.npz import MAX_BYTES, NpzReader, check_size

ListedFile = tuple[str, int]  # a path that starts at the source's name, and a size in bytes

_PROBLEM_KINDS = ("", ".parquet")  # the results of `get_ignored_kind` for npz and parquet files
_FILE_SUFFIXES = (".npz", ".parquet")
_SOURCE_SUFFIXES = (*_FILE_SUFFIXES, *ARCHIVE_SUFFIXES)
_WEB_DIRECTORY_HINT = (
    "If it is a directory: a web server cannot list one reliably, since its index page may be paginated or truncated. "
    "Pass an archive, each file's URL or an s3://, gs:// or hf:// directory, or download the directory first."
)


def _read_npz_bytes(location: str | Location) -> bytes:
    if isinstance(location, Url):
        data = transfer.read_bytes(location, MAX_BYTES + 1)
        check_size(len(data))
        return data
    try:
        with open(location, "rb", buffering=0) as file:
            check_size(os.fstat(file.fileno()).st_size)
            return file.read()
    except OSError as error:
        raise InvalidProblemError(f"cannot read the file ({error.strerror})") from None


def open_npz(location: str | Location) -> NpzReader:
    """Return the arrays of the npz file at `location`, a path or URL."""
    return NpzReader(_read_npz_bytes(location))


def _walk_tree(root: str, directory: str, ancestors: frozenset[str], file_filter: FileFilter) -> Iterator[ListedFile]:
    """Yield the problem files under `root`/`directory`. Follow symlinks, except those that lead to `ancestors`."""
    real_path = os.path.realpath(f"{root}/{directory}")
    if real_path in ancestors:
        return
    for filename in sorted(os.listdir(real_path)):
        name, path = f"{directory}/{filename}", f"{real_path}/{filename}"
        kind = get_ignored_kind(name)
        if kind not in _PROBLEM_KINDS and not os.path.isdir(path):
            file_filter.ignore_path(name.partition("/")[2], kind)
        elif file_filter.exclude_path(name.partition("/")[2]):
            continue
        elif kind in _PROBLEM_KINDS:
            try:
                yield name, os.stat(path).st_size
            except OSError:  # a broken symlink is reported when it is read
                yield name, 0
        elif filename.startswith("."):
            file_filter.ignored["hidden directory"] += 1
        else:
            yield from _walk_tree(root, name, ancestors | {real_path}, file_filter)


def _list_remote_files(directory: Url, file_filter: FileFilter) -> Iterator[ListedFile]:
    if not (sizes := transfer.list_files(directory)):
        raise UserError(
            f"{directory} is not a pack, a directory with listable files, or an npz, parquet, zip or tar file. "
            f"{get_not_found_hint(directory)}"
        )
    for path in sorted(sizes, key=lambda path: path.split("/")):  # the local order, so that both give the same pack
        if (kind := get_ignored_kind(path)) not in _PROBLEM_KINDS:
            file_filter.ignore_path(path, kind)
        elif any(part.startswith(".") for part in path.split("/")[:-1]):
            file_filter.ignored["in a hidden directory"] += 1
        elif not file_filter.exclude_path(path):
            yield f"{directory.name}/{path}", sizes[path]


def _download_entries(directory: Url, files: list[ListedFile]) -> Generator[FileEntry, None, None]:
    """Download `files` concurrently in this process, so that a failed request is never reported as a corrupt file."""
    stop_event = threading.Event()

    def download_file(index: int) -> bytes:
        if index >= len(files) or files[index][1] > MAX_BYTES:
            return b""
        name, size = files[index]
        url = directory / name.partition("/")[2]
        data = transfer.read_bytes(url, size + 1, stop_event)
        if len(data) != size:
            raise create_changed_error(url)
        return data

    with closing(Prefetcher(download_file, 2 * PARALLEL_REQUESTS, PARALLEL_REQUESTS)) as prefetcher:
        try:
            for index, (name, size) in enumerate(files):
                yield FileEntry(name, size, size, partial(get_loaded_bytes, prefetcher.get_item(index), size))
        finally:
            stop_event.set()


def _iter_npz_entries(directory: Location, files: list[ListedFile]) -> Generator[FileEntry, None, None]:
    if isinstance(directory, Url):
        return _download_entries(directory, files)
    root = str(directory.parent)
    return (FileEntry(name, size, size, partial(_read_npz_bytes, f"{root}/{name}")) for name, size in files)


def _add_layout(defaults: SourceDefaults, path: Location, entries: Generator[FileEntry, None, None]) -> SourceDefaults:
    try:
        return defaults._replace(layout=detect_source_layout(entries))
    except UserError as error:
        raise UserError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def _open_listed_files(
    path: Location, directory: Location, files: list[ListedFile], defaults: SourceDefaults, file_filter: FileFilter
) -> Source:
    """Return a source of the `files` in `directory`. `path` is `directory` or the single file that the user passed."""
    signature = xxhash.xxh3_64()
    for file in files:
        signature.update(ascii(file).encode())
    npz_files = [file for file in files if not _is_parquet(file[0])]

    def iter_records() -> Iterator[SourceRecord]:
        npz_defaults = _add_layout(defaults, path, _iter_npz_entries(directory, npz_files))
        with closing(_iter_npz_entries(directory, npz_files)) as entries:
            for name, size in files:
                if _is_parquet(name):
                    from pipeline.sources.parquet import iter_parquet_records  # pyarrow is slow to import

                    yield from iter_parquet_records(directory / name.partition("/")[2], name, size, defaults)
                else:
                    yield next(entries).to_record(npz_defaults)

    source = Source(str(path), signature.hexdigest(), sum(size for _, size in files), iter_records, file_filter.ignored)
    if len(npz_files) == len(files):
        return replace(source, count_records=lambda: len(files))
    return replace(source, stream_format=str(path) if npz_files else "parquet")


def _detect_file_format(path: Location) -> str:
    """Return the suffix for the format of the file at `path`, or "". An archive's content overrides its name."""
    if (suffix := path.suffix.lower()) == ".npz":  # it is also a zip file
        return suffix
    if isinstance(path, Url):
        head = transfer.read_bytes(path, HEAD_BYTES)
    else:
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    reject_web_page(path, head)
    return detect_archive_format(head) or (suffix if suffix in _SOURCE_SUFFIXES else "")


def _open_file_source(path: Location, size: int, defaults: SourceDefaults, exclude: Sequence[str]) -> Source:
    file_filter, file_format = FileFilter(exclude, path), _detect_file_format(path)
    if not file_format:
        raise RequestRejectedError(
            f"Unsupported source {path}. Pass a directory, a pack, a zip or tar archive, or a file whose name ends "
            "in .npz or .parquet."
        )
    if file_format in _FILE_SUFFIXES:
        name = f"{path.parent.name}/{path.name}"  # the parent directory may specify the configuration or split
        files = [] if file_filter.exclude_path(name) else [(name, size)]
        return _open_listed_files(path, path.parent, files, defaults, file_filter)
    iter_entries = iter_zip_entries if file_format == ".zip" else iter_tar_entries

    def iter_records() -> Iterator[SourceRecord]:
        # Each extra pass has a separate filter, so that an ignored file is counted once.
        npz_defaults = _add_layout(defaults, path, iter_entries(path, FileFilter(exclude, path)))
        for entry in iter_entries(path, file_filter):
            yield entry.to_record(npz_defaults)

    source = Source(str(path), f"{size} bytes", size, iter_records, file_filter.ignored)
    if iter_entries is iter_zip_entries:
        return replace(source, count_records=lambda: count_zip_entries(path, FileFilter(exclude, path)))
    return replace(source, stream_format=str(path), weight_includes_excluded=bool(exclude))


@lru_cache(maxsize=4)
def _open_cached_pack(location: Location, manifest_bytes: bytes) -> Pack:
    """Open the pack at `location`. `manifest_bytes` is in the cache key because the pack may be replaced."""
    return Pack(RemoteStore(location, manifest_bytes) if isinstance(location, Url) else location)


def _read_packed_problem(location: Location, manifest_bytes: bytes, index: int) -> Problem:
    return _open_cached_pack(location, manifest_bytes)[index]


def _open_pack_source(pack: Pack, file_filter: FileFilter) -> Source:
    checksum, records = pack.manifest.checksum, pack.get_column("records")

    def count_records() -> int:
        return sum(not file_filter.matches_glob(f"{pack.get_key(index)}.npz") for index in range(len(pack)))

    def iter_records() -> Iterator[SourceRecord]:
        order = get_storage_order(records)
        indices = np.fromiter((i for i in order if not file_filter.exclude_path(f"{pack.get_key(i)}.npz")), np.int64)
        pack.store.fetch_files(pack.list_files(indices))  # workers then read the cached copy
        read_problem = partial(_read_packed_problem, pack.location, pack.store.manifest_bytes)
        for index in map(int, indices):
            key, size = pack.get_key(index), int(records["blocks"][index].sum())
            yield SourceRecord(key, size, size, partial(read_problem, index))

    weight, name = int(records["blocks"].sum(dtype=np.int64)), pack.manifest.name
    return Source(str(pack.location), checksum, weight, iter_records, file_filter.ignored, name, count_records)


def _open_remote_pack_source(url: Url, file_filter: FileFilter) -> Source | None:
    manifest = read_remote_manifest(url)
    if manifest is not None and FORMAT.encode() in manifest:  # other datasets also have a manifest file
        return _open_pack_source(Pack(RemoteStore(url, manifest)), file_filter)
    if manifest is None and transfer.get_size_if_present(url / PLAN) is not None:
        raise create_unfinished_error(url)
    return None


def _open_remote_source(url: Url, defaults: SourceDefaults, exclude: Sequence[str]) -> Source:
    """Open `url` as a file, or else as a pack, or else as a directory."""
    try:
        info = transfer.get_file_info(url)
        return _open_file_source(replace(url, version=info.version), info.size, defaults, exclude)
    except RequestRejectedError as error:
        if url.path and url.suffix.lower() in _SOURCE_SUFFIXES:
            raise
        file_error = error
    file_filter = FileFilter(exclude, url)
    if not url.is_http:
        source = _open_remote_pack_source(url, file_filter)
        return source or _open_listed_files(url, url, list(_list_remote_files(url, file_filter)), defaults, file_filter)
    # The response for `url` itself explains more than one for a manifest that may not exist, unless it is a 404.
    with suppress(*([] if isinstance(file_error, RemoteFileNotFoundError) else [RequestRejectedError])):
        if source := _open_remote_pack_source(url, file_filter):
            return source
    raise UserError(f"{file_error} {_WEB_DIRECTORY_HINT}")


def open_source(path_or_url: PathOrUrl, defaults: SourceDefaults, exclude: Sequence[str] = ()) -> Source:
    """Open `path_or_url` with `defaults`, omitting the files and directories that match a glob in `exclude`."""
    location = parse_location(path_or_url)
    if isinstance(location, Url):
        return _open_remote_source(location, defaults, exclude)
    path = Path(os.path.abspath(location))
    if not path.exists():
        raise UserError(f"Source {location} does not exist. Check the path.")
    file_filter = FileFilter(exclude, path)
    if (path / UNFINISHED).exists() or ((path / MANIFEST).exists() and (path / "index").is_dir()):
        return _open_pack_source(open_pack(path), file_filter)
    if path.is_dir():
        files = list(_walk_tree(str(path.parent), path.name, frozenset(), file_filter))
        return _open_listed_files(path, path, files, defaults, file_filter)
    if not path.is_file():
        raise UserError(f"Source {location} is a pipe or device, which cannot be read twice. Save it to a file.")
    if path.suffix.lower() == ".npz" and path.with_name(UNFINISHED_MARKER).exists():  # as from a shell glob
        raise create_unfinished_source_error(path.parent, UNFINISHED_MARKER)
    return _open_file_source(path, path.stat().st_size, defaults, exclude)
