"""Tests of the scripts and benchmarks in tools/."""

import json
import multiprocessing
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from ncd.recipes.resolve import resolve_recipe
from pipeline import Loader, open_pack
from pipeline.families import PGM, RAVEN
from tests import factories
from tests.commands import ROOT, start_launcher, start_python, wait_for_exit
from tools import gpu_check
from tools.benchmark import baselines
from tools.benchmark.__main__ import run_benchmark_command
from tools.benchmark.case import BenchmarkCase
from tools.benchmark.peers import PEERS

CPU = torch.device("cpu")

# Runs tools.scaling with fixed rates, and records whether the ranks' weights are equal after one step of each workload.
SCALING_SCRIPT = """
import os, sys
sys.path.insert(0, os.getcwd())
from tools import scaling

steps, create_train_step = [], scaling.create_train_step

def record_train_step(*arguments):
    steps.append(create_train_step(*arguments))
    return steps[0]

def measure_rates(timer, workloads):
    rates = {"together": {"per_second": 30}, "apart": {"per_second": 40}}
    for name, run_step in workloads.items():
        rates[name]["batch_size"] = run_step()
        checksum = sum(parameter.detach().double().sum().item() for parameter in steps[0].solver.parameters())
        rates[name]["weights_equal"] = len(set(timer.distributed.all_gather_object(checksum))) == 1
    return rates

scaling.create_train_step, scaling.Timer.measure_rates = record_train_step, measure_rates
scaling.run_scaling_command()
"""


def test_pack_scripts_accept_only_their_family(tmp_path):
    factories.write_pgm_directory(tmp_path / "in", 3)
    arguments = [tmp_path / "in", "--out", tmp_path / "pack"]
    assert "pack_pgm.py" in wait_for_exit(start_python("tools/pack_raven.py", *arguments), expect_success=False)
    wait_for_exit(start_python("tools/pack_pgm.py", *arguments, "--format", "zarr"))
    assert len(open_pack(tmp_path / "pack")) == 3


def test_baseline_loaders_match_loader_pixels(tmp_path):
    files = factories.write_pgm_directory(tmp_path / "in", 1)
    pack = factories.pack_sources(files, tmp_path / "pack")
    settings = resolve_recipe(PGM, {"batch_size": 1}).settings
    with Loader(pack, batch_size=1, image_size=96, device=CPU) as loader:
        expected = loader.take().panels
    assert np.array_equal(next(baselines.load_released_batches(files, settings, CPU)), expected)
    assert np.array_equal(next(baselines.load_tuned_batches(pack, settings, CPU)), expected)


def test_baseline_loader_forks_workers(tmp_path):
    files = factories.write_pgm_directory(tmp_path / "in", 1)
    existing_children = set(multiprocessing.active_children())
    batches = baselines.load_released_batches(files, resolve_recipe(PGM, {"batch_size": 1}).settings, CPU)
    next(batches)
    workers = set(multiprocessing.active_children()) - existing_children
    assert {type(worker).__name__ for worker in workers} == {"ForkProcess"}


@pytest.mark.parametrize(("name", "expected_graph_count"), [("tuned", 0), ("compiled", 1)])
def test_only_compiled_baseline_traces_one_graph(name, expected_graph_count):
    graphs = []
    baseline = baselines.Baseline(resolve_recipe(RAVEN, {}).settings, CPU, name)
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph.forward):
        baseline.score_batch(torch.zeros(1, 16, 16, 16, dtype=torch.uint8))
    assert len(graphs) == expected_graph_count


@pytest.mark.parametrize(("shared_memory_bytes", "expected"), [(500e9, 32), (8e9, 8), (64e6, 1)])
def test_baseline_worker_count_is_limited_by_memory(monkeypatch, shared_memory_bytes, expected):
    monkeypatch.setattr(baselines, "get_core_count", lambda: 128)
    monkeypatch.setattr(baselines.psutil, "virtual_memory", lambda: SimpleNamespace(available=500e9))
    monkeypatch.setattr(baselines.shutil, "disk_usage", lambda _: SimpleNamespace(free=int(shared_memory_bytes)))
    assert baselines.get_worker_count(resolve_recipe(PGM, {}).settings) == expected


@pytest.mark.parametrize(("unit", "expected"), [("per_second", 3.0), ("per_cpu_second", 0.25)])
def test_row_ratio_uses_requested_unit(tmp_path, unit, expected):
    rates = {"ours": {"per_second": 60, "per_cpu_second": 10}, "tuned": {"per_second": 20, "per_cpu_second": 40}}
    case = BenchmarkCase(PGM, None, tmp_path, timer=None, problem_count=1)
    assert case.create_row("loader alone", unit, rates)["ratios"] == {"tuned": expected}


