"""taew2_1, a small stand-in for the Wan VAE. Its layers see one sequence as `[T, C, H, W]`."""

import torch
from torch import Tensor, nn

from worldengine.models.wan.vae_layers import CodecState, Kernels, convolve_doubled


def _conv(before: int, after: int, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(before, after, 3, stride, padding=1, bias=bias)


class CausalBlock(nn.Module):
    """A residual block that also sees the previous frame."""

    def __init__(self, width: int):
        super().__init__()
        self.conv = nn.Sequential(
            _conv(2 * width, width), nn.ReLU(), _conv(width, width), nn.ReLU(), _conv(width, width)
        )

    def forward(self, x: Tensor, stream: CodecState) -> Tensor:
        before = stream[self] if self in stream else torch.zeros_like(x[:1])
        stream[self] = x[-1:].clone()
        return torch.relu(x + self.conv(torch.cat([x, torch.cat([before, x[:-1]])], 1)))


class SplitFrames(nn.Module):
    def __init__(self, width: int, frames: int):
        super().__init__()
        self.conv = nn.Conv2d(width, width * frames, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        grown: Tensor = self.conv(x).unflatten(1, (-1, x.shape[1]))
        return grown.movedim(2, 4).flatten(0, 1).movedim(3, 1)  # the copy keeps channels last


class DoublingConv(nn.Conv2d):
    """Doubles the rows and columns first."""

    def __init__(self, before: int, after: int):
        super().__init__(before, after, 3, padding=1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return convolve_doubled(self, input.movedim(1, 3), Kernels()).movedim(3, 1)


class MergeFrames(nn.Module):
    def __init__(self, width: int, frames: int):
        super().__init__()
        self.conv = nn.Conv2d(width * frames, width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        pooled: Tensor = self.conv(x.reshape(-1, self.conv.in_channels, *x.shape[2:]))
        return pooled


class SoftClamp(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 3 * torch.tanh(x / 3)


class TinyVAE(nn.Module):
    state_per_pixel = 84

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(_conv(3, 64), nn.ReLU())
        for frames in (2, 2, 1):
            self.encoder.extend([MergeFrames(64, frames), _conv(64, 64, stride=2, bias=False)])
            self.encoder.extend(CausalBlock(64) for _ in range(3))
        self.encoder.append(_conv(64, 16))

        self.decoder = nn.Sequential(SoftClamp(), _conv(16, 256), nn.ReLU())
        for width, narrower, frames in ((256, 128, 1), (128, 64, 2), (64, 64, 2)):
            self.decoder.extend(CausalBlock(width) for _ in range(3))
            # The released network doubles in the first place, but splitting acts pixel by pixel.
            self.decoder.extend([nn.Identity(), SplitFrames(width, frames)])
            self.decoder.append(DoublingConv(width, narrower))
        self.decoder.extend([nn.ReLU(), _conv(64, 3)])

    def encode(self, video_BCTHW: Tensor) -> Tensor:
        filler = video_BCTHW[:, :, -1:].expand(-1, -1, -video_BCTHW.shape[2] % 4, -1, -1)
        video_BCTHW, stream = torch.cat([video_BCTHW, filler], 2) / 2 + 0.5, CodecState()
        pieces = [_run(self.encoder, piece, stream) for piece in video_BCTHW.split(4, 2)]
        return torch.cat(pieces, 2).float()

    def decode(self, latents_BCFHW: Tensor, stream: CodecState | None = None) -> Tensor:
        stream = CodecState() if stream is None else stream
        first = 0 if stream else 3
        pieces = [_run(self.decoder, frame, stream) for frame in latents_BCFHW.split(1, 2)]
        return torch.cat(pieces, 2)[:, :, first:].float() * 2 - 1


def _run(layers: nn.Sequential, x_BCTHW: Tensor, stream: CodecState) -> Tensor:
    (sequence_CTHW,) = x_BCTHW.to(next(layers.parameters()).dtype)
    x: Tensor = sequence_CTHW.transpose(0, 1)
    for layer in layers:
        x = layer(x, stream) if isinstance(layer, CausalBlock) else layer(x)
    return x.transpose(0, 1)[None]
