"""Pack format: round trips, third-party readers, version migration, verification and inspection."""

import json
import random
import shutil
from dataclasses import replace
from itertools import islice
from pathlib import Path

import lz4.block
import numpy as np
import pytest
import webdataset
import zarr
from nvidia.dali import Pipeline, fn

from pipeline import UserError, open_pack
from pipeline.generator.problems import create_generated_source, generate, write_npz_directory
from pipeline.pack.format import serialize_manifest
from pipeline.pack.verify import find_pack_errors
from pipeline.pack.writer import PackOptions, write_pack
from tests import factories
from tests.commands import run_cli, run_cli_expecting_error
from tests.factories import flip_bit, pack_sources, read_directory, save_npz

DATA_DIRECTORY = Path(__file__).parent.parent / "data"


def assert_problems_equal(actual, expected):
    for field in ("key", "split", "target", "group", "generated"):
        assert getattr(actual, field) == getattr(expected, field)
    assert np.array_equal(actual.panels, expected.panels) and np.array_equal(actual.rules, expected.rules)


def inspect_generator(path):
    summary = json.loads(run_cli("inspect", path, "--json"))
    return summary["generator"], summary["generator_seed"]


def test_problems_round_trip_in_key_order(raven_pack):
    expected = sorted((generate(0, i) for i in range(70)), key=lambda problem: problem.key)
    for actual_problem, expected_problem in zip(raven_pack, expected, strict=True):
        assert_problems_equal(actual_problem, expected_problem)
    assert_problems_equal(raven_pack[-1], expected[-1])


def test_webdataset_reads_shards_and_each_shard_contains_one_split(raven_pack):
    sample_count = 0
    for shard in raven_pack.manifest.shards:
        for sample in webdataset.WebDataset(str(raven_pack.path / shard.path), shardshuffle=False).decode():
            metadata, problem = sample["json"], raven_pack[raven_pack.find_index(sample["__key__"])]
            blocks = np.split(np.frombuffer(sample["panels"], np.uint8), np.cumsum(metadata["blocks"])[:-1])
            decompressed = [lz4.block.decompress(block[4:], uncompressed_size=160 * 160) for block in blocks]
            assert b"".join(decompressed) == problem.panels.tobytes()
            assert (metadata["target"], metadata["split"]) == (problem.target, shard.split)
            assert metadata["rules"] == problem.rules.tolist()
            sample_count += 1
    assert sample_count == 70


def test_dali_reader_returns_same_bytes_with_generated_index(raven_pack):
    shard = str(raven_pack.path / "train-000001.tar")
    dali_pipeline = Pipeline(batch_size=16, num_threads=1, device_id=None)
    with dali_pipeline:
        dali_pipeline.set_outputs(
            *fn.readers.webdataset(paths=shard, index_paths=shard[:-3] + "idx", ext=["panels", "json"])
        )
    panels, metadata = dali_pipeline.run()
    expected = [(sample["panels"], sample["json"]) for sample in webdataset.WebDataset(shard, shardshuffle=False)]
    assert [(panels.at(i).tobytes(), metadata.at(i).tobytes()) for i in range(16)] == expected


@pytest.mark.filterwarnings("ignore:Numcodecs")
def test_zarr_reads_converted_pack_and_conversion_round_trips(raven_pack, tmp_path):
    converted = pack_sources(raven_pack.path, tmp_path / "zarr", container="zarr", shard_size=16, workers=2)
    root = zarr.open(converted.path, mode="r")
    assert {name: group["panels"].shape[0] for name, group in root.groups()} == raven_pack.manifest.splits
    for _, group in root.groups():
        arrays = [group[name][:] for name in ("keys", "panels", "targets", "rules")]
        for key, pixels, target, rules in zip(*arrays, strict=True):
            problem = raven_pack[raven_pack.find_index(key)]
            assert np.array_equal(pixels, problem.panels) and np.array_equal(rules, problem.rules)
            assert target == problem.target
    assert converted.manifest.fingerprint == raven_pack.manifest.fingerprint
    restored = pack_sources(converted.path, tmp_path / "restored", shard_size=16)
    assert read_directory(restored.path) == read_directory(raven_pack.path)


