"""The worker's loop: hear news, claim and release sessions, and give each its turn."""

import logging
import os
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from threading import Event, Thread

from worldengine.errors import DiskFull
from worldengine_server.errors import StoreUnavailable
from worldengine_server.state import jobs
from worldengine_server.state.database import Database, new_id
from worldengine_server.state.pool import LEASE_S, Pool
from worldengine_server.state.records import (
    FENCES,
    JOBS,
    LEASES,
    LIVE,
    POOL,
    SESSIONS,
    STRIKES,
    WAKEUPS,
    WORKERS,
    WORLD,
    Lease,
    WorkerStatus,
)
from worldengine_server.stores.base import START
from worldengine_server.stores.listener import Listener
from worldengine_server.worker.commit import Claim
from worldengine_server.worker.config import WorkerConfig
from worldengine_server.worker.cursor import RecentSteps
from worldengine_server.worker.models import Models
from worldengine_server.worker.resident import Resident
from worldengine_server.worker.scheduler import Scheduler

log = logging.getLogger(__name__)

HEARTBEAT_S = 0.4
BALANCE_S = 0.25
EXIT_HUNG = 70

_LOOK_AT_POOL = ""


class Worker:
    def __init__(self, db: Database, config: WorkerConfig) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{new_id()[:4]}"
        self.models = Models(config)
        self._db, self._config = db, config
        self._residents: dict[str, Resident] = {}
        self._scheduler = Scheduler()
        self._recent = RecentSteps()
        self._threads = ThreadPoolExecutor(4, "commit")
        self._news: SimpleQueue[str | None] = SimpleQueue()
        self._progressed = time.monotonic()
        self._balance_due = 0.0
        self._reachable_since = 0.0
        self._drain_ends: float | None = None
        self._stopped = Event()

    @property
    def ready(self) -> bool:
        return self.models.any_is("ready") and not self._drain_ends

    def drain(self) -> None:
        """Finish or hand over the work in hand, then let `run` return. Safe in a signal handler."""
        self._drain_ends = self._drain_ends or time.monotonic() + self._config.drain_s
        self._news.put(_LOOK_AT_POOL)

    def run(self) -> None:
        log.info("Worker started", extra={"worker": self.name, "pid": os.getpid()})
        heart = Thread(target=self._keep_beating, name="heartbeat", daemon=True)
        heart.start()
        wakeups = WAKEUPS.of(self.name).name
        listener = Listener(
            self._db.store, wakeups, lambda entry: self._news.put(entry.data.decode())
        )
        listener.follow(POOL.name, START)
        self.models.load_in_background(self._beat)

        while not self._drain_ends or (self._residents and time.monotonic() < self._drain_ends):
            self._progressed = time.monotonic()
            try:
                self._hear()
                if time.monotonic() >= self._balance_due:
                    self._balance()
                self._give_a_turn()
            except (StoreUnavailable, DiskFull) as error:
                self._wait_for_store(error)

        self._stopped.set()
        heart.join()
        with suppress(StoreUnavailable):
            for session_id in list(self._residents):
                self._release(session_id, even_if_busy=True)
            self._beat(lease_s=0)
        log.info("Worker stopped", extra={"worker": self.name})

    def _runnable(self) -> dict[str, Resident]:
        return {s: r for s, r in self._residents.items() if r.alone} or self._residents

    def _hear(self) -> None:
        """Take in the news, and wait for some if there is nothing to do."""
        now, residents = time.monotonic(), self._runnable().values()
        alarms = [r.waits_for for r in residents if isinstance(r.waits_for, float)]
        wake = now if any(r.ready(now) for r in residents) else min([self._balance_due, *alarms])
        news = set()
        with suppress(Empty):
            news.add(self._news.get(timeout=max(wake - now, 0)))
            while True:
                news.add(self._news.get_nowait())
        if _LOOK_AT_POOL in news:
            self._balance_due = 0
        for session_id in self._residents.keys() & news:
            self._residents[session_id].stir()

    def _give_a_turn(self) -> None:
        started = time.monotonic()
        ready = {s: r.live for s, r in self._runnable().items() if r.ready(started)}
        if (session_id := self._scheduler.pick(ready, started)) is None:
            return
        resident = self._residents[session_id]
        resident.contended = any(r.working for r in self._residents.values() if r is not resident)
        resident.advance()
        if isinstance(resident.waits_for, Future):
            resident.waits_for.add_done_callback(lambda _: self._news.put(None))
        now = time.monotonic()
        self._scheduler.charge(
            session_id, ready[session_id], now - started, now, resident.cursor.stepping
        )

    def _balance(self) -> None:
        now = time.monotonic()
        self._balance_due = now + BALANCE_S
        pool = jobs.read_pool(self._db)
        mine = {s: lease for s, lease in pool.leases.items() if lease.worker == self.name}
        for session_id in self._residents.keys() - mine.keys():
            self._residents.pop(session_id).close()
        if self._drain_ends:
            return self._hand_over(pool)

        placed = pool.placements()
        # After an outage every lease has run out; give the others time to renew theirs.
        patient = now - self._reachable_since < 2 * HEARTBEAT_S
        unnoticed = {s: lease for s, lease in mine.items() if s not in self._residents}
        for session_id, lease in (unnoticed | placed).items():
            before = pool.leases[session_id]
            lost = before.worker not in (None, self.name) and not pool.held(before)
            if lease.worker == self.name and not (lost and patient):
                self._claim(session_id, before, lease, lost)

        wanted = {v.model for s, v in pool.leases.items() if not pool.held(v) and s not in placed}
        for session_id, resident in sorted(self._residents.items(), key=lambda r: r[1].active_at):
            model = resident.claim.session.model
            spare = model in wanted or now - resident.active_at > self._config.idle_s
            if spare and not resident.working and self._release(session_id):
                wanted.discard(model)
        return None

    def _claim(self, session_id: str, before: Lease, after: Lease, lost: bool) -> None:
        change = self._db.change().swap(LEASES, session_id, before, after)
        if resident := self._residents.get(session_id):
            if change.apply():
                resident.stir()
                return
        elif session := self._db.get(SESSIONS, session_id):
            claim = Claim(self._db, session, new_id())
            if lost and not self._db.get(STRIKES, session_id):
                change.put(STRIKES, session_id, 1)
            if change.put(FENCES, session_id, claim.fence).apply():
                self._residents[session_id] = Resident(
                    claim, self.models, self._threads, self._recent
                )
                if lost:
                    self.models.events["takeover"] += 1
                    log.warning("Took over", extra={"session": session_id, "from": before.worker})
                return
        self._balance_due = 0

    def _release(self, session_id: str, even_if_busy: bool = False) -> bool:
        resident = self._residents[session_id]
        if even_if_busy:
            resident.close()
        lease = self._db.get(LEASES, session_id)
        change = resident.claim.change().put(FENCES, session_id, None).post(POOL, b"")
        if lease and jobs.busy(self._db, session_id, lease):
            if not even_if_busy:
                return False
            change.swap(LEASES, session_id, lease, replace(lease, worker=None, seated=False))
        else:
            change.swap(LEASES, session_id, lease, None)
            change.drop(WORLD.of(session_id)).drop(LIVE.of(session_id))
        if released := change.apply():
            self._residents.pop(session_id).close()
        return released

    def _hand_over(self, pool: Pool) -> None:
        """Pass sessions on between steps. Jobs that no other worker could take are finished."""
        others = replace(pool, workers={n: w for n, w in pool.workers.items() if n != self.name})
        for session_id, resident in list(self._residents.items()):
            unfinished = self._db.keys(JOBS.of(session_id))
            resident.leaving = others.slots(resident.claim.session.model) > 0 or not unfinished
            if resident.leaving and not resident.working:
                self._release(session_id, even_if_busy=True)

    def _wait_for_store(self, error: Exception) -> None:
        if time.monotonic() - self._reachable_since > 5:
            log.warning("%s", error)
        time.sleep(0.1)
        self._reachable_since = time.monotonic()
        for session_id in self._residents:
            self._news.put(session_id)

    def _keep_beating(self) -> None:
        """Renew the leases for as long as the loop makes progress."""
        self._beat()
        while not self._stopped.wait(HEARTBEAT_S):
            if self.models.any_is("loading"):
                # A step may be waiting for an encoder that the loader is building.
                self._progressed = time.monotonic()
            if time.monotonic() - self._progressed > self._config.hang_s:
                log.critical("A step has hung for %g s; exiting", self._config.hang_s)
                os._exit(EXIT_HUNG)
            self._beat()

    def _beat(self, lease_s: float = LEASE_S) -> None:
        models = self.models
        with suppress(StoreUnavailable, DiskFull):
            status = WorkerStatus(
                expires=self._db.now() + lease_s,
                offers=models.offers.copy(),
                note=models.note,
                draining=bool(self._drain_ends),
                rebuilding=tuple(
                    s for s, r in self._residents.copy().items() if r.cursor.rebuilding
                ),
                stages=tuple((*key, *totals) for key, totals in models.stages.copy().items()),
                events=tuple(dict(models.events).items()),
            )
            self._db.change().put(WORKERS, self.name, status).apply()
