"""What `preview` imagines around the photo: the photo itself, mirrored and out of focus."""

import numpy as np
from PIL import Image, ImageFilter

from worldengine.arrays import Depth, Floats, Pixels, Pose
from worldengine.camera import Camera, make_pose
from worldengine.depth.base import FAR_M
from worldengine.memory.cloud import Cloud, Render
from worldengine.memory.fusion import add_unseen
from worldengine.memory.patch import Patch

_FACES = [(0, 0), (90, 0), (180, 0), (270, 0), (0, 90), (0, -90)]  # a cube's yaw and pitch
_BAND = 0.15
"""Above and below the photo, this share of its height repeats: sky stays sky, ground ground."""


class Surround:
    """Six views with depth that cover every direction from one place."""

    def __init__(self, image: Pixels, depth: Depth, camera: Camera) -> None:
        picture = Image.fromarray(image)
        soft, haze = (
            np.asarray(picture.filter(ImageFilter.BoxBlur(camera.width * radius))).reshape(-1, 3)
            for radius in (0.001, 0.04)
        )
        self._faces: list[tuple[Pixels, Depth, Pose, Camera]] = []
        for yaw, pitch in _FACES:
            side = max(camera.width // (5 if pitch else 2), 16) // 16 * 16
            face, pose = (
                Camera.centred(side, side, side / 2 - 1.5),
                make_pose((0, 0, 0), yaw, pitch),
            )
            rays_HW3 = face.rays() @ pose[:3, :3].T.astype(np.float32)
            pixel_HW, haze_HW, depth_HW = _mirror(rays_HW3, depth, camera)
            sharp = soft[pixel_HW].astype(np.float32)
            colour = sharp + haze_HW[..., None] * (haze[pixel_HW] - sharp)
            self._faces.append((colour.astype(np.uint8), depth_HW, pose, face))
        self._shell = Cloud(tuple(Patch.cut(*face) for face in self._faces))

    def render(self, pose: Pose, camera: Camera) -> Render:
        """As if the surround travelled with the camera, so that it can never be left behind."""
        centred = pose.copy()
        centred[:3, 3] = 0
        return self._shell.render(centred, camera)

    def plant(self, cloud: Cloud, position: Floats) -> Cloud:
        """Make it part of the world, in each direction from `position` that shows nothing."""
        for colour, depth, turn, face in self._faces:
            pose = make_pose(position) @ turn
            unseen = cloud.render(pose, face).canvas.clarity < 0.5
            cloud = add_unseen(cloud, colour, depth, pose, face, unseen)
        return cloud


def _mirror(rays_HW3: Floats, depth: Depth, camera: Camera) -> tuple[Floats, Floats, Depth]:
    """For each ray: the index of a pixel of the photo, how hazy to show it, and its depth."""
    x, y, z = np.moveaxis(rays_HW3, -1, 0)
    fx, fy, cx, cy = camera.intrinsics
    left, right = float(np.arctan((0.5 - cx) / fx)), float(np.arctan((camera.width - cx) / fx))
    view, rest = right - left, 2 * np.pi - (right - left)
    # An odd number of mirror images fills the rest of the turn, so that both ends meet the photo.
    images = max(2 * round((rest / view - 1) / 2) + 1, 1)
    turned = (np.arctan2(x, z) - left) % (2 * np.pi)
    phase = np.where(turned < view, turned / view, 1 + (turned - view) * (images / rest))
    azimuth = left + view * _fold(phase)
    level = np.maximum(np.hypot(x, z), 1e-3)
    slope = y / level / np.cos(azimuth)

    top, bottom = -cy / fy, (camera.height - cy) / fy
    edge = slope.clip(top, bottom)
    beyond = np.arctan(slope) - np.arctan(edge)
    band = _BAND * (bottom - top)
    folded = edge - np.sign(beyond) * band * _fold(np.abs(beyond) / band)

    def rows(slopes: Floats) -> Floats:
        return (slopes * fy + cy).astype(int).clip(0, camera.height - 1)

    columns = (np.tan(azimuth) * fx + cx).astype(int).clip(0, camera.width - 1)
    reach = depth[rows(edge), columns] / np.cos(azimuth)
    # Below the photo the ground goes on at its height; above it, walls rise and then close over.
    reach *= np.where(beyond > 0, edge / np.maximum(slope, 1e-6), 1 / np.maximum(-slope / 2, 1))
    haze = (np.abs(beyond) * 2).clip(0, 1)
    return rows(folded) * camera.width + columns, haze, np.minimum(reach / level, FAR_M)


def _fold(phase: Floats) -> Floats:
    """0 → 0, 1 → 1, 2 → 0, and so on."""
    return 1 - np.abs(phase % 2 - 1)
