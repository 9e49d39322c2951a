"""Training from a URL, including on nodes without a shared filesystem."""

import gc
import json
import os
import shutil
import signal

import pytest

import ncd
from ncd.runs.run import Run
from tests import factories
from tests.commands import (
    ROOT,
    find_free_port,
    format_arguments,
    run_cli,
    run_cli_expecting_error,
    start_python,
    wait_for_exit,
)
from tests.factories import read_directory
from tests.remote.servers import PASSWORD, SIGNATURE
from tests.training_runs import TINY, read_weights_and_metrics, train_run


def build_train_command(url, run_directory, **overrides):
    return ["train", *format_arguments({"data": url, "out": run_directory, **TINY}, **overrides)]


def test_run_from_url_resumes_bit_exactly_and_leaks_no_secrets(pack_url, http_server, raven_pack, tmp_path):
    http_server.is_private = True
    run, report_path = tmp_path / "run", tmp_path / "report.html"
    signed_url, password_url = f"{pack_url}?sig={SIGNATURE}", pack_url.replace("//", f"//me:{PASSWORD}@")
    output = run_cli(*build_train_command(signed_url, run, steps=2))
    output += run_cli(*build_train_command(password_url, run, steps=4))
    local_run = train_run(raven_pack, train_run(raven_pack, tmp_path / "local", TINY), TINY, steps=4)
    assert read_weights_and_metrics(run) == read_weights_and_metrics(local_run)
    assert Run(run).read_config().data.path == pack_url

    run_cli("report", run, "--out", report_path)  # the test shard cannot be fetched without credentials
    assert not Run(run).evaluations_path.exists()
    output += run_cli("evaluate", run, "--data", signed_url, "--json") + run_cli("compare", run, "--data", password_url)
    run_cli("report", run, "--out", report_path)
    run_cli("report", local_run, "--out", tmp_path / "local.html")
    image_counts = [path.read_text().count("data:image/png") for path in (report_path, tmp_path / "local.html")]
    assert image_counts[0] == image_counts[1] >= 3  # 3 failed problems, plus up to 3 solved ones

    factories.save_npz(http_server.directory / "a.npz", factories.create_raven_arrays(0))
    problem_url = f"{http_server.url}/a.npz?sig={SIGNATURE}"
    output += run_cli("solve", run, problem_url, "--json", "--draw", tmp_path / "images")
    files = read_directory(tmp_path)
    all_output = "".join([output, run_cli("cache", "list"), *files]).encode() + b"".join(files.values())
    assert PASSWORD.encode() not in all_output and SIGNATURE[:4].encode() not in all_output


def test_report_works_with_empty_cache_and_resume_rejects_replaced_pack(pack_url, http_server, tmp_path):
    run = ncd.fit(pack_url, tmp_path / "run", **TINY)
    gc.collect()
    run_cli("cache", "clear")
    run_cli("report", run.path, "--out", tmp_path / "report.html")
    assert ncd.evaluate(ncd.load(run), pack_url).problems == 14 and len(read_directory(run.evaluations_path)) > 1
    shutil.rmtree(http_server.directory / "pack")
    run_cli("generate", "--problems", 20, "--seed", 1, "--workers", 1, "--out", http_server.directory / "pack")
    http_server.requests.clear()
    assert "data fingerprint was" in run_cli_expecting_error(*build_train_command(pack_url, run.path, steps=4))
    assert not [path for path in http_server.requests if path.endswith(".tar")]


def test_sigint_cancels_download(pack_url, http_server, tmp_path):
    def send_sigint_and_fail(path):
        if path.endswith("train-000001.tar") and http_server.requests.count(path) == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return 503 if path.endswith("train-000001.tar") else None

    http_server.inject_error = send_sigint_and_fail
    with pytest.raises(SystemExit) as exit_info:
        ncd.fit(pack_url, tmp_path / "run", **TINY)
    assert exit_info.value.code == 128 + signal.SIGINT and not (tmp_path / "run").exists()


# Each simulated node runs this script with a separate working directory and cache.
NODE_SCRIPT = """
import json, os, sys, ncd
from ncd.cli import main
url, directory, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
os.chdir(directory)
ncd.fit(url, "uninterrupted", init="parent", trust_code=True, steps=4, **options)
for steps in (2, 4):
    ncd.fit(url, "resumed", init="parent", trust_code=True, steps=steps, **options)
main(["evaluate", "resumed", "--data", url, "--trust-code", "--csv", "rows.csv"], standalone_mode=False)
ncd.fit("local-pack", "mismatched", "predictive", steps=1, **options)
"""


def test_only_main_node_needs_run_directories(pack_url, raven_pack, pgm_pack, tmp_path):
    main_directory, worker_directory = tmp_path / "main", tmp_path / "worker"
    options = {"batch_size": 4, "image_size": 16, "precision": "fp32"}
    ncd.fit(raven_pack, main_directory / "parent", f"{ROOT}/tests/networks.py:USER_RECIPE", steps=1, **options)
    shutil.copytree(raven_pack.path, main_directory / "local-pack")
    shutil.copytree(pgm_pack.path, worker_directory / "local-pack")
    common_env = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "NCD_THREADS": "1",
        "PYTHONPATH": str(ROOT),
    }
    processes = []
    for rank, directory in enumerate((main_directory, worker_directory)):
        env = common_env | {"RANK": str(rank), "NCD_CACHE": str(directory / "cache")}
        processes.append(start_python("-c", NODE_SCRIPT, pack_url, directory, json.dumps(options), env=env))
    main_output, worker_output = (wait_for_exit(process, expect_success=False) for process in processes)
    all_output = main_output + worker_output
    assert "Resuming from step 2" in main_output and "Traceback" not in all_output, all_output
    resumed_weights, uninterrupted_weights, parent_weights = (
        read_weights_and_metrics(main_directory / name)[0] for name in ("resumed", "uninterrupted", "parent")
    )
    assert resumed_weights == uninterrupted_weights != parent_weights
    assert len((main_directory / "rows.csv").read_text().splitlines()) == 15
    assert "local-pack differs between rank 1" in main_output and not (main_directory / "mismatched").exists()
    assert sorted(os.listdir(worker_directory)) == ["cache", "local-pack"]
