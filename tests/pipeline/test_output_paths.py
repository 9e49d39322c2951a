"""No output overwrites an input or a file of a pack or run, and no pack or run is started inside another."""

import os
import shutil
from pathlib import Path

import click
import pytest

import ncd
from ncd.cli import main
from ncd.cli.base import Command
from ncd.iq.bank import BUILTIN_BANK_PATH
from ncd.runs.output_paths import OutputPath, check_output_paths
from ncd.runs.run import BUILTIN_DIRECTORY
from pipeline import UserError
from tests.commands import ROOT, run_cli, run_cli_expecting_error
from tests.factories import create_raven_arrays, read_directory, save_npz

DATA = ROOT / "tests/data"


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A working directory with two packs, a run, other inputs, and links to them."""
    monkeypatch.chdir(tmp_path)
    for name, source in {"pack": "pack-v1-webdataset", "other": "pack-v1-zarr", "run": "run-v2"}.items():
        shutil.copytree(DATA / source, name)
    save_npz("x.npz", create_raven_arrays(0))
    shutil.copy(BUILTIN_BANK_PATH, "bank.xml")
    Path("maiq/test").mkdir(parents=True)
    Path("maiq/test/config.json").write_text('{"test_suites": {"all": ["seq"]}}')
    Path("maiq/test/seq.json").write_text('[{"id": 1, "stem": "2, 4, 6, 8, ?"}]')
    for name in ("options.toml", "net.py", "weights.pt"):
        Path(name).write_text("")
    os.symlink("x.npz", "symlink.png")
    os.link("x.npz", "hardlink.png")
    os.link("pack/manifest.json", "hardlink.json")
    os.symlink("other/index", "index-link")
    os.symlink("run/best.safetensors", "dangling.html")
    for path in ("run/checkpoints", "pack/val-000000.tar"):  # moved to another disk
        os.symlink(tmp_path / shutil.move(path, f"moved-{Path(path).name}"), path)
    return tmp_path


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("show x.npz --out x.npz", "--out x.npz is also the input PACK x.npz"),
        ("show x.npz --out missing/../x.npz", "also the input"),
        ("show x.npz --out symlink.png", "also the input"),
        ("show symlink.png --out x.npz", "also the input"),
        ("show x.npz --out hardlink.png", "also the input"),
        ("show file://{workspace}/x.npz --out x.npz", "also the input"),
        ("show pack 0 --out hardlink.json", "is pack/manifest.json, a file of the input PACK pack"),
        ("show pack 0 --out moved-val-000000.tar", "is pack/val-000000.tar"),
        ("show x.npz --out pack/val-000000.tar", "belongs to the pack"),
        ("show x.npz --out index-link/keys.npy", "belongs to the pack"),
        ("show x.npz --out index-link/../zarr.json", "belongs to the pack"),
        ("show x.npz --out run/checkpoints/step-000000009.safetensors", "belongs to the run"),
        ("report run --out other/manifest.json", "--out other/manifest.json belongs to the pack"),
        ("report run --out dangling.html", "belongs to the run"),
        ("report run --out run/evaluations/new.json", "belongs to the run"),
        ("report run --out moved-checkpoints/step-000000002.safetensors", "a file of the input RUN run"),
        ("evaluate run --data pack --csv run/metrics.jsonl", "--csv run/metrics.jsonl belongs to the run"),
        ("solve run x.npz --draw run/code", "--draw run/code belongs to the run"),
        ("profile --data pack --config options.toml --out options.toml", "the input --config options.toml"),
        ("profile --data pack --weights weights.pt --trace weights.pt", "the input --weights weights.pt"),
        ("profile --data pack --recipe supervised --model net.py:Net --out net.py", "Python source"),
        ("profile --data pack --out new.json --trace ./new.json", "the same file"),
        ("iq convert bank.xml --out bank.xml", "also the input BANK"),
        ("iq convert maiq --out maiq/test/seq.json", "a file of the input BANK maiq"),
        ("iq submit maiq --out maiq/test", "contains maiq/test/"),
        ("iq submit maiq --out pack/index", "belongs to the pack"),
        ("pack x.npz --out run/pack", "inside the run"),
        ("pack pack --out file://{workspace}/other/new", "inside the pack"),
        ("upload pack file://{workspace}/pack/copy", "inside the pack"),
        ("generate --problems 9 --npz --out index-link/new", "inside the pack"),
        ("train --data pack --out run/new/run", "inside the run"),
        ("train --data pack --out pack", "also the input --data"),
        ("demo --out run", "inside the run"),
        ("experiment table1 --generate 71 --out pack/paper", "inside the pack"),
    ],
)
def test_conflicting_output_is_rejected_before_any_write(workspace, command, expected_message):
    paths, contents = sorted(workspace.rglob("*")), read_directory(workspace)
    assert expected_message in run_cli_expecting_error(*command.format(workspace=workspace).split())
    assert (sorted(workspace.rglob("*")), read_directory(workspace)) == (paths, contents)


@pytest.mark.parametrize(
    "command",
    [
        "show pack 0 --out pack/test-problem.png",
        "show x.npz --out run/evaluations/problem.png",
        "show x.npz --out run/../problem.png",
        "show x.npz --out /dev/null",
        "show x.npz --out run/problem.png",
        "iq convert maiq --out maiq/bank.xml",
        "pack other --name copy --out copy --workers 1",
    ],
)
def test_harmless_output_can_be_written_twice(workspace, command):
    for _ in range(2):
        run_cli(*command.split())


def test_every_file_of_a_stored_pack_or_run_is_protected():
    paths = [path for root in (DATA, BUILTIN_DIRECTORY) for path in root.glob("*/**/*") if path.is_file()]
    assert paths
    for path in paths:
        with pytest.raises(UserError, match="belongs to the"):
            check_output_paths([OutputPath("--out", path, "file")])


def test_pack_with_corrupt_manifest_is_protected(workspace):
    Path("other/manifest.json").write_text("{")
    assert "belongs to the pack" in run_cli_expecting_error("show", "x.npz", "--out", "other/train/zarr.json")


def test_fit_rejects_new_run_inside_pack(workspace):
    with pytest.raises(UserError, match=r"`out='other/run'` would write .* inside the pack"):
        ncd.fit("pack", "other/run", "predictive", steps=0, batch_size=2)
    assert not Path("other/run").exists()


def test_every_command_declares_its_outputs():
    commands = [main]
    for command in commands:
        if isinstance(command, click.Group):
            commands.extend(command.commands.values())
            continue
        assert isinstance(command, Command)
        for param in command.params:
            if {"--out", "--csv", "--trace", "--draw"}.intersection(param.opts):
                assert param.type.output_kind, (command.name, param.name)
