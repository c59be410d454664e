"""The networks split over a group. Every member makes the same calls, and gets the whole result.

Shapes: B batch, L tokens, D width, N heads, E head size, G groups of heads.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from worldengine.models.wan.block import Attend
from worldengine.models.wan.dit import Conditioning, DiT
from worldengine.models.wan.layers import attend
from worldengine.models.wan.strips import RowSplit
from worldengine.runtime.parallel.communicator import Communicator


@dataclass(frozen=True)
class TokenSplit:
    """One prompt's tokens among some members. Each has a run of the video and one of the history.

    Self-attention trades tokens for heads (DeepSpeed's Ulysses). Where the members outnumber the
    equal groups that the heads can form, those with the same heads divide the queries.
    """

    members: Communicator
    video: int
    history: int
    heads: int

    @property
    def traders(self) -> Communicator:
        """The members that trade queries with this one: one for each group of heads."""
        return self.members.at_most(math.gcd(self.heads, self.members.size))

    def share(self, whole: Tensor, dim: int = 1) -> Tensor:
        parts = whole.tensor_split([self.video], dim)
        return torch.cat([self.members.share(part, dim) for part in parts], dim)

    def join(self, tokens_BLD: Tensor) -> Tensor:
        """The inverse of `share`."""
        members = self.members
        video, history = members.sizes(self.video), members.sizes(self.history)
        parts = tokens_BLD.tensor_split([video[members.rank]], 1)
        wholes = map(members.gather, parts, [video, history] if self.history else [video], (1, 1))
        return torch.cat([*wholes], 1)

    def keys(self, key_BLNE: Tensor, value_BLNE: Tensor) -> tuple[Tensor, Tensor]:
        """All tokens' keys and values, for this member's heads."""
        members, groups = self.members, self.traders.size
        by_group = [_by_group(x, groups) for x in (key_BLNE, value_BLNE)]
        sent = torch.stack(by_group, 2)
        if members.size > groups:
            sent = torch.cat([sent] * (members.size // groups))
        key, value = _trade(members, sent, self._counts(self.history))[None].unbind(2)
        return key, value

    def attend(
        self, inner: Attend, last: bool, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """In the `last` block, history tokens ask nothing."""
        traders = self.traders
        first = self.members.rank - traders.rank
        counts = self._counts(0 if last else self.history)[first : first + traders.size]
        asked = _trade(traders, _by_group(query, traders.size), counts)[None]
        (result_LD,) = inner(asked, *self.keys(key, value))
        answers = traders.exchange(result_LD, counts, [query.shape[1]] * traders.size)
        return torch.unflatten(answers, 0, (traders.size, -1)).transpose(0, 1).flatten(1)[None]

    def _counts(self, history: int) -> list[int]:
        sizes = self.members.sizes
        return [sum(pair) for pair in zip(sizes(self.video), sizes(history), strict=True)]


def _by_group(x_BLNE: Tensor, groups: int) -> Tensor:
    """`[G, L, N / G, E]`."""
    (x_LNE,) = x_BLNE
    return torch.unflatten(x_LNE, 1, (groups, -1)).transpose(0, 1)


def _trade(members: Communicator, parts: Tensor, counts: Sequence[int]) -> Tensor:
    """Give each member one of `parts`, and join the tokens that come back."""
    return members.exchange(parts.flatten(0, 1), [parts.shape[1]] * members.size, counts)


class SplitDiT(DiT):
    """The same modules, on this member's share: one of two prompts, and then some of the tokens."""

    def __init__(self, dit: DiT, communicator: Communicator):
        vars(self).update(vars(dit))
        self.communicator = communicator

    def heads_held(self, tokens: int) -> int:
        heads = self.config.num_heads
        return heads // TokenSplit(self.communicator.at_most(tokens), tokens, 0, heads).traders.size

    def forward(
        self,
        x_BCFHW: Tensor,
        timestep_B: Tensor,
        given: Conditioning,
        attention: Sequence[Attend] | None = None,
    ) -> Tensor:
        time_BD, time_B6D = self.embed_time(timestep_B)
        tokens_BLD = self._transform(self.embed(x_BCFHW, given), time_B6D, given, attention)
        return self.unpatch(self._gather(self.head(tokens_BLD, time_BD), given), x_BCFHW.shape)

    def transform(
        self,
        tokens_BLD: Tensor,
        time_B6D: Tensor,
        given: Conditioning,
        attention: Sequence[Attend] | None = None,
    ) -> Tensor:
        return self._gather(self._transform(tokens_BLD, time_B6D, given, attention), given)

    def last_keys(
        self, clean_BCFHW: Tensor, given: Conditioning, attention: Sequence[Attend]
    ) -> tuple[Tensor, Tensor]:
        _, time_B6D = self.embed_time(clean_BCFHW.new_zeros(1))
        split = self._split(given)
        tokens_BLD = split.share(self.embed(clean_BCFHW, given))
        return split.keys(*self.up_to_keys(tokens_BLD, time_B6D, *self._ours(given, attention)))

    def plugged(self, layer: int, tokens_BLD: Tensor, given: Conditioning) -> Tensor:
        """A plug-in may relate any tokens to each other, so each member runs it on all."""
        if self.plugin is None or not self.plugin.acts_on(layer):
            return tokens_BLD
        whole: Conditioning = given.geometry
        split = self._split(whole)
        return split.share(super().plugged(layer, split.join(tokens_BLD), whole))

    def _transform(
        self,
        tokens_BLD: Tensor,
        time_B6D: Tensor,
        given: Conditioning,
        attention: Sequence[Attend] | None,
    ) -> Tensor:
        ours_BLD = self._split(given).share(tokens_BLD)
        return super().transform(ours_BLD, time_B6D, *self._ours(given, attention))

    def _branch(self, given: Conditioning) -> Communicator:
        """The members that read the same prompt as this one."""
        prompts = len(given.contexts[0].text[0])
        return self.communicator.at_most(self.communicator.size // prompts)

    def _split(self, given: Conditioning) -> TokenSplit:
        video = given.camera_BLD.shape[1]
        history = 0 if given.history_BLD is None else given.history_BLD.shape[1]
        return TokenSplit(self._branch(given).at_most(video), video, history, self.config.num_heads)

    def _ours(
        self, given: Conditioning, attention: Sequence[Attend] | None
    ) -> tuple[Conditioning, Sequence[Attend]]:
        """What the blocks need for this member's prompt and tokens."""
        split, weight_BL1 = self._split(given), given.text_weight_BL1
        prompt = self.communicator.rank // self._branch(given).size
        ours = given.for_prompt(prompt)._replace(
            camera_BLD=split.members.share(given.camera_BLD, 1),
            rotary=split.share(given.rotary, 0),
            text_weight_BL1=None if weight_BL1 is None else split.share(weight_BL1),
            geometry=given,  # for `plugged`
        )
        inner = attention or [attend] * len(self.blocks)
        if split.members.size == 1:
            return ours, inner
        return ours, [partial(split.attend, a, n == len(inner)) for n, a in enumerate(inner, 1)]

    def _gather(self, ours_BLD: Tensor, given: Conditioning) -> Tensor:
        """The video's tokens for every prompt, in one exchange."""
        split, everyone = self._split(given), self.communicator
        sizes = split.members.sizes(split.video) * (everyone.size // split.members.size)
        copies_BLD = torch.unflatten(everyone.gather(ours_BLD[0], sizes, 0), 0, (-1, split.video))
        return copies_BLD[:: self._branch(given).size // split.members.size]


def in_rows(communicator: Communicator) -> RowSplit:
    """For the VAE: each member makes one strip."""

    def split(make: Callable[[range], Tensor], rows: int) -> Tensor:
        members = communicator.at_most(rows)
        spans = members.spans(rows)
        strip_THWC = make(spans[members.rank])
        scale = strip_THWC.shape[1] // len(spans[members.rank])
        return members.gather(strip_THWC, [scale * len(span) for span in spans], 1)

    return split
