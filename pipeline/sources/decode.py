"""Conversion of a file's named arrays to a `Problem`, with the validation that keeps packing lossless."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InvalidProblemError, UserError
from pipeline.families import FAMILIES, GENERATORS, RAVEN, get_v1_generator_name
from pipeline.problem import CANDIDATES, PANELS, Pixels, Problem
from pipeline.sources.filenames import make_key, parse_filename
from pipeline.sources.layout_detection import Layout, to_panels_first

Arrays = Mapping[str, NDArray[Any]]

FAMILY_BY_COLUMN_COUNT = {len(family.rule_columns): name for name, family in FAMILIES.items()}
_MAX_RULE_COUNT = 16
_MIN_LABEL_COUNT = 120  # this many uniform labels contain no 0 with a probability of about 1e-7
_ONE_BASED_HINT = "If labels are 1-based, excluding files does not fix the others: subtract 1 from every file's label"
_SCENE_TREES = (
    "Singleton Grid Center_Single / /",
    "Singleton Grid Distribute_Four / /",
    "Singleton Grid Distribute_Nine / /",
    "Left_Right Left Left_Center_Single / / Right Right_Center_Single / /",
    "Up_Down Up Up_Center_Single / / Down Down_Center_Single / /",
    "Out_In Out Out_Center_Single / / In In_Center_Single / /",
    "Out_In Out Out_Center_Single / / In In_Distribute_Four / /",
)
_STRUCTURES = {name: f"Scene {tree} / /".split() for name, tree in zip(RAVEN.groups, _SCENE_TREES, strict=True)}
_META_STRUCTURE_NODES = (
    *("Singleton", "Left_Right", "Up_Down", "Out_In", "Left", "Right", "Up", "Down", "Out", "In", "Grid"),
    *("Center_Single", "Distribute_Four", "Distribute_Nine", "Left_Center_Single", "Right_Center_Single"),
    *("Up_Center_Single", "Down_Center_Single", "Out_Center_Single", "In_Center_Single", "In_Distribute_Four"),
)


class SourceDefaults(NamedTuple):
    """Fallback values for a source's files: `family` and `split` from the user, `layout` from its first files."""

    family: str = ""
    split: str = ""
    layout: Layout | None = None


class PixelRangeError(InvalidProblemError):
    """Pixels have no exact uint8 form. The message recommends a conversion instead of skipping the file."""


class LabelRangeError(InvalidProblemError):
    """A label is 8, so either one file is corrupt or all labels are 1-based. The message includes the fix."""


def _create_pixel_error(image: NDArray[Any]) -> InvalidProblemError:
    if not np.isfinite(image).all():
        return InvalidProblemError("array 'image' contains NaN or infinite pixels")
    low, high = float(image.min()), float(image.max())
    if low >= 0 and high <= 1:
        conversion = "(image * 255).round().astype('uint8')"
    elif low >= 0 and high < 255.5:
        conversion = "image.round().astype('uint8')"
    else:
        conversion = "its scaling inverted, as uint8"
    return PixelRangeError(
        f"array 'image' (range {low:.4g} to {high:.4g}) cannot be packed losslessly: expected integers from 0 to 255 "
        f"or exact multiples of 1/255. Pack the original files, or save each image again with {conversion}"
    )


def _convert_float_pixels(image: NDArray[Any]) -> Pixels:
    with np.errstate(invalid="ignore"):
        if image.max() > 1:
            pixels = image.astype(np.uint8)
            is_exact = np.array_equal(pixels, image)
        else:  # 1 is white, even if the image contains only 0 and 1
            scaled = image.astype(np.float32) * 255
            pixels = np.rint(scaled).astype(np.uint8)
            # The division by 255 was rounded, possibly in float32 before a cast to a wider dtype.
            precision = float(max(np.finfo(image.dtype).eps, 4 * np.finfo(np.float32).eps))
            is_exact = bool(np.abs(scaled - pixels).max() <= 255 * precision / 2)
    if not is_exact:
        raise _create_pixel_error(image)
    return pixels


def _convert_to_uint8(image: NDArray[Any]) -> Pixels:
    if image.dtype == np.uint8:
        return image
    if image.dtype.kind == "f":
        return _convert_float_pixels(image)
    if image.dtype.kind not in "iu":
        raise InvalidProblemError(f"array 'image' has dtype {image.dtype}, expected an integer or float dtype")
    unsigned = image.view(image.dtype.str.replace("i", "u"))  # negative values wrap, so one pass checks both bounds
    if int(unsigned.max()) > min(255, np.iinfo(image.dtype).max):
        raise _create_pixel_error(image)
    return image.astype(np.uint8)


def read_pixels(arrays: Arrays) -> Pixels:
    """Return the image in `arrays` as uint8, in its stored shape: `[16, S, S]` or `[S, S, 16]`."""
    if "image" not in arrays:
        raise InvalidProblemError(f"not a problem file: no 'image' array (arrays: {', '.join(arrays) or 'none'})")
    image = arrays["image"]
    if image.shape in ((160, 160, 9), (9, 160, 160)):
        raise InvalidProblemError("array 'image' has 9 panels, as in DeepMind's visual analogies (VAP), expected 16")
    shape = tuple(length for length in image.shape if length != 1)
    side = shape[1] if len(shape) == 3 else 0
    if side < 8 or shape not in ((PANELS, side, side), (side, side, PANELS)):
        raise InvalidProblemError(f"not a problem file: 'image' has shape {image.shape}, expected 16 square panels")
    return np.ascontiguousarray(_convert_to_uint8(image)).reshape(shape)


