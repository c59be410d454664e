"""Draws a patch's points as a connected, textured surface, so that no holes open between them.

Numba compiles these loops; they release the GIL and give the same bits on every run.
`w` is inverse depth throughout: it is linear across a plane's picture, and 0 at the sky.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from worldengine.arrays import Depth, Mask, Pixels

TILE = 16

FADE_FROM, FADE_TO = 4.0, 7.0
"""A surface fades as it comes this many times nearer than it was when seen: it is a blur."""

_NODES = 85  # of a tile's quadtree, sides 16 to 2; the children of node n are 4n + 1 ... 4n + 4
_EMPTY, _TORN = -1.0, 1e9
_TOLERANCE_PX = 0.25
"""How far a merged square may stray. Triangles grow by as much, which closes the cracks."""
_EDGE_RATIO = 1.04
"""Neighbouring points whose depths differ by more than this may lie on different things."""
_SAME_SURFACE = 1.05
_SIGHT_LINE_RAD = 0.03

Function = TypeVar("Function", bound=Callable[..., Any])
Vertex = tuple[float, float, float, float, float, float, float]
"""Screen x and y; q = old depth / new depth; old w; tile column and row; nearing factor."""


def kernel(function: Function) -> Function:
    return cast(Function, numba.njit(function, cache=True, nogil=True, error_model="numpy"))


class Canvas(NamedTuple):
    colour: Pixels
    w: Depth
    clarity: Depth
    gap: Mask
    """Set where the pixel only bridges the space behind an edge, with the far side's colour."""
    bar: Depth
    """The `w` that a later patch must exceed."""
    owner: NDArray[np.int16]

    @classmethod
    def blank(cls, width: int, height: int) -> "Canvas":
        shape = height, width
        w, clarity, bar = (np.zeros(shape, np.float32) for _ in range(3))
        colour, gap = np.zeros((*shape, 3), np.uint8), np.zeros(shape, np.bool_)
        return cls(colour, w, clarity, gap, bar, np.full(shape, -1, np.int16))


@kernel
def measure_tiles(w_NSS: Depth) -> tuple[Depth, Depth]:
    """Each tile's range of `w`, and each quadtree node's distance from two flat triangles."""
    ranges = np.zeros((len(w_NSS), 2), np.float32)
    errors = np.zeros((len(w_NSS), _NODES), np.float32)
    for tile, w in enumerate(w_NSS):
        ranges[tile, 0], ranges[tile, 1] = w.min(), w.max()
        for node in range(_NODES - 1, -1, -1):
            x, y, side = _SQUARES[node]
            half = side // 2
            a, b, c, d = w[y, x], w[y, x + side], w[y + side, x], w[y + side, x + side]
            top, left, centre = w[y, x + half], w[y + half, x], w[y + half, x + half]
            right, bottom = w[y + half, x + side], w[y + side, x + half]
            error = 0.5 * max(
                abs(a + b - 2 * top),
                abs(a + c - 2 * left),
                abs(b + d - 2 * right),
                abs(c + d - 2 * bottom),
                abs(b + c - 2 * centre),
            )
            if side == 2:
                torn = min(a, b, c, d, top, left, centre, right, bottom) == 0
                errors[tile, node] = _EMPTY if centre == 0 else _TORN if torn else error
            else:
                children = errors[tile, 4 * node + 1 : 4 * node + 5]
                worst, torn = children.max(), children.min() < 0
                errors[tile, node] = _EMPTY if worst < 0 else _TORN if torn else error + worst
    return ranges, errors


