"""Loopback servers: HTTP with error injection, mocks of the Hugging Face Hub and Google Cloud Storage, and S3."""

import base64
import http.client
import json
import re
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing, contextmanager, suppress
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from pipeline.workers import set_parent_death_signal
from tests.commands import find_free_port
from tools.benchmark.server import LoopbackServer, RangeHandler

PASSWORD, SIGNATURE = "hunter2", "s1gn%2Fa7ure%3D"
ACCESS_KEY, SECRET_KEY = "tests-key", "tests-secret"


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str] = {}
    body: bytes = b""


class HttpHandler(RangeHandler):
    """Serves files. `server.inject_error(path)` returns None, a status, a `Response`, or mid-body "drop" or "stall"."""

    def date_time_string(self, timestamp=None):
        return super().date_time_string(timestamp or self.server.start_time)  # makes the Date header constant

    def send_injected_response(self, response):
        status, headers, body = Response(response) if isinstance(response, int) else response
        self.answer(status, headers | {"Content-Length": len(body)})
        self.wfile.write(body)

    def is_authorized(self):
        expected_header = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
        return self.headers.get("Authorization") == expected_header or self.path.endswith(f"?sig={SIGNATURE}")

    def do_GET(self):
        self.url_path = unquote(urlsplit(self.path).path)
        self.server.requests.append(self.url_path)
        self.injected_error = self.server.inject_error(self.url_path)
        if not self.server.supports_ranges:
            del self.headers["Range"]
        if self.server.max_range_bytes and (match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            last_offset = min(int(match[2]), int(match[1]) + self.server.max_range_bytes - 1)
            self.headers.replace_header("Range", f"bytes={match[1]}-{last_offset}")
        if self.server.is_private and (self.command == "HEAD" or not self.is_authorized()):
            self.injected_error = 403
        if isinstance(self.injected_error, int | Response):
            self.send_injected_response(self.injected_error)
        else:
            self.route_request()

    def route_request(self):
        if Path(self.translate_path(self.path)).is_dir() and self.server.has_index_pages:
            SimpleHTTPRequestHandler.do_GET(self)
        else:
            super().do_GET()

    def answer(self, status, headers):
        super().answer(status, self.server.extra_headers | headers)

    def send_body(self, file, start, count):
        count = count // 2 if self.injected_error else count
        self.server.bytes_sent[self.url_path] += count
        if count:
            super().send_body(file, start, count)
        if self.injected_error:
            self.close_connection = True
            self.server.shutdown_event.wait(60 if self.injected_error == "stall" else 0.02)

    def send_json(self, value):
        content = json.dumps(value).encode()
        self.answer(200, {"Content-Length": len(content), "Content-Type": "application/json"})
        self.wfile.write(content)


class HubHandler(HttpHandler):
    """Mocks the dataset endpoints that `HfFileSystem` uses. As on the Hub, a file URL redirects to a signed URL."""

    def route_request(self):
        root = Path(self.directory)
        if self.url_path.startswith("/files/"):
            return self.send_file(str(root / self.url_path.removeprefix("/files/")))
        pattern = r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(tree|resolve|revision)/[^/]+/?(.*))?"
        if not (match := re.fullmatch(pattern, self.url_path)):
            return self.answer(404, {"Content-Length": 0})
        repository, endpoint, subpath = match.groups("")
        path = root / repository / subpath
        if not (root / repository).is_dir():
            return self.answer(401, {"Content-Length": 0, "X-Error-Code": "RepoNotFound"})
        if not (path.is_file() if endpoint == "resolve" else path.is_dir()):
            return self.answer(404, {"Content-Length": 0, "X-Error-Code": "EntryNotFound"})
        if endpoint == "resolve":
            return self.answer(302, {"Content-Length": 0, "Location": f"/files/{repository}/{subpath}?sig={SIGNATURE}"})
        if endpoint != "tree":
            return self.send_json({"id": repository})
        children = path.rglob("*") if "recursive=true" in self.path.lower() else path.iterdir()
        self.send_json(
            [
                {"type": "file" if child.is_file() else "directory", "oid": "0", "size": child.stat().st_size}
                | {"path": str(child.relative_to(root / repository))}
                for child in children
            ]
        )


