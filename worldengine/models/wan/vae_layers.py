"""Runs the layers of diffusers' Wan VAE on a few frames, and on some of their rows.

Shapes: T frames, H rows, W columns, C channels, P all the pixels of the frames. Channels come
last, as tensor cores want them. All that lies between two convolutions is one pass over memory:
it adds the first one's bias and the skip connection, normalises, and writes behind the two past
frames that the second one needs.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import (
    WanAttentionBlock,
    WanResample,
    WanResidualBlock,
)
from torch import Tensor, nn

CodecState = dict[Hashable, Tensor]
"""What each layer keeps of earlier frames. Empty at the start of a sequence; updated in place."""


class OutputLayer(NamedTuple):
    """The last layer of the encoder or the decoder."""

    norm: nn.Module
    conv: nn.Conv3d


Layer = nn.Conv3d | WanResidualBlock | WanAttentionBlock | WanResample | OutputLayer


def add(x_PC: Tensor, bias_C: Tensor, skip_PC: Tensor) -> None:
    x_PC.add_(bias_C).add_(skip_PC)


def activate(
    out_PC: Tensor, gain_C: Tensor, x_PC: Tensor, bias_C: Tensor | None, skip_PC: Tensor | None
) -> None:
    """Normalise a sum into `out`, and apply SiLU. With a skip, the sum itself is left in `x`."""
    if bias_C is not None and skip_PC is not None:
        add(x_PC, bias_C, skip_PC)
    elif bias_C is not None:
        x_PC = torch.add(x_PC, bias_C, out=out_PC)
    length_P1 = torch.linalg.vector_norm(x_PC, dim=1, keepdim=True, dtype=torch.float32)
    torch.mul(x_PC, len(gain_C) ** 0.5 / length_P1.clamp_min(1e-12), out=out_PC)
    F.silu(out_PC.mul_(gain_C), inplace=True)


def interleave(y_THWC: Tensor, bias_C: Tensor | None) -> Tensor:
    """Doubled frames, from the four convolutions whose outputs share the channels of `y`.

    The second pixel of each pair lies one row or column further on.
    """
    (frames, rows, columns, _), (frame, row, column, _) = y_THWC.shape, y_THWC.stride()
    shape = frames, rows - 1, 2, columns - 1, 2, column // 4
    y = y_THWC.as_strided(shape, (frame, row, row + column // 2, column, column + column // 4, 1))
    doubled = y.contiguous().view(frames, 2 * (rows - 1), 2 * (columns - 1), -1)
    return doubled if bias_C is None else doubled.add_(bias_C)


class Kernels(NamedTuple):
    """The functions that are worth compiling."""

    add: Callable[..., None] = add
    activate: Callable[..., None] = activate
    interleave: Callable[..., Tensor] = interleave


@dataclass
class _Sum:
    """Features whose last terms are not yet added. It is reused, so that old ones are freed."""

    x_THWC: Tensor
    bias_C: Tensor | None = None
    skip_THWC: Tensor | None = None

    def terms(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """For a kernel, which then answers for adding them."""
        bias_C, skip_THWC, self.bias_C, self.skip_THWC = self.bias_C, self.skip_THWC, None, None
        return _pixels(self.x_THWC), bias_C, None if skip_THWC is None else _pixels(skip_THWC)


class Stack:
    """Consecutive layers, run on the pieces of one sequence in their order.

    It gives only the wanted `rows` of the output. Each stage is cut to the rows that those depend
    on, so they are exact: what a cut spoils lies outside them. The layers' past frames are kept in
    `stream` under `name`, and have these rows' shape.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        rows: range,
        kernels: Kernels,
        stream: CodecState,
        name: Hashable,
    ):
        self._layers, self._kernels, self._stream, self._name = layers, kernels, stream, name
        self._rows = [rows]
        for layer in reversed(layers):
            self._rows.insert(0, _rows_read(layer, self._rows[0]))

    def __call__(self, x_THWC: Tensor) -> Tensor:
        top = self._rows[0].start
        now = _Sum(_cut(x_THWC, 0, self._rows[0]).contiguous())
        for layer, rows in zip(self._layers, self._rows, strict=False):
            if isinstance(layer, WanResidualBlock):
                self._residual(layer, now)
            elif isinstance(layer, OutputLayer):
                now.x_THWC = self._activated(layer.norm, layer.conv, now)
                now.x_THWC = _convolve(layer.conv, now.x_THWC, layer.conv.bias)
            elif isinstance(layer, WanAttentionBlock):
                now.x_THWC = _channels_last(layer(_channels_first(self._added(now))))
            elif isinstance(layer, nn.Conv3d):
                now.x_THWC = _convolve(layer, self._continued(layer, self._added(now)), layer.bias)
            elif layer.mode.startswith("up"):
                now.x_THWC = self._upsample(layer, _cut(self._added(now), top, rows))
                top = rows.start * 2
            else:
                now.x_THWC = self._downsample(layer, _cut(self._added(now), top, rows))
                top = rows.start // 2
        return _cut(self._added(now), top, self._rows[-1])

    def _added(self, now: _Sum) -> Tensor:
        if now.skip_THWC is not None:
            self._kernels.add(*now.terms())
        return now.x_THWC

    def _residual(self, block: Any, now: _Sum) -> None:
        frames_THWC = self._activated(block.norm1, block.conv1, now)
        skip_THWC = now.x_THWC
        if isinstance(block.conv_shortcut, nn.Conv3d):
            skip_THWC = pointwise(block.conv_shortcut, skip_THWC)
        now.x_THWC, now.bias_C = _convolve(block.conv1, frames_THWC), block.conv1.bias
        del frames_THWC
        now.x_THWC = self._activated(block.norm2, block.conv2, now)
        now.x_THWC = _convolve(block.conv2, now.x_THWC)
        now.bias_C, now.skip_THWC = block.conv2.bias, skip_THWC

    def _activated(self, norm: Any, conv: nn.Conv3d, now: _Sum) -> Tensor:
        def write(out_THWC: Tensor) -> None:
            self._kernels.activate(_pixels(out_THWC), norm.gamma.flatten(), *now.terms())

        return self._continued(conv, now.x_THWC, write)

    def _continued(
        self, conv: nn.Conv3d, x_THWC: Tensor, write: Callable[[Tensor], object] | None = None
    ) -> Tensor:
        """A causal convolution's input: two past frames, then `x` or what is written for it."""
        frames_THWC = x_THWC.new_empty(2 + len(x_THWC), *x_THWC.shape[1:])
        frames_THWC[:2] = self._stream.pop((self._name, conv), 0)
        if write:
            write(frames_THWC[2:])
        else:
            frames_THWC[2:] = x_THWC
        self._stream[self._name, conv] = frames_THWC[-2:].clone()
        return frames_THWC

    def _upsample(self, layer: Any, x_THWC: Tensor) -> Tensor:
        if layer.mode == "upsample3d":
            x_THWC = self._double_frames(layer.time_conv, x_THWC)
        return convolve_doubled(layer.resample[1], x_THWC, self._kernels)

    def _double_frames(self, conv: Any, x_THWC: Tensor) -> Tensor:
        """The opening frame stays single, and is no part of the others' past."""
        single = int((self._name, conv) not in self._stream)
        frames_THWC = self._continued(conv, x_THWC[single:])
        if len(x_THWC) == single:
            return x_THWC
        pairs_T2HWC = _convolve(conv, frames_THWC).unflatten(3, (2, -1)).movedim(3, 1)
        out_THWC = x_THWC.new_empty(2 * len(x_THWC) - single, *x_THWC.shape[1:])
        out_THWC[:single] = x_THWC[:single]
        torch.add(
            pairs_T2HWC, conv.bias.view(2, 1, 1, -1), out=out_THWC[single:].view_as(pairs_T2HWC)
        )
        return out_THWC

    def _downsample(self, layer: Any, x_THWC: Tensor) -> Tensor:
        padded_TCHW = F.pad(x_THWC, (0, 0, 0, 1, 0, 1)).movedim(3, 1)
        x_THWC = layer.resample[1](padded_TCHW).movedim(1, 3).contiguous()
        return (
            self._halve_frames(layer.time_conv, x_THWC) if layer.mode == "downsample3d" else x_THWC
        )

    def _halve_frames(self, conv: Any, x_THWC: Tensor) -> Tensor:
        """The opening frame passes through, and is the others' past."""
        past_THWC = self._stream.get((self._name, conv))
        self._stream[self._name, conv] = x_THWC[-1:].clone()
        if past_THWC is not None:
            return _convolve(conv, torch.cat([past_THWC, x_THWC]), conv.bias)
        if len(x_THWC) == 1:
            return x_THWC
        return torch.cat([x_THWC[:1], _convolve(conv, x_THWC, conv.bias)])


