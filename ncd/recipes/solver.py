"""The interface between a recipe and the trainer and evaluation."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ncd.recipes.settings import RunSettings
from ncd.runtime.precision import autocast
from pipeline.errors import UserError
from pipeline.problem import CANDIDATES


class StepInputs(NamedTuple):
    """One microbatch, on the device.

    Attributes:
        panels: uint8 [B, 16, S, S].
        noise: This microbatch's rows of the tensor that `Solver.noise` returned.
        targets: int64 [B], the indices of the correct candidates, or None unless the recipe sets `labels`.
        rules: uint8 [B, rules, columns], the rule annotations, or None unless the recipe sets `labels`.
        progress: A scalar from 0 to 1, the completed fraction of the run.
    """

    panels: Tensor
    noise: Tensor
    targets: Tensor | None = None
    rules: Tensor | None = None
    progress: Tensor = torch.tensor(0.0)


class Solver(nn.Module):
    """A network with its loss and optimizers. A subclass must define `loss` and `scores`.

    Args:
        settings: The run's settings, stored as `self.settings`. A recipe's option is `settings["name"]`.

    Attributes:
        regular: Declares that each step uses every trainable parameter, and that `noise` is its only random source.
        supports_cuda_graph: Declares that `loss` and the optimizers launch the same kernels at every step, and never
            synchronize with the GPU.
        compares_problems: Declares that `loss` compares problems through `gathered`, which rules out accumulation.
        exact_pixels: Declares that accuracy drops if panels are noisy, or stored at another size than in training.
        fused_kernels: Whether to use fused kernels when `find_fusion_obstacle` allows them. The trainer sets it.
    """

    regular: ClassVar[bool] = False
    supports_cuda_graph: ClassVar[bool] = False
    compares_problems: ClassVar[bool] = False
    exact_pixels: ClassVar[bool] = False

    def __init__(self, settings: RunSettings) -> None:
        super().__init__()
        self.settings = settings
        self.fused_kernels = False

    def loss(self, inputs: StepInputs) -> Tensor:
        """Return the scalar loss, averaged over the problems in `inputs`."""
        raise NotImplementedError

    def scores(self, panels: Tensor) -> Tensor:
        """Return scores [B, 8] for uint8 `panels` [B, 16, S, S]. The highest score is the prediction."""
        raise NotImplementedError

    def optimisers(self) -> list[torch.optim.Optimizer]:
        """Return the optimizers. The schedule scales the learning rate of each of their parameter groups."""
        return [torch.optim.Adam(self.get_trainable_parameters(), self.settings.learning_rate, fused=True)]

    def noise(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw [count, ...] from `generator` for the global batch, so that it is independent of the world size."""
        return torch.empty(count, 0, device=generator.device)

    def load_starting_weights(self) -> None:
        """Load pretrained weights. This is called only for a new run that has no `init`."""

    def try_out(self, panels: Tensor) -> None:
        """Run a user's code once on `panels`, to raise its errors before training and to initialize lazy layers."""
        actual, expected = list(score_panels(self, panels, "fp32").shape), [len(panels), CANDIDATES]
        if actual != expected:
            raise UserError(f"Recipe {self.settings.recipe}: `scores` returned shape {actual}. It must be {expected}.")

    def find_fusion_obstacle(self, device: torch.device, precision: str) -> str:
        """Return why fused kernels cannot run on `device` in `precision`, or an empty string if they can."""
        return f"the recipe {self.settings.recipe} has none"

    def network(self) -> nn.Module:
        """Return the module that is checkpointed and that `ncd.load` exposes. It must contain all learned state."""
        return self

    def get_trainable_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]


class ModelSolver(Solver):
    """The base of the built-in solvers, whose learned state is all in the attribute `model`."""

    model: Any

    def scores(self, panels: Tensor) -> Tensor:
        return self.model(panels)

    def network(self) -> nn.Module:
        return self.model


def compute_raw_scores(solver: Solver, panels: Tensor, precision: str) -> Tensor:
    """Return `solver`'s scores for `panels` in their own dtype, computed in `precision`, in eval mode and no_grad."""
    was_training = solver.training
    with torch.no_grad(), autocast(precision, panels.device):
        scores = solver.eval().scores(panels)
    solver.train(was_training)
    return scores


def score_panels(solver: Solver, panels: Tensor, precision: str) -> Tensor:
    """Return `compute_raw_scores` as float32."""
    return compute_raw_scores(solver, panels, precision).float()
