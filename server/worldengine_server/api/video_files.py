"""A line of steps as one MP4, sent whole or in ranges straight from the steps' blobs."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from fastapi import HTTPException, Response
from fastapi.responses import StreamingResponse

from worldengine.io import mp4
from worldengine_server.api import pictures
from worldengine_server.api.access import digest
from worldengine_server.errors import StoreUnavailable
from worldengine_server.state import lineage
from worldengine_server.state.database import Database
from worldengine_server.state.records import SessionRecord

MP4 = "video/mp4"
PIECE_BYTES = 2**20
"""Each piece of an answer costs a change of thread, so small steps are sent together."""
KEPT_INDEXES = 16
"""One takes about 4 MB for two hours of `preview`."""


@dataclass(frozen=True)
class _Index:
    layout: mp4.FileMap
    step_ids: list[str]
    etag: str


class VideoFiles:
    """Needs no disk. It keeps the latest files' indexes, so a range reads only its own steps."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._kept_index = lru_cache(KEPT_INDEXES)(self._index)

    def respond(
        self, session: SessionRecord, first: int, last_id: str, asked: Mapping[str, str]
    ) -> Response:
        """The steps from number `first` to `last_id`, for a request with the headers `asked`."""
        # A whole file is indexed anew, which finds a damaged step before the answer begins.
        index = (self._kept_index if "range" in asked else self._index)(session, first, last_id)
        length, headers = index.layout.offsets[-1], {"Accept-Ranges": "bytes", "ETag": index.etag}
        unchanged = asked.get("if-range", index.etag) == index.etag
        part = _byte_range(asked.get("range", ""), length) if unchanged else None
        if part:
            headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{length}"
        wanted = part or range(length)
        headers["Content-Length"] = str(len(wanted))
        pieces = self._pieces(session, index, wanted)
        return StreamingResponse(chain([next(pieces)], pieces), 206 if part else 200, headers, MP4)

    def _index(self, session: SessionRecord, first: int, last_id: str) -> _Index:
        db = self._db
        steps = lineage.steps_up_to(db, session, lineage.read_step(db, session, last_id), first)
        layout = mp4.lay_out(pictures.segment(db, step).clip for step in steps)
        return _Index(layout, [step.id for step in steps], f'"{digest(last_id, layout.header)}"')

    def _pieces(self, session: SessionRecord, index: _Index, wanted: range) -> Iterator[bytes]:
        offsets = index.layout.offsets
        if wanted.start < offsets[0]:
            yield index.layout.header[wanted.start : wanted.stop]
        first, end = (
            max(bisect_right(offsets, wanted.start) - 1, 0),
            bisect_left(offsets, wanted.stop),
        )
        if first >= end:
            return
        last, piece = lineage.read_step(self._db, session, index.step_ids[end - 1]), bytearray()
        steps = lineage.steps_up_to(self._db, session, last, last.number - (end - 1 - first))
        for n, step in enumerate(steps, first):
            data = mp4.payload(pictures.segment(self._db, step).fragment)
            if len(data) != offsets[n + 1] - offsets[n]:
                self._kept_index.cache_clear()
                raise StoreUnavailable("A step of this video was rebuilt meanwhile. Ask again.")
            piece += data[max(wanted.start - offsets[n], 0) : wanted.stop - offsets[n]]
            if len(piece) >= PIECE_BYTES or step is steps[-1]:
                yield bytes(piece)
                piece.clear()


def _byte_range(header: str, length: int) -> range | None:
    """None unless the header names one range. HTTP lets a server answer the rest in whole."""
    match = re.fullmatch(r"bytes=([0-9]{1,18})-([0-9]{0,18})|bytes=-([0-9]{1,18})", header)
    if not match:
        return None
    first, last, suffix = match.groups()
    if suffix:
        part = range(max(length - int(suffix), 0), length)
    else:
        part = range(int(first), min(int(last or length) + 1, length))
    if not part:
        raise HTTPException(416, headers={"Content-Range": f"bytes */{length}"})
    return part
