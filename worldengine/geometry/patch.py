"""The part of one view that the cloud keeps, cut into tiles so that a sliver costs little."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from worldengine.arrays import Depth, Floats, Mask, Pixels, Pose
from worldengine.camera import Camera, invert, transform
from worldengine.geometry.raster import TILE, drop_nearer, measure_tiles
from worldengine.snapshot import Snapshot, pack, unpack

_SKY_FROM_M = 900


@dataclass(frozen=True, eq=False)
class Patch:
    """N tiles of S × S points, S = TILE + 1: neighbours share an edge, so they join up."""

    pose: Pose
    camera: Camera
    corners_N2: NDArray[np.int32]
    """Each tile's first column and row in the view."""
    colour_NSS3: Pixels
    inverse_NSS: Depth
    """1 / depth; 0 where no point is kept."""
    real: bool = False
    """Whether the user gave these pixels. Otherwise they are mirrored or generated."""

    @classmethod
    def cut(
        cls,
        image: Pixels,
        depth: Depth,
        pose: Pose,
        camera: Camera,
        keep: Mask | None = None,
        real: bool = False,
    ) -> Self:
        wanted = depth > 0 if keep is None else keep & (depth > 0)
        inverse_HW = np.divide(1, depth, out=np.zeros(depth.shape, np.float32), where=wanted)
        padding = [(0, -side % TILE + 1) for side in depth.shape]
        size = TILE + 1
        inverse = sliding_window_view(np.pad(inverse_HW, padding, "edge"), (size, size))
        colour = sliding_window_view(np.pad(image, [*padding, (0, 0)], "edge"), (size, size, 3))
        inner = np.pad(wanted, [(0, -side % TILE) for side in depth.shape], "edge")
        inner = inner.reshape(len(inner) // TILE, TILE, -1, TILE)[:, 1:, :, 1:]
        rows, columns = np.nonzero(inner.max(1).max(-1))
        y, x = rows * TILE, columns * TILE
        return cls(
            pose.copy(),
            camera,
            np.stack([x, y], 1).astype(np.int32),
            np.ascontiguousarray(colour[y, x, 0]),
            np.ascontiguousarray(inverse[y, x]),
            real,
        )

    def __len__(self) -> int:
        return len(self.corners_N2)

    @cached_property
    def mesh(self) -> tuple[Depth, Depth]:
        """What the rasteriser needs to cull and simplify each tile."""
        return measure_tiles(self.inverse_NSS)

    def without_nearer(self, limit: Depth, pose: Pose, camera: Camera) -> Self:
        """Less the points that lie nearer than the depths `limit` in the view from `pose`."""
        warp_54 = warps([self], pose, camera)[0]
        tiles, kept = drop_nearer(self.corners_N2, self.inverse_NSS, self.mesh[0], warp_54, limit)
        if not len(tiles):
            return self
        inverse, ranges, errors = (array.copy() for array in (self.inverse_NSS, *self.mesh))
        inverse[tiles], (ranges[tiles], errors[tiles]) = kept, measure_tiles(kept)
        thinned = replace(self, inverse_NSS=inverse)
        vars(thinned)["mesh"] = ranges, errors
        return thinned

    def near(self, position: Floats, reach_m: float) -> "Patch":
        """The tiles that may hold a point within reach of `position`."""
        fx, fy, cx, cy = self.camera.intrinsics
        local = transform(invert(self.pose), position)
        centres = (self.corners_N2 + TILE / 2 - (cx, cy)) / (fx, fy)
        rays_N3 = np.column_stack([centres, np.ones(len(self))])
        furthest, nearest = 1 / np.maximum(self.mesh[0].T, 1e-9)
        depth = (rays_N3 @ local / (rays_N3**2).sum(1)).clip(nearest, furthest)
        off_m = np.linalg.norm(rays_N3 * depth[:, None] - local, axis=1)
        tiles = off_m < reach_m + depth * TILE / min(fx, fy)
        arrays = self.corners_N2[tiles], self.colour_NSS3[tiles], self.inverse_NSS[tiles]
        return Patch(self.pose, self.camera, *arrays)

    def grid(self, stride: int = 1) -> tuple[Floats, Mask]:
        """World points `[N, s, s, 3]` at every `stride`-th row and column, and which are kept."""
        offsets = np.arange(0, TILE + 1, stride, dtype=np.float32) + 0.5
        inverse = self.inverse_NSS[:, ::stride, ::stride]
        fx, fy, cx, cy = self.camera.intrinsics
        corners = self.corners_N2.astype(np.float32)[:, None, None]
        depth = 1 / np.where(inverse > 0, inverse, 1)
        x = (corners[..., 0] + offsets - cx) / fx * depth
        y = (corners[..., 1] + offsets[:, None] - cy) / fy * depth
        points = transform(self.pose.astype(np.float32), np.stack([x, y, depth], -1).reshape(-1, 3))
        return points.reshape(*inverse.shape, 3), inverse > 0

    def points(self, stride: int = 1) -> tuple[Floats, Pixels]:
        """The kept points, each once, and their colours. The sky is no surface."""
        points, kept = self.grid(stride)
        kept &= self.inverse_NSS[:, ::stride, ::stride] > 1 / _SKY_FROM_M
        kept[:, -1] = kept[:, :, -1] = False
        return points[kept], self.colour_NSS3[:, ::stride, ::stride][kept]

    def snapshot(self) -> Snapshot:
        """Only `depth` can change later."""
        camera = np.array(astuple(self.camera), np.float64)
        view = pack(pose=self.pose, camera=camera, corners=self.corners_N2, colour=self.colour_NSS3)
        return {"view": view, "depth": pack(inverse=self.inverse_NSS)}

    @classmethod
    def restore(cls, parts: Snapshot, real: bool) -> Self:
        view = unpack(parts["view"])
        width, height, *intrinsics = view["camera"].tolist()
        camera = Camera(int(width), int(height), *intrinsics)
        inverse = unpack(parts["depth"])["inverse"]
        return cls(view["pose"], camera, view["corners"], view["colour"], inverse, real)


def warps(patches: Sequence[Patch], pose: Pose, camera: Camera) -> NDArray[np.float64]:
    """`[N, 5, 4]`: how the rasteriser takes each patch to a view. It counts from pixel centres."""
    K_N33 = np.tile(np.eye(3), (len(patches) + 1, 1, 1))
    K_N33[:, [0, 1, 0, 1], [0, 1, 2, 2]] = [
        camera.intrinsics,
        *(p.camera.intrinsics for p in patches),
    ]
    K_N33[:, :2, 2] -= 0.5
    K_new, K_old = K_N33[0], K_N33[1:]
    T_new_old = invert(pose) @ np.array([patch.pose for patch in patches])
    R, t = T_new_old[:, :3, :3], T_new_old[:, :3, 3:]
    warps_N54 = np.empty((len(patches), 5, 4))
    warps_N54[:, :3, :3], warps_N54[:, :3, 3:] = K_new @ R @ np.linalg.inv(K_old), K_new @ t
    warps_N54[:, 3, :2], warps_N54[:, 3, 2:] = 1 / K_old[:, [0, 1], [0, 1]], K_old[:, :2, 2]
    warps_N54[:, 4, :3], warps_N54[:, 4, 3] = (-R.mT @ t)[..., 0], camera.fx / K_old[:, 0, 0]
    return warps_N54
