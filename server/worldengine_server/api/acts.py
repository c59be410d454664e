"""Routes that move through a world."""

import asyncio
import re
from collections import Counter
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Body, Header, Path, Response
from pydantic import Discriminator, Field, Tag
from starlette.concurrency import run_in_threadpool

from worldengine.actions import (
    ONE_ACTION,
    Keyframes,
    Keys,
    Move,
    Poses,
    Shot,
    kind_of,
    parse_action,
)
from worldengine.settings import Frozen, Prompt
from worldengine_server.api.access import digest
from worldengine_server.api.problems import Failed
from worldengine_server.api.service import NO_ACT, App, Own, Service
from worldengine_server.api.sessions import RetryKey, step_url
from worldengine_server.errors import NotFound
from worldengine_server.schemas import ActProgress, ActResult, StepSummary
from worldengine_server.state import jobs, lineage
from worldengine_server.state.database import new_id
from worldengine_server.state.records import Job, Outcome, SessionRecord

router = APIRouter(prefix="/sessions/{id}", tags=["acts"])


class _Prompted(Frozen):
    prompt: Prompt | None = Field(None, description="Holds from this act on.")


class KeysAct(_Prompted, Keys):
    """Hold keys: 1.6 m/s and 20°/s."""


class MoveAct(_Prompted, Move):
    """Move and turn evenly, over one step or a given time."""


class PosesAct(_Prompted, Poses):
    """Follow a path."""


class ShotAct(_Prompted, Shot):
    """A camera move that eases in and out."""


class KeyframesAct(_Prompted, Keyframes):
    """A smooth path from the current pose through others."""


def _kind(body: Any) -> str | None:
    kind = kind_of(body if isinstance(body, dict) else {})
    return kind.__name__ if kind else None


ActBody = Annotated[
    Annotated[KeysAct, Tag("Keys")]
    | Annotated[MoveAct, Tag("Move")]
    | Annotated[PosesAct, Tag("Poses")]
    | Annotated[ShotAct, Tag("Shot")]
    | Annotated[KeyframesAct, Tag("Keyframes")],
    Body(
        discriminator=Discriminator(_kind, "action", ONE_ACTION),
        openapi_examples={
            "keys": {"value": {"keys": "wa", "seconds": 2}},
            "move": {"value": {"move": [0, 0, 0.5], "turn": [10, 0], "prompt": "It is snowing."}},
            "shot": {"value": {"shot": "orbit", "amount": 20, "seconds": 3}},
            "keyframes": {"value": {"keyframes": [{"seconds": 2, "pose": np.eye(4).tolist()}]}},
            "poses": {"value": {"poses": [np.eye(4).tolist()]}},
        },
    ),
]
Prefer = Annotated[
    str,
    Header(description="`respond-async` answers 202 at once, or with `wait=20` after 20 seconds."),
]
_UNFINISHED: dict[int | str, dict[str, Any]] = {
    202: {"model": ActProgress, "description": "Not finished yet"}
}


@router.post("/act", response_model=ActResult, responses=_UNFINISHED)
async def act(
    body: ActBody,
    session: Own,
    app: App,
    retry_key: RetryKey = None,
    prefer: Prefer = "",
) -> Response:
    """Take one action, in as many steps as it needs."""
    job = Job(
        digest(session.id, retry_key) if retry_key else new_id(),
        "act",
        fingerprint=digest(body.model_dump_json()) if retry_key else "",
        action=parse_action(body.model_dump(exclude={"prompt"})),
        prompt=body.prompt,
    )
    await run_in_threadpool(jobs.submit, app.db, session, job)
    if "respond-async" not in prefer.lower():
        outcome = await app.outcome(session, job.id)
        return await run_in_threadpool(_result, app, session, job.id, outcome)
    if _wait_s(prefer):
        return await get_act(job.id, session, app, prefer)
    accepted = await run_in_threadpool(_progress, app, session, job)
    accepted.headers["Preference-Applied"] = "respond-async"
    return accepted


@router.get("/acts/{act}", response_model=ActResult, responses=_UNFINISHED)
async def get_act(
    act: Annotated[str, Path(description="The act.")], session: Own, app: App, prefer: Prefer = ""
) -> Response:
    """202 until the act ends, then what the waiting call would have answered."""
    if seconds := _wait_s(prefer):
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await app.outcome(session, act)
    return await run_in_threadpool(_state, app, session, act)


def _wait_s(prefer: str) -> int:
    wait = re.search(r"\bwait=(\d{1,6})", prefer.lower())
    return int(wait[1]) if wait else 0


def _state(app: Service, session: SessionRecord, act_id: str) -> Response:
    found = app.look_up(session, act_id)
    if isinstance(found, Job):
        return _progress(app, session, found)
    return _result(app, session, act_id, found)


def _progress(app: Service, session: SessionRecord, job: Job) -> Response:
    done, url = jobs.steps_done(job, app.sessions.head(session)), _url(session, job.id)
    state = "running" if done else "queued"
    progress = ActProgress(id=job.id, state=state, url=url, steps_done=done)
    headers = {"Location": url, "Retry-After": "1"}
    return Response(progress.model_dump_json(), 202, headers, "application/json")


def _result(app: Service, session: SessionRecord, act_id: str, outcome: Outcome) -> Response:
    last = lineage.read_step(app.db, session, outcome.step) if outcome.step else None
    steps = lineage.steps_up_to(app.db, session, last, lineage.first_of_act(last)) if last else []
    summaries = [
        StepSummary(id=s.id, step=s.number, frames=len(s.poses), blocked=s.blocked) for s in steps
    ]
    if outcome.problem:
        raise Failed(outcome.problem.model_copy(update={"steps": summaries}))
    if last is None or last.act is None:
        raise NotFound(NO_ACT)
    timings: Counter[str] = Counter()
    for step in steps:
        timings.update(step.timings)
    poses = np.concatenate([step.poses for step in steps]).tolist()
    result = ActResult(
        id=act_id,
        state="done",
        url=_url(session, act_id),
        step=last.number,
        step_id=last.id,
        pose=poses[-1],
        poses=poses,
        steps=summaries,
        blocked=any(step.blocked for step in steps),
        video_url=step_url(session, last.id, "video.mp4"),
        frame_url=step_url(session, last.id, "frame.png"),
        depth_url=step_url(session, last.id, "depth.npy"),
        timings={stage: round(seconds, 5) for stage, seconds in timings.items()},
        warnings=last.warnings,
    )
    return Response(result.model_dump_json(), media_type="application/json")


def _url(session: SessionRecord, act_id: str) -> str:
    return f"/sessions/{session.id}/acts/{act_id}"
