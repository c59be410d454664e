"""What the world's cloud tells the released networks: a guide, a pull, and what is unseen."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from worldengine.arrays import Floats, Pixels, Pose
from worldengine.camera import Camera
from worldengine.geometry.cloud import Cloud
from worldengine.models.magicworld.specs import RolloutConfig
from worldengine.models.wan.encoders import Codec
from worldengine.models.wan.pixels import to_video

PULL = 0.5
"""How far a remembered pixel draws the model's own toward itself. Not tuned on real weights."""


def guide_frames(cloud: Cloud, camera: Camera, poses: Pose, frame: Pixels) -> Pixels:
    """The cloud along a path, opening with `frame` as the released guide does."""
    return np.stack([frame, *(view.on_grey() for view in cloud.renders(poses[1:], camera))])


def unseen_share(cloud: Cloud, camera: Camera, poses: Pose, side_px: int) -> Floats:
    """For each pose, row and column of patches, the share of its pixels that was never seen."""
    seen_FHW = np.stack([view.seen for view in cloud.renders(poses, camera, coloured=False)])
    patches = seen_FHW.reshape(len(poses), -1, side_px, camera.width // side_px, side_px)
    share_L: Floats = 1 - patches.mean((2, 4), dtype=np.float32).ravel()
    return share_L


def pulled_picture(cloud: Cloud, camera: Camera, pose: Pose, frame: Pixels) -> Pixels:
    """`frame`, drawn toward what is remembered from its pose."""
    known = cloud.render(pose, camera)
    change = PULL * known.trust[..., None] * (known.colour.astype(np.float32) - frame)
    return np.rint(frame + change).astype(np.uint8)


class Pull:
    """Draws the last latent frames along a path toward the remembered ones, where there are any."""

    def __init__(
        self,
        cloud: Cloud,
        camera: Camera,
        poses: Pose,
        config: RolloutConfig,
        codec: Codec,
        device: torch.device,
    ):
        frames, stride, side_px = config.block_frames, config.frame_stride, config.pixel_stride
        views = cloud.renders(poses, camera)
        video = to_video(np.stack([view.on_grey() for view in views]), device)
        self._target_BCFHW = codec.encode(video)[:, :, -frames:]
        # A latent cell counts if all its pixels, and its neighbours', were seen in all its frames.
        unseen = torch.from_numpy(
            np.stack([~view.seen for view in views[:1] * (stride - 1) + views])
        )
        unseen = F.max_pool3d(unseen.to(device)[None].float(), (stride, side_px, side_px))
        self._weight_1FHW = PULL * (1 - F.max_pool2d(unseen[:, -frames:], 3, 1, 1))

    def __call__(self, clean_BCFHW: Tensor) -> Tensor:
        return clean_BCFHW.lerp(self._target_BCFHW, self._weight_1FHW)
