"""A run is loaded, resumed and pooled only with the code that it was trained with, and resuming restores all state."""

import ast
import hashlib
import importlib
import json
import random
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.checkpoint import checkpoint

import ncd
from ncd.recipes import Option, Recipe
from ncd.recipes.builtin import SUPERVISED
from ncd.runs import identity
from ncd.runs.run import Run
from ncd.training.step import isolate_accelerator_state
from pipeline import UserError
from tests import networks
from tests.commands import run_cli, run_cli_expecting_error
from tests.networks import BrightnessSolver
from tests.training_runs import TINY, assert_same_up_to_rounding, read_weights_and_metrics, train_run, write_custom_pack

SMALL = {"image_size": 16, "batch_size": 4, "steps": 2, "precision": "fp32"}
NET = """
import torch
{imports}
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(16, 8)
    def forward(self, panels):
        {statement}
        return super().forward(panels.mean((2, 3))) * {factor}
"""
PANELS = np.random.default_rng(0).integers(256, size=(1, 16, 16, 16), dtype=np.uint8)


def fit_model(pack, output_directory, model, **options):
    return ncd.fit(pack, output_directory, "supervised", model=model, **{**SMALL, **options}).path


def load_from_snapshot(run):
    """Load `run` as another process would."""
    identity._trained_code.clear()
    return ncd.load(run, trust_code=True)


def get_row_labels(runs, pack):
    table = run_cli("compare", *runs, "--data", pack.path, "--trust-code").replace("\\", "")
    return [line.split("|")[1].strip() for line in table.splitlines() if line.startswith("|")][2:]


