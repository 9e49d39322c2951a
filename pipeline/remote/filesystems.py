"""The fsspec backend of each supported URL scheme, and the client that holds its connections."""

import logging
import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from pipeline.errors import UserError

PARALLEL_REQUESTS = 16


def get_retry_timeout() -> float:
    """Return the number of seconds for which a transfer that makes no progress is retried."""
    text = os.environ.get("NCD_TIMEOUT") or "60"
    with suppress(ValueError):
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    raise UserError(f"Invalid NCD_TIMEOUT value {text!r}. Set it to a positive number of seconds, or unset it.")


def get_stall_timeout() -> float:
    """Return the number of seconds after which a request that receives no data fails."""
    return get_retry_timeout() / 4


def _create_aiohttp_timeout() -> Any:
    from aiohttp import ClientTimeout

    stall_seconds = get_stall_timeout()
    return ClientTimeout(total=None, sock_connect=stall_seconds, sock_read=stall_seconds)


def _create_http_filesystem() -> Any:
    from fsspec.implementations.http import HTTPFileSystem

    session_options = {
        "timeout": _create_aiohttp_timeout(),
        "trust_env": True,  # enables proxies and ~/.netrc
        "auto_decompress": False,  # some servers send a .tar.gz as a tar with Content-Encoding: gzip
        "requote_redirect_url": False,
    }
    return HTTPFileSystem(encoded=True, client_kwargs=session_options, skip_instance_cache=True)


def _create_s3_filesystem() -> Any:
    from s3fs import S3FileSystem

    filesystem = S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
    filesystem.connect_timeout = filesystem.read_timeout = get_stall_timeout()
    filesystem.retries = 1  # otherwise the attempts of s3fs, botocore and RetryState would multiply
    defaults = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 2 * PARALLEL_REQUESTS}
    filesystem.config_kwargs = defaults | filesystem.config_kwargs
    return filesystem


def _create_gcs_filesystem() -> Any:
    from urllib.request import getproxies

    from gcsfs.core import GCSFileSystem

    logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # gcsfs logs a traceback for every error it raises
    timeout = _create_aiohttp_timeout()
    filesystem = GCSFileSystem(requests_timeout=timeout, use_listings_cache=False, skip_instance_cache=True)
    # Only with a proxy: `trust_env` also applies a default entry of ~/.netrc, which conflicts with Google's token.
    filesystem.session_kwargs = {"trust_env": bool(getproxies().keys() - {"no"})} | filesystem.session_kwargs
    return filesystem


def _create_hub_filesystem() -> Any:
    from huggingface_hub import HfFileSystem

    return HfFileSystem(skip_instance_cache=True)


def _create_local_filesystem() -> Any:
    from fsspec.implementations.local import LocalFileSystem

    return LocalFileSystem()


class Backend(NamedTuple):
    create_filesystem: Callable[[], Any]
    requirement: str  # the pip requirement to suggest if the import fails
    credentials_hint: str  # the fix to suggest if access is denied


_HTTP_HINT = "Use a URL with a valid password or signature, or add the credentials to ~/.netrc."
_S3_HINT = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to credentials that have access. "
    "For a public bucket, set FSSPEC_S3_ANON=true."
)
_GCS_HINT = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to an authorized key."
_HUB_HINT = "For a private or gated repository, run `hf auth login` or set HF_TOKEN."
BACKENDS = {
    "https": Backend(_create_http_filesystem, "fsspec[http]", _HTTP_HINT),
    "http": Backend(_create_http_filesystem, "fsspec[http]", _HTTP_HINT),
    "s3": Backend(_create_s3_filesystem, "ncd-rpm[s3]", _S3_HINT),
    "gs": Backend(_create_gcs_filesystem, "ncd-rpm[gs]", _GCS_HINT),
    "hf": Backend(_create_hub_filesystem, "huggingface-hub", _HUB_HINT),
    "file": Backend(_create_local_filesystem, "fsspec", "Check the file permissions."),
}

# A forked child must not garbage-collect its parent's filesystems: closing one waits on a thread that the child lacks.
_live_filesystems: WeakValueDictionary[int, Any] = WeakValueDictionary()
_inherited_filesystems: list[Any] = []
os.register_at_fork(after_in_child=lambda: _inherited_filesystems.extend(_live_filesystems.values()))


class Client:
    """The connections for one pack or source. They are created on first use, once per process."""

    def __init__(self) -> None:
        self.has_response = False  # before the first response, an error more likely means a wrong address
        self._filesystem_by_pid: dict[int, Any] = {}
        self._lock_by_pid: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[type["Client"], tuple[()]]:
        return Client, ()

    def get_filesystem(self, scheme: str) -> Any:
        """Return this process's fsspec filesystem, creating it for `scheme` on the first call."""
        pid, backend = os.getpid(), BACKENDS[scheme]
        with self._lock_by_pid.setdefault(pid, threading.Lock()):
            if pid not in self._filesystem_by_pid:
                try:
                    filesystem = backend.create_filesystem()
                except ImportError as error:
                    raise UserError(
                        f"Cannot import the {scheme}:// backend ({error}). Run `pip install '{backend.requirement}'`."
                    ) from None
                self._filesystem_by_pid[pid] = _live_filesystems[id(filesystem)] = filesystem
        return self._filesystem_by_pid[pid]
