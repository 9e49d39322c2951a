"""The retry policy, and the causes that errors name."""

import gzip
import ssl
import subprocess
import threading
from email.utils import formatdate

import pytest

from pipeline import UserError, open_pack
from pipeline.remote.retry import call_with_retry
from pipeline.remote.transfer import read_bytes
from pipeline.remote.url import parse_location
from tests.commands import find_free_port, run_cli, run_cli_expecting_error, start_python, wait_for_exit
from tests.factories import read_directory
from tests.remote.servers import PASSWORD, HttpHandler, Response, create_error_injector, run_http_server


class RecordingEvent(threading.Event):
    """A cancel event that records each delay instead of sleeping."""

    def __init__(self):
        super().__init__()
        self.delays = []

    def wait(self, timeout):
        self.delays.append(timeout)
        return False


@pytest.fixture(params=["http", "s3"])
def file_url(request, http_server):
    (http_server.directory / "data").mkdir()
    (http_server.directory / "data" / "file").write_bytes(b"content")
    if request.param == "s3":
        request.getfixturevalue("s3_endpoint_setter")(http_server.url)
    return parse_location("s3://data/file" if request.param == "s3" else f"{http_server.url}/data/file")


def test_transient_statuses_are_retried_and_others_are_not(file_url, http_server):
    responses = [408, 425, 429, 500, 509, 520, 522, 524, 529, 599]
    if file_url.scheme == "s3":
        for status, code in ((400, "RequestTimeout"), (400, "Throttling"), (409, "ConditionalRequestConflict")):
            responses.append(Response(status, body=f"<Error><Code>{code}</Code></Error>".encode()))
    http_server.inject_error = create_error_injector("file", responses)
    assert read_bytes(file_url, 100, RecordingEvent()) == b"content"
    assert len(http_server.requests) == len(responses) + 1
    for status, expected_text in ((410, "status 410"), (501, "status 501"), (507, "Free space")):
        http_server.inject_error = create_error_injector("file", [status])
        with pytest.raises(UserError, match=expected_text):
            read_bytes(file_url, 100)


def test_retry_after_is_honored_beyond_retry_timeout(file_url, http_server):
    for status, value in ((429, "65"), (403, "65"), (503, None)):
        headers, event = (
            {"Retry-After": value or formatdate(http_server.start_time + 65, usegmt=True)},
            RecordingEvent(),
        )
        http_server.inject_error = create_error_injector("file", [Response(status, headers)])
        assert read_bytes(file_url, 100, event) == b"content"
        assert event.delays == [65]
    for value, expected_text in (("65", "no progress"), ("soon", "no progress"), ("86400", "delay of 86,400 s")):
        http_server.inject_error = lambda path, value=value: Response(429, {"Retry-After": value})
        with pytest.raises(UserError, match=expected_text):
            read_bytes(file_url, 100, RecordingEvent())


def test_long_attempt_does_not_exhaust_retry_timeout(monkeypatch):
    url, errors = parse_location("s3://bucket/key"), [ConnectionResetError(), ConnectionResetError()]
    url.client.has_response = True
    monkeypatch.setenv("NCD_TIMEOUT", "0.2")

    def send_slowly():
        if errors:
            threading.Event().wait(0.25)
            raise errors.pop()
        return "sent"

    assert call_with_retry(url, send_slowly) == "sent"


@pytest.mark.parametrize(
    ("response", "expected_text"),
    [
        (Response(302, {"Location": "/pack/manifest.json"}), "in a loop"),
        (Response(302, {"Location": "ftp://127.0.0.1/pack"}), "to an invalid URL"),
        (Response(200, {"Content-Encoding": "gzip"}, gzip.compress(b"{}")), "Content-Encoding: gzip"),
        (Response(200, {"Content-Encoding": "br"}, b"\x0b"), "Content-Encoding: br"),
        (Response(200, body=b"\n<!DOCTYPE html><title>Sign in</title>"), "is a web page"),
        (Response(206, {"Content-Range": "bytes 5-6/7"}, b"{}"), "wrong range"),
        (Response(206, body=b"{}"), "without a valid Content-Range"),
    ],
)
def test_unusable_response_is_named(http_server, response, expected_text):
    http_server.inject_error = lambda path: response
    assert expected_text in run_cli_expecting_error("inspect", f"{http_server.url}/pack")


def test_capped_range_responses_are_continued(pack_url, http_server, raven_pack):
    http_server.max_range_bytes = 20_000
    run_cli("cache", "fetch", pack_url)
    assert read_directory(open_pack(pack_url).path) == read_directory(raven_pack.path)
    assert "is valid" in run_cli("verify", pack_url)


def test_private_certificate_authority_is_named_and_can_be_trusted(raven_pack, tmp_path, s3_endpoint_setter):
    certificate_path, key_path = tmp_path / "certificate.pem", tmp_path / "key.pem"
    options = "-x509 -newkey ed25519 -nodes -subj /CN=tests -addext subjectAltName=IP:127.0.0.1".split()  # noqa: SIM905
    command = ["openssl", "req", *options, "-keyout", key_path, "-out", certificate_path]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path, key_path)
    with run_http_server(HttpHandler, raven_pack.path.parent, context) as server:
        s3_endpoint_setter(server.url)
        for url, variable in ((f"{server.url}/pack", "SSL_CERT_FILE"), ("s3://pack", "AWS_CA_BUNDLE")):
            message = run_cli_expecting_error("inspect", url)
            assert "self-signed certificate" in message and f"set {variable}" in message
        env = {"SSL_CERT_FILE": str(certificate_path)}  # aiohttp reads it on import
        assert "is valid" in wait_for_exit(start_python("-m", "ncd", "verify", f"{server.url}/pack", env=env))


def test_gcs_uses_proxy(gcs_server, raven_pack, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{find_free_port()}")  # only the proxy responds
    monkeypatch.setenv("http_proxy", gcs_server.url)
    (gcs_server.directory / "data" / "pack").symlink_to(raven_pack.path)
    assert len(open_pack("gs://data/pack")) == 70


def test_netrc_provides_password(pack_url, http_server, tmp_path, monkeypatch):
    http_server.is_private = True
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login me password {PASSWORD}")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert len(open_pack(pack_url)) == 70
