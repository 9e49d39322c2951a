import json
import multiprocessing
import os
import pickle
import resource
import shutil
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from pipeline import Loader, UserError, open_pack
from tests.commands import read_code_blocks, start_python, wait_for_exit
from tests.factories import create_panels, flip_bit, pack_sources, save_npz


def collect_indices(batches):
    return [index for batch in batches for index in batch.indices.tolist()]


def test_loader_resumes_at_every_batch_index_in_both_containers(raven_pack, tmp_path):
    options = {"batch_size": 12, "image_size": 16, "negatives": 4, "seed": 5, "augment": ["flip"]}
    zarr_pack = pack_sources(raven_pack.path, tmp_path / "zarr", container="zarr")
    with Loader(raven_pack, **options) as loader, Loader(zarr_pack, **options, threads=3) as resumed:
        expected = [loader.take() for _ in range(9)]
        for batch_index in (*range(7), 2, 0):
            resumed.tick = batch_index
            for batch in expected[batch_index : batch_index + 2]:
                assert all(map(torch.equal, resumed.take(), batch))


@pytest.mark.parametrize("consumed_count", [1, 4, 9, 10])
def test_each_loop_starts_a_new_epoch(raven_pack, consumed_count):
    reference, loader = (Loader(raven_pack, batch_size=4, image_size=8) for _ in range(2))
    for _ in range(3):
        assert collect_indices(islice(loader, consumed_count)) == collect_indices(reference)[: 4 * consumed_count]
    assert collect_indices(loader) == collect_indices(reference)


def test_loop_continues_once_from_a_restored_position(raven_pack):
    reference, loader, restored = (Loader(raven_pack, batch_size=4, image_size=8) for _ in range(3))
    epochs = [collect_indices(reference) for _ in range(3)]
    list(islice(loader, 3))
    restored.load_state_dict(loader.state_dict())
    assert collect_indices(islice(restored, 2)) == epochs[0][12:20]
    assert collect_indices(restored) == epochs[1]
    for epoch, expected in ((0, epochs[0][12:]), (2, epochs[2])):
        restored.tick = 3
        restored.sampler.set_epoch(epoch)
        assert collect_indices(restored) == expected
    with pytest.raises(UserError, match="`tick` is -1"):
        restored.tick = -1


def test_view_stays_valid_after_its_batch_is_released(raven_pack):
    with Loader(raven_pack, "all", batch_size=2) as loader:
        views = [batch.panels[1, 3:5].numpy() for batch in loader]
    assert all(np.array_equal(view, raven_pack[2 * i + 1].panels[3:5]) for i, view in enumerate(views))


def test_evaluation_loader_always_yields_the_entire_split(raven_pack):
    with Loader(raven_pack, "test", batch_size=4) as loader:
        next(iter(loader))
        for _ in range(2):
            batches = list(loader)
            assert collect_indices(batches) == raven_pack.get_split_indices("test").tolist()
    assert np.array_equal(batches[-1].panels[-1], raven_pack[int(batches[-1].indices[-1])].panels)


@pytest.mark.parametrize(
    "convert",
    [list, tuple, np.array, torch.tensor, lambda indices: np.array(indices, np.uint8), lambda _: range(5, 60, 5)],
)
def test_explicit_indices_are_loaded_in_order(raven_pack, convert):
    indices = list(range(5, 60, 5))
    assert collect_indices(Loader(raven_pack, indices=convert(indices), batch_size=8, image_size=8)) == indices