def pointwise(conv: nn.Conv3d, x_THWC: Tensor) -> Tensor:
    return F.linear(x_THWC, conv.weight.flatten(1), conv.bias)


def convolve_doubled(conv: nn.Conv2d, x_THWC: Tensor, kernels: Kernels) -> Tensor:
    """A 3×3 convolution of `x` with each row and column repeated, for 4/9 of the arithmetic.

    Each of the four pixels that one becomes sees only 2×2 of the original ones, so taps that fall
    on the same are summed, and four 2×2 convolutions run as one before the doubling.
    """
    sums = F.avg_pool2d(conv.weight, 2, 1, 1, divisor_override=1)
    taps = sums.unflatten(2, (2, 2)).unflatten(4, (2, 2)).permute(3, 5, 0, 2, 4, 1).flatten(0, 2)
    y_TCHW = F.conv2d(x_THWC.movedim(3, 1), taps.movedim(3, 1), padding=1)
    return kernels.interleave(y_TCHW.movedim(1, 3).contiguous(), conv.bias)


def _rows_read(layer: Layer, rows: range) -> range:
    """The rows of a layer's input that these rows of its output depend on."""
    if isinstance(layer, WanResample):
        if layer.mode.startswith("down"):
            return range(2 * rows.start, 2 * rows.stop + 1)
        return range(max(rows.start - 1, 0) // 2, rows.stop // 2 + 1)
    assert rows.start == 0 or not isinstance(layer, WanAttentionBlock), "attention reads all rows"
    reach = 2 if isinstance(layer, WanResidualBlock) else 1
    return range(max(rows.start - reach, 0), rows.stop + reach)


def _cut(x_THWC: Tensor, top: int, rows: range) -> Tensor:
    """`x` begins at row `top` of its frames."""
    return x_THWC[:, rows.start - top : rows.stop - top]


def _convolve(conv: nn.Conv3d, x_THWC: Tensor, bias_C: Tensor | None = None) -> Tensor:
    padding = 0, conv.kernel_size[1] // 2, conv.kernel_size[2] // 2
    y_BCTHW = F.conv3d(_channels_first(x_THWC), conv.weight, bias_C, conv.stride, padding)
    return _channels_last(y_BCTHW)


def _pixels(x_THWC: Tensor) -> Tensor:
    return x_THWC.view(-1, x_THWC.shape[-1])


def _channels_first(x_THWC: Tensor) -> Tensor:
    return x_THWC[None].movedim(4, 1)


def _channels_last(x_BCTHW: Tensor) -> Tensor:
    return x_BCTHW[0].movedim(0, 3).contiguous()
