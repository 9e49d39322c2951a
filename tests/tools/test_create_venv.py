"""Tests of the Makefile's search for the required Python interpreter."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import ROOT

VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def write_interpreter(path):
    """Write a wrapper at `path` that runs this process's Python, and skips the slow installation of pip."""
    python = Path(sys.executable).resolve()
    return write_script(path, f'[ "$1" = -c ] || set -- "$@" --without-pip\nexec "{python}" "$@"')


@pytest.fixture
def run_make(tmp_path):
    """Run make in a checkout whose PATH has another Python, and a pyenv shim that is not selected."""
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "tools").mkdir()
    shutil.copy(ROOT / "tools" / "create_venv.sh", tmp_path / "tools")
    (tmp_path / ".python-version").write_text(f"{VERSION}\n")
    write_script(tmp_path / "bin" / "python3", "echo 3.99")
    write_script(tmp_path / "bin" / f"python{VERSION}", "echo 'pyenv: command not found' >&2; exit 127")
    for name in ("sh", "cat", "make"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    environment = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}
    return lambda *arguments: subprocess.run(
        ["make", ".venv/pyvenv.cfg", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("provider", ["path", "python3", "pyenv", "uv", "override"])
def test_make_finds_interpreter_and_recreates_venv_of_other_version(tmp_path, run_make, provider):
    locations = {
        "path": f"bin/python{VERSION}",
        "python3": "bin/python3",
        "pyenv": f".pyenv/versions/{VERSION}.1/bin/python",
    }
    interpreter = write_interpreter(tmp_path / locations.get(provider, "other directory/python"))
    if provider == "uv":
        write_script(tmp_path / "bin" / "uv", f'echo "{interpreter}"')
    write_script(tmp_path / ".venv" / "bin" / "python", "echo 3.99")
    (tmp_path / ".venv" / "stale_file").touch()
    result = run_make(*[f"PYTHON={interpreter}"] * (provider == "override"))
    assert result.returncode == 0 and "Recreating .venv" in result.stderr, result.stderr
    configuration = tmp_path / ".venv" / "pyvenv.cfg"
    assert f"version = {VERSION}." in configuration.read_text() and not (tmp_path / ".venv" / "stale_file").exists()

    write_script(tmp_path / ".venv" / "bin" / "pip", "")
    mtime_ns = configuration.stat().st_mtime_ns
    assert run_make().returncode == 0 and configuration.stat().st_mtime_ns == mtime_ns


@pytest.mark.parametrize(
    ("arguments", "expected"), [([], f"uv python install {VERSION}"), (["PYTHON=python3"], "PYTHON=python3 is not")]
)
def test_missing_interpreter_reports_one_line_and_preserves_venv(tmp_path, run_make, arguments, expected):
    existing = write_script(tmp_path / ".venv" / "bin" / "python", "echo 3.99")
    result = run_make(*arguments)
    message, _make_error = result.stderr.splitlines()
    assert result.returncode != 0 and expected in message and existing.exists()
