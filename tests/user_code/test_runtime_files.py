"""A run's identity includes the files that no `import` statement names, and the cells of a notebook."""

import linecache
import shutil
import sys
from types import ModuleType

import pytest

import ncd
from ncd.runs.run import Run
from ncd.user_code import runtime_files
from pipeline import UserError
from tests.runs.test_identity import (  # noqa: F401
    NET,
    SMALL,
    fit_model,
    get_row_labels,
    isolated_imports,
    load_from_snapshot,
)

IMPORTS = "import importlib.util, json, pathlib, runpy, sys\nHERE = pathlib.Path(__file__).parent\n"
LOAD_BY_PATH = """
spec = importlib.util.spec_from_file_location("anything", HERE / "common" / "gains.py")
gains = importlib.util.module_from_spec(spec)
spec.loader.exec_module(gains)
"""
TRAINING_FACTOR = "(gains.GAIN if self.training else 1)"  # the probe, which runs in eval mode, cannot detect it


def write_gain(directory, gain):
    """Write the module common.gains, and unload it as a new process would."""
    (directory / "common").mkdir(parents=True, exist_ok=True)
    (directory / "common/gains.py").write_text(f"GAIN = {gain}")
    sys.path[:] = [entry for entry in sys.path if entry != str(directory / "common")]
    for name in ("common", "common.gains", "gains"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("imports", "statement"),
    [
        ("", "from common import gains"),
        ("gains = importlib.import_module('common.gains')", ""),
        ("", "gains = self.training and importlib.import_module('.'.join(['common', 'gains']))"),
        ("", "gains = __import__('common.gains').gains"),
        ("", "sys.path.append(str(HERE / 'common')); import gains"),
        (LOAD_BY_PATH, ""),
        ("gains = type('Gains', (), runpy.run_path(str(HERE / 'common/gains.py')))", ""),
    ],
    ids=["in-forward", "importlib", "computed-in-training", "dunder", "search-path", "spec", "runpy"],
)
def test_imported_file_is_copied_and_its_change_rejects_resume(raven_pack, tmp_path, imports, statement):
    (tmp_path / "net.py").write_text(NET.format(imports=IMPORTS + imports, statement=statement, factor=TRAINING_FACTOR))
    write_gain(tmp_path, 2)
    fit_model(raven_pack, "0", "net.py:Net", validate_every=0)
    write_gain(tmp_path, -2)
    with pytest.raises(UserError, match=r"changed: (common/)?gains\.py\)"):
        fit_model(raven_pack, "0", "net.py:Net", steps=3, validate_every=0)
    write_gain(tmp_path, "2  # a comment")
    fit_model(raven_pack, "0", "net.py:Net", steps=3, validate_every=0)
    shutil.rmtree("common")
    assert [path.read_text() for path in (tmp_path / "0").rglob("gains.py")] == ["GAIN = 2"]
    assert load_from_snapshot("0").step == 3


def test_cache_file_and_unread_file_with_the_same_name_do_not_reject_resume(raven_pack, tmp_path):
    imports = """import pathlib
pathlib.Path("config.json").read_text()
cache = pathlib.Path("cache.json")
cache.read_text() if cache.exists() else cache.write_text("1")"""
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/net.py").write_text(NET.format(imports=imports, statement="", factor=1))
    (tmp_path / "config.json").write_text("1")
    (tmp_path / "lab/config.json").write_text("2")
    fit_model(raven_pack, "run", "lab/net.py:Net")
    runtime_files._written_paths.clear()  # as in a new process
    assert Run(fit_model(raven_pack, "run", "lab/net.py:Net", steps=3)).read_config().steps == 3


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        ("1 12", "11 2", False),
        ("a:\n  b: 1", "a:\nb: 1", False),
        ("a: 1 \r\n\n", "a: 1", True),
        ("[1,2]", "[1, 2]", True),
    ],
)
def test_configuration_hash_ignores_only_insignificant_whitespace(tmp_path, first, second, is_equal):
    hashes = set()
    for text in (first, second):
        (tmp_path / "config.txt").write_text(text)
        hashes.add(runtime_files.hash_file(tmp_path / "config.txt"))
    assert (len(hashes) == 1) == is_equal


