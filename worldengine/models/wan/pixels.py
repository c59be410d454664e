"""Between 8-bit frames `[T, H, W, 3]` and the networks' video, `[1, 3, T, H, W]` in −1…1."""

import torch
from torch import Tensor

from worldengine.arrays import Pixels
from worldengine.errors import StepFailed


def to_video(frames_THW3: Pixels | Tensor, device: torch.device) -> Tensor:
    frames = frames_THW3 if isinstance(frames_THW3, Tensor) else torch.tensor(frames_THW3)
    return frames.to(device).movedim(-1, 0)[None] / 127.5 - 1


def to_frames(video_BCTHW: Tensor) -> Pixels:
    """Waits for the device. From a GPU, the frames are in pinned memory until they are dropped."""
    video_THWC = video_BCTHW[0].movedim(0, -1)
    total = video_THWC.sum(dtype=torch.float32)
    levels = video_THWC.to(torch.float32, copy=True).add_(1).mul_(127.5).round_().clamp_(0, 255)
    on_host = levels.byte().contiguous().to("cpu", non_blocking=levels.is_cuda)
    if not total.isfinite():  # reading this also waits for the copy, which was queued before
        raise StepFailed("The model's output holds NaN. The world is unchanged; try again.")
    frames: Pixels = on_host.numpy()
    return frames
