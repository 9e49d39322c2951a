"""Packs and trained runs that all tests share."""

import os
from pathlib import Path

import pytest

# Set before torch is imported. Bitwise comparisons need equal thread counts, and OpenMP's threads deadlock a fork.
os.environ["OMP_NUM_THREADS"] = "1"

from pipeline.generator.problems import create_generated_source
from pipeline.pack.writer import PackOptions, write_pack
from tests.factories import pack_sources, write_pgm_directory
from tests.training_runs import NCD, QUICK, train_run


def pytest_configure(config):
    """Hide the GPU from all but `pytest -m gpu`, since the other tests and their subprocesses compare CPU runs."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def raven_pack(tmp_path_factory):
    """70 generated problems: 42 train, 14 val, 14 test, in shards of 16."""
    directory = tmp_path_factory.mktemp("raven") / "pack"
    return write_pack([create_generated_source(70, 0)], directory, PackOptions(shard_size=16, workers=1))


@pytest.fixture(scope="session")
def pgm_pack(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pgm")
    write_pgm_directory(directory / "neutral", 25)
    return pack_sources(directory / "neutral", directory / "pack")


@pytest.fixture(scope="session")
def real_data():
    if "NCD_REAL_DATA" not in os.environ:
        pytest.skip("NCD_REAL_DATA is not set to a directory of real datasets, which cannot be redistributed")
    return Path(os.environ["NCD_REAL_DATA"])


@pytest.fixture(scope="session")
def real_iraven(real_data, tmp_path_factory):
    return pack_sources(real_data / "iraven-7000.tar.xz", tmp_path_factory.mktemp("iraven") / "pack", workers=2)


@pytest.fixture(scope="session")
def reference_run(raven_pack, tmp_path_factory):
    """A run of the predictive recipe, after 30 uninterrupted steps."""
    return train_run(raven_pack, tmp_path_factory.mktemp("reference_run"), QUICK, tracker="tensorboard")


@pytest.fixture(scope="session")
def ncd_runs(raven_pack, tmp_path_factory):
    """Two single-process runs of NCD: after 3 steps, and untrained."""
    return tuple(train_run(raven_pack, tmp_path_factory.mktemp("ncd"), NCD, steps=steps) for steps in (3, 0))
