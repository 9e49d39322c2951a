"""Reading remote packs through the cache, including download errors and cache management."""

import ctypes
import json
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import time

import numpy as np
import pytest
import torch

from pipeline import Loader, UserError, open_pack
from pipeline.pack.format import serialize_manifest
from pipeline.sources.decode import SourceDefaults
from pipeline.sources.discovery import open_source
from tests.commands import run_cli, run_cli_expecting_error, run_cli_in_fork, start_python, wait_for_exit, wait_until
from tests.factories import flip_bit, read_directory
from tests.remote.servers import Response, create_error_injector

SHARD = "train-000001.tar"


def get_requested_shards(server):
    return sorted(path.rpartition("/")[2] for path in server.requests if path.endswith(".tar"))


def list_cached_packs():
    return json.loads(run_cli("cache", "list", "--json"))["packs"]


def assert_problems_equal(actual_pack, expected_pack):
    indices = range(0, len(expected_pack), 3)  # these span every shard
    for actual, expected in zip(actual_pack.__getitems__(indices), expected_pack.__getitems__(indices), strict=True):
        assert np.array_equal(actual.panels, expected.panels) and actual.target == expected.target


def rewrite_manifest(directory, mutate_fields):
    """Apply `mutate_fields` to the manifest in `directory`, and save it with a valid checksum."""
    fields = json.loads((directory / "manifest.json").read_text())
    fields = {name: value for name, value in fields.items() if name not in ("format", "version", "checksum")}
    mutate_fields(fields)
    (directory / "manifest.json").write_text(json.dumps(serialize_manifest(fields)))


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_loader_fetches_required_shards_once_and_matches_local_batches(
    pack_url, http_server, raven_pack, supports_ranges, capsys
):
    http_server.supports_ranges = supports_ranges
    for _ in range(2):
        actual = list(Loader(pack_url, batch_size=8, image_size=16, labels=True))
        expected = list(Loader(raven_pack, batch_size=8, image_size=16, labels=True))
        assert len(actual) == 5
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    train_shards = [shard.path for shard in raven_pack.manifest.shards if shard.split == "train"]
    assert get_requested_shards(http_server) == train_shards
    assert "100%" in capsys.readouterr().err


def test_inspect_fetches_no_shard_and_show_fetches_one(pack_url, http_server, raven_pack, tmp_path):
    assert run_cli("inspect", pack_url) == run_cli("inspect", raven_pack.path)
    assert not get_requested_shards(http_server)
    assert "KEY is required" in run_cli_expecting_error("show", pack_url, "--out", tmp_path / "remote.png")
    for name, location in (("remote", pack_url), ("local", raven_pack.path)):
        run_cli("show", location, raven_pack.get_split_indices("test")[0], "--out", tmp_path / f"{name}.png")
    assert (tmp_path / "remote.png").read_bytes() == (tmp_path / "local.png").read_bytes()
    assert get_requested_shards(http_server) == ["test-000000.tar"]


def test_remote_pack_works_in_dataloader_workers_and_after_pickling(pack_url, http_server, raven_pack):
    pack = open_pack(pack_url)
    batches = torch.utils.data.DataLoader(pack, batch_size=35, num_workers=2, multiprocessing_context="fork")
    assert np.array_equal(torch.cat([batch.panels for batch in batches]), [problem.panels for problem in raven_pack])
    assert len(get_requested_shards(http_server)) == len(raven_pack.manifest.shards)
    http_server.requests.clear()
    assert np.array_equal(pickle.loads(pickle.dumps(pack))[3].panels, raven_pack[3].panels)
    assert not http_server.requests


def test_concurrent_processes_download_each_byte_once(pack_url, http_server, raven_pack):
    http_server.inject_error = lambda path: time.sleep(0.2)  # every process needs a file before any download finishes
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=run_cli, args=("cache", "fetch", pack_url)) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 4
    del http_server.bytes_sent["/pack/manifest.json"]
    assert http_server.bytes_sent == {f"/pack/{name}": file.size for name, file in raven_pack.manifest.files.items()}
    assert read_directory(open_pack(pack_url).path) == read_directory(raven_pack.path)


