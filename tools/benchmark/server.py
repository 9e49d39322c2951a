"""Serve a directory on loopback and print the port: `python -m tools.benchmark.server DIRECTORY DELAY_SECONDS`."""

import os
import re
import sys
import time
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, BinaryIO


class RangeHandler(SimpleHTTPRequestHandler):
    """Handles GET and HEAD with byte ranges, which suffices for an S3 client to read, after `delay_seconds`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    delay_seconds = 0.0

    def log_message(self, *_: Any) -> None:
        pass

    def handle(self) -> None:
        with suppress(ConnectionError):  # a client may disconnect at any time
            super().handle()

    def answer(self, status: int, headers: dict[str, Any]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def send_body(self, file: BinaryIO, start: int, count: int) -> None:
        self.connection.sendfile(file, start, count)

    def send_file(self, path: str) -> None:
        if not os.path.isfile(path):
            return self.answer(404, {"Content-Length": 0})
        with open(path, "rb") as file:
            stat = os.fstat(file.fileno())
            headers = {"ETag": f'"{stat.st_mtime_ns}"', "Last-Modified": self.date_time_string(stat.st_mtime)}
            status, start, end = 200, 0, stat.st_size
            if byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                status, start, end = 206, int(byte_range[1]), min(int(byte_range[2] or end) + 1, end)
                if start >= end:
                    return self.answer(416, {"Content-Length": 0})
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{stat.st_size}"
            self.answer(status, {**headers, "Content-Length": end - start})
            if self.command == "GET" and end > start:
                self.send_body(file, start, end - start)

    def do_GET(self) -> None:
        time.sleep(self.delay_seconds)
        self.send_file(self.translate_path(self.path))

    def do_HEAD(self) -> None:
        self.do_GET()


class LoopbackServer(ThreadingHTTPServer):
    """Serves `directory` with `handler` on a free loopback port."""

    request_queue_size = 128  # with the default backlog of 5, a burst of connections is delayed by a second

    def __init__(self, handler: type[RangeHandler], directory: str | os.PathLike[str]) -> None:
        super().__init__(("127.0.0.1", 0), partial(handler, directory=directory))


if __name__ == "__main__":
    RangeHandler.delay_seconds = float(sys.argv[2])
    with LoopbackServer(RangeHandler, sys.argv[1]) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
