"""Typed tables and atomic changes over a store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from secrets import token_hex
from typing import Any, Generic, Self, TypeVar

from pydantic import TypeAdapter

from worldengine_server.stores import open_store
from worldengine_server.stores.archives import Archives
from worldengine_server.stores.base import Store, WriteBatch
from worldengine_server.stores.blobs import Blobs

T = TypeVar("T")


def new_id() -> str:
    return token_hex(8)


@dataclass(frozen=True)
class Table(Generic[T]):
    """Values of one type."""

    name: str
    dump: Callable[[T], bytes]
    load: Callable[[bytes], T]
    grows: bool = False
    """A full store takes no new values for this table."""
    synced: bool = False
    """A change to this table is one that callers rely on, so it must survive a power cut."""
    archived: bool = False
    """Rows may move to an archive, where reads still find them and changes do not."""

    def of(self, owner: str) -> Self:
        """The table of this kind that belongs to one session, family or key."""
        return replace(self, name=f"{self.name}:{owner}")

    def encode(self, value: T | None) -> bytes | None:
        return None if value is None else self.dump(value)

    def normalise(self, stored: bytes | None) -> bytes | None:
        """The bytes that this release would write for a stored value."""
        return None if stored is None else self.dump(self.load(stored))


def json_table(name: str, kind: type[T], **traits: bool) -> Table[T]:
    codec = TypeAdapter(kind)
    return Table(name, codec.dump_json, codec.validate_json, **traits)


@dataclass(frozen=True)
class Stream:
    name: str
    length: int

    def of(self, owner: str) -> Self:
        return replace(self, name=f"{self.name}:{owner}")


class Change:
    """Writes that happen together, and only if every expectation holds. None means absent.

    An expectation is about a value, not its bytes: a record that another release wrote, with
    fewer fields or in another order, meets it if it loads as the expected value.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._batch = WriteBatch()
        self._expected: list[tuple[Table[Any], str, bytes | None]] = []

    def expect(self, table: Table[T], key: str, value: T | None) -> Self:
        self._expected.append((table, key, table.encode(value)))
        return self

    def put(self, table: Table[T], key: str, value: T | None) -> Self:
        self._batch.writes.append((table.name, key, table.encode(value)))
        self._batch.grows |= table.grows and value is not None
        self._batch.synced |= table.synced
        return self

    def swap(self, table: Table[T], key: str, before: T | None, after: T | None) -> Self:
        return self.expect(table, key, before).put(table, key, after)

    def post(self, stream: Stream, data: bytes) -> Self:
        self._batch.posts.append((stream.name, stream.length, data))
        return self

    def drop(self, whole: Table[T] | Stream) -> Self:
        self._batch.drops.append(whole.name)
        return self

    def apply(self) -> bool:
        """Whether the expectations held. Nearly always the stored bytes are this release's."""
        cells = [(table.name, key, data) for table, key, data in self._expected]
        while not self._store.apply(replace(self._batch, expected=cells)):
            cells = []
            for table, key, wanted in self._expected:
                (stored,) = self._store.get(table.name, [key])
                if table.normalise(stored) != table.normalise(wanted):
                    return False
                cells.append((table.name, key, stored))
        return True


class Database:
    def __init__(self, store: Store, blobs: Blobs) -> None:
        self.store, self.blobs, self.archives = store, blobs, Archives(store, blobs)

    @classmethod
    def open(cls, redis_url: str | None, data: str) -> Self:
        return cls(open_store(redis_url, data), Blobs(data))

    def get(self, table: Table[T], key: str) -> T | None:
        return self.some(table, [key]).get(key)

    def some(self, table: Table[T], keys: Sequence[str]) -> dict[str, T]:
        source = self.archives if table.archived else self.store
        found = zip(keys, source.get(table.name, keys), strict=True)
        return {key: table.load(data) for key, data in found if data is not None}

    def keys(self, table: Table[T]) -> set[str]:
        if table.archived:
            return set(self.archives.items(table.name))
        return self.store.keys(table.name)

    def all(self, table: Table[T]) -> dict[str, T]:
        source = self.archives if table.archived else self.store
        return {key: table.load(data) for key, data in source.items(table.name).items()}

    def gather(self, *cells: tuple[Table[Any], str | None]) -> list[Any]:
        """Several reads at one instant, in one round trip: as `get`, or with no key as `all`."""
        archived = [table.name for table, _ in cells if table.archived]
        stored = self.archives.gather([(table.name, key) for table, key in cells], archived)
        results = []
        for (table, key), found in zip(cells, stored, strict=True):
            values = {name: table.load(data) for name, data in found.items()}
            results.append(values if key is None else values.get(key))
        return results

    def change(self) -> Change:
        return Change(self.store)

    def now(self) -> float:
        return self.store.now()
