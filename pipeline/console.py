"""Progress bars and log messages on standard error."""

import sys
import threading
from typing import Any

from tqdm import tqdm


class _ProgressBar(tqdm):
    monitor_interval = 0  # the monitor is a thread, which is unsafe because the packer forks


_ProgressBar.set_lock(threading.RLock())  # the default multiprocessing lock starts a resource tracker under forkserver


def create_progress_bar(label: str, total: float, *, show: bool = True, **tqdm_options: Any) -> tqdm:
    """Return a bar named `label` that counts to `total`, if `show`. Redirected to a file, it updates every 30 s."""
    return _ProgressBar(
        desc=label,
        total=total,
        disable=not show,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        miniters=1,
        smoothing=0.05,
        bar_format="{desc} {percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} left{postfix}",
        **tqdm_options,
    )


def log_message(message: str) -> None:
    """Print `message` to standard error, above any active progress bar."""
    _ProgressBar.write(message, file=sys.stderr)


def format_bytes(byte_count: int) -> str:
    """Format `byte_count` with an SI prefix, such as "57.6GB"."""
    return str(tqdm.format_sizeof(byte_count, "B"))
