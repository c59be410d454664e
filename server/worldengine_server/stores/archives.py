"""Moving a table's settled rows out of the store's memory and into blobs."""

import gzip
import json
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from secrets import token_hex

from worldengine_server.errors import Damaged
from worldengine_server.stores.base import Store, WriteBatch
from worldengine_server.stores.blobs import Blobs

FORMAT = b"2"
"""A store's format once it has an archive, which a release that knows only 1 could not read."""
POINTER = "#archive"
"""The key under which a table names its archive."""

_FEWEST_MOVED, _MOST_MOVED = 8, 4000
_CACHED = 16
_COPIES = "ab"


class Archives:
    """Reads a table as the rows in the store plus those in its archive.

    Only rows that never change may be archived. An archive is gzipped JSON, and is written twice,
    since nothing could rebuild it. Each one replaces the last, and is named by a rising stamp.
    """

    def __init__(self, store: Store, blobs: Blobs) -> None:
        self._store, self._blobs = store, blobs
        self._rows = lru_cache(_CACHED)(self._load)

    def get(self, table: str, keys: Sequence[str]) -> list[bytes | None]:
        pointer, *found = self._store.get(table, [POINTER, *keys])
        if pointer is None:
            return found
        return [
            data if data and key != POINTER else self._rows(table, pointer).get(key)
            for key, data in zip(keys, found, strict=True)
        ]

    def items(self, table: str) -> dict[str, bytes]:
        rows = self._store.items(table)
        return {**self._rows(table, rows.pop(POINTER, None)), **rows}

    def gather(
        self, cells: Sequence[tuple[str, str | None]], archived: Sequence[str]
    ) -> list[dict[str, bytes]]:
        """As the store's. `archived` names those of the tables that may have an archive."""
        found = self._store.gather([*cells, *((table, POINTER) for table in archived)])
        pointers = dict(zip(archived, found[len(cells) :], strict=True))
        for (table, key), rows in zip(cells, found, strict=False):
            rows.pop(POINTER, None)
            if (pointer := pointers.get(table)) and not (key and rows):
                older = self._rows(table, pointer[POINTER])
                rows |= {k: older[k] for k in (older.keys() & {key} if key else older)} | rows
        return found[: len(cells)]

    def move(self, table: str, settled: Callable[[str, bytes], bool]) -> bool:
        """Archive settled rows, not so many that the store stalls. Returns whether any moved."""
        rows = self._store.items(table)
        pointer = rows.pop(POINTER, None)
        moved = dict(islice((row for row in rows.items() if settled(*row)), _MOST_MOVED))
        if len(moved) < _FEWEST_MOVED:
            return False
        return self._replace(table, pointer, {**self._rows(table, pointer), **moved}, moved)

    def remove(self, table: str, keys: Collection[str]) -> None:
        """Take rows out of the archive."""
        while True:
            (pointer,) = self._store.get(table, [POINTER])
            rows = self._rows(table, pointer)
            kept = {key: data for key, data in rows.items() if key not in keys}
            if len(kept) == len(rows) or self._replace(table, pointer, kept, {}):
                return

    def discard(self, table: str) -> None:
        self._blobs.clear(_folder(table))
        self._store.apply(WriteBatch(writes=[(table, POINTER, None)]))

    def _replace(
        self,
        table: str,
        pointer: bytes | None,
        rows: Mapping[str, bytes],
        moved: Mapping[str, bytes],
    ) -> bool:
        stamp = max(round(self._store.now() * 1e6), int((pointer or b"0")[:20]) + 1)
        name, folder = f"{stamp:020}-{token_hex(4)}", _folder(table)
        data = gzip.compress(json.dumps({k: row.decode() for k, row in rows.items()}).encode(), 1)
        written = [f"{folder}/{name}-{copy}" for copy in _COPIES]
        for blob in written:
            self._blobs.put(blob, data)
        batch = WriteBatch(
            expected=[(table, POINTER, pointer), *((table, *row) for row in moved.items())],
            writes=[(table, POINTER, name.encode()), ("meta", "format", FORMAT)],
        )
        batch.writes += [(table, key, None) for key in moved]
        if not self._store.apply(batch):
            self._blobs.remove(written)
            return False
        self._blobs.remove(old for old in self._blobs.matching(f"{folder}/*") if old < written[0])
        return True

    def _load(self, table: str, pointer: bytes | None) -> Mapping[str, bytes]:
        if pointer is None:
            return {}
        # A later archive serves too: this one may have just been replaced, or Redis gone back.
        folder = _folder(table)
        for _attempt in range(2):
            for name in sorted(self._blobs.matching(f"{folder}/*-[{_COPIES}]")):
                if name >= f"{folder}/{pointer.decode()}":
                    with suppress(OSError, EOFError, zlib.error, ValueError):
                        rows = json.loads(gzip.decompress(self._blobs.get(name)))
                        return {key: text.encode() for key, text in rows.items()}
        raise Damaged(f"Both copies of the log in blobs/{folder} are missing or damaged.")


def _folder(table: str) -> str:
    return table.replace(":", "-")