def test_indices_accept_masks_and_empty_lists_and_shuffle_only_in_training(raven_pack):
    options, mask = {"batch_size": 8, "image_size": 8}, np.arange(70) % 3 == 0
    for indices in (mask, torch.from_numpy(mask), mask.tolist()):
        assert collect_indices(Loader(raven_pack, indices=indices, **options)) == list(range(0, 70, 3))
    assert collect_indices(Loader(raven_pack, indices=[9, 2, 9], **options)) == [9, 2, 9]
    assert list(Loader(raven_pack, indices=[], **options)) == []
    shuffled = collect_indices(Loader(raven_pack, indices=range(20), training=True, **options))
    assert len(set(shuffled)) == 16 and shuffled != sorted(shuffled)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"indices": [3, 70]}, "contains 70"),
        ({"indices": [-1]}, "contains -1"),
        ({"indices": [0.5]}, "float64.*integers"),
        ({"indices": [[1, 2]]}, r"\(1, 2\).*1-D"),
        ({"indices": [True, False]}, "mask of length 2"),
        ({"indices": [0, 1] * 35}, "looks like an integer mask"),
        ({"indices": range(70), "split": "train"}, "outside `split='train'`"),
        ({"negatives": 4, "labels": True}, "invalidates the label"),
        ({"image_size": 96.0}, "`image_size` is 96.0"),
        ({"batch_size": 64}, "Lower `batch_size`"),
        ({"rank": 2, "world_size": 2}, "`rank` is 2"),
        ({"decode": "gpu"}, "requires a GPU, but the device is cpu"),
        ({"decode": "cpu"}, "must be gpu or host"),
        ({"augment": ["rotate"]}, "Choose from shuffle-candidates"),
        ({"augment": ["transpose"]}, "along rows only"),
    ],
)
def test_invalid_argument_error_names_the_argument(raven_pack, arguments, expected_message):
    with pytest.raises(UserError, match=expected_message):
        Loader(raven_pack, **{"batch_size": 2, **arguments})


@pytest.mark.parametrize("split", ["train", "test"])
def test_nested_iteration_does_not_affect_the_outer_iterator(raven_pack, split):
    reference, loader = (Loader(raven_pack, split, batch_size=4, image_size=8) for _ in range(2))
    for _ in range(2):
        batches = []
        for batch in loader:
            batches.append(batch)
            next(iter(loader))
        assert collect_indices(batches) == collect_indices(reference)


def test_batch_has_labels_only_if_requested(raven_pack):
    unlabeled = Loader(raven_pack, batch_size=4).take()
    assert len(unlabeled) == 2 and unlabeled.targets is None and unlabeled.rules is None
    batch = Loader(raven_pack, batch_size=4, labels=True).take()
    problems = [raven_pack[i] for i in batch.indices.tolist()]
    assert batch.targets.dtype == torch.int64 and batch.targets.tolist() == [problem.target for problem in problems]
    assert np.array_equal(batch.rules, [problem.rules for problem in problems])


def test_ranks_get_local_batches_and_accelerate_gathers_each_problem_once(raven_pack, tmp_path):
    gather_example = read_code_blocks("docs/loader.md", "python")[1]
    (tmp_path / "script.py").write_text(f"""
import functools, json, os, accelerate
from pipeline import Loader
def load_epoch(**options):
    return [b.indices.tolist() for b in Loader({str(raven_pack.path)!r}, batch_size=8, image_size=8, **options)]
before_init = load_epoch()
accelerator = accelerate.Accelerator(cpu=True)
rank = os.environ.pop("RANK")
epochs = [before_init, load_epoch(), load_epoch(world_size=1)]
pack, Loader = {str(raven_pack.path)!r}, functools.partial(Loader, indices=range(43))  # the last batches have 2 and 1
model = lambda panels: panels[:, 8:].float().mean((2, 3))
{gather_example}
json.dump([epochs, sorted(results)], open({str(tmp_path)!r} + "/" + rank, "w"))
""")
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    wait_for_exit(start_python(*launcher, tmp_path / "script.py", env={"GLOO_SOCKET_IFNAME": "lo"}))
    global_batches = [batch.indices.tolist() for batch in Loader(raven_pack, batch_size=8, image_size=8)]
    problems = [raven_pack[index] for index in range(43)]
    expected_results = sorted(problem.panels[8:].mean((1, 2)).argmax() == problem.target for problem in problems)
    for rank in (0, 1):
        local_batches = [batch[4 * rank : 4 * rank + 4] for batch in global_batches]
        epochs, results = json.loads((tmp_path / str(rank)).read_text())
        assert epochs == [local_batches, local_batches, global_batches]
        assert results == expected_results


