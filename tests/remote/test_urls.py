"""Parsing of URLs and paths, and redaction of URL secrets."""

import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import ncd
from ncd.runtime.launcher import exit_if_arguments_contain_secrets
from pipeline import UserError, open_pack
from pipeline.errors import redact_secrets
from pipeline.remote.url import parse_location
from tests.commands import ROOT, find_free_port, run_cli, run_cli_expecting_error, start_python, wait_for_exit
from tests.remote.servers import PASSWORD


@pytest.mark.parametrize(
    ("location", "expected_str", "expected_child_url"),
    [
        (
            "https://me:pw@host:8/a b/?sig=x%2F&y#z",
            "https://host:8/a%20b",
            "https://me:pw@host:8/a%20b/c%23?sig=x%2F&y",
        ),
        ("S3://bucket/a b/", "s3://bucket/a b", "s3://bucket/a b/c#"),
        ("hf://datasets/a/b@main", "hf://datasets/a/b@main", "hf://datasets/a/b@main/c#"),
        (Path("gs://bucket/a"), "gs://bucket/a", "gs://bucket/a/c#"),
        ("file:///a%20b", "file:///a b", "file:///a b/c#"),
        ("file://localhost/a", "file:///a", "file:///a/c#"),
    ],
)
def test_url_keeps_secrets_in_requests_and_omits_them_when_printed(location, expected_str, expected_child_url):
    url = parse_location(location)
    assert (str(url), repr(url)) == (expected_str, f"Url({expected_str!r})")
    assert (url / "c#").unredacted == expected_child_url


@pytest.mark.parametrize("name", ["data:v2", "s3:", "https:x", "a/s3://b"])
def test_path_with_colon_is_not_parsed_as_url(raven_pack, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(raven_pack.path, f"{name}/pack")
    assert "is valid" in run_cli("verify", f"{name}/pack")


def test_redact_secrets_removes_userinfo_and_query():
    text = "at https://me:a/b?c@host/x?sig=1 or https:/me:pw@host/y, not hf://datasets/a/b@main or http://h:80/a@b"
    assert redact_secrets(text) == "at https://host/x or https:/host/y, not hf://datasets/a/b@main or http://h:80/a@b"
    assert redact_secrets("Why? http://h/my pack?token=1 or h:80/p?a=1&b=2") == "Why? http://h/my pack or h:80/p"


def test_invalid_url_arguments_leak_no_secrets_and_create_no_directories(raven_pack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    secret_url = f"http://me:{PASSWORD}@127.0.0.1:{find_free_port()}/pack?sig={PASSWORD}"
    train_command = ["train", "--data", raven_pack.path, "--out", "run"]
    for command, expected_text in (
        (["inspect", secret_url], "Cannot connect to"),
        (["inspect", "file://machine/pack"], "file:///"),
        (["cache", secret_url], "No such command"),
        (["inspect", raven_pack.path, secret_url], "unexpected extra argument"),
        (["inspect", f"http://me:a/{PASSWORD}@127.0.0.1/pack"], "percent-encode"),
        (["inspect", f"s3://key:a/{PASSWORD}@bucket/pack"], "AWS_ACCESS_KEY_ID"),
        (["inspect", f"ftp://me:{PASSWORD}@127.0.0.1/pack"], "one of https://"),
        ([*train_command, "--data", secret_url], "Pass only one"),
        ([*train_command, "--init", secret_url], "Use a local path"),
        ([*train_command, "--config", secret_url], "No such file"),
        ([*train_command, "--weights", secret_url], "is not a file"),
        ([*train_command[:-1], secret_url], "Use a local path"),
        (["evaluate", secret_url, "--data", raven_pack.path], "Use a local path"),
        (["generate", "--problems", 9, "--npz", "--out", secret_url], "Use a local path"),
        (["generate", "--problems", 9, "--out", secret_url], "Use an s3://"),
    ):
        message = run_cli_expecting_error(*command)
        assert expected_text in message and PASSWORD not in message, command
    with pytest.raises(UserError, match="Use a local path"):
        ncd.fit(raven_pack, "s3://bucket/run")
    assert not any(tmp_path.iterdir())


def test_accelerate_launcher_prints_no_secret(http_server, tmp_path):
    url = http_server.url.replace("//", f"//me:{PASSWORD}@") + f"/pack?sig={PASSWORD}"
    launcher = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes", 1]
    output = wait_for_exit(
        start_python(*launcher, "ncd/train.py", "--data", url, "--out", tmp_path / "run"), expect_success=False
    )
    assert "~/.netrc" in output and PASSWORD not in output and "Traceback" not in output
    assert not http_server.requests and not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", [["evaluate", "run"], ["misspelled"], ["train", "--misspelled"]])
def test_secret_argument_is_rejected_under_torchrun(http_server, monkeypatch, command):
    arguments = [*command, f"--data={http_server.url}/pack?sig={PASSWORD}"]
    monkeypatch.setattr(sys, "argv", ["ncd", *arguments])
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    message = run_cli_expecting_error(*arguments)
    assert "~/.netrc" in message and PASSWORD not in message and not http_server.requests


@pytest.mark.parametrize(("scheme", "module"), [("s3", "s3fs"), ("gs", "gcsfs.core")])
def test_missing_backend_error_names_pip_extra(monkeypatch, scheme, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"pip install 'ncd-rpm\[{scheme}\]'"):
        open_pack(f"{scheme}://bucket/pack")


def test_local_packing_imports_no_network_library(raven_pack, tmp_path):
    script = (
        "import sys; from ncd.cli import main; main(sys.argv[1:], standalone_mode=False);"
        "assert not {'fsspec', 'aiohttp', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", script, "pack", raven_pack.path, "--out", tmp_path / "a"], cwd=ROOT, check=True
    )


@pytest.mark.parametrize(
    ("url", "is_rejected"),
    [
        ("http://me:a/b@host/pack", True),
        ("--data=https://host/pack?signature=1", True),
        ("postgresql://me@host/study", False),
        ("tcp://127.0.0.1:2345?rank=0", False),
        ("hf://datasets/owner/name@revision", False),
    ],
)
def test_launcher_check_rejects_only_passwords_and_http_queries(monkeypatch, url, is_rejected):
    monkeypatch.setattr("sys.argv", ["train.py", url])
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(SystemExit) if is_rejected else nullcontext():
        exit_if_arguments_contain_secrets()
