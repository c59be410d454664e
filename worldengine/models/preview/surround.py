"""What `preview` imagines around the photo: the photo itself, mirrored and out of focus."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from worldengine.arrays import Depth, Floats, Pixels, Pose
from worldengine.camera import Camera, transform
from worldengine.geometry.cloud import Cloud, Render
from worldengine.geometry.cube import TURNS, face_camera
from worldengine.geometry.depth.base import FAR_M
from worldengine.geometry.fusion import add_unseen
from worldengine.geometry.patch import Patch

_CLEAR = 1.1
"""A view has seen that there is no mirror image up to this many times its own depth."""
_BAND = 0.15
"""Above and below the photo, this share of its height repeats: sky stays sky, ground ground."""
_BLEND_RAD = 0.3
"""Over this angle beyond the photo, the mirror image gives way to a tiled floor or ceiling."""


class Surround:
    """Six views with depth that cover every direction from where the photo was taken."""

    def __init__(self, photo: Patch, frame_width: int) -> None:
        self._photo = photo
        self._cameras = [
            face_camera(max(frame_width // share, 16) // 16 * 16) for share in (2, 2, 2, 2, 4, 4)
        ]

    def around(self, real: Cloud) -> Cloud:
        """`real`, and the surround wherever that shows nothing and no view saw through it."""
        cloud = real
        for index, (turn, face) in enumerate(zip(TURNS, self._cameras, strict=True)):
            pose = self._photo.pose @ turn
            blank = real.render(pose, face, bridged=True, coloured=False).blank
            if blank.any():
                cloud = add_unseen(cloud, *self._faces[index], pose, face, blank)
        mirrored = cloud.patches[len(real.patches) :]
        for view in real.patches:
            if (view.pose[:3, 3] != self._photo.pose[:3, 3]).any():
                coarse = view.camera.resized(64, 64)
                clear_to = Cloud((view,)).render(view.pose, coarse, coloured=False).depth * _CLEAR
                mirrored = tuple(p.without_nearer(clear_to, view.pose, coarse) for p in mirrored)
        return Cloud(real.patches + mirrored)

    def backdrop(self, pose: Pose, camera: Camera) -> Render:
        """As if the surround travelled with the camera, so that it can never be left behind."""
        centred = pose.copy()
        centred[:3, 3] = 0
        return self._shell.render(centred, camera, bridged=True)

    def outline(self) -> Floats:
        """Points `[N, 3]` on it from the photo's position, a few degrees apart all around."""
        points = []
        for (_, depth), turn, face in zip(self._faces, TURNS, self._cameras, strict=True):
            few = np.s_[:: max(face.width // 16, 1), :: max(face.width // 16, 1)]
            points_N3 = (face.rays()[few] * depth[few][..., None]).reshape(-1, 3)
            points.append(transform(turn, points_N3))
        return np.concatenate(points)

    @cached_property
    def _faces(self) -> list[tuple[Pixels, Depth]]:
        photo = self._photo
        picture = Cloud((photo,)).render(photo.pose, photo.camera, bridged=True)
        mirror = _Mirror(picture.colour, picture.depth, photo.camera)
        return [
            mirror.look(*np.tensordot(turn[:3, :3].astype(np.float32), face.rays(), (1, 2)))
            for turn, face in zip(TURNS, self._cameras, strict=True)
        ]

    @cached_property
    def _shell(self) -> Cloud:
        faces = zip(self._faces, TURNS, self._cameras, strict=True)
        return Cloud(tuple(Patch.cut(*picture, turn, face) for picture, turn, face in faces))


class _Mirror:
    def __init__(self, image: Pixels, depth: Depth, camera: Camera) -> None:
        picture = Image.fromarray(image)
        self.soft, self.hazy = (
            np.asarray(picture.filter(ImageFilter.BoxBlur(camera.width * radius)))
            for radius in (0.0006, 0.03)
        )
        self.depth, self.camera = depth, camera
        self.top, self.bottom = -camera.cy / camera.fy, (camera.height - camera.cy) / camera.fy
        self.ground_m = float(np.median(depth[-1])) * self.bottom

    def look(self, x: Floats, y: Floats, z: Floats) -> tuple[Pixels, Depth]:
        """Colour and depth along rays. A slope is y / z in the photo."""
        azimuth = self._azimuth(x, z)
        level = np.maximum(np.hypot(x, z), 1e-3)
        slope = y / level / np.cos(azimuth)
        edge = slope.clip(self.top, self.bottom)
        beyond = np.arctan(slope) - np.arctan(edge)
        band = _BAND * (self.bottom - self.top)
        across = np.tan(azimuth)
        colour = self._at(self.soft, across, edge - np.sign(beyond) * band * _fold(beyond / band))
        reach = self._at(self.depth, across, edge) / np.cos(azimuth)

        # Above the photo, walls rise and then close over. Below it, the ground goes on, level.
        reach /= np.maximum(-slope / 2, 1)
        far = np.minimum(np.abs(beyond) / _BLEND_RAD, 1)
        below = beyond > 0
        height_m = reach * np.cos(azimuth) * edge * (1 - far) + self.ground_m * far
        depth = np.where(below, height_m / np.maximum(y, 1e-6), reach / level)

        for side, image, limit in (
            (below, self.soft, self.bottom),
            (beyond < 0, self.hazy, self.top),
        ):
            u, v = x[side] / y[side], z[side] / y[side]
            middle = (self.camera.width / 2 - self.camera.cx) / self.camera.fx
            tiled = self._at(
                image,
                middle + 2 * band * (_fold(u) - 0.5),
                limit - np.sign(limit) * band * _fold(v),
            )
            colour[side] = colour[side] + far[side, None] * (
                tiled.astype(np.float32) - colour[side]
            )
        return colour, np.minimum(depth, FAR_M).astype(np.float32)

    def _azimuth(self, x: Floats, z: Floats) -> Floats:
        """The direction within the photo that a direction outside it mirrors."""
        fx, _, cx, _ = self.camera.intrinsics
        left, right = math.atan((0.5 - cx) / fx), math.atan((self.camera.width - cx) / fx)
        view, rest = right - left, math.tau - (right - left)
        # An odd number of mirror images fills the rest of the turn, so both ends meet the photo.
        images = max(2 * round((rest / view - 1) / 2) + 1, 1)
        turned = (np.arctan2(x, z) - left) % math.tau
        phase = np.where(turned < view, turned / view, 1 + (turned - view) * (images / rest))
        return left + view * _fold(phase)

    def _at(self, image: NDArray[Any], across: Floats, slope: Floats) -> NDArray[Any]:
        camera = self.camera
        rows = (slope * camera.fy + camera.cy).astype(int).clip(0, camera.height - 1)
        columns = (across * camera.fx + camera.cx).astype(int).clip(0, camera.width - 1)
        flat: NDArray[Any] = image.reshape(-1, *image.shape[2:])
        return np.asarray(flat.take(rows * camera.width + columns, axis=0))


def _fold(phase: Floats) -> Floats:
    """0 → 0, ±1 → 1, ±2 → 0, and so on."""
    return np.asarray(np.abs(phase - 2 * np.rint(phase / 2)))
