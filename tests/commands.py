"""Helpers that run CLI commands in this process or in subprocesses."""

import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from click.testing import CliRunner

from ncd.cli import main
from pipeline.errors import format_flag

ROOT = Path(__file__).parent.parent


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_cli(*arguments):
    """Run the CLI with `arguments` in this process, assert that it succeeds, and return its stdout."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_cli_expecting_error(*arguments):
    """Run the CLI with `arguments`, assert that it fails with one error and no traceback, and return the message."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code != 0
    assert result.stderr.count("Error:") == 1
    return result.stderr.partition("Error:")[2]


def format_arguments(base, **overrides):
    """Convert the options in `base` and `overrides` to CLI arguments. True gives a bare flag; None omits the option."""
    arguments = []
    for name, value in {**base, **overrides}.items():
        for element in value if isinstance(value, list) else [value]:
            if element is not None:
                arguments += [format_flag(name)] if element is True else [format_flag(name), element]
    return arguments


def run_cli_in_fork(arguments, prepare=lambda: None):
    """Run `prepare` and the CLI in a fork, which avoids importing torch again. Return its exit code and output."""
    with tempfile.TemporaryFile("w+") as output:

        def run_command():
            sys.stdout = sys.stderr = open(output.fileno(), "w", buffering=1, closefd=False)  # noqa: SIM115
            prepare()
            main([str(argument) for argument in arguments])

        process = multiprocessing.get_context("fork").Process(target=run_command)
        process.start()
        process.join(120)
        process.kill()
        output.seek(0)
        return process.exitcode, output.read()


def start_python(*arguments, env=None, merge_stderr=True, **options):
    command = [sys.executable, *map(str, arguments)]
    pipes = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT if merge_stderr else subprocess.DEVNULL,
        "text": True,
    }
    env = {**os.environ, **(env or {})}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests/startup"), env.get("PYTHONPATH")]))
    return subprocess.Popen(command, cwd=ROOT, env=env, **pipes, **options)


def wait_for_exit(process, expect_success=True, seconds=300):
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        process.kill()
    assert (process.returncode == 0) == expect_success, output
    return output


def find_free_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


def start_launcher(process_count, *arguments, port=None):
    """Start Accelerate's launcher with `process_count` ranks on the gloo backend."""
    address_arguments = ["--main_process_ip", "127.0.0.1", "--main_process_port", port or find_free_port()]
    env = {"ACCELERATE_USE_CPU": "1", "GLOO_SOCKET_IFNAME": "lo", "NCD_THREADS": "1"}
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", process_count]
    return start_python(*launcher, *address_arguments, *arguments, env=env)


def wait_until(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)
