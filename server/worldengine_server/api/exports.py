"""Routes that give video, pictures, depth, the cloud and the path."""

from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from worldengine.errors import InvalidInput
from worldengine.io.trajectory import format_trajectory
from worldengine_server.api import dataset, pictures
from worldengine_server.api.answers import ask_or_stand_in, mending
from worldengine_server.api.service import App, Own, Service
from worldengine_server.api.video_files import MP4
from worldengine_server.schemas import EXACT_HEADER
from worldengine_server.state import lineage
from worldengine_server.state.database import new_id
from worldengine_server.state.records import Job, SessionRecord, StepRecord

router = APIRouter(prefix="/sessions/{id}", tags=["exports"], default_response_class=Response)

THUMBNAIL_WIDTH = 320
PNG, JPEG, BYTES = "image/png", "image/jpeg", "application/octet-stream"

_FOR_GOOD = {"Cache-Control": "private, max-age=86400, immutable"}


def _step(
    step: Annotated[str, Path(description="A step's id.")], session: Own, app: App
) -> StepRecord:
    return lineage.find_step(app.db, session, step)


NamedStep = Annotated[StepRecord, Depends(_step)]
FrameIndex = Annotated[int, Query(ge=-1, description="From 0; -1 is the last.")]


def _gives(media_type: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {}}}}


@router.get("/video.mp4", responses=_gives(MP4))
async def session_video(session: Own, app: App, request: Request) -> Response:
    """The whole walk. Before the first step, the photo."""
    head = await run_in_threadpool(app.sessions.head, session)
    return await _video(app, session, 1, head.step, request)


@router.get("/trajectory.txt", responses=_gives("text/plain"))
def trajectory(session: Own, app: App) -> Response:
    """The photo's pose, then one for each frame."""
    head = app.sessions.head(session)
    poses = np.concatenate([s.poses for s in lineage.steps_up_to(app.db, session, head.step, 0)])
    return Response(format_trajectory(poses, head.setup.camera), media_type="text/plain")


@router.get("/cloud.ply", responses=_gives(BYTES))
async def cloud(session: Own, app: App) -> Response:
    """The remembered point cloud. `invented` is 1 where the user did not give the point."""
    return await _from_worker(app, session, Job(new_id(), "cloud"), BYTES)


@router.get("/dataset.zip", responses=_gives(dataset.ZIP))
async def session_dataset(session: Own, app: App) -> Response:
    """The photo and every frame, with depth, masks and poses for nerfstudio, COLMAP and TUM."""
    return await dataset.respond(app, session)


@router.get("/steps/{step}/video.mp4", responses=_gives(MP4))
async def act_video(step: NamedStep, session: Own, app: App, request: Request) -> Response:
    """The step's act, up to and with that step."""
    video = await _video(app, session, lineage.first_of_act(step), step, request)
    video.headers.update(_FOR_GOOD)
    return video


@router.get("/steps/{step}/frame.png", responses=_gives(PNG))
async def frame(step: NamedStep, session: Own, app: App, index: FrameIndex = -1) -> Response:
    """One of the step's frames, lossless."""
    job = Job(new_id(), "frame", step=step.id, index=_within(step, index))
    return await _from_worker(app, session, job, PNG, step)


@router.get("/steps/{step}/depth.npy", responses=_gives(BYTES))
async def depth(step: NamedStep, session: Own, app: App, index: FrameIndex = -1) -> Response:
    """The depth of one of the step's frames: float32 metres along the camera's z axis."""
    job = Job(new_id(), "depth", step=step.id, index=_within(step, index))
    return await _from_worker(app, session, job, BYTES, step)


@router.get("/steps/{step}/thumbnail.jpg", responses=_gives(JPEG))
async def thumbnail(step: NamedStep, session: Own, app: App) -> Response:
    """The step's last frame, small."""
    video = await mending(app, session, partial(run_in_threadpool, pictures.segment, app.db, step))
    picture = await run_in_threadpool(pictures.last_picture, video, THUMBNAIL_WIDTH)
    return Response(picture, headers=_FOR_GOOD, media_type=JPEG)


async def _from_worker(
    app: Service, session: SessionRecord, job: Job, media_type: str, step: StepRecord | None = None
) -> Response:
    file, exact = await ask_or_stand_in(app, session, job)
    verdict = "no" if not exact else "unknown" if step and step.checksum is None else "yes"
    caching = _FOR_GOOD if step and verdict == "yes" else {"Cache-Control": "no-store"}
    return Response(file, 200, caching | {EXACT_HEADER: verdict}, media_type)


def _within(step: StepRecord, index: int) -> int:
    if index >= len(step.poses):
        raise InvalidInput(f"index: this step has frames 0 to {len(step.poses) - 1}.")
    return index


async def _video(
    app: Service, session: SessionRecord, first: int, last: StepRecord, request: Request
) -> Response:
    respond = partial(app.video_files.respond, session, first, last.id, request.headers)
    return await mending(app, session, partial(run_in_threadpool, respond))
