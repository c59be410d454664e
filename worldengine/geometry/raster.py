"""Draws a patch as a connected, textured surface, in as few triangles as the view needs.

One file, because Numba's cache notices changes only in the file of the function that is called.
"""

import numpy as np
from numpy.typing import NDArray

from worldengine.arrays import Depth, Pixels
from worldengine.geometry.canvas import Canvas, inner, kernel

TILE = 16

_NODES = 85  # of a tile's quadtree, sides 16 to 2; the children of node n are 4n + 1 ... 4n + 4
_EMPTY, _TORN = -1.0, 1e9
EDGE_RATIO = 1.04
"""Neighbouring points whose depths differ by more than this may lie on different things."""
_AHEAD = 0.02
"""The least share of its old depth at which a point is drawn."""

FADE_FROM, FADE_TO = 4.0, 7.0
"""A surface fades as it comes this many times nearer than it was when seen: it is a blur."""

_STRAY_PX = 0.8
"""A bound on how far a merged square may be from its points; it is seldom reached."""
_OVERLAP_PX = 0.25
"""Triangles grow by this much, so that few cracks open between large and small ones."""

_SAME_SURFACE = 1.05
"""A later patch must be this much nearer than an earlier one to hide it."""
_GAP_HANDICAP = 1 / 1.3
"""Any real surface near a gap's far side is shown in its place."""

Vertex = tuple[float, float, float, float, float, float, float]
X, Y, Q, W, U, V, NEARING = range(7)
"""Screen position; old depth / new depth; new `w`; texture position; old / new distance."""

Texels = NDArray[np.int64]
"""A tile's colours with their channels 20 bits apart, so that one product weighs all three."""

Slopes = tuple[float, float, float]
"""A value that is linear on the screen: at the first vertex, per column, per row."""


@kernel
def measure_tiles(w_NSS: Depth) -> tuple[Depth, Depth]:
    """The range of `w` in each tile, and each quadtree node's distance from two flat triangles."""
    ranges = np.zeros((len(w_NSS), 2), np.float32)
    errors = np.zeros((len(w_NSS), _NODES), np.float32)
    for tile, w in enumerate(w_NSS):
        furthest, nearest = np.float32(np.inf), np.float32(0)
        for v in range(TILE + 1):
            for u in range(TILE + 1):
                furthest = min(furthest, w[v, u] if w[v, u] else np.float32(np.inf))
                nearest = max(nearest, w[v, u])
        ranges[tile, 0], ranges[tile, 1] = min(furthest, nearest), nearest
        for node in range(_NODES - 1, -1, -1):
            x, y, side = _square(node)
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
                row, first = errors[tile], 4 * node + 1
                children = row[first], row[first + 1], row[first + 2], row[first + 3]
                worst, torn = max(children), min(children) < 0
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
    focal_px: float,
    bridge_gaps: bool,
    sight_line_rad: float,
    depth_tolerance: float,
) -> None:
    """`warp_54` is described at `_vertex`. A patch outranks those that are drawn after it.

    It hides all of theirs that lies within `sight_line_rad` of a line along which it was seen. A
    merged square is off by at most the share `depth_tolerance` of its depth.
    """
    height, width = canvas.w.shape
    baseline_m = np.sqrt(warp_54[4, 0] ** 2 + warp_54[4, 1] ** 2 + warp_54[4, 2] ** 2)
    guard = sight_line_rad / max(baseline_m, 1e-9)
    max_nearing = np.inf if bridge_gaps else FADE_TO
    stack, texture = np.empty(16, np.int64), np.empty((TILE + 1) ** 2, np.int64)
    for tile in range(len(corners_N2)):
        x0, y0 = corners_N2[tile, 0], corners_N2[tile, 1]
        if not _in_view(warp_54, x0, y0, ranges_N2[tile, 0], ranges_N2[tile, 1], width, height):
            continue
        w, spread = w_NSS[tile], not canvas.colour.shape[2]
        stack[0], depth = 0, 1
        while depth:
            depth -= 1
            node = stack[depth]
            error = errors[tile, node] if node < _NODES else 0.0
            if error < 0:
                continue
            x, y, side = _square(node)
            old = w[y, x], w[y, x + side], w[y + side, x], w[y + side, x + side]
            if min(old) == 0:
                depth = _push_children(stack, depth, node) if side > 1 else depth
                continue
            edge = side == 1 and max(old) > min(old) * EDGE_RATIO
            # When the near side of an edge passes the camera, the gap behind it is still in view.
            limit = _nearest_ahead(warp_54, x0 + x, y0 + y) if edge else np.inf
            limit = max(limit, min(old))
            a = _vertex(warp_54, x0, y0, x, y, min(old[0], limit))
            b = _vertex(warp_54, x0, y0, x + side, y, min(old[1], limit))
            c = _vertex(warp_54, x0, y0, x, y + side, min(old[2], limit))
            d = _vertex(warp_54, x0, y0, x + side, y + side, min(old[3], limit))
            usable = min(a[Q], b[Q], c[Q], d[Q]) > 0
            q = max(a[Q], b[Q], c[Q], d[Q])
            extent_px = max(abs(a[X] - d[X]), abs(a[Y] - d[Y]), abs(b[X] - c[X]), abs(b[Y] - c[Y]))
            strays = error * max(baseline_m, 0.1) * focal_px * q * max(q, 1.0) > _STRAY_PX
            strays |= error > depth_tolerance * min(old)
            if side > 1 and (not usable or (strays and extent_px > 1.5)):
                if q > 0 or error > min(old) * (EDGE_RATIO - 1):
                    depth = _push_children(stack, depth, node)
                continue
            gap = edge and extent_px > 1 + 2 * min(a[Q], b[Q], c[Q], d[Q]) * warp_54[4, 3]
            if not usable or (gap and not bridge_gaps) or _occluded(canvas, owner, a, b, c, d):
                continue
            a, b = _with_nearing(warp_54, x0, y0, a), _with_nearing(warp_54, x0, y0, b)
            c, d = _with_nearing(warp_54, x0, y0, c), _with_nearing(warp_54, x0, y0, d)
            if min(a[NEARING], b[NEARING], c[NEARING], d[NEARING]) < max_nearing:
                if not spread:
                    _spread(colour_NSS3[tile], texture)
                    spread = True
                _triangle(canvas, owner, guard, texture, a, b, c, gap)
                _triangle(canvas, owner, guard, texture, d, c, b, gap)


