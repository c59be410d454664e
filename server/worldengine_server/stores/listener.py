"""Follows a changing set of streams on one thread, through any outage of the store."""

from collections.abc import Callable
from threading import Event, Thread

from worldengine_server.errors import StoreUnavailable
from worldengine_server.stores.base import START, Store, StreamEntry

_WAIT_S = 0.25


class Listener:
    """`deliver` runs on the listener's thread. A stream added is heard within a quarter second."""

    def __init__(self, store: Store, stream: str, deliver: Callable[[StreamEntry], object]) -> None:
        self._store = store
        self._deliver = deliver
        self._cursors = {stream: [START]}
        self._stopped = Event()
        self._thread = Thread(target=self._run, name="listener", daemon=True)
        self._thread.start()

    def follow(self, stream: str, cursor: str) -> None:
        self._cursors[stream] = [cursor]

    def forget(self, stream: str) -> None:
        del self._cursors[stream]

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopped.is_set():
            # Each cursor is boxed, so that advancing it cannot bring back a forgotten stream.
            boxes = self._cursors.copy()
            try:
                entries = self._store.read({name: box[0] for name, box in boxes.items()}, _WAIT_S)
            except StoreUnavailable:
                self._stopped.wait(0.1)
                continue
            for entry in entries:
                boxes[entry.stream][0] = entry.cursor
                self._deliver(entry)
