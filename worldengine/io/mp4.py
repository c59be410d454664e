"""An ordinary, seekable MP4 made of steps' fragments, with nothing re-encoded or copied.

The file is a header with the index of all frames, followed by each fragment's `payload` in turn.
Any part of it can therefore be read from the header and the few fragments that the part covers.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from worldengine.io.boxes import boxes

_CONTAINERS = (b"moov", b"trak", b"mdia", b"minf", b"stbl")
_DURATION_AT = {b"mvhd": 16, b"tkhd": 20, b"mdhd": 16}
_LONGEST = 2**32 - 1


@dataclass(frozen=True)
class FileMap:
    header: bytes
    offsets: Sequence[int]
    """Where in the file each fragment's payload starts, and then the file's length."""


def lay_out(clips: Iterable[bytes]) -> FileMap:
    """Each clip is an MP4 of one fragment. One at a time is held in memory."""
    init, frame_ticks, sizes = b"", 0, []
    for clip in clips:
        init = init or _box(b"ftyp", _find(clip, b"ftyp")) + _box(b"moov", _find(clip, b"moov"))
        frame_ticks, frame_sizes = _frames(clip)
        sizes.append(frame_sizes)
    starts = list(accumulate(map(sum, sizes), initial=0))
    mdat = struct.pack(">I4sQ", 1, b"mdat", 16 + starts[-1])
    # The index names offsets that lie after it, but its own length does not depend on them.
    length = len(_indexed(init, frame_ticks, sizes, starts[:-1]) + mdat)
    offsets = [length + start for start in starts]
    return FileMap(_indexed(init, frame_ticks, sizes, offsets[:-1]) + mdat, offsets)


def payload(fragment: bytes) -> bytes:
    return _find(fragment, b"mdat")


def _frames(clip: bytes) -> tuple[int, list[int]]:
    """The duration of a frame and the size of each, as FFmpeg writes them."""
    track = _find(clip, b"moof", b"traf")
    ticks, usual_size = struct.unpack_from(">II", _find(track, b"tfhd"), 8)
    run = _find(track, b"trun")
    flags, count = struct.unpack_from(">II", run)
    if not flags & 0x200:
        return ticks, [usual_size] * count
    # Flags 0x1 and 0x4 each add a word before the table, and 0x100 to 0x800 each add a column.
    table = np.frombuffer(run, ">u4", offset=8 + 4 * (flags & 0x5).bit_count()).reshape(count, -1)
    return ticks, table[:, int(bool(flags & 0x100))].tolist()


def _indexed(init: bytes, frame_ticks: int, sizes: list[list[int]], offsets: list[int]) -> bytes:
    """`init` with its empty tables filled. Each fragment is a chunk that starts at a key frame."""
    counts = list(map(len, sizes))
    frames, first_frames = sum(counts), list(accumulate(counts[:-1], initial=1))
    chunks = [(number, count, 1) for number, count in enumerate(counts, 1)]
    tables = {
        b"stts": _table(b"stts", [(frames, frame_ticks)]) + _table(b"stss", first_frames),
        b"stsc": _table(b"stsc", chunks),
        b"stsz": _table(b"stsz", [size for chunk in sizes for size in chunk], skipped=8),
        b"stco": _table(b"co64", offsets, ">u8"),
        b"mvex": b"",
    }
    (movie_scale,) = struct.unpack_from(">I", _find(init, b"moov", b"mvhd"), 12)
    (track_scale,) = struct.unpack_from(">I", _find(init, b"moov", b"trak", b"mdia", b"mdhd"), 12)

    def rewritten(kind: bytes, view: memoryview) -> bytes:
        body = bytes(view)
        if kind in tables:
            return tables[kind]
        if kind in _CONTAINERS:
            body = b"".join(rewritten(*box) for box in boxes(view))
        elif at := _DURATION_AT.get(kind):
            scale = track_scale if kind == b"mdhd" else movie_scale
            duration = min(frames * frame_ticks * scale // track_scale, _LONGEST)
            body = body[:at] + duration.to_bytes(4) + body[at + 4 :]
        return _box(kind, body)

    return b"".join(rewritten(*box) for box in boxes(memoryview(init)))


def _table(kind: bytes, rows: ArrayLike, dtype: str = ">u4", skipped: int = 4) -> bytes:
    """`skipped` zero bytes come before the count: the version, the flags and any default."""
    table = np.array(rows, dtype)
    return _box(kind, bytes(skipped) + len(table).to_bytes(4) + table.tobytes())


def _box(kind: bytes, body: bytes) -> bytes:
    return (8 + len(body)).to_bytes(4) + kind + body


def _find(data: bytes, *path: bytes) -> bytes:
    view = memoryview(data)
    for kind in path:
        view = dict(boxes(view))[kind]
    return bytes(view)
