"""Every supported source gives the same pack, and an invalid source is rejected with its file name."""

import io
import json
import random
import shutil
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from pipeline import UserError
from pipeline.errors import InvalidProblemError
from pipeline.families import PGM
from pipeline.generator.problems import generate
from pipeline.sources.decode import SourceDefaults, get_structure, read_problem
from pipeline.sources.filenames import parse_filename
from pipeline.sources.npz import NpzReader
from tests import factories
from tests.commands import run_cli, run_cli_expecting_error
from tests.factories import (
    create_pgm_arrays,
    create_raven_arrays,
    pack_sources,
    read_directory,
    save_npz,
    write_archive,
)


class ReferenceSource(NamedTuple):
    directory: Path
    fingerprint: str


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    root = tmp_path_factory.mktemp("reference")
    factories.write_raven_directory(root / "RAVEN", 10)
    return ReferenceSource(root / "RAVEN", pack_sources(root / "RAVEN", root / "pack").manifest.fingerprint)


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tgz", "a.tar.xz", "a.tar.zst", "a.tzst", "a.zip", "A.ZIP"])
def test_reordered_archive_with_extra_files_matches_reference(reference, tmp_path, name, capsys):
    files = {f"./test/{name}": data for name, data in reversed(read_directory(reference.directory).items())}
    files |= {"__MACOSX/x/._RAVEN_0_train.npz": b"junk", "x/._RAVEN_1_val.npz": b"junk", "x/RAVEN_0_train.xml": b"<a/>"}
    pack = pack_sources(write_archive(tmp_path / name, files), tmp_path / "pack", workers=2)
    assert pack.manifest.fingerprint == reference.fingerprint
    assert "1 .xml, 2 macOS metadata" in capsys.readouterr().err


