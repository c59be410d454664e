"""Which patches of two frames can show the same point, and attention among only those.

Take the line through the two cameras as an axis. Two rays meet only if they leave it on the same
bearing, and the second leans further from it than the first by a parallax between none (a point
at infinity) and that of a point `NEAR_M` away. That is the epipolar line, cut to the part that
can hold a match. As the cameras come together the parallax vanishes and the line shrinks to the
matching point, so turning and standing still need no case of their own, as they would with a
fundamental matrix.

Shapes: B batch, F frames, G key frames, P patches, L queries, K keys, N heads, E head size.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from worldengine.models.egosim.rays import PatchRays

log = logging.getLogger(__name__)

NEAR_M = 0.25
"""Matches are found for every point at least this far from the querying camera."""

_BLOCK = 128
_ROWS_AT_ONCE = 8 * _BLOCK


@dataclass(frozen=True)
class EpipolarMask:
    """Holds four numbers for each patch and other frame, never one for each pair of patches.

    They are a bearing, its half-width, and the least and greatest lean.
    """

    queries_4BFPG: Tensor
    keys_4BFGP: Tensor

    @classmethod
    def between(cls, rays: PatchRays, key_frames: slice = slice(None)) -> Self:
        baselines_BFG3 = rays.origins[:, None, key_frames] - rays.origins[:, :, None]
        length = baselines_BFG3.norm(dim=-1, keepdim=True)
        any_axis = length.new_tensor([0, 1, 0])
        axes = torch.where(length > 1e-6, F.normalize(baselines_BFG3, dim=-1), any_axis)
        radii = rays.radii[:, None, None]
        bearing, width, least, greatest = _cones(rays.directions[:, :, None], radii, axes)
        ends = torch.stack([least, greatest])
        nearest = torch.atan2(NEAR_M * ends.sin().abs(), NEAR_M * ends.cos() - length).amax(0)
        keys = _cones(rays.directions[:, None, key_frames], radii, axes)
        return cls(torch.stack([bearing, width, least, nearest]).mT.contiguous(), torch.stack(keys))

    @property
    def shape(self) -> tuple[int, int]:
        _, _, frames, patches, key_frames = self.queries_4BFPG.shape
        return frames * patches, key_frames * patches

    def rows(self, start: int = 0, count: int | None = None) -> Tensor:
        """`[B, count, K]`: whether each of these queries may attend to each key."""
        patches = self.keys_4BFGP.shape[-1]
        end = min(start + (count or self.shape[0]), self.shape[0])
        parts = []
        for frame in range(start // patches, math.ceil(end / patches)):
            some = slice(max(start - frame * patches, 0), end - frame * patches)
            queries = self.queries_4BFPG[:, :, frame, some, :, None]
            parts.append(_meet(queries, self.keys_4BFGP[:, :, frame, None]))
        return torch.cat(parts, 1).flatten(2)

    def attend(self, query_BLNE: Tensor, key_BKNE: Tensor, value_BKNE: Tensor) -> Tensor:
        """`[B, L, D]`; zero for a query with no key in view."""
        query, key, value = (x.transpose(1, 2) for x in (query_BLNE, key_BKNE, value_BKNE))
        if self.shape[0] <= _ROWS_AT_ONCE:
            result = _masked_attention(query, key, value, self._dense)
        elif query.is_cuda and (sparse := _flex()(query, key, value, self.blocks)) is not None:
            result = sparse
        else:
            strips = [
                _masked_attention(some, key, value, allowed)
                for some, allowed in zip(query.split(_ROWS_AT_ONCE, 2), self._strips(), strict=True)
            ]
            result = torch.cat(strips, 2)
        return result.transpose(1, 2).flatten(2)

    @cached_property
    def blocks(self) -> BlockMask:
        """The 128×128 blocks that hold a pair, with the exact test to run inside them."""
        used = torch.cat(
            [F.max_pool2d(strip.half(), _BLOCK, ceil_mode=True) for strip in self._strips()], 1
        )[:, None].int()
        queries, keys = self.queries_4BFPG.unbind(), self.keys_4BFGP.unbind()
        batch, _, _, patches = keys[0].shape

        def allowed(b: Tensor, _head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            b, frame, key_frame = b % batch, q // patches, k // patches
            return _meet(
                [x[b, frame, q % patches, key_frame] for x in queries],
                [x[b, frame, key_frame, k % patches] for x in keys],
            )

        order = used.argsort(dim=-1, descending=True, stable=True)
        return BlockMask.from_kv_blocks(
            used.sum(-1).int(), order.int(), None, None, _BLOCK, allowed, self.shape
        )

    @cached_property
    def _dense(self) -> Tensor:
        return self.rows()

    def _strips(self) -> Iterator[Tensor]:
        return (self.rows(at, _ROWS_AT_ONCE) for at in range(0, self.shape[0], _ROWS_AT_ONCE))


def _cones(directions: Tensor, radii: Tensor, axes_BFG3: Tensor) -> list[Tensor]:
    """Bearing, its half-width, least and greatest lean about each axis, `[B, F, G, P]` each."""
    aside = F.one_hot(axes_BFG3.abs().argmin(-1), 3).to(axes_BFG3)
    first = F.normalize(torch.linalg.cross(axes_BFG3, aside), dim=-1)
    basis = first, torch.linalg.cross(axes_BFG3, first), axes_BFG3
    x, y, along = ((directions * unit[..., None, :]).sum(-1) for unit in basis)
    off_axis = torch.hypot(x, y)
    lean = torch.atan2(off_axis, along)
    # A cone that holds the axis, as at the epipole, has every bearing.
    width = (radii.sin() / off_axis).asin().nan_to_num(math.pi)
    return [
        torch.atan2(y, x),
        width,
        (lean - radii).clamp_min(0),
        (lean + radii).clamp_max(math.pi),
    ]


def _meet(query: Tensor | Sequence[Tensor], key: Tensor | Sequence[Tensor]) -> Tensor:
    apart = math.pi - ((query[0] - key[0]).abs() - math.pi).abs()
    return (apart <= query[1] + key[1]) & (query[2] <= key[3]) & (key[2] <= query[3])


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, allowed_BLK: Tensor) -> Tensor:
    # Kernels disagree on a row with nothing allowed, so none is given one.
    blind = ~allowed_BLK.any(-1, keepdim=True)[:, None]
    return F.scaled_dot_product_attention(query, key, value, allowed_BLK[:, None] | blind) * ~blind


@cache
def _flex() -> Callable[..., Tensor | None]:
    """Compiled FlexAttention, which gives None from its first failure on.

    Left to itself, torch would make lengths dynamic at the second mask, and past its limit of
    recompilations would hold every score in memory.
    """
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    failed = False

    def attend(query: Tensor, key: Tensor, value: Tensor, blocks: BlockMask) -> Any:
        nonlocal failed
        try:
            return None if failed else compiled(query, key, value, block_mask=blocks)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # from dynamo, inductor, Triton or a missing C compiler
            failed = True
            log.warning("Running without FlexAttention: %s", str(error).strip().partition("\n")[0])
            return None

    return attend
