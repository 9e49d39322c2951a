"""NCD's network (Zhuo, Huang and Kankanhalli, 2021). Equation numbers refer to that paper."""

import torch
from torch import Tensor, nn

from ncd.models.panel_indices import get_line_indices
from ncd.models.resnet import FEATURE_COUNT, Backbone
from ncd.runtime.precision import DTYPES, get_current_precision

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class NcdModel(nn.Module):
    """A ResNet-18 that encodes each line of three panels as a three-channel image, and a linear head.

    Args:
        columns: Whether to add the features of each column to those of the corresponding row.
        frozen_batchnorm: Whether BatchNorm's statistics and affine parameters stay fixed.
        raw_input: Whether pixels stay in 0-255 instead of being normalized with ImageNet's statistics.
    """

    def __init__(self, *, columns: bool, frozen_batchnorm: bool = True, raw_input: bool = False) -> None:
        super().__init__()
        self.backbone = Backbone(frozen=frozen_batchnorm)
        self.head = nn.Linear(FEATURE_COUNT, 1)
        mean, std = torch.tensor(_IMAGENET_MEAN), torch.tensor(_IMAGENET_STD)
        self.line_indices = nn.Buffer(torch.tensor(get_line_indices(columns)), persistent=False)  # equation 1
        self.gain = nn.Buffer(torch.ones(3) if raw_input else 1 / (255 * std), persistent=False)
        self.shift = nn.Buffer(torch.zeros(3) if raw_input else -mean / std, persistent=False)
        self.to(memory_format=torch.channels_last)

    def compute_features(self, panels: Tensor, line_indices: Tensor, *, fused: bool = False) -> Tensor:
        """Return [B, L, 512] for `panels` [B, 16, S, S] and `line_indices` [directions, L, 3], summed over directions.

        `fused` selects the Triton kernels. The caller must check their requirements, as `NcdSolver` does.
        """
        if fused:
            from ncd.models.fused.backbone import compute_features  # a CPU build of torch has no Triton
            from ncd.models.fused.stem import gather_cells

            with torch.cuda.device_of(panels):  # Triton launches on the current device
                dtype = DTYPES[get_current_precision(panels.device)]
                cells = gather_cells(panels, line_indices.flatten(0, 1), self.gain, self.shift, dtype)
                features = compute_features(self.backbone, cells)
        else:
            images = panels[:, line_indices].flatten(0, 2).contiguous(memory_format=torch.channels_last)
            images = torch.addcmul(self.shift[:, None, None], images.to(self.gain.dtype), self.gain[:, None, None])
            features = self.backbone(images)
        return features.unflatten(0, (len(panels), *line_indices.shape[:2])).sum(1)

    def apply_head(self, features: Tensor) -> Tensor:
        """Apply equation 7 to `features` as a product and a sum, which autocast leaves in full precision."""
        return (features * self.head.weight[0]).sum(-1) + self.head.bias

    def forward(self, panels: Tensor, *, fused: bool = False) -> Tensor:
        """Return scores [B, 8] for uint8 `panels` [B, 16, S, S], with the Triton kernels if `fused` is true."""
        # The head is linear, so decentralization would shift all eight scores equally. The first two lines are skipped.
        return self.apply_head(self.compute_features(panels, self.line_indices[:, 2:], fused=fused))
