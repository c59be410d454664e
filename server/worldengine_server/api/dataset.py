"""`dataset.zip`: workers make the frames a few steps at a time, and each batch is sent on."""

from collections.abc import AsyncIterator, Iterator

import numpy as np
from fastapi.responses import StreamingResponse
from starlette.concurrency import iterate_in_threadpool, run_in_threadpool

from worldengine.io.dataset import camera_files
from worldengine.io.zip_stream import ZipStream
from worldengine.snapshot import unpack
from worldengine_server.api.answers import ask
from worldengine_server.api.service import Service
from worldengine_server.state import lineage
from worldengine_server.state.database import new_id
from worldengine_server.state.records import Job, SessionRecord, StepRecord

ZIP = "application/zip"
BATCH_PIXELS = 8_000_000


async def respond(app: Service, session: SessionRecord) -> StreamingResponse:
    """A failure after the first batch breaks the connection, so no cut file looks whole."""
    head = await run_in_threadpool(app.sessions.head, session)
    steps = await run_in_threadpool(lineage.steps_up_to, app.db, session, head.step, 0)
    camera, archive = head.setup.camera, ZipStream()

    def zipped(answer: bytes) -> bytes:
        return archive.add({name: data.tobytes() for name, data in sorted(unpack(answer).items())})

    async def make(job: Job) -> bytes:
        return await run_in_threadpool(zipped, await ask(app, session, job))

    def ending() -> Iterator[bytes]:
        poses = np.concatenate([step.poses for step in steps])
        yield from map(archive.add, camera_files(poses, camera, session.fps))
        yield archive.end()

    async def pieces(first: bytes) -> AsyncIterator[bytes]:
        yield first
        for job in jobs:
            yield await make(job)
        async for piece in iterate_in_threadpool(ending()):
            yield piece

    jobs = _batches(steps, BATCH_PIXELS // (camera.width * camera.height))
    return StreamingResponse(pieces(await make(next(jobs))), media_type=ZIP)


def _batches(steps: list[StepRecord], frames: int) -> Iterator[Job]:
    first = steps[0]
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        if following is None or following.frames - first.frames >= min(frames, 256):
            yield Job(new_id(), "dataset", step=step.id, index=first.number)
            first = following or first