@pytest.mark.parametrize("seed", range(6))
def test_random_packs_round_trip_independently_of_worker_count(tmp_path, seed):
    rng, expected = np.random.default_rng(seed), {}
    panel_size = int(rng.choice([8, 33, 256]))
    for i in range(rng.integers(1, 9)):
        arrays = {"image": rng.integers(rng.choice([1, 2, 256]), size=(16, panel_size, panel_size), dtype=np.uint8)}
        arrays |= {"target": rng.integers(8)} if rng.random() < 0.7 else {}
        expected[name := f"RAVEN_{i}_{rng.choice(['train', 'val', 'test'])}"] = arrays
        save_npz(tmp_path / "in" / f"{name}.npz", arrays)
    options = {"container": ("webdataset", "zarr")[seed % 2], "shard_size": int(rng.integers(1, 5))}
    serial, parallel = (pack_sources(tmp_path / "in", tmp_path / str(n), workers=n, **options) for n in (1, 3))
    assert read_directory(serial.path) == read_directory(parallel.path) and len(serial) == len(expected)
    for problem in serial:
        assert np.array_equal(problem.panels, expected[problem.key]["image"])
        assert problem.target == expected[problem.key].get("target")
    assert not list(find_pack_errors(serial))


def test_fingerprint_depends_on_pixels_target_split_and_key(tmp_path):
    modified = factories.create_panels(0)
    modified[15, 159, 158] ^= 1
    cases = [
        ("0_train", factories.create_panels(0), 1),
        ("0_train", modified, 1),
        ("0_train", factories.create_panels(0), 2),
        ("0_val", factories.create_panels(0), 1),
        ("1_train", factories.create_panels(0), 1),
    ]
    files = [
        save_npz(tmp_path / f"in{i}" / f"RAVEN_{name}.npz", {"image": panels, "target": target})
        for i, (name, panels, target) in enumerate(cases)
    ]
    assert len({pack_sources(file, file.parent / "pack").manifest.fingerprint for file in files}) == len(cases)


@pytest.mark.parametrize("container", ["webdataset", "zarr"])
def test_stored_v1_pack_opens_and_verifies(container):
    stored = open_pack(DATA_DIRECTORY / f"pack-v1-{container}")
    assert not list(find_pack_errors(stored))
    actual = [(problem.key, problem.split, problem.target, int(problem.panels.sum())) for problem in stored]
    assert actual == [
        ("center_single/RAVEN_0_train", "train", 5, 3788776),
        ("center_single/RAVEN_1_val", "val", None, 3448630),
        ("center_single/RAVEN_2_train", "train", 1, 3621799),
    ]
    assert stored[0].rules.shape == (8, 9) and stored[1].rules is None
    assert stored.manifest.fingerprint == "55feed9ba5ecc05fbde100ecc74d8334"


def test_v1_pack_is_migrated_on_read_and_usable_as_source(tmp_path):
    stored = open_pack(DATA_DIRECTORY / "pack-v1-zarr")
    converted = pack_sources(stored.path, tmp_path / "pack")
    assert converted.manifest.dataset_info == stored.manifest.dataset_info
    assert inspect_generator(stored.path) == inspect_generator(converted.path) == ("iraven", None)


def test_unfinished_v1_pack_resumes(tmp_path):
    def iter_then_interrupt():
        yield from islice(source.iter_records(), 7)
        raise KeyboardInterrupt

    source, options, directory = create_generated_source(10, 0), PackOptions(shard_size=4, workers=1), tmp_path / "pack"
    with pytest.raises(KeyboardInterrupt):
        write_pack([replace(source, iter_records=iter_then_interrupt)], directory, options)
    plan_path, metadata_path = directory / ".unfinished" / "plan.json", directory / ".unfinished" / "train-000000.npz"
    plan_path.write_text(json.dumps(json.loads(plan_path.read_text()) | {"the format version": 1}))
    columns = dict(np.load(metadata_path))
    metadata = json.loads(columns["notes"].item()) | {"traits": ["raven", "", 160, True]}
    del metadata["generator_seed"]
    np.savez(metadata_path, **columns | {"notes": json.dumps(metadata)})
    inode = (directory / "train-000000.tar").stat().st_ino

    resumed = write_pack([source], directory, options)
    assert (directory / "train-000000.tar").stat().st_ino == inode and not list(find_pack_errors(resumed))
    assert resumed.manifest.fingerprint == write_pack([source], tmp_path / "expected", options).manifest.fingerprint
    assert resumed.manifest.generator == "iraven"


