"""Parsing of paths and URLs, and a URL type that prints without its secrets."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import quote, unquote, urlsplit

from pipeline.errors import UserError
from pipeline.remote.filesystems import BACKENDS, Client

_SCHEME_PATTERN = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_COLLAPSED_SCHEME_PATTERN = re.compile(rf"({'|'.join(BACKENDS)}):/(?!/)")  # `Path("s3://a")` is "s3:/a"
_SAFE_CHARACTERS = "%/:@!$&'()*+,;=?"  # quoting an already quoted URL again would invalidate its signature


@dataclass(frozen=True)
class Url:
    """A URL with a `Path`-like interface. `str` and `repr` omit its secrets; only `unredacted` includes them."""

    scheme: str
    host: str  # or the bucket name
    path: str  # empty, or starts with a slash; percent-encoded for HTTP
    userinfo: str = field(default="", compare=False)  # such as "name:password@"
    query: str = field(default="", compare=False)  # such as "?signature=..."
    client: Client = field(default_factory=Client, compare=False)  # shared with all URLs derived from this one
    version: str = field(default="", compare=False)  # if set, such as to an ETag, reading any other version fails

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}{self.path}"

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path}/{quote(name) if self.is_http else name}", version="")

    @property
    def unredacted(self) -> str:
        return f"{self.scheme}://{self.userinfo}{self.host}{self.path}{self.query}"

    @property
    def filesystem(self) -> Any:
        return self.client.get_filesystem(self.scheme)

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0], version="")

    @property
    def name(self) -> str:
        last_segment = self.path.rpartition("/")[2]
        return (unquote(last_segment) if self.is_http else last_segment) or self.host

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def absolute(self) -> Self:
        return self


Location = Path | Url
PathOrUrl = str | os.PathLike[str] | Url  # an unparsed location


def _parse_http_url(scheme: str, text: str) -> Url:
    try:
        parts = urlsplit(text)
        _ = parts.port  # raises ValueError if the port is invalid
        if not parts.hostname:
            raise ValueError
    except ValueError:  # the message omits `text`, since the secrets of a malformed URL cannot be identified
        raise UserError(
            f"Invalid host or port in the {scheme}:// URL. Check both, and percent-encode any password in the URL."
        ) from None
    userinfo, separator, host = parts.netloc.rpartition("@")
    query = f"?{quote(parts.query, _SAFE_CHARACTERS)}" if parts.query else ""
    return Url(scheme, host, quote(parts.path, _SAFE_CHARACTERS).rstrip("/"), quote(userinfo, "%:") + separator, query)


def _parse_url(text: str) -> Url:
    scheme, _, remainder = text.partition("://")
    scheme = scheme.lower()
    if scheme not in BACKENDS:
        supported = ", ".join(f"{name}://" for name in BACKENDS)
        raise UserError(f"Unsupported URL scheme {scheme}://. Use a local path, or one of {supported}.")
    if scheme in ("http", "https"):
        return _parse_http_url(scheme, text)
    if scheme == "file":
        host, slash, path = remainder.partition("/")
        if host not in ("", "localhost"):
            raise UserError("A file:// URL cannot have a remote host. Use an absolute path: file:///data/packs/pgm.")
        return Url(scheme, "", os.path.abspath(unquote(slash + path)))
    host, slash, path = remainder.rstrip("/").partition("/")
    if ":" in host or "@" in host or "?" in remainder:
        raise UserError(f"{scheme}:// URLs cannot contain a password or a query. {BACKENDS[scheme].credentials_hint}")
    if not host:
        raise UserError(f"The {scheme}:// URL has no bucket or host. Use a URL such as {scheme}://bucket/packs/pgm.")
    return Url(scheme, host, slash + path)


def parse_location(location: PathOrUrl) -> Location:
    """Return a `Url` if `location` starts with a scheme and "://", otherwise a `Path`, even if it has a colon."""
    if isinstance(location, Url):
        return location
    text = os.fspath(location)
    if (match := _COLLAPSED_SCHEME_PATTERN.match(text)) and not os.path.exists(match[0]):
        text = f"{match[1]}:{'///' if match[1] == 'file' else '//'}{text[match.end() :]}"
    return _parse_url(text) if _SCHEME_PATTERN.match(text) else Path(text)


def parse_local_path(path: PathOrUrl) -> Path:
    """Return `path` as a `Path`. Reject a URL, since `Path` would treat "s3://a" as a directory named "s3:"."""
    location = parse_location(path)
    if isinstance(location, Url):
        raise UserError(f"Cannot use the URL {location}: only packs and their sources can be URLs. Use a local path.")
    return location


def to_url(location: Location) -> Url:
    """Return `location` as a URL. A path becomes a file:// URL, which is read through the cache like any other."""
    return location if isinstance(location, Url) else Url("file", "", os.path.abspath(location))
