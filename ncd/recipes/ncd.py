"""NCD's loss: Noisy Contrast and Decentralization. Equation numbers refer to Zhuo, Huang and Kankanhalli, 2021."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ncd.models.fused import find_hardware_obstacle
from ncd.models.registry import create_model
from ncd.models.resnet import FEATURE_COUNT, load_backbone_weights
from ncd.recipes.settings import RunSettings
from ncd.recipes.solver import ModelSolver, StepInputs
from ncd.runtime.precision import get_current_precision
from pipeline.problem import PANELS

_LINE_COUNT = 10  # the two complete lines, then the third line with each candidate


class NcdSolver(ModelSolver):
    """Trains `NcdModel` to separate the two complete lines from the eight completions, as `settings` specifies."""

    regular = supports_cuda_graph = True

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        frozen, raw_input = settings["batchnorm"] == "frozen", settings["input_scale"] == "raw"
        self.model = create_model("ncd", columns=settings["columns"], frozen_batchnorm=frozen, raw_input=raw_input)
        self.pseudo_target = nn.Buffer((torch.arange(_LINE_COUNT) < 2).float(), persistent=False)

    def load_starting_weights(self) -> None:
        if self.settings["weights"] != "random":
            load_backbone_weights(self.model.backbone, self.settings["weights"])

    def find_fusion_obstacle(self, device: torch.device, precision: str) -> str:
        if not self.model.backbone.frozen:
            return f"they require frozen BatchNorm, but batchnorm is {self.settings['batchnorm']}"
        if self.settings.image_size % 4:
            return f"the image size {self.settings.image_size} is not a multiple of 4"
        return find_hardware_obstacle(device, precision)

    def _can_fuse(self, panels: Tensor) -> bool:
        """Check each call, since a loaded solver may run on another device, at another size, or outside autocast."""
        return (
            self.fused_kernels
            and panels.dtype == torch.uint8
            and panels.shape[1:] == (PANELS, self.settings.image_size, self.settings.image_size)
            and len(panels) > 0
            and not self.find_fusion_obstacle(panels.device, get_current_precision(panels.device))
        )

    def noise(self, count: int, generator: torch.Generator) -> Tensor:
        """Return the dropout mask [count, 10, 512] from `generator`. It is true for the retained features."""
        samples = torch.rand(count, _LINE_COUNT, FEATURE_COUNT, generator=generator, device=generator.device)
        return samples >= self.settings["dropout"]

    def compute_logits(self, panels: Tensor, dropout_mask: Tensor) -> Tensor:
        """Return the lines' logits [B, 10] for `panels` [B, 16, S, S], with the `dropout_mask` from `noise`."""
        features = self.model.compute_features(panels, self.model.line_indices, fused=self._can_fuse(panels))
        if self.settings["decentralise"]:
            features = features - features[:, :2].mean(1, keepdim=True)  # equations 5 and 6
        return self.model.apply_head(features * dropout_mask / (1 - self.settings["dropout"]))

    def loss(self, inputs: StepInputs) -> Tensor:
        """Return the loss of equations 3 and 4, averaged over the problems in `inputs`."""
        logits = self.compute_logits(inputs.panels, inputs.noise)
        return F.binary_cross_entropy_with_logits(logits, self.pseudo_target.expand_as(logits)) * _LINE_COUNT

    def scores(self, panels: Tensor) -> Tensor:
        return self.model(panels, fused=self._can_fuse(panels))
