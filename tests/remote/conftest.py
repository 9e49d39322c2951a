"""Fixtures that start loopback servers and isolate the tests from the network."""

import os
import shutil
import socket

import fsspec.config
import pytest

from tests.remote.servers import (
    ACCESS_KEY,
    SECRET_KEY,
    GcsHandler,
    HttpHandler,
    HubHandler,
    S3ProxyHandler,
    run_http_server,
    run_seaweedfs,
)


@pytest.fixture(scope="package", autouse=True)
def network_isolation():
    """Prevent clients from using the developer's credentials, a proxy or a cloud metadata service."""
    original_getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1", f"A test tried to resolve {host}; only 127.0.0.1 is allowed"
        return original_getaddrinfo(host, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        for name in list(os.environ):
            if name.startswith(("AWS_", "GOOGLE_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "NETRC"):
            patch.setenv(name, os.devnull)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_GCE_CHECK", "true")
        yield


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NCD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def http_server(tmp_path):
    with run_http_server(HttpHandler, tmp_path / "served") as server:
        yield server


@pytest.fixture
def pack_url(http_server, raven_pack):
    """The URL of a copy of `raven_pack` on `http_server`."""
    shutil.copytree(raven_pack.path, http_server.directory / "pack")
    return f"{http_server.url}/pack"


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    with run_http_server(HubHandler, tmp_path / "hub") as server:
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": False})
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # it ignores `endpoint`
        yield server


@pytest.fixture
def gcs_server(tmp_path, monkeypatch):
    pytest.importorskip("gcsfs", reason="gcsfs is not installed: install the `gs` extra")
    with run_http_server(GcsHandler, tmp_path / "gcs") as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
        (server.directory / "data").mkdir()
        yield server


@pytest.fixture
def s3_endpoint_setter(monkeypatch):
    pytest.importorskip("s3fs", reason="s3fs is not installed: install the `s3` extra")

    def set_endpoint(endpoint_url):
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint_url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)

    return set_endpoint


@pytest.fixture(scope="package")
def s3_server(tmp_path_factory, network_isolation):
    pytest.importorskip("s3fs", reason="s3fs is not installed: install the `s3` extra")
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (`weed`), the S3 server, is not on PATH: install `seaweedfs` from conda-forge")
    with run_seaweedfs(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture
def s3_client(s3_server, s3_endpoint_setter):
    """A botocore client of `s3_server`, which also becomes the endpoint of s3:// URLs."""
    endpoint_url, client = s3_server
    s3_endpoint_setter(endpoint_url)
    return client


@pytest.fixture
def s3_proxy(s3_server, s3_endpoint_setter, tmp_path):
    """A proxy for `s3_server` that injects errors, and becomes the endpoint of s3:// URLs."""
    with run_http_server(S3ProxyHandler, tmp_path / "proxy") as server:
        server.upstream_port = int(s3_server[0].rpartition(":")[2])
        s3_endpoint_setter(server.url)
        yield server
