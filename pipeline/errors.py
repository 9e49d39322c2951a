"""User-facing errors, which commands print without a traceback, and the formatting of their messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_URL_PATTERN = re.compile(
    r"""(?P<scheme>\b[a-z][a-z0-9+.-]+://|\bhttps?:/)  # `Path` collapses the two slashes
        (?:[^\s/:]*:(?!\d+/)\S*@|[^\s/]*@)?           # credentials; the password may contain a slash
        (?P<location>[^\s?]*)
        (?:\?\S*)?""",
    re.IGNORECASE | re.VERBOSE,
)
_QUERY_PATTERN = re.compile(r"\?[^\s=?]+=\S*")  # also matches in a URL that contains a space or has no scheme
_use_flag_syntax = ContextVar("use_flag_syntax", default=False)


class UserError(Exception):
    """An error that the user can fix. Its message names the file or option, its value, and the fix."""


class InvalidProblemError(UserError):
    """A source file is corrupt or is not a problem. This is the only error that `--skip-damaged` skips."""


def redact_secrets(message: str) -> str:
    """Remove credentials and query strings from the URLs in `message`, such as library output or user input."""
    return _QUERY_PATTERN.sub("", _URL_PATTERN.sub(r"\g<scheme>\g<location>", message))


def format_flag(parameter_name: str) -> str:
    """Return the command-line flag for `parameter_name`, such as --batch-size for batch_size."""
    return "--" + parameter_name.replace("_", "-")


def format_option(name: str, value: object = None) -> str:
    """Format option `name` and its `value` for a message: `--batch-size 8` in a command, `batch_size=8` in Python."""
    if _use_flag_syntax.get():
        return format_flag(name) if value is None or value is True else f"{format_flag(name)} {value}"
    return f"`{name}`" if value is None else f"`{name}={value!r}`"


@contextmanager
def format_options_as_flags() -> Iterator[None]:
    """Make `format_option` use command-line syntax inside this context."""
    token = _use_flag_syntax.set(True)
    try:
        yield
    finally:
        _use_flag_syntax.reset(token)
