"""Host transforms against their formulas, and DALI operators against the host transforms."""

import cv2
import lz4.block
import numpy as np
import pytest
import torch

from pipeline import Loader, UserError
from pipeline.backends import DaliBackend
from pipeline.dali_graph import build_dali_pipeline, get_inflate_inputs
from pipeline.transforms import Transform, resize_panels


def create_random_pixels(panel_size, count=1):
    return np.random.default_rng(0).integers(256, size=(count, 16, panel_size, panel_size), dtype=np.uint8)


def transform_with_dali(pixels, transform):
    return build_dali_pipeline(lambda: [pixels], transform, len(pixels), depth=1).run()[0].as_array()


class CpuDaliLoader(Loader):
    """Runs the GPU code path on the CPU, except for the inflate operator."""

    def _create_backend(self):
        return DaliBackend(self.create_reader(), self.transform, threads=1, gpu_index=None)


@pytest.mark.parametrize("panel_size", [160, 80, 33])
def test_nearest_resize_matches_floor_index_formula(panel_size):
    pixels = create_random_pixels(panel_size)
    for size in (1, *range(16, 320, 7), 48, 80, 96, 104, 160, 196, 256, *range(668, 1025, 89)):
        index = np.arange(size) * panel_size // size
        assert np.array_equal(resize_panels(pixels, size), pixels[:, :, index][..., index]), size
    for size in (96, 256):
        expected = cv2.resize(pixels[0, 3], (size, size), interpolation=cv2.INTER_NEAREST)
        assert np.array_equal(resize_panels(pixels, size)[0, 3], expected)


@pytest.mark.parametrize("panel_size", [160, 80])
def test_dali_resize_matches_host(panel_size):
    pixels = create_random_pixels(panel_size)
    for size in (*range(16, 320, 23), 48, 96, 104, 160, 196, 224, 256, 512):
        actual = transform_with_dali(pixels, Transform(panel_size, size))
        assert np.array_equal(actual, resize_panels(pixels, size)), size
        actual = transform_with_dali(pixels, Transform(panel_size, size, smooth=True)).astype(int)
        errors = actual - resize_panels(pixels, size, smooth=True)
        assert np.abs(errors).max() <= 1 and np.abs(errors).mean() < 0.05, size


def test_smooth_resize_preserves_thin_line_that_nearest_drops():
    pixels = np.zeros((1, 16, 160, 160), np.uint8)
    pixels[..., 81] = 255
    assert resize_panels(pixels, 40).max() == 0 and resize_panels(pixels, 40, smooth=True).max() > 30


@pytest.mark.parametrize("loader_class", [Loader, CpuDaliLoader])
@pytest.mark.parametrize(("negatives", "size"), [(0, 80), (1, 80), (4, 96), (8, 80), (4, 160), (4, 256)])
def test_negatives_come_from_paired_problem_and_batches_stay_valid(pgm_pack, loader_class, negatives, size):
    index = np.arange(size) * 160 // size
    with loader_class(pgm_pack, batch_size=4, image_size=size, negatives=negatives) as loader:
        batches = [*loader, *loader]
    assert len(batches) == 6
    for batch in batches:
        resized = np.stack([pgm_pack[i].panels[:, index][..., index] for i in batch.indices.tolist()])
        expected = np.concatenate([resized[:, : 16 - negatives], resized[[1, 0, 3, 2], 16 - negatives :]], axis=1)
        assert batch.panels.dtype == torch.uint8 and np.array_equal(batch.panels, expected)
        assert {pgm_pack[i].split for i in batch.indices.tolist()} == {"train"}


def test_dali_backend_supports_seeking_and_short_or_empty_batches(raven_pack):
    options = {"indices": range(13), "batch_size": 4, "image_size": 16}
    for rank_options in ({}, {"rank": 3, "world_size": 4}):
        with (
            Loader(raven_pack, **options, **rank_options) as host,
            CpuDaliLoader(raven_pack, **options, **rank_options) as dali,
        ):
            for host.tick in (3, 0, 1, 2, 3, 4, 1, 7):
                dali.tick = host.tick
                assert all(map(torch.equal, dali.take(), host.take()))


def test_first_batch_verification_detects_one_wrong_pixel(raven_pack, monkeypatch):
    run_pipeline = DaliBackend._run_pipeline

    def run_with_flipped_bit(backend):
        batch = run_pipeline(backend)
        batch[3, 15, 5, 5] ^= 1
        return batch

    monkeypatch.setattr(DaliBackend, "_run_pipeline", run_with_flipped_bit)
    with CpuDaliLoader(raven_pack, batch_size=4, image_size=32, negatives=4) as loader:
        for _ in range(2):
            with pytest.raises(UserError, match=r"GPU and host decoding .* differ by up to 1 .*decode='host'"):
                loader.take()


def test_dali_error_suggests_host_decoding(raven_pack, monkeypatch):
    """No GPU is visible to this test, so DALI's initialization fails without a mock."""
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    with Loader(raven_pack, batch_size=4, decode="host") as loader:
        loader.decoder_gpu_index = 0
        with pytest.raises(UserError, match=r"(?s)DALI cannot decode on this GPU .*decode='host'"):
            loader.take()


def test_gpu_pipeline_serializes_and_receives_raw_lz4_blocks(raven_pack):
    serialized = build_dali_pipeline(list, Transform(160, 96, 4), 8, inflate=True).serialize()
    assert all(name in serialized for name in (b"Inflate", b"Resize", b"PermuteBatch", b"Cat"))
    data, offsets, sizes = get_inflate_inputs(raven_pack.read_records(np.array([3, 9])))
    assert offsets.dtype == sizes.dtype == np.int32
    blocks = [data[1][offset : offset + size] for offset, size in zip(offsets[1], sizes[1], strict=True)]
    pixels = b"".join(lz4.block.decompress(block, uncompressed_size=25600) for block in blocks)
    assert pixels == raven_pack[9].panels.tobytes()
