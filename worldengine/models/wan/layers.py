"""Small parts of the transformer. Shapes: B batch, L tokens, D width, N heads, E head size.

Matrix products run in their weights' precision and everything else in float32, so the
precision of a network is decided by how its weights are stored and by nothing else.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldengine.runtime.attention import KERNELS, biased
from worldengine.runtime.tuning import ACTIVE

_THETA = 10_000.0


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.to(self.weight.dtype))


def side_by_side(*parts: nn.Linear) -> Linear:
    """One layer that gives the parts' outputs, joined."""
    whole = Linear(parts[0].in_features, sum(part.out_features for part in parts), device="meta")
    joined = {name: torch.cat([getattr(p, name) for p in parts]) for name in ("weight", "bias")}
    whole.load_state_dict(joined, assign=True)
    return whole.requires_grad_(False)


class FeedForward(nn.Sequential):
    def __init__(self, dim: int, hidden_dim: int):
        super().__init__(Linear(dim, hidden_dim), nn.GELU("tanh"), Linear(hidden_dim, dim))

    def forward(self, input: Tensor) -> Tensor:
        widen, gelu, narrow = self
        # cuBLAS applies this GELU as it writes the product. The operator has no gradient, and on a
        # CPU it is another GELU, so only compiled GPU code uses it.
        if torch.compiler.is_compiling() and not input.is_cpu and isinstance(widen, Linear):
            rows = input.flatten(0, -2).type_as(widen.weight)
            hidden = torch._addmm_activation(widen.bias, rows, widen.weight.T, use_gelu=True)
            hidden = hidden.view(*input.shape[:-1], -1)
        else:
            hidden = gelu(widen(input))
        output: Tensor = narrow(hidden)
        return output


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
    """Softmax attention, `[B, L, D]`, by the kernel of the active tuning."""
    return KERNELS[ACTIVE.get().attention](query_BLNE, key_BLNE, value_BLNE).flatten(2)


def attend_with_bias(
    query_BLNE: Tensor, key_BLNE: Tensor, value_BLNE: Tensor, bias_BNLL: Tensor | None
) -> Tensor:
    """The bias is added to the scores."""
    if bias_BNLL is None:
        return attend(query_BLNE, key_BLNE, value_BLNE)
    return biased(query_BLNE, key_BLNE, value_BLNE, bias_BNLL).flatten(2)


def repeated_key_bias(keys: int, repeats: int, like: Tensor) -> Tensor:
    """A bias under which the last of the keys counts as so many equal ones.

    That key gets the logarithm of their number. What rounding takes from it is taken from the
    other keys too, since in bfloat16 it would change the weight by up to 1.6%.
    """
    logarithm = like.new_full((1, 1, 1, 1), math.log(repeats))
    lost = (logarithm.float() - math.log(repeats)).type_as(like)
    return torch.cat([lost.expand(-1, -1, -1, keys - 1), logarithm], -1)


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
    pairs, (cos, sin) = x_BLNE.unflatten(-1, (-1, 2)), rotary_L1P2.split(1, -1)
    # One formula for both channels of a pair, so that the compiler joins it to the norm before it.
    sign = torch.arange(-1, 2, 2, device=pairs.device)
    return torch.flatten(pairs * cos + pairs.flip(-1) * (sin * sign), -2)


def _angles(positions: Tensor, count: int) -> Tensor:
    steps = torch.arange(count, dtype=torch.float64, device=positions.device)
    return positions.double()[:, None] * torch.exp(steps * (-math.log(_THETA) / count))
