"""What the decoders of HEIC and AVIF leave unsaid, read from the files' boxes (ISO 14496-12)."""

import struct
from collections.abc import Iterator


def check_whole(data: bytes) -> None:
    """libheif draws the tiles that a cut file still has, and leaves the others green."""
    seen = set()
    for kind, _ in boxes(memoryview(data)):
        seen.add(kind)
        if {b"meta", b"mdat"} <= seen:
            return  # Phones append data of their own, which is no box.


def colour_codes(data: bytes) -> tuple[int, int] | None:
    """The primaries and transfer of the main picture. A gain map beside it has its own."""
    meta = dict(boxes(next(b for kind, b in boxes(memoryview(data)) if kind == b"meta")[4:]))
    properties = dict(boxes(meta[b"iprp"]))
    listed = list(boxes(properties[b"ipco"]))
    for number in _properties_of(int.from_bytes(meta[b"pitm"][4:]), properties[b"ipma"]):
        kind, body = listed[number - 1]
        if number and kind == b"colr" and bytes(body[:4]) == b"nclx":
            return int.from_bytes(body[4:6]), int.from_bytes(body[6:8])
    return None


def boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while data:
        (size, kind), header = struct.unpack_from(">I4s", data), 8
        if size == 1:
            size, header = int.from_bytes(data[8:16]), 16
        if size > len(data):
            raise EOFError(f"its last {size - len(data)} bytes are missing")
        end = max(size, header) if size else len(data)
        yield kind, data[header:end]
        data = data[end:]


def _properties_of(item: int, table: memoryview) -> list[int]:
    """Their numbers, from 1."""
    id_bytes, entry_bytes = 4 if table[0] else 2, 1 + table[3] % 2
    rest = table[8:]
    while rest:
        first = id_bytes + 1
        end = first + rest[id_bytes] * entry_bytes
        if int.from_bytes(rest[:id_bytes]) == item:
            entries = (rest[at : at + entry_bytes] for at in range(first, end, entry_bytes))
            return [int.from_bytes(entry) % 2 ** (8 * entry_bytes - 1) for entry in entries]
        rest = rest[end:]
    return []
