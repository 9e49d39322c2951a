"""Parse PGM pixels into symbolic panels, with geometric templates that are independent of the generator's code."""

from collections import namedtuple
from functools import cache
from itertools import permutations

import cv2
import numpy as np

Panel = namedtuple("Panel", "shapes lines")  # levels of (position, type, size, color) and of (type, color)

LINE_GRAYS = np.linspace(0, 255, 11)[:10]
SHAPE_GRAYS = np.linspace(0, 255, 12)[1:11]
# For each line type, a pixel (row, column) that it covers completely and that no other line or shape overlaps.
PROBE_PIXELS = ((8, 8), (8, 151), (12, 80), (80, 12), (19, 60), (60, 54))
SUPERSAMPLING = 16  # of the shape templates


@cache
def compute_line_coverage():
    """Return the fraction of each pixel that each line type covers, as `[6, 160, 160]`."""
    y, x = (np.mgrid[:640, :640] + 0.5) / 4 - 80
    distances = [(y - x) / 2**0.5, (y + x) / 2**0.5, x, y, (abs(x) + abs(y) - 80) / 2**0.5, np.hypot(x, y) - 32]
    coverage = [(abs(distance) < 1.95).reshape(160, 4, 160, 4).mean((1, 3)) for distance in distances]
    return np.stack(coverage).astype(np.float32)


def compute_vertices(shape_type, diameter):
    """Return the (x, y) offsets from the center of a shape of `shape_type` and `diameter`."""
    triangle = np.array([(0, -1), (1, 1), (-1, 1)])
    if 1 <= shape_type <= 4:  # pointing up, right, left, down
        return [triangle, -triangle[:, ::-1], triangle[:, ::-1], -triangle][shape_type - 1] * diameter / 2
    if shape_type == 5:
        return np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * round(diameter / 2)
    vertex_count = {0: 64, 6: 5, 7: 6, 8: 8, 9: 10}[shape_type]
    angles = (np.arange(vertex_count) + (0.5 if shape_type == 8 else 0)) * 2 * np.pi / vertex_count
    radii = np.resize([1, 0.382], vertex_count) if shape_type == 9 else 1
    return np.stack([np.sin(angles) * radii, -np.cos(angles) * radii], axis=1) * diameter / 2


@cache
def compute_shape_coverage():
    """Return the background and fill fractions of each pixel for each type and size, both as `[90, 1600]`."""
    backgrounds, fills = [], []
    for shape_type in range(10):
        for size in range(9):
            vertices = compute_vertices(shape_type, (295 + 95 * size) ** 0.5 * 80 / 72)
            vertices = np.rint((vertices + 20.5) * SUPERSAMPLING - 0.5).astype(np.int32)
            canvas = cv2.fillPoly(np.zeros((40 * SUPERSAMPLING, 40 * SUPERSAMPLING), np.uint8), [vertices], 1)
            cv2.polylines(canvas, [vertices], True, 2, round(SUPERSAMPLING * 80 / 72) - 2)
            for masks, label in ((backgrounds, 0), (fills, 1)):
                masks.append(cv2.resize(np.float32(canvas == label), (40, 40), interpolation=cv2.INTER_AREA).ravel())
    return np.array(backgrounds), np.array(fills)


def render_lines(lines, coverage):
    canvas = np.full(coverage.shape[1:], 255, np.float32)
    for line_type, color in lines:
        canvas += coverage[line_type] * (np.float32(LINE_GRAYS[color]) - canvas)
    return canvas


def split_into_cells(image):
    return image[20:140, 20:140].reshape(3, 40, 3, 40).swapaxes(1, 2).reshape(9, 1600)


def parse_shapes(image, background):
    """Return the least-squares shape in each cell of `image`, and a mask of the pixels where `background` shows."""
    alpha, fill = compute_shape_coverage()  # alpha weights the background
    cells, base = split_into_cells(image), split_into_cells(background)
    # The squared error is quadratic in the fill's gray value.
    constant = (cells**2).sum(1, keepdims=True) - 2 * (cells * base) @ alpha.T + base**2 @ (alpha**2).T
    linear = cells @ fill.T - base @ (alpha * fill).T
    errors = constant[..., None] - 2 * linear[..., None] * SHAPE_GRAYS + (fill**2).sum(1)[:, None] * SHAPE_GRAYS**2
    shapes, unoccluded = [], np.ones((160, 160), bool)
    for position, error in enumerate(errors.reshape(9, -1)):
        if error.min() < ((cells[position] - base[position]) ** 2).sum():
            best, top, left = int(error.argmin()), 20 + 40 * (position // 3), 20 + 40 * (position % 3)
            shapes.append((position, best // 90, best // 10 % 9, best % 10))
            unoccluded[top : top + 40, left : left + 40] = alpha[best // 10].reshape(40, 40) > 0.3
    return shapes, unoccluded


def infer_line_order(image, lines, unoccluded):
    """Return `lines` in the order with the least squared error at their `unoccluded` intersections in `image`."""
    intersections = unoccluded & ((compute_line_coverage()[[line_type for line_type, _ in lines]] > 0).sum(0) > 1)
    coverage, observed = compute_line_coverage()[:, intersections], image[intersections]
    return list(min(permutations(lines), key=lambda order: ((render_lines(order, coverage) - observed) ** 2).sum()))


def parse_panel(pixels):
    image = pixels.astype(np.float32)
    grays = [image[pixel] for pixel in PROBE_PIXELS]
    lines = [(line_type, int(abs(LINE_GRAYS - gray).argmin())) for line_type, gray in enumerate(grays) if gray < 245]
    shapes, unoccluded = parse_shapes(image, render_lines(lines, compute_line_coverage()))
    return Panel(shapes, infer_line_order(image, lines, unoccluded))
