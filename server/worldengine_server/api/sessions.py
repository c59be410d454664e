"""Routes that make, list, change and delete sessions."""

import asyncio
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import IO, Annotated, Any

from fastapi import APIRouter, BackgroundTasks, Body, Form, Header, Query, Response, UploadFile
from pydantic import Field, field_validator
from starlette.concurrency import run_in_threadpool

from worldengine.errors import InvalidInput
from worldengine.io.equirectangular import Projection
from worldengine.io.inputs import open_input
from worldengine.io.scene import open_scene
from worldengine.io.sizes import SizeChoice, choose_fps, choose_size, fitted
from worldengine.settings import Frozen, Prompt, Settings
from worldengine_server.api.access import digest
from worldengine_server.api.answers import ask_or_stand_in
from worldengine_server.api.problems import Failed
from worldengine_server.api.service import App, Own, Owner, Service
from worldengine_server.errors import NotFound
from worldengine_server.schemas import SessionList, SessionView, Share, Starting
from worldengine_server.state import cleanup, expiry, jobs
from worldengine_server.state.database import Database, new_id
from worldengine_server.state.records import HEADS, SESSIONS, SHARES, Job, SessionRecord
from worldengine_server.state.sessions import Requester

router = APIRouter(prefix="/sessions", tags=["sessions"])

SWEPT_AT_ONCE_FRAMES = 1000
START_POLL_S = 1

_STARTING: dict[int | str, dict[str, Any]] = {
    202: {"model": Starting, "description": "Not started yet"}
}

RetryKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        max_length=255,
        description="The same key gives the first call's result, so that a retry is safe.",
    ),
]


class NewSession(Settings):
    image: UploadFile | None = Field(
        None,
        description="A photo of up to 50 MB and 120 megapixels. Only a model that can start from "
        "`prompt` alone does without.",
    )
    depth: UploadFile | None = Field(
        None, description="16-bit PNG in millimetres, or `.npy` in metres; 0 is unknown."
    )
    depth_scale: float | None = Field(
        None, description="Units of the depth map in a metre, such as 5000 for TUM."
    )
    intrinsics: str | None = Field(
        None, max_length=200, description="`fx,fy,cx,cy` in pixels of the upload, or `ignore-exif`."
    )
    size: str | None = Field(
        None,
        max_length=20,
        description="`WIDTHxHEIGHT`, or `auto` to follow the photo's shape. Default: the model's.",
    )
    fps: int | None = Field(None, description="Default: the model's.")
    projection: Projection | None = Field(
        None, description="`equirectangular` for a 360° picture. Default: what its tags say."
    )
    clip: UploadFile | None = Field(
        None, description="In place of `image`: a posed clip with depth, as a zip of up to 100 MB."
    )
    prompt: Prompt = Field("", description="What the scene shows.")
    model: str | None = Field(None, description="Default: the first in `/models`.")


class Target(Frozen):
    step: int | str | None = Field(
        None,
        description="A number on the way to the current step, or the id of any of its steps.",
        examples=[0],
    )

    @field_validator("step", mode="before")
    @classmethod
    def _number_or_id(cls, step: object) -> object:
        if isinstance(step, str) and re.fullmatch("[0-9]{1,9}", step):
            return int(step)
        if step is None or re.fullmatch("[0-9a-f]{1,16}", str(step)):
            return step
        raise ValueError("Give a step's number, from 0, or its id.")


class Continuation(Frozen):
    model: str | None = Field(
        None, description="Default: the session's if it is served, else the first in `/models`."
    )


TargetBody = Annotated[Target | None, Body()]
TargetQuery = Annotated[int | None, Query(ge=0, description="In place of a body.")]


