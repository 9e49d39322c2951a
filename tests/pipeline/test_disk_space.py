"""The disk space check estimates a pack's size early, and rejects only a pack that cannot fit."""

import re
import shutil
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline import UserError
from pipeline.generator.problems import create_generated_source
from pipeline.pack import disk_space
from pipeline.pack.writer import PackOptions, write_pack
from pipeline.sources.decode import SourceDefaults
from pipeline.sources.discovery import open_source
from tests import factories
from tests.commands import run_cli, run_cli_expecting_error

SAMPLE_SIZE, PROBLEM_COUNT = 40, 160


def get_directory_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def parse_estimate(text):
    number, prefix = re.search(r"about ([\d.]+)([kMG])B", text).groups()
    return float(number) * {"k": 1e3, "M": 1e6, "G": 1e9}[prefix]


@pytest.fixture
def set_capacity(monkeypatch):
    """Simulate a file system of `capacity` bytes that contains only the output directory."""
    monkeypatch.setattr(disk_space, "SAMPLE_SIZE", SAMPLE_SIZE)

    def patch_disk_usage(capacity):
        monkeypatch.setattr(
            shutil, "disk_usage", lambda path: SimpleNamespace(free=capacity - get_directory_size(path))
        )

    return patch_disk_usage


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A directory with the same problems in every kind of source."""
    root = tmp_path_factory.mktemp("sources")
    factories.write_pgm_directory(root / "npz", PROBLEM_COUNT)
    files = factories.read_directory(root / "npz")
    for name in ("a.tar", "a.tar.zst", "a.zip"):
        factories.write_archive(root / name, files)
    factories.write_parquet_directory(root / "parquet", factories.pack_sources(root / "npz", root / "pack"))
    return root


@pytest.mark.parametrize("pattern", ["npz", "npz/*", "a.tar", "a.tar.zst", "a.zip", "parquet", "parquet/*/*", "pack"])
def test_exact_capacity_is_accepted_and_insufficient_capacity_is_rejected(
    sources, tmp_path, set_capacity, capsys, pattern
):
    paths, pack_size = sorted(sources.glob(pattern)), get_directory_size(sources / "pack")
    set_capacity(pack_size * 2 // 3)
    message = run_cli_expecting_error("pack", *paths, "--out", tmp_path / "out", "--workers", 1)
    assert "--out" in message and "MB free" in message and str(tmp_path / "out") in message
    assert not (tmp_path / "out").exists()

    set_capacity(pack_size)
    assert len(factories.pack_sources(paths, tmp_path / "out")) == PROBLEM_COUNT
    # A decompressor reads ahead, which lowers the estimate from a sample this small.
    assert (0.8 if pattern.endswith(".zst") else 0.95) < parse_estimate(capsys.readouterr().err) / pack_size < 1.05


@pytest.mark.parametrize("name", ["npz", "a.tar", "a.zip", "parquet", "pack"])
def test_excluded_files_do_not_fail_space_check(sources, tmp_path, set_capacity, name):
    set_capacity(get_directory_size(sources / "pack") * 0.42)
    assert len(factories.pack_sources(sources / name, tmp_path / "out", exclude=("*train*",))) == PROBLEM_COUNT * 2 // 5


def test_generate_fails_after_sample_unless_check_is_skipped(tmp_path, set_capacity):
    set_capacity(1_000_000)
    command = ["generate", "--out", tmp_path / "out", "--workers", 1, "--problems"]
    assert re.search(r"about [\d.]+GB.*--skip-space-check", run_cli_expecting_error(*command, 1_000_000))
    assert "60 train" in run_cli(*command, 100, "--skip-space-check")
    assert "60 train" in run_cli(*command, 100)  # comparing with a finished pack needs no space


def test_resume_requires_space_only_for_remaining_problems(sources, tmp_path, set_capacity):
    source, options = open_source(sources / "npz", SourceDefaults()), PackOptions(shard_size=8, workers=1)
    pack_size = get_directory_size(write_pack([source], tmp_path / "complete", options).path)

    def iter_then_interrupt():
        yield from islice(source.iter_records(), 120)
        raise KeyboardInterrupt

    set_capacity(pack_size * 2)
    with pytest.raises(KeyboardInterrupt):
        write_pack([replace(source, iter_records=iter_then_interrupt)], tmp_path / "out", options)
    unfinished_size = get_directory_size(tmp_path / "out")
    set_capacity(unfinished_size + 1000)
    with pytest.raises(UserError, match="not written yet"):
        write_pack([source], tmp_path / "out", options)
    assert get_directory_size(tmp_path / "out") >= unfinished_size
    set_capacity(pack_size)
    assert len(write_pack([source], tmp_path / "out", options)) == PROBLEM_COUNT


def test_source_sorted_by_descending_size_is_accepted(tmp_path, set_capacity, capsys):
    source, options = create_generated_source(280, 0), PackOptions(workers=1)
    complete = write_pack([source], tmp_path / "complete", options)
    sizes, groups = complete.get_column("records")["blocks"].sum(axis=1), complete.get_column("labels")["group"]
    mean_sizes = {name: np.mean(sizes[groups == index]) for index, name in enumerate(complete.manifest.groups)}
    records = sorted(source.iter_records(), key=lambda record: -mean_sizes[record.decode().group])
    set_capacity(get_directory_size(complete.path))
    capsys.readouterr()
    assert len(write_pack([replace(source, iter_records=lambda: iter(records))], tmp_path / "out", options)) == 280
    assert "may not fit" in capsys.readouterr().err


def test_each_tar_archive_is_estimated_from_separate_sample(sources, tmp_path, set_capacity, capsys):
    files = list(factories.read_directory(sources / "npz").items())
    paths = [
        factories.write_archive(tmp_path / "a.tar", dict(files[:80])),
        factories.write_archive(tmp_path / "b.tar", dict(files[80:])),
    ]
    pack_size = get_directory_size(sources / "pack")
    set_capacity(pack_size)
    factories.pack_sources(paths, tmp_path / "out")
    first, second = re.findall("The pack needs .*", capsys.readouterr().err)
    assert "at least" in first and parse_estimate(first) == pytest.approx(pack_size / 2, rel=0.05)
    assert "at least" not in second and parse_estimate(second) == pytest.approx(pack_size, rel=0.05)
