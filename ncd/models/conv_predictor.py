"""The convolutional predictor. It is less accurate than the region model, but needs no regions of uniform intensity.

A panel is encoded as `SLOT_COUNT` slots, each with `_GROUP_COUNT` groups of `_GROUP_DIM` features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ncd.models.panel_indices import get_answer_contexts
from pipeline.problem import CONTEXT

_GROUP_COUNT, _GROUP_DIM = 4, 4
_SLOT_DIM = _GROUP_COUNT * _GROUP_DIM
_CHANNELS, _HIDDEN_SIZE, _MAP_SIDE = 64, 64, 10
_GRID_SIDE = 3  # the attention windows are initialized on a regular grid
_POOLED_SLOTS = _GRID_SIDE**2 + 2  # the grid's windows, one uniform window and one global maximum
_MIXED_SLOTS = 4  # computed from all the pooled slots
SLOT_COUNT = _POOLED_SLOTS + _MIXED_SLOTS
_WINDOW_GAIN = 4.0  # multiplies the effective learning rate of the windows
_PRECISION_OFFSET = 3.0  # precisions start low, or the first steps would only correct overconfident predictions


class _ConvBlock(nn.Module):
    """Convolution, BatchNorm and ReLU. The kernel is stored as a matrix, as Muon requires."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, stride, (kernel_size - stride + 1) // 2
        self.weight = nn.Linear(kernel_size**2 * in_channels, out_channels).weight
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight.unflatten(1, (self.kernel_size, self.kernel_size, -1)).permute(0, 3, 1, 2)
        return self.norm(F.conv2d(x, kernel, None, self.stride, self.padding)).relu_()


def _build_block(in_features: int, out_features: int) -> list[nn.Module]:
    return [nn.Linear(in_features, out_features, bias=False), nn.BatchNorm1d(out_features), nn.ReLU(inplace=True)]


def _create_window_logits() -> Tensor:
    """Return [windows, positions]: a Gaussian window at each grid point, and one uniform window."""
    positions, centers = ((torch.arange(side) + 0.5) / side for side in (_MAP_SIDE, _GRID_SIDE))
    distances = torch.cdist(torch.cartesian_prod(centers, centers), torch.cartesian_prod(positions, positions))
    return F.pad(-0.5 * (3 * _GRID_SIDE * distances) ** 2, (0, 0, 0, 1))


class WindowEncoder(nn.Module):
    """Three convolutions, whose feature map is pooled into slots by learned attention windows."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            _ConvBlock(1, 32, 8, 4), _ConvBlock(32, _CHANNELS, 3, 2), _ConvBlock(_CHANNELS, _CHANNELS, 3, 1)
        )
        self.windows = nn.Parameter(_create_window_logits() / _WINDOW_GAIN)
        self.attention = nn.Linear(_CHANNELS, len(self.windows), bias=False)  # the content term of the window logits
        nn.init.zeros_(self.attention.weight)
        self.describe = nn.Sequential(*_build_block(_CHANNELS, 128), *_build_block(128, 128), nn.Linear(128, _SLOT_DIM))
        self.mix = nn.Sequential(
            *_build_block(_POOLED_SLOTS * _CHANNELS, 256), nn.Linear(256, _MIXED_SLOTS * _SLOT_DIM)
        )
        self.norm = nn.BatchNorm1d(SLOT_COUNT * _SLOT_DIM, affine=False)

    def forward(self, images: Tensor) -> Tensor:
        """Return [B, P, slots, groups, features] for `images` [B, P, S, S], in which white is 0 and black is 1."""
        maps = self.trunk(images.flatten(0, 1)[..., None].permute(0, 3, 1, 2))
        if maps.shape[-1] != _MAP_SIDE:
            maps = F.adaptive_avg_pool2d(maps, _MAP_SIDE)
        positions = maps.permute(0, 2, 3, 1).flatten(1, 2)
        windowed = (self.windows * _WINDOW_GAIN + self.attention(positions).mT).softmax(-1) @ positions
        slots = torch.cat([windowed, F.max_pool2d(maps, _MAP_SIDE).flatten(1)[:, None]], 1)
        features = torch.cat([self.describe(slots.flatten(0, 1)).view(len(slots), -1), self.mix(slots.flatten(1))], 1)
        return self.norm(features.float()).view(*images.shape[:2], SLOT_COUNT, _GROUP_COUNT, _GROUP_DIM)


class _FeaturePredictor(nn.Module):
    """An MLP that all groups of all slots share, so that a rule learned for one group applies to all."""

    def __init__(self) -> None:
        super().__init__()
        self.read = nn.Linear(5 * _GROUP_DIM, _HIDDEN_SIZE)
        self.identity = nn.Parameter(torch.zeros(SLOT_COUNT, _GROUP_COUNT, _HIDDEN_SIZE))
        layers = (nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE) for _ in range(4))
        self.first, self.own, self.across_places, self.across_groups = layers
        self.write = nn.Linear(_HIDDEN_SIZE, 2 * _GROUP_DIM)

    def forward(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """Map `context` [..., 5, slots, groups, features] to a mean and a precision, each [..., slots, 16]."""
        x = self.read(context.movedim(-4, -2).flatten(-2))
        x = self.first((x + self.identity.to(x.dtype)).relu()).relu()
        mixed = self.own(x) + self.across_places(x.mean(-3, keepdim=True))
        mixed = mixed + self.across_groups(x.mean(-2, keepdim=True))
        mean, precision = self.write(x + mixed.relu()).float().chunk(2, -1)
        return mean.flatten(-2), F.softplus(precision - _PRECISION_OFFSET).flatten(-2)


class ConvPredictor(nn.Module):
    """Predicts the features of a row's last panel from five panels, and those of a column's too if `columns`."""

    def __init__(self, *, columns: bool) -> None:
        super().__init__()
        self.encoder, self.predictor = WindowEncoder(), _FeaturePredictor()
        self.answer_contexts = nn.Buffer(torch.tensor(get_answer_contexts(columns)), persistent=False)

    def encode_panels(self, panels: Tensor) -> Tensor:
        """Downsample uint8 `panels` [B, P, S, S] by 2, invert them, and return the encoder's features."""
        row_sums = panels[..., :-1:2, :].short() + panels[..., 1::2, :]  # ten times faster than avg_pool2d on a CPU
        return self.encoder((1020 - (row_sums[..., :-1:2] + row_sums[..., 1::2])) / 1020)

    def forward(self, panels: Tensor) -> Tensor:
        """Return scores [B, 8] for uint8 `panels` [B, 16, S, S]: the negative precision-weighted squared errors."""
        features = self.encode_panels(panels)
        mean, precision = self.predictor(features[:, self.answer_contexts])
        errors = features[:, None, CONTEXT:].flatten(-2) - mean[:, :, None]
        return -(precision[:, :, None] * errors**2).sum((1, 3, 4))