@kernel
def drop_nearer(
    corners_N2: NDArray[np.int32],
    w_NSS: Depth,
    ranges_N2: Depth,
    warp_54: NDArray[np.float64],
    limit_HW: Depth,
) -> tuple[NDArray[np.intp], Depth]:
    """The tiles with points that a view sees nearer than `limit_HW`, and their `w` without them."""
    height, width = limit_HW.shape
    tiles, kept_NSS, count = np.empty(len(w_NSS), np.intp), np.empty_like(w_NSS), 0
    for tile in range(len(corners_N2)):
        x0, y0 = corners_N2[tile, 0], corners_N2[tile, 1]
        if not _in_view(warp_54, x0, y0, ranges_N2[tile, 0], ranges_N2[tile, 1], width, height):
            continue
        changed = False
        for v in range(TILE + 1):
            for u in range(TILE + 1):
                w = kept_NSS[count, v, u] = w_NSS[tile, v, u]
                x, y, z = _apply(warp_54, x0 + u, y0 + v, w)
                if w == 0 or z <= 0:
                    continue
                column, row = x / z + 0.5, y / z + 0.5
                inside = 0 <= column < width and 0 <= row < height
                if inside and z < w * limit_HW[np.uint64(row), np.uint64(column)]:
                    kept_NSS[count, v, u], changed = 0, True
        tiles[count] = tile
        count += changed
    return tiles[:count], kept_NSS[:count]


@inner
def _push_children(stack: NDArray[np.int64], depth: int, node: int) -> int:
    for child in range(4):
        stack[depth + child] = 4 * node + 1 + child
    return depth + 4


@inner
def _occluded(canvas: Canvas, owner: int, a: Vertex, b: Vertex, c: Vertex, d: Vertex) -> bool:
    """True if older patches hold every pixel around a square against its nearest corner."""
    left, right = _span(min(a[X], b[X], c[X], d[X]), max(a[X], b[X], c[X], d[X]), canvas.w.shape[1])
    top, bottom = _span(min(a[Y], b[Y], c[Y], d[Y]), max(a[Y], b[Y], c[Y], d[Y]), canvas.w.shape[0])
    if left > right or top > bottom:
        return True
    nearest = max(a[W], b[W], c[W], d[W])
    for row in range(np.uint64(top), np.uint64(bottom + 1)):
        for column in range(np.uint64(left), np.uint64(right + 1)):
            if (canvas.bar[row, column] < nearest) | (canvas.owner[row, column] == owner):
                return False
    return True


@inner
def _span(low: float, high: float, size: int) -> tuple[float, float]:
    """The first and last pixel that a shape from `low` to `high` can cover."""
    return max(np.ceil(low - _OVERLAP_PX), 0.0), min(np.floor(high + _OVERLAP_PX), size - 1.0)


