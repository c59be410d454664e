"""One transformer block. Shapes: B batch, L tokens, D width, N heads, E head size."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldengine.models.wan.layers import (
    FeedForward,
    LayerNorm,
    Linear,
    RMSNorm,
    attend,
    attend_with_bias,
    modulate,
    rotate,
    side_by_side,
)

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Rotated queries, rotated keys and values, each `[B, L, N, E]`, to a result `[B, L, D]`."""


class Window:
    """An `Attend` over cached keys and values `[L, N, E]`, whose last `tokens` it overwrites.

    A block that is handed one makes its keys and values in those `slots`, which saves their copy.
    """

    def __init__(self, keys: Tensor, values: Tensor, tokens: int):
        self._keys, self._values = keys[None], values[None]
        self.slots = keys[-tokens:][None].detach(), values[-tokens:][None].detach()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.write(key, value)
        return attend(query, self._keys, self._values)

    def write(self, key: Tensor, value: Tensor) -> None:
        for slot, new in zip(self.slots, (key, value), strict=True):
            if new is not slot:
                slot.copy_(new)


def slots_of(attention: Attend) -> tuple[Tensor, Tensor] | None:
    return attention.slots if isinstance(attention, Window) else None


class Context(NamedTuple):
    """One block's keys and values for the prompt and the picture, each `[B, tokens, N, E]`."""

    text: tuple[Tensor, Tensor]
    image: tuple[Tensor, Tensor] | None
    text_bias: Tensor | None = None


class Answers(NamedTuple):
    """What cross-attention found, before it is summed."""

    text_BLD: Tensor
    text_weight_BL1: Tensor | None = None
    image_BLD: Tensor | None = None


class Projections(nn.Module):
    def __init__(self, dim: int, heads: int, eps: float):
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (Linear(dim, dim) for _ in range(4))
        self.norm_q, self.norm_k = RMSNorm(dim, eps), RMSNorm(dim, eps)

    def split(self, tokens_BLD: Tensor) -> Tensor:
        return torch.unflatten(tokens_BLD, -1, (self.heads, -1))