@router.post("", status_code=201, response_model=SessionView, responses=_STARTING)
async def create_session(
    form: Annotated[NewSession, Form(media_type="multipart/form-data")],
    app: App,
    owner: Owner,
    retry_key: RetryKey = None,
    prefer: Annotated[
        str, Header(description="`respond-async` joins the queue of a full server, with 202.")
    ] = "",
) -> SessionView | Response:
    """Start a world from a photo."""
    if not (form.image or form.clip or form.prompt):
        raise InvalidInput("image: send a photo in this field of a multipart form.")
    settings = Settings(**form.model_dump(include=set(Settings.model_fields)))
    model = await app.ready_model(form.model)
    files = [file for file in (form.image, form.depth, form.clip) if file]
    size, fps = choose_size(model, form.size or None), choose_fps(model, form.fps)
    scene = await app.decoders.open(partial(_scene, form, size), files)
    request = scene, model.name, form.prompt, settings.model_dump_json()
    chosen = [str(value) for value in (form.size, form.fps) if value]
    requester = _requester(owner, retry_key, *request, *chosen)
    job = Job("", "start", settings=settings, prompt=form.prompt, size=form.size or None)
    polled = "respond-async" in prefer.lower()
    session = await run_in_threadpool(
        app.sessions.create, requester, model.name, fps, scene, job, may_queue=polled
    )
    return await _started(app, session, START_POLL_S if polled else None)


@router.get("/{id}/start", response_model=SessionView, responses=_STARTING)
async def get_start(session: Own, app: App) -> SessionView | Response:
    """202 with the place in the queue until a new session has started, then the session."""
    return await _started(app, session, START_POLL_S)


