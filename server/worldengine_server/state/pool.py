"""Which worker gets a session. Pure: no store, no clock."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from worldengine_server.messages import Status
from worldengine_server.schemas import ModelInfo
from worldengine_server.state.records import Lease, WorkerStatus

LEASE_S = 2.5


@dataclass(frozen=True)
class Pool:
    """The leases and the living workers at one moment."""

    now: float
    leases: Mapping[str, Lease]
    workers: Mapping[str, WorkerStatus]

    def models(self) -> dict[str, ModelInfo]:
        """Each model as the worker that is furthest along with it reports it."""
        rank = {"ready": 0, "loading": 1, "failed": 2}
        best: dict[str, ModelInfo] = {}
        for worker in self._open_workers().values():
            for name, offer in worker.offers.items():
                if name not in best or rank[offer.info.state] < rank[best[name].state]:
                    best[name] = offer.info
        return best

    def slots(self, model: str) -> int:
        return sum(
            w.offers[model].slots for w in self._open_workers().values() if model in w.offers
        )

    def held(self, lease: Lease) -> bool:
        return lease.worker in self.workers

    def waiting(self) -> list[str]:
        """Sessions that lack a worker or reserved time: live ones first, then by age."""

        def turn(session: str) -> tuple[bool, float, str]:
            return not self.leases[session].live(self.now), self.leases[session].since, session

        return sorted((s for s, lease in self.leases.items() if not self._served(lease)), key=turn)

    def placements(self) -> dict[str, Lease]:
        """The new lease of each waiting session that fits somewhere.

        Every worker works this out for itself, and claims the sessions that fall to it.
        """
        load = _Load(self)
        placed = {}
        for session in self.waiting():
            lease = self.leases[session]
            roomy = [name for name in self._open_workers() if load.has_slot(name, lease)]
            timely = [n for n in roomy if lease.live(self.now) and load.has_time(n, lease.model)]
            if timely or (roomy and not self.held(lease)):
                name = (
                    lease.worker if lease.worker in timely else min(timely or roomy, key=load.rank)
                )
                placed[session] = replace(lease, worker=name, seated=bool(timely))
                load.move(lease, placed[session])
        return placed

    def status(self, session: str, model: str) -> Status:
        lease, info = self.leases.get(session), self.models().get(model)
        worker = self.workers.get(lease.worker or "") if lease else None
        # Said before the lease runs out, since the takeover then comes at once.
        if worker and worker.expires - self.now < LEASE_S / 2:
            return Status(state="reconnecting")
        if lease and worker and self._served(lease):
            return Status(state="rebuilding" if session in worker.rebuilding else "ready")
        if info and info.state == "loading":
            return Status(state="loading", progress=info.progress)
        if not info or info.state == "failed":
            return Status(state="reconnecting")
        placed = self.placements() if lease else {}
        if not lease or session in placed:
            lost = lease and lease.worker and not worker
            return Status(state="reconnecting" if lost else "ready")
        queue = [s for s in self.waiting() if self.leases[s].model == model and s not in placed]
        return Status(state="queued", place=queue.index(session) + 1)

    def _served(self, lease: Lease) -> bool:
        return self.held(lease) and (lease.seated or not lease.live(self.now))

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
        offer = self._pool.workers[worker].offers.get(lease.model)
        if offer is None:
            return False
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
            if lease.seated and lease.live(self._pool.now):
                self._pace[lease.worker] += sign * worker.offers[lease.model].pace
