"""The Wan VAE: diffusers' modules, run a few frames at a time on state that the caller holds.

Shapes: B batch, C channels, T video frames, F latent frames, H rows, W columns. Video is in
−1…1 and latents are normalised. The first frame of a sequence has a latent frame to itself;
after it, four frames share one.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import AutoencoderKLWan
from torch import Tensor, nn

from worldengine.models.wan.strips import in_strips, join
from worldengine.models.wan.vae_layers import (
    CodecState,
    Kernels,
    Layer,
    OutputLayer,
    Stack,
    pointwise,
)

_MAX_CELLS = 20_000
"""Latent cells in the frames that run together: three frames at 832×480, fewer of larger ones."""


class WanVAE(nn.Module):
    """`frames` and `split` trade speed for memory, and change the result only by rounding."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, base_dim: int = 96):
        super().__init__()
        self.model: Any = AutoencoderKLWan(base_dim=base_dim)
        self.state_per_pixel = 25 * base_dim
        """An upper bound on the values that a decoding `CodecState` holds for each pixel."""
        config = self.model.config
        for name, values in (("mean", config.latents_mean), ("deviation", config.latents_std)):
            column = torch.tensor(values, device="cpu").view(-1, 1, 1, 1)
            self.register_buffer(name, column, persistent=False)
        self.kernels = Kernels()
        self.frames = 3
        """The most latent frames at a time. Past frames are copied once for so many."""
        self.split = in_strips(1)
        """A stream holds the past of every strip, so this stays fixed while one lives."""

    def encode(self, video_BCTHW: Tensor) -> Tensor:
        """The latents of a whole sequence."""
        videos = video_BCTHW.to(self.model.dtype).movedim(1, 4)
        mean_BCFHW = join([self._encode(video)[None] for video in videos], 0).movedim(4, 1)
        return ((mean_BCFHW - self.mean) / self.deviation).contiguous()

    def decode(self, latents_BCFHW: Tensor, stream: CodecState | None = None) -> Tensor:
        """The next frames of a sequence, not clamped. Without a stream, it is a whole one."""
        samples = (latents_BCFHW * self.deviation + self.mean).to(self.model.dtype).movedim(1, 4)
        videos = [self._decode(latents, stream, n)[None] for n, latents in enumerate(samples)]
        return join(videos, 0).movedim(4, 1)

    def _encode(self, video_THWC: Tensor) -> Tensor:
        encoder, scale = self.model.encoder, self.model.config.scale_factor_spatial
        height, width = (side // scale for side in video_THWC.shape[1:3])
        frames = self._at_a_time(height * width)
        # The strips are joined once on the way: at a quarter of the size, where a whole clip is
        # small. The larger layers are thus spared the halo of the smaller ones.
        large, small = [encoder.conv_in, *encoder.down_blocks[:6]], [*encoder.down_blocks[6:]]
        x_THWC = self.split(
            partial(self._run, large, _pieces(video_THWC, frames, 4), scale=2), height
        )
        x_FHWC = self.split(partial(self._run, small, _pieces(x_THWC, frames, 2)), height)
        first, last = encoder.mid_block.resnets
        head = OutputLayer(encoder.norm_out, encoder.conv_out)
        whole = [first, *encoder.mid_block.attentions, last, head]
        x_FHWC = self._run(whole, x_FHWC.split(frames), range(height))
        return pointwise(self.model.quant_conv, x_FHWC)[..., : len(self.mean)]

    def _decode(self, latents_FHWC: Tensor, stream: CodecState | None, sample: int) -> Tensor:
        decoder, scale = self.model.decoder, self.model.config.scale_factor_spatial
        height, width = latents_FHWC.shape[1:3]
        frames = self._at_a_time(height * width)
        first, last = decoder.mid_block.resnets
        whole, local = [decoder.conv_in, first, *decoder.mid_block.attentions], [last]
        for stage in decoder.up_blocks:
            local += [*stage.resnets, *(stage.upsamplers or ())]
        local.append(OutputLayer(decoder.norm_out, decoder.conv_out))
        run = partial(self._run, stream=stream, sample=sample)
        x_FHWC = pointwise(self.model.post_quant_conv, latents_FHWC)
        x_FHWC = run(whole, x_FHWC.split(frames), range(height))
        return self.split(partial(run, local, x_FHWC.split(frames), scale=scale), height)

    def _at_a_time(self, cells: int) -> int:
        return max(1, min(self.frames, _MAX_CELLS // cells))

    def _run(
        self,
        layers: Sequence[Layer],
        pieces: Sequence[Tensor],
        rows: range,
        scale: int = 1,
        stream: CodecState | None = None,
        sample: int = 0,
    ) -> Tensor:
        """These latent rows of the layers' output, which has `scale` rows for each."""
        rows = range(scale * rows.start, scale * rows.stop)
        stack = Stack(layers, rows, self.kernels, {} if stream is None else stream, (sample, rows))
        return join([stack(piece) for piece in pieces], 0)


def _pieces(x_THWC: Tensor, latent_frames: int, per_latent: int) -> Sequence[Tensor]:
    """A sequence, cut after each run of so many latent frames."""
    span = latent_frames * per_latent
    return x_THWC.tensor_split(list(range(span - per_latent + 1, len(x_THWC), span)))
