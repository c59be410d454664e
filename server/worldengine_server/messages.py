"""The stream's messages: a JSON header and named binary parts. A step's blob is its message."""

import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from worldengine.arrays import Depth, Floats, Pixels
from worldengine_server.state.records import Head

Header = dict[str, Any]

_DEPTH_CELL_PX = 8
_NEAREST_M = 0.1


def pack(header: Header, **parts: bytes) -> bytes:
    places, body, offset = {}, [], 0
    for name, part in parts.items():
        padding = bytes(-len(part) % 4)
        places[name] = offset, len(part)
        body += [part, padding]
        offset += len(part) + len(padding)
    text = json.dumps(header | {"parts": places} if parts else header).encode()
    text += b" " * (-len(text) % 4)
    return b"".join([len(text).to_bytes(4, "little"), text, *body])


def header_of(message: bytes) -> Header:
    header: Header = json.loads(message[4 : _body_start(message)])
    return header


def unpack(message: bytes) -> tuple[Header, dict[str, bytes]]:
    header, start = header_of(message), _body_start(message)
    places = header.pop("parts", {}).items()
    return header, {name: message[start + at : start + at + size] for name, (at, size) in places}


def position(kind: str, head: Head) -> Header:
    return {"type": kind, "epoch": head.epoch, "id": head.step.id, "step": head.step.number}


def coarse_depth(depth_HW: Depth) -> tuple[list[int], bytes]:
    """Columns and rows, and the inverse depth at the centre of each cell."""
    middle = _DEPTH_CELL_PX // 2
    cells = depth_HW[middle::_DEPTH_CELL_PX, middle::_DEPTH_CELL_PX]
    inverse = np.clip(np.rint(65535 * _NEAREST_M / np.maximum(cells, _NEAREST_M)), 1, 65535)
    return list(cells.shape[::-1]), inverse.astype("<u2").tobytes()


def float32(values: Floats | Sequence[Floats]) -> bytes:
    return np.asarray(values, "<f4").tobytes()


def jpeg(pixels_HW3: Pixels, width: int | None = None) -> bytes:
    image, buffer = Image.fromarray(pixels_HW3), io.BytesIO()
    if width:
        image.thumbnail((width, image.height))
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def _body_start(message: bytes) -> int:
    return 4 + int.from_bytes(message[:4], "little")
