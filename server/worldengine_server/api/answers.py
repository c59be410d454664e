"""Asking a worker for a file: a frame, a depth map, the cloud, or a damaged step's video."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from starlette.concurrency import run_in_threadpool

from worldengine.errors import CheckpointMismatch, WorldEngineError
from worldengine_server.api import pictures
from worldengine_server.api.problems import Failed, problem_of
from worldengine_server.api.service import Service
from worldengine_server.errors import (
    DamagedStep,
    DataUnavailable,
    NotFound,
    NotServed,
    ReplayDiffers,
)
from worldengine_server.state import jobs, lineage, videos
from worldengine_server.state.database import Database, new_id
from worldengine_server.state.records import OUTCOMES, Job, Outcome, SessionRecord

log = logging.getLogger(__name__)

T = TypeVar("T")

_CANNOT_BE_EXACT = CheckpointMismatch.code, NotServed.code, ReplayDiffers.code


async def ask(app: Service, session: SessionRecord, job: Job) -> bytes:
    await run_in_threadpool(jobs.submit, app.db, session, job)
    outcome = await app.outcome(session, job.id)
    return await run_in_threadpool(_collect, app.db, session, job, outcome)


async def ask_or_stand_in(app: Service, session: SessionRecord, job: Job) -> tuple[bytes, bool]:
    """A worker's answer and True, or where no worker can give one, a stand-in and False."""
    try:
        return await ask(app, session, job), True
    except WorldEngineError as error:
        if problem_of(error).code not in _CANNOT_BE_EXACT:
            raise
        if job.kind == "depth" and job.index != -1:  # only the last frame's depth is stored
            raise
    stand_in = partial(run_in_threadpool, pictures.stand_in, app.db, session, job)
    return await mending(app, session, stand_in), False


async def mending(app: Service, session: SessionRecord, read: Callable[[], Awaitable[T]]) -> T:
    """What `read` gives, once a worker has made each damaged step that it meets again."""
    mended = set()
    while True:
        try:
            return await read()
        except DamagedStep as damage:
            if damage.step_id in mended:
                raise
            mended.add(damage.step_id)
            await _mend(app, session, damage)


async def _mend(app: Service, session: SessionRecord, damage: DamagedStep) -> None:
    try:
        message = await ask(app, session, Job(new_id(), "video", step=damage.step_id))
        step = await run_in_threadpool(lineage.read_step, app.db, session, damage.step_id)
        await run_in_threadpool(videos.write, app.db, step, message)
    except NotFound:
        raise
    except WorldEngineError as error:
        detail = f"{damage} It could not be made again: {error}"
        log.error("%s", detail, extra={"session": session.id})
        raise Failed(problem_of(error).model_copy(update={"detail": detail})) from error
    log.warning("%s It has been made again.", damage, extra={"session": session.id})


def _collect(db: Database, session: SessionRecord, job: Job, outcome: Outcome) -> bytes:
    db.change().put(OUTCOMES.of(session.id), job.id, None).apply()
    if outcome.problem:
        raise Failed(outcome.problem)
    if outcome.answer is not None:
        return outcome.answer
    try:
        return db.blobs.get(job.answer(session))
    except FileNotFoundError:
        jobs.check_exists(db, session)
        raise DataUnavailable("The API and its workers must share one --data.") from None
    finally:
        with suppress(DataUnavailable):
            db.blobs.remove([job.answer(session)])
