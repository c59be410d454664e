"""Small parts of the transformer. Shapes: B batch, L tokens, D width, N heads, E head size.

Matrix products run in their weights' precision and everything else in float32, so the
precision of a network is decided by how its weights are stored and by nothing else.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_THETA = 10_000.0


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.to(self.weight.dtype))


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        gain, bias = self.weight.float(), self.bias.float()
        return F.layer_norm(input.float(), self.normalized_shape, gain, bias, self.eps)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps)


def modulate(tokens_BLD: Tensor, shift_B1D: Tensor, scale_B1D: Tensor, eps: float) -> Tensor:
    return F.layer_norm(tokens_BLD, tokens_BLD.shape[-1:], eps=eps) * (1 + scale_B1D) + shift_B1D


def attend(query_BLNE: Tensor, key_BLNE: Tensor, value_BLNE: Tensor) -> Tensor:
    """Softmax attention, `[B, L, D]`."""
    query, key, value = (x.transpose(1, 2) for x in (query_BLNE, key_BLNE, value_BLNE))
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def sinusoid(timestep_B: Tensor, width: int) -> Tensor:
    angles = _angles(timestep_B, width // 2)
    return torch.cat([angles.cos(), angles.sin()], -1).float()


def rotary(times_F: Tensor, rows: int, columns: int, head_size: int) -> Tensor:
    """Cosine and sine `[L, 1, E / 2, 2]` for the tokens of frames at the given time positions."""
    pairs = head_size // 6
    grid = torch.cartesian_prod(
        times_F, *(torch.arange(n, device=times_F.device) for n in (rows, columns))
    )
    shares = (head_size // 2 - 2 * pairs, pairs, pairs)
    angles = torch.cat([_angles(grid[:, axis], n) for axis, n in enumerate(shares)], -1)
    return torch.stack([angles.cos(), angles.sin()], -1).float()[:, None]


def rotate(x_BLNE: Tensor, rotary_L1P2: Tensor) -> Tensor:
    """Turn each pair of adjacent channels; the result is float32."""
    real, imaginary = x_BLNE.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = rotary_L1P2.unbind(-1)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(-2)


def _angles(positions: Tensor, count: int) -> Tensor:
    steps = torch.arange(count, dtype=torch.float64, device=positions.device)
    return positions.double()[:, None] * torch.exp(steps * (-math.log(_THETA) / count))
