"""Converted copies of the datasets, with another memory layout, pixel scale or label base, or with extra files."""

import cv2
import numpy as np
import pytest

from pipeline import UserError
from pipeline.generator.problems import generate
from pipeline.sources.decode import read_panels, read_target
from tests.commands import run_cli, run_cli_expecting_error
from tests.factories import (
    create_pgm_arrays,
    create_raven_arrays,
    pack_sources,
    read_directory,
    save_npz,
    write_archive,
)

PROBLEM_COUNT = 14


def resize_panels(panels, size, interpolation=cv2.INTER_NEAREST):
    return np.stack([cv2.resize(panel, (size, size), interpolation=interpolation) for panel in panels])


def to_deepmind_layout(panels):
    return panels.reshape(*panels.shape[1:], 16)


def to_panels_last(panels):
    return panels.transpose(1, 2, 0)


def write_images(directory, images, labels=None, **extra_arrays):
    for i, image in enumerate(images):
        arrays = {**extra_arrays, "image": image, "target": i % 8 if labels is None else labels[i]}
        save_npz(directory / f"PGM_neutral_train_{i:03d}.npz", arrays, compressed=False)
    return directory


def assert_packed_panels(source, expected, output_directory):
    actual = [problem.panels for problem in pack_sources(source, output_directory)]
    assert np.array_equal(actual, expected)


def run_pack_expecting_error(source, *options):
    return run_cli_expecting_error("pack", source, "--out", source.parent / "rejected", "--workers", 1, *options)


@pytest.fixture(scope="module")
def problem_panels():
    return [generate(1, i).panels for i in range(PROBLEM_COUNT)]


@pytest.fixture(scope="module")
def real_pgm_panels(real_data):
    files = sorted((real_data / "pgm").rglob("*.npz"))
    return [np.load(file)["image"].reshape(16, 160, 160).astype(np.uint8) for file in files]


def test_panels_last_image_is_transposed_despite_pgm_annotations(problem_panels, tmp_path):
    extra_arrays = {name: array for name, array in create_pgm_arrays(0).items() if name not in ("image", "target")}
    images = [to_panels_last(panels).astype(np.int64) for panels in problem_panels[:3]]
    assert_packed_panels(write_images(tmp_path / "in", images, **extra_arrays), problem_panels[:3], tmp_path / "pack")
    assert np.array_equal(read_panels({**extra_arrays, "image": images[0]}), problem_panels[0])


@pytest.mark.parametrize("layout", [to_deepmind_layout, to_panels_last])
@pytest.mark.parametrize("kind", ["directory", "a.tar", "a.zip"])
def test_source_layout_applies_to_ambiguous_files(problem_panels, tmp_path, layout, kind):
    noise = np.random.default_rng(0).integers(256, size=(16, 32, 32), dtype=np.uint8)
    small = [noise, *(resize_panels(panels, 32) for panels in problem_panels)]
    source = write_images(tmp_path / "in", map(layout, small))
    if kind != "directory":
        source = write_archive(tmp_path / kind, read_directory(source))
    assert_packed_panels(source, small, tmp_path / "pack")
    with pytest.raises(UserError, match=r"cannot detect.*\(16, 32, 32\)"):
        read_panels({"image": layout(noise)})


def test_mixed_layouts_are_rejected_unless_passed_as_separate_sources(problem_panels, tmp_path):
    write_images(tmp_path / "in", [to_deepmind_layout(problem_panels[0]), to_panels_last(problem_panels[1])])
    message = run_pack_expecting_error(tmp_path / "in", "--skip-damaged")
    assert "001.npz" in message and "stored panels-last" in message
    assert_packed_panels(sorted((tmp_path / "in").iterdir()), problem_panels[:2], tmp_path / "pack")


INVALID_CONVERSIONS = {
    "transposed": (lambda panels: to_deepmind_layout(panels).transpose(2, 0, 1), "was transposed"),
    "reversed": (lambda panels: to_deepmind_layout(panels).T, "was transposed"),
    "transposed and resized": (
        lambda panels: resize_panels(to_deepmind_layout(panels).transpose(2, 0, 1).copy(), 80),
        "was transposed",
    ),
    "panels last, then reshaped": (lambda panels: to_panels_last(panels).reshape(16, 160, 160), "was reshaped"),
    "resized as 16 channels": (
        lambda panels: cv2.resize(to_deepmind_layout(panels), (80, 80), interpolation=0),
        "16 channels",
    ),
}


