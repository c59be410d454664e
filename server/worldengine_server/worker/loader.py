"""Loading a worker's models while it serves those that are ready."""

import gc
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread

from worldengine.errors import DiskFull, HubUnreachable, WorldEngineError
from worldengine.family import ModelSpec, Work
from worldengine.geometry.depth.sources import WEIGHTLESS, try_usual_network
from worldengine_server.schemas import Loading
from worldengine_server.worker.models import Models

log = logging.getLogger(__name__)

FIRST_RETRY_S, LAST_RETRY_S = 2.0, 600.0

_WAITING = Loading(what="Waiting while the other large models load", done=0, total=1)


class Loader:
    """Takes each model from `loading` to `ready` or `failed`, on a thread of its own.

    Ready means that the model answers at full speed. A large model that compiles keeps the others
    off the GPU, so those are ready only together; and since cuDNN plans for each thread, the last
    warm-up runs on the thread that will run the steps. What the network or a full disk has
    stopped is tried again, with ever longer pauses.
    """

    def __init__(self, models: Models, changed: Callable[[], None]) -> None:
        self._models, self._engine, self._changed = models, models.engine, changed
        self._to_retry: list[ModelSpec] = []
        self._warm_up: tuple[Work[None], Future[None]] | None = None

    def start(self) -> None:
        Thread(target=self._keep_loading, name="loader", daemon=True).start()

    def warm_up(self) -> bool:
        """Run a piece of the warm-up in hand, if any, on the calling thread."""
        if not self._warm_up:
            return False
        work, done = self._warm_up
        try:
            next(work)
        except StopIteration:
            self._warm_up = None
            done.set_result(None)
        except Exception as error:
            self._warm_up = None
            done.set_exception(error)
        return True

    def _keep_loading(self) -> None:
        specs, pause_s = list(self._engine.specs.values()), FIRST_RETRY_S
        while True:
            # Models with short steps are the interactive ones, which people are waiting for.
            specs.sort(key=lambda spec: max(spec.step_frames))
            for spec in specs:
                log.info("Loading %s", spec.name, extra={"licence": spec.licence})
                if not spec.gpu_gb and self._try(spec, self._engine.load):
                    self._try(spec, self._make_ready)
            self._load_large([spec for spec in specs if spec.gpu_gb])
            specs, self._to_retry = self._to_retry, []
            if not (specs or self._guessing()):
                return
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, LAST_RETRY_S)
            self._retry_depth()

    def _load_large(self, specs: list[ModelSpec]) -> None:
        if fetched := [spec for spec in specs if self._try(spec, self._engine.fetch)]:
            paused = [
                name for name in self._models.named("ready") if self._engine.spec(name).gpu_gb
            ]
            for name in paused:
                self._update(name, state="loading", progress=_WAITING)
            loaded = [spec for spec in fetched if self._try(spec, self._engine.load)]
            for name in paused:
                self._update(name, state="ready", progress=None)
            for spec in loaded:
                self._try(spec, self._make_ready)

    def _make_ready(self, name: str) -> None:
        loaded, done = self._engine.load(name), Future[None]()
        self._warm_up = loaded.warm_up(loaded.generator.warm_up_steps or 1), done
        self._changed()
        done.result()
        # A full collection would walk the model's objects, and stall a step for 0.3 s.
        gc.collect()
        gc.freeze()
        self._models.offer(name)
        self._changed()

    def _guessing(self) -> list[str]:
        """The ready models that guess depth, because no network could be downloaded."""
        if self._engine.runtime.options.depth_model:
            return []
        ready = map(self._engine.load, self._models.named("ready"))
        return [
            m.spec.name for m in ready if not m.spec.depth_model and m.estimator.name in WEIGHTLESS
        ]

    def _retry_depth(self) -> None:
        if before := self._guessing():
            try:
                try_usual_network(self._engine.runtime)
            except WorldEngineError as error:
                log.error("Cannot load the depth network: %s", error)
            for name in set(before) - set(self._guessing()):
                self._try(self._engine.spec(name), self._make_ready)

    def _try(self, spec: ModelSpec, action: Callable[[str], object]) -> bool:
        """Do one part of a model's loading. If that fails, the model has failed."""
        self._models.loading = spec.name
        if spec.name in self._models.named("failed"):
            self._update(spec.name, state="loading", error=None)
        try:
            action(spec.name)
        except Exception as error:
            passing = isinstance(error, HubUnreachable | DiskFull)
            self._to_retry += [spec] * passing
            said = f"{error} The worker keeps trying." if passing else str(error)
            expected = isinstance(error, WorldEngineError)
            log.error("Cannot load %s: %s", spec.name, said, exc_info=not expected)
            self._update(spec.name, state="failed", progress=None, error=said)
            return False
        finally:
            self._models.loading = None
        return True

    def _update(self, name: str, **fields: object) -> None:
        self._models.update(name, **fields)
        self._changed()