@kernel
def draw_patch(
    canvas: Canvas,
    owner: int,
    corners_N2: NDArray[np.int32],
    colour_NSS3: Pixels,
    w_NSS: Depth,
    ranges_N2: Depth,
    errors: Depth,
    warp_54: NDArray[np.float64],
    baseline_m: float,
    focal_px: float,
) -> None:
    """`warp_54` is described at `_vertex`. Draw older patches first: they outrank later ones."""
    height, width = canvas.w.shape
    # What was seen from near here had nothing in front of it, whatever later views claim.
    guard = _SIGHT_LINE_RAD / max(baseline_m, 1e-9)
    stack = np.empty(16, np.int64)
    for tile in range(len(corners_N2)):
        x0, y0 = corners_N2[tile, 0], corners_N2[tile, 1]
        if not _in_view(warp_54, x0, y0, ranges_N2[tile, 0], ranges_N2[tile, 1], width, height):
            continue
        w, texture = w_NSS[tile], colour_NSS3[tile]
        stack[0], depth = 0, 1
        while depth:
            depth -= 1
            node = stack[depth]
            error = errors[tile, node] if node < _NODES else 0.0
            if error < 0:
                continue
            x, y, side = _SQUARES[node]
            a = _vertex(warp_54, x0, y0, x, y, w[y, x])
            b = _vertex(warp_54, x0, y0, x + side, y, w[y, x + side])
            c = _vertex(warp_54, x0, y0, x, y + side, w[y + side, x])
            d = _vertex(warp_54, x0, y0, x + side, y + side, w[y + side, x + side])
            usable = min(a[2], b[2], c[2], d[2]) > 0
            q = max(a[2], b[2], c[2], d[2])
            extent_px = max(abs(a[0] - d[0]), abs(a[1] - d[1]), abs(b[0] - c[0]), abs(b[1] - c[1]))
            strays = error * max(baseline_m, 0.1) * focal_px * q * max(q, 1.0) > _TOLERANCE_PX
            if side > 1 and (not usable or (strays and extent_px > 1.5)):
                if q > 0 or error >= _TORN:
                    for child in range(4):
                        stack[depth + child] = 4 * node + 1 + child
                    depth += 4
            elif usable and min(a[6], b[6], c[6], d[6]) < FADE_TO:
                far, near = min(a[3], b[3], c[3], d[3]), max(a[3], b[3], c[3], d[3])
                gap = (
                    side == 1 and near > far * _EDGE_RATIO and extent_px > 1 + 2 * q * warp_54[4, 3]
                )
                _triangle(canvas, owner, guard, texture, a, b, c, gap)
                _triangle(canvas, owner, guard, texture, d, c, b, gap)


@kernel
def _in_view(
    warp: NDArray[np.float64], x0: int, y0: int, far: float, near: float, width: int, height: int
) -> bool:
    """False if the tile's bounding volume lies wholly beyond one side of the view."""
    inside = 0
    for corner in range(8):
        x, y, z = _apply(
            warp,
            x0 + TILE * (corner & 1),
            y0 + TILE * (corner >> 1 & 1),
            near if corner & 4 else far,
        )
        inside |= (x > -z) | (x < width * z) << 1 | (y > -z) << 2 | (y < height * z) << 3
    return inside == 15


@kernel
def _apply(m: NDArray[np.float64], x: float, y: float, w: float) -> tuple[float, float, float]:
    return (
        m[0, 0] * x + m[0, 1] * y + m[0, 2] + m[0, 3] * w,
        m[1, 0] * x + m[1, 1] * y + m[1, 2] + m[1, 3] * w,
        m[2, 0] * x + m[2, 1] * y + m[2, 2] + m[2, 3] * w,
    )


@kernel
def _vertex(warp: NDArray[np.float64], x0: int, y0: int, u: int, v: int, w: float) -> Vertex:
    """A point on the screen; q = 0 if it is missing or behind the camera.

    Rows 0-2 of `warp` take (column, row, 1, w) to homogeneous screen pixels. Row 3 is the old
    (1/fx, 1/fy, cx, cy) and row 4 the new camera's position in the old one, then the zoom.
    """
    x, y, z = _apply(warp, x0 + u, y0 + v, w)
    if w == 0 or z < 0.02:
        return 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    rx, ry = (x0 + u - warp[3, 2]) * warp[3, 0], (y0 + v - warp[3, 3]) * warp[3, 1]
    dx, dy, dz = rx - warp[4, 0] * w, ry - warp[4, 1] * w, 1 - warp[4, 2] * w
    nearing = np.sqrt((rx * rx + ry * ry + 1) / (dx * dx + dy * dy + dz * dz))
    return x / z, y / z, 1 / z, np.float64(w), float(u), float(v), nearing


