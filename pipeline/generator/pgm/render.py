"""Render panels by compositing cached sprites. Like the published panels, the sprites come from matplotlib's Agg."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain, product
from typing import NamedTuple

import cv2
import numpy as np
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.markers import MarkerStyle
from matplotlib.path import Path
from matplotlib.transforms import Affine2D

from pipeline.generator.pgm.symbolic import Line, Panel
from pipeline.problem import Pixels

_PANEL_PX = 160
_CELL_PX = 40  # the grid spacing; the largest shape fits in one cell
_GRID_SLICE = slice(_CELL_PX // 2, _PANEL_PX - _CELL_PX // 2)
_DPI = 80
_EDGE_WIDTH_PT, _LINE_WIDTH_PT = 1.0, 3.5
_CORNER_TRANSPARENCY = np.array([45, 184]) / 255  # every published panel has two darkened pixels at the bottom left
_SHAPE_BATCH_SIZE = 64  # from 82, OpenCV uses its thread pool, whose spinning costs 20% of a problem's CPU time

# These tables are indexed by level.
_SHAPE_MARKERS = ("o", "^", ">", "<", "v", "s", "p", "h", "8", "*")
_SHAPE_AREAS_PT2 = range(295, 1056, 95)
_SHAPE_GRAYS = (23, 46, 69, 93, 116, 139, 162, 186, 209, 232)
_LINE_GRAYS = (0, 26, 51, 77, 102, 128, 153, 179, 204, 230)
_DIAMOND_VERTICES = ((0.5, 0), (1, 0.5), (0.5, 1), (0, 0.5))
_LINE_PATHS = (  # in a unit square with its origin at the bottom left
    [Path([(0, 1), (1, 0)])],
    [Path([(0, 0), (1, 1)])],
    [Path([(0.5, 0), (0.5, 1)])],
    [Path([(0, 0.5), (1, 0.5)])],
    [Path([_DIAMOND_VERTICES[index - 1], _DIAMOND_VERTICES[index]]) for index in range(4)],
    [Path.circle((0.5, 0.5), 0.2)],
)


class _Sprites(NamedTuple):
    """Premultiplied images, composited as `foreground + background * transparency / 255`."""

    foreground: Pixels
    transparency: Pixels


def _draw_line(renderer: RendererAgg, paths: list[Path], gray: int) -> None:
    context = renderer.new_gc()
    context.set_foreground((gray / 255,) * 3)
    context.set_linewidth(_LINE_WIDTH_PT)
    context.set_capstyle("projecting")
    for path in paths:
        renderer.draw_path(context, path, Affine2D().scale(_PANEL_PX))


def _draw_shape(renderer: RendererAgg, marker: MarkerStyle, area_pt2: int, gray: int) -> None:
    context = renderer.new_gc()
    context.set_linewidth(_EDGE_WIDTH_PT)
    context.set_joinstyle("round")
    transform = marker.get_transform() + Affine2D().scale(renderer.points_to_pixels(area_pt2**0.5))
    center = Path([(_CELL_PX / 2, _CELL_PX / 2)])
    renderer.draw_markers(context, marker.get_path(), transform, center, Affine2D(), (gray / 255,) * 3)


def _render_sprites(draw: Callable[..., None], size_px: int, *tables: Sequence[object]) -> _Sprites:
    """Call `draw` on every combination of entries of `tables`. The sprites have one leading dimension per table."""
    renderer = RendererAgg(size_px, size_px, _DPI)
    rgba = np.asarray(renderer.buffer_rgba())
    on_black, on_white = np.empty((2, *map(len, tables), size_px, size_px), np.uint8)
    for images, background in ((on_black, 0), (on_white, 255)):
        blank = np.full_like(rgba, (background, background, background, 255))
        for image, arguments in zip(images.reshape(-1, size_px, size_px), product(*tables), strict=True):
            rgba[:] = blank
            draw(renderer, *arguments)
            image[:] = rgba[..., 0]
    return _Sprites(foreground=on_black, transparency=on_white - on_black)


@cache
def _get_line_sprites() -> _Sprites:
    return _render_sprites(_draw_line, _PANEL_PX, _LINE_PATHS, _LINE_GRAYS)


@cache
def _get_shape_sprites() -> _Sprites:
    markers = list(map(MarkerStyle, _SHAPE_MARKERS))
    return _render_sprites(_draw_shape, _CELL_PX, markers, _SHAPE_AREAS_PT2, _SHAPE_GRAYS)


@cache
def _get_lines_on_white() -> Pixels:
    foreground, transparency = _get_line_sprites()
    return foreground + transparency


@cache
def _crop_line_sprite(line: Line) -> tuple[tuple[slice, slice], Pixels, Pixels]:
    """Return the bounding box of `line` and its sprite within that box, which is small for half of the types."""
    foreground, transparency = (layer[line] for layer in _get_line_sprites())
    left, top, width, height = cv2.boundingRect(255 - transparency)
    box = np.s_[top : top + height, left : left + width]
    return box, foreground[box].copy(), transparency[box].copy()


def _composite_sprite(background: Pixels, foreground: Pixels, transparency: Pixels) -> None:
    cv2.multiply(background, transparency, background, 1 / 255)
    cv2.add(background, foreground, background)


def _render_lines(panels: Sequence[Panel]) -> Pixels:
    types, colors = zip(*(panel.lines[0] for panel in panels), strict=True)
    pixels = _get_lines_on_white()[types, colors]
    for canvas, panel in zip(pixels, panels, strict=True):
        for line in panel.lines[1:]:
            box, foreground, transparency = _crop_line_sprite(line)
            _composite_sprite(canvas[box], foreground, transparency)
    return pixels


def _composite_shapes(pixels: Pixels, panels: Sequence[Panel]) -> None:
    # Shapes never overlap, so those of all panels can be batched.
    shapes = [shape for panel in panels for shape in panel.shapes]
    if not shapes:
        return
    positions, *sprite_indices = np.fromiter(chain.from_iterable(shapes), np.intp).reshape(len(shapes), -1).T
    panel_indices = np.arange(len(panels)).repeat([len(panel.shapes) for panel in panels])
    # A view [panel, grid row, pixel row, grid column]. Copying a cell's pixel row as one item is twice as fast.
    cells = pixels[:, _GRID_SLICE, _GRID_SLICE].view(f"V{_CELL_PX}").reshape(len(panels), 3, _CELL_PX, 3)
    occupied = np.s_[panel_indices, positions // 3, :, positions % 3]
    backgrounds = cells[occupied]
    foreground, transparency = (layer[*sprite_indices].reshape(len(shapes), -1) for layer in _get_shape_sprites())
    for start in range(0, len(shapes), _SHAPE_BATCH_SIZE):
        batch = slice(start, start + _SHAPE_BATCH_SIZE)
        _composite_sprite(backgrounds[batch].view(np.uint8), foreground[batch], transparency[batch])
    cells[occupied] = backgrounds


def render_panels(panels: Sequence[Panel]) -> Pixels:
    """Render `panels` to `[N, 160, 160]`, with shapes over lines. Every panel must have at least one line."""
    pixels = _render_lines(panels)
    _composite_shapes(pixels, panels)
    pixels[:, -1, :2] = np.rint(pixels[:, -1, :2] * _CORNER_TRANSPARENCY)
    return pixels
