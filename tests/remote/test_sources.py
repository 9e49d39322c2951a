"""Packing from a URL produces the same bytes as packing from a local path."""

import gzip
import shutil
from contextlib import suppress

import pytest

from pipeline.remote import transfer
from tests import factories
from tests.commands import run_cli, run_cli_expecting_error
from tests.factories import pack_sources, read_directory, write_archive
from tests.remote.servers import PASSWORD, SIGNATURE, Response, create_error_injector

PARQUET_NAME = "validation-00000-of-00001-ab.parquet"


@pytest.fixture(autouse=True)
def small_block_size(monkeypatch):
    """Make the small test files span many range requests, as large files do."""
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 2**14)


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    """A directory that contains the same problems in every source format."""
    root = tmp_path_factory.mktemp("sources")
    factories.write_pgm_directory(root / "neutral", 10)
    files = read_directory(root)
    for name in ("a.tar", "a.tar.gz", "a b.zip"):
        write_archive(root / name, files)
    factories.write_parquet_directory(root / "PGM", pack_sources(root / "neutral", root / "a pack"))
    (root / "PGM" / "README.md").write_text("A dataset card")
    factories.save_npz(root / "neutral" / ".hidden" / "PGM_neutral_train_0.npz", factories.create_pgm_arrays(0))
    (root / "neutral" / "manifest.json").write_text("{}")
    return root


@pytest.fixture
def source_server(http_server, source_directory):
    shutil.copytree(source_directory, http_server.directory, dirs_exist_ok=True)
    return http_server


def pack_and_read(source, output_directory, **options):
    return read_directory(pack_sources(source, output_directory, **options).path)


@pytest.mark.parametrize("supports_ranges", [True, False])
@pytest.mark.parametrize(
    "name", ["neutral/PGM_neutral_val_3.npz", "a.tar", "a.tar.gz", "a b.zip", f"PGM/data/{PARQUET_NAME}", "a pack"]
)
def test_http_source_matches_local_source(
    source_server, source_directory, tmp_path, cache_directory, name, supports_ranges
):
    source_server.supports_ranges = supports_ranges
    actual = pack_and_read(f"{source_server.url}/{name}", tmp_path / "remote", workers=2 if supports_ranges else 1)
    assert actual == pack_and_read(source_directory / name, tmp_path / "local")
    assert cache_directory.exists() == (name == "a pack")


def test_hub_source_matches_local_source(hub_server, source_directory, tmp_path, cache_directory):
    shutil.copytree(source_directory / "PGM", hub_server.directory / "HuggingFaceM4" / "PGM")
    expected = pack_and_read(source_directory / "PGM", tmp_path / "local")
    namespace_url = "hf://datasets/HuggingFaceM4"
    for index, path in enumerate(("PGM", "PGM@main/data/")):
        run_cli("pack", f"{namespace_url}/{path}", "--out", tmp_path / str(index), "--workers", 2)
        assert read_directory(tmp_path / str(index)) == expected and not cache_directory.exists()
    assert "HF_TOKEN" in run_cli_expecting_error("pack", f"{namespace_url}/private", "--out", tmp_path / "b")
    hub_server.inject_error = lambda path: 403 if path.startswith("/files/") else None
    message = run_cli_expecting_error("pack", f"{namespace_url}/PGM", "--out", tmp_path / "b")
    assert "Access denied" in message and SIGNATURE not in message


