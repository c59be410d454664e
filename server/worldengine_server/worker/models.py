"""A worker's models: loading them in the background, and what it tells the pool about them."""

import gc
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict
from threading import Thread
from typing import Any

from worldengine.engine import Engine
from worldengine.errors import GroupLost, WorldEngineError
from worldengine.family import default_models, finish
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
        self.events: Counter[str] = Counter()
        self.stages: dict[tuple[str, str], tuple[int, float]] = {}
        self._slots = config.slots
        self._loading: str | None = None
        self._progress_logged = 0.0

    def load_in_background(self, changed: Callable[[], None]) -> None:
        if self.note:
            log.info("Serving %s: %s", ", ".join(self.offers), self.note)
        Thread(target=self._load_all, args=(changed,), name="loader", daemon=True).start()

    def any_is(self, state: str) -> bool:
        return any(offer.info.state == state for offer in self.offers.values())

    def record(self, model: str, timings: Mapping[str, float]) -> None:
        for stage, seconds in timings.items():
            count, total = self.stages.get((model, stage), (0, 0.0))
            self.stages[model, stage] = count + 1, total + seconds

    def record_pace(self, model: str, pace: float) -> None:
        """`pace` is a step's cost as a share of its playing time."""
        if self.offers[model].info.realtime:
            pace = 0.8 * self.offers[model].pace + 0.2 * pace
        self._update(model, realtime=1 / pace)

    def _load_all(self, changed: Callable[[], None]) -> None:
        # Models with short steps are the interactive ones, which people are waiting for.
        for spec in sorted(self.engine.specs.values(), key=lambda spec: max(spec.step_frames)):
            self._loading = spec.name
            log.info("Loading %s", spec.name, extra={"licence": spec.licence})
            try:
                loaded = self.engine.load(spec.name)
                finish(loaded.warm_up(1))
                # A full collection would walk the model's objects, and stall a step for 0.3 s.
                gc.collect()
                gc.freeze()
            except Exception as error:
                expected = isinstance(error, WorldEngineError)
                log.error("Cannot load %s: %s", spec.name, error, exc_info=not expected)
                self._update(spec.name, state="failed", progress=None, error=str(error))
            else:
                depth = loaded.estimator.name
                slots = min(self._slots, loaded.generator.capacity)
                self._update(spec.name, slots, state="ready", progress=None, depth_source=depth)
                log.info("%s is ready", spec.name, extra={"slots": slots, "depth": depth})
            self._loading = None
            changed()

    def _progressed(self, what: str, done: int, total: int) -> None:
        if name := self._loading:
            self._update(name, progress=Loading(what=what, done=done, total=total))
        if time.monotonic() - self._progress_logged > _PROGRESS_LOG_S:
            self._progress_logged = time.monotonic()
            log.info("%s: %d%%", what, 100 * done / max(total, 1), extra={"total": total})

    def _update(self, model: str, slots: int | None = None, **fields: Any) -> None:
        offer = self.offers[model]
        self.offers[model] = Offer(offer.info.model_copy(update=fields), slots or offer.slots)
