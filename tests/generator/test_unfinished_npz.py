"""An interrupted `ncd generate --npz` resumes, and cannot be packed until then."""

import resource
import shutil
import signal

import pytest

from pipeline import open_pack
from pipeline.atomic_io import lock_file
from pipeline.sources.filenames import UNFINISHED_MARKER
from tests.commands import run_cli, run_cli_expecting_error, run_cli_in_fork
from tests.factories import read_directory, write_archive, write_raven_directory

COMMAND = ("generate", "--npz", "--problems", 14, "--workers", 1, "--out")


def limit_file_size(max_bytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))


@pytest.fixture(scope="module")
def complete_files(tmp_path_factory):
    run_cli(*COMMAND, directory := tmp_path_factory.mktemp("complete"))
    return read_directory(directory)


@pytest.fixture(scope="module")
def unfinished_directory(tmp_path_factory, complete_files):
    """The files of the one-component configurations are slightly smaller, so only the first three are written."""
    directory = tmp_path_factory.mktemp("parent") / "npz"
    max_bytes = len(complete_files["distribute_nine/RAVEN_0_train.npz"])
    assert "rerun the command" in run_cli_in_fork([*COMMAND, directory], lambda: limit_file_size(max_bytes))[1]
    assert len(list(directory.rglob("*.npz"))) == 3
    return directory


def test_failed_write_resumes_and_keeps_complete_files(tmp_path, unfinished_directory, complete_files):
    directory = shutil.copytree(unfinished_directory, tmp_path / "npz")
    inodes = {path: path.stat().st_ino for path in directory.rglob("*.npz")}
    assert "--problems 14 --seed 0" in run_cli_expecting_error(*COMMAND, directory, "--seed", 1)
    run_cli(*COMMAND, directory)
    assert read_directory(directory) == complete_files
    assert len(complete_files) == 14
    assert {path: path.stat().st_ino for path in inodes} == inodes


@pytest.mark.parametrize("max_file_bytes", [10, 1000], ids=["in the marker", "in a problem"])
def test_kill_during_a_write_resumes(tmp_path, complete_files, max_file_bytes):
    def enable_kill():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        limit_file_size(max_file_bytes)

    assert run_cli_in_fork([*COMMAND, tmp_path], enable_kill)[0] == -signal.SIGXFSZ
    run_cli(*COMMAND, tmp_path)
    assert read_directory(tmp_path) == complete_files


def test_concurrent_command_is_rejected(unfinished_directory):
    with lock_file(unfinished_directory / ".ncd-generate.lock", ""):
        assert "Another process is writing" in run_cli_in_fork([*COMMAND, unfinished_directory])[1]


@pytest.mark.parametrize(
    "source", ["{npz}", "{npz}/..", "{npz}/center_single", "{npz}/center_single/RAVEN_0_train.npz", "file://{npz}"]
)
def test_unfinished_directory_is_not_packed(tmp_path, unfinished_directory, source):
    source = source.format(npz=unfinished_directory)
    message = run_cli_expecting_error("pack", source, "--out", tmp_path / "pack", "--skip-damaged")
    assert "is unfinished" in message and UNFINISHED_MARKER in message
    assert not (tmp_path / "pack").exists()


@pytest.mark.parametrize("archive_name", ["all.tar", "all.zip"])
def test_archived_unfinished_directory_must_be_excluded(tmp_path, unfinished_directory, archive_name):
    write_raven_directory(tmp_path / "finished", 2)
    files = read_directory(unfinished_directory.parent) | read_directory(tmp_path)
    command = ("pack", write_archive(tmp_path / archive_name, files), "--out", tmp_path / "pack", "--workers", 1)
    assert "is unfinished" in run_cli_expecting_error(*command, "--exclude", "*.unfinished")
    run_cli(*command, "--exclude", "npz")
    assert len(open_pack(tmp_path / "pack")) == 2