def test_s3_and_gcs_sources_match_local_source(s3_client, gcs_server, source_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 2**16)  # these clients take milliseconds per request
    shutil.copytree(source_directory, gcs_server.directory / "data" / "sources")
    for name, content in read_directory(source_directory).items():
        s3_client.put_object(Bucket="data", Key=f"sources/{name}", Body=content)
    for name in ("neutral", "a.tar.gz", "PGM"):
        expected = pack_and_read(source_directory / name, tmp_path / name)
        for scheme in ("s3", "gs"):
            assert pack_and_read(f"{scheme}://data/sources/{name}", tmp_path / scheme / name, workers=2) == expected
    for scheme in ("s3", "gs"):
        for key, expected_text in (("sources/b.zip", "does not exist"), ("source", "is not a pack, a directory")):
            assert expected_text in run_cli_expecting_error("pack", f"{scheme}://data/{key}", "--out", tmp_path / "b")
    presigned_url = s3_client.generate_presigned_url("get_object", {"Bucket": "data", "Key": "sources/a b.zip"})
    assert pack_and_read(presigned_url, tmp_path / "zip") == read_directory(tmp_path / "neutral")


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_transient_errors_do_not_change_pack(source_server, source_directory, tmp_path, supports_ranges):
    source_server.supports_ranges = supports_ranges
    source_server.inject_error = create_error_injector(".gz", [503, None, "drop", 502, "drop", None, "drop"])
    actual = pack_and_read(f"{source_server.url}/a.tar.gz", tmp_path / "remote")
    assert actual == pack_and_read(source_directory / "a.tar.gz", tmp_path / "local")


@pytest.mark.parametrize(("name", "failing_file"), [("neutral", "val_8.npz"), ("PGM", PARQUET_NAME)])
def test_network_error_is_not_skipped_as_corruption_and_packing_resumes(
    hub_server, source_directory, tmp_path, monkeypatch, name, failing_file
):
    shutil.copytree(source_directory / name, hub_server.directory / "me" / name)
    monkeypatch.setenv("NCD_TIMEOUT", "0.5")
    hub_server.inject_error = lambda path: 520 if path.startswith("/files/") and path.endswith(failing_file) else None
    url, output_directory = f"hf://datasets/me/{name}", tmp_path / "remote"
    options = ["--out", output_directory, "--shard-size", 2, "--skip-damaged", "--workers", 1]
    assert "Rerun the command to resume" in run_cli_expecting_error("pack", url, *options)
    shard_mtimes = {path: path.stat().st_mtime_ns for path in output_directory.glob("*.tar")}
    hub_server.inject_error = lambda path: None
    run_cli("pack", url, *options)
    assert shard_mtimes and shard_mtimes == {path: path.stat().st_mtime_ns for path in shard_mtimes}
    assert read_directory(output_directory) == pack_and_read(source_directory / name, tmp_path / "local", shard_size=2)


def test_expired_signature_is_not_stored_and_packing_resumes_with_password(source_server, source_directory, tmp_path):
    source_server.is_private, output_directory = True, tmp_path / "remote"
    source_server.inject_error = lambda path: 403 if list(output_directory.glob("*.tar")) else None
    options = ["--out", output_directory, "--shard-size", 1, "--workers", 1]
    message = run_cli_expecting_error("pack", f"{source_server.url}/a.tar?sig={SIGNATURE}", *options)
    assert "Access denied" in message and "sig=" not in message
    assert b"sig=" not in b"".join(read_directory(output_directory).values())
    source_server.inject_error = lambda path: None
    run_cli("pack", source_server.url.replace("//", f"//me:{PASSWORD}@") + "/a.tar", *options)
    expected = pack_and_read(source_directory / "a.tar", tmp_path / "local", shard_size=1)
    assert read_directory(output_directory) == expected


def test_invalid_source_url_raises_user_error(source_server, tmp_path):
    root = source_server.directory
    (root / "partial.tar.gz").write_bytes((root / "a.tar.gz").read_bytes()[:-100])
    (root / "empty.zip").touch()
    for name in ("page.tar.gz", "page.zip", "page.npz", "page.parquet", "uc"):
        (root / name).write_text("<!DOCTYPE html><html><title>Virus scan warning</title></html>")
    for name, expected_text in (
        ("partial.tar.gz", "truncated"),
        ("empty.zip", "not a zip archive"),
        ("b.tar", "does not exist"),
        ("PGM/README.md", "Unsupported source"),
        *((path.name, "is a web page") for path in (*root.glob("page.*"), root / "uc")),
    ):
        message = run_cli_expecting_error("pack", f"{source_server.url}/{name}", "--out", tmp_path / "out")
        assert f"{source_server.url}/{name}" in message and expected_text in message
        assert not (tmp_path / "out").exists()


