"""Render panels by pasting a cached sprite for each entity."""

import math
from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
import xxhash

from pipeline.generator.raven.grammar import ANGLES, COMPONENTS, GRAYS, SIZES, VERTEX_COUNTS, Entity, Panel, Slot
from pipeline.problem import Pixels

_PANEL_PX = 160
_OUTLINE_PX = 2
_MARGIN_PX = 4  # padding for the outline and for the interpolation of a rotation


def _compute_vertices(vertex_count: int, radius_px: float) -> list[tuple[int, int]]:
    """Return (x, y) offsets from the center, truncated toward zero to match the published pixels."""
    if vertex_count == 4:
        half = int(radius_px / math.sqrt(2))
        return [(-half, -half), (half, -half), (half, half), (-half, half)]
    radius = int(radius_px) * (1 + 1e-12)  # so that r * cos(60 degrees) is not truncated to just under r / 2
    angles = [2 * math.pi * index / vertex_count for index in range(vertex_count)]
    return [(int(radius * math.sin(angle)), -int(radius * math.cos(angle))) for angle in angles]


@cache
def _render_sprite(slot_side: float, entity: Entity) -> tuple[Pixels, Pixels]:
    """Return `entity` centered in a white square of odd size, and the mask of its non-white pixels."""
    shape_type, size, color, angle = entity
    radius_px = slot_side * _PANEL_PX / 2 * SIZES[size]
    extent = int(radius_px) + _MARGIN_PX
    shape, center = (2 * extent + 1, 2 * extent + 1), (extent, extent)
    inverted, fill = np.zeros(shape, np.uint8), 255 - GRAYS[color]
    if vertex_count := VERTEX_COUNTS[shape_type]:
        vertices = np.array(_compute_vertices(vertex_count, radius_px), np.int32) + extent
        cv2.fillConvexPoly(inverted, vertices, fill)
        cv2.polylines(inverted, [vertices], True, 255, _OUTLINE_PX)
    else:
        cv2.circle(inverted, center, int(radius_px), fill, cv2.FILLED)
        cv2.circle(inverted, center, int(radius_px), 255, _OUTLINE_PX)
    rotated = np.asarray(cv2.warpAffine(inverted, cv2.getRotationMatrix2D(center, ANGLES[angle], 1), shape), np.uint8)
    return 255 - rotated, rotated


def draw_entity(canvas: Pixels, slot: Slot, entity: Entity) -> None:
    """Draw `entity` at `slot` on `canvas` (`[160, 160]`), treating white as transparent."""
    sprite, mask = _render_sprite(slot.side, entity)
    size = len(sprite)
    top, left = int(slot.row * _PANEL_PX) - size // 2, int(slot.column * _PANEL_PX) - size // 2
    if min(top, left) < 0 or max(top, left) + size > _PANEL_PX:  # only the margin can be out of bounds
        crop = np.s_[max(-top, 0) : _PANEL_PX - top, max(-left, 0) : _PANEL_PX - left]
        sprite, mask = sprite[crop], mask[crop]
    cv2.copyTo(sprite, mask, canvas[max(top, 0) : top + size, max(left, 0) : left + size])


@cache
def _hash_sprite(slot_side: float, entity: Entity) -> int:
    sprite, mask = _render_sprite(slot_side, entity)
    left, top, width, height = cv2.boundingRect(mask)  # identical shapes can have different margins
    return xxhash.xxh3_64_intdigest(sprite[top : top + height, left : left + width].tobytes())


def get_appearance_key(configuration: str, panel: Panel) -> frozenset[tuple[Slot, int]]:
    """Return a key for `panel` that is equal for all panels of `configuration` that render identically."""
    # Levels cannot be compared instead: two sizes of the smallest squares round to the same image.
    return frozenset(
        (component.slots[slot], _hash_sprite(component.slots[slot].side, entity))
        for component, layout in zip(COMPONENTS[configuration], panel, strict=True)
        for slot, entity in layout.items()
    )


def render_panels(configuration: str, panels: Sequence[Panel]) -> Pixels:
    """Render `panels` of `configuration` to `[N, 160, 160]`."""
    pixels = np.full((len(panels), _PANEL_PX, _PANEL_PX), 255, np.uint8)
    if configuration.startswith("left"):
        pixels[:, :, _PANEL_PX // 2] = 0
    elif configuration.startswith("up"):
        pixels[:, _PANEL_PX // 2] = 0
    for canvas, panel in zip(pixels, panels, strict=True):
        for component, layout in zip(COMPONENTS[configuration], panel, strict=True):
            for slot in sorted(layout):
                draw_entity(canvas, component.slots[slot], layout[slot])
    return pixels
