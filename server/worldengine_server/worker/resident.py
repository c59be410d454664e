"""One session on a worker. Its work is a coroutine, so that sessions interleave on one thread."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from dataclasses import replace

from worldengine.actions import split
from worldengine.errors import StepFailed, WorldEngineError
from worldengine_server.control import moves, plan_step
from worldengine_server.errors import Quarantined, StoreUnavailable
from worldengine_server.schemas import Problem
from worldengine_server.state import jobs, lineage
from worldengine_server.state.database import new_id
from worldengine_server.state.records import (
    CONTROLS,
    HEADS,
    INSPECTED_UNTIL,
    JOBS,
    LEASES,
    STRIKES,
    Act,
    ControlRecord,
    Head,
    Job,
    Outcome,
)
from worldengine_server.worker.commit import Claim, Superseded
from worldengine_server.worker.cursor import Cursor, RecentSteps, Task, Wait
from worldengine_server.worker.models import Models
from worldengine_server.worker.pipeline import Pipeline
from worldengine_server.worker.scheduler import live_lead

log = logging.getLogger(__name__)

CONTROL_STALE_S = 1.0
LIVE_ACT_S = 4


class Resident:
    def __init__(
        self, claim: Claim, models: Models, threads: Executor, recent: RecentSteps
    ) -> None:
        self.claim = claim
        self.cursor = Cursor(claim, models, threads, recent)
        self._recent = recent
        self.waits_for: Wait = None
        self.active_at = time.monotonic()
        self.live = False
        self.alone = False
        """Set while a suspect is retried, so that a crash is blamed on it and no other."""
        self.leaving = False
        """Stop after the step in hand."""
        self.contended = False
        self._db, self._session = claim.db, claim.session
        self._models = models
        self._pipeline = Pipeline(claim, self.cursor, models, threads)
        self._spec = models.engine.spec(claim.session.model)
        self._turn: Task[None] | None = None
        self._stirred = True
        self._epoch = 0
        self._jobs: list[Job] = []
        self._steering: ControlRecord | None = None
        self._settled: ControlRecord | None = None
        self._plays_until = 0.0

    @property
    def working(self) -> bool:
        return self._turn is not None

    def ready(self, now: float) -> bool:
        if not self.working:
            return self._stirred and not self.leaving
        if isinstance(self.waits_for, Future):
            return self.waits_for.done()
        return now >= (self.waits_for or 0)

    def advance(self) -> None:
        """Run until the next pause."""
        turn, self._turn, self.waits_for = self._turn or self._take_turn(), None, None
        with suppress(StopIteration):
            self.waits_for, self._turn = next(turn), turn

    def stir(self) -> None:
        """Something changed in the store. After an undo, drop the step in hand."""
        self._stirred, epoch = True, self._epoch
        if self.working:
            self._look()
            if epoch != self._epoch:
                self._interrupt()

    def close(self) -> None:
        with suppress(StoreUnavailable):
            self._interrupt()
        self.cursor.close()
        self._recent.forget(self._session.id)

    def _interrupt(self) -> None:
        turn, self._turn, self.waits_for = self._turn, None, None
        if turn:
            turn.close()

    def _look(self) -> Head | None:
        db, session_id = self._db, self._session.id
        head, lease = db.get(HEADS, session_id), db.get(LEASES, session_id)
        self._epoch = head.epoch if head else 0
        self.live = lease is not None and lease.seated and lease.live(db.now())
        self._steering = db.get(CONTROLS, session_id) if self.live else None
        self._pipeline.inspected_until = db.get(INSPECTED_UNTIL, session_id) or 0
        # Pictures and exports go first, or a long act would hold them up for minutes.
        queued = db.all(JOBS.of(session_id)).values()
        self._jobs = sorted(queued, key=lambda job: (job.kind == "act", job.queued))
        return head

    def _take_turn(self) -> Task[None]:
        """The next job or live act, as far as it goes without interruption."""
        with suppress(Exception):
            yield from self._pipeline.flush()
        head = self._look()
        job = self._jobs[0] if self._jobs else None
        if not job and not self._control():
            self._stirred = False
            return
        try:
            with self._on_probation():
                yield from self._do(job, head)
        except (Superseded, StoreUnavailable):
            yield time.monotonic() + 0.01
        except Exception as error:
            yield from self._fail(job, self._explain(error))
        self.active_at = time.monotonic()

    def _do(self, job: Job | None, head: Head | None) -> Task[None]:
        if job and job.kind == "start":
            yield from self._pipeline.start(job)
        elif head is None:
            raise Superseded
        elif job is None:
            yield from self._drive(head)
        elif job.kind == "act":
            yield from self._act(job, head)
        else:
            yield from self._answer(job, head)
        yield from self._pipeline.flush()

    def _act(self, job: Job, head: Head) -> Task[None]:
        assert job.action is not None
        done, last = jobs.steps_done(job, head), head.step
        act = last.act if done and last.act else Act(job.id, last.id, last.number)
        actions = split(job.action, self._spec, act.start_number)[done:]
        world = yield from self._pipeline.resume(head)
        for count, action in enumerate(actions, 1):
            yield from self._pipeline.take(
                world, act, world.plan(action), job, count == len(actions)
            )
            yield None
            if self.leaving or not self._jobs or self._jobs[0].id != job.id:
                break

    def _drive(self, head: Head) -> Task[None]:
        """One live act: steps toward the newest control, paced to real time."""
        act, walked_s = Act(new_id(), head.step.id, head.step.number), 0.0
        world = yield from self._pipeline.resume(head)
        while walked_s < LIVE_ACT_S:
            frames = self._spec.frames_in(world.state.number + 1)
            seconds = frames / self._spec.fps
            cost = seconds * self._models.offers[self._spec.name].pace
            yield self._plays_until - live_lead(seconds, cost, self.contended)
            if self.leaving or self._jobs or not (steering := self._control()):
                break
            poses = plan_step(world.pose, steering.control, self._spec, frames)
            if poses is None or not moves(world.pose, poses := world.collide(poses)):
                yield from self._settle(steering)
                if not any((*steering.control.velocity, *steering.control.turn)):
                    break
                yield from self._await_control()  # a slow page is still on the same movement
                continue
            yield from self._pipeline.take(world, act, poses, steering)
            self._plays_until = max(self._plays_until, time.monotonic()) + seconds
            walked_s += seconds

    def _settle(self, steering: ControlRecord) -> Task[None]:
        yield from self._pipeline.flush()
        self._settled = replace(steering, sent=0)
        about = {"control": steering.control.number, "viewer": steering.viewer}
        self.claim.tell({"type": "settled", "epoch": steering.epoch} | about)

    def _await_control(self) -> Task[None]:
        deadline = time.monotonic() + CONTROL_STALE_S
        while time.monotonic() < deadline and not (self.leaving or self._jobs or self._control()):
            yield time.monotonic() + 0.01

    def _control(self) -> ControlRecord | None:
        """The control to plan_step by, if it is fresh and has somewhere to go."""
        steering = self._steering
        if not steering or replace(steering, sent=0) == self._settled:
            return None
        fresh = steering.epoch == self._epoch and self._db.now() - steering.sent < CONTROL_STALE_S
        return steering if fresh else None

    def _answer(self, job: Job, head: Head) -> Task[None]:
        if job.kind == "warm":
            world = yield from self.cursor.seek(head.step)
            if self._pipeline.inspected:
                yield from self.cursor.offload(self.claim.show, head.step.id, *world.inspect())
        else:
            step = lineage.read_step(self._db, self._session, job.step) if job.step else head.step
            data = yield from self.cursor.answer(job, step)
            yield from self.cursor.offload(self._db.blobs.put, job.answer(self._session), data)
        if not jobs.finish(self.claim.change(), self._session, job, Outcome("")).apply():
            self._db.blobs.remove([job.answer(self._session)])
            raise Superseded

    @contextmanager
    def _on_probation(self) -> Iterator[None]:
        """Count a strike before retrying a suspect, since a crash leaves no time to."""
        session_id = self._session.id
        if not (strikes := self._db.get(STRIKES, session_id)):
            yield
            return
        jobs.check_strikes(strikes)
        self.claim.change().put(STRIKES, session_id, strikes + 1).apply()
        if strikes == jobs.MAX_STRIKES:
            self._models.events["quarantine"] += 1
            jobs.check_strikes(strikes + 1)
        self.alone = strikes > 1
        try:
            yield
        finally:
            self.alone = False
            self.claim.change().swap(STRIKES, session_id, strikes + 1, strikes).apply()

    def _explain(self, error: Exception) -> WorldEngineError:
        context = {"session": self._session.id}
        if isinstance(error, WorldEngineError):
            if isinstance(error, StepFailed | Quarantined):
                log.warning("%s", error, extra=context)
            return error
        log.error("A step failed", exc_info=error, extra=context)
        if isinstance(error, FileNotFoundError):
            return StepFailed(
                "A stored file is missing. The API and workers must share one --data."
            )
        # Matched by name, so that a worker with only `preview` needs no torch.
        name = type(error).__name__
        if name == "AcceleratorError":
            raise error  # a CUDA fault spoils every later call of this process
        self.cursor.close()
        cause = "ran out of memory" if "MemoryError" in name else f"met a {name} (see its log)"
        return StepFailed(f"The worker {cause}. The world is at its last good step; try again.")

    def _fail(self, job: Job | None, error: WorldEngineError) -> Task[None]:
        with suppress(Exception):
            yield from self._pipeline.flush()
        self._models.events["step_failed"] += isinstance(error, StepFailed)
        if job:
            outcome = jobs.failure(job, self._db.get(HEADS, self._session.id), error)
            jobs.finish(self.claim.change(), self._session, job, outcome).apply()
        else:
            self.claim.tell({"type": "error"} | Problem.of(error).model_dump(exclude_none=True))
            yield time.monotonic() + CONTROL_STALE_S