class LoaderDataset(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def test_loader_rejects_dataloader_worker_and_resumes_after_fork_or_pickle(raven_pack):
    with Loader(raven_pack, batch_size=4, image_size=8) as loader:
        loader.take()
        with pytest.raises(UserError, match="pass the pack to the DataLoader"):
            next(iter(DataLoader(LoaderDataset(loader), batch_size=None, num_workers=1)))
        fork_context = multiprocessing.get_context("fork")
        results = fork_context.Queue()
        fork_context.Process(target=lambda: results.put(collect_indices(loader))).start()
        assert results.get(timeout=30) == collect_indices(pickle.loads(pickle.dumps(loader))) == collect_indices(loader)


def test_pack_works_as_dataloader_dataset(raven_pack, tmp_path):
    indices = raven_pack.select("test")
    (batch,) = DataLoader(Subset(raven_pack, indices), batch_size=14, num_workers=1)
    assert batch.target.tolist() == raven_pack.targets[indices].tolist() and set(batch.split) == {"test"}
    problem = raven_pack[batch.key[5]]
    assert np.array_equal(batch.panels[5], problem.panels) and np.array_equal(batch.rules[5], problem.rules)
    unlabeled_pack = pack_sources(
        save_npz(tmp_path / "RAVEN_0_train.npz", {"image": create_panels(0)}), tmp_path / "pack"
    )
    assert next(iter(DataLoader(unlabeled_pack))).target.tolist() == [-1]
    with pytest.raises(UserError, match="no problem with key nonesuch"):
        raven_pack["nonesuch"]


def test_slow_storage_is_prefetched_in_parallel_with_identical_batches(raven_pack, monkeypatch):
    options = {"batch_size": 14, "image_size": 8}
    expected, reader_threads, preadv = list(Loader(raven_pack, **options)), [], os.preadv

    def read_with_delay(*arguments):
        time.sleep(0.002)
        reader_threads.append(threading.current_thread())
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", read_with_delay)
    with Loader(raven_pack, **options) as loader:
        batches = [loader.take()]
        deadline = time.monotonic() + 30
        while len(reader_threads) < 5 * 14:  # the first batch and four prefetched batches
            assert time.monotonic() < deadline
            time.sleep(0.01)
        batches += [loader.take(), loader.take()]
    assert all(torch.equal(a.panels, b.panels) for a, b in zip(batches, expected, strict=True))
    assert threading.main_thread() not in reader_threads and len(set(reader_threads)) > 2


def test_corrupt_record_fails_only_its_batch(raven_pack, tmp_path):
    pack_copy, record = shutil.copytree(raven_pack.path, tmp_path / "pack"), raven_pack.get_column("records")[13]
    shard, offset = pack_copy / raven_pack.manifest.shards[record["shard"]].path, int(record["offset"]) + 50
    flip_bit(shard, offset)
    with Loader(pack_copy, "all", batch_size=4, image_size=8) as loader:
        assert collect_indices(loader.take() for _ in range(3)) == list(range(12))
        with pytest.raises(UserError, match=raven_pack.get_key(13)):
            loader.take()
        flip_bit(shard, offset)
        assert loader.take().indices.tolist() == [12, 13, 14, 15]


@pytest.mark.parametrize(
    "corrupt_file",
    [lambda path: flip_bit(path, 600), lambda path: path.write_bytes(path.read_bytes()[:9000]), Path.unlink],
)
def test_corrupt_or_missing_shard_error_names_the_shard(raven_pack, tmp_path, corrupt_file):
    pack_copy = shutil.copytree(raven_pack.path, tmp_path / "pack")
    corrupt_file(pack_copy / "train-000001.tar")
    with pytest.raises(UserError, match=r"train-000001\.tar"), Loader(pack_copy, batch_size=2, image_size=16) as loader:
        list(loader)


def test_shard_count_may_exceed_open_file_limit(raven_pack, tmp_path):
    path = pack_sources(raven_pack.path, tmp_path / "pack", shard_size=1).path
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 62, limits[1]))
    try:
        with Loader(open_pack(path), "all", batch_size=70, image_size=16) as loader:
            assert len(loader.take().panels) == 70
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
