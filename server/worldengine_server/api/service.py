"""What the routes share. Store calls block, so they run on threads, never on the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated

from fastapi import Depends, Path
from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection

from worldengine.errors import InvalidInput, ModelUnavailable
from worldengine_server.api.access import Access
from worldengine_server.api.channels import Channels
from worldengine_server.api.decoders import Decoders
from worldengine_server.api.health import StorageHealth
from worldengine_server.api.metrics import Metrics
from worldengine_server.api.problems import Failed
from worldengine_server.api.upkeep import keep_up
from worldengine_server.api.video_files import VideoFiles
from worldengine_server.errors import NotFound, StoreUnavailable
from worldengine_server.schemas import ModelInfo, Problem
from worldengine_server.state import jobs
from worldengine_server.state.database import Database
from worldengine_server.state.records import FINISHED, JOBS, OUTCOMES, Job, Outcome, SessionRecord
from worldengine_server.state.sessions import Limits, Sessions
from worldengine_server.stores.base import StreamEntry
from worldengine_server.stores.listener import Listener

NO_WORKER = "No worker is running yet. With --redis, start one with `worldengine worker`."
NO_ACT = "This session has no such act."


class Service:
    def __init__(self, db: Database, access: Access, limits: Limits) -> None:
        self.db = db
        self.access = access
        self.limits = limits
        self.sessions = Sessions(db, limits)
        self.health = StorageHealth(db)
        self.metrics = Metrics(db, self.health)
        self.decoders = Decoders()
        self.video_files = VideoFiles(db)
        self._waiters: dict[asyncio.Event, bytes] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        listener = Listener(
            self.db.store, FINISHED.name, lambda e: loop.call_soon_threadsafe(self._heard, e)
        )
        self.channels = Channels(self.db, listener)
        upkeep = keep_up(self.db, self.health, self.limits.expire_days)
        chores = [loop.create_task(self.channels.watch()), loop.create_task(upkeep)]
        yield
        for chore in chores:
            chore.cancel()
        listener.stop()

    async def ready_model(self, name: str | None) -> ModelInfo:
        """The named or the default model, waiting a while for one that is on its way."""
        deadline = time.monotonic() + jobs.PATIENCE_S
        while True:
            models = (await run_in_threadpool(jobs.read_pool, self.db)).models()
            info = models.get(name or next(iter(models), ""))
            if info and info.state == "ready":
                return info
            if info and info.state == "failed":
                error = ModelUnavailable(f"{info.name} failed to load: {info.error}")
                raise Failed(Problem.of(error))
            if models and not info:
                raise InvalidInput(f"model: this server offers only {', '.join(models)}.")
            if time.monotonic() > deadline:
                raise ModelUnavailable(
                    f"{info.name} is still loading; /models shows how far it is."
                    if info
                    else NO_WORKER
                )
            await asyncio.sleep(0.1)

    async def outcome(self, session: SessionRecord, job_id: str) -> Outcome:
        """Wait for a job, through a short outage of the store too."""
        woken, reached = asyncio.Event(), time.monotonic()
        self._waiters[woken] = job_id.encode()
        try:
            while True:
                try:
                    found = await run_in_threadpool(self.look_up, session, job_id)
                    if isinstance(found, Outcome):
                        return found
                    reached = time.monotonic()
                except StoreUnavailable:
                    if time.monotonic() - reached > jobs.PATIENCE_S:
                        raise
                with suppress(TimeoutError):
                    async with asyncio.timeout(jobs.RECHECK_S):
                        await woken.wait()
                woken.clear()
        finally:
            del self._waiters[woken]

    def look_up(self, session: SessionRecord, job_id: str) -> Job | Outcome:
        found: list[Job | Outcome | None] = self.db.gather(
            (JOBS.of(session.id), job_id), (OUTCOMES.of(session.id), job_id)
        )
        if isinstance(found[0], Job):
            jobs.withdraw_if_stranded(self.db, session, found[0])
        if state := found[0] or found[1]:
            return state
        jobs.check_exists(self.db, session)
        raise NotFound(NO_ACT)

    def _heard(self, entry: StreamEntry) -> None:
        if entry.stream != FINISHED.name:
            return self.channels.deliver(entry)
        for woken, job_id in self._waiters.items():
            if job_id == entry.data:
                woken.set()
        return None


async def _service(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


async def _owner(connection: HTTPConnection) -> str:
    return str(connection.state.owner)


App = Annotated[Service, Depends(_service)]
Owner = Annotated[str, Depends(_owner)]


def _session(
    id: Annotated[str, Path(description="The session.")],
    app: App,
    owner: Owner,
    connection: HTTPConnection,
) -> SessionRecord:
    session = app.sessions.find(owner, id)
    connection.state.session = session.id
    return session


Own = Annotated[SessionRecord, Depends(_session)]
"""The session in the path, if it is the caller's."""
