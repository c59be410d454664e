"""The causal model's attention window: the sink, the previous block and the current one.

A model has one window, at fixed addresses, which its CUDA graphs are bound to, so one set of graphs
serves any number of worlds. Each world keeps only its `past`. That of the world which last
finished a block is a view of the window, and moves into memory of its own when another world runs.

Keys are kept rotated, for the place that they have in the window. Shapes: Y layers, K keys and
values, L tokens of a block, N heads, E head size.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from worldengine.models.wan.block import Window
from worldengine.models.wan.dit import Conditioning, DiT
from worldengine.models.wan.layers import rotary, rotate
from worldengine.runtime.accelerator import Accelerator


@dataclass(frozen=True)
class BlockInput:
    """One block of one world."""

    past_YKLNE: Tensor | None
    """The sink and then the previous block, as far as they exist."""
    given: Conditioning


def _slide(keys: Sequence[Tensor], values: Sequence[Tensor], back: Tensor, decay: float) -> None:
    """In a layer's three slots, the previous block joins the sink, and the current one follows."""
    turned = [rotate(key, back).type_as(key) for key in keys[1:]]
    for (sink, previous, _), (joining, following) in ((keys, turned), (values, values[1:])):
        sink.copy_(decay * sink + (1 - decay) * joining)
        previous.copy_(following)


class _Passes:
    """The passes at each place of the window, bound to a copy of one shape of conditioning."""

    def __init__(
        self, dit: DiT, accelerator: Accelerator, places: list[list[Window]], like: Conditioning
    ):
        self._dit, self._given, self._source = dit, tree_map_only(Tensor, Tensor.clone, like), like
        self.denoise = [accelerator.graphed(partial(self._denoise, place)) for place in places]
        self.refresh = [accelerator.graphed(partial(self._refresh, place)) for place in places]

    def show(self, given: Conditioning) -> None:
        """Copy in what is new. A world's contexts stay the same from block to block."""
        for held, old, new in zip(*map(_tensors, (self._given, self._source, given)), strict=True):
            if new is not old:
                held.copy_(new)
        self._source = given

    def _denoise(self, windows: list[Window], x_BCFHW: Tensor, timestep: Tensor) -> Tensor:
        velocity: Tensor = self._dit(x_BCFHW, timestep, self._given, windows)
        return velocity

    def _refresh(self, windows: list[Window], clean_BCFHW: Tensor) -> Tensor:
        windows[-1].write(*self._dit.last_keys(clean_BCFHW, self._given, windows))
        return clean_BCFHW  # a graph must give something


class KVCache:
    """For each block of a world: any number of `velocity` calls, then `remember` to keep it.

    Worlds may take turns between any two calls.
    """

    def __init__(
        self, dit: DiT, accelerator: Accelerator, block: tuple[int, int, int], decay: float
    ):
        """`block` is the latent frames, rows and columns of one block's tokens."""
        config, device, tokens = dit.config, accelerator.device, math.prod(block)
        head_size = config.dim // config.num_heads
        self._decay, self._frames, self._tokens = decay, block[0], tokens
        shape = (config.num_layers, 2, 3 * tokens, dit.heads_held(tokens), head_size)
        self._slots_YKLNE = torch.zeros(shape, device=device, dtype=accelerator.dtype)
        self._back = rotary(torch.tensor([-self._frames]).to(device), 1, 1, head_size)
        self._slide = accelerator.compiled(_slide)
        places = [
            [Window(keys, values, tokens) for keys, values in self._filled(place + 1)]
            for place in range(3)
        ]
        self._bind = partial(_Passes, dit, accelerator, places)
        self._passes: dict[tuple[torch.Size, ...], _Passes] = {}
        self._entered: tuple[Conditioning, _Passes] | None = None
        self._lent: Callable[[], Tensor | None] = lambda: None
        """The past that is a view of the window, unless its world has dropped it."""

    @property
    def past_bytes(self) -> int:
        """The most that one world keeps while others work. A lone world keeps none."""
        return self._filled(2).nbytes

    def first_time(self, past_YKLNE: Tensor | None) -> int:
        """The time position of the block that follows this past."""
        return self._frames * self._place(past_YKLNE)

    def velocity(self, block: BlockInput, x_BCFHW: Tensor, timestep: Tensor) -> Tensor:
        return self._enter(block).denoise[self._place(block.past_YKLNE)](x_BCFHW, timestep)

    def remember(self, block: BlockInput, clean_BCFHW: Tensor) -> Tensor:
        """The past after this block. The one before it is used up."""
        place = self._place(block.past_YKLNE)
        self._enter(block).refresh[place](clean_BCFHW)
        if place == 2:
            for window_KLNE in self._slots_YKLNE:
                keys, values = ([slot.detach() for slot in x.chunk(3)] for x in window_KLNE)
                self._slide(keys, values, self._back, self._decay)
        past_YKLNE = self._filled(min(place + 1, 2))
        self._lent = weakref.ref(past_YKLNE)
        return past_YKLNE

    def _filled(self, blocks: int) -> Tensor:
        return self._slots_YKLNE[:, :, : blocks * self._tokens]

    def _place(self, past_YKLNE: Tensor | None) -> int:
        return 0 if past_YKLNE is None else past_YKLNE.shape[2] // self._tokens

    def _enter(self, block: BlockInput) -> _Passes:
        if self._entered is None or self._entered[0] is not block.given:
            self._entered, past, lent = None, block.past_YKLNE, self._lent()
            if lent is not None and lent is not past:
                lent.set_(lent.clone())  # type: ignore[call-overload]
                self._lent = lambda: None
            if past is not None and past is not lent:
                self._filled(self._place(past)).copy_(past)
            shapes = tuple(tensor.shape for tensor in _tensors(block.given))
            if shapes not in self._passes:
                self._passes[shapes] = self._bind(block.given)
            self._passes[shapes].show(block.given)
            self._entered = block.given, self._passes[shapes]
        return self._entered[1]


def _tensors(given: Conditioning) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(given) if leaf is not None]
