"""The stream's messages: a JSON header and named binary parts. A step's blob is its message."""

import io
import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, RootModel, TypeAdapter

from worldengine.arrays import Depth, Floats, Pixels
from worldengine.settings import Frozen, Prompt
from worldengine_server.control import Control
from worldengine_server.schemas import CameraPose, Loading, ModelInfo, Problem, SessionView

_DEPTH_CELL_PX = 8
_NEAREST_M = 0.1


class ControlRequest(Frozen):
    type: Literal["control"]
    epoch: int = Field(0, ge=0, lt=2**53)
    prompt: Prompt | None = None
    control: Control


class InspectRequest(Frozen):
    type: Literal["inspect"]
    on: bool


Request = RootModel[Annotated[ControlRequest | InspectRequest, Field(discriminator="type")]]
"""What a client sends. All the rest come from the server."""


class Hello(BaseModel):
    type: Literal["hello"] = "hello"
    viewer: str
    role: Literal["owner", "spectator"]
    session: SessionView
    model: ModelInfo | None


class Status(BaseModel):
    type: Literal["status"] = "status"
    state: Literal["ready", "loading", "queued", "rebuilding", "reconnecting", "unavailable"]
    place: int | None = None
    progress: Loading | None = None
    detail: str | None = None


class Settled(BaseModel):
    type: Literal["settled"] = "settled"
    epoch: int
    control: int
    viewer: str
    blocked: bool = False


class Error(Problem):
    type: Literal["error"] = "error"


class Position(BaseModel):
    """Where a session's head is. An undo publishes one, and its viewers are sent a `Reset`."""

    type: Literal["reset"] = "reset"
    epoch: int
    id: str
    step: int


class Reset(Position):
    pose: CameraPose
    prompt: str
    depth_size: list[int]


class NewStep(BaseModel):
    type: Literal["step"] = "step"
    epoch: int
    id: str
    parent: str | None
    step: int
    poses: list[CameraPose]
    prompt: str
    control: int | None
    viewer: str | None
    timings: dict[str, float]
    depth_size: list[int]
    blocked: bool = False


class Inspect(BaseModel):
    type: Literal["inspect"] = "inspect"
    id: str


class Notice(BaseModel):
    """A `map` has only parts. `revoked` goes only to replicas, which then drop the spectators."""

    type: Literal["map", "revoked"]


Message = Position | NewStep | Settled | Error | Inspect | Notice
"""What is published on a session's stream."""

_MESSAGE = TypeAdapter[Message](Annotated[Message, Field(discriminator="type")])


def pack(message: Message, **parts: bytes) -> bytes:
    places, body, offset = {}, [], 0
    for name, part in parts.items():
        padding = bytes(-len(part) % 4)
        places[name] = offset, len(part)
        body += [part, padding]
        offset += len(part) + len(padding)
    text = json.dumps(message.model_dump() | {"parts": places}).encode()
    text += b" " * (-len(text) % 4)
    return b"".join([len(text).to_bytes(4, "little"), text, *body])


def unpack(data: bytes) -> tuple[Message, dict[str, bytes]]:
    header, start = _header(data)
    places = header.pop("parts", {}).items()
    parts = {name: data[start + at : start + at + size] for name, (at, size) in places}
    return _MESSAGE.validate_python(header), parts


def packed_size(data: bytes) -> int:
    """How long a message says that it is."""
    header, start = _header(data)
    return start + sum(size + -size % 4 for _, size in header.get("parts", {}).values())


def _header(data: bytes) -> tuple[dict[str, Any], int]:
    """The JSON header, and where the parts start."""
    start = 4 + int.from_bytes(data[:4], "little")
    return json.loads(data[4:start]), start


def coarse_depth(depth_HW: Depth) -> tuple[list[int], bytes]:
    """Columns and rows, and the inverse depth at the centre of each cell."""
    middle = _DEPTH_CELL_PX // 2
    cells = depth_HW[middle::_DEPTH_CELL_PX, middle::_DEPTH_CELL_PX]
    inverse = np.clip(np.rint(65535 * _NEAREST_M / np.maximum(cells, _NEAREST_M)), 1, 65535)
    return list(cells.shape[::-1]), inverse.astype("<u2").tobytes()


def enlarged_depth(size: list[int], inverse: bytes, width: int, height: int) -> Depth:
    """What `coarse_depth` has kept, in metres at the frame's size."""
    cells = np.frombuffer(inverse, "<u2").reshape(size[::-1])
    rows = np.minimum(np.arange(height) // _DEPTH_CELL_PX, size[1] - 1)
    columns = np.minimum(np.arange(width) // _DEPTH_CELL_PX, size[0] - 1)
    return np.asarray(65535 * _NEAREST_M / cells[np.ix_(rows, columns)], np.float32)


def npy(depth_HW: Depth) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, depth_HW)
    return buffer.getvalue()


def float32(values: Floats | Sequence[Floats]) -> bytes:
    return np.asarray(values, "<f4").tobytes()


def jpeg(pixels_HW3: Pixels, width: int | None = None) -> bytes:
    image, buffer = Image.fromarray(pixels_HW3), io.BytesIO()
    if width:
        image.thumbnail((width, image.height))
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
