"""A worker's models: its engine, and what it tells the pool about them."""

import logging
import os
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from worldengine.engine import Engine
from worldengine.errors import GroupLost
from worldengine.family import default_models
from worldengine.geometry.depth.sources import names_at_hand
from worldengine_server.schemas import Loading, ModelInfo
from worldengine_server.state.records import Offer
from worldengine_server.worker.config import WorkerConfig

log = logging.getLogger(__name__)

EXIT_GROUP_LOST = 71
_PROGRESS_LOG_S = 5


def _exit(error: GroupLost) -> None:
    """The sessions then fail over as after any crash, and the supervisor starts a new group."""
    log.critical("%s", error)
    os._exit(EXIT_GROUP_LOST)


class Models:
    def __init__(self, config: WorkerConfig) -> None:
        device = config.engine.get("device")
        specs, self.note = (config.models, "") if config.models else default_models(device)
        self.engine = Engine(*specs, progress=self._progressed, on_loss=_exit, **config.engine)
        self.offers = {
            name: Offer(ModelInfo(**asdict(spec), state="loading"))
            for name, spec in self.engine.specs.items()
        }
        if self.note:
            log.info("Serving %s: %s", ", ".join(self.offers), self.note)
        self.events: Counter[str] = Counter()
        self.stages: dict[tuple[str, str], tuple[int, float]] = {}
        self._slots = config.slots
        self.loading: str | None = None
        """The model that the engine's progress belongs to."""
        self._progress_logged = 0.0

    def named(self, state: str) -> list[str]:
        return [name for name, offer in self.offers.items() if offer.info.state == state]

    def record(self, model: str, timings: Mapping[str, float]) -> None:
        for stage, seconds in timings.items():
            count, total = self.stages.get((model, stage), (0, 0.0))
            self.stages[model, stage] = count + 1, total + seconds

    def record_pace(self, model: str, pace: float) -> None:
        """`pace` is a step's cost as a share of its playing time."""
        if self.offers[model].info.realtime:
            pace = 0.8 * self.offers[model].pace + 0.2 * pace
        self.update(model, realtime=1 / pace)

    def offer(self, name: str) -> None:
        """Tell the pool that a loaded model is ready, and which worlds it can continue."""
        loaded = self.engine.load(name)
        generator, depth = loaded.generator, loaded.estimator.name
        self.update(name, state="ready", progress=None, depth_source=depth, tuning=generator.tuning)
        slots = min(self._slots, generator.capacity)
        estimators = (
            None if loaded.spec.gives_depth else (depth, *names_at_hand(self.engine.runtime))
        )
        self.offers[name] = Offer(self.offers[name].info, slots, generator.identity, estimators)
        log.info("%s is ready", name, extra={"slots": slots, "depth": depth})
        if generator.tuning:
            log.info("%s", generator.tuning)

    def _progressed(self, what: str, done: int, total: int) -> None:
        if name := self.loading:
            self.update(name, progress=Loading(what=what, done=done, total=total))
        if time.monotonic() - self._progress_logged > _PROGRESS_LOG_S:
            self._progress_logged = time.monotonic()
            log.info("%s: %d%%", what, 100 * done / max(total, 1), extra={"total": total})

    def update(self, model: str, **fields: Any) -> None:
        offer = self.offers[model]
        self.offers[model] = replace(offer, info=offer.info.model_copy(update=fields))