@pytest.mark.parametrize("conversion_name", INVALID_CONVERSIONS)
def test_scrambled_panels_error_names_cause(problem_panels, tmp_path, conversion_name):
    convert, expected = INVALID_CONVERSIONS[conversion_name]
    message = run_pack_expecting_error(write_images(tmp_path / "in", map(convert, problem_panels)), "--skip-damaged")
    assert "scrambled" in message and expected in message and "reshape(16, 160, 160)" in message


@pytest.mark.parametrize("layout", [np.asarray, to_deepmind_layout, to_panels_last])
def test_pack_accepts_noisy_images(problem_panels, tmp_path, layout):
    rng = np.random.default_rng(0)
    gaussian_noise = (problem_panels[0] + rng.normal(0, 60, problem_panels[0].shape)).clip(0, 255).astype(np.uint8)
    uniform_noise = rng.integers(256, size=(16, 160, 160), dtype=np.uint8)
    impulse_noise = np.where(rng.random(uniform_noise.shape) < 0.3, uniform_noise, problem_panels[1])
    shared_noise = np.minimum(problem_panels[2], uniform_noise[0])
    noisy = [uniform_noise, gaussian_noise, impulse_noise, shared_noise]
    assert_packed_panels(write_images(tmp_path / "in", map(layout, noisy)), noisy, tmp_path / "pack")


@pytest.mark.parametrize("layout", [np.asarray, to_deepmind_layout, to_panels_last])
@pytest.mark.parametrize("size", [32, 160])
def test_constant_panels_and_gradients_are_not_detected_as_scrambled(size, layout):
    panel, row, column = np.indices((16, size, size))
    for pattern in (16 * panel, (row + column + 7 * panel) % 256):
        assert np.array_equal(read_panels({"image": layout(pattern)}), pattern)


@pytest.mark.parametrize("layout", [to_deepmind_layout, to_panels_last])
@pytest.mark.parametrize("size", [32, 80])
def test_layout_of_resized_real_pgm_is_detected(real_pgm_panels, tmp_path, size, layout):
    small = [resize_panels(panels, size) for panels in real_pgm_panels]
    assert_packed_panels(write_images(tmp_path / "in", map(layout, small)), small, tmp_path / "pack")


@pytest.mark.parametrize(
    "scale",
    [
        lambda panels: panels / 255,
        lambda panels: panels.astype(np.float32) / 255,
        lambda panels: (panels.astype(np.float32) * np.float32(1 / 255)).astype(np.float64),
        lambda panels: (panels / 255).astype(np.float16),
    ],
)
def test_pixels_divided_by_255_decode_exactly(scale):
    grayscale = np.random.default_rng(0).integers(256, size=(16, 24, 24), dtype=np.uint8)
    binary = np.where(grayscale > 127, 255, 0).astype(np.uint8)
    for pixels in (grayscale, binary):
        assert np.array_equal(read_panels({"image": scale(pixels)}), pixels)


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (lambda panels: panels / 256, "(image * 255).round()"),
        (lambda panels: panels * 0.999, "with image.round()"),
        (lambda panels: panels / 127.5 - 1, "scaling inverted"),
        (lambda panels: panels.astype(np.uint16) * 257, "scaling inverted"),
    ],
)
def test_pixel_range_error_recommends_conversion_instead_of_skipping(problem_panels, tmp_path, scale, expected):
    message = run_pack_expecting_error(write_images(tmp_path / "in", [scale(problem_panels[0])]))
    assert expected in message and "--skip-damaged" not in message


def write_labels(directory, labels):
    return write_images(directory, [np.full((16, 8, 8), i, np.uint8) for i in range(len(labels))], labels)