def test_manifest_accepts_unknown_fields_and_rejects_invalid_values(tmp_path):
    path = pack_sources(DATA_DIRECTORY / "pack-v1-webdataset", tmp_path / "pack").path
    fields = json.loads((path / "manifest.json").read_text())
    del fields["format"], fields["version"], fields["checksum"]
    (path / "manifest.json").write_text(json.dumps(serialize_manifest(fields | {"unknown_field": 1})))
    assert len(open_pack(path)) == 3
    for change in ({"panel_size": "32"}, {"generator": "unknown"}):
        (path / "manifest.json").write_text(json.dumps(serialize_manifest(fields | change)))
        assert "corrupt" in run_cli_expecting_error("inspect", path)


def test_generator_and_seed_are_preserved_by_npz_export_and_conversion(tmp_path, pgm_pack):
    write_npz_directory(tmp_path / "npz", 10, 5, workers=1)
    packed = pack_sources(tmp_path / "npz", tmp_path / "pack")
    converted = pack_sources(packed.path, tmp_path / "zarr", container="zarr")
    assert inspect_generator(packed.path) == inspect_generator(converted.path) == ("iraven", 5)
    assert converted.manifest.title == "generated I-RAVEN-style problems, seed 5 (not the published set)"
    assert inspect_generator(pgm_pack.path) == ("", None)


def test_mixed_seeds_pack_with_null_generator_seed(tmp_path):
    for seed in (1, 2):
        write_npz_directory(tmp_path / "npz" / str(seed), 10, seed, workers=1)
    for file in (tmp_path / "npz" / "2").rglob("*.npz"):
        file.rename(file.with_name(file.name.replace("RAVEN_", "RAVEN_10")))
    mixed = pack_sources(tmp_path / "npz", tmp_path / "pack")
    assert len(mixed) == 20 and inspect_generator(mixed.path) == ("iraven", None)
    assert "seed unknown or mixed" in mixed.manifest.title


@pytest.mark.parametrize("container", ["webdataset", "zarr"])
def test_verify_reports_every_file_with_flipped_bit(tmp_path, container):
    path, rng = shutil.copytree(DATA_DIRECTORY / f"pack-v1-{container}", tmp_path / "pack"), random.Random(0)
    for name, file in open_pack(path).manifest.files.items():
        offset = rng.randrange(file.size)
        flip_bit(path / name, offset)
        assert name in run_cli_expecting_error("verify", path)
        flip_bit(path / name, offset)
    assert "is valid" in run_cli("verify", path)


def test_verify_reports_problem_key_and_all_errors(raven_pack, tmp_path):
    path, record = shutil.copytree(raven_pack.path, tmp_path / "pack"), raven_pack.get_column("records")[0]
    flip_bit(path / raven_pack.manifest.shards[record["shard"]].path, int(record["offset"]) + 50)
    (path / "val-000000.tar").unlink()
    (path / "test-000000.tar").write_bytes(b"")
    message = run_cli_expecting_error("verify", path)
    assert f"problem {raven_pack.get_key(0)}" in message
    assert "val-000000.tar is missing" in message and "test-000000.tar has 0 bytes" in message


def test_open_rejects_corrupt_index_corrupt_manifest_and_newer_version(raven_pack, tmp_path):
    path = shutil.copytree(raven_pack.path, tmp_path / "pack")
    flip_bit(path / "index" / "labels.npy", -3)
    with pytest.raises(UserError, match=r"labels\.npy"):
        open_pack(path)[0]
    manifest = json.loads((path / "manifest.json").read_text())
    for change, expected in (({"panel_size": 80}, "corrupt"), ({"version": 99, "unknown_field": 1}, "version 99")):
        (path / "manifest.json").write_text(json.dumps(manifest | change))
        assert expected in run_cli_expecting_error("inspect", path)


def test_inspect_counts_splits_targets_and_cross_split_duplicates(tmp_path):
    cases = [("0_train", 0, {"target": 2}), ("1_test", 0, {"target": 2}), ("2_val", 1, {}), ("3_val", 1, {})]
    for name, seed, extra in cases:
        save_npz(tmp_path / "center_single" / f"RAVEN_{name}.npz", {"image": factories.create_panels(seed), **extra})
    path = pack_sources(tmp_path / "center_single", tmp_path / "pack").path
    summary = json.loads(run_cli("inspect", path, "--json"))
    assert summary["splits"] == summary["groups"]["center_single"] == {"train": 1, "val": 2, "test": 1}
    assert (summary["problems"], summary["unlabelled"], summary["targets"]) == (4, 2, [0, 0, 2, 0, 0, 0, 0, 0])
    assert summary["in_two_splits_examples"] == [["center_single/RAVEN_0_train", "center_single/RAVEN_1_test"]]
    assert "2 of 2,000" in run_cli("inspect", path)
