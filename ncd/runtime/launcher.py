"""The precision and the thread count that a launcher, such as `accelerate launch`, requests, and its output."""

import os
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import UserError, redact_secrets
from pipeline.workers import get_core_count

if TYPE_CHECKING:
    import psutil

_SECRET_URL_PATTERN = re.compile(r"://[^\s/:]*:(?!\d+/)\S*@|https?://\S*\?", re.IGNORECASE)  # a password or query
_PRECISION_VARIABLE = "ACCELERATE_MIXED_PRECISION"  # the launcher always sets this
_STDERR_RELAY_SECONDS = 0.5  # the time for the launcher to copy a message from its pipe to the terminal


def is_launched_by_accelerate() -> bool:
    return _PRECISION_VARIABLE in os.environ


def _is_launched() -> bool:
    return is_launched_by_accelerate() or "LOCAL_RANK" in os.environ


def _find_launcher() -> tuple["psutil.Process", list[str]] | None:
    """Return the `accelerate launch` process among this one's ancestors, and its arguments."""
    import psutil  # it would slow `ncd --help`

    for process in psutil.Process().parents():
        try:
            arguments = process.cmdline()
        except psutil.Error:
            continue
        for index, argument in enumerate(arguments):
            program = Path(argument).name
            if program in ("accelerate", "accelerate.commands.accelerate_cli") and "launch" in arguments[index:]:
                return process, arguments[index + 2 :]
            if program in ("accelerate-launch", "accelerate.commands.launch"):
                return process, arguments[index + 1 :]
    return None


def exit_if_arguments_contain_secrets() -> None:
    """Under a launcher, exit if a URL on the command line has a password or a query.

    With one process, `accelerate launch` prints the command line if that process fails, as this one is about to. It
    prints nothing if it receives SIGTERM first. torchrun, which it uses for several processes, omits the arguments.
    """
    urls = [argument for argument in sys.argv[1:] if _SECRET_URL_PATTERN.search(argument)]
    if not urls or not _is_launched():
        return
    print(
        f"Error: The URL {redact_secrets(urls[0])} has a password or a query, and a launcher can print its command "
        "line. Put the password in ~/.netrc, or the URL in a --config file, or run `ncd cache fetch URL` and pass "
        "the cached directory.",
        file=sys.stderr,
        flush=True,
    )
    if "TORCHELASTIC_RUN_ID" not in os.environ and (launcher := _find_launcher()) and urls[0] in " ".join(launcher[1]):
        time.sleep(_STDERR_RELAY_SECONDS)
        launcher[0].terminate()
    raise SystemExit(2)


def _is_precision_unset() -> bool:
    """The launcher exports "no" both for `--mixed_precision no` and by default. Return True for the default."""
    launcher = _find_launcher()
    if launcher is None:
        return False
    from accelerate.commands.config import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    parsed = launch_command_parser().parse_known_args(launcher[1])[0]
    if parsed.mixed_precision is not None:
        return False
    reads_file = parsed.config_file is not None or (os.path.isfile(default_config_file) and not parsed.cpu)
    return not reads_file or load_config_from_file(parsed.config_file).mixed_precision is None


def get_launcher_precision() -> str | None:
    """Return the precision that `--mixed_precision` or the launcher's configuration file sets, if either does."""
    requested = os.environ.get(_PRECISION_VARIABLE)
    if requested == "no":
        return None if _is_precision_unset() else "fp32"
    if requested not in (None, "bf16", "fp16"):
        raise UserError(f"Accelerate's --mixed_precision is {requested}, which is unsupported. Use no, bf16 or fp16.")
    return requested


def get_cpu_thread_count() -> int | None:
    """Return the number of compute threads for a CPU process, or None for PyTorch's default.

    Launchers set OMP_NUM_THREADS to 1 by default, which leaves cores idle. Under a launcher, that value therefore
    divides the cores equally among the local ranks. NCD_THREADS overrides everything.
    """
    if requested := os.environ.get("NCD_THREADS"):
        if not requested.isdecimal() or int(requested) < 1:
            raise UserError(f"NCD_THREADS is {requested!r}. Set it to a number of threads, 1 or more, or unset it.")
        return int(requested)
    if _is_launched() and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        return max(get_core_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    return None
