"""Encode each region with a small MLP, then pool a panel's regions into attributes of two kinds: numbers and sets."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ncd.models.regions.extraction import CROP_SIZE, THUMBNAIL_SIZE, WHITE, compute_thumbnails, extract_regions

MEASURE_COUNT = 3  # size, intensity and shape
HIDDEN_SIZE, _SHAPE_SIZE = 64, 48
_EXTENT_BINS, _DARKNESS_BINS, _CENTER_BINS = 48, 16, 12
_INTENSITY_LEVELS, _CODE_COUNT, _GRID_SIDE, _STROKE_COUNT = 64, 16, 9, 12
_SIZE_BINS, _MAX_SIZE = 96, 10.0
_COUNTER_COUNT = 2
# The sets are: intensities of objects and of other regions, shape codes, size codes, object count, cells and strokes.
SET_SIZES = (_INTENSITY_LEVELS, _INTENSITY_LEVELS, _CODE_COUNT, _CODE_COUNT, _CODE_COUNT, _GRID_SIDE**2, _STROKE_COUNT)
# Each window's initial attention weights on x, y and log radius: the largest region, the smallest, and the four sides.
_WINDOW_PREFERENCES = ((0.0, 0, 3), (0, 0, -2), (8, 0, 1), (-8, 0, 1), (0, 8, 1), (0, -8, 1))


def _encode_two_hot(values: Tensor, bin_count: int) -> Tensor:
    """Map `values` [..., n] in 0-1 to [..., n * bin_count], interpolating between the two nearest bins."""
    positions = values.clamp(0, 1)[..., None] * (bin_count - 1)
    return (1 - (positions - torch.arange(bin_count, device=values.device)).abs()).relu().flatten(-2)


def create_zero_linear(in_features: int, out_features: int) -> nn.Linear:
    """Return a zero-initialized linear layer from `in_features` to `out_features`, for a learned residual."""
    layer = nn.Linear(in_features, out_features)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _build_mlp(in_features: int, width: int) -> nn.Sequential:
    layers = [(nn.Linear(size, width), nn.LayerNorm(width), nn.ReLU()) for size in (in_features, width)]
    return nn.Sequential(*layers[0], *layers[1])


class _RegionFeatures(NamedTuple):
    shape: Tensor  # [R, _SHAPE_SIZE], from the crop only, which is invariant to size and intensity
    hidden: Tensor  # [R, HIDDEN_SIZE], from all inputs
    objectness: Tensor  # [R, 1], a logit: low for a fragment of an outline, or for a gap between strokes
    measures: Tensor  # [R, MEASURE_COUNT]
    log_scales: Tensor  # [R, MEASURE_COUNT]: high if the measure is precise


class _RegionEncoder(nn.Module):
    """Each output is a fixed function of the geometry plus a learned term, so that rules are learnable from step 1."""

    def __init__(self) -> None:
        super().__init__()
        self.form = _build_mlp(2 * CROP_SIZE**2, _SHAPE_SIZE)
        self.whole = _build_mlp(_SHAPE_SIZE + 2 * _EXTENT_BINS + _DARKNESS_BINS + 2 * _CENTER_BINS + 6, HIDDEN_SIZE)
        self.objectness = create_zero_linear(HIDDEN_SIZE, 1)
        self.size_and_tone = create_zero_linear(HIDDEN_SIZE, 2)
        self.roundness = nn.Linear(_SHAPE_SIZE, 1)
        self.sharpness = create_zero_linear(HIDDEN_SIZE, MEASURE_COUNT)

    def forward(self, intensity: Tensor, center: Tensor, extent: Tensor, crop: Tensor) -> _RegionFeatures:
        # The constant factors scale inputs and outputs to a standard deviation of about 1.
        radius, root_area = extent.split(1, 1)
        darkness, compactness, log_extent = 1 - intensity[:, None] / WHITE, root_area / radius, 1 + extent.log() / 5
        scalars = [log_extent, darkness, center, compactness - 0.8]
        binned = list(map(_encode_two_hot, scalars[:3], (_EXTENT_BINS, _DARKNESS_BINS, _CENTER_BINS)))
        shape = self.form(crop - 0.3).float()
        hidden = self.whole(torch.cat([shape, 3 * torch.cat(binned, 1), 4 * torch.cat(scalars, 1) - 2], 1)).float()
        with torch.autocast(hidden.device.type, enabled=False):  # half precision would not separate adjacent sizes
            size_and_darkness = torch.cat([32 * radius, 5 * darkness], 1) + self.size_and_tone(hidden)
            measures = torch.cat([size_and_darkness, 4 * compactness - 5 + self.roundness(shape)], 1)
            objectness = 2 * (compactness - 1) + 3 * self.objectness(hidden)
            return _RegionFeatures(shape, hidden, objectness, measures, self.sharpness(hidden))


class Attributes(NamedTuple):
    """The attributes of P panels in each of B problems."""

    numbers: Tensor  # [B, P, numbers]: each window's measures, then the learned counts of regions
    log_scales: Tensor  # [B, P, numbers]: high if the number is precise
    sets: Tensor  # [B, P, sum(SET_SIZES)]: each element's membership, from 0 to 1
    summary: Tensor  # [B, P, HIDDEN_SIZE]: the mean of the objects' hidden features
    occupancy: Tensor  # [B, P, grid points]: the number of objects near each point
    code_counts: Tensor  # [B, P, 2, _CODE_COUNT]: the number of objects with each shape code and each size code


class _PanelReducer:
    """Segment reductions from one row per region to one row per panel."""

    def __init__(self, panel_index: Tensor, panel_count: int) -> None:
        self.panel_index, self.panel_count = panel_index, panel_count

    def reduce_sum(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.panel_count, *values.shape[1:]).index_add(0, self.panel_index, values)

    def reduce_max(self, values: Tensor) -> Tensor:
        output = values.new_zeros(self.panel_count, values.shape[1])
        return output.scatter_reduce(0, self.panel_index[:, None].expand_as(values), values, "amax", include_self=False)

    def build_set(self, element_index: Tensor, membership: Tensor, set_size: int) -> Tensor:
        """Return [panels, set_size]: each element's maximum `membership` among the regions with its `element_index`."""
        output, index = membership.new_zeros(self.panel_count * set_size), self.panel_index * set_size + element_index
        return output.scatter_reduce(0, index, membership.flatten(), "amax").view(-1, set_size)

    def compute_softmax(self, logits: Tensor) -> Tensor:
        weights = (logits - self.reduce_max(logits.detach())[self.panel_index]).exp()
        return weights / self.reduce_sum(weights).index_select(0, self.panel_index)


