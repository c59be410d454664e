"""Splitting the VAE's work by rows: in turn on a small card, or side by side on several."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

RowSplit = Callable[[Callable[[range], Tensor], int], Tensor]
"""Gives a whole result `[T, H, W, C]`, from its count of latent rows and a function that makes
exactly the part of it that lies in a range of them."""


def shares(rows: int, count: int) -> list[range]:
    """Ranges of nearly equal length that cover the rows. None is empty, so there may be fewer."""
    count = min(count, rows)
    return [range(*ends) for ends in pairwise(rows * n // count for n in range(count + 1))]


def in_strips(count: int) -> RowSplit:
    """One strip after another, each through all the frames."""

    def split(make: Callable[[range], Tensor], rows: int) -> Tensor:
        return join([make(share) for share in shares(rows, count)], 1)

    return split


def join(parts: list[Tensor], dim: int) -> Tensor:
    """`torch.cat`, which would copy a lone part."""
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
