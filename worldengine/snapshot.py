"""Stored state: named parts, each JSON or safetensors, never a pickle.

A part that has not changed keeps its bytes, so a store that names parts by their digest
writes only the difference between one snapshot and the next.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

FORMAT = 1

Snapshot = dict[str, bytes]
Part = TypeVar("Part")


def pack(**arrays: NDArray[Any]) -> bytes:
    return safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})


def unpack(part: bytes) -> dict[str, NDArray[Any]]:
    return safetensors.numpy.load(part)


def nest(folder: str, parts: Snapshot) -> Snapshot:
    return {f"{folder}/{name}": part for name, part in parts.items()}


def under(folder: str, parts: Mapping[str, Part]) -> dict[str, Part]:
    """The inverse of `nest`."""
    prefix = f"{folder}/"
    return {k.removeprefix(prefix): part for k, part in parts.items() if k.startswith(prefix)}
