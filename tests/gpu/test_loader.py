"""GPU batches against CPU batches. `make gpu-check` runs these tests."""

import pytest
import torch

from pipeline import Loader
from pipeline.families import AUGMENTATIONS
from tests.gpu import GPU_MARKS

pytestmark = GPU_MARKS


@pytest.mark.parametrize("decode", ["gpu", "host"])
@pytest.mark.parametrize(
    ("split", "size", "negatives", "smooth"),
    [
        ("train", 96, 4, False),
        ("train", 256, 8, False),
        ("test", 160, 0, False),
        ("test", 48, 0, False),
        ("val", 80, 0, True),
        ("val", 700, 0, False),
    ],
)
def test_gpu_batches_match_cpu_and_stay_valid(pgm_pack, split, size, negatives, smooth, decode):
    options = {"batch_size": 4, "image_size": size, "negatives": negatives, "smooth": smooth}
    with (
        Loader(pgm_pack, split, device="cuda", decode=decode, **options) as gpu,
        Loader(pgm_pack, split, device="cpu", **options) as cpu,
    ):
        pairs = list(zip([*gpu, *gpu], [*cpu, *cpu], strict=True))
    for actual, expected in pairs:
        assert actual.panels.is_cuda and torch.equal(actual.indices, expected.indices)
        assert (actual.panels.cpu().int() - expected.panels.int()).abs().max() <= 2 * smooth


def test_gpu_labels_and_augmentation_match_cpu(pgm_pack):
    options = {"batch_size": 4, "image_size": 80, "labels": True, "augment": AUGMENTATIONS}
    with Loader(pgm_pack, device="cuda", **options) as gpu, Loader(pgm_pack, device="cpu", **options) as cpu:
        for actual, expected in zip(gpu, cpu, strict=True):
            assert actual.panels.is_cuda and actual.targets.is_cuda and actual.rules.is_cuda
            assert all(torch.equal(a.cpu(), b) for a, b in zip(actual, expected, strict=True))
