"""Region extraction and the learned rules, against reference implementations."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy import ndimage

from ncd.models.regions.extraction import CROP_SIZE, compute_thumbnails, extract_regions
from ncd.models.regions.rules import NumberRules, SetRules, marginalize_rules
from tests.models.inputs import generate_panels


def extract_reference_regions(panel):
    """Yield each region's intensity, center, distance to its farthest pixel, and area."""
    blocks = np.lib.stride_tricks.sliding_window_view(panel, (2, 2))
    labels, count = ndimage.label(blocks.min((2, 3)) == blocks.max((2, 3)), np.ones((3, 3)))
    for label in range(1, count + 1):
        y, x = np.nonzero(labels == label)
        (intensity,) = set(panel[y, x])
        is_background = intensity > 250 and not {0, len(labels) - 1}.isdisjoint([*x, *y])
        if len(x) >= 4 and not is_background:
            yield intensity, x.mean() + 1, y.mean() + 1, np.hypot(x - x.mean(), y - y.mean()).max() + 1, len(x)


@pytest.mark.parametrize(("dataset", "side"), [("iraven", 160), ("pgm", 160), ("pgm", 99)])
def test_regions_match_reference(dataset, side):
    panels = np.ascontiguousarray(generate_panels(dataset, [2, 6, 13])[:, 2:, -side:, -side:].flatten(0, 1).numpy())
    regions = extract_regions(panels)
    rows = np.column_stack([regions.intensity, regions.center * side, regions.extent * side]) ** [1, 1, 1, 1, 2]
    for index, panel in enumerate(panels):
        actual = rows[regions.panel_index == index]
        expected = np.array(list(extract_reference_regions(panel))).reshape(-1, 5)
        assert len(actual) == len(expected)
        assert all(np.isclose(actual, row, atol=1e-2).all(1).any() for row in expected)


def test_crop_contains_mask_and_outline_and_is_invariant_to_intensity_and_position():
    panels = np.full((2, 64, 64), 255, np.uint8)
    for panel, (intensity, top, left) in zip(panels, [(200, 5, 8), (60, 30, 20)], strict=True):
        panel[top : top + 14, left : left + 26] = 0
        panel[top + 1 : top + 13, left + 1 : left + 25] = intensity
    first, second = extract_regions(panels).crop.reshape(2, 2, CROP_SIZE, CROP_SIZE)
    mask, darkening = first
    assert np.array_equal(first, second)
    assert mask[5:9, 2:12].all() and mask.sum() == 40  # 11 by 23 uniform pixels, sampled every 2.2 pixels
    assert darkening.any() and not (mask * darkening).any()
    assert compute_thumbnails(panels).mean(1) == pytest.approx([14 * 26 / 64**2] * 2, abs=1e-3)


def test_extraction_retains_largest_64_regions_per_panel():
    tiles = np.arange(1600).reshape(40, 40).repeat(4, 0).repeat(4, 1).astype(np.uint8) % 250
    tiles[100:, 100:] = 250
    regions = extract_regions(np.stack([tiles, np.full_like(tiles, 254), tiles]))
    assert np.bincount(regions.panel_index).tolist() == [64, 0, 64] and (regions.intensity == 250).sum() == 2


def randomize_parameters(module):
    generator = torch.Generator().manual_seed(0)
    for parameter in module.double().parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator, dtype=torch.double) / 2
    return module.requires_grad_(False), generator


def test_number_rules_score_squared_errors_of_equations():
    rules, generator = randomize_parameters(NumberRules(2))
    context, keys = (10 + torch.randn(3, count, 2, generator=generator, dtype=torch.double) for count in (5, 4))
    actual = rules(context, keys)
    equations = (rules.coefficients - 0.9 * rules.coefficients.mean(-1, keepdim=True)) * rules.strictness.exp()
    for task, number, key in product(range(3), range(2), range(4)):
        values = torch.cat([context[task, :, number], keys[task, [key], number]])
        expected = rules.prior[number] + 2 * rules.shared_prior - (equations @ values).square().sum(-1)
        torch.testing.assert_close(actual[task, number, key], expected)
    torch.testing.assert_close(marginalize_rules(actual), actual.logsumexp(-1))


def test_set_rules_score_table_entries_and_transitions():
    rules, generator = randomize_parameters(SetRules((3, 7)))
    panels = (torch.rand(6, 6, 10, generator=generator) < 0.3).double()
    actual = rules(panels[:, :5], panels[:, 5:])
    for task in range(6):
        for index, sets in enumerate(panels[task].split([3, 7], 1)):
            patterns = [sum(int(bit) << i for i, bit in enumerate(element)) for element in sets.T]
            tables = sum(
                (rules.tables[pattern % 32, pattern // 32] for pattern in patterns if pattern), torch.zeros(16)
            )
            transitions = sum(
                2 * torch.einsum("i,imj,j->m", sets[a], rules.moves[index], sets[b])
                - rules.move_costs[index] * (sets[a] + sets[b]).sum()
                for a, b in ((0, 1), (1, 2), (3, 4), (4, 5))
            )
            torch.testing.assert_close(actual[task, index, 0], torch.cat([tables, transitions]) + rules.prior[index])
