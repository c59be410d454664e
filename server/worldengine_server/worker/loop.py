"""The worker's loop: schedule a session, run a piece of its work, commit the result."""

import logging
import os
import socket
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from threading import Event, Thread

from worldengine.errors import DiskFull
from worldengine_server.errors import StoreUnavailable
from worldengine_server.state import jobs
from worldengine_server.state.database import Database, new_id
from worldengine_server.state.identity import read_setups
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
from worldengine_server.worker.loader import Loader
from worldengine_server.worker.models import Models
from worldengine_server.worker.runner import RecentSteps
from worldengine_server.worker.scheduler import Scheduler
from worldengine_server.worker.session import ActiveSession

log = logging.getLogger(__name__)

HEARTBEAT_S = 0.4
BALANCE_S = 0.25
EXIT_HUNG = 70


class Worker:
    """Runs the models, and the sessions that the pool places here, until it is drained.

    All model work runs on the thread that calls `run`, one piece at a time. Other threads only
    bring wake-ups, write results and renew the leases.
    """

    def __init__(self, db: Database, config: WorkerConfig) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{new_id()[:4]}"
        self.models = Models(config)
        self._db, self._config = db, config
        self._sessions: dict[str, ActiveSession] = {}
        self._scheduler = Scheduler()
        self._recent = RecentSteps()
        self._inbox: SimpleQueue[bytes | None] = SimpleQueue()
        """Wake-ups from the store, and None when another thread has finished something."""
        self._progressed = time.monotonic()
        self._balance_due = self._next_due = 0.0
        self._reachable_since = 0.0
        self._drain_ends: float | None = None
        self._stopped = Event()

    @property
    def ready(self) -> bool:
        """Whether every model answers, so that this worker can stand in for any like it."""
        return self.models.named("ready") == list(self.models.offers) and not self._drain_ends

    def drain(self) -> None:
        """Finish or hand over the work in hand, then let `run` return. Safe in a signal handler."""
        self._drain_ends = self._drain_ends or time.monotonic() + self._config.drain_s
        self._inbox.put(b"")

    def run(self) -> None:
        log.info("Worker started", extra={"worker": self.name, "pid": os.getpid()})
        heart = Thread(target=self._keep_beating, name="heartbeat", daemon=True)
        heart.start()
        wakeups = WAKEUPS.of(self.name).name
        listener = Listener(self._db.store, wakeups, lambda entry: self._inbox.put(entry.data))
        listener.follow(POOL.name, START)
        loader = Loader(self.models, self._announce)
        loader.start()

        while not self._drain_ends or (self._sessions and time.monotonic() < self._drain_ends):
            self._progressed = time.monotonic()
            try:
                self._receive()
                if time.monotonic() >= self._balance_due:
                    self._balance()
                if session := self._schedule():
                    self._run(session)
                if loader.warm_up():
                    self._next_due = 0
            except (StoreUnavailable, DiskFull) as error:
                self._wait_for_store(error)

        self._stopped.set()
        heart.join()
        with suppress(StoreUnavailable):
            for session_id in list(self._sessions):
                self._release(session_id, even_if_busy=True)
            self._beat(lease_s=0)
        log.info("Worker stopped", extra={"worker": self.name})

    def _receive(self) -> None:
        """Take in all wake-ups. If nothing is due, first wait for one."""
        wait_s = max(min(self._next_due, self._balance_due) - time.monotonic(), 0)
        self._next_due = 0
        with suppress(Empty):
            while True:
                wakeup, wait_s = self._inbox.get(timeout=wait_s), 0
                session_id, control = jobs.read_wakeup(wakeup or b"")
                if wakeup == b"":
                    self._balance_due = 0
                elif (session := self._sessions.get(session_id)) and control:
                    session.follower.receive(control)
                elif session:
                    session.stale = True

    def _schedule(self) -> ActiveSession | None:
        for session in self._sessions.values():
            session.update()
        everyone = list(self._sessions.values())
        sessions = [s for s in everyone if s.crashes.alone] or everyone
        busy = {s for s in sessions if s.working or s.control}
        due, now = {s: s.due(contended=bool(busy - {s})) for s in sessions}, time.monotonic()
        self._next_due = min(due.values(), default=inf)
        owners = {s.id: s.claim.session.owner for s in sessions}
        chosen = self._scheduler.pick({s.id: s.live for s in due if due[s] <= now}, now, owners)
        return self._sessions[chosen] if chosen else None

    def _run(self, session: ActiveSession) -> None:
        """Run the session's work until its next pause, and commit the result if it has ended."""
        started = time.monotonic()
        try:
            session.plan()
            if result := session.runner.run():
                session.commit(result)
        except Exception as error:
            session.fail(error)
        now, unfinished = time.monotonic(), session.runner.work is not None
        self._scheduler.charge(session.id, session.live, now - started, now, unfinished)

    def _balance(self) -> None:
        """Claim the sessions that the pool places here, and release idle ones."""
        now = time.monotonic()
        self._balance_due = now + BALANCE_S
        pool = jobs.read_pool(self._db)
        mine = {s: lease for s, lease in pool.leases.items() if lease.worker == self.name}
        for session in list(self._sessions.values()):
            if session.fenced_out or session.id not in mine:
                self._sessions.pop(session.id).close()
        if self._drain_ends:
            self._hand_over(pool)
            return

        placed = pool.placements
        # After an outage every lease has run out; give the others time to renew theirs.
        patient = now - self._reachable_since < 2 * HEARTBEAT_S
        unnoticed = {s: lease for s, lease in mine.items() if s not in self._sessions}
        for session_id, lease in (unnoticed | placed).items():
            before = pool.leases[session_id]
            lost = before.worker not in (None, self.name) and not pool.held(before)
            if lease.worker == self.name and not (lost and patient):
                self._claim(session_id, before, lease, lost)

        self._make_room(pool)

    def _make_room(self, pool: Pool) -> None:
        """Release idle sessions, and busy ones whose key holds more than its share."""
        evicted, freed = pool.evictions(), set()
        for session in sorted(self._sessions.values(), key=lambda s: s.active_at):
            session.leaving, idle_s = session.id in evicted, time.monotonic() - session.active_at
            if session.working or session.id in pool.placements:
                continue
            wanted = session.model not in freed and pool.slot_wanted(session.id, idle_s)
            spare = session.leaving or wanted or idle_s > self._config.idle_s
            if spare and self._release(session.id, even_if_busy=session.leaving):
                freed.add(session.model)

    def _claim(self, session_id: str, before: Lease, after: Lease, lost: bool) -> None:
        change = self._db.change().swap(LEASES, session_id, before, after)
        if session := self._sessions.get(session_id):
            if change.apply():
                session.stale = True
                return
        elif record := self._db.get(SESSIONS, session_id):
            claim = Claim(self._db, record, new_id())
            if lost and not self._db.get(STRIKES, session_id):
                change.put(STRIKES, session_id, 1)
            if change.put(FENCES, session_id, claim.fence).apply():
                notify = partial(self._inbox.put, None)
                self._sessions[session_id] = ActiveSession(claim, self.models, self._recent, notify)
                if lost:
                    self.models.events["takeover"] += 1
                    log.warning("Took over", extra={"session": session_id, "from": before.worker})
                return
        self._balance_due = 0

    def _release(self, session_id: str, even_if_busy: bool = False) -> bool:
        session = self._sessions[session_id]
        lease = self._db.get(LEASES, session_id)
        change = session.claim.change().put(FENCES, session_id, None).post(POOL, b"")
        if lease and jobs.busy(self._db, session_id, lease):
            if not even_if_busy:
                return False
            # A session that is handed over keeps its place. An evicted one goes to the back.
            since = lease.since if self._drain_ends else self._db.now()
            waiting = replace(lease, worker=None, seated=False, since=since)
            change.swap(LEASES, session_id, lease, waiting)
        else:
            change.swap(LEASES, session_id, lease, None)
            change.drop(WORLD.of(session_id)).drop(LIVE.of(session_id))
        if released := change.apply():
            self._sessions.pop(session_id).close()
        session.stale = True
        return released

    def _hand_over(self, pool: Pool) -> None:
        """Pass sessions on between steps. Jobs that no other worker could take are finished."""
        others = replace(pool, workers={n: w for n, w in pool.workers.items() if n != self.name})
        others = replace(others, setups=read_setups(self._db, list(self._sessions)))
        for session_id, session in list(self._sessions.items()):
            unfinished = self._db.keys(JOBS.of(session_id))
            fitting = others.open_to(session_id, session.model)
            session.leaving = fitting.slots(session.model) > 0 or not unfinished
            if session.leaving and not session.working:
                self._release(session_id, even_if_busy=True)

    def _wait_for_store(self, error: Exception) -> None:
        if time.monotonic() - self._reachable_since > 5:
            log.warning("%s", error)
        time.sleep(0.1)
        self._reachable_since = time.monotonic()
        for session in self._sessions.values():
            session.stale = True

    def _keep_beating(self) -> None:
        """Renew the leases for as long as the loop makes progress."""
        self._beat()
        while not self._stopped.wait(HEARTBEAT_S):
            if self.models.named("loading"):
                # A step may be waiting for an encoder that the loader is building.
                self._progressed = time.monotonic()
            if time.monotonic() - self._progressed > self._config.hang_s:
                log.critical("A step has hung for %g s; exiting", self._config.hang_s)
                os._exit(EXIT_HUNG)
            self._beat()

    def _announce(self) -> None:
        self._beat()
        self._inbox.put(None)

    def _beat(self, lease_s: float = LEASE_S) -> None:
        models = self.models
        rebuilding = tuple(s.id for s in list(self._sessions.values()) if s.runner.rebuilding)
        with suppress(StoreUnavailable, DiskFull):
            status = WorkerStatus(
                expires=self._db.now() + lease_s,
                offers=models.offers.copy(),
                note=models.note,
                draining=bool(self._drain_ends),
                rebuilding=rebuilding,
                stages=tuple((*key, *totals) for key, totals in models.stages.copy().items()),
                events=tuple(dict(models.events).items()),
            )
            self._db.change().put(WORKERS, self.name, status).apply()