class GcsHandler(HttpHandler):
    """Mocks the JSON API endpoints that gcsfs uses to list, read, delete and write small objects."""

    def get_object_metadata(self, bucket, name):
        stat = Path(self.directory, bucket, name).stat()
        metadata = {"size": str(stat.st_size), "generation": str(stat.st_mtime_ns)}
        return {"kind": "storage#object", "bucket": bucket, "name": name, **metadata}

    def route_request(self):
        bucket, name = re.search(r"/b/([^/]+)/o/?(.*)", self.url_path).groups()
        root, query = Path(self.directory, bucket), parse_qs(urlsplit(self.path).query)
        if not (root / name).is_file() if name else not root.is_dir():
            return self.answer(404, {"Content-Length": 0})
        if "alt" in query:
            return self.send_file(str(root / name))
        if name:
            return self.send_json(self.get_object_metadata(bucket, name))
        keys = sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())
        items = [self.get_object_metadata(bucket, key) for key in keys if key.startswith(query.get("prefix", [""])[0])]
        self.send_json({"kind": "storage#objects", "items": items})

    def do_POST(self):
        bucket = re.search(r"/b/([^/]+)/o", self.path)[1]
        body = self.rfile.read(int(self.headers["Content-Length"]))
        boundary = body.partition(b"\n")[0]
        metadata, content = (part.partition(b"\n\n")[2] for part in body.split(b"\n" + boundary)[:2])
        name = json.loads(metadata)["name"]
        path = Path(self.directory, bucket, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.server.inject_error(f"POST {name}")
        if "ifGenerationMatch=0" in self.path and path.exists():
            return self.answer(412, {"Content-Length": 0})
        path.write_bytes(content)
        self.server.requests.append(f"POST {name}")
        self.send_json(self.get_object_metadata(bucket, name))

    def do_DELETE(self):
        path = Path(self.directory, *re.search(r"/b/([^/]+)/o/(.*)", unquote(urlsplit(self.path).path)).groups())
        status = 204 if path.exists() else 404
        path.unlink(missing_ok=True)
        self.answer(status, {"Content-Length": 0})


class S3ProxyHandler(HttpHandler):
    """Forwards requests to the port `server.upstream_port`. `inject_error` receives "METHOD /path?query"."""

    def do_GET(self):
        body, request = self.rfile.read(int(self.headers["Content-Length"] or 0)), f"{self.command} {self.path}"
        self.server.requests.append(request)
        if response := self.server.inject_error(request):
            return self.send_injected_response(response)
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            content, headers = response.read(), dict(response.headers)
        headers.pop("Transfer-Encoding", None)
        self.answer(response.status, {"Content-Length": len(content)} | headers)
        self.wfile.write(content)

    do_PUT = do_POST = do_DELETE = do_GET


@contextmanager
def run_http_server(handler_class, directory, ssl_context=None):
    """Serve `directory` with `handler_class` on a background thread, and yield the server."""
    directory.mkdir(parents=True, exist_ok=True)
    with LoopbackServer(handler_class, directory) as server:
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        server.directory, server.url = directory, f"http{'s' if ssl_context else ''}://127.0.0.1:{server.server_port}"
        server.requests, server.bytes_sent, server.shutdown_event = [], Counter(), threading.Event()
        server.supports_ranges, server.has_index_pages, server.is_private = True, True, False
        server.max_range_bytes, server.extra_headers, server.start_time = None, {}, int(time.time())
        server.inject_error = lambda path: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown_event.set()
            server.shutdown()


def create_error_injector(suffix, errors):
    """Return an `inject_error` function that applies `errors` in order, one per request for a path with `suffix`."""
    remaining_errors = list(errors)

    def inject_error(path):
        with suppress(IndexError):
            return remaining_errors.pop(0) if path.endswith(suffix) else None

    return inject_error


@contextmanager
def run_seaweedfs(directory):
    """Run SeaweedFS in `directory` with one access key and the bucket "data". Yield its URL and a botocore client."""
    from botocore.config import Config
    from botocore.session import Session

    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identities = [{"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "List", "Write"]}]
    (directory / "s3.json").write_text(json.dumps({"identities": identities}))
    services = ("master", "volume", "filer", "s3")
    port_options = [f"{service}.port{suffix}" for service in services for suffix in ("", ".grpc")]
    ports = set()
    while len(ports) < len(port_options):
        ports.add(find_free_port())
    options = dict(zip(port_options, ports, strict=True))
    options |= {"dir": directory, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
    options |= {"s3.config": directory / "s3.json", "s3.port.iceberg": 0, "master.volumeSizeLimitMB": 64}
    options |= {"volume.max": 32, "volume.minFreeSpace": 0, "master.raftHashicorp": "true"}
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    with (directory / "log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=directory, stdout=log, stderr=log, preexec_fn=lambda: set_parent_death_signal(signal.SIGKILL)
        )
    try:
        url, deadline = f"http://127.0.0.1:{options['s3.port']}", time.monotonic() + 120
        client = Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=url,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=Config(signature_version="s3v4", retries={"total_max_attempts": 1}),
        )
        while True:
            with suppress(Exception):
                client.create_bucket(Bucket="data")
            with suppress(Exception):
                client.put_object(Bucket="data", Key="ready", Body=bytes(2**16))
                break
            assert process.poll() is None and time.monotonic() < deadline, (directory / "log").read_text()
            time.sleep(0.2)
        yield url, client
    finally:
        process.kill()
        process.wait()
        for socket_path in Path("/tmp").glob("seaweedfs-*.sock"):  # no option relocates all of its sockets
            if socket_path.stem.rpartition("-")[2] in map(str, ports):
                socket_path.unlink()
