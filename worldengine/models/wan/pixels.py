"""Between 8-bit frames `[T, H, W, 3]` and the networks' video, `[1, 3, T, H, W]` in −1…1."""

import torch
from torch import Tensor

from worldengine.arrays import Pixels
from worldengine.errors import StepFailed


def to_video(frames_THW3: Pixels | Tensor, device: torch.device) -> Tensor:
    frames = frames_THW3 if isinstance(frames_THW3, Tensor) else torch.tensor(frames_THW3)
    return frames.to(device).movedim(-1, 0)[None] / 127.5 - 1


def to_frames(video_BCTHW: Tensor) -> Pixels:
    """Waits for the device."""
    finite = video_BCTHW.isfinite().all()
    levels = video_BCTHW[0].movedim(0, -1).float().add(1).mul_(127.5).round_().clamp_(0, 255)
    frames: Pixels = levels.byte().contiguous().cpu().numpy()
    if not finite:
        raise StepFailed("The model's output holds NaN. The world is unchanged; try again.")
    return frames
