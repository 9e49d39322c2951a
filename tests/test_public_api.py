"""Every Python name that the user docs show. A failure here means that users' programs break."""

import inspect
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import ncd
from ncd.recipes import Option, Recipe
from ncd.recipes.solver import Solver
from ncd.runtime.whole_batch import gathered
from pipeline import Loader, UserError, open_pack
from pipeline.generator.problems import generate

CALLS = []


class LinearNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.LazyLinear(8))

    def forward(self, panels):
        return self.layers(panels)

    def parameter_groups(self):
        CALLS.append("parameter_groups")
        return [{"params": list(self.parameters()), "lr": 0.01}]


class OverridingSolver(Solver):
    regular = compares_problems = exact_pixels = supports_cuda_graph = True

    def __init__(self, settings):
        super().__init__(settings)
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(16 * settings.image_size**2, 8))

    def loss(self, lesson):
        CALLS.append(("loss", lesson.noise.shape, lesson.rules.shape[2], float(lesson.progress)))
        logits, offset = gathered(self.scores(lesson.panels))
        return F.cross_entropy(logits[offset:], lesson.targets, label_smoothing=self.settings["smoothing"])

    def scores(self, panels):
        return self.layers(panels / 255)

    def optimisers(self):
        CALLS.append("optimisers")
        return [torch.optim.SGD(self.parameters(), self.settings.learning_rate)]

    def noise(self, count, generator):
        return torch.rand(count, 3, generator=generator)

    def load_starting_weights(self):
        CALLS.append("load_starting_weights")

    def network(self):
        return self.layers

    def try_out(self, panels):
        CALLS.append("try_out")
        super().try_out(panels)


RECIPE = Recipe(
    name="overriding",
    solver=OverridingSolver,
    labels=True,
    options=(Option("smoothing", 0.1, "Label smoothing.", at_least=0, below=1),),
    image_size=lambda family: 16,
    batch_size=8,
    learning_rate=0.01,
    smooth=False,
    epochs=1,
    other_defaults=lambda family, options: {"batch_size": 4},
    schedule=lambda progress: 1 - progress,
    negatives=lambda settings: 0,
)
KEYWORDS = {
    Loader: "pack split indices training batch_size image_size smooth labels augment negatives seed rank world_size "
    "accumulate device decode threads",
    Option: "name default help kind choices at_least above at_most below many aliases opposite code file inherited",
    generate: "seed index dataset regime",
    ncd.fit: "pack out recipe trust_code",
    ncd.load: "run trust_code checkpoint device",
    ncd.evaluate: "solver pack split only without fraction seed audit decode",
}


@pytest.mark.parametrize("function", KEYWORDS, ids=lambda function: function.__name__)
def test_documented_keywords_exist(function):
    assert set(KEYWORDS[function].split()) <= inspect.signature(function).parameters.keys()


def test_pack_and_loader_expose_documented_members(raven_pack):
    pack = open_pack(raven_pack.path)
    indices = pack.select(split="test", only=["Center"], without=["Arithmetic"], fraction=1.0, seed=0)
    problem = pack[int(pack.select("test", only=["Center"])[0])]
    assert (problem.split, problem.group, problem.panels.shape) == ("test", "center_single", (16, 160, 160))
    assert pack[problem.key].target == problem.target
    assert problem.rules.shape[1] == len(pack.family.rule_columns) == 9
    assert set(indices) <= set(pack.select("test"))

    with Loader(pack, batch_size=8, image_size=16, labels=True) as loader:
        batches = list(loader)
        assert loader.tick == len(batches) == 5
        loader.tick = 1
        batch = loader.take()
    assert torch.equal(batch.panels, batches[1].panels) and len(batch.rules) == 8
    assert batch.targets.tolist() == pack.targets[batch.indices].tolist()

    sample = next(iter(DataLoader(pack, batch_size=1)))
    assert (sample.key[0], sample.split[0], sample.group[0]) == (pack[0].key, pack[0].split, pack[0].group)
    assert sample.target[0] == pack[0].target and np.array_equal(sample.rules[0], pack[0].rules)
    assert any(np.array_equal(generate(0, 0, "iraven", None).panels, problem.panels) for problem in pack)
    assert np.array_equal(sample.panels[0], pack[0].panels)
    with pytest.raises(UserError):
        open_pack(raven_pack.path / "absent")


def test_trainer_calls_documented_solver_overrides(raven_pack, tmp_path):
    CALLS.clear()
    run = ncd.fit(raven_pack, tmp_path, recipe=RECIPE, smoothing=0.2, steps=1)
    assert {"optimisers", "load_starting_weights", "try_out", ("loss", (4, 3), 9, 0.5)} == set(CALLS)
    assert isinstance(ncd.load(run, recipe=RECIPE).model, nn.Sequential)


def test_fit_load_and_evaluate_return_documented_members(raven_pack, tmp_path):
    CALLS.clear()
    run = ncd.fit(raven_pack, out=tmp_path, recipe="supervised", model=LinearNetwork, batch_size=8, steps=1)
    assert os.fspath(run) == str(tmp_path) and CALLS == ["parameter_groups"]
    solver = ncd.load(run, checkpoint="last", device="cpu", model=LinearNetwork)
    assert isinstance(solver.model, LinearNetwork) and not solver.model.training

    indices = raven_pack.select("test")
    predictions = solver.scores(np.stack([raven_pack[int(index)].panels for index in indices])).argmax(1)
    result = ncd.evaluate(solver, raven_pack, split="test", audit=True)
    assert result.correct == (predictions.numpy() == raven_pack.targets[indices]).sum()
    assert result.interval[0] <= result.accuracy == result.correct / result.problems <= result.interval[1]
    assert (result.problems, result.seen_in_training) == (14, 0)
    assert result.by["configuration"]["Center"].problems == result.audit["context blanked"].problems / 7 == 2
