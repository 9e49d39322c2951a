"""Uploading a pack to an object store, and reading it back."""

import json
import multiprocessing
import re
import resource
import shutil
import signal

import numpy as np
import pytest

from pipeline import open_pack
from pipeline.pack.format import PLAN
from pipeline.remote import objects
from tests.commands import run_cli, run_cli_expecting_error, run_cli_in_fork
from tests.factories import create_raven_arrays, flip_bit, pack_sources, read_directory
from tests.remote.servers import Response


def read_objects(s3_client, prefix):
    keys = [item["Key"] for item in s3_client.list_objects_v2(Bucket="data", Prefix=prefix).get("Contents", [])]
    return {key.removeprefix(prefix): s3_client.get_object(Bucket="data", Key=key)["Body"].read() for key in keys}


def test_packing_to_s3_matches_local_pack_and_leaves_cache_empty(s3_client, raven_pack, tmp_path):
    expected = pack_sources(raven_pack.path, tmp_path / "local", container="zarr")
    output = run_cli("pack", raven_pack.path, "--out", "s3://data/zarr", "--format", "zarr")
    assert expected.manifest.fingerprint in output
    assert read_objects(s3_client, "zarr/") == read_directory(expected.path)
    assert not json.loads(run_cli("cache", "list", "--json"))["packs"]
    assert "is valid" in run_cli("verify", "s3://data/zarr")
    run_cli("cache", "fetch", "s3://data/zarr")
    assert read_directory(open_pack("s3://data/zarr").path) == read_directory(expected.path)


def test_interrupted_upload_cannot_be_opened_and_resumes_only_with_same_pack(s3_client, raven_pack, pgm_pack, tmp_path):
    url, pack_path = "s3://data/interrupted", shutil.copytree(raven_pack.path, tmp_path / "pack")
    flip_bit(pack_path / "index" / "digests.npy", -1)
    assert "digests.npy does not match its checksum" in run_cli_expecting_error("upload", pack_path, url)
    assert "train-000000.tar" in read_objects(s3_client, "interrupted/")
    for command in (["inspect", url], ["pack", url, "--out", tmp_path / "out"]):
        assert "is an unfinished pack" in run_cli_expecting_error(*command)
    assert "partial upload of a different pack" in run_cli_expecting_error("upload", pgm_pack.path, url)
    shutil.copy(raven_pack.path / "index" / "digests.npy", pack_path / "index")
    (pack_path / "train-000000.tar").unlink()  # already uploaded, so it must not be read again
    for _ in range(2):
        run_cli("upload", pack_path, url)
    assert "already contains a different pack" in run_cli_expecting_error("upload", pgm_pack.path, url)
    assert read_objects(s3_client, "interrupted/") == read_directory(raven_pack.path)


def test_upload_rejects_nonempty_prefix_and_local_path(s3_client, raven_pack):
    s3_client.put_object(Bucket="data", Key="unrelated/notes.txt", Body=b"text")
    assert "not a pack" in run_cli_expecting_error("upload", raven_pack.path, "s3://data/unrelated")
    assert read_objects(s3_client, "unrelated/") == {"notes.txt": b"text"}
    assert "is not a URL" in run_cli_expecting_error("upload", raven_pack.path, "directory")


@pytest.mark.parametrize("env_overrides", [{"AWS_SECRET_ACCESS_KEY": "wrong"}, {"AWS_PROFILE": "absent"}, {}])
def test_invalid_or_missing_credentials_raise_user_error(s3_client, raven_pack, monkeypatch, env_overrides):
    for name, value in env_overrides.items():
        monkeypatch.setenv(name, value)
    if not env_overrides:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    for command in (["inspect", "s3://data/pack"], ["upload", raven_pack.path, "s3://data/pack"]):
        message = run_cli_expecting_error(*command)
        assert "Access denied to s3://data/pack" in message and "AWS_ACCESS_KEY_ID" in message


def test_gcs_upload_writes_manifest_last_and_round_trips(gcs_server, raven_pack):
    run_cli("upload", raven_pack.path, "gs://data/pack")
    assert read_directory(gcs_server.directory / "data" / "pack") == read_directory(raven_pack.path)
    assert [request for request in gcs_server.requests if request.startswith("POST")][-1] == "POST pack/manifest.json"
    run_cli("cache", "fetch", "gs://data/pack")
    assert read_directory(open_pack("gs://data/pack").path) == read_directory(raven_pack.path)
    gcs_server.inject_error = lambda path: 403
    assert "gcloud auth" in run_cli_expecting_error("inspect", "gs://data/pack")


def test_generate_writes_to_file_url(raven_pack, tmp_path):
    run_cli("generate", "--problems", 70, "--shard-size", 16, "--workers", 1, "--out", (tmp_path / "shared").as_uri())
    assert read_directory(tmp_path / "shared") == read_directory(raven_pack.path)


def test_rejected_upload_stays_in_cache_until_cleared(tmp_path):
    url = (tmp_path / "destination").as_uri()
    run_cli("generate", "--problems", 9, "--workers", 1, "--out", url)
    for problem_count in (10, 9):  # 10 conflicts with the pack at the URL; 9 then conflicts with the one in the cache
        message = run_cli_expecting_error("generate", "--problems", problem_count, "--workers", 1, "--out", url)
        assert f"`ncd cache clear {url}`" in message
    run_cli("cache", "clear", url)
    run_cli("generate", "--problems", 9, "--workers", 1, "--out", url)


