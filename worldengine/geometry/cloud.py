"""A world's point cloud: immutable, so a failed step or a fork needs no copy."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from worldengine.arrays import Depth, Floats, Mask, Pixels, Pose
from worldengine.camera import Camera, invert
from worldengine.geometry.canvas import Canvas, close_cracks
from worldengine.geometry.patch import Patch
from worldengine.geometry.raster import TILE, draw_patch
from worldengine.snapshot import Snapshot, nest, under

MAX_TILES = 16_384
"""4.2 million points in 33 MB: ten whole frames at 832×480."""
MAX_PATCHES = 256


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

    def on_grey(self) -> Pixels:
        """As the released weights expect a guide: mid-grey where nothing was seen."""
        return np.where(self.seen[..., None], self.colour, np.uint8(127))


@dataclass(frozen=True)
class Cloud:
    patches: tuple[Patch, ...]
    """The photo, then what later views added, oldest first."""

    @classmethod
    def of_photo(cls, image: Pixels, depth: Depth, camera: Camera) -> Self:
        return cls((Patch.cut(image, depth, np.eye(4), camera),))

    def render(self, pose: Pose, camera: Camera, bridged: bool = False) -> Render:
        """`bridged` is for a whole picture.

        It fills the space behind edges with the far side's colour, and draws a surface however
        much it is enlarged.
        """
        canvas = Canvas.blank(camera.width, camera.height)
        T_camera_world = invert(pose)
        for owner, patch in enumerate(self.patches):
            T_camera_patch = T_camera_world @ patch.pose
            draw_patch(
                canvas,
                owner,
                patch.corners_N2,
                patch.colour_NSS3,
                patch.inverse_NSS,
                *patch.mesh,
                _warp(patch.camera, camera, T_camera_patch),
                float(np.linalg.norm(T_camera_patch[:3, 3])),
                float(camera.fx),
                bridged,
            )
        close_cracks(canvas)
        return Render(canvas)

    def plus(self, patch: Patch) -> "Cloud":
        """Over the bound, what was seen furthest from here is forgotten; never the photo."""
        if not len(patch):
            return self
        patches = [*self.patches, patch]
        here = patch.pose[:3, 3]
        while len(patches) > 2 and (
            len(patches) > MAX_PATCHES or sum(map(len, patches)) > MAX_TILES
        ):
            patches.remove(max(patches[1:-1], key=lambda p: np.linalg.norm(p.pose[:3, 3] - here)))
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
        return {name: part for parts in named for name, part in parts.items()}

    @classmethod
    def restore(cls, parts: Mapping[str, bytes]) -> Self:
        count = len({name.partition("/")[0] for name in parts})
        return cls(tuple(Patch.restore(under(str(i), parts)) for i in range(max(count, 1))))


class PendingCloud(Cloud):
    """A cloud that another thread is still making. Whoever reads it waits."""

    def __init__(self, making: Future[tuple[Patch, ...]]) -> None:
        self._making = making

    @property
    def patches(self) -> tuple[Patch, ...]:
        return self._making.result()


def _warp(old: Camera, new: Camera, T_new_old: Pose) -> Pose:
    """The rasteriser's description of a change of camera. It counts from pixel centres."""
    K_old, K_new = old.matrix, new.matrix
    K_old[:2, 2] -= 0.5
    K_new[:2, 2] -= 0.5
    R, t = T_new_old[:3, :3], T_new_old[:3, 3]
    warp = np.empty((5, 4))
    warp[:3, :3], warp[:3, 3] = K_new @ R @ np.linalg.inv(K_old), K_new @ t
    warp[3] = 1 / old.fx, 1 / old.fy, *K_old[:2, 2]
    warp[4] = *(-R.T @ t), new.fx / old.fx
    return warp
