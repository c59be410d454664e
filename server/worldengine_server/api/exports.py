"""Routes that give video, pictures, depth, the cloud and the path."""

from collections.abc import Iterable, Sequence
from functools import partial
from tempfile import NamedTemporaryFile
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Depends, Path, Query, Response
from fastapi.responses import FileResponse
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from worldengine.errors import InvalidInput
from worldengine.io.trajectory import format_trajectory
from worldengine.io.video import join
from worldengine_server.api import pictures
from worldengine_server.api.answers import ask, mending
from worldengine_server.api.service import App, Own, Service
from worldengine_server.state import lineage
from worldengine_server.state.database import new_id
from worldengine_server.state.records import Job, StepRecord

router = APIRouter(prefix="/sessions/{id}", tags=["exports"], default_response_class=Response)

THUMBNAIL_WIDTH = 320
MP4, PNG, JPEG, BYTES = "video/mp4", "image/png", "image/jpeg", "application/octet-stream"

_FOR_GOOD = {"Cache-Control": "private, max-age=86400, immutable"}


def _step(
    step: Annotated[str, Path(description="A step's id.")], session: Own, app: App
) -> StepRecord:
    return lineage.find_step(app.db, session, step)


NamedStep = Annotated[StepRecord, Depends(_step)]


def _gives(media_type: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {}}}}


@router.get("/video.mp4", responses=_gives(MP4))
async def session_video(session: Own, app: App) -> Response:
    """The whole walk. Before the first step, the photo."""

    def video() -> Response:
        last = app.sessions.head(session).step
        return _video(app, lineage.steps_up_to(app.db, session, last, 1), {})

    return await mending(app, session, partial(run_in_threadpool, video))


@router.get("/trajectory.txt", responses=_gives("text/plain"))
def trajectory(session: Own, app: App) -> Response:
    """The photo's pose, then one for each frame."""
    head = app.sessions.head(session)
    poses = np.concatenate([s.poses for s in lineage.steps_up_to(app.db, session, head.step, 0)])
    return Response(format_trajectory(poses, head.setup.camera), media_type="text/plain")


@router.get("/cloud.ply", responses=_gives(BYTES))
async def cloud(session: Own, app: App) -> Response:
    """The remembered point cloud."""
    return Response(await ask(app, session, Job(new_id(), "cloud")), media_type=BYTES)


@router.get("/steps/{step}/video.mp4", responses=_gives(MP4))
async def act_video(step: NamedStep, session: Own, app: App) -> Response:
    """The step's act, up to and with that step."""
    steps = await run_in_threadpool(lineage.act_steps, app.db, session, step)
    return await mending(app, session, partial(run_in_threadpool, _video, app, steps, _FOR_GOOD))


@router.get("/steps/{step}/frame.png", responses=_gives(PNG))
async def frame(
    step: NamedStep,
    session: Own,
    app: App,
    index: Annotated[int, Query(ge=-1, description="From 0; -1 is the last.")] = -1,
) -> Response:
    """One of the step's frames, lossless."""
    if index >= len(step.poses):
        raise InvalidInput(f"index: this step has frames 0 to {len(step.poses) - 1}.")
    job = Job(new_id(), "frame", step=step.id, index=index)
    return Response(await ask(app, session, job), headers=_FOR_GOOD, media_type=PNG)


@router.get("/steps/{step}/depth.npy", responses=_gives(BYTES))
async def depth(step: NamedStep, session: Own, app: App) -> Response:
    """The depth of the step's last frame: float32 metres along the camera's z axis."""
    job = Job(new_id(), "depth", step=step.id)
    return Response(await ask(app, session, job), headers=_FOR_GOOD, media_type=BYTES)


@router.get("/steps/{step}/thumbnail.jpg", responses=_gives(JPEG))
async def thumbnail(step: NamedStep, session: Own, app: App) -> Response:
    """The step's last frame, small."""
    video = await mending(app, session, partial(run_in_threadpool, pictures.segment, app.db, step))
    picture = await run_in_threadpool(pictures.last_picture, video, THUMBNAIL_WIDTH)
    return Response(picture, headers=_FOR_GOOD, media_type=JPEG)


def _video(app: Service, steps: Sequence[StepRecord], headers: dict[str, str]) -> Response:
    pieces = join(pictures.segment(app.db, step) for step in steps)
    return _Spooled(pieces, headers | {"ETag": f'"{steps[-1].id}"'}, MP4)


class _Spooled(FileResponse):
    """Sent from a temporary file, so that it has a length and players can seek in it."""

    def __init__(self, pieces: Iterable[bytes], headers: dict[str, str], media_type: str) -> None:
        self._file = NamedTemporaryFile(prefix="worldengine-")  # noqa: SIM115
        self._file.writelines(pieces)
        self._file.flush()
        super().__init__(self._file.name, headers=headers, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await super().__call__(scope, receive, send)