@pytest.mark.parametrize(
    "pattern",
    [
        "pretrained/test/données é/{group}/RAVEN_{id}_{split}.npz",
        "x/{group}/RAVEN_{id}_{split}.NPZ",
        "x/{group}/RAVEN_{split}_{id}.npz",
        "x/{split}/{group}/RAVEN_{id}.npz",
        "x/{group}/{split}/RAVEN_{id}.npz",
        "x/{group}/test/RAVEN_{id}_{split}.npz",
        "x/{index}/RAVEN_{id}_{split}.npz",
    ],
)
def test_common_directory_layouts_match_reference(reference, tmp_path, pattern):
    for i in range(10):
        problem = generate(1, i)
        arrays = {**create_raven_arrays(i), "structure": np.array(get_structure(problem.group), "S")}
        save_npz(tmp_path / "in" / pattern.format(group=problem.group, id=i // 7, split=problem.split, index=i), arrays)
    assert pack_sources(tmp_path / "in", tmp_path / "pack").manifest.fingerprint == reference.fingerprint


def test_mix_of_files_directories_and_symlinks_matches_reference(reference, tmp_path):
    first, second, *rest = sorted(reference.directory.iterdir())
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "loop").symlink_to(tmp_path / "links")
    (tmp_path / "links" / second.name).symlink_to(second)
    sources = [*first.iterdir(), tmp_path / "links", *rest]
    assert pack_sources(sources, tmp_path / "pack").manifest.fingerprint == reference.fingerprint


@pytest.mark.parametrize("path", ["test/pretrained/RAVEN_0.npz", "train/x/center_single/RAVEN_0.npz", "a/latest_1.npz"])
def test_parse_filename_ignores_split_in_ancestor_directory_or_substring(path):
    assert parse_filename(path).split == ""


def test_missing_split_error_names_split_option(tmp_path):
    save_npz(tmp_path / "test" / "custom" / "RAVEN_0.npz", create_raven_arrays(0))
    command = ["pack", tmp_path / "test" / "custom", "--out", tmp_path / "pack"]
    message = run_cli_expecting_error(*command, "--skip-damaged")
    assert "RAVEN_0.npz" in message and "--split" in message
    assert "1 val" in run_cli(*command, "--split", "val")


@pytest.mark.parametrize("regime", PGM.groups)
def test_keys_of_every_regime_contain_no_dots(tmp_path, regime):
    factories.write_pgm_directory(tmp_path / regime, 1, regime)
    problem = pack_sources(tmp_path / regime, tmp_path / "pack")[0]
    assert (problem.key, problem.group) == (f"PGM_{regime.replace('.', '-')}_train_0", regime)
    assert np.array_equal(problem.panels, factories.create_panels(0))
    assert np.array_equal(problem.rules, create_pgm_arrays(0)["relation_structure_encoded"])


class UnpickleDetector:
    def __reduce__(self):
        return pytest.fail, ("an object array was unpickled",)


@pytest.mark.parametrize(
    "convert",
    [
        lambda panels: panels.astype(np.float64),
        lambda panels: panels.astype(">i4"),
        lambda panels: panels[:, None],
        np.asfortranarray,
        lambda panels: panels.reshape(160, 160, 16),
        lambda panels: panels.transpose(1, 2, 0),
    ],
)
def test_other_dtypes_and_memory_layouts_pack_losslessly(tmp_path, convert):
    pixels = generate(0, 2).panels
    arrays = {"image": convert(pixels), "targ": np.array([3]), "pos": np.array([UnpickleDetector()])}
    problem = pack_sources(save_npz(tmp_path / "RAVEN_1_test.npz", arrays), tmp_path / "pack")[0]
    assert np.array_equal(problem.panels, pixels) and problem.target == 3


def test_pack_accepts_resized_images_missing_labels_and_twelve_rule_rows(tmp_path):
    rules = np.resize(create_raven_arrays(3)["meta_matrix"], (12, 9))
    save_npz(tmp_path / "in" / "RAVEN_0_train.npz", {"image": factories.create_panels(0, 80)})
    save_npz(
        tmp_path / "in" / "RAVEN_1_test.npz",
        {"image": factories.create_panels(1, 80), "target": 0, "meta_matrix": rules},
    )
    first, second = pack_sources(tmp_path / "in", tmp_path / "pack")
    assert (first.target, first.rules, second.target) == (None, None, 0)
    assert np.array_equal(second.rules, rules) and np.array_equal(first.panels, factories.create_panels(0, 80))


INVALID_ARRAYS = {
    "no 'image'": {"attributes": np.zeros(3)},
    "analogies": {"image": np.zeros((160, 160, 9), np.int64)},
    "shape": {"image": np.zeros((16, 160, 80), np.uint8)},
    "expected integers": {"image": np.full((16, 160, 160), 0.5)},
    "NaN or infinite": {"image": np.full((16, 160, 160), np.nan)},
    "from 0 to 255": {"image": np.full((16, 160, 160), 256)},
    "losslessly": {"image": np.full((16, 160, 160), -1, np.int8)},
    "from 0 to 7": {"image": factories.create_panels(0), "target": 8},
    "pickled": {"image": np.array([UnpickleDetector()])},
    "limit": {"image": np.zeros((16, 1100, 1100), np.uint8)},
}


@pytest.mark.parametrize("reason", INVALID_ARRAYS)
def test_invalid_file_is_named_in_error_or_recorded_as_skipped(reference, tmp_path, reason):
    shutil.copytree(reference.directory, tmp_path / "in")
    save_npz(tmp_path / "in" / "RAVEN_99_train.npz", INVALID_ARRAYS[reason])
    command = ["pack", tmp_path / "in", "--out", tmp_path / "pack", "--workers", 1]
    message = run_cli_expecting_error(*command)
    assert "RAVEN_99_train.npz" in message and reason in message
    assert not (tmp_path / "pack").exists()
    run_cli(*command, "--skip-damaged")
    summary = json.loads(run_cli("inspect", tmp_path / "pack", "--json"))
    assert summary["fingerprint"] == reference.fingerprint
    assert [entry["file"] for entry in summary["skipped"]] == ["in/RAVEN_99_train.npz"]


def test_pack_rejects_archive_member_by_declared_size(tmp_path):
    for name in ("big.zip", "big.tar.gz"):
        source = write_archive(tmp_path / name, {"RAVEN_0_train.npz": bytes(17 * 2**20)})
        assert "declares 17,825,792 bytes" in run_cli_expecting_error("pack", source, "--out", tmp_path / "pack")


@pytest.mark.parametrize(
    ("name", "arrays", "expected"),
    [
        ("PGM_neutral_train_1.npz", create_pgm_arrays(0), "PGM neutral"),
        ("RAVEN_50_train.npz", {"image": factories.create_panels(0, 80)}, "80 px"),
        ("RAVEN_50_train.npz", {**create_raven_arrays(0), "meta_matrix": np.ones((12, 9))}, "12 rule rows"),
        ("center_single/RAVEN_0_train.npz", create_raven_arrays(5), "duplicate key center_single/RAVEN_0_train"),
    ],
)
def test_pack_rejects_mixed_datasets_and_duplicate_keys(reference, tmp_path, name, arrays, expected):
    message = run_cli_expecting_error(
        "pack", reference.directory, save_npz(tmp_path / "other" / name, arrays), "--out", tmp_path / "pack"
    )
    assert name in message and expected in message


def test_pack_rejects_mixed_regimes_and_wrong_family(tmp_path):
    factories.write_pgm_directory(tmp_path / "in", 1, "neutral")
    assert "pack_pgm.py" in run_cli_expecting_error(
        "pack", tmp_path / "in", "--out", tmp_path / "pack", "--family", "raven"
    )
    factories.write_pgm_directory(tmp_path / "in", 1, "attr.rels")
    message = run_cli_expecting_error("pack", tmp_path / "in", "--out", tmp_path / "pack")
    assert "PGM neutral" in message and "PGM attr.rels" in message


def test_pack_rejects_missing_and_empty_sources(tmp_path):
    (tmp_path / "empty").mkdir()
    assert "does not exist" in run_cli_expecting_error("pack", tmp_path / "absent", "--out", tmp_path / "pack")
    assert "contains no npz" in run_cli_expecting_error("pack", tmp_path / "empty", "--out", tmp_path / "pack")
    assert not (tmp_path / "pack").exists()


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tar.xz", "a.tar.zst", "a.zip"])
def test_pack_rejects_truncated_archive(tmp_path, name):
    files = {
        f"RAVEN_{i}_train.npz": save_npz(tmp_path / "f.npz", create_raven_arrays(i)).read_bytes() for i in range(3)
    }
    data = write_archive(tmp_path / name, files).read_bytes()
    boundary = 512 + -(-len(files["RAVEN_0_train.npz"]) // 512) * 512  # an uncompressed tar appears complete here
    for length in (0, 100, boundary, boundary + 200, len(data) // 2, len(data.rstrip(b"\0")) - 4):
        (tmp_path / name).write_bytes(data[:length])
        assert name in run_cli_expecting_error(
            "pack", tmp_path / name, "--out", tmp_path / "pack", "--skip-damaged", "--workers", 1
        )
        assert not (tmp_path / "pack").exists()


def test_pack_reads_all_zstd_frames_and_rejects_missing_or_corrupt_frame(reference, tmp_path):
    from compression import zstd

    data = write_archive(tmp_path / "a.tar", read_directory(reference.directory)).read_bytes()
    options = {zstd.CompressionParameter.checksum_flag: 1}
    frames = [zstd.compress(data[start : start + 10**6], options=options) for start in range(0, len(data), 10**6)]
    skippable_frame = b"\x50\x2a\x4d\x18\x04\0\0\0size"  # pzstd writes one before each frame
    path = tmp_path / "a.tar.zst"
    path.write_bytes(b"".join(skippable_frame + frame for frame in frames))
    assert len(frames) > 2 and pack_sources(path, tmp_path / "pack").manifest.fingerprint == reference.fingerprint

    wrong_checksum = frames[-1][:-1] + bytes([frames[-1][-1] ^ 1])
    for invalid_frames in (frames[:-1], [*frames[:-1], wrong_checksum], [b"not zstd data"]):
        path.write_bytes(b"".join(invalid_frames))
        assert "a.tar.zst" in run_cli_expecting_error(
            "pack", path, "--out", tmp_path / "invalid", "--skip-damaged", "--workers", 1
        )


def test_pack_reads_zstd_archive_with_long_window(reference, tmp_path):
    from compression import zstd

    with zstd.open(tmp_path / "a.tar.zst", "wb", options={zstd.CompressionParameter.window_log: 28}) as stream:
        stream.write(write_archive(tmp_path / "a.tar", read_directory(reference.directory)).read_bytes())
    assert pack_sources(tmp_path / "a.tar.zst", tmp_path / "pack").manifest.fingerprint == reference.fingerprint


@pytest.mark.parametrize("compressed", [True, False])
def test_bit_flip_in_npz_raises_or_preserves_problem(tmp_path, compressed):
    arrays = {"image": factories.create_panels(0, 8), "target": 5, "meta_matrix": create_raven_arrays(0)["meta_matrix"]}
    data = save_npz(tmp_path / "f.npz", arrays, compressed).read_bytes()
    rng, error_count = random.Random(0), 0
    for offset in range(len(data)):
        corrupt = bytearray(data)
        corrupt[offset] ^= 1 << rng.randrange(8)
        try:
            problem = read_problem(NpzReader(corrupt), "RAVEN_0_train.npz", SourceDefaults())
        except InvalidProblemError:
            error_count += 1
        else:
            assert np.array_equal(problem.panels, arrays["image"]) and problem.target == 5, offset
            assert np.array_equal(problem.rules, arrays["meta_matrix"]), offset
    assert error_count > len(data) / 2


def test_npz_reader_rejects_array_larger_than_declared_size():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("image.npy", bytes(2**25))
        archive.infolist()[0].file_size = 1000
    with pytest.raises(InvalidProblemError, match="cannot decompress it to 1,000 bytes"):
        NpzReader(stream.getvalue())["image"]


@pytest.mark.parametrize("family", ["pgm", "raven"])
def test_hugging_face_parquet_fingerprint_matches_npz(reference, tmp_path, family):
    if family == "pgm":
        factories.write_pgm_directory(tmp_path / "npz", 5)
    original = pack_sources(tmp_path / "npz" if family == "pgm" else reference.directory, tmp_path / "original")
    *_, last_file = factories.write_parquet_directory(tmp_path / "hub", original)
    copy = pack_sources(tmp_path / "hub", tmp_path / "copy", workers=2)
    assert copy.manifest.fingerprint == original.manifest.fingerprint
    assert np.array_equal(copy.get_column("rules"), original.get_column("rules"))

    last_file.write_bytes(last_file.read_bytes()[:-100])
    assert last_file.name in run_cli_expecting_error("pack", tmp_path / "hub", "--out", tmp_path / "truncated")


@pytest.mark.parametrize("directory", ["pgm", "raven", "odd/targ-key", "odd/float-images"])
def test_real_files_pack_losslessly(real_data, tmp_path, directory):
    def load_pixels_and_target(file):
        with np.load(file) as arrays:
            return arrays["image"].astype(np.uint8).tobytes(), int(arrays["targ" if "targ" in arrays else "target"])

    pack = pack_sources(real_data / directory, tmp_path / "pack")
    actual = sorted((problem.panels.tobytes(), problem.target) for problem in pack)
    expected = sorted(load_pixels_and_target(file) for file in (real_data / directory).rglob("*.npz"))
    assert actual == expected


@pytest.mark.parametrize(
    ("directory", "expected"), [("no-split", "--split"), ("no-images", "no 'image'"), ("vap", "analogies")]
)
def test_error_names_real_invalid_file_and_cause(real_data, tmp_path, directory, expected):
    with pytest.raises(UserError, match=rf"\.npz.*{expected}"):
        pack_sources(real_data / "odd" / directory, tmp_path / "pack")


@pytest.mark.parametrize("name", ["test/RAVEN_0_train.npz", "train/x.npz"])
def test_split_option_rejects_problems_of_another_split(tmp_path, name):
    path = save_npz(tmp_path / name, create_raven_arrays(0))
    pack = pack_sources(path.parent, tmp_path / "agreeing", split="train")
    for source in (path.parent, pack.path):
        message = run_cli_expecting_error("pack", source, "--out", tmp_path / "pack", "--split", "test", "--workers", 1)
        assert "--split test conflicts with" in message and path.stem in message and "split train" in message
    assert not (tmp_path / "pack").exists()
