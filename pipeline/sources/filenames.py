"""Parsing of a file's path into its family, split, group and key."""

import re
import unicodedata
from typing import NamedTuple
from urllib.parse import quote

from pipeline.errors import UserError
from pipeline.families import PGM, RAVEN

SPLIT_ALIASES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
MAX_KEY_BYTES = 90  # a USTAR name is limited to 100 bytes, including the extension
UNFINISHED_MARKER = "ncd-generate.unfinished"  # not a hidden file, so that `cp *` and `tar c *` include it

_SPLIT = f"(?:{'|'.join(SPLIT_ALIASES)})"
_PGM_PATTERN = re.compile(rf"pgm_(?P<regime>.+?)(?:_{_SPLIT})?_(?P<id>\d+)")
_RAVEN_PATTERN = re.compile(rf"raven_(?:{_SPLIT}_)?(?P<id>\d+)(?:_{_SPLIT})?")


class ParsedFilename(NamedTuple):
    """The parts of a problem file's path. A field is "" if the path does not specify it."""

    stem: str
    family: str
    split: str
    group: str
    problem_id: str


def parse_filename(path: str) -> ParsedFilename:
    """Parse `path`, which starts at the source's name, so that directories above the source have no effect."""
    *directories, filename = unicodedata.normalize("NFC", path).split("/")
    stem = filename.rpartition(".")[0] or filename
    grandparent, parent = (directory.lower() for directory in ["", "", *directories][-2:])

    splits = {SPLIT_ALIASES[word] for word in re.split(r"[^a-z]+", stem.lower()) if word in SPLIT_ALIASES}
    if len(splits) > 1:
        raise UserError(f"the file name contains more than one split ({', '.join(sorted(splits))}). Rename the file.")
    split_directory = grandparent if parent in RAVEN.groups or parent in PGM.groups else parent
    split = splits.pop() if splits else SPLIT_ALIASES.get(split_directory, "")
    group = grandparent if parent in SPLIT_ALIASES else parent

    if match := _PGM_PATTERN.fullmatch(stem.lower()):
        return ParsedFilename(stem, PGM.name, split, match["regime"], match["id"])
    if match := _RAVEN_PATTERN.fullmatch(stem.lower()):
        return ParsedFilename(stem, RAVEN.name, split, group if group in RAVEN.groups else "", match["id"])
    if group in RAVEN.groups:
        return ParsedFilename(stem, RAVEN.name, split, group, "")
    return ParsedFilename(stem, "", split, group if group in PGM.groups else "", "")


def sanitize_key(text: str) -> str:
    """Escape `text` for a key: WebDataset ends a key at its first dot, and DALI splits its index at spaces."""
    return quote(text.replace(".", "-"), errors="surrogateescape")


def make_key(parsed: ParsedFilename) -> str:
    """Return the key for `parsed`: the problem's published path without the extension, wherever it is stored."""
    if not parsed.problem_id:
        stem = f"{parsed.split}/{parsed.stem}"
    elif parsed.family == PGM.name:
        stem = f"PGM_{parsed.group}_{parsed.split}_{parsed.problem_id}"
    else:
        stem = f"RAVEN_{parsed.problem_id}_{parsed.split}"
    key = sanitize_key(f"{parsed.group}/{stem}" if parsed.family == RAVEN.name and parsed.group else stem)
    if len(key) > MAX_KEY_BYTES:
        raise UserError(f"the key has {len(key)} characters, but the limit is {MAX_KEY_BYTES}. Shorten the file name.")
    return key


def get_ignored_kind(path: str) -> str:
    """Return the category under which `path` is ignored, such as ".xml", or "" for an npz file."""
    filename = path.rpartition("/")[2]
    if filename.startswith("._") or "__MACOSX/" in path:
        return "macOS metadata"
    extension = filename[filename.rfind(".") :].lower() if "." in filename else "no extension"
    return "" if extension == ".npz" else extension