@pytest.fixture(autouse=True)
def isolated_imports(monkeypatch, tmp_path):
    tests_directory = str(Path(networks.__file__).parent)  # its package `models` would shadow a test's
    monkeypatch.setattr(sys, "path", [str(tmp_path), *(entry for entry in sys.path if entry != tests_directory)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.chdir(tmp_path)
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__") or vars(module).get("__path__")):
            del sys.modules[name]


FIT = "ncd.fit('pack', f'run{n}', 'supervised', model=Net, image_size=16, batch_size=4, steps=2, seed=n)"


@pytest.mark.parametrize(
    ("factor", "sweep", "message"),
    [
        ("self.sign", f"for n in (0, 1):\n    Net.sign = 1 - 2 * n\n    {FIT}", "calls ncd.fit at import time"),
        ("SIGN", f"for n in (0, 1):\n    SIGN = 1 - 2 * n\n    {FIT}", "calls ncd.fit at import time"),
        (
            "args.sign",
            "Net.extra_repr = lambda self: f'sign={args.sign}'\nargs = argparse.Namespace(sign=1)\n"
            f"def train_variant(n):\n    args.sign, args.unread = 1 - 2 * n, n\n    {FIT}\n"
            "train_variant(0), train_variant(1)",
            "does not reproduce the probe scores",
        ),
    ],
)
def test_script_variants_are_distinguished_and_rejected_on_load(raven_pack, tmp_path, factor, sweep, message):
    (tmp_path / "s.py").write_text(NET.format(imports="import argparse, sys, ncd", statement="", factor=factor) + sweep)
    (tmp_path / "pack").symlink_to(raven_pack.path)
    runpy.run_path("s.py", run_name="__main__")
    first, second = (Run(run).read_config() for run in ("run0", "run1"))
    assert not first.importable or first.hashes["model"] != second.hashes["model"]  # either prevents pooling
    shutil.copytree("run0", "untouched")
    with pytest.raises(UserError, match=f"{message}.*model=Net"):
        load_from_snapshot("run1")
    assert read_weights_and_metrics(tmp_path / "run0") == read_weights_and_metrics(tmp_path / "untouched")


def test_script_seeds_are_pooled_regardless_of_unrelated_globals(raven_pack, tmp_path):
    script = NET.format(
        imports="import logging, ncd", statement="logging.root, LOG, CALLS.append(1)", factor="C['gain']"
    )
    script += f"""CALLS, LOG, C = [], logging.getLogger("a"), {{"gain": 2}}
def main():
    global mean
    for n in (0, 1):
        C["out"] = mean = n
        {FIT}
if __name__ == "__main__":
    main()
"""
    (tmp_path / "s.py").write_text(script)
    (tmp_path / "pack").symlink_to(raven_pack.path)
    runpy.run_path("s.py", run_name="__main__")
    identity._trained_code.clear()
    assert "s.py:Net | 2 |" in " ".join(run_cli("compare", "run0", "run1", "--data", "pack", "--trust-code").split())


def test_same_named_modules_in_different_directories_stay_separate(raven_pack, tmp_path):
    for name, factor in (("a", 1), ("b", -1)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "layers.py").write_text(f"FACTOR = {factor}")
        (tmp_path / name / "net.py").write_text(
            NET.format(imports="", statement="import layers", factor="layers.FACTOR")
        )
        fit_model(raven_pack, f"run-{name}", f"{name}/net.py:Net", steps=0)
    solvers = [load_from_snapshot(f"run-{name}") for name in "ab"]
    assert torch.equal(solvers[0].scores(PANELS), -solvers[1].scores(PANELS))


@pytest.mark.parametrize("line", ["from models.blocks import FACTOR", "from .blocks import FACTOR"])
def test_snapshot_includes_parent_package_and_load_rejects_edited_snapshot(raven_pack, tmp_path, line):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/blocks.py").write_text("FACTOR = 2")
    (tmp_path / "models/net.py").write_text(NET.format(imports=line, statement="", factor="FACTOR"))
    expected = ncd.load(fit_model(raven_pack, "run", "models/net.py:Net"), trust_code=True).scores(PANELS)
    shutil.rmtree("models")
    assert torch.equal(load_from_snapshot("run").scores(PANELS), expected)
    (tmp_path / "run/code/model/models/blocks.py").write_text("FACTOR = -2")
    with pytest.raises(UserError, match="does not reproduce the probe scores"):
        load_from_snapshot("run")


def test_snapshot_ignores_edits_after_import_and_load_preserves_random_state(raven_pack, tmp_path):
    text = NET.format(imports="import random; torch.manual_seed(0); random.seed(0)", statement="", factor=1)
    (tmp_path / "edited.py").write_text(text)
    model = importlib.import_module("edited").Net
    fit_model(raven_pack, "run0", model)
    (tmp_path / "edited.py").write_text(text.replace("* 1", "* -1"))
    assert (fit_model(raven_pack, "run1", model, seed=1) / "code/model/edited.py").read_text() == text
    torch.manual_seed(123), random.seed(123)
    state = random.getstate()
    solver = load_from_snapshot("run1")
    assert torch.initial_seed() == 123 and random.getstate() == state
    with pytest.raises(UserError, match="does not resize or scale"):
        ncd.evaluate(solver.model, raven_pack)


def create_dropout_class(p=0.0, recompute=None):
    class DropoutNetwork(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(16, 16), nn.Linear(16, 8), nn.Linear(16, 9))

        def extra_repr(self):
            return f"dropout={p}"

        def forward(self, panels):
            def apply_block(x):
                return self[1](nn.functional.dropout(x, p, self.training))

            x = self[0](panels.mean((2, 3)))
            use_checkpoint = recompute is not None and self.training
            return checkpoint(apply_block, x, use_reentrant=recompute) if use_checkpoint else apply_block(x), self[2](x)

    return DropoutNetwork


def test_inline_recipes_and_closures_are_not_pooled_or_interchanged(raven_pack, tmp_path):
    runs = [fit_model(raven_pack, "0", create_dropout_class(0.1))]
    for seed, epochs in ((1, 1), (2, 2)):
        runs.append(ncd.fit(raven_pack, str(seed), replace(SUPERVISED, epochs=epochs), **SMALL, seed=seed).path)
    assert len(get_row_labels(runs, raven_pack)) == 3
    fit_model(raven_pack, "0", create_dropout_class(0.1), steps=3)
    with pytest.raises(UserError, match=r"changed: session\.txt\)"):
        fit_model(raven_pack, "0", create_dropout_class(0.9), steps=4)


def edit_config(run, edit):
    path = Run(run).config_path
    config = json.loads(path.read_text())
    edit(config)
    path.write_text(json.dumps(config))


RECIPE = """
from common.losses import compute_loss
from ncd.recipes import Option, Recipe
from networks import BrightnessSolver
class MySolver(BrightnessSolver):
    def loss(self, inputs):
        return compute_loss(self.scores(inputs.panels))
RECIPE = Recipe("mine", MySolver, options=(Option("width", 4), Option("name", 1)))
"""


@pytest.fixture
def loss_file(tmp_path):
    """A module that lab/recipe.py imports from another directory on the import path, as with PYTHONPATH."""
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/recipe.py").write_text(RECIPE)
    shutil.copy(networks.__file__, tmp_path / "lab")
    (tmp_path / "shared/common").mkdir(parents=True)
    sys.path.append(str(tmp_path / "shared"))
    path = tmp_path / "shared/common/losses.py"
    path.write_text("def compute_loss(scores): return scores.square().mean()")
    return path


def test_file_on_import_path_is_copied_and_resume_rejects_its_change(raven_pack, tmp_path, loss_file):
    source = loss_file.read_text()
    ncd.fit(raven_pack, "run", "lab/recipe.py:RECIPE", **SMALL)
    snapshot = tmp_path / "run/code/recipe"
    assert {file.name for file in snapshot.rglob("*.py")} == {"recipe.py", "networks.py", "losses.py"}
    assert (snapshot / "common/losses.py").read_text() == source
    loss_file.write_text(source.replace(": return", ":  # a comment\n    return"))
    ncd.fit(raven_pack, "run", "lab/recipe.py:RECIPE", **SMALL)
    loss_file.write_text(source.replace("return ", "return -"))
    with pytest.raises(UserError, match=r"changed: common/losses\.py\)"):
        ncd.fit(raven_pack, "run", "lab/recipe.py:RECIPE", **SMALL | {"steps": 3})
    loss_file.unlink()
    ncd.fit(raven_pack, "run", f"{snapshot}/recipe.py:RECIPE", **SMALL | {"steps": 3})
    assert load_from_snapshot("run").step == 3


def test_recipe_option_called_name_takes_precedence(raven_pack, loss_file):
    config = Run(train_run(raven_pack, "run", SMALL, recipe="lab/recipe.py:RECIPE", name=7)).read_config()
    assert (config.settings["name"], config.name) == (7, "")


def test_resume_rejects_dropout_rate_changed_in_data_file(raven_pack, tmp_path):
    (tmp_path / "net.py").write_text(
        "import json, pathlib\nfrom torch import nn\nclass Net(nn.Sequential):\n    def __init__(self):\n"
        "        rate = json.loads(pathlib.Path('rate.json').read_text())\n"
        "        super().__init__(nn.Flatten(), nn.Dropout(rate), nn.LazyLinear(8))"
    )
    (tmp_path / "rate.json").write_text("0.1")
    fit_model(raven_pack, "run", "net.py:Net")
    (tmp_path / "rate.json").write_text("0.9")
    with pytest.raises(UserError, match=r"line 3 of the printed network was .*p=0\.1.* and is now .*p=0\.9"):
        fit_model(raven_pack, "run", "net.py:Net", steps=3)


def create_scaled_class(factors):
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(16, 8)

        def forward(self, panels):
            return super().forward(panels.mean((2, 3))) * factors[0]

    return Scaled


def test_classes_from_one_function_are_pooled_only_by_name(raven_pack, tmp_path):
    models = [create_scaled_class([1.0]), create_scaled_class([-5.0])]
    runs = [fit_model(raven_pack, str(seed), model, seed=seed) for seed, model in enumerate(models)]
    assert [label.split(", ")[-1] for label in get_row_labels(runs, raven_pack)] == [f"run={run}" for run in runs]
    for seed, name in ((0, "scaled"), (1, "scaled"), (1, None)):  # a finished run can be named, and keeps its name
        fit_model(raven_pack, str(seed), models[seed], seed=seed, name=name)
    assert get_row_labels(runs, raven_pack) == ["scaled"]
    (runs[1] / "finished.json").unlink()
    assert get_row_labels(runs, raven_pack) == ["scaled, unfinished at step 2 of 2"]


def test_name_flag_is_stored_and_labels_the_report(raven_pack, tmp_path):
    run = train_run(raven_pack, tmp_path / "run", TINY, steps=0, name="baseline")
    run_cli("report", run, "--out", "report.html")
    assert Run(run).read_config().name == "baseline" and f"baseline: {run}" in (tmp_path / "report.html").read_text()


def test_printed_network_is_independent_of_the_process():
    def format_network(text):
        network = type("Net", (nn.Module,), {"extra_repr": lambda self: text})()
        return identity._format_network(SimpleNamespace(network=lambda: network))

    template = "<function f at {0}>, <{1}.Gain object at {0}>, <class '{1}.Gain'>, {{{2}}}, tensor(1.{3})"
    first = format_network(template.format("0x7f01", "_user_code_912_net", "'a', 'b'", ", device='cuda:1'"))
    assert first == format_network(template.format("0x55ab", "lab.net", "'b', 'a'", ""))
    assert first != format_network(template.format("0x55ab", "lab.net", "'c', 'a'", ""))


def test_runs_without_file_hashes_resume_and_pool_by_their_stored_hashes(raven_pack, tmp_path, loss_file):
    def remove_new_fields(config, role, code_hash):
        del config["network"], config["importable"], config["name"], config["code"][role]["files"]
        config["code"][role]["hash"] = code_hash

    for seed in (0, 1):
        run = fit_model(raven_pack, str(seed), create_scaled_class([1.0]), seed=seed)
        edit_config(run, lambda config: remove_new_fields(config, "model", "of bytecode"))
    assert get_row_labels(["0", "1"], raven_pack) == ["supervised, model=session:Scaled"]
    with pytest.raises(UserError, match="scores"):
        fit_model(raven_pack, "0", create_scaled_class([-5.0]), steps=3)
    fit_model(raven_pack, "0", create_scaled_class([1.0]), steps=3)

    # Such a run hashed only the files in the recipe's directory.
    texts = [ast.unparse(ast.parse((tmp_path / "lab" / name).read_text())) for name in ("recipe.py", "networks.py")]
    local_hash = hashlib.sha256(repr(("RECIPE", *texts)).encode()).hexdigest()[:32]
    run = ncd.fit(raven_pack, "run", "lab/recipe.py:RECIPE", **SMALL)
    edit_config(run, lambda config: remove_new_fields(config, "recipe", local_hash))
    ncd.fit(raven_pack, run, "lab/recipe.py:RECIPE", **SMALL)
    (tmp_path / "lab/recipe.py").write_text(RECIPE.replace("return ", "return -"))
    with pytest.raises(UserError, match="differs from the run's snapshot"):
        ncd.fit(raven_pack, run, "lab/recipe.py:RECIPE", **SMALL)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_recomputes_the_same_dropout_masks(raven_pack, reentrant):
    expected, untrained = (
        fit_model(raven_pack, str(n), create_dropout_class(0.5), steps=n, accumulate=2) for n in (2, 0)
    )
    actual = fit_model(raven_pack, "recomputed", create_dropout_class(0.5, reentrant), accumulate=2)
    assert_same_up_to_rounding(actual, expected, untrained)


def test_used_annotations_affect_pooling_and_resume(raven_pack, tmp_path):
    unannotated = write_custom_pack(lambda i: replace(raven_pack[i], rules=None), 70, tmp_path / "pack")
    assert unannotated.manifest.fingerprint == raven_pack.manifest.fingerprint
    (tmp_path / "net.py").write_text(NET.format(imports="", statement="", factor=1))
    runs = [fit_model(pack, str(seed), "net.py:Net", seed=seed) for seed, pack in enumerate((raven_pack, unannotated))]
    assert run_cli("compare", *runs, "--data", raven_pack.path, "--trust-code").count("annotations #") == 2
    with pytest.raises(UserError, match="different rule annotations"):
        fit_model(unannotated, "0", "net.py:Net", steps=3)


def test_resume_rejects_disabled_validation_when_best_weights_exist(raven_pack):
    fit_model(raven_pack, "run", None)
    with pytest.raises(UserError, match="only validation updates"):
        fit_model(raven_pack, "run", None, steps=9, validate_every=0)


class CountingOptimizer(torch.optim.Optimizer):
    """Stores a step count in its parameter groups, as some published optimizers do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                parameter -= group["lr"] / group["count"] * parameter.grad


def create_recipe(options=(), labels=False, **methods):
    solver = type("Changed", (BrightnessSolver,), methods)
    return Recipe("mine", solver, labels=labels, options=(Option("width", 4), *options), image_size=16, batch_size=4)


def test_resume_restores_random_initialization_and_optimizer_group_state(raven_pack, tmp_path):
    recipe = create_recipe(
        optimisers=lambda self: [CountingOptimizer(self.parameters())],
        load_starting_weights=lambda self: nn.init.normal_(self.layers[0].weight),
    )
    for output_directory, steps in (("a", 4), ("b", 2), ("b", 4)):
        torch.manual_seed(steps)
        ncd.fit(raven_pack, output_directory, recipe, steps=steps, log_every=2, validate_every=0)
    assert read_weights_and_metrics(tmp_path / "a") == read_weights_and_metrics(tmp_path / "b")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (create_recipe(network=lambda self: self.layers[0], optimisers=lambda self: []), "does not contain layers.2"),
        (
            create_recipe(optimisers=lambda self: [CountingOptimizer(self.parameters()) for _ in "ab"]),
            "share a parameter",
        ),
        (create_recipe(scores=lambda self, panels: panels[:, :, 0, 0]), r"must be \[2, 8\]"),
        (create_recipe([Option("steps", 3)]), "steps, which is reserved"),
        (create_recipe([Option("lr", 0.5)]), "lr, which is reserved"),
    ],
)
def test_invalid_recipe_is_rejected_before_run_is_created(raven_pack, tmp_path, recipe, message):
    with pytest.raises(UserError, match=message):
        ncd.fit(raven_pack, "run", recipe, steps=1)
    assert not (tmp_path / "run").exists()


def test_fine_tuning_inherits_label_use(raven_pack):
    supervised_recipe = create_recipe(labels=True, loss=lambda self, inputs: self.scores(inputs.panels).sum())
    ncd.fit(raven_pack, "parent", supervised_recipe, steps=1)
    ncd.fit(raven_pack, "child", create_recipe(), steps=1, init="parent")
    text = run_cli("evaluate", "child", "--data", raven_pack.path, "--trust-code")
    assert "trained with labels" in text and "starting from parent" in text
    assert "no best weights" in run_cli_expecting_error(
        "evaluate", "child", "--data", raven_pack.path, "--checkpoint", "best"
    )


def test_fit_preserves_caller_accelerator_state(raven_pack):
    with isolate_accelerator_state():
        fit_model(raven_pack, "before", create_dropout_class())
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        fit_model(raven_pack, "after", create_dropout_class())
        assert accelerator.mixed_precision == "bf16"
