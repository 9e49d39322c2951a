"""Fault injection while packing: killed processes, changed sources, full disks and conflicting outputs."""

import os
import resource
import shutil
import signal
import zipfile
from dataclasses import replace

import psutil
import pytest

from pipeline import UserError, open_pack
from pipeline.pack.writer import PackOptions, write_pack
from pipeline.sources.decode import SourceDefaults
from pipeline.sources.discovery import open_source
from tests import factories
from tests.commands import run_cli, run_cli_expecting_error, start_python, wait_for_exit, wait_until
from tests.factories import create_raven_arrays, pack_sources, read_directory, save_npz, write_archive

# Runs the CLI and sends itself SIGKILL at kill point argv[1]. Each rename has one kill point before it and one after.
KILL_AT_RENAME_SCRIPT = """
import os, sys
from ncd.cli import main
remaining, rename = int(sys.argv.pop(1)), os.replace
def count_down():
    global remaining
    remaining -= 1
    if remaining < 0:
        os.kill(os.getpid(), 9)
os.replace = lambda *paths: (count_down(), rename(*paths), count_down())
main()
"""


@pytest.fixture
def source(tmp_path):
    for i in range(7):
        save_npz(tmp_path / "in" / f"RAVEN_{i}_{factories.SPLIT_CYCLE[i % 5]}.npz", create_raven_arrays(i))
    return tmp_path / "in"


def pack_until_killed(kill_point, source, output_path, *options):
    """Return whether `ncd pack` reached `kill_point` and was killed."""
    process = start_python(
        "-c", KILL_AT_RENAME_SCRIPT, kill_point, "pack", source, "--out", output_path, "--shard-size", 2, *options
    )
    process.communicate()
    return process.returncode == -signal.SIGKILL


@pytest.mark.parametrize(("container", "stride"), [("webdataset", 1), ("zarr", 11)])
def test_kill_at_any_rename_resumes_to_identical_bytes_without_rewriting_shards(source, tmp_path, container, stride):
    if container == "zarr":
        source = write_archive(tmp_path / "in.tar.gz", read_directory(source))
    expected = pack_sources(source, tmp_path / "expected", container=container, shard_size=2)
    for kill_point in range(0, 1000, stride):
        output_path = tmp_path / str(kill_point)
        options = ["--format", container, "--workers", 1 + kill_point % 2]
        if not pack_until_killed(kill_point, source, output_path, *options):
            break
        if not (output_path / "manifest.json").exists():
            with pytest.raises(UserError, match="unfinished"):
                open_pack(output_path)
        mtimes = {
            path: path.stat().st_mtime_ns
            for shard in expected.manifest.shards
            if (path := output_path / shard.path).exists()
        }
        pack_sources(source, output_path, container=container, shard_size=2, workers=2 - kill_point % 2)
        assert read_directory(output_path) == read_directory(expected.path), kill_point
        assert mtimes == {path: path.stat().st_mtime_ns for path in mtimes}
    assert kill_point > 35


def test_resume_does_not_decode_packed_records(source, tmp_path):
    def iter_undecodable_records():
        return (record._replace(decode=pytest.fail) for record in opened_source.iter_records())

    def iter_then_interrupt():
        yield from opened_source.iter_records()
        raise KeyboardInterrupt

    opened_source, options = open_source(source, SourceDefaults()), PackOptions(shard_size=1, workers=1)
    with pytest.raises(KeyboardInterrupt):
        write_pack([replace(opened_source, iter_records=iter_then_interrupt)], tmp_path / "pack", options)
    resumed = write_pack([replace(opened_source, iter_records=iter_undecodable_records)], tmp_path / "pack", options)
    assert len(resumed) == 7


@pytest.mark.parametrize("kind", ["directory", "in.tar", "in.zip"])
def test_resume_detects_changed_content_with_same_size_and_mtime(tmp_path, kind):
    def write_source(first_label):
        for i, label in enumerate([first_label, 0, 1]):
            arrays = {"image": factories.create_panels(i, 8), "target": label}
            save_npz(tmp_path / "in" / f"RAVEN_{i}_train.npz", arrays if i < 2 else {}, compressed=False)
            os.utime(tmp_path / "in" / f"RAVEN_{i}_train.npz", (0, 0))
        files = read_directory(tmp_path / "in")
        if kind == "in.zip":  # uncompressed, so that its size is constant
            with zipfile.ZipFile(tmp_path / kind, "w") as archive:
                for name, data in files.items():
                    archive.writestr(name, data)
        elif kind == "in.tar":
            write_archive(tmp_path / kind, files)
        return tmp_path / ("in" if kind == "directory" else kind)

    options = ["--out", tmp_path / "pack", "--shard-size", 1, "--workers", 1]
    assert "no 'image'" in run_cli_expecting_error("pack", write_source(3), *options)
    message = run_cli_expecting_error("pack", write_source(4), *options, "--skip-damaged")
    assert "RAVEN_0_train.npz" in message and "has changed since it was packed" in message
    assert "2 train" in run_cli("pack", write_source(3), *options, "--skip-damaged")