@kernel
def _triangle(
    canvas: Canvas,
    owner: int,
    guard: float,
    texture: Pixels,
    a: Vertex,
    b: Vertex,
    c: Vertex,
    gap: bool,
) -> None:
    colour, w_HW, clarity_HW, gap_HW, bar_HW, owner_HW = canvas
    height, width = w_HW.shape
    left = max(np.ceil(min(a[0], b[0], c[0]) - _TOLERANCE_PX), 0.0)
    right = min(np.floor(max(a[0], b[0], c[0]) + _TOLERANCE_PX), width - 1.0)
    top = max(np.ceil(min(a[1], b[1], c[1]) - _TOLERANCE_PX), 0.0)
    bottom = min(np.floor(max(a[1], b[1], c[1]) + _TOLERANCE_PX), height - 1.0)
    area = (b[0] - a[0]) * (c[1] - a[1]) - (c[0] - a[0]) * (b[1] - a[1])
    if left > right or top > bottom or area <= 1e-9:  # a negative area is the surface's back
        return

    # The weights of b and c change by these amounts from one pixel to the next.
    bx, by = (c[1] - a[1]) / area, (a[0] - c[0]) / area
    cx, cy = (a[1] - b[1]) / area, (b[0] - a[0]) / area
    wa, wb, wc = a[2] * a[3], b[2] * b[3], c[2] * c[3]
    far = a if wa <= min(wb, wc) else b if wb <= wc else c
    for row in range(int(top), int(bottom) + 1):
        b0, c0 = by * (row - a[1]) - bx * a[0], cy * (row - a[1]) - cx * a[0]
        first, last = _clip(left, right, b0, bx, by)
        first, last = _clip(first, last, c0, cx, cy)
        first, last = _clip(first, last, 1 - b0 - c0, -bx - cx, by + cy)
        for column in range(int(np.ceil(first)), int(np.floor(last)) + 1):
            kb, kc = b0 + bx * column, c0 + cx * column
            ka = 1 - kb - kc
            w = min(max(ka * wa + kb * wb + kc * wc, min(wa, wb, wc)), max(wa, wb, wc))
            if gap:
                w = far[2] * far[3]
            rank = w / 1.3 if gap else w  # any real surface near the far side beats a gap
            if owner_HW[row, column] != owner:
                if rank <= bar_HW[row, column]:
                    continue
            elif rank <= w_HW[row, column] / (1.3 if gap_HW[row, column] else 1.0):
                continue
            nearing = ka * a[6] + kb * b[6] + kc * c[6]
            clarity = min(max((FADE_TO - nearing) * (1 / (FADE_TO - FADE_FROM)), 0.0), 1.0)
            if gap:
                u, v = far[4], far[5]
            else:
                ka, kb, kc = ka * a[2], kb * b[2], kc * c[2]
                scale = 1 / (ka + kb + kc)
                u = (ka * a[4] + kb * b[4] + kc * c[4]) * scale
                v = (ka * a[5] + kb * b[5] + kc * c[5]) * scale
            _sample(texture, u, v, colour, row, column)
            trusted = clarity > 0.5 and not gap
            bar_HW[row, column] = max(w * _SAME_SURFACE, guard) if trusted else rank * 0.9
            w_HW[row, column], clarity_HW[row, column] = w, clarity
            gap_HW[row, column], owner_HW[row, column] = gap, owner


@kernel
def _clip(first: float, last: float, at_zero: float, dx: float, dy: float) -> tuple[float, float]:
    """Narrow a row's span to where a vertex's weight, `at_zero + dx * column`, is positive."""
    at_zero += _TOLERANCE_PX * (abs(dx) + abs(dy))
    if dx > 0:
        return min(max(first, -at_zero / dx), last + 1), last
    if dx < 0:
        return first, max(min(last, -at_zero / dx), first - 1)
    return first, last if at_zero >= 0 else first - 1


@kernel
def _sample(texture: Pixels, u: float, v: float, colour: Pixels, row: int, column: int) -> None:
    """Bilinear, in 8-bit fixed point."""
    x = min(max(int(u * 256 + 0.5), 0), TILE * 256 - 1)
    y = min(max(int(v * 256 + 0.5), 0), TILE * 256 - 1)
    i, j, s, t = y >> 8, x >> 8, x & 255, y & 255
    for k in range(3):
        upper = texture[i, j, k] * (256 - s) + texture[i, j + 1, k] * s
        lower = texture[i + 1, j, k] * (256 - s) + texture[i + 1, j + 1, k] * s
        colour[row, column, k] = (upper * (256 - t) + lower * t + 32768) >> 16


def _quadtree() -> NDArray[np.int64]:
    """Column, row and side of every node, down to single cells."""
    squares = [(0, 0, TILE)]
    for node in range(_NODES):
        x, y, side = squares[node]
        half = side // 2
        squares += [(x + dx, y + dy, half) for dy in (0, half) for dx in (0, half)]
    return np.array(squares)


_SQUARES = _quadtree()