@router.get("")
def list_sessions(
    app: App,
    owner: Owner,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> SessionList:
    """The caller's sessions, last used first."""
    ids = app.sessions.recent(owner)
    page = app.db.some(SESSIONS, ids[offset : offset + limit])
    return SessionList(sessions=_views(app.db, list(page.values())), total=len(ids))


@router.get("/{id}")
def get_session(session: Own, app: App) -> SessionView:
    """Where the session stands."""
    return view(app.db, session)


@router.delete("/{id}", status_code=204)
def delete_session(session: Own, app: App, afterwards: BackgroundTasks) -> None:
    """Remove the session and its data. Its forks stay whole."""
    head = app.db.get(HEADS, session.id)
    sweep = cleanup.unlist(app.db, session)
    if sweep and head and head.frames_made > SWEPT_AT_ONCE_FRAMES:
        afterwards.add_task(sweep)
    elif sweep:
        sweep()


@router.post("/{id}/undo")
def undo(
    session: Own,
    app: App,
    body: TargetBody = None,
    step: TargetQuery = None,
    retry_key: RetryKey = None,
) -> SessionView:
    """Take back the last act, or go to a step. Acts that are running or waiting are cancelled."""
    to = body.step if body and step is None else step
    app.sessions.undo(session, to, digest(retry_key, repr(to)) if retry_key else None)
    return view(app.db, session)


@router.post("/{id}/fork", status_code=201)
def fork(
    session: Own,
    app: App,
    body: TargetBody = None,
    step: TargetQuery = None,
    retry_key: RetryKey = None,
) -> SessionView:
    """Start a new session from the current step, or from an earlier one."""
    at = body.step if body and step is None else step
    requester = _requester(session.owner, retry_key, session.id, repr(at))
    return view(app.db, app.sessions.fork(requester, session, at))


@router.post("/{id}/continue", status_code=201, response_model=SessionView)
async def continue_session(
    session: Own,
    app: App,
    body: Annotated[Continuation | None, Body()] = None,
    retry_key: RetryKey = None,
) -> SessionView | Response:
    """Start a new world from this one's last picture and its depth, with what is served now."""
    asked = body.model if body else None
    served = (await run_in_threadpool(jobs.read_pool, app.db)).models()
    usual = session.model in served and served[session.model].state != "failed"
    model = await app.ready_model(asked or (session.model if usual else None))
    head = await run_in_threadpool(app.sessions.head, session)
    photo, _ = await ask_or_stand_in(app, session, Job(new_id(), "frame", step=head.step.id))
    depth, _ = await ask_or_stand_in(app, session, Job(new_id(), "depth", step=head.step.id))
    intrinsics, had = (
        head.setup.camera.intrinsics,
        (head.setup.camera.width, head.setup.camera.height),
    )
    size = had if model.any_size else fitted(choose_size(model, "auto"), had)
    fps = session.fps if model.any_fps else model.fps
    scene = await run_in_threadpool(lambda: open_scene(photo, size, depth, intrinsics).to_bytes())
    settings = head.setup.settings
    if model.name != session.model:  # the other settings mean something else to another model
        settings = Settings(seed=settings.seed, collision=settings.collision)
    requester = _requester(session.owner, retry_key, "continue", session.id, repr(asked))
    job = Job("", "start", settings=settings, prompt=head.step.prompt)
    new = await run_in_threadpool(
        app.sessions.create, requester, model.name, fps, scene, job, may_queue=False
    )
    return await _started(app, new, None)


@router.post("/{id}/share")
def share(session: Own, app: App) -> Share:
    """The view-only link, which stays the same until it is revoked."""
    token = app.sessions.share(session)
    return Share(token=token, url=f"/#session={session.id}&share={token}")


@router.delete("/{id}/share", status_code=204)
def revoke(session: Own, app: App) -> None:
    """Revoke the link and disconnect its spectators."""
    app.sessions.revoke(session)


def step_url(session: SessionRecord, step_id: str, file: str) -> str:
    return f"/sessions/{session.id}/steps/{step_id}/{file}"


def view(db: Database, session: SessionRecord) -> SessionView:
    if views := _views(db, [session]):
        return views[0]
    raise NotFound(jobs.NO_SESSION)


def _views(db: Database, sessions: Sequence[SessionRecord]) -> list[SessionView]:
    ids = [session.id for session in sessions]
    heads, shares, expires = db.some(HEADS, ids), db.some(SHARES, ids), expiry.dates(db, ids)
    return [
        SessionView(
            id=session.id,
            model=session.model,
            step=head.step.number,
            step_id=head.step.id,
            width=head.setup.camera.width,
            height=head.setup.camera.height,
            fps=session.fps,
            intrinsics=head.setup.camera.intrinsics,
            intrinsics_source=head.setup.intrinsics_source,
            pose=head.step.poses[-1].tolist(),
            prompt=head.step.prompt,
            settings=head.setup.settings,
            depth_source=head.setup.depth_source,
            created=_date(session.created),
            expires=_date(expires[session.id]) if session.id in expires else None,
            forked_from=session.forked_from,
            shared=session.id in shares,
            frame_url=step_url(session, head.step.id, "frame.png"),
            depth_url=step_url(session, head.step.id, "depth.npy"),
            thumbnail_url=step_url(session, head.step.id, "thumbnail.jpg"),
            warnings=head.step.warnings,
        )
        for session in sessions
        if (head := heads.get(session.id))
    ]


def _date(unix_time: float) -> datetime:
    return datetime.fromtimestamp(round(unix_time), UTC)


async def _started(
    app: Service, session: SessionRecord, wait_s: float | None
) -> SessionView | Response:
    try:
        async with asyncio.timeout(wait_s):
            problem = (await app.outcome(session, session.id)).problem
    except TimeoutError:
        pool = await run_in_threadpool(jobs.read_pool, app.db)
        url, place = f"/sessions/{session.id}/start", pool.status(session.id, session.model).place
        starting = Starting(id=session.id, url=url, place=place)
        return Response(starting.model_dump_json(), 202, {"Location": url}, "application/json")
    if problem:
        await run_in_threadpool(cleanup.delete, app.db, session)
        raise Failed(problem)
    return await run_in_threadpool(view, app.db, session)


def _requester(owner: str, retry_key: str | None, *request: str | bytes) -> Requester:
    return Requester(owner, digest(retry_key), digest(*request)) if retry_key else Requester(owner)


def _scene(form: NewSession, size: SizeChoice, memory: float) -> bytes:
    scene = open_input(
        form.image.file if form.image and not form.clip else _sent(form.image),
        size,
        depth=_sent(form.depth),
        depth_scale=form.depth_scale,
        intrinsics=form.intrinsics,
        projection=form.projection,
        clip=_sent(form.clip),
        memory=memory,
    )
    return scene.to_bytes() if scene else b""


def _sent(upload: UploadFile | None) -> IO[bytes] | None:
    """A browser sends a file field that was left blank, with no name and no content."""
    return upload.file if upload and (upload.filename or upload.size) else None