def test_resume_rejects_changed_names_sizes_and_options(source, tmp_path):
    command = ["pack", source, "--out", tmp_path / "pack", "--shard-size", 2]
    assert pack_until_killed(10, source, tmp_path / "pack")
    assert "--shard-size has changed from 2 to 3" in run_cli_expecting_error(*command[:-1], 3)
    assert "--exclude has changed" in run_cli_expecting_error(*command, "--exclude", "*.small.npz")
    last_path = source / "RAVEN_6_train.npz"
    renamed_path = last_path.rename(source / "RAVEN_7_train.npz")
    assert "names and sizes" in run_cli_expecting_error(*command)
    data = renamed_path.rename(last_path).read_bytes()
    last_path.write_bytes(data + b"\0")
    assert "names and sizes" in run_cli_expecting_error(*command)
    last_path.write_bytes(data)
    assert "5 train" in run_cli(*command)


def test_resume_rejects_same_size_archive_with_changed_names(source, tmp_path):
    files = read_directory(source)
    assert pack_until_killed(10, write_archive(tmp_path / "in.tar", files), tmp_path / "pack")
    write_archive(tmp_path / "in.tar", {name.replace("_0_", "_9_"): data for name, data in files.items()})
    assert "RAVEN_9_train" in run_cli_expecting_error(
        "pack", tmp_path / "in.tar", "--out", tmp_path / "pack", "--shard-size", 2
    )


def start_long_generation(output_path):
    process = start_python(
        "-m", "ncd", "generate", "--out", output_path, "--problems", 100_000, "--shard-size", 20, "--workers", 2
    )
    wait_until((output_path / "train-000000.tar").exists, process)
    return process


def test_killed_worker_fails_without_hanging(tmp_path):
    process = start_long_generation(tmp_path / "pack")
    psutil.Process(process.pid).children()[0].kill()
    output = wait_for_exit(process, expect_success=False, seconds=20)
    assert "worker process died" in output and "Traceback" not in output


def test_concurrent_writer_is_rejected_and_workers_exit_with_parent(tmp_path):
    process = start_long_generation(tmp_path / "pack")
    try:
        workers = psutil.Process(process.pid).children()
        assert "Another process is writing" in run_cli_expecting_error(
            "generate", "--out", tmp_path / "pack", "--problems", 100_000
        )
    finally:
        process.kill()
    wait_for_exit(process, expect_success=False, seconds=20)  # the pipe closes only when every worker has exited
    assert len(workers) == 2


def test_file_size_limit_is_reported_and_retry_succeeds(source, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    command = ["pack", source, "--out", tmp_path / "pack"]
    output = wait_for_exit(
        start_python("-m", "ncd", *command, preexec_fn=limit_file_size), expect_success=False, seconds=30
    )
    assert "Cannot write" in output and "Traceback" not in output
    assert not (tmp_path / "pack" / "manifest.json").exists()
    run_cli(*command)


def test_full_disk_preserves_completed_shards(source, tmp_path):
    assert pack_until_killed(10, source, tmp_path / "pack")
    os.symlink("/dev/full", tmp_path / "full")
    os.replace(tmp_path / "full", tmp_path / "pack" / ".unfinished" / "val.tmp")
    command = ["pack", source, "--out", tmp_path / "pack", "--shard-size", 2]
    assert "No space left on device" in run_cli_expecting_error(*command)
    assert (tmp_path / "pack" / "train-000000.tar").exists()
    run_cli(*command)
    run_cli("verify", tmp_path / "pack")


def test_nonempty_output_path_is_never_overwritten(source, tmp_path):
    other_source = shutil.copytree(source, tmp_path / "other_source")
    (other_source / "RAVEN_0_train.npz").unlink()
    pack_sources(other_source, tmp_path / "pack")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "manifest.json").write_text('{"name": "unrelated"}')
    expected = read_directory(tmp_path)
    for output_path in (other_source, tmp_path / "pack", tmp_path / "site", other_source / "RAVEN_1_train.npz"):
        assert str(output_path) in run_cli_expecting_error("pack", source, "--out", output_path)
    run_cli("pack", other_source, "--out", tmp_path / "pack")
    assert read_directory(tmp_path) == expected
