"""The embedded store: one SQLite file, shared by the API and its worker process."""

import errno
import json
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import TypeVar

from worldengine.errors import DiskFull
from worldengine_server.errors import StoreUnavailable
from worldengine_server.stores.base import StreamEntry, WriteBatch
from worldengine_server.stores.reserve import Reserve

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA journal_size_limit = 8000000;
CREATE TABLE IF NOT EXISTS cells (name TEXT, key TEXT, value BLOB, PRIMARY KEY (name, key));
CREATE TABLE IF NOT EXISTS entries (cursor INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, data BLOB);
CREATE INDEX IF NOT EXISTS entries_by_name ON entries (name);
"""
_ITEMS = "SELECT key, value FROM cells WHERE name = ?"
_ITEM = f"{_ITEMS} AND key = ?"
_TRIM = """DELETE FROM entries WHERE cursor IN
    (SELECT cursor FROM entries WHERE name = ? ORDER BY cursor DESC LIMIT -1 OFFSET ?)"""
_READ = """SELECT name, cursor, data FROM json_each(?) AS wanted
    CROSS JOIN entries ON name = wanted.key AND cursor > CAST(wanted.value AS INTEGER)
    ORDER BY cursor"""
_FASTEST_POLL_S, _SLOWEST_POLL_S = 0.001, 0.02
_FULL = "SQLITE_FULL", "SQLITE_IOERR_SHMSIZE", errno.ENOSPC, errno.EDQUOT

T = TypeVar("T")


class SqliteStore:
    in_memory = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = Lock()
        self._last_news = 0.0
        self._reserve = Reserve(path.with_name("reserve"))
        with self._reached():
            self._db = sqlite3.connect(path, 10, isolation_level=None, check_same_thread=False)
        self._with_reserve(lambda: self._db.executescript(_SCHEMA))

    def get(self, table: str, keys: Sequence[str]) -> list[bytes | None]:
        with self._reached():
            return [self._value(table, key) for key in keys]

    def keys(self, table: str) -> set[str]:
        with self._reached():
            return {
                key for (key,) in self._db.execute("SELECT key FROM cells WHERE name = ?", (table,))
            }

    def items(self, table: str) -> dict[str, bytes]:
        return self.gather([(table, None)])[0]

    def gather(self, cells: Sequence[tuple[str, str | None]]) -> list[dict[str, bytes]]:
        run = self._db.execute
        with self._reached(), self._db:
            run("BEGIN")
            return [dict(run(_ITEMS, (t,)) if k is None else run(_ITEM, (t, k))) for t, k in cells]

    def apply(self, batch: WriteBatch) -> bool:
        if not batch.grows:
            return self._with_reserve(lambda: self._write(batch))
        with self._reached():
            self._reserve.fill()
            return self._write(batch)

    def _write(self, batch: WriteBatch) -> bool:
        run = self._db.execute
        run(f"PRAGMA synchronous = {'FULL' if batch.synced else 'NORMAL'}")
        with self._db:
            run("BEGIN IMMEDIATE")
            if any(self._value(table, key) != value for table, key, value in batch.expected):
                return False
            for table, key, value in batch.writes:
                if value is None:
                    run("DELETE FROM cells WHERE name = ? AND key = ?", (table, key))
                else:
                    run("REPLACE INTO cells VALUES (?, ?, ?)", (table, key, value))
            for stream, keep, data in batch.posts:
                run(_TRIM, (stream, keep - 1))
                run("INSERT INTO entries (name, data) VALUES (?, ?)", (stream, data))
            for name in batch.drops:
                run("DELETE FROM cells WHERE name = ?", (name,))
                run("DELETE FROM entries WHERE name = ?", (name,))
            return True

    def read(self, cursors: Mapping[str, str], wait_s: float = 0) -> list[StreamEntry]:
        deadline = time.monotonic() + wait_s
        wanted, seen = json.dumps(cursors), None
        while True:
            with self._reached():
                newest = self._db.execute("SELECT seq FROM sqlite_sequence").fetchall()
                rows = [] if newest == seen else self._db.execute(_READ, (wanted,)).fetchall()
            now = time.monotonic()
            if newest != seen and (rows or seen is not None):
                self._last_news = now
            if rows or now >= deadline:
                return [StreamEntry(name, str(cursor), data) for name, cursor, data in rows]
            seen = newest
            # SQLite cannot wake another process, so poll: fast while there is traffic.
            time.sleep(min(max((now - self._last_news) / 200, _FASTEST_POLL_S), _SLOWEST_POLL_S))

    def now(self) -> float:
        return time.time()

    def _value(self, table: str, key: str) -> bytes | None:
        return dict(self._db.execute(_ITEM, (table, key))).get(key)

    def _with_reserve(self, write: Callable[[], T]) -> T:
        while True:
            try:
                with self._reached():
                    return write()
            except DiskFull:
                with self._reached():
                    if not self._reserve.release():
                        raise
                    # Once the log has been copied into the database, its space is used again.
                    with suppress(sqlite3.DatabaseError):
                        self._db.execute("PRAGMA wal_checkpoint").fetchall()

    @contextmanager
    def _reached(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.DatabaseError, OSError) as error:
            if (error.errno if isinstance(error, OSError) else error.sqlite_errorname) in _FULL:
                message = f"The disk that holds {self._path} is full. Delete some sessions."
                raise DiskFull(message) from error
            raise StoreUnavailable(f"Cannot use {self._path}: {error}.") from error
