"""The store that a pool shares: hashes, Streams and Lua scripts."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from worldengine.errors import DiskFull, InvalidInput
from worldengine_server.errors import StoreUnavailable
from worldengine_server.stores.base import StreamEntry, WriteBatch

_PREFIX = "worldengine:"
_CLOCK_TRUSTED_S = 10

# Each key comes with three arguments. Lua does not roll back, so expectations go first.
_APPLY = """
for i, key in ipairs(KEYS) do
  local op, name, value = ARGV[3 * i - 2], ARGV[3 * i - 1], ARGV[3 * i]
  if op == 'equal' then
    if redis.call('HGET', key, name) ~= value then return 0 end
  elseif op == 'absent' then
    if redis.call('HEXISTS', key, name) == 1 then return 0 end
  elseif op == 'put' then redis.call('HSET', key, name, value)
  elseif op == 'remove' then redis.call('HDEL', key, name)
  elseif op == 'post' then redis.call('XADD', key, 'MAXLEN', name, '*', 'data', value)
  else redis.call('UNLINK', key) end
end
return 1
"""
_GATHER = """
local found = {}
for i, key in ipairs(KEYS) do
  found[i] = ARGV[i] == '' and redis.call('HGETALL', key)
    or {ARGV[i], redis.call('HGET', key, ARGV[i])}
end
return found
"""


class RedisStore:
    in_memory = True

    def __init__(self, url: str) -> None:
        try:
            # No retries: redis-py would run a write twice when only its answer was lost.
            pool = redis.BlockingConnectionPool.from_url(
                url, max_connections=64, socket_timeout=5, retry=Retry(NoBackoff(), 0), protocol=2
            )
        except ValueError:
            raise InvalidInput("Give --redis as redis://[:PASSWORD@]HOST[:PORT][/DB].") from None
        self._redis: Any = redis.Redis(connection_pool=pool)
        self._apply = self._redis.register_script(_APPLY)
        self._gather = self._redis.register_script(_GATHER)
        self._clock_offset = 0.0
        self._clock_checked = -float("inf")

    def get(self, table: str, keys: Sequence[str]) -> list[bytes | None]:
        with _reached():
            return list(self._redis.hmget(_PREFIX + table, keys)) if keys else []

    def keys(self, table: str) -> set[str]:
        with _reached():
            return {key.decode() for key in self._redis.hkeys(_PREFIX + table)}

    def items(self, table: str) -> dict[str, bytes]:
        with _reached():
            return {k.decode(): v for k, v in self._redis.hgetall(_PREFIX + table).items()}

    def gather(self, cells: Sequence[tuple[str, str | None]]) -> list[dict[str, bytes]]:
        with _reached():
            found = self._gather([_PREFIX + t for t, _ in cells], [key or "" for _, key in cells])
        pairs = (zip(flat[::2], flat[1::2], strict=True) for flat in found)
        return [{k.decode(): v for k, v in table if v is not None} for table in pairs]

    def apply(self, batch: WriteBatch) -> bool:
        try:
            return self._run(batch)
        except DiskFull:
            if batch.grows:
                raise
            return self._run(batch, first=[("nothing", "drop", "", b"")])

    def _run(self, batch: WriteBatch, first: Sequence[tuple[str, str, str, bytes]] = ()) -> bool:
        """At `maxmemory`, Redis refuses a script unless its first write is a removal."""
        writes = {(table, key): value for table, key, value in batch.writes}
        operations = [
            *first,
            *((t, "absent" if v is None else "equal", k, v or b"") for t, k, v in batch.expected),
            *((t, "put", k, v) for (t, k), v in writes.items() if v is not None),
            *((t, "remove", k, b"") for (t, k), v in writes.items() if v is None),
            *((stream, "post", str(keep), data) for stream, keep, data in batch.posts),
            *((name, "drop", "", b"") for name in batch.drops),
        ]
        keys = [_PREFIX + operation[0] for operation in operations]
        with _reached():
            return bool(self._apply(keys, [x for operation in operations for x in operation[1:]]))

    def read(self, cursors: Mapping[str, str], wait_s: float = 0) -> list[StreamEntry]:
        streams = {_PREFIX + stream: cursor for stream, cursor in cursors.items()}
        with _reached():
            found = self._redis.xread(streams, block=round(wait_s * 1000) or None)
        return [
            StreamEntry(stream.decode().removeprefix(_PREFIX), cursor.decode(), fields[b"data"])
            for stream, entries in found
            for cursor, fields in entries
        ]

    def now(self) -> float:
        if time.monotonic() - self._clock_checked > _CLOCK_TRUSTED_S:
            asked = time.monotonic()
            with _reached():
                seconds, microseconds = self._redis.time()
            answered = time.monotonic()
            self._clock_offset = seconds + microseconds / 1e6 - answered
            # An answer that was held up is off by as much, so ask again next time.
            if answered - asked < 0.1:
                self._clock_checked = answered
        return time.monotonic() + self._clock_offset


@contextmanager
def _reached() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        if "'maxmemory'" in str(error):
            raise DiskFull("Redis is full: raise its maxmemory, or delete sessions.") from error
        if "MISCONF" in str(error):
            raise DiskFull("Redis cannot save: its disk is full or failing.") from error
        raise StoreUnavailable(f"Redis is unavailable; try again shortly. {error}") from error
