"""The frame size and rate of one world, from what was asked for and what the model offers."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from worldengine.errors import InvalidInput
from worldengine.io.photo import Size

SizeLike = str | Size
"""`WIDTHxHEIGHT`, the two numbers, or `auto`."""
SizeChoice = Size | Callable[[Size | None], Size]
"""The frames' size, or what gives it from the upright photo's. A panorama or a prompt has none."""

MIN_SIDE, MAX_SIDE = 16, 1920
MIN_FPS, MAX_FPS = 8, 60


class FrameOffer(Protocol):
    """A `ModelSpec`, or what a server says of one."""

    @property
    def name(self) -> str: ...
    @property
    def width(self) -> int: ...
    @property
    def height(self) -> int: ...
    @property
    def fps(self) -> int: ...
    @property
    def sizes(self) -> Sequence[Size]: ...
    @property
    def any_size(self) -> bool: ...
    @property
    def any_fps(self) -> bool: ...


def choose_size(model: FrameOffer, asked: SizeLike | None) -> SizeChoice:
    """Refuses at once a size that the model does not make."""
    usual = model.width, model.height
    listed = list(dict.fromkeys([usual, *model.sizes]))
    if asked == "auto":
        return partial(_nearest, listed, model.any_size)
    size = usual if asked is None else _parsed(size_text(asked))
    if size in listed or (model.any_size and all(_is_side(side) for side in size)):
        return size
    made = " or ".join(f"{width}x{height}" for width, height in listed)
    if model.any_size:
        made = f"any even width and height from {MIN_SIDE} to {MAX_SIDE}"
    raise InvalidInput(f"size: {model.name} makes {made}. Give such a size, or `auto`.")


def fitted(size: SizeChoice, photo: Size | None) -> Size:
    return size(photo) if callable(size) else size


def choose_fps(model: FrameOffer, asked: int | None) -> int:
    if asked is None or asked == model.fps:
        return model.fps
    if model.any_fps and asked in range(MIN_FPS, MAX_FPS + 1):
        return int(asked)
    made = f"from {MIN_FPS} to {MAX_FPS}" if model.any_fps else f"only {model.fps}"
    raise InvalidInput(f"fps: {model.name} makes {made} frames a second.")


def size_text(size: SizeLike) -> str:
    return size if isinstance(size, str) else "x".join(map(str, size))


def _parsed(text: str) -> Size:
    if not (found := re.fullmatch(r" *([0-9]{1,5}) *[xX×] *([0-9]{1,5}) *", text)):
        raise InvalidInput("size: give WIDTHxHEIGHT, like 832x480, or `auto`.")
    return int(found[1]), int(found[2])


def _is_side(pixels: int) -> bool:
    return MIN_SIDE <= pixels <= MAX_SIDE and pixels % 2 == 0


def _nearest(listed: list[Size], any_size: bool, photo: Size | None) -> Size:
    if photo is None:
        return listed[0]
    if not any_size:
        return min(
            listed,
            key=lambda size: abs(round(math.log(size[0] / size[1] * photo[1] / photo[0]), 6)),
        )
    scale = min(math.sqrt(math.prod(listed[0]) / math.prod(photo)), MAX_SIDE / max(photo))
    width, height = (max(2 * round(side * scale / 2), MIN_SIDE) for side in photo)
    return width, height
