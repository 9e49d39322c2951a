"""The demo, the NCD paper's experiments and the profiler."""

import json
import shutil
import sys
from itertools import count

from ncd.runs.run import Run
from ncd.runtime.distributed import get_distributed_context
from ncd.studies import timing
from tests.commands import run_cli, run_cli_expecting_error, start_launcher, wait_for_exit

SMALL_OPTIONS = ["--image-size", 16, "--batch-size", 2, "--weights", "random", "--precision", "fp32"]


def test_experiments_reuse_runs_and_quote_published_accuracies(raven_pack, tmp_path):
    options = ["--data", raven_pack.path, "--out", tmp_path, *SMALL_OPTIONS, "--steps", 1]
    table = run_cli("experiment", "table4", *options)
    assert all(expected in table for expected in ("13.66", "45.57", "46.64", "46.67", "48.22", "14 of 14", "0 of 14"))
    run_settings = [Run(path).read_config().settings for path in tmp_path.glob("*/k*")]
    actual = {(settings["negatives"], settings["decentralise"], settings.split) for settings in run_settings}
    assert actual == {(negatives, decentralize, "all") for negatives in (0, 4) for decentralize in (True, False)}
    assert "62.35" in run_cli("experiment", "table2", *options)
    assert [len(Run(path).read_config().launches) for path in tmp_path.glob("*/*")] == [1] * 5
    assert run_cli("experiment", "figure7", *options).count("| k = ") == 5
    assert "Pass a PGM pack as --data" in run_cli_expecting_error("experiment", "table3", *options)
    shutil.rmtree(tmp_path)  # 1.4 GB


def test_experiment_generates_packs_and_lists_protocol_deviations(tmp_path):
    table = run_cli("experiment", "table3", "--generate", 36, "--out", tmp_path, *SMALL_OPTIONS, "--epochs", 0)
    assert "47.62 (PGM neutral)" in table and "24.9 (PGM extrapolation)" in table
    deviations = "generated problems, 36 problems instead of 1,420,000, image size 16, batch size 2, weights random"
    assert table.count(f"by {deviations}, 0 epochs (0 steps) instead of 20.") == 3
    assert "exactly one of --data" in run_cli_expecting_error("experiment", "table1", "--out", tmp_path)
    shutil.rmtree(tmp_path)


def test_demo_resumes_and_does_not_overwrite_unrelated_report(tmp_path):
    report_path, expected_error = tmp_path / "report.html", "report.html: it was not written by `ncd demo`"
    report_path.write_text("<title>Raven's Progressive Matrices: report</title> about other runs")
    command = ["demo", "--out", tmp_path, "--scale", 0.001, "--weights", "random", "--decode", "host"]
    assert expected_error in run_cli_expecting_error(*command)
    assert list(tmp_path.iterdir()) == [report_path]
    report_path.unlink()
    assert run_cli(*command) == run_cli(*command)
    assert Run(tmp_path / "ncd").read_config().launches[-1].options.decode == "host"
    report_path.write_text("user content")
    assert expected_error in run_cli_expecting_error(*command)
    assert report_path.read_text() == "user content"


def test_timer_reports_median_of_repeats_after_warm_up(monkeypatch):
    clock, durations = [0.0], iter([50, 1, 2, 10, 1])  # the first two calls warm up and calibrate

    def run_work():
        clock[0] += next(durations)
        return 20

    timer = timing.Timer(get_distributed_context(), 1, 3, cpu_clock=count(step=4).__next__)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    assert timer.measure_rate(run_work) == {"per_second": 10, "range": [2, 20], "per_cpu_second": 5}


def test_profile_projects_epochs_from_known_rate_and_host_decoding_imports_no_dali(pgm_pack, monkeypatch):
    def measure_constant_rates(timer, workloads):
        if "both together" in workloads:
            workloads["both together"]()  # the data wait fraction needs one timed step
        return {name: {"per_second": 100, "range": [100, 100], "per_cpu_second": 100} for name in workloads}

    monkeypatch.setattr(timing.Timer, "measure_rates", measure_constant_rates)
    for name in ("nvidia.dali", "pipeline.dali_graph"):
        monkeypatch.setitem(sys.modules, name, None)  # importing it now raises ImportError
    for name in ("ncd.studies.profiler", "ncd.studies.loader_stages"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    options = ["--recipe", "predictive", "--image-size", 16, "--batch-size", 2, "--decode", "host"]
    output = run_cli("profile", "--data", pgm_pack.path, *options)
    assert "DALI" not in output and "read and checksum" in output
    # The published training sets have 1,200,000 (PGM) and 42,000 (RAVEN) problems, at 6,000 problems per minute.
    assert [line.rpartition(": ")[2] for line in output.splitlines()[-2:]] == ["200 minutes.", "7 minutes."]


def test_profile_measures_every_stage_on_two_ranks(pgm_pack, tmp_path):
    options = ["--data", pgm_pack.path, "--recipe", "predictive", "--image-size", 32, "--batch-size", 4]
    options += ["--seconds", 0.01, "--repeats", 1, "--out", tmp_path / "out.json", "--trace", tmp_path / "trace.json"]
    assert "Bottleneck: the model" in wait_for_exit(start_launcher(2, "tools/profile_throughput.py", *options))
    result = json.loads((tmp_path / "out.json").read_text())
    expected = {"read and checksum", "hand-over to DALI", "decode", "loader alone", "model alone", "both together"}
    assert expected < set(result["stages"]) and result["processes"] == 2
    event_names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"wait for the loader", "forward", "backward", "optimizer"} <= event_names
