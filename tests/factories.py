"""Factories for synthetic test data in the file formats of the published datasets."""

import io
import tarfile
import zipfile
from pathlib import Path

import numpy as np

from pipeline.generator.problems import generate
from pipeline.pack.writer import PackOptions, write_pack
from pipeline.sources.decode import SourceDefaults
from pipeline.sources.discovery import open_source

SPLIT_CYCLE = ("train", "train", "train", "val", "test")


def create_panels(seed, panel_size=160):
    """Return uint8 [16, P, P]: random 8x8 blocks, with a random diagonal that exposes resize offsets."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(256, size=(16, panel_size // 8, panel_size // 8), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    pixels[:, np.arange(panel_size), np.arange(panel_size)] = rng.integers(256, size=(16, panel_size))
    return pixels


def create_pgm_arrays(seed):
    rules = np.zeros((4, 12), np.int64)
    for row in range(1 + seed % 2):
        rules[row, [row, 2 + seed % 5, 7 + seed % 3]] = 1
    return {
        "image": create_panels(seed).astype(np.int64).reshape(160, 160, 16),
        "relation_structure_encoded": rules,
        "meta_target": rules.max(0),
        "relation_structure": np.array([[b"shape", b"size", b"OR"]]),
        "target": np.int64(seed % 8),
    }


def create_raven_arrays(seed):
    problem = generate(1, seed)
    return {"image": problem.panels, "target": problem.target, "predict": problem.target, "meta_matrix": problem.rules}


def save_npz(path, arrays, compressed=True):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        (np.savez_compressed if compressed else np.savez)(file, **arrays)
    return path


def write_pgm_directory(directory, count, regime="neutral"):
    return [
        save_npz(directory / f"PGM_{regime}_{SPLIT_CYCLE[i % 5]}_{i}.npz", create_pgm_arrays(i)) for i in range(count)
    ]


def write_raven_directory(directory, count):
    return [
        save_npz(directory / f"{generate(1, i).key}.npz", create_raven_arrays(i), compressed=False)
        for i in range(count)
    ]


def write_parquet_directory(directory, pack):
    """Write the problems of `pack` to `directory`, in the layout of the Hugging Face datasets."""
    import datasets
    from PIL import Image

    family = pack.manifest.family
    rules_column, shape = ("relation_structure_encoded", (4, 12)) if family == "pgm" else ("meta_matrix", (8, 9))
    image_list_feature = datasets.List(datasets.Image())
    columns = {
        "target": datasets.Value("uint8"),
        "id": datasets.Value("int32"),
        rules_column: datasets.Array2D(shape, "uint8"),
    }
    files = {}
    for problem in pack:
        images = [Image.fromarray(panel) for panel in problem.panels]
        problem_id = next(int(token) for token in problem.key.split("_") if token.isdigit())
        row = {
            "panels": images[:8],
            "choices": images[8:],
            "target": problem.target,
            "id": problem_id,
            rules_column: problem.rules,
        }
        split = problem.split.replace("val", "validation")
        subdirectory = "data" if family == "pgm" else problem.group
        files.setdefault(f"{subdirectory}/{split}-00000-of-00001-ab.parquet", []).append(row)
    for name, rows in files.items():
        features = datasets.Features({"panels": image_list_feature, "choices": image_list_feature, **columns})
        datasets.Dataset.from_list(rows, features).to_parquet(directory / name)
    return [directory / name for name in files]


def write_archive(path, files):
    """Write `files`, a mapping from member name to bytes, to the zip or tar archive `path`."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    modes = {".tar": "w", ".xz": "w:xz", ".zst": "w:zst", ".tzst": "w:zst"}
    with tarfile.open(path, modes.get(path.suffix, "w:gz")) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def read_directory(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in sorted(directory.rglob("*")) if path.is_file()
    }


def pack_sources(sources, output_directory, **options):
    options = PackOptions(**{"workers": 1, **options})
    sources = sources if isinstance(sources, list) else [sources]
    defaults = SourceDefaults(options.family, options.split)
    return write_pack([open_source(path, defaults, options.exclude) for path in sources], output_directory, options)


def flip_bit(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)