@pytest.mark.parametrize("scheme", ["s3", "file"])
def test_only_one_of_two_concurrent_uploads_succeeds(s3_client, raven_pack, pgm_pack, tmp_path, monkeypatch, scheme):
    url = "s3://data/concurrent" if scheme == "s3" else (tmp_path / "concurrent").as_uri()
    context, packs = multiprocessing.get_context("fork"), (raven_pack, pgm_pack)
    barrier, create_file = context.Barrier(2), objects.create_file_if_absent

    def create_file_after_barrier(*arguments):  # both processes have found the destination empty
        barrier.wait(60)
        create_file(*arguments)

    monkeypatch.setattr(objects, "create_file_if_absent", create_file_after_barrier)
    processes = [context.Process(target=run_cli, args=("upload", pack.path, url)) for pack in packs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    (winner,) = (pack for pack, process in zip(packs, processes, strict=True) if process.exitcode == 0)
    actual = read_objects(s3_client, "concurrent/") if scheme == "s3" else read_directory(tmp_path / "concurrent")
    assert actual == read_directory(winner.path)


@pytest.mark.parametrize("name", [PLAN, "manifest.json"])
def test_upload_yields_to_one_that_claims_or_finishes_first(gcs_server, raven_pack, pgm_pack, name):
    directory, other_manifest = gcs_server.directory / "data" / "pack", (pgm_pack.path / "manifest.json").read_bytes()

    def write_other_manifest(request):
        if request == f"POST pack/{PLAN}":
            (directory / name).write_bytes(other_manifest)

    gcs_server.inject_error = write_other_manifest
    assert "different pack" in run_cli_expecting_error("upload", raven_pack.path, "gs://data/pack")
    assert read_directory(directory) == {name: other_manifest}


def test_upload_works_without_conditional_writes(s3_client, s3_proxy, raven_pack):
    plan_request = f"PUT /data/unconditional/{PLAN}"
    s3_proxy.inject_error = lambda request: request == plan_request and s3_proxy.requests.count(request) == 1 and 501
    run_cli("upload", raven_pack.path, "s3://data/unconditional")
    assert read_objects(s3_client, "unconditional/") == read_directory(raven_pack.path)


@pytest.mark.parametrize("name", ["train-000001.tar", "index/keys.npy", "manifest.json"])
def test_upload_replaces_only_corrupt_remote_file(gcs_server, raven_pack, pgm_pack, name):
    directory = shutil.copytree(raven_pack.path, gcs_server.directory / "data" / "pack")
    flip_bit(directory / name, 300)
    assert "different pack" in run_cli_expecting_error("upload", pgm_pack.path, "gs://data/pack")
    run_cli("upload", raven_pack.path, "gs://data/pack")
    assert read_directory(directory) == read_directory(raven_pack.path)
    assert [request for request in gcs_server.requests if request.startswith("POST")] == [f"POST pack/{name}"]


@pytest.mark.parametrize("max_file_bytes", [100, 50_000])  # fails on the plan, and on a shard
def test_upload_resumes_after_full_disk(raven_pack, tmp_path, max_file_bytes):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    command = ["upload", raven_pack.path, (tmp_path / "shared").as_uri()]
    assert run_cli_in_fork(command, limit_file_size)[0] == 1
    run_cli(*command)
    assert read_directory(tmp_path / "shared") == read_directory(raven_pack.path)
    assert not (tmp_path / "shared" / ".unfinished").exists()


@pytest.fixture
def multipart_pack(tmp_path, monkeypatch):
    """A pack whose only shard is uploaded in two parts."""
    monkeypatch.setattr(objects, "PART_BYTES", 5 * 2**20)  # S3's minimum
    (tmp_path / "source").mkdir()
    for index in range(14):
        noise = np.random.default_rng(index).integers(0, 256, (16, 160, 160), np.uint8)
        np.savez(tmp_path / "source" / f"RAVEN_{index}_train.npz", **create_raven_arrays(index) | {"image": noise})
    return pack_sources(tmp_path / "source", tmp_path / "pack")


def test_only_failed_part_is_uploaded_again(s3_client, s3_proxy, multipart_pack):
    errors = [500, Response(400, body=b"<Error><Code>RequestTimeout</Code></Error>")]
    s3_proxy.inject_error = lambda request: "partNumber=2" in request and errors and errors.pop()
    run_cli("upload", multipart_pack.path, "s3://data/parts")
    assert sorted(re.findall(r"partNumber=(\d)", " ".join(s3_proxy.requests))) == ["1", "2", "2", "2"]
    assert read_objects(s3_client, "parts/") == read_directory(multipart_pack.path)


def test_resumed_upload_leaves_no_multipart_upload(s3_client, s3_proxy, multipart_pack):
    def list_upload_keys():
        return [upload["Key"] for upload in s3_client.list_multipart_uploads(Bucket="data").get("Uploads", [])]

    command = ["upload", multipart_pack.path, "s3://data/killed"]
    process = multiprocessing.get_context("fork").Process(target=run_cli, args=command)
    s3_proxy.inject_error = lambda request: "partNumber=2" in request and process.kill()
    process.start()
    process.join(60)
    assert list_upload_keys() == ["killed/train-000000.tar"]
    s3_proxy.inject_error = lambda request: None
    run_cli(*command)
    assert not list_upload_keys() and read_objects(s3_client, "killed/") == read_directory(multipart_pack.path)


def test_upload_succeeds_if_another_process_completes_same_file(s3_client, s3_proxy, multipart_pack):
    def complete_other_upload(request):
        if request.startswith("POST") and "uploadId" in request:
            content = (multipart_pack.path / "train-000000.tar").read_bytes()
            s3_client.put_object(Bucket="data", Key="same/train-000000.tar", Body=content)
            return Response(400, body=b"<Error><Code>InvalidPart</Code></Error>")

    s3_proxy.inject_error = complete_other_upload
    run_cli("upload", multipart_pack.path, "s3://data/same")
    assert read_objects(s3_client, "same/") == read_directory(multipart_pack.path)