def read_panels(arrays: Arrays, layout: Layout | None = None) -> Pixels:
    """Return the image in `arrays` as `[16, S, S]`. If `layout` is None, detect it from this image alone."""
    return to_panels_first(read_pixels(arrays), layout)


def read_target(arrays: Arrays) -> int | None:
    """Return the 0-based label in `arrays`, or None if there is none."""
    name = next((name for name in ("target", "targ", "predict") if name in arrays), None)
    if name is None:
        return None
    label = arrays[name]
    is_number = label.size == 1 and label.dtype.kind in "iuf"
    if is_number and label.item() == CANDIDATES:
        raise LabelRangeError(f"label '{name}' is 8, expected an integer from 0 to 7. {_ONE_BASED_HINT}")
    if not is_number or label.item() not in range(CANDIDATES):
        raise InvalidProblemError(f"label '{name}' is {label.ravel()[:8].tolist()}, expected one integer from 0 to 7")
    return int(label.item())


def validate_zero_based_labels(counts: Counter[int], source: str) -> None:
    """Raise `UserError` if `counts`, the label histogram of `source` including skipped 8s, suggests 1-based labels."""
    nonzero_counts = [counts[label] for label in range(1, CANDIDATES)]
    were_eights_removed = all(nonzero_counts) and sum(nonzero_counts) >= _MIN_LABEL_COUNT
    if not counts[0] and any(nonzero_counts) and (counts[CANDIDATES] or were_eights_removed):
        max_label = CANDIDATES if counts[CANDIDATES] else CANDIDATES - 1
        raise UserError(f"The labels in {source} have a maximum of {max_label} and include no 0. {_ONE_BASED_HINT}.")


def read_rules(arrays: Arrays) -> NDArray[np.uint8] | None:
    """Return the binary rule matrix in `arrays`, or None if it is absent or all zero."""
    name = next((name for name in ("relation_structure_encoded", "meta_matrix") if name in arrays), None)
    if name is None:
        return None
    rules = arrays[name]
    if rules.ndim != 2 or rules.shape[1] not in FAMILY_BY_COLUMN_COUNT or len(rules) > _MAX_RULE_COUNT:
        raise InvalidProblemError(f"array '{name}' has shape {rules.shape}, expected a PGM or RAVEN rule matrix")
    values = set(rules.ravel().tolist())
    if not values <= {0, 1}:
        raise InvalidProblemError(f"array '{name}' contains values other than 0 and 1")
    return rules.astype(np.uint8) if 1 in values else None


def get_structure(configuration: str) -> list[str]:
    """Return RAVEN's `structure` array for `configuration`."""
    return _STRUCTURES[configuration]


def encode_meta_structure(configuration: str) -> NDArray[np.uint8]:
    """Return RAVEN's multi-hot `meta_structure` array for `configuration`."""
    return np.isin(_META_STRUCTURE_NODES, _STRUCTURES[configuration]).astype(np.uint8)


def read_configuration(arrays: Arrays) -> str:
    """Return the RAVEN configuration that `arrays["structure"]` describes, or "" if there is none."""
    nodes = set(arrays["structure"].astype(str).ravel().tolist() if "structure" in arrays else ())
    return next((name for name, structure in _STRUCTURES.items() if nodes.issuperset(structure)), "")


def _read_generator(arrays: Arrays, family: str) -> tuple[str, int | None]:
    """Return the generator name and seed that `ncd generate --npz` stores in `arrays`."""
    if "generator" not in arrays or "generated" not in arrays:  # other programs may also write a "generator" array
        return get_v1_generator_name("generated" in arrays), None
    name = arrays["generator"].tobytes().decode(errors="replace")
    if name not in GENERATORS or GENERATORS[name].family.name != family:
        raise InvalidProblemError(f"array 'generator' is {name[:40]!r}, not a known {FAMILIES[family].title} generator")
    seed = arrays.get("generator_seed")
    if seed is None or seed.size != 1 or seed.dtype.kind not in "iu":
        return name, None
    return name, int(seed.item())


def read_problem(arrays: Arrays, path: str, defaults: SourceDefaults) -> Problem:
    """Decode the `arrays` of the file at `path`, which starts at the source's name. `defaults` fill missing values."""
    panels, target, rules = read_panels(arrays, defaults.layout), read_target(arrays), read_rules(arrays)
    parsed = parse_filename(path)
    rules_family = FAMILY_BY_COLUMN_COUNT[rules.shape[1]] if rules is not None else ""
    family = rules_family or parsed.family or defaults.family
    if not family:
        raise UserError("cannot detect the family from the path or a rule matrix. Pass --family pgm or --family raven.")
    if parsed.family not in ("", family):
        raise InvalidProblemError(f"the path indicates {parsed.family.upper()}, but the rules are {family.upper()}'s")
    split, group = parsed.split or defaults.split, parsed.group
    if not split:
        raise UserError("cannot detect the split from the file name or its directory. Pass --split train, val or test.")
    if family == RAVEN.name and not group:
        group = read_configuration(arrays)
    generator, seed = _read_generator(arrays, family)
    if generator and not group and "regime" in arrays:  # the file has been renamed
        group = arrays["regime"].tobytes().decode(errors="replace")
    key = make_key(parsed._replace(family=family, split=split, group=group))
    return Problem(key, split, panels, target, family, group, rules, generator, seed)
