"""The Wan VAE: diffusers' modules, run a latent frame at a time on state that the caller holds.

Shapes: B batch, C channels, T video frames, F latent frames, H rows, W columns. Video is in
−1…1 and latents are normalised. The first frame of a sequence has a latent frame to itself;
after it, four frames share one.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import (
    AutoencoderKLWan,
    WanAttentionBlock,
    WanResample,
    WanResidualBlock,
)
from torch import Tensor, nn

CodecState = dict[nn.Module, Tensor]
"""What each layer keeps of earlier frames. Empty at the start of a sequence; updated in place."""


class Codec(Protocol):
    state_per_pixel: int
    """An upper bound on the values that a decoding `CodecState` holds for each pixel of a frame."""

    def encode(self, video_BCTHW: Tensor) -> Tensor:
        """The latents of a whole sequence."""

    def decode(self, latents_BCFHW: Tensor, stream: CodecState) -> Tensor:
        """The next frames of a sequence, not clamped."""


def convolve(conv: Any, x_BCTHW: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
    """A causal convolution, and the two frames that its next call needs."""
    padding = (0, conv.kernel_size[1] // 2, conv.kernel_size[2] // 2)
    if past is None:
        # Only zeros precede the opening frame, so two of the three taps add nothing.
        y = F.conv3d(x_BCTHW, conv.weight[:, :, -1:], conv.bias, padding=padding)
        return y, _channels_last(torch.cat([torch.zeros_like(x_BCTHW), x_BCTHW], 2))
    x_BCTHW = torch.cat([past, x_BCTHW], 2)
    y = F.conv3d(x_BCTHW, conv.weight, conv.bias, padding=padding)
    return y, x_BCTHW[:, :, -2:].clone(memory_format=torch.channels_last_3d)


def activate(norm: nn.Module, conv: Any, x: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
    return convolve(conv, F.silu(norm(x)), past)


def residual(
    block: Any, x: Tensor, first: Tensor | None, second: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    y, first = activate(block.norm1, block.conv1, x, first)
    y, second = activate(block.norm2, block.conv2, y, second)
    if isinstance(block.conv_shortcut, nn.Conv3d):
        x = _pointwise(block.conv_shortcut, x)
    return x + y, first, second


class Layers(NamedTuple):
    activate: Callable[..., tuple[Tensor, Tensor]]
    residual: Callable[..., tuple[Tensor, Tensor, Tensor]]


_PLAIN = Layers(activate, residual)


class WanVAE(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, base_dim: int = 96):
        super().__init__()
        self.model: Any = AutoencoderKLWan(base_dim=base_dim)
        self.state_per_pixel = 25 * base_dim
        config = self.model.config
        for name, values in (("mean", config.latents_mean), ("deviation", config.latents_std)):
            column = torch.tensor(values, device="cpu").view(-1, 1, 1, 1)
            self.register_buffer(name, column, persistent=False)
        self.steady = _PLAIN
        """What decodes past the opening frame; an accelerator puts compiled versions here."""

    def encode(self, video_BCTHW: Tensor) -> Tensor:
        encoder, stream = self.model.encoder, CodecState()
        video_BCTHW = video_BCTHW.to(self.model.dtype)
        pieces = video_BCTHW.tensor_split(list(range(1, video_BCTHW.shape[2], 4)), 2)
        layers = [*encoder.down_blocks, *_middle(encoder)]
        features = torch.cat([self._run(encoder, layers, piece, stream) for piece in pieces], 2)
        mean_BCFHW = _pointwise(self.model.quant_conv, features)[:, : len(self.mean)]
        return ((mean_BCFHW - self.mean) / self.deviation).contiguous()

    def decode(self, latents_BCFHW: Tensor, stream: CodecState) -> Tensor:
        decoder = self.model.decoder
        layers = _middle(decoder)
        for stage in decoder.up_blocks:
            layers += [*stage.resnets, *(stage.upsamplers or ())]
        frames = (latents_BCFHW * self.deviation + self.mean).to(self.model.dtype).split(1, 2)
        pieces = (_pointwise(self.model.post_quant_conv, frame.contiguous()) for frame in frames)
        return torch.cat([self._run(decoder, layers, piece, stream) for piece in pieces], 2)

    def _run(self, half: Any, layers: Iterable[nn.Module], x: Tensor, stream: CodecState) -> Tensor:
        head, block = self.steady if stream and half is self.model.decoder else _PLAIN
        x, stream[half.conv_in] = convolve(
            half.conv_in, _channels_last(x), stream.get(half.conv_in)
        )
        for layer in layers:
            x = _channels_last(x)
            if isinstance(layer, WanResidualBlock):
                first, second = layer.conv1, layer.conv2
                x, stream[first], stream[second] = block(
                    layer, x, stream.get(first), stream.get(second)
                )
            elif isinstance(layer, WanAttentionBlock):
                x = layer(x)
            elif isinstance(layer, WanResample):
                x = _resample(layer, x, stream)
        out = half.conv_out
        x, stream[out] = head(half.norm_out, out, _channels_last(x), stream.get(out))
        return x


def _resample(layer: Any, x: Tensor, stream: CodecState) -> Tensor:
    """Double or halve the rows and columns and, past the opening frame, perhaps the frames."""
    past = stream.get(layer)
    if layer.mode == "upsample3d" and past is None:
        stream[layer] = _channels_last(x.new_zeros(*x.shape[:2], 2, *x.shape[3:]))
    elif layer.mode == "upsample3d":
        x, stream[layer] = convolve(layer.time_conv, x, past)
        x = x.unflatten(1, (2, -1)).permute(0, 3, 1, 4, 5, 2).flatten(1, 2).movedim(-1, 1)

    frames = x.transpose(1, 2).flatten(0, 1)
    if layer.mode.startswith("up"):
        frames = layer.resample[1](F.interpolate(frames, scale_factor=2.0))
    else:
        frames = layer.resample(frames)
    x = torch.unflatten(frames, 0, (len(x), -1)).transpose(1, 2)

    if layer.mode == "downsample3d":
        stream[layer] = x[:, :, -1:].clone()
        if past is not None:
            x = layer.time_conv(torch.cat([past, x], 2))
    return x


def _middle(half: Any) -> list[nn.Module]:
    return [half.mid_block.resnets[0], *half.mid_block.attentions, half.mid_block.resnets[1]]


def _pointwise(conv: nn.Conv3d, x: Tensor) -> Tensor:
    return F.conv3d(x, conv.weight, conv.bias)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last_3d)
