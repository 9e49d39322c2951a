"""Examples of user code: networks and a recipe."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ncd.recipes import Option, Recipe
from ncd.recipes.solver import Solver


class LinearNetwork(nn.Module):
    """Returns logits for the candidates and for PGM's rule columns."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16 * 4, 8 + 12)

    def forward(self, panels):
        return self.head(F.adaptive_avg_pool2d(panels, 2).flatten(1)).split([8, 12], 1)


class IrregularNetwork(nn.Module):
    """Has BatchNorm, three dropouts, lazy, tied and unused weights, a graph break, `view` and two parameter groups."""

    rate = 0.1

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(16, 8, 4, 4, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout2d(0.2))
        self.narrow, self.unused, self.drop = nn.LazyLinear(12), nn.Linear(3, 3), nn.Dropout(0.3, inplace=True)
        self.first, self.second, self.head = nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(12, 8 + 9)
        self.second.weight = self.first.weight

    def forward(self, panels):
        if not 0 <= float(panels.min()) <= float(panels.max()) <= 1:
            raise ValueError("panels must be scaled to the range 0-1")
        x = self.drop(self.narrow(self.trunk(panels).view(len(panels), -1)))
        return self.head(F.dropout(self.second(self.first(x).tanh()), self.rate, self.training)).split([8, 9], 1)

    def parameter_groups(self):
        trunk_parameters = [parameter for name, parameter in self.named_parameters() if not name.startswith("head")]
        return [{"params": trunk_parameters}, {"params": self.head.parameters(), "lr": 1e-4}]


class DeterministicNetwork(IrregularNetwork):
    def __init__(self):
        super().__init__()
        self.rate = self.trunk[3].p = self.drop.p = 0.0


class BrightnessSolver(Solver):
    def __init__(self, settings):
        super().__init__(settings)
        self.layers = nn.Sequential(nn.LazyLinear(settings["width"]), nn.Dropout(0.2), nn.Linear(settings["width"], 8))

    def scores(self, panels):
        return self.layers(panels.float().mean((2, 3)) / 255) * (1 + self.training * np.random.rand())

    def loss(self, inputs):
        assert inputs.targets is None and inputs.rules is None
        return self.scores(inputs.panels).square().mean()

    def optimisers(self):
        return [torch.optim.SGD(self.layers[0].parameters(), 0.1, 0.9), torch.optim.NAdam(self.layers[2].parameters())]


USER_RECIPE = Recipe(
    "mine", BrightnessSolver, options=(Option("width", 4, "Set the hidden width.", at_least=1),), image_size=16
)
CONVOLUTIONAL = {"recipe": "predictive", "encoder": "convolutions"}
# The solvers whose training step never synchronizes with the host.
DEVICE_ONLY_RECIPES = {
    "ncd": {"recipe": "ncd"},
    "convolutions": CONVOLUTIONAL,
    "own": {"recipe": "supervised", "model": LinearNetwork},
}
