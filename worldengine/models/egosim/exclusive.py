"""Text and picture as exclusive sources (section 2.3). Shapes: B batch, L tokens, D width."""

import torch
from torch import Tensor

from worldengine.models.wan.block import Answers, Context, CrossAttention
from worldengine.models.wan.layers import attend_with_bias


class JointCrossAttention(CrossAttention):
    """Stands in for a block's cross-attention: words and picture tokens share one softmax.

    The context is `read` from their concatenation. The block hands on its text weight
    unchanged, so here that is `[B, L, sources]`: see `source_weights`.
    """

    def __init__(self, dim: int, heads: int, eps: float):
        super().__init__(dim, heads, eps, image=False)

    def look(self, query_BLNE: Tensor, context: Context, weight_BLS: Tensor | None) -> Answers:
        bias = None if weight_BLS is None else weight_BLS.log()[:, None].type_as(query_BLNE)
        return Answers(attend_with_bias(query_BLNE, *context.text, bias))


def source_weights(seen_BL: Tensor, scenery: int, actions: int, picture: int) -> Tensor:
    """What each patch may read, given the share of it that was seen.

    Words for scenery reach only what is unseen and the picture only what is seen. Words for
    actions reach everything, since it is things in view that they change.
    """
    shares = (1 - seen_BL, scenery), (torch.ones_like(seen_BL), actions), (seen_BL, picture)
    return torch.cat([share[..., None].expand(-1, -1, count) for share, count in shares], -1)
