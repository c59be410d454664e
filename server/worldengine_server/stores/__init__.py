"""Where bytes are kept: Redis or SQLite behind `base.Store`, and `blobs.Blobs` for large ones."""

from worldengine.errors import InvalidInput, UnreadableSnapshot
from worldengine_server.stores import archives
from worldengine_server.stores.base import Store, WriteBatch
from worldengine_server.stores.blobs import Blobs

FORMAT = b"1"
SQLITE_FILE = "sessions.sqlite"


def open_store(redis_url: str | None, data: str) -> Store:
    """Redis if there is a URL, else SQLite in the data folder."""
    store: Store
    if redis_url:
        from worldengine_server.stores.redis import RedisStore

        store = RedisStore(redis_url)
    elif folder := Blobs(str(data)).folder:
        from worldengine_server.stores.sqlite import SqliteStore

        store = SqliteStore(folder / SQLITE_FILE)
    else:
        raise InvalidInput("Without --redis, --data must be a folder on this machine.")

    if store.get("meta", ["format"]) == [None]:
        store.apply(WriteBatch([("meta", "format", None)], [("meta", "format", FORMAT)]))
    if store.get("meta", ["format"]) not in ([FORMAT], [archives.FORMAT]):
        raise UnreadableSnapshot("A later release wrote this store; upgrade worldengine.")
    return store