def test_local_web_page_is_named(tmp_path):
    (tmp_path / "a.tar.gz").write_text("<html></html>")
    assert "is a web page" in run_cli_expecting_error("pack", tmp_path / "a.tar.gz", "--out", tmp_path / "out")


@pytest.mark.parametrize("has_index_pages", [True, False])
def test_web_directory_is_rejected(source_server, tmp_path, has_index_pages):
    source_server.has_index_pages = has_index_pages
    message = run_cli_expecting_error("pack", f"{source_server.url}/neutral/", "--out", tmp_path / "out")
    assert "cannot list one reliably" in message and "Pass an archive" in message


def test_archive_format_is_detected_from_content(source_server, source_directory, tmp_path):
    expected, root = pack_and_read(source_directory / "a.tar", tmp_path / "local"), source_server.directory
    source_server.is_private = True
    source_server.inject_error = lambda path: 403 if path.endswith(".json") else None  # a signature covers one path
    for name, new_name in (("a.tar.gz", "download"), ("a b.zip", "get.php"), ("a.tar", "decoded.tar.gz")):
        (root / name).rename(root / new_name)
        assert pack_and_read(f"{source_server.url}/{new_name}?sig={SIGNATURE}", tmp_path / name) == expected
    assert pack_and_read(root / "download", tmp_path / "local download") == expected


def test_content_encoding_is_accepted_only_if_it_describes_archive(source_server, source_directory, tmp_path):
    source_server.extra_headers, url = {"Content-Encoding": "gzip"}, f"{source_server.url}/a.tar.gz"
    assert len(pack_sources(url, tmp_path / "pack")) == 10
    response = Response(200, body=gzip.compress((source_directory / "a.tar.gz").read_bytes()))
    source_server.inject_error = lambda path: response
    assert "Content-Encoding: gzip" in run_cli_expecting_error("pack", url, "--out", tmp_path / "out")


@pytest.mark.parametrize("protocol", ["http", "http without ranges", "s3", "gs", "hf"])
def test_replaced_archive_is_reported_even_with_skip_damaged(source_directory, tmp_path, request, protocol):
    server = request.getfixturevalue({"gs": "gcs_server", "hf": "hub_server"}.get(protocol, "http_server"))
    server.supports_ranges = protocol != "http without ranges"
    if protocol == "s3":
        request.getfixturevalue("s3_endpoint_setter")(server.url)
    root_url = {"s3": "s3:/", "gs": "gs:/", "hf": "hf://datasets"}.get(protocol, server.url)
    path = server.directory / "data" / "set" / "a.tar"
    path.parent.mkdir(parents=True)
    shutil.copy(source_directory / "a.tar", path)
    replacement_path = shutil.copy(path, tmp_path / "replacement.tar")
    factories.flip_bit(replacement_path, path.stat().st_size // 2)

    def replace_archive(request_path):
        if sum(server.bytes_sent.values()) > path.stat().st_size:
            with suppress(FileNotFoundError):
                replacement_path.replace(path)

    server.inject_error = replace_archive
    options = ["--out", tmp_path / "out", "--skip-damaged", "--workers", 1]
    assert "The source changed" in run_cli_expecting_error("pack", f"{root_url}/data/set/a.tar", *options)


def test_exclude_and_show_accept_urls(source_server, tmp_path):
    directory_url = (source_server.directory / "neutral").as_uri()
    patterns = ("*_val_*", f"{directory_url}/*_test_4.npz")
    assert len(pack_sources(directory_url, tmp_path / "subset", exclude=patterns)) == 7
    for name, root in (("remote", source_server.url), ("local", source_server.directory)):
        run_cli("show", f"{root}/neutral/PGM_neutral_val_3.npz", "--out", tmp_path / f"{name}.png")
    assert (tmp_path / "remote.png").read_bytes() == (tmp_path / "local.png").read_bytes()
