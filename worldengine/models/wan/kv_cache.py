"""The causal model's attention window: the sink, the previous block and the current one.

A model has one window, at fixed addresses, which its CUDA graphs are bound to. Each world keeps
only its `past` and copies it in when its turn comes, so one set of graphs serves any number of
worlds and a pass changes nothing of theirs.

Keys are kept rotated, for the place that they have in the window. Shapes: Y layers, K keys and
values, L tokens of a block, N heads, E head size.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from worldengine.models.wan.block import Attend
from worldengine.models.wan.dit import Conditioning, DiT
from worldengine.models.wan.layers import attend, rotary, rotate
from worldengine.runtime.accelerator import Accelerator


@dataclass(frozen=True)
class BlockInput:
    """One block of one world."""

    past_YKLNE: Tensor | None
    """The sink and then the previous block, as far as they exist."""
    given: Conditioning


def _slide(window_KLNE: Tensor, back: Tensor, decay: float) -> Tensor:
    """One layer's next past: the previous block joins the sink, and the current one follows it."""
    keys, values = window_KLNE.unflatten(1, (3, -1))
    moved = torch.stack([rotate(keys[1:], back).type_as(keys), values[1:]])
    sink = decay * torch.stack([keys[0], values[0]]) + (1 - decay) * moved[:, 0]
    return torch.cat([sink, moved[:, 1]], 1)


class KVCache:
    def __init__(
        self, dit: DiT, accelerator: Accelerator, block: tuple[int, int, int], decay: float
    ):
        """`block` is the latent frames, rows and columns of one block's tokens."""
        config, device = dit.config, accelerator.device
        head_size = config.dim // config.num_heads
        self._dit, self._decay = dit, decay
        self._frames, self._tokens = block[0], math.prod(block)
        shape = (config.num_layers, 2, 3 * self._tokens, dit.heads_held(self._tokens), head_size)
        self._slots_YKLNE = torch.zeros(shape, device=device, dtype=accelerator.dtype)
        self._back = rotary(torch.tensor([-self._frames]).to(device), 1, 1, head_size)
        self._given: Conditioning
        self._owner: Conditioning | None = None
        self._slide = accelerator.compiled(_slide)
        self._denoise = [accelerator.graphed(partial(self._predict, place)) for place in range(3)]
        self._refresh = [accelerator.graphed(partial(self._rewrite, place)) for place in range(3)]

    @property
    def past_bytes(self) -> int:
        """The most that one world keeps."""
        return self._slots_YKLNE.nbytes * 2 // 3

    def first_time(self, past_YKLNE: Tensor | None) -> int:
        """The time position of the block that follows this past."""
        return self._frames * self._place(past_YKLNE)

    def velocity(self, turn: BlockInput, x_BCFHW: Tensor, timestep: Tensor) -> Tensor:
        return self._denoise[self._enter(turn)](x_BCFHW, timestep)

    def remember(self, turn: BlockInput, clean_BCFHW: Tensor) -> Tensor:
        """The past after this block. The turn's own is used up."""
        place = self._enter(turn)
        self._refresh[place](clean_BCFHW)
        if place < 2:
            return self._slots_YKLNE[:, :, : (place + 1) * self._tokens].clone()
        assert turn.past_YKLNE is not None
        for past_KLNE, window_KLNE in zip(turn.past_YKLNE, self._slots_YKLNE, strict=True):
            past_KLNE.copy_(self._slide(window_KLNE, self._back, self._decay))
        return turn.past_YKLNE

    def _place(self, past_YKLNE: Tensor | None) -> int:
        return 0 if past_YKLNE is None else past_YKLNE.shape[2] // self._tokens

    def _enter(self, turn: BlockInput) -> int:
        if self._owner is not turn.given:
            if self._owner is None:
                self._given = tree_map_only(Tensor, Tensor.clone, turn.given)
            for held, new in zip(tree_leaves(self._given), tree_leaves(turn.given), strict=True):
                if held is not None:
                    held.copy_(new)
            if turn.past_YKLNE is not None:
                self._slots_YKLNE[:, :, : turn.past_YKLNE.shape[2]] = turn.past_YKLNE
            self._owner = turn.given
        return self._place(turn.past_YKLNE)

    def _predict(self, place: int, x_BCFHW: Tensor, timestep: Tensor) -> Tensor:
        velocity: Tensor = self._dit(x_BCFHW, timestep, self._given, self._attention(place))
        return velocity

    def _rewrite(self, place: int, clean_BCFHW: Tensor) -> Tensor:
        key, value = self._dit.last_keys(clean_BCFHW, self._given, self._attention(place))
        self._write(place, -1, key, value)
        return clean_BCFHW  # a graph must give something

    def _attention(self, place: int) -> list[Attend]:
        def over_window(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return attend(query, *self._write(place, layer, key, value).split(1))

        return [partial(over_window, layer) for layer in range(len(self._slots_YKLNE))]

    def _write(self, place: int, layer: int, key: Tensor, value: Tensor) -> Tensor:
        """Overwrite the current block's slot, and give the window up to its end."""
        window_KLNE = self._slots_YKLNE[layer, :, : (place + 1) * self._tokens]
        window_KLNE[:1, -self._tokens :] = key
        window_KLNE[1:, -self._tokens :] = value
        return window_KLNE
