"""One transformer block. Shapes: B batch, L tokens, D width, N heads, E head size."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldengine.models.wan.layers import LayerNorm, Linear, RMSNorm, attend, modulate, rotate

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Rotated queries, rotated keys and values, each `[B, L, N, E]`, to a result `[B, L, D]`."""


class Context(NamedTuple):
    """One block's keys and values for the prompt and the picture, each `[B, tokens, N, E]`."""

    text: tuple[Tensor, Tensor]
    image: tuple[Tensor, Tensor] | None


class Projections(nn.Module):
    def __init__(self, dim: int, heads: int, eps: float):
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (Linear(dim, dim) for _ in range(4))
        self.norm_q, self.norm_k = RMSNorm(dim, eps), RMSNorm(dim, eps)

    def split(self, tokens_BLD: Tensor) -> Tensor:
        return torch.unflatten(tokens_BLD, -1, (self.heads, -1))


class CrossAttention(Projections):
    """One query goes into two softmaxes, over the prompt and over the picture."""

    def __init__(self, dim: int, heads: int, eps: float, image: bool):
        super().__init__(dim, heads, eps)
        if image:
            self.k_img, self.v_img = Linear(dim, dim), Linear(dim, dim)
            self.norm_k_img = RMSNorm(dim, eps)

    def read(self, text_BLD: Tensor, image_BLD: Tensor | None) -> Context:
        def pair(key_BLD: Tensor, value_BLD: Tensor) -> tuple[Tensor, Tensor]:
            return self.split(key_BLD.type_as(value_BLD)), self.split(value_BLD)

        text = pair(self.norm_k(self.k(text_BLD)), self.v(text_BLD))
        if image_BLD is None:
            return Context(text, None)
        image_BLD = image_BLD.expand(len(text_BLD), -1, -1)
        return Context(text, pair(self.norm_k_img(self.k_img(image_BLD)), self.v_img(image_BLD)))

    def forward(self, tokens_BLD: Tensor, context: Context, weight_BL1: Tensor | None) -> Tensor:
        key, value = context.text
        query = self.split(self.norm_q(self.q(tokens_BLD))).type_as(value)
        query = query.expand(len(key), -1, -1, -1).contiguous()
        result = attend(query, key, value)
        if weight_BL1 is not None:
            result = result * weight_BL1
        if context.image is not None:
            result = result + attend(query, *context.image)
        projected: Tensor = self.o(result)
        return projected


class Block(nn.Module):
    """`project` and `update` hold all the work but self-attention, and are what gets compiled."""

    def __init__(self, dim: int, ffn_dim: int, heads: int, eps: float, image: bool):
        super().__init__()
        self.eps = eps
        self.modulation = nn.Parameter(torch.randn(1, 6, dim) / dim**0.5)
        self.self_attn = Projections(dim, heads, eps)
        self.norm3 = LayerNorm(dim, eps)
        self.cross_attn = CrossAttention(dim, heads, eps, image)
        self.ffn = nn.Sequential(Linear(dim, ffn_dim), nn.GELU("tanh"), Linear(ffn_dim, dim))

    def forward(
        self,
        tokens_BLD: Tensor,
        time_B6D: Tensor,
        rotary: Tensor,
        attention: Attend,
        context: Context,
        text_weight_BL1: Tensor | None,
        wanted: int | None = None,
    ) -> Tensor:
        """Only the first `wanted` tokens come out; the rest serve as keys and values."""
        query, key, value = self.project(tokens_BLD, time_B6D, rotary)
        if wanted is not None:
            tokens_BLD, query = _first(tokens_BLD, wanted), query[:, :wanted]
            if text_weight_BL1 is not None:
                text_weight_BL1 = _first(text_weight_BL1, wanted)
        attended_BLD = attention(query, key, value)
        return self.update(tokens_BLD, attended_BLD, time_B6D, context, text_weight_BL1)

    def project(
        self, tokens_BLD: Tensor, time_B6D: Tensor, rotary: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        shift, scale, *_ = (self.modulation + time_B6D).chunk(6, 1)
        x, layers = modulate(tokens_BLD, shift, scale, self.eps), self.self_attn
        value = layers.split(layers.v(x))
        query = rotate(layers.split(layers.norm_q(layers.q(x))), rotary)
        key = rotate(layers.split(layers.norm_k(layers.k(x))), rotary)
        return query.type_as(value), key.type_as(value), value

    def update(
        self,
        tokens_BLD: Tensor,
        attended_BLD: Tensor,
        time_B6D: Tensor,
        context: Context,
        text_weight_BL1: Tensor | None,
    ) -> Tensor:
        _, _, attention_gate, shift, scale, ffn_gate = (self.modulation + time_B6D).chunk(6, 1)
        x: Tensor = tokens_BLD + attention_gate * self.self_attn.o(attended_BLD)
        x = x + self.cross_attn(self.norm3(x), context, text_weight_BL1)
        return torch.addcmul(x, ffn_gate, self.ffn(modulate(x, shift, scale, self.eps)))


def _first(values_BLD: Tensor, count: int) -> Tensor:
    """Laid out as if there had been no more, so that one compilation serves both cases."""
    if count == values_BLD.shape[1]:
        return values_BLD
    return values_BLD[:, :count].clone(memory_format=torch.contiguous_format)
