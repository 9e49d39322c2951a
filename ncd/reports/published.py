"""Published accuracies in percent, quoted from their authors. None of them was measured here."""

import re
from typing import NamedTuple

from ncd.runs.schema import DatasetInfo, RunResult
from pipeline.families import FAMILIES, GENERATORS, RAVEN

DATASETS = ("RAVEN", "I-RAVEN", "RAVEN-FAIR", "PGM neutral", "PGM interpolation", "PGM extrapolation")


class Method(NamedTuple):
    name: str
    uses_labels: bool
    figures: dict[str, float]  # accuracy by dataset


def _create_method(name: str, *accuracies: float | None, uses_labels: bool = False) -> Method:
    pairs = zip(DATASETS, accuracies, strict=True)
    return Method(name, uses_labels, {dataset: accuracy for dataset, accuracy in pairs if accuracy is not None})


# Sources: Tables I-III of the NCD paper, Barrett et al.'s paper for WReN, and the other methods' repositories.
NCD = _create_method("NCD (Zhuo et al. 2021)", 36.99, 48.22, None, 47.62, 47.0, 24.9)
METHODS = (
    NCD,
    _create_method("PRD (Kiat et al.)", 37.9, 55.9, None, None, None, None),
    _create_method("SSPredRNet (2025)", 57.1, 62.3, 66.5, 64.9, 51.8, 17.0),
    _create_method("SSLvMB (Yang et al. 2026)", 83.8, 89.7, 91.3, 64.4, 62.1, 15.6),  # the mean of three seeds
    _create_method("WReN (Barrett et al. 2018)", None, None, None, 62.6, 64.4, 17.2, uses_labels=True),
    _create_method("PredRNet", 96.7, 97.2, 97.9, 99.1, 75.3, 22.9, uses_labels=True),
)

NCD_BY_CONFIGURATION = {  # Table II
    "RAVEN": dict(zip(RAVEN.groups.values(), (45.45, 35.50, 39.50, 34.85, 33.40, 40.25, 30.00), strict=True)),
    "I-RAVEN": dict(zip(RAVEN.groups.values(), (60.00, 31.20, 29.95, 58.90, 57.15, 62.35, 39.00), strict=True)),
}
NCD_ABLATIONS = {  # Table IV, without the full method
    "PGM neutral": {"NCD#": 11.95, "NCD-(NA+D)": 35.78, "NCD-NA": 38.81, "NCD-D": 45.69},
    "RAVEN": {"NCD#": 5.18, "NCD-(NA+D)": 30.76, "NCD-NA": 34.48, "NCD-D": 32.37},
    "I-RAVEN": {"NCD#": 13.66, "NCD-(NA+D)": 45.57, "NCD-NA": 46.64, "NCD-D": 46.67},
}


def _normalize_name(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def find_published_dataset(info: DatasetInfo) -> str:
    """Return the published dataset that `info` describes or imitates, or "" if none, as for an unnamed RAVEN pack."""
    family = FAMILIES[info.family]
    if not family.mixes_groups:
        name = f"{family.title} {info.regime}"
    else:
        name = GENERATORS[info.generator].dataset_title if info.generator else info.dataset
    return next((dataset for dataset in DATASETS if _normalize_name(dataset) == _normalize_name(name)), "")


def find_comparable_dataset(result: RunResult) -> str:
    """Return the published dataset of `result`, or "" unless it covers a complete test split of the training regime."""
    is_same_regime = result.regime == result.trained_on.regime  # a regime defines what training holds out
    return find_published_dataset(result) if result.split == "test" and not result.selection and is_same_regime else ""
