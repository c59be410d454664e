"""Which worker gets a session. Pure: no store, no clock."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from worldengine.errors import WorldEngineError
from worldengine_server.errors import NotServed
from worldengine_server.messages import Status
from worldengine_server.schemas import ModelInfo
from worldengine_server.state.identity import REMEDY, mismatch
from worldengine_server.state.records import Lease, SetupRecord, WorkerStatus

LEASE_S = 2.5
EVICT_AFTER_S = 0.5
"""A session waits this long before it displaces a busy one, so that idle ones leave first."""
TURN_S = 30
"""Where slots do not divide evenly, a key keeps the odd one this long."""
IDLE_KEPT_S = 5
"""How long a key's idle session keeps its slot from a key that holds more."""


@dataclass(frozen=True)
class Pool:
    """The leases and the living workers at one moment."""

    now: float
    leases: Mapping[str, Lease]
    workers: Mapping[str, WorkerStatus]
    setups: Mapping[str, SetupRecord] = field(default_factory=dict)
    """What some sessions need of a worker. Any other fits every worker that has its model."""

    def models(self) -> dict[str, ModelInfo]:
        """Each model as the worker that is furthest along with it reports it."""
        rank = {"ready": 0, "loading": 1, "failed": 2}
        best: dict[str, ModelInfo] = {}
        for worker in self._open_workers.values():
            for name, offer in worker.offers.items():
                if name not in best or rank[offer.info.state] < rank[best[name].state]:
                    best[name] = offer.info
        return best

    def slots(self, model: str) -> int:
        return sum(w.offers[model].slots for w in self._open_workers.values() if model in w.offers)

    def held(self, lease: Lease) -> bool:
        return lease.worker in self.workers

    def fits(self, session: str, model: str, worker: str) -> bool:
        """Whether the worker has what the session needs, or may have once it has loaded."""
        offer = self.workers[worker].offers.get(model)
        if offer is None or offer.info.state == "failed":
            return False
        return mismatch(self.setups.get(session), offer) is None

    def open_to(self, session: str, model: str) -> "Pool":
        """The workers that fit a session, and the leases that compete with it for their slots."""
        workers = {name: w for name, w in self.workers.items() if self.fits(session, model, name)}

        def competes(other: str, lease: Lease) -> bool:
            if self.held(lease):
                return lease.worker in workers
            return any(self.fits(other, model, name) for name in workers)

        leases = {s: v for s, v in self.leases.items() if v.model == model and competes(s, v)}
        return replace(self, leases=leases, workers=workers)

    def unserved(self, session: str, model: str) -> WorldEngineError | None:
        """Why no worker fits the session, if none does although some are ready."""
        offers = (item for worker in self.workers.values() for item in worker.offers.items())
        ready = {name: offer for name, offer in offers if offer.info.state == "ready"}
        if not ready or any(self.fits(session, model, name) for name in self.workers):
            return None
        if model in ready:
            return mismatch(self.setups.get(session), ready[model])
        return NotServed(f"No worker has {model}. {REMEDY}")

    def shares(self, model: str) -> Counter[str]:
        """How many of a model's slots each key holds."""
        return Counter(v.owner for v in self.leases.values() if v.model == model and self.held(v))

    def waiting(self) -> list[str]:
        """The queue: sessions that lack a worker or reserved time, in the order that they came."""
        unserved = (session for session, lease in self.leases.items() if not self._served(lease))
        return sorted(unserved, key=lambda session: (self.leases[session].since, session))

    @cached_property
    def placements(self) -> dict[str, Lease]:
        """The new lease of each waiting session that fits somewhere.

        Every worker works this out for itself, and claims the sessions that fall to it.
        """
        load, placed = _Load(self), {}
        awaited: set[str] = set()  # workers whose time a session further ahead is waiting for
        for session in self.waiting():
            lease = self.leases[session]
            fitting = (name for name in self._open_workers if self.fits(session, lease.model, name))
            roomy = [name for name in fitting if load.has_slot(name, lease)]
            asked = [name for name in roomy if lease.live(self.now) and name not in awaited]
            timely = [name for name in asked if load.has_time(name, lease.model)]
            if not timely:
                awaited.update(asked)
            if timely or (roomy and not self.held(lease)):
                name = min(timely or roomy, key=lambda n: (n != lease.worker, load.rank(n)))
                placed[session] = replace(lease, worker=name, seated=bool(timely), placed=self.now)
                load.move(lease, placed[session])
        return placed

    def slot_wanted(self, session: str, idle_s: float) -> bool:
        """Whether a session that is doing nothing should give its slot to one in the queue."""
        lease = self.leases[session]
        shares = self.shares(lease.model)
        return any(
            not self.held(other)
            and self._blocks(lease, waiter)
            and (idle_s > IDLE_KEPT_S or shares[other.owner] <= shares[lease.owner])
            for waiter, other in self._queue().items()
        )

    def evictions(self) -> set[str]:
        """Busy sessions that go to the back of the queue, so that another key gets its share."""
        held = {session: lease for session, lease in self.leases.items() if self.held(lease)}
        evicted = set()
        for waiter, wanting in self._queue().items():
            rivals = {s: lease for s, lease in held.items() if self._blocks(lease, waiter)}
            if not rivals or self.now - wanting.since < EVICT_AFTER_S:
                continue
            shares = Counter(lease.owner for lease in rivals.values())
            *_, session = min(
                (-shares[v.owner], v.reserved(self.now), v.placed, s) for s, v in rivals.items()
            )
            lease = rivals[session]
            surplus = shares[lease.owner] - shares[wanting.owner]
            had_turn = not lease.reserved(self.now) and self.now - lease.placed > TURN_S
            if surplus > 1 or (surplus == 1 and had_turn):
                evicted.add(session)
        return evicted

    def status(self, session: str, model: str) -> Status:
        lease = self.leases.get(session)
        worker = self.workers.get(lease.worker or "") if lease else None
        # Said before the lease runs out, since the takeover then comes at once.
        if worker and worker.expires - self.now < LEASE_S / 2:
            return Status(state="reconnecting")
        if lease and worker and self._served(lease):
            return Status(state="rebuilding" if session in worker.rebuilding else "ready")
        if unserved := self.unserved(session, model):
            return Status(state="unavailable", detail=str(unserved))
        fitting = self.open_to(session, model)
        if not (info := fitting.models().get(model)):
            return Status(state="reconnecting")
        if info.state == "loading":
            return Status(state="loading", progress=info.progress)
        if session not in (queue := self._queue()):
            lost = lease and lease.worker and not worker
            return Status(state="reconnecting" if lost else "ready")
        ahead = [waiter for waiter in queue if waiter in fitting.leases or waiter == session]
        return Status(state="queued", place=ahead.index(session) + 1)

    def _queue(self) -> dict[str, Lease]:
        """The waiting sessions for which there is no room yet."""
        return {s: self.leases[s] for s in self.waiting() if s not in self.placements}

    def _blocks(self, lease: Lease, waiter: str) -> bool:
        """Whether `lease` holds what a session waits for: a slot, or time on its own worker."""
        wanting = self.leases[waiter]
        if self.held(wanting):
            return lease.worker == wanting.worker and lease.reserved(self.now)
        if lease.model != wanting.model or lease.worker not in self._open_workers:
            return False
        return self.fits(waiter, wanting.model, lease.worker)

    def _served(self, lease: Lease) -> bool:
        return self.held(lease) and (lease.seated or not lease.live(self.now))

    @cached_property
    def _open_workers(self) -> dict[str, WorkerStatus]:
        return {name: w for name, w in sorted(self.workers.items()) if not w.draining}


class _Load:
    """The slots and the live time in use on each worker."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._slots: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
        self._pace: defaultdict[str | None, float] = defaultdict(float)
        for lease in pool.leases.values():
            self._count(lease, 1)

    def has_slot(self, worker: str, lease: Lease) -> bool:
        offer = self._pool.workers[worker].offers[lease.model]
        return lease.worker == worker or self._slots[worker][lease.model] < offer.slots

    def has_time(self, worker: str, model: str) -> bool:
        """The first live session always fits, however slow its model."""
        taken = self._pace[worker]
        return not taken or taken + self._pool.workers[worker].offers[model].pace <= 1

    def rank(self, worker: str) -> tuple[float, int]:
        return self._pace[worker], self._slots[worker].total()

    def move(self, before: Lease, after: Lease) -> None:
        self._count(before, -1)
        self._count(after, 1)

    def _count(self, lease: Lease, sign: int) -> None:
        if worker := self._pool.workers.get(lease.worker or ""):
            self._slots[lease.worker][lease.model] += sign
            if lease.reserved(self._pool.now):
                self._pace[lease.worker] += sign * worker.offers[lease.model].pace
