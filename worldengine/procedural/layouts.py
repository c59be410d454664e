"""What stands where in a street, a room or open terrain. Plain Python: no tensors yet."""

import math
from dataclasses import dataclass, field
from random import Random
from typing import Literal, NamedTuple, get_args

from worldengine.procedural.materials import BAY_M, ROAD_M, Material

Kind = Literal["street", "room", "terrain"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Triple = tuple[float, float, float]

EYE_M = 1.6

PAINTS: dict[str, Triple] = {
    "red": (0.72, 0.36, 0.29),
    "yellow": (0.9, 0.74, 0.38),
    "green": (0.38, 0.54, 0.3),
    "blue": (0.42, 0.56, 0.72),
    "white": (0.88, 0.86, 0.8),
    "brown": (0.56, 0.43, 0.32),
}
UNPAINTED = len(PAINTS)
_FACADES = (Material.BRICK, Material.BRICK, Material.PLASTER, Material.PLASTER, Material.OFFICE)


class Solid(NamedTuple):
    """A box, or the ellipsoid inside it. World axes: y points down."""

    centre: Triple
    half: Triple
    colour: Triple
    material: Material
    paint: int
    """Its colour's place in `PAINTS`, from which captions are made."""
    slide: float = 0.0
    """How far it moves along x when the door opens."""


@dataclass
class Layout:
    kind: Kind
    random: Random
    sun: Triple
    """Towards the sun."""
    zenith: Triple
    horizon: Triple
    boxes: list[Solid] = field(default_factory=list)
    balls: list[Solid] = field(default_factory=list)

    def add(
        self,
        foot: Triple,
        size: Triple,
        colour: str | Triple,
        material: Material = Material.PLAIN,
        *,
        ball: bool = False,
        slide: float = 0.0,
    ) -> None:
        """Stand a solid on `foot`: x, height above the ground, z."""
        paint = list(PAINTS).index(colour) if isinstance(colour, str) else UNPAINTED
        r, g, b = PAINTS[colour] if isinstance(colour, str) else colour
        tone, warmth = self.random.uniform(0.85, 1.1), self.random.uniform(-0.03, 0.03)
        (x, up, z), (width, height, length) = foot, size
        solid = Solid(
            (x, EYE_M - up - height / 2, z),
            (width / 2, height / 2, length / 2),
            (r * tone + warmth * r, g * tone, b * tone - warmth * b),
            material,
            paint,
            slide,
        )
        (self.balls if ball else self.boxes).append(solid)

    def any_paint(self) -> str:
        return self.random.choice(list(PAINTS))


def lay_out(seed: int, kind: Kind | None = None) -> Layout:
    """Without a `kind`, consecutive seeds take the kinds in turn."""
    random = Random(seed)
    kind = kind or KINDS[seed % len(KINDS)]
    bearing, rise = random.uniform(0, math.tau), random.uniform(0.6, 1.15)
    level, haze = math.cos(rise), random.random() ** 2
    layout = Layout(
        kind,
        random,
        sun=(math.sin(bearing) * level, -math.sin(rise), math.cos(bearing) * level),
        zenith=(0.2 + 0.4 * haze, 0.42 + 0.26 * haze, 0.82),
        horizon=(0.76 + 0.16 * haze, 0.86, 0.95 - 0.15 * haze),
    )
    {"street": _street, "room": _room, "terrain": _terrain}[kind](layout)
    return layout


def _street(world: Layout) -> None:
    random = world.random
    middle, pavement = random.uniform(-1, 0.2) - 0.6, random.uniform(2.5, 4)
    world.add((0, -1.02, 0), (800, 1, 800), (0.4, 0.4, 0.4))
    world.add((middle, -1, 0), (ROAD_M, 1, 130), (0.36, 0.36, 0.38), Material.ROAD)
    for side in (-1, 1):
        kerb = middle + side * ROAD_M / 2
        foot = (kerb + side * pavement / 2, 0, 0)
        world.add(foot, (pavement, 0.12, 130), (0.66, 0.63, 0.58), Material.PAVING)
        z = -42 + random.uniform(0, BAY_M)
        while z < 48:
            length = BAY_M * random.randint(3, 6)
            x = kerb + side * (pavement + 4.5 - random.uniform(0, 0.5))
            _building(world, x, z + length / 2, 9, length)
            z += length
        for z in range(-18, 36, 13):
            _tree(world, kerb + side * 0.8, z + random.uniform(0, 5), random.uniform(0.8, 1.1))
        _car(world, kerb - side * 1.05, random.choice((-9, 9, 14)) + random.uniform(0, 4))
    for z in (-46, 52):
        _building(world, middle, z, 24, 6)


def _building(world: Layout, x: float, z: float, width: float, length: float) -> None:
    height = BAY_M * world.random.randint(1, 4)
    facade = world.random.choice(_FACADES)
    world.add((x, 0, z), (width, BAY_M, length), world.any_paint(), Material.SHOP)
    world.add((x, BAY_M, z), (width + 0.3, height, length), world.any_paint(), facade)
    world.add((x, BAY_M + height, z), (width + 1, 0.4, length + 0.2), (0.8, 0.77, 0.72))


def _tree(world: Layout, x: float, z: float, scale: float, paint: str = "green") -> None:
    world.add((x, 0, z), (0.22 * scale, 3.2 * scale, 0.22 * scale), (0.33, 0.25, 0.19))
    for up, spread in ((2.4, 0.7), (2.7, 0.7), (3.5, 0.2)):
        dx, dz = (world.random.uniform(-spread, spread) * scale for _ in range(2))
        width = world.random.uniform(1.8, 2.5) * scale
        foot = (x + dx, up * scale, z + dz)
        world.add(foot, (width, width * 0.85, width), paint, Material.LEAVES, ball=True)


def _car(world: Layout, x: float, z: float) -> None:
    paint = world.any_paint()
    world.add((x, 0.25, z), (1.7, 0.6, 4), paint)
    world.add((x, 0.85, z), (1.5, 0.45, 2.1), (0.12, 0.17, 0.22))
    world.add((x, 1.3, z), (1.54, 0.06, 2.16), paint)
    for dx in (-0.78, 0.78):
        for dz in (-1.3, 1.3):
            world.add((x + dx, 0, z + dz), (0.3, 0.64, 0.64), (0.08, 0.08, 0.08), ball=True)


def _room(world: Layout) -> None:
    random = world.random
    left, right, back, front = (sign * random.uniform(3, 5) for sign in (-1, 1, -1, 1))
    x, z, width, length = (left + right) / 2, (back + front) / 2, right - left, front - back
    height, gap, door = random.uniform(2.8, 3.4), random.uniform(1.4, 2), random.uniform(-0.8, 0.8)
    floor = random.choice((Material.PLANKS, Material.PAVING))
    world.add((0, -1.02, 0), (800, 1, 800), (0.42, 0.6, 0.26), Material.GRASS)
    world.add((x, -1, z), (width, 1, length), (0.62, 0.47, 0.33), floor)
    world.add((x, height, z), (width, 0.2, length), (0.95, 0.94, 0.9))
    for wall_x in (left, right):
        world.add((wall_x, 0, z), (0.2, height, length), world.any_paint(), Material.WALL)
    world.add((x, 0, back), (width, height, 0.2), world.any_paint(), Material.WALL)

    paint = world.any_paint()
    jambs = door - gap / 2, door + gap / 2
    for start, end, up in ((left, jambs[0], 0), (*jambs, 2.3), (jambs[1], right, 0)):
        world.add(((start + end) / 2, up, front), (end - start, height - up, 0.2), paint)
    world.add((door, 0, front), (gap, 2.3, 0.08), (0.3, 0.18, 0.11), Material.PLANKS, slide=gap)
    _tree(world, door + random.uniform(-3, 3), front + 14, 1)

    for _ in range(8):
        size = random.uniform(0.5, 1.2), random.uniform(0.4, 2), random.uniform(0.5, 1.6)
        foot = random.choice((left + 0.7, right - 0.7)), 0, random.uniform(back + 1, front - 1)
        material = Material.SHELVES if size[1] > 1.3 else Material.PLAIN
        world.add(foot, size, world.any_paint(), material)
    world.add((x, 0, z), (width / 2, 0.02, length / 2), world.any_paint(), Material.LEAVES)


def _terrain(world: Layout) -> None:
    random = world.random
    ground = random.choice(((0.4, 0.54, 0.24), (0.4, 0.54, 0.24), (0.72, 0.63, 0.42)))
    world.add((0, -1, 0), (800, 1, 800), ground, Material.GRASS)

    def somewhere(nearest: float, farthest: float) -> tuple[float, float]:
        bearing, distance = random.uniform(0, math.tau), random.uniform(nearest, farthest)
        return math.sin(bearing) * distance, math.cos(bearing) * distance

    for _ in range(14):
        (x, z), height = somewhere(75, 140), random.uniform(6, 26)
        size = random.uniform(70, 130), height * 6, random.uniform(70, 130)
        world.add((x, -5 * height, z), size, world.any_paint(), Material.ROCK, ball=True)
    for _ in range(10):
        paint = random.choice(("green", "green", "green", "yellow", "red"))
        _tree(world, *somewhere(7, 28), random.uniform(1, 1.8), paint)
    for _ in range(6):
        (x, z), width = somewhere(4, 18), random.uniform(0.6, 2.2)
        size = width, width * 0.8, width * 1.2
        world.add((x, -width / 3, z), size, (0.55, 0.54, 0.5), Material.LEAVES, ball=True)
