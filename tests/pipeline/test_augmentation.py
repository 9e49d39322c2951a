import numpy as np
import pytest
import torch

from pipeline import Loader, UserError
from tests.factories import create_panels, pack_sources, save_npz

IDENTITY, SWAPPED, TRANSPOSED = (0, 1, 2, 3, 4, 5, 6, 7), (3, 4, 5, 0, 1, 2, 6, 7), (0, 3, 6, 1, 4, 7, 2, 5)
FLIP_AXES = (), (1,), (2,), (1, 2)


def iter_augmented_problems(pack, names, epochs=4):
    """Yield each loaded problem, its flipped axes, and the stored index of each of its output panels."""
    with Loader(pack, batch_size=5, labels=True, augment=names) as loader:
        for batch in (batch for _ in range(epochs) for batch in loader):
            for index, pixels, target in zip(batch.indices.tolist(), batch.panels.numpy(), batch.targets, strict=True):
                problem = pack[index]
                panel_indices = {panel.tobytes(): panel_index for panel_index, panel in enumerate(problem.panels)}
                (axes,) = (axes for axes in FLIP_AXES if np.flip(pixels, axes)[0].tobytes() in panel_indices)
                sources = tuple(panel_indices[panel.tobytes()] for panel in np.flip(pixels, axes))
                assert sources[8 + target] == 8 + problem.target and sorted(sources[8:]) == list(range(8, 16))
                yield problem, axes, sources


@pytest.mark.parametrize(
    ("name", "flip_count", "expected_contexts", "shuffles"),
    [
        ("shuffle-candidates", 1, {IDENTITY}, True),
        ("flip", 4, {IDENTITY}, False),
        ("swap-rows", 1, {IDENTITY, SWAPPED}, False),
        ("transpose", 1, {IDENTITY, TRANSPOSED}, False),
    ],
)
def test_augmentation_applies_only_its_transform_and_remaps_the_target(
    pgm_pack, name, flip_count, expected_contexts, shuffles
):
    _, axes, sources = zip(*iter_augmented_problems(pgm_pack, [name]), strict=True)
    assert len(set(axes)) == flip_count and {order[:8] for order in sources} == expected_contexts
    assert len({order[8:] for order in sources}) == (60 if shuffles else 1)


def test_swap_rows_skips_problems_with_a_progression(pgm_pack):
    samples = list(iter_augmented_problems(pgm_pack, ["swap-rows", "transpose", "flip", "shuffle-candidates"]))
    assert {sources[:8] for problem, _, sources in samples if problem.rules[:, 7].any()} == {IDENTITY, TRANSPOSED}
    assert len({sources[:8] for problem, _, sources in samples if not problem.rules[:, 7].any()}) == 4
    with pytest.raises(UserError, match="progression"):
        Loader(pgm_pack, batch_size=4, augment=["swap-rows"])


def test_augmentation_is_independent_of_world_size(raven_pack):
    options = {"batch_size": 12, "image_size": 16, "labels": True, "seed": 3}
    options["augment"] = ["flip", "swap-rows", "shuffle-candidates"]
    single_loader = Loader(raven_pack, **options)
    rank_loaders = [Loader(raven_pack, **options, rank=rank, world_size=3, accumulate=2) for rank in range(3)]
    for _ in range(5):
        microbatches = [loader.take() for _ in range(2) for loader in rank_loaders]
        assert all(map(torch.equal, single_loader.take(), map(torch.cat, zip(*microbatches, strict=True))))


def test_shuffle_preserves_missing_target(tmp_path):
    unlabeled_pack = pack_sources(
        save_npz(tmp_path / "RAVEN_0_train.npz", {"image": create_panels(0)}), tmp_path / "pack"
    )
    batch = Loader(unlabeled_pack, batch_size=1, labels=True, augment=["shuffle-candidates"]).take()
    assert batch.targets.tolist() == [-1]