def test_configuration_file_that_is_not_printed_rejects_resume_and_pooling(raven_pack, tmp_path, monkeypatch):
    imports = "import json, os, pathlib\nRATE = json.loads(pathlib.Path(os.environ['RATE_FILE']).read_text())"
    statement = "pathlib.Path('log.txt').write_text(str(self.bias)); pathlib.Path('log.txt').read_text()"
    factor = "torch.nn.functional.dropout(torch.ones(8), RATE, self.training)"
    (tmp_path / "net.py").write_text(NET.format(imports=imports, statement=statement, factor=factor))
    monkeypatch.setenv("RATE_FILE", "rate.json")
    for seed, rate in enumerate(["0.1", " 0.1\n", "0.9"]):
        (tmp_path / "rate.json").write_text(rate)
        fit_model(raven_pack, str(seed), "net.py:Net", seed=seed)
    assert len(get_row_labels("012", raven_pack)) == 2
    with pytest.raises(UserError, match=r"changed: rate\.json\)"):
        fit_model(raven_pack, "0", "net.py:Net", steps=3)
    fit_model(raven_pack, "2", "net.py:Net", seed=2, steps=3)
    (tmp_path / "other.json").write_text("0.5")
    monkeypatch.setenv("RATE_FILE", "other.json")
    with pytest.raises(UserError, match=r"changed: other\.json\)"):
        fit_model(raven_pack, "2", "net.py:Net", seed=2, steps=4)


CELL = """
from common import gains
from ncd.recipes import Option, Recipe
from tests.networks import BrightnessSolver
POWER, STEPS, HISTORY, call_count, TOKEN = 2, 20, [], 0, "secret"
def compute_loss(scores):
    return (scores**POWER).mean() * gains.GAIN * len(TOKEN)
def create_solver(weight):
    class MySolver(BrightnessSolver):
        def loss(self, inputs):
            global call_count
            call_count += 1
            return compute_loss(self.scores(inputs.panels)) * weight
        def scores(self, panels):
            HISTORY.append(1)
            return super().scores(panels)
    return MySolver
RECIPE = Recipe("mine", create_solver(1.0), options=(Option("width", 4),))
"""


def test_notebook_resumes_only_with_the_same_cells_and_imports(raven_pack, tmp_path, monkeypatch):
    def execute_cell(text):
        notebook, file_name = ModuleType("__main__"), f"<cell-{hash(text)}>"
        monkeypatch.setitem(sys.modules, "__main__", notebook)
        cache_entry = (len(text), None, text.splitlines(True), file_name)
        monkeypatch.setitem(linecache.cache, file_name, cache_entry)  # as IPython does
        exec(compile(text, file_name, "exec"), vars(notebook))
        return notebook.RECIPE

    def fit_recipe(recipe, steps):
        ncd.fit(raven_pack, "run", recipe, **SMALL | {"steps": steps, "validate_every": 0})

    write_gain(tmp_path, 2)
    fit_recipe(recipe := execute_cell(CELL), 1)
    fit_recipe(recipe, 2)
    fit_recipe(execute_cell("\n# a comment" + CELL.replace(" 20,", " 30,")), 3)
    assert "secret" not in (tmp_path / "run/code/recipe/session.txt").read_text()
    for old, new in [("mean()", "sum()"), ("= 2,", "= 4,"), ("solver(1.0)", "solver(-5.0)")]:
        with pytest.raises(UserError, match=r"changed: session\.txt\)"):
            fit_recipe(execute_cell(CELL.replace(old, new)), 4)
    write_gain(tmp_path, -2)
    with pytest.raises(UserError, match=r"changed: common/gains\.py\)"):
        fit_recipe(execute_cell(CELL), 4)
