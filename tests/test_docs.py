"""The docs' examples run as written, and the README's figures match their sources."""

import csv
import json
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from ncd.reports import published
from pipeline import open_pack
from pipeline.generator.problems import write_npz_directory
from tests.commands import ROOT, read_code_blocks, run_cli


def parse_table_rows(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]


def find_readme_row(label):
    (row,) = (row for row in parse_table_rows((ROOT / "README.md").read_text()) if row[0].strip("*").startswith(label))
    return [cell.strip("*") for cell in row[1:]]


def run_shell_script(script):
    """Let bash expand `script`, and run its `ncd` commands in this process, which saves their start-up time."""
    script = f'ncd() {{ printf "%s\\t" "$@"; echo; }}\n{script}'
    commands = subprocess.check_output(["bash", "-e", "-c", script], text=True).splitlines()
    return [run_cli(*command.split("\t")[:-1]) for command in commands]


def compute_stored_accuracy(run_directory):
    """Return the accuracy in percent, from the largest predictions file of a run."""
    path = max((run_directory / "evaluations").glob("*.csv"), key=lambda path: path.stat().st_size)
    rows = list(csv.DictReader(path.read_text().splitlines()))
    return 100 * sum(row["answer"] == row["prediction"] for row in rows) / len(rows)


def test_tutorials_run_from_a_network_to_a_table_over_three_seeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write_npz_directory(tmp_path / "I-RAVEN", 140, 0, workers=1)
    network_source, api_example = read_code_blocks("docs/own-model.md", "python")
    (tmp_path / "net.py").write_text(network_source)
    *_, table, audit, _ = run_shell_script("\n".join(read_code_blocks("docs/own-model.md", "sh")))
    header, _, row = parse_table_rows(table)
    assert header[3:10] == ["Center", "2x2Grid", "3x3Grid", "L-R", "U-D", "O-IC", "O-IG"]
    assert row[:2] == ["supervised, model=net.py:Net", "3"] and all("±" in cell for cell in row[2:10])
    expected_mean = sum(compute_stored_accuracy(tmp_path / f"runs/net-{seed}") for seed in range(3)) / 3
    assert float(row[2].split()[0]) == pytest.approx(expected_mean, abs=0.05)
    assert "context blanked" in audit and (tmp_path / "report.html").exists()

    pack, variables = open_pack("packs/iraven"), {}
    exec(api_example, variables)
    del sys.modules["net"]
    problems = [pack[int(index)] for index in pack.select("test", only=["Center"])]
    expected_correct = sum(
        variables["solver"].scores(problem.panels[None]).argmax() == problem.target for problem in problems
    )
    assert (variables["result"].correct, variables["result"].problems) == (expected_correct, 4)

    (tmp_path / "mine.py").write_text(*read_code_blocks("docs/own-recipe.md", "python"))
    assert "mine.py:MINE at step 1" in run_shell_script(*read_code_blocks("docs/own-recipe.md", "sh"))[1]

    exec(read_code_blocks("docs/loader.md", "python")[0], variables)
    assert variables["loader"].tick == 84 // 64
    assert variables["batch"].targets.tolist() == [problem.target for problem in problems]


def test_readme_commands_pack_train_and_load(tmp_path, monkeypatch):
    """The scripts run in this process, on generated files in place of the Hub's, and at a small size."""
    monkeypatch.chdir(tmp_path)
    write_npz_directory(tmp_path / "neutral", 71, 0, workers=1, dataset="pgm")
    script = read_code_blocks("README.md", "sh")[1].replace("hf://datasets/HuggingFaceM4/PGM", "neutral")
    replacements = {
        "python tools/pack_pgm.py": "ncd pack --workers 1",
        "accelerate launch ncd/train.py": "ncd train --weights random --image-size 16 --batch-size 2 --steps 1",
        "# then: ": "; ",
        "python tools/profile_throughput.py": "ncd profile --help",  # tests/studies runs the profiler
    }
    for command, replacement in replacements.items():
        assert command in script
        script = script.replace(command, replacement)
    assert " of 10" in run_shell_script(script)[2]

    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16 * 80 * 80, 8))
    exec(*read_code_blocks("README.md", "python"), {"F": F, "model": model})
    assert model[1].weight.grad.abs().sum() > 0


def test_readme_quotes_the_published_figures():
    (method,) = (method for method in published.METHODS if method.name.startswith("SSLvMB"))
    expected = [method.figures[name] for name in ("I-RAVEN", "RAVEN", "RAVEN-FAIR", "PGM neutral")]
    assert [float(cell.split(",")[0]) for cell in find_readme_row("SSLvMB")] == expected


@pytest.mark.parametrize(("label", "name"), [("Ours", "ours"), ("MosaicML", "streaming, zstd"), ("LitData", "LitData")])
def test_readme_loader_rates_match_the_benchmark_results(label, name):
    rows = json.loads((ROOT / "docs/benchmarks/pgm-zen3.json").read_text())["rows"]
    rates = next(row["rates"] for row in rows if "peers" in row["what"])
    (expected,) = (rate for key, rate in rates.items() if name in key)
    rate, _, kilobytes = find_readme_row(label)
    assert float(rate.replace(",", "")) == round(expected["per_cpu_second"], -1)
    assert int(kilobytes) == round(expected["bytes_a_problem"] / 1000)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_resolve_to_existing_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor
