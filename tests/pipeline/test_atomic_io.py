import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.atomic_io import open_atomic, write_bytes
from tests.commands import start_python, wait_for_exit
from tests.factories import read_directory

KILLED_WRITER_SCRIPT = """
import os, pathlib, sys
from pipeline.atomic_io import open_atomic
directory = pathlib.Path(sys.argv[1])
with open_atomic(directory / sys.argv[2]) as first, open_atomic(directory / "other") as second:
    first.write(b"partial" * 10_000)
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("exists", [True, False])
def test_write_follows_symlinks(tmp_path, exists):
    (tmp_path / "store").mkdir()
    if exists:
        (tmp_path / "store" / "target").write_bytes(b"old")
    (tmp_path / "store" / "inner_link").symlink_to("target")
    (tmp_path / "link").symlink_to("store/inner_link")
    write_bytes(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "store" / "inner_link").is_symlink()
    assert (tmp_path / "store" / "target").read_bytes() == b"new"


def test_symlink_loop_and_full_device_errors_name_the_output_path(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "full").symlink_to("/dev/full")
    for name, expected_message in (("loop", "levels of symbolic links"), ("full", "No space left")):
        with pytest.raises(OSError, match=f"{expected_message}.*{name}"):
            write_bytes(tmp_path / name, b"new")
        assert (tmp_path / name).is_symlink()


def test_write_to_fifo_preserves_the_fifo(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    read_descriptor = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    write_bytes(tmp_path / "pipe", b"through")
    assert os.read(read_descriptor, 100) == b"through" and (tmp_path / "pipe").is_fifo()
    os.close(read_descriptor)


def test_write_to_open_descriptor_continues_at_its_offset(tmp_path):
    with (tmp_path / "log").open("ab", buffering=0) as log:
        log.write(b"before ")
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        write_bytes(tmp_path / "stdout", b"table")
        log.write(b" after")
    assert (tmp_path / "log").read_bytes() == b"before table after"


def test_failed_write_preserves_content_and_successful_write_preserves_mode(tmp_path):
    write_bytes(tmp_path / "file", b"old")
    (tmp_path / "file").chmod(0o600)
    with pytest.raises(ZeroDivisionError), open_atomic(tmp_path / "file") as file:
        file.write(b"partial")
        file.write(bytes(1 // 0))
    assert read_directory(tmp_path) == {"file": b"old"}
    write_bytes(tmp_path / "file", b"new")
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600


def test_concurrent_writers_each_commit_a_complete_file(tmp_path):
    with open_atomic(tmp_path / "file") as slow_writer:
        slow_writer.write(b"slow")
        write_bytes(tmp_path / "file", b"quick and longer")
        assert (tmp_path / "file").read_bytes() == b"quick and longer"
    assert read_directory(tmp_path) == {"file": b"slow"}

    def write_and_read(byte_value):
        write_bytes(tmp_path / "file", bytes([byte_value]) * 50_000)
        data = (tmp_path / "file").read_bytes()
        return len(data), len(set(data))

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(write_and_read, range(60))) == {(50_000, 1)}
    assert list(read_directory(tmp_path)) == ["file"]


def test_next_write_removes_temporary_files_of_killed_writers(tmp_path):
    (tmp_path / ".user.tmp").write_bytes(b"user data")
    for step in range(3):
        wait_for_exit(start_python("-c", KILLED_WRITER_SCRIPT, tmp_path, f"step-{step}"), expect_success=False)
        assert len(read_directory(tmp_path)) == 3
    write_bytes(tmp_path / "step-9", b"complete")
    assert read_directory(tmp_path) == {".user.tmp": b"user data", "step-9": b"complete"}
