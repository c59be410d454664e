"""Prometheus metrics. Workers report through the store, so only the API is scraped."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from worldengine.errors import DiskFull
from worldengine_server.api.health import StorageHealth
from worldengine_server.errors import StoreUnavailable
from worldengine_server.state import jobs
from worldengine_server.state.database import Database
from worldengine_server.state.pool import Pool
from worldengine_server.state.records import TRASH

_EVENTS = "step", "step_failed", "takeover", "quarantine", "replay_differs"


class Metrics(Collector):
    def __init__(self, db: Database, health: StorageHealth) -> None:
        self._db, self._health = db, health
        self.registry = registry = CollectorRegistry()
        self.requests = Histogram(
            "worldengine_http_request_seconds",
            "Time to answer a request",
            ["method", "route", "status"],
            registry=registry,
        )
        self.viewers = Gauge("worldengine_viewers", "Open streams", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield _storage_faults(self._health)
        try:
            pool, trash = jobs.read_pool(self._db), self._db.all(TRASH)
        except StoreUnavailable:
            pool = None
        yield GaugeMetricFamily("worldengine_store_up", "Whether the store answers", bool(pool))
        if pool:
            yield GaugeMetricFamily(
                "worldengine_pending_deletions",
                "Deleted sessions whose data the storage has refused to remove",
                sum(due == 0 for _, due in trash.values()),
            )
            yield from _by_model(pool)
            yield from _by_worker(pool)


def _storage_faults(health: StorageHealth) -> Metric:
    gauge = GaugeMetricFamily(
        "worldengine_storage_fault", "Why a step could not be stored", labels=["storage", "fault"]
    )
    for storage, fault in health.faults().items():
        full = isinstance(fault, DiskFull)
        gauge.add_metric([storage, "full"], full)
        gauge.add_metric([storage, "unavailable"], fault is not None and not full)
    return gauge


def _by_model(pool: Pool) -> Iterator[Metric]:
    models = sorted({*pool.models(), *(lease.model for lease in pool.leases.values())})
    waiting = Counter(pool.leases[session].model for session in pool.waiting())
    held = Counter(lease.model for lease in pool.leases.values() if pool.held(lease))
    for name, text, values in (
        ("queue_depth", "Sessions that wait for a worker or for live time", waiting),
        ("active_sessions", "Sessions that a worker holds", held),
        ("slots", "Sessions that fit in the workers' memory", {m: pool.slots(m) for m in models}),
    ):
        gauge = GaugeMetricFamily(f"worldengine_{name}", text, labels=["model"])
        for model in models:
            gauge.add_metric([model], values[model])
        yield gauge

    offers = [offer.info for worker in pool.workers.values() for offer in worker.offers.values()]
    states = Counter((info.name, str(info.state)) for info in offers)
    gauge = GaugeMetricFamily("worldengine_workers", "Living workers", labels=["model", "state"])
    for model in models:
        for state in ("loading", "ready", "failed"):
            gauge.add_metric([model, state], states[model, state])
    yield gauge


def _by_worker(pool: Pool) -> Iterator[Metric]:
    stages = SummaryMetricFamily(
        "worldengine_stage_seconds", "Time by stage", labels=["worker", "model", "stage"]
    )
    events = CounterMetricFamily(
        "worldengine_worker_events", "What workers did and met", labels=["worker", "event"]
    )
    for name, worker in pool.workers.items():
        for model, stage, count, seconds in worker.stages:
            stages.add_metric([name, model, stage], count, seconds)
        for event in _EVENTS:
            events.add_metric([name, event], dict(worker.events).get(event, 0))
    yield from (stages, events)
