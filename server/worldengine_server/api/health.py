"""Whether the store and the data can take a step, for `/readyz`, the metrics and the log."""

import logging
import time
from collections.abc import Callable
from threading import Lock, Thread

from worldengine.errors import WorldEngineError
from worldengine_server.errors import DataUnavailable, StoreUnavailable
from worldengine_server.state.database import Database
from worldengine_server.state.records import PROBE

log = logging.getLogger(__name__)

FRESH_S = 1.0
PATIENCE_S = 3.0


class Probe:
    """Tries one storage when asked, at most once a second, and logs each change of its state.

    The attempt has its own thread, so storage that hangs is reported and holds up no caller.
    """

    def __init__(self, name: str, attempt: Callable[[], object], silent: WorldEngineError) -> None:
        self.name = name
        self._attempt, self._silent = attempt, silent
        self._lock = Lock()
        self._thread: Thread | None = None
        self._started = -FRESH_S
        self._result: WorldEngineError | None = None
        self._logged: tuple[str, bool] | None = None

    def fault(self) -> WorldEngineError | None:
        with self._lock:
            stale = time.monotonic() - self._started > FRESH_S
            if self._thread is None or (stale and not self._thread.is_alive()):
                self._started = time.monotonic()
                self._thread = Thread(target=self._try, name=f"probe-{self.name}", daemon=True)
                self._thread.start()
            self._thread.join(max(self._started + PATIENCE_S - time.monotonic(), 0))
            fault = self._silent if self._thread.is_alive() else self._result
            state = (fault.code, fault is self._silent) if fault else None
            if fault and state != self._logged:
                log.error("%s", fault, extra={"storage": self.name})
            elif self._logged and not fault:
                log.info("The %s works again", self.name, extra={"storage": self.name})
            self._logged = state
            return fault

    def _try(self) -> None:
        try:
            self._attempt()
        except WorldEngineError as error:
            self._result = error
        else:
            self._result = None


class StorageHealth:
    def __init__(self, db: Database) -> None:
        self._probes = (
            Probe(
                "store",
                lambda: db.change().put(PROBE, "probe", "").apply(),
                StoreUnavailable("The store (Redis or SQLite) does not answer."),
            ),
            Probe(
                "data",
                db.blobs.check,
                DataUnavailable("The server's data (--data) does not answer."),
            ),
        )

    def faults(self) -> dict[str, WorldEngineError | None]:
        """What is wrong with `store` and with `data`."""
        return {probe.name: probe.fault() for probe in self._probes}

    def check(self) -> None:
        """Raise a fault as a 503, whatever status it has for a caller who meets it."""
        faults = self.faults()
        for name, unready in (("store", StoreUnavailable), ("data", DataUnavailable)):
            if faults[name]:
                raise unready(str(faults[name]))