class SelfAttention(Projections):
    def __init__(self, dim: int, heads: int, eps: float):
        super().__init__(dim, heads, eps)
        self.qkv: nn.Module | None = None

    def fuse(self) -> None:
        """Make one matrix product of three. The released tensor names are gone afterwards."""
        self.qkv = side_by_side(self.q, self.k, self.v)
        del self.q, self.k, self.v

    def forward(self, x_BLD: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.qkv is None:
            query, key, value = self.q(x_BLD), self.k(x_BLD), self.v(x_BLD)
        else:
            query, key, value = self.qkv(x_BLD).chunk(3, -1)
        query = rotate(self.split(self.norm_q(query)), rotary)
        key = rotate(self.split(self.norm_k(key)), rotary)
        return query.type_as(value), key.type_as(value), self.split(value)


class CrossAttention(Projections):
    """One query goes into two softmaxes, over the prompt and over the picture."""

    def __init__(self, dim: int, heads: int, eps: float, image: bool):
        super().__init__(dim, heads, eps)
        if image:
            self.k_img, self.v_img = Linear(dim, dim), Linear(dim, dim)
            self.norm_k_img = RMSNorm(dim, eps)

    def read(
        self, text_BLD: Tensor, image_BLD: Tensor | None, text_bias: Tensor | None = None
    ) -> Context:
        def pair(key_BLD: Tensor, value_BLD: Tensor) -> tuple[Tensor, Tensor]:
            return self.split(key_BLD.type_as(value_BLD)), self.split(value_BLD)

        text, image = pair(self.norm_k(self.k(text_BLD)), self.v(text_BLD)), None
        if image_BLD is not None:
            image_BLD = image_BLD.expand(len(text_BLD), -1, -1)
            image = pair(self.norm_k_img(self.k_img(image_BLD)), self.v_img(image_BLD))
        return Context(text, image, text_bias)

    def ask(self, tokens_BLD: Tensor) -> Tensor:
        query_BLD = self.q(tokens_BLD)
        return self.split(self.norm_q(query_BLD).type_as(query_BLD))

    def look(self, query_BLNE: Tensor, context: Context, weight_BL1: Tensor | None) -> Answers:
        query = query_BLNE.expand(len(context.text[0]), -1, -1, -1).contiguous()
        text_BLD = attend_with_bias(query, *context.text, context.text_bias)
        return Answers(text_BLD, weight_BL1, context.image and attend(query, *context.image))

    def combine(self, answers: Answers) -> Tensor:
        result_BLD = answers.text_BLD
        if answers.text_weight_BL1 is not None:
            result_BLD = result_BLD * answers.text_weight_BL1
        if answers.image_BLD is not None:
            result_BLD = result_BLD + answers.image_BLD
        projected: Tensor = self.o(result_BLD)
        return projected


class Block(nn.Module):
    """`project`, `ask` and `update` hold all the work but attention, and are what gets compiled."""

    def __init__(self, dim: int, ffn_dim: int, heads: int, eps: float, image: bool):
        super().__init__()
        self.eps = eps
        self.modulation = nn.Parameter(torch.randn(1, 6, dim) / dim**0.5)
        self.self_attn = SelfAttention(dim, heads, eps)
        self.norm3 = LayerNorm(dim, eps)
        self.cross_attn = CrossAttention(dim, heads, eps, image)
        self.ffn = FeedForward(dim, ffn_dim)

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
        query, key, value = self.project(tokens_BLD, time_B6D, rotary, slots_of(attention))
        if wanted is not None:
            tokens_BLD, query = _first(tokens_BLD, wanted), query[:, :wanted]
            if text_weight_BL1 is not None:
                text_weight_BL1 = _first(text_weight_BL1, wanted)
        change_BLD, query = self.ask(tokens_BLD, attention(query, key, value), time_B6D)
        del key, value
        answers = self.cross_attn.look(query, context, text_weight_BL1)
        return self.update(tokens_BLD, change_BLD, time_B6D, answers)

    def project(
        self,
        tokens_BLD: Tensor,
        time_B6D: Tensor,
        rotary: Tensor,
        slots: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Self-attention's queries, keys and values. The last two go into `slots`, if given."""
        shift, scale, *_ = (self.modulation + time_B6D).chunk(6, 1)
        query, key, value = self.self_attn(modulate(tokens_BLD, shift, scale, self.eps), rotary)
        if slots is None:
            return query, key, value
        slots[0].copy_(key)
        slots[1].copy_(value)
        return query, *slots

    def ask(
        self, tokens_BLD: Tensor, attended_BLD: Tensor, time_B6D: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Self-attention's output, and cross-attention's queries."""
        change_BLD = self.self_attn.o(attended_BLD)
        x = self._attended(tokens_BLD, change_BLD, time_B6D)
        return change_BLD, self.cross_attn.ask(self.norm3(x))

    def update(
        self, tokens_BLD: Tensor, change_BLD: Tensor, time_B6D: Tensor, answers: Answers
    ) -> Tensor:
        *_, shift, scale, gate = (self.modulation + time_B6D).chunk(6, 1)
        x = self._attended(tokens_BLD, change_BLD, time_B6D) + self.cross_attn.combine(answers)
        return torch.addcmul(x, gate, self.ffn(modulate(x, shift, scale, self.eps)))

    def _attended(self, tokens_BLD: Tensor, change_BLD: Tensor, time_B6D: Tensor) -> Tensor:
        """Computed twice, which moves fewer bytes than keeping it in float32."""
        return torch.addcmul(tokens_BLD, (self.modulation + time_B6D)[:, 2:3], change_BLD)


def _first(values_BLD: Tensor, count: int) -> Tensor:
    """Laid out as if there had been no more, so that one compilation serves both cases."""
    if count == values_BLD.shape[1]:
        return values_BLD
    return values_BLD[:, :count].clone(memory_format=torch.contiguous_format)