@inner
def _nearest_ahead(warp: NDArray[np.float64], x: float, y: float) -> float:
    """The largest `w` at which a pixel of the patch is still in front of the camera."""
    return (2 * _AHEAD - _apply(warp, x, y, 0.0)[2]) / warp[2, 3] if warp[2, 3] < 0 else np.inf


@inner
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


@inner
def _apply(m: NDArray[np.float64], x: float, y: float, w: float) -> tuple[float, float, float]:
    return (
        m[0, 0] * x + m[0, 1] * y + m[0, 2] + m[0, 3] * w,
        m[1, 0] * x + m[1, 1] * y + m[1, 2] + m[1, 3] * w,
        m[2, 0] * x + m[2, 1] * y + m[2, 2] + m[2, 3] * w,
    )


@inner
def _vertex(warp: NDArray[np.float64], x0: int, y0: int, u: int, v: int, w: float) -> Vertex:
    """A point on the screen; q = 0 if it is behind the camera.

    Rows 0-2 of `warp` take (column, row, 1, w) to homogeneous screen pixels. Row 3 is the old
    (1/fx, 1/fy, cx, cy) and row 4 the new camera's position in the old one, then the zoom.
    """
    x, y, z = _apply(warp, x0 + u, y0 + v, w)
    if z < _AHEAD:
        return 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    q = 1 / z
    return x * q, y * q, q, w * q, float(u), float(v), 0.0


@inner
def _with_nearing(warp: NDArray[np.float64], x0: int, y0: int, vertex: Vertex) -> Vertex:
    """The costly part of a vertex, left until it is known to be drawn."""
    x, y, q, new_w, u, v, _ = vertex
    w = new_w / q
    rx, ry = (x0 + u - warp[3, 2]) * warp[3, 0], (y0 + v - warp[3, 3]) * warp[3, 1]
    dx, dy, dz = rx - warp[4, 0] * w, ry - warp[4, 1] * w, 1 - warp[4, 2] * w
    return x, y, q, new_w, u, v, np.sqrt((rx * rx + ry * ry + 1) / (dx * dx + dy * dy + dz * dz))


@inner
def _triangle(
    canvas: Canvas,
    owner: int,
    guard: float,
    texture: Texels,
    a: Vertex,
    b: Vertex,
    c: Vertex,
    gap: bool,
) -> None:
    """No later patch with a `w` below `guard` may hide what this draws."""
    colour, w_HW, clarity_HW, gap_HW, bridge_HW, bar_HW, owner_HW = canvas
    height, width = w_HW.shape
    left, right = _span(min(a[X], b[X], c[X]), max(a[X], b[X], c[X]), width)
    top, bottom = _span(min(a[Y], b[Y], c[Y]), max(a[Y], b[Y], c[Y]), height)
    area = (b[X] - a[X]) * (c[Y] - a[Y]) - (c[X] - a[X]) * (b[Y] - a[Y])
    if left > right or top > bottom or area <= 1e-9:  # a negative area is the surface's back
        return

    # Each vertex's weight is linear on the screen, and so is all that follows from them.
    kb = 0.0, (c[Y] - a[Y]) / area, (a[X] - c[X]) / area
    kc = 0.0, (a[Y] - b[Y]) / area, (b[X] - a[X]) / area
    edges = _edge(_slopes(kb, kc, 1.0, 0.0, 0.0)), _edge(kb), _edge(kc)
    x0, y0 = a[X], a[Y]
    bridge = _slopes(kb, kc, a[W], b[W], c[W])
    if gap:
        a = b = c = a if a[W] <= min(b[W], c[W]) else b if b[W] <= c[W] else c
    w_far, w_near = min(a[W], b[W], c[W]), max(a[W], b[W], c[W])
    ws, qs = _slopes(kb, kc, a[W], b[W], c[W]), _slopes(kb, kc, a[Q], b[Q], c[Q])
    us = _slopes(kb, kc, a[U] * a[Q], b[U] * b[Q], c[U] * c[Q])
    vs = _slopes(kb, kc, a[V] * a[Q], b[V] * b[Q], c[V] * c[Q])
    nearing = _slopes(kb, kc, a[NEARING], b[NEARING], c[NEARING])
    handicap = _GAP_HANDICAP if gap else 1.0
    clear = max(a[NEARING], b[NEARING], c[NEARING]) < FADE_FROM - 0.5 and not gap

    for row in range(np.uint64(top), np.uint64(bottom + 1)):
        dy = row - y0
        first, last = left, right
        for at_first, per_row, side in edges:
            crossing = x0 + at_first + per_row * dy
            first = max(first, np.ceil(crossing)) if side > 0 else first
            last = min(last, np.floor(crossing)) if side < 0 else last
        if first > last:
            continue
        for column in range(np.uint64(first), np.uint64(last + 1)):
            dx = column - x0
            w = min(max(_at(ws, dx, dy), w_far), w_near)
            if owner_HW[row, column] != owner:
                rival = bar_HW[row, column]
            else:
                rival = w_HW[row, column] * (_GAP_HANDICAP if gap_HW[row, column] else 1.0)
            if w * handicap <= rival:
                continue
            if colour.shape[2]:
                scale = 256 / _at(qs, dx, dy)
                u, v = _at(us, dx, dy) * scale, _at(vs, dx, dy) * scale
                _sample(texture, u, v, colour, row, column)
            if clear:
                bar_HW[row, column], w_HW[row, column] = max(w * _SAME_SURFACE, guard), w
                clarity_HW[row, column], gap_HW[row, column], owner_HW[row, column] = (
                    1,
                    False,
                    owner,
                )
                continue
            clarity = (FADE_TO - _at(nearing, dx, dy)) * (1 / (FADE_TO - FADE_FROM))
            trusted = clarity > 0.5 and not gap
            bar_HW[row, column] = max(w * _SAME_SURFACE, guard) if trusted else 0.9 * w * handicap
            w_HW[row, column], clarity_HW[row, column] = w, min(max(clarity, 0.0), 1.0)
            gap_HW[row, column], owner_HW[row, column] = gap, owner
            if gap:
                bridge_HW[row, column] = max(_at(bridge, dx, dy), w)


