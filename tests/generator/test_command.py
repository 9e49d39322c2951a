"""Argument validation and resumption of `ncd generate`."""

from dataclasses import replace
from itertools import islice

import pytest

from pipeline import UserError, open_pack
from pipeline.generator.problems import create_generated_source, generate, write_npz_directory
from pipeline.pack.writer import PackOptions, write_pack
from tests.commands import run_cli, run_cli_expecting_error


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--dataset", "vap", "--problems", 100], "'raven-fair', 'pgm'"),
        (["--dataset", "pgm", "--regime", "easy", "--problems", 100], "'attrs.line.type'"),
        (["--regime", "neutral", "--problems", 100], "use --dataset pgm"),
        (["--problems", 8], "no test problems. Set --problems to at least 9"),
        (["--dataset", "pgm", "--problems", 35, "--npz"], "no val problems. Set --problems to at least 36"),
    ],
)
def test_invalid_options_are_rejected_before_writing(tmp_path, options, expected_message):
    assert expected_message in run_cli_expecting_error("generate", "--out", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


def test_generate_function_rejects_unknown_dataset_and_regime():
    for arguments, expected_message in ((["vap"], "raven-fair"), (["pgm", "easy"], "extrapolation")):
        with pytest.raises(UserError, match=expected_message):
            generate(0, 0, *arguments)


@pytest.mark.parametrize(("dataset", "min_count"), [("iraven", 9), ("pgm", 36)])
def test_minimum_problem_count_includes_every_split(tmp_path, dataset, min_count):
    run_cli("generate", "--out", tmp_path / "pack", "--dataset", dataset, "--problems", min_count, "--workers", 1)
    assert list(open_pack(tmp_path / "pack").manifest.splits) == ["train", "val", "test"]


def test_resume_requires_same_regime(tmp_path):
    def iter_until_interrupt():
        yield from islice(source.iter_records(), 20)
        raise KeyboardInterrupt

    source, options = create_generated_source(40, 0, "pgm", "interpolation"), PackOptions(shard_size=8, workers=1)
    with pytest.raises(KeyboardInterrupt):
        write_pack([replace(source, iter_records=iter_until_interrupt)], tmp_path / "pack", options)
    command = ("generate", "--out", tmp_path / "pack", "--problems", 40, "--shard-size", 8, "--dataset", "pgm")
    assert "cannot be resumed" in run_cli_expecting_error(*command)
    expected = write_pack([source], tmp_path / "uninterrupted", options)
    assert expected.manifest.fingerprint in run_cli(*command, "--regime", "interpolation")


def test_pack_rejects_files_from_different_generators(tmp_path):
    for dataset in ("iraven", "raven"):
        write_npz_directory(tmp_path / "npz" / dataset, 2, 0, 1, dataset)
    message = run_cli_expecting_error("pack", tmp_path / "npz", "--out", tmp_path / "pack", "--workers", 1)
    assert "generated RAVEN at" in message and "generated I-RAVEN at" in message
