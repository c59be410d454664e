"""What the service needs of a database: tables of bytes, streams, and one atomic write.

A store knows nothing of sessions, so the logic above it is written once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

START = "0"
"""The cursor before a stream's first entry."""


class StreamEntry(NamedTuple):
    stream: str
    cursor: str
    data: bytes


@dataclass
class WriteBatch:
    """Writes that happen together, and only if every expectation holds. None means absent."""

    expected: list[tuple[str, str, bytes | None]] = field(default_factory=list)
    """Table, key and value."""
    writes: list[tuple[str, str, bytes | None]] = field(default_factory=list)
    """Table, key and value."""
    posts: list[tuple[str, int, bytes]] = field(default_factory=list)
    """Stream, how many of its entries to keep, and the new entry."""
    drops: list[str] = field(default_factory=list)
    """Whole tables and streams."""
    grows: bool = False
    """Whether this adds to what is kept for good. A full store refuses only these, with
    `DiskFull`, so that reading and deleting go on."""
    synced: bool = False
    """Whether this must survive a power cut. Redis follows its own `appendfsync`."""


class Store(Protocol):
    """Safe across threads and processes. Any call may raise `StoreUnavailable`."""

    in_memory: bool
    """Whether all that it holds takes memory, so that idle sessions should be archived."""

    def get(self, table: str, keys: Sequence[str]) -> list[bytes | None]: ...

    def keys(self, table: str) -> set[str]: ...

    def items(self, table: str) -> dict[str, bytes]: ...

    def gather(self, cells: Sequence[tuple[str, str | None]]) -> list[dict[str, bytes]]:
        """What each table holds under a key, or under all its keys, at one instant."""

    def apply(self, batch: WriteBatch) -> bool:
        """Whether the expectations held."""

    def read(self, cursors: Mapping[str, str], wait_s: float = 0) -> list[StreamEntry]:
        """The entries after each stream's cursor, in order, waiting a while if there are none."""

    def now(self) -> float:
        """Unix time by the one clock that all of the store's users share."""