@inner
def _slopes(kb: Slopes, kc: Slopes, a: float, b: float, c: float) -> Slopes:
    return a, kb[1] * (b - a) + kc[1] * (c - a), kb[2] * (b - a) + kc[2] * (c - a)


@inner
def _at(slopes: Slopes, dx: float, dy: float) -> float:
    return slopes[0] + slopes[2] * dy + slopes[1] * dx


@inner
def _edge(weight: Slopes) -> tuple[float, float, float]:
    """Where a weight crosses zero on the first vertex's row, per row, and which side is inside."""
    at_first, per_column, per_row = weight
    if abs(per_column) < 1e-12:  # a level edge, which the range of rows already respects
        return 0.0, 0.0, 0.0
    grown = at_first + _OVERLAP_PX * (abs(per_column) + abs(per_row))
    return -grown / per_column, -per_row / per_column, per_column


@inner
def _sample(texture: Texels, u: float, v: float, colour: Pixels, row: int, column: int) -> None:
    """Bilinear, at a position in 256ths of a texel."""
    end = TILE * 256 - 1
    x, y = min(max(int(u + 0.5), 0), end), min(max(int(v + 0.5), 0), end)
    above, s, t = (y >> 8) * (TILE + 1) + (x >> 8), x & 255, y & 255
    upper = _between(texture, above, s) >> 4 & 0xFFF00FFF00FFF
    lower = _between(texture, above + TILE + 1, s) >> 4 & 0xFFF00FFF00FFF
    mixed = (upper << 8) + (lower - upper) * t + 0x8000080000800
    for k in range(3):
        colour[row, column, k] = mixed >> (20 * k + 12)


@inner
def _between(texture: Texels, left: int, share: int) -> int:
    first, second = texture[np.uint64(left)], texture[np.uint64(left + 1)]
    return int((first << 8) + (second - first) * share)


@inner
def _spread(colour_SS3: Pixels, texture: Texels) -> None:
    for i in range(TILE + 1):
        for j in range(TILE + 1):
            r, g, b = colour_SS3[i, j, 0], colour_SS3[i, j, 1], colour_SS3[i, j, 2]
            texture[i * (TILE + 1) + j] = np.int64(r) | np.int64(g) << 20 | np.int64(b) << 40


@inner
def _square(node: int) -> tuple[int, int, int]:
    return _SQUARES[node, 0], _SQUARES[node, 1], _SQUARES[node, 2]


def _quadtree() -> NDArray[np.int64]:
    """Column, row and side of every node, down to single cells."""
    squares = [(0, 0, TILE)]
    for node in range(_NODES):
        x, y, side = squares[node]
        half = side // 2
        squares += [(x + dx, y + dy, half) for dy in (0, half) for dx in (0, half)]
    return np.array(squares)


_SQUARES = _quadtree()