class AttributeEncoder(nn.Module):
    """Maps panels to `Attributes`. Each of `window_count` attention windows selects and measures one region."""

    def __init__(self, window_count: int) -> None:
        super().__init__()
        self.measure_count = window_count * MEASURE_COUNT  # the measures are the first attributes
        self.number_count = self.measure_count + _COUNTER_COUNT
        self.reader = _RegionEncoder()
        self.preferences = nn.Parameter(torch.tensor(_WINDOW_PREFERENCES[:window_count]))
        self.attention = create_zero_linear(HIDDEN_SIZE, window_count)
        self.counted = nn.Linear(HIDDEN_SIZE, _COUNTER_COUNT)
        self.sharpness = nn.Parameter(torch.zeros(self.number_count))
        self.form_codes = nn.Linear(_SHAPE_SIZE, _CODE_COUNT)
        # Initially, consecutive sizes cycle through the codes.
        phases = (torch.arange(_SIZE_BINS)[:, None] / 1.5 - torch.arange(_CODE_COUNT)) / _CODE_COUNT
        self.size_codes = nn.Parameter(2 * torch.cos(2 * math.pi * phases))
        self.size_code_changes = create_zero_linear(HIDDEN_SIZE, _CODE_COUNT)
        self.strokes = nn.Sequential(
            nn.Linear(THUMBNAIL_SIZE**2, HIDDEN_SIZE, bias=False),
            nn.BatchNorm1d(HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(HIDDEN_SIZE, _STROKE_COUNT, bias=False),
            nn.BatchNorm1d(_STROKE_COUNT),
        )

    def _pool_numbers(self, regions: _RegionFeatures, geometry: Tensor, pool: _PanelReducer) -> tuple[Tensor, Tensor]:
        logits = 2 * regions.objectness + 3 * self.attention(regions.hidden) + geometry @ self.preferences.T
        values = torch.cat([regions.measures, regions.log_scales], 1)
        attended = pool.reduce_sum(pool.compute_softmax(logits)[..., None] * values[:, None])
        measures, log_scales = attended.split(MEASURE_COUNT, -1)
        counts = pool.reduce_sum((regions.objectness + 2 * self.counted(regions.hidden)).sigmoid())
        numbers = torch.cat([measures.flatten(1), counts], 1)
        return numbers, F.pad(log_scales.flatten(1), (0, _COUNTER_COUNT)) + self.sharpness

    def _assign_codes(self, regions: _RegionFeatures) -> Tensor:
        """Return [R, 2, _CODE_COUNT]: each region's probabilities of the shape codes and of the size codes."""
        size = _encode_two_hot(regions.measures[:, :1].detach() / _MAX_SIZE, _SIZE_BINS)
        size_logits = size @ self.size_codes + self.size_code_changes(regions.hidden)
        return (2 * torch.stack([self.form_codes(regions.shape), size_logits], 1)).softmax(-1)

    @torch.compiler.disable  # the number of regions differs in every batch
    def forward(self, panels: Tensor) -> Attributes:
        """Encode uint8 `panels` [B, P, S, S]. Regions are extracted on the host, whatever the device."""
        pixels, device = panels.flatten(0, 1).contiguous().cpu().numpy(), panels.device
        panel_index, intensity, center, extent, crop = (torch.from_numpy(x).to(device) for x in extract_regions(pixels))
        regions, pool = self.reader(intensity, center, extent, crop), _PanelReducer(panel_index, len(pixels))
        strokes = self.strokes(torch.from_numpy(compute_thumbnails(pixels)).to(device)).float()
        with torch.autocast(device.type, enabled=False):
            numbers, log_scales = self._pool_numbers(regions, torch.cat([center, extent[:, :1].log()], 1), pool)
            is_object, codes = (regions.objectness + 1).sigmoid(), self._assign_codes(regions)
            object_count = pool.reduce_sum(is_object)
            level, cell = intensity * _INTENSITY_LEVELS // (WHITE + 1), (center * _GRID_SIDE).long()
            sets = [
                pool.build_set(level, is_object, _INTENSITY_LEVELS),
                pool.build_set(level, 1 - is_object, _INTENSITY_LEVELS),
                pool.reduce_max(is_object * codes.flatten(1)),
                _encode_two_hot(object_count.detach() / (_CODE_COUNT - 1), _CODE_COUNT),
                pool.build_set(cell[:, 0] * _GRID_SIDE + cell[:, 1], is_object, _GRID_SIDE**2),
                (2 * strokes - 1).sigmoid(),
            ]
            summary = pool.reduce_sum(is_object * regions.hidden) / (object_count + 0.5)
            x_bins, y_bins = _encode_two_hot(center, _GRID_SIDE - 1).chunk(2, 1)
            occupancy = pool.reduce_sum(is_object.detach() * (x_bins[:, :, None] * y_bins[:, None]).flatten(1))
            code_counts = pool.reduce_sum(is_object.detach()[..., None] * codes)
        attributes = (numbers, log_scales, torch.cat(sets, 1), summary, occupancy, code_counts)
        return Attributes(*(tensor.unflatten(0, panels.shape[:2]) for tensor in attributes))
