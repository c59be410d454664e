"""A world's point cloud: immutable, so a failed step or a fork needs no copy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from worldengine.arrays import Depth, Floats, Mask, Pixels, Pose
from worldengine.camera import Camera
from worldengine.geometry.canvas import Canvas, close_cracks
from worldengine.geometry.patch import Patch, warps
from worldengine.geometry.raster import TILE, draw_patch
from worldengine.geometry.views import separation
from worldengine.runtime.lazy import Lazy
from worldengine.snapshot import Snapshot, nest, under

MAX_TILES = 16_384
"""4.2 million points in 33 MB: ten whole frames at 832×480. Real views may exceed it."""
MAX_PATCHES = 256

_SIGHT_LINE_RAD = {False: 0.03, True: 0.5}
"""It is wide for the views of a clip, whose errors of depth would otherwise hide one another."""


@dataclass(frozen=True)
class Render:
    """The cloud from one pose."""

    canvas: Canvas

    @property
    def colour(self) -> Pixels:
        return self.canvas.colour

    @cached_property
    def depth(self) -> Depth:
        w = self.canvas.w
        depth: Depth = np.divide(1, w, out=np.zeros_like(w), where=w > 0)
        return depth

    @cached_property
    def trust(self) -> Depth:
        """1 on remembered surface; 0 where there is none, or it is enlarged past recognition."""
        return self.canvas.clarity * ~self.canvas.gap

    @cached_property
    def seen(self) -> Mask:
        return self.trust > 0.5

    @property
    def blank(self) -> Mask:
        return self.canvas.owner < 0

    def over(self, background: Pixels) -> Pixels:
        """What was seen, and `background` elsewhere."""
        picture = background.copy()
        # As items of three bytes: ten times as fast as broadcasting the mask over the channels.
        np.copyto(picture.view("V3")[..., 0], self.colour.view("V3")[..., 0], where=self.seen)
        return picture

    def on_grey(self) -> Pixels:
        """As the released weights expect a guide: mid-grey where nothing was seen."""
        return self.over(np.full_like(self.colour, 127))


@dataclass(frozen=True)
class Cloud:
    patches: tuple[Patch, ...]
    """What the user gave, the photo first, and then what later views added, oldest first."""

    @classmethod
    def of_photo(cls, image: Pixels, depth: Depth, camera: Camera) -> Self:
        return cls((Patch.cut(image, depth, np.eye(4), camera, real=True),))

    @cached_property
    def is_clip(self) -> bool:
        """Whether the user gave views from more than one position."""
        return len({patch.pose[:3, 3].tobytes() for patch in self.patches if patch.real}) > 1

    def real(self) -> "Cloud":
        """Only what the user gave."""
        return Cloud(tuple(patch for patch in self.patches if patch.real))

    def render(
        self,
        pose: Pose,
        camera: Camera,
        bridged: bool = False,
        coloured: bool = True,
        depth_tolerance: float = np.inf,
        into: Pixels | None = None,
    ) -> Render:
        """`bridged` is for a whole picture.

        It fills the space behind edges with the far side's colour, and draws a surface however
        much it is enlarged. Surfaces are simplified as far as the picture does not show it and
        their depth stays within the share `depth_tolerance`. The colours are drawn over `into`.
        """
        canvas = Canvas.blank(camera.width, camera.height, 3 * coloured * (into is None))
        canvas = canvas if into is None else canvas._replace(colour=into)
        meshes = [(p.corners_N2, p.colour_NSS3, p.inverse_NSS, *p.mesh) for p in self.patches]
        warps_N54 = warps(self.patches, pose, camera)
        order: list[int] = np.argsort(self.separations(pose), kind="stable").tolist()
        sight_lines_rad = [_SIGHT_LINE_RAD[p.real and self.is_clip] for p in self.patches]

        def draw(top: int, bottom: int) -> None:
            rows, raised_N54 = canvas.rows(top, bottom), warps_N54.copy()
            raised_N54[:, 1] -= top * raised_N54[:, 2]
            for owner in order:
                view = raised_N54[owner], float(camera.fx), bridged, sight_lines_rad[owner]
                draw_patch(rows, owner, *meshes[owner], *view, depth_tolerance)

        middle = camera.height // 2
        lower = Lazy(lambda: draw(middle, camera.height)).start()
        draw(0, middle)
        lower()
        close_cracks(canvas)
        return Render(canvas)

    def separations(self, pose: Pose) -> Floats:
        """Each real patch's `separation` from `pose`, else infinity. The least is drawn first."""
        poses, real = zip(*((patch.pose, patch.real) for patch in self.patches), strict=True)
        return np.where(real, separation(np.array(poses), pose), np.inf)

    def renders(self, poses: Pose, camera: Camera, coloured: bool = True) -> list[Render]:
        """A render from each pose, on all cores."""
        views = [Lazy(partial(self.render, p, camera, coloured=coloured)).start() for p in poses]
        return [view() for view in views]

    def prefetch(self) -> None:
        """Get ready to be drawn, on another thread."""
        Lazy(lambda: [patch.mesh for patch in self.patches]).start()

    def wait(self) -> None:
        """Return once the cloud has been made."""
        _ = self.patches

    def plus(self, patch: Patch) -> "Cloud":
        """Over the bound, what was seen furthest from here is forgotten; never what is real."""
        if not len(patch):
            return self
        patches = [*self.patches, patch]
        here, real = patch.pose[:3, 3], self.real().patches
        most_tiles = max(MAX_TILES, sum(map(len, real)) + MAX_TILES // 2)
        while (older := patches[len(real) : -1]) and (
            len(patches) > MAX_PATCHES or sum(map(len, patches)) > most_tiles
        ):
            patches.remove(max(older, key=lambda p: np.linalg.norm(p.pose[:3, 3] - here)))
        return Cloud(tuple(patches))

    def points(self, limit: int | None = None) -> tuple[Floats, Pixels]:
        """Positions `[N, 3]` in the world and their colours, evenly thinned to at most `limit`."""
        tiles, stride = sum(map(len, self.patches)), 1
        while limit and stride < TILE and tiles * (TILE // (2 * stride)) ** 2 >= limit:
            stride *= 2
        xyz, rgb = map(np.concatenate, zip(*(p.points(stride) for p in self.patches), strict=True))
        if limit and len(xyz) > limit:
            chosen = np.linspace(0, len(xyz) - 1, limit).astype(int)
            return xyz[chosen], rgb[chosen]
        return xyz, rgb

    def snapshot(self) -> Snapshot:
        named = (nest(str(index), patch.snapshot()) for index, patch in enumerate(self.patches))
        count = len(self.real().patches)
        real = {"0/real": str(count).encode()} if count > 1 else {}
        return real | {name: part for parts in named for name, part in parts.items()}

    @classmethod
    def restore(cls, parts: Mapping[str, bytes]) -> Self:
        count = len({name.partition("/")[0] for name in parts})
        real = int(parts.get("0/real", 1))
        return cls(
            tuple(Patch.restore(under(str(i), parts), i < real) for i in range(max(count, 1)))
        )


class LazyCloud(Cloud):
    """A cloud that may not have been made yet. Whoever reads it waits."""

    def __init__(self, make: Callable[[], Cloud]) -> None:
        self._made = Lazy(lambda: make().patches)

    @property
    def patches(self) -> tuple[Patch, ...]:
        return self._made()
