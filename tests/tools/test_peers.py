"""Tests of the adapters for third-party loaders."""

import multiprocessing
from contextlib import closing
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from pipeline import UserError
from tests.factories import create_panels, write_pgm_directory
from tools.benchmark.peers import PEERS, LoaderConfig

PROBLEM_COUNT = 12


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_pgm_directory(tmp_path_factory.mktemp("neutral"), PROBLEM_COUNT)


@pytest.fixture(params=PEERS, ids=lambda peer: peer.name)
def peer(request):
    if not request.param.is_installed:
        pytest.skip(f"{request.param.package} is not installed; it comes with the `peers` dependency group")
    return request.param


def resize_panels(pixels, size, smooth):
    if smooth:
        return np.stack([cv2.resize(panel, (size, size), interpolation=cv2.INTER_AREA) for panel in pixels])
    indices = np.arange(size) * 160 // size
    return pixels[:, indices][:, :, indices]


def list_shared_memory():
    return set(Path("/dev/shm").glob("[0-9]*_*"))


@pytest.mark.parametrize(
    ("size", "smooth", "worker_count"), [(96, False, 0), (256, False, 1), (80, False, 0), (80, True, 0)]
)
def test_peer_yields_all_problems_shuffled_with_expected_pixels(peer, files, tmp_path, size, smooth, worker_count):
    index_by_pixels = {
        resize_panels(create_panels(index), size, smooth).tobytes(): index for index in range(PROBLEM_COUNT)
    }
    config = LoaderConfig(size, 8, worker_count, smooth)
    peer.write_dataset(files, tmp_path, config)
    children, memory = multiprocessing.active_children(), list_shared_memory()
    order = []
    with closing(peer.load_batches(tmp_path, config)) as batches:
        for batch in islice(batches, 30):
            assert (batch.shape, batch.dtype) == ((8, 16, size, size), torch.uint8)
            order += [index_by_pixels[problem.numpy().tobytes()] for problem in batch]
    assert set(order) == set(range(PROBLEM_COUNT))
    first_epoch, second_epoch = order[:PROBLEM_COUNT], order[PROBLEM_COUNT : 2 * PROBLEM_COUNT]
    assert first_epoch != sorted(first_epoch) and first_epoch != second_epoch
    assert (multiprocessing.active_children(), list_shared_memory()) == (children, memory)


def test_load_batches_rejects_dataset_resized_with_other_filter(tmp_path):
    (tmp_path / "96px-nearest").mkdir()
    with pytest.raises(UserError, match="96px-smooth does not exist"):
        PEERS[-1].load_batches(tmp_path, LoaderConfig(image_size=96, batch_size=8, smooth=True))