def test_benchmark_reproduces_row_and_rate_names_of_stored_results(tmp_path):
    def collect_names(rows):
        peer_names = {peer.name for peer in PEERS}  # present only if the peer is installed
        return {(row["what"], row["unit"], name) for row in rows for name in row["rates"].keys() - peer_names}

    options = ["--family", "pgm", "--problems", 20, "--image-size", 16, "--batch-size", 2, "--out", tmp_path / "a.json"]
    options += ["--seconds", 0.001, "--repeats", 1]
    with torch.compiler.set_stance("force_eager"):  # Inductor would take minutes to compile the baseline
        result = CliRunner().invoke(run_benchmark_command, list(map(str, options)), catch_exceptions=False)
    rows = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert len({row["what"] for row in rows}) == 11 and all(row["what"] in result.stdout for row in rows)
    assert all(row["ratios"].keys() == row["rates"].keys() - {"ours"} for row in rows)
    stored_results = [json.loads(path.read_text()) for path in (ROOT / "docs" / "benchmarks").glob("*.json")]
    assert collect_names(rows) == collect_names(row for stored in stored_results for row in stored["rows"])


def test_gpu_check_parts_match_docs_and_have_existing_targets(tmp_path):
    parts = list(gpu_check._create_parts(tmp_path, tiny=True, device_count=2))
    table = (ROOT / "docs" / "performance.md").read_text().partition("| Part, in order |")[2].partition("\n\n")[0]
    documented_names = re.findall(r"`(.+?)`", " ".join(re.findall(r"^\| (.+?) \|", table, re.MULTILINE)))
    assert [part.name for part in parts] == list(gpu_check.PART_NAMES) == documented_names
    for part in parts:  # most parts cannot run on a CPU, so a stale option or path would otherwise go unnoticed
        module, *arguments = map(str, part.arguments)
        if module == "tools.benchmark":
            run_benchmark_command.make_context("benchmark", arguments)
        elif module == "pytest":
            assert all((ROOT / argument).is_file() for argument in arguments if argument.endswith(".py"))


def test_gpu_check_runs_only_selected_parts_loader_first(tmp_path):
    options = ["--tiny", "--out", str(tmp_path / "out.json"), "--part", "predictive-run", "--part", "loading"]
    assert CliRunner().invoke(gpu_check.run_gpu_check_command, options, catch_exceptions=False).exit_code == 0
    loading, training = json.loads((tmp_path / "out.json").read_text())["parts"].values()
    assert set(loading["result"]["rows"][0]["ratios"]) == {"released", "tuned", "ours from Zarr"}
    assert [metric["step"] for metric in training["result"] if "loss" in metric] == [1, 2]


def test_gpu_check_reports_part_failure_and_timeout():
    failed = gpu_check._run_part(gpu_check.Part("", 1, ["ncd", "inspect", "absent"]), 60)
    assert not failed["ok"] and "does not exist" in failed["output"]
    timed_out = gpu_check._run_part(gpu_check.Part("", 1, ["timeit", "import time; time.sleep(60)"]), 0.3)
    assert not timed_out["ok"] and "timeout" in timed_out["output"]


def test_scaling_compares_synchronized_with_unsynchronized_steps(raven_pack, tmp_path):
    (tmp_path / "script.py").write_text(SCALING_SCRIPT)
    options = ["--data", raven_pack.path, "--out", tmp_path / "out.json", "--image-size", 16, "--batch-size", 2]
    wait_for_exit(start_launcher(2, tmp_path / "script.py", *options))
    assert json.loads((tmp_path / "out.json").read_text()) == {
        "processes": 2,
        "together": {"per_second": 30, "batch_size": 2, "weights_equal": True},
        "apart": {"per_second": 40, "batch_size": 2, "weights_equal": False},
        "efficiency": 0.75,
    }


def test_scale_benchmark_measures_two_sizes_and_removes_scratch_files(tmp_path):
    factories.write_pgm_directory(tmp_path / "in", 2)
    options = ["--scratch", tmp_path, "--problems", 100, "--batches", 1]
    output = wait_for_exit(start_python("-m", "tools.benchmark_scale", tmp_path / "in", *options))
    assert [result["problems"] for result in json.loads(output[output.index("[\n") :])] == [10, 100]
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