@pytest.mark.parametrize("options", [[], ["--skip-damaged"], ["--skip-damaged", "--shard-size", 2]])
def test_pack_rejects_one_based_labels(tmp_path, options):
    source = write_labels(tmp_path / "in", [1, 2, 3, 4, 5, 6, 7, 8])
    for _ in range(2):  # the second attempt may resume the first
        message = run_pack_expecting_error(source, *options)
        assert "1-based" in message and "subtract 1" in message and "--skip-damaged" not in message
    with pytest.raises(UserError, match="1-based"):
        read_target({"target": np.array(8)})


def test_one_based_labels_are_detected_per_source_and_without_eights(tmp_path):
    valid_file = save_npz(tmp_path / "PGM_neutral_test_0.npz", {"image": np.zeros((16, 8, 8), np.uint8), "target": 0})
    assert "1-based" in run_pack_expecting_error(write_labels(tmp_path / "few", [3, 8]), valid_file, "--skip-damaged")
    message = run_pack_expecting_error(write_labels(tmp_path / "many", [1 + i % 7 for i in range(140)]))
    assert "maximum of 7 and include no 0" in message
    assert len(pack_sources(write_labels(tmp_path / "small", [1, 2, 3, 4, 5, 6, 7]), tmp_path / "pack")) == 7


@pytest.fixture
def source_with_extras(tmp_path):
    """A directory with extra files whose name matches a test glob, and the fingerprint of only its problems."""
    directory = tmp_path / "with small copies"
    for i in range(2):
        save_npz(directory / "center_single" / f"RAVEN_{i}_train.npz", create_raven_arrays(i))
    fingerprint = pack_sources(directory, tmp_path / "reference").manifest.fingerprint
    save_npz(directory / "center_single" / "RAVEN_0_train.small.npz", {"image": np.zeros((16, 80, 80), np.uint8)})
    save_npz(directory / "notes" / "deep" / "RAVEN_0_train_rules.npz", {"size_rule": np.zeros(3)})
    return directory, fingerprint


@pytest.mark.parametrize("kind", ["directory", "files", "a.tar.gz", "a.zip"])
@pytest.mark.parametrize("globs", [["*small*", "*_rules.npz"], ["center_single/*.small.npz", "**/deep/"]])
def test_exclude_applies_to_every_source_type(source_with_extras, tmp_path, kind, globs):
    directory, fingerprint = source_with_extras
    sources = {"directory": [directory], "files": sorted(directory.rglob("*.npz"))}.get(kind)
    if sources is None:
        members = {f"./top/{name}": data for name, data in read_directory(directory).items()}
        sources = [write_archive(tmp_path / kind, members)]
    command = ["pack", *sources, "--out", tmp_path / "pack", "--workers", 1]
    assert "--exclude" in run_cli_expecting_error(*command)
    assert fingerprint in run_cli(*command, "--exclude", globs[0], "--exclude", globs[1])


def test_exclude_accepts_paths_and_pack_keys_but_rejects_empty_result(source_with_extras, tmp_path, capsys):
    directory, fingerprint = source_with_extras
    globs = (str(directory / "notes"), f"{directory.name}/*/*.small.npz")
    assert pack_sources(directory, tmp_path / "pack", exclude=globs).manifest.fingerprint == fingerprint
    assert "2 excluded" in capsys.readouterr().err
    assert "matches every file" in run_pack_expecting_error(directory, "--exclude", "*.npz")
    subset = pack_sources(tmp_path / "pack", tmp_path / "subset", exclude=("*_0_*",))
    assert [problem.key for problem in subset] == ["center_single/RAVEN_1_train"]


def test_real_converted_copies_match_originals_or_are_rejected(real_data, tmp_path):
    failing = real_data / "failing"
    full_size = pack_sources(failing / "beside", tmp_path / "full_size", exclude=("*.small.npz",))
    without_sidecars = pack_sources(failing / "sidecar", tmp_path / "a", exclude=("*_rule_*",))
    assert without_sidecars.manifest.dataset_info == full_size.manifest.dataset_info
    small = pack_sources(failing / "beside", tmp_path / "small", exclude=("*_train.npz",))
    assert pack_sources(failing / "float01", tmp_path / "b").manifest.dataset_info == small.manifest.dataset_info
    with pytest.raises(UserError, match="scrambled"):
        pack_sources(failing / "scrambled", tmp_path / "c")
