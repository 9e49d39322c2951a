"""PNG images of problems, for `ncd show`, `ncd solve` and the report. Importing this module does not import torch."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from ncd.evaluation.predictions import Scores, check_run_scores, select_candidate
from pipeline import Pack
from pipeline.atomic_io import write_bytes
from pipeline.errors import UserError, format_option
from pipeline.problem import CONTEXT, Pixels
from pipeline.remote.url import Location, Url, parse_location
from pipeline.sources.filenames import sanitize_key
from pipeline.sources.standalone import read_standalone_problem

if TYPE_CHECKING:
    from ncd.runs.inference import TrainedSolver

_SIDE, _GAP, _CAPTION_HEIGHT, _LINE_HEIGHT = 160, 12, 44, 24  # in pixels
_STRIDE = _SIDE + _GAP
_GRAY, _GREEN, _RED, _BLUE = "#555555", "#14803c", "#c62828", "#1f5fbf"
_SOFTWARE_TAG = "ncd-rpm"
_MAX_LISTED_KEYS = 7
_NO_ANSWER_HEADING = "No answer: different candidates tie for the highest score."
_ANNOTATION_HEADING = "The dataset's annotation, not the solver's reasons:"


def render_problem(
    panels: Pixels, *, target: int | None = None, scores: Scores | None = None, rules: Sequence[str] = ()
) -> bytes:
    """Return a PNG of `panels` `[16, S, S]` above `rules`. It marks candidate `target` and the one `scores` selects."""
    prediction = None if scores is None else select_candidate(scores, panels)
    headings = [_NO_ANSWER_HEADING] if scores is not None and prediction is None else []
    if scores is not None and rules:
        headings.append(_ANNOTATION_HEADING)
    candidates_top = 3 * _STRIDE + 3 * _GAP
    headings_top = candidates_top + 2 * (_STRIDE + _CAPTION_HEIGHT)
    rules_top, line_count = headings_top + _LINE_HEIGHT * len(headings), math.ceil(len(rules) / 2)
    image = Image.new("RGB", (4 * _STRIDE + _GAP, rules_top + _LINE_HEIGHT * line_count), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(18)

    def draw_panel(panel: Pixels | None, left: int, top: int, color: str = _GRAY) -> None:
        if panel is None:
            draw.text((left + _SIDE / 2, top + _SIDE / 2), "?", _GRAY, ImageFont.load_default(64), "mm")
        else:
            image.paste(Image.fromarray(panel).resize((_SIDE, _SIDE), Image.Resampling.LANCZOS), (left, top))
        width = 1 if color == _GRAY else 4
        border = (left - width, top - width, left + _SIDE + width - 1, top + _SIDE + width - 1)
        draw.rectangle(border, outline=color, width=width)

    for i, panel in enumerate([*panels[:CONTEXT], None]):
        draw_panel(panel, _GAP + _STRIDE // 2 + i % 3 * _STRIDE, _GAP + i // 3 * _STRIDE)
    for i, panel in enumerate(panels[CONTEXT:]):
        left, top = _GAP + i % 4 * _STRIDE, candidates_top + i // 4 * (_STRIDE + _CAPTION_HEIGHT)
        color = _GREEN if i == target else _GRAY if i != prediction else _BLUE if target is None else _RED
        draw_panel(panel, left, top, color)
        tags = ", ".join(tag for tag, index in (("chosen", prediction), ("answer", target)) if index == i)
        caption = str(i) if scores is None else f"{i}:  {scores[i]:.4g}"
        draw.multiline_text((left + _SIDE / 2, top + _SIDE + 6), f"{caption}\n{tags}", color, font, "ma", 2, "center")
    for i, heading in enumerate(headings):
        draw.text((_GAP, headings_top + i * _LINE_HEIGHT), heading, _GRAY, font)
    for i, rule in enumerate(rules):
        position = (_GAP + i // line_count * 2 * _STRIDE, rules_top + i % line_count * _LINE_HEIGHT)
        draw.text(position, rule, "black", ImageFont.load_default(17))
    png, metadata = io.BytesIO(), PngInfo()
    metadata.add_text("Software", _SOFTWARE_TAG)
    metadata.add_text("Description", " ".join([*headings, "; ".join(rules)]).strip())
    image.save(png, "PNG", pnginfo=metadata)
    return png.getvalue()


def _find_index_by_filename(pack: Pack, name: str) -> int:
    """Return the index of the only problem whose key ends with the longest matching path suffix of `name`."""
    parts = sanitize_key(name[: -len(".npz")] if name.lower().endswith(".npz") else name).split("/")
    keys = np.strings.add(b"/", pack.get_column("keys"))
    for start in range(len(parts)):
        matches = np.flatnonzero(np.strings.endswith(keys, f"/{'/'.join(parts[start:])}".encode()))
        if len(matches) == 1:
            return int(matches[0])
        if len(matches) > 1:
            examples = ", ".join(pack.get_key(index) for index in matches[:_MAX_LISTED_KEYS].tolist())
            raise UserError(f"KEY {name} matches {len(matches)} problems in {pack.location}. Pass one of: {examples}.")
        if parts[start] in pack.family.groups and pack.family.mixes_groups:
            break  # the same file name in another configuration is a different problem
    hint = f"Pass a key such as {pack.get_key(0)}, or an index below {len(pack)}."
    raise UserError(f"KEY {name} matches no problem in {pack.location}. {hint}")


def render_npz_file(file: Location, *, answer: bool) -> bytes:
    """Return a PNG of the problem in the npz `file`. `answer` marks the correct candidate."""
    panels, target, rules, _ = read_standalone_problem(file)
    return render_problem(panels, target=target if answer else None, rules=rules)


def render_pack_problem(pack: Pack, name: str, *, answer: bool) -> tuple[str, bytes]:
    """Return the key and PNG of problem `name`: a key, index or file name in `pack`, or a path for `draw_file`."""
    index = pack.find_index(name)
    if index is None and name.isdecimal() and int(name) < len(pack):
        index = int(name)
    if index is None and (isinstance(file := parse_location(name), Url) or file.is_file()):
        return str(file), render_npz_file(file, answer=answer)
    problem = pack[_find_index_by_filename(pack, name) if index is None else index]
    rules = pack.family.describe_rules(problem.rules, problem.group)
    return problem.key, render_problem(problem.panels, target=problem.target if answer else None, rules=rules)


def _has_software_tag(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Software") == _SOFTWARE_TAG
    except OSError:
        return False


def _allocate_image_paths(files: Sequence[Location], directory: Path) -> list[Path]:
    """Return a distinct path for each of `files`, since RAVEN's file names repeat across configurations."""
    paths: dict[Path, None] = {}
    for file in files:
        path, number = directory / f"{file.stem}.png", 1
        while path in paths:
            number += 1
            path = directory / f"{file.stem} ({number}).png"
        if path.exists() and not _has_software_tag(path):
            hint = f"Move it, or pass another directory as {format_option('draw')}."
            raise UserError(f"Cannot overwrite {path}: it is not an image that ncd wrote. {hint}")
        paths[path] = None
    return list(paths)


def solve_files(
    solver: "TrainedSolver", files: Sequence[Location], image_directory: Path | None
) -> list[dict[str, Any]]:
    """Return `solver`'s prediction for each of the npz `files` as a dict. Write a PNG of each to `image_directory`."""
    from ncd.runs.inference import warn_if_other_family

    paths, answers = _allocate_image_paths(files, image_directory) if image_directory else [], []
    for index, file in enumerate(files):
        panels, target, rules, family = read_standalone_problem(file)
        warn_if_other_family(solver.run, solver.config, family)
        (scores,) = solver.compute_score_array(panels[None])
        check_run_scores(scores[None], [file].__getitem__)
        prediction = select_candidate(scores, panels)
        answer = {"file": str(file), "prediction": prediction, "answer": target, "scores": scores.tolist()}
        if paths:
            write_bytes(paths[index], render_problem(panels, target=target, scores=scores, rules=rules))
            answer["picture"] = str(paths[index])
        answers.append(answer)
    return answers