def test_killed_download_resumes_from_last_byte(pack_url, http_server, raven_pack, cache_directory):
    http_server.inject_error = create_error_injector(SHARD, ["stall"])
    shard_size = raven_pack.manifest.files[SHARD].size
    process = start_python("-m", "ncd", "cache", "fetch", pack_url)
    wait_until(lambda: [path.stat().st_size for path in cache_directory.rglob(SHARD)] == [shard_size // 2], process)
    process.kill()
    wait_for_exit(process, expect_success=False)
    assert not (open_pack(pack_url).path / SHARD).exists()
    run_cli("cache", "fetch", pack_url)
    assert read_directory(open_pack(pack_url).path) == read_directory(raven_pack.path)
    assert http_server.bytes_sent[f"/pack/{SHARD}"] == shard_size


@pytest.mark.parametrize("protocol", ["http", "http without ranges", "s3"])
def test_transient_errors_are_retried(pack_url, http_server, raven_pack, monkeypatch, request, protocol):
    monkeypatch.setenv("NCD_TIMEOUT", "3")
    http_server.supports_ranges = protocol != "http without ranges"
    if protocol == "s3":
        request.getfixturevalue("s3_endpoint_setter")(http_server.url)
        pack_url = "s3://pack"
    http_server.inject_error = create_error_injector(SHARD, [503, "drop", "stall", 429])
    run_cli("cache", "fetch", pack_url)
    assert get_requested_shards(http_server).count(SHARD) >= 5
    assert read_directory(open_pack(pack_url).path) == read_directory(raven_pack.path)


@pytest.mark.parametrize(
    ("error", "expected_text"), [(503, "HTTP status 503"), ("stall", "timed out"), ("drop", "made no progress")]
)
def test_retry_timeout_reports_error_and_retains_fetched_files(
    pack_url, http_server, monkeypatch, error, expected_text
):
    run_cli("cache", "fetch", pack_url, "--split", "val")
    monkeypatch.setenv("NCD_TIMEOUT", "0.8")
    http_server.supports_ranges = False  # so that no retry progresses beyond the first attempt
    http_server.inject_error = lambda path: error if path.endswith(SHARD) else None
    message = run_cli_expecting_error("cache", "fetch", pack_url)
    assert f"{pack_url}/{SHARD}" in message and expected_text in message and "NCD_TIMEOUT" in message
    monkeypatch.delenv("NCD_TIMEOUT")
    http_server.inject_error = lambda path: None
    run_cli("cache", "fetch", pack_url)
    assert get_requested_shards(http_server).count("val-000000.tar") == 1


@pytest.mark.parametrize(
    ("corrupt_file", "expected_text"),
    [
        (lambda path: os.truncate(path, 1000), "has 1,000 bytes instead of"),
        (lambda path: os.truncate(path, 0), "has 0 bytes instead of"),
        (lambda path: flip_bit(path, 700), "does not match its checksum"),
        (os.unlink, "is missing"),
    ],
)
def test_corrupt_remote_shard_is_reported_and_not_cached(
    pack_url, http_server, raven_pack, cache_directory, corrupt_file, expected_text
):
    corrupt_file(http_server.directory / "pack" / SHARD)
    with pytest.raises(UserError, match=f"{pack_url}/{SHARD} {expected_text}"):
        Loader(pack_url, batch_size=8)
    assert not list(cache_directory.rglob(SHARD))
    shutil.copy(raven_pack.path / SHARD, http_server.directory / "pack")
    run_cli("cache", "fetch", pack_url)
    assert "is valid" in run_cli("verify", pack_url)
    corrupt_file(http_server.directory / "pack" / SHARD)  # the cached copy is valid, but `verify` checks the server's
    assert f"{SHARD} {expected_text}" in run_cli_expecting_error("verify", pack_url)


def test_corrupt_cached_files_are_fetched_again(pack_url, raven_pack):
    run_cli("cache", "fetch", pack_url)
    cached_path = open_pack(pack_url).path
    (cached_path / SHARD).write_bytes(bytes(raven_pack.manifest.files[SHARD].size))
    flip_bit(cached_path / "index" / "labels.npy", -3)
    os.truncate(cached_path / "val-000000.tar", 5)
    assert_problems_equal(open_pack(pack_url), raven_pack)
    assert read_directory(cached_path) == read_directory(raven_pack.path)


def test_replaced_pack_is_not_mixed_with_previous_version(pack_url, http_server, raven_pack, pgm_pack):
    old_pack = open_pack(pack_url)
    train_index, test_index = (int(old_pack.get_split_indices(split)[0]) for split in ("train", "test"))
    old_pack[train_index]
    shutil.rmtree(http_server.directory / "pack")
    shutil.copytree(pgm_pack.path, http_server.directory / "pack")
    assert np.array_equal(open_pack(pack_url)[0].panels, pgm_pack[0].panels)
    assert np.array_equal(old_pack[train_index].panels, raven_pack[train_index].panels)
    with pytest.raises(UserError, match="has been replaced"):
        old_pack[test_index]


def test_insufficient_disk_space_fails_before_fetching_shards(pack_url, http_server, tmp_path):
    oversized_record = {"val-000000.tar": [10**17, "0"]}
    rewrite_manifest(http_server.directory / "pack", lambda fields: fields["files"].update(oversized_record))
    train_command = [
        "train",
        "--data",
        pack_url,
        "--out",
        tmp_path / "run",
        "--recipe",
        "predictive",
        "--batch-size",
        8,
    ]
    for command in (["cache", "fetch", pack_url], train_command):
        message = run_cli_expecting_error(*command)
        assert "requires 100PB" in message and "NCD_CACHE" in message
    assert not get_requested_shards(http_server) and not (tmp_path / "run").exists()


def test_full_or_unwritable_cache_raises_user_error(pack_url, raven_pack, monkeypatch):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    exit_code, output = run_cli_in_fork(["cache", "fetch", pack_url], limit_file_size)
    assert exit_code == 1 and "Cannot write to the cache" in output and "Traceback" not in output
    run_cli("cache", "fetch", pack_url)
    assert read_directory(open_pack(pack_url).path) == read_directory(raven_pack.path)
    monkeypatch.setenv("NCD_CACHE", str(raven_pack.path / "manifest.json"))
    assert "set NCD_CACHE" in run_cli_expecting_error("inspect", pack_url)


@pytest.mark.parametrize("name", ["../../out", "index/../../../out", "{tmp}/out", ".hidden", "manifest.json", ""])
def test_manifest_path_outside_pack_is_rejected(pack_url, http_server, tmp_path, cache_directory, name):
    name, served_path = name.format(tmp=tmp_path), http_server.directory / "pack"
    rewrite_manifest(served_path, lambda fields: fields["files"].update({name: fields["files"][SHARD]}))
    for command in (["cache", "fetch", pack_url], ["verify", served_path]):
        assert f"lists the path {name!r}" in run_cli_expecting_error(*command)
    assert http_server.requests == ["/pack/manifest.json"] and not cache_directory.exists()


def test_clear_skips_open_packs_and_unrelated_directories(pack_url, http_server, pgm_pack, cache_directory):
    shutil.copytree(pgm_pack.path, http_server.directory / "other")
    other_url = f"{http_server.url}/other"
    for url in (pack_url, other_url):
        run_cli("cache", "fetch", url)
    unrelated_directory = shutil.copytree(pgm_pack.path, cache_directory / "pack-unrelated")
    assert pack_url in run_cli("cache", "list") and len(list_cached_packs()) == 2
    for location in (pack_url, open_pack(pack_url).path):
        pack = open_pack(location)
        assert f"Cannot clear {pack_url}: in use" in run_cli_expecting_error("cache", "clear")
        assert [(entry["urls"], entry["in_use"]) for entry in list_cached_packs()] == [([pack_url], True)]
        assert pack[0]
        del pack
    assert list_cached_packs()[0]["bytes"] == sum(map(len, read_directory(http_server.directory / "pack").values()))
    assert "has no entry" in run_cli_expecting_error("cache", "clear", other_url)
    run_cli("cache", "clear", pack_url)
    assert not list_cached_packs() and not list(cache_directory.glob(".*/partial"))
    assert list(cache_directory.glob("pack-*")) == [unrelated_directory]


def test_unreachable_host_error_suggests_cached_copy(pack_url, http_server):
    run_cli("cache", "fetch", pack_url)
    assert "is not a pack" in run_cli_expecting_error("inspect", f"{pack_url}-typo")
    http_server.shutdown()
    http_server.server_close()
    message = run_cli_expecting_error("inspect", pack_url)
    assert "Cannot connect to" in message
    assert "is valid" in run_cli("verify", message.split()[-1].rstrip("."))


def test_local_pack_is_cached_through_file_url(raven_pack, tmp_path, cache_directory):
    source_path = shutil.copytree(raven_pack.path, tmp_path / "slow disk")
    file_url = run_cli("cache", "fetch", source_path).strip().partition("use the URL ")[2]
    for shard in source_path.glob("*.tar"):
        shard.unlink()
    assert file_url == source_path.as_uri() and open_pack(file_url).path.parent == cache_directory
    assert np.array_equal(open_pack(file_url)[5].panels, raven_pack[5].panels)
    run_cli("cache", "clear", source_path)
    assert not list_cached_packs()


def test_missing_shard_in_partially_cached_pack_suggests_url(pack_url):
    run_cli("cache", "fetch", pack_url, "--split", "val")
    cached_pack = open_pack(open_pack(pack_url).path)
    cached_pack.ensure_shards(cached_pack.get_split_indices("val"))
    with pytest.raises(UserError, match="Pass the pack's URL"):
        cached_pack.ensure_shards(cached_pack.get_split_indices("test"))


def drop_capabilities():
    """Make file permissions apply to this process even if it runs as root."""
    header, empty_sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()  # capability ABI version 3
    assert ctypes.CDLL(None).capset(header, empty_sets) == 0


@pytest.mark.parametrize("metadata_mode", [0o555, 0o000])
def test_read_only_cache_is_read(pack_url, http_server, cache_directory, tmp_path, monkeypatch, metadata_mode):
    run_cli("cache", "fetch", pack_url, "--split", "val")
    pack = open_pack(pack_url)
    val_index, test_index = (pack.get_split_indices(split)[0] for split in ("val", "test"))
    shutil.copytree(http_server.directory / "pack", http_server.directory / "mirror")
    for path in (*cache_directory.rglob("*"), cache_directory):
        path.chmod(0o555)
    next(cache_directory.glob(".pack-*")).chmod(metadata_mode)

    def show_problem(location, index):
        return run_cli_in_fork(["show", location, index, "--out", tmp_path / "a.png"], drop_capabilities)

    for location in (f"{http_server.url}/mirror", pack.path):
        exit_code, output = show_problem(location, val_index)
        assert exit_code == 0, output
    assert f"Cannot write to the cache directory {cache_directory}" in show_problem(pack_url, test_index)[1]
    for path in (cache_directory, *cache_directory.glob(".pack-*"), *cache_directory.rglob("*")):
        path.chmod(0o755)


@pytest.mark.parametrize("pattern", [f"cache/pack-*/{SHARD}", "cache/pack-*", "cache"])
def test_files_deleted_from_cache_are_fetched_again(pack_url, raven_pack, tmp_path, pattern):
    pack = open_pack(pack_url)
    pack.ensure_shards(pack.get_split_indices("all"))
    (path,) = tmp_path.glob(pattern)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert_problems_equal(pack, raven_pack)
    assert [(entry["urls"], entry["in_use"]) for entry in list_cached_packs()] == [([pack_url], True)]


def test_cache_deleted_during_download_is_filled_again(pack_url, http_server, raven_pack, cache_directory, tmp_path):
    def delete_cache(path):
        if path.endswith(SHARD) and http_server.requests.count(path) == 1:
            cache_directory.rename(tmp_path / "deleted")

    http_server.inject_error = delete_cache
    run_cli("cache", "fetch", pack_url)
    assert read_directory(open_pack(pack_url).path) == read_directory(raven_pack.path)


def test_cache_deleted_under_pack_source_is_filled_again(pack_url, raven_pack, cache_directory):
    records = open_source(pack_url, SourceDefaults()).iter_records()
    record = next(records)
    shutil.rmtree(cache_directory)
    assert np.array_equal(record.decode().panels, raven_pack[record.name].panels)


@pytest.mark.parametrize("is_suspended", [True, False])
def test_wait_for_download_times_out_only_if_its_process_is_suspended(pack_url, http_server, monkeypatch, is_suspended):
    http_server.inject_error = create_error_injector(SHARD, [Response(429, {"Retry-After": "2"})])
    process = multiprocessing.get_context("fork").Process(target=run_cli, args=("cache", "fetch", pack_url))
    process.start()
    try:
        while SHARD not in get_requested_shards(http_server):
            assert process.is_alive()
            time.sleep(0.01)
        monkeypatch.setenv("NCD_TIMEOUT", "1")
        if is_suspended:
            os.kill(process.pid, signal.SIGSTOP)
            assert "is probably suspended" in run_cli_expecting_error("cache", "fetch", pack_url)
        else:
            run_cli("cache", "fetch", pack_url)
    finally:
        process.kill()
        process.join()
