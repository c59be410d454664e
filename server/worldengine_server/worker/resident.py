"""One session on a worker. Its work is a coroutine, so that sessions interleave on one thread."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress

from worldengine.actions import split
from worldengine.errors import StepFailed, WorldEngineError
from worldengine.steering import moves, steer
from worldengine.world import Step, World
from worldengine_server.errors import Quarantined, StoreUnavailable
from worldengine_server.schemas import Problem
from worldengine_server.state import history, jobs
from worldengine_server.state.database import new_id
from worldengine_server.state.records import (
    CONTROLS,
    HEADS,
    INSPECTED_UNTIL,
    JOBS,
    LEASES,
    STRIKES,
    Act,
    Head,
    Job,
    Outcome,
    Setup,
    Steering,
    StepRecord,
)
from worldengine_server.state.scheduler import live_lead
from worldengine_server.worker.commit import Claim, Draft, Superseded, commit
from worldengine_server.worker.cursor import Cursor, Task, Wait
from worldengine_server.worker.models import Models

log = logging.getLogger(__name__)

CONTROL_STALE_S = 1.0
LIVE_ACT_S = 4
MAP_EVERY_S = 2


class Resident:
    def __init__(self, claim: Claim, models: Models, threads: Executor) -> None:
        self.claim = claim
        self.cursor = Cursor(claim, models, threads)
        self.waits_for: Wait = None
        self.active_at = time.monotonic()
        self.live = False
        self.alone = False
        """Set while a suspect is retried, so that a crash is blamed on it and no other."""
        self.leaving = False
        """Stop after the step in hand."""
        self.contended = False
        self._db, self._session = claim.db, claim.session
        self._models, self._threads = models, threads
        self._spec = models.engine.spec(claim.session.model)
        self._turn: Task[None] | None = None
        self._stirred = True
        self._epoch = 0
        self._jobs: list[Job] = []
        self._steering: Steering | None = None
        self._spent: tuple[str, int] | None = None
        self._inspected_until = 0.0
        self._committing: Future[Head] | None = None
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
        self._inspected_until = db.get(INSPECTED_UNTIL, session_id) or 0
        # Pictures and exports go first, or a long act would hold them up for minutes.
        queued = db.all(JOBS.of(session_id)).values()
        self._jobs = sorted(queued, key=lambda job: (job.kind == "act", job.queued))
        return head

    def _take_turn(self) -> Task[None]:
        """The next job or live act, as far as it goes without interruption."""
        with suppress(Exception):
            yield from self._committed()
        head = self._look()
        job = self._jobs[0] if self._jobs else None
        if not job and not self._control():
            self._stirred = False
            return
        try:
            with self._on_probation():
                if job:
                    yield from self._do(job, head)
                elif head:
                    yield from self._drive(head)
                yield from self._committed()
        except (Superseded, StoreUnavailable):
            yield time.monotonic() + 0.01
        except Exception as error:
            yield from self._fail(job, self._explain(error))
        self.active_at = time.monotonic()

    def _do(self, job: Job, head: Head | None) -> Task[None]:
        if job.kind == "start":
            return (yield from self._start(job))
        if head is None:
            raise Superseded
        if job.kind == "act":
            return (yield from self._act(job, head))

        if job.kind == "warm":
            world = yield from self.cursor.seek(head.step)
            if self._inspected_until > self._db.now():
                yield from self.cursor.offload(self.claim.show, head.step.id, *world.inspect())
        else:
            step = history.read_step(self._db, self._session, job.step) if job.step else head.step
            data = yield from self.cursor.answer(job, step)
            yield from self.cursor.offload(self._db.blobs.put, job.answer(self._session), data)
        if not jobs.finish(self.claim.change(), self._session, job, Outcome("")).apply():
            raise Superseded
        return None

    def _start(self, job: Job) -> Task[None]:
        root = new_id()
        world, step = yield from self.cursor.start(job, root)
        setup = Setup(world.setup.camera, world.setup.settings, world.setup.depth_source, root)
        self._store(setup, world, self._record(root, None, None, step), step, job, ends_job=True)

    def _act(self, job: Job, head: Head) -> Task[None]:
        assert job.action is not None
        done, last = jobs.steps_done(job, head), head.step
        act = last.act if done and last.act else Act(job.id, last.id, last.number)
        actions = split(job.action, self._spec, act.start_number)[done:]
        world = yield from self.cursor.seek(last)
        for count, action in enumerate(actions, 1):
            step_id = new_id()
            step = yield from self.cursor.follow(world, step_id, world.plan(action), job.prompt)
            head = (yield from self._committed()) or head
            last = self._record(step_id, last, act, step)
            self._store(head, world, last, step, job, ends_job=count == len(actions))
            yield None
            if self.leaving or not self._jobs or self._jobs[0].id != job.id:
                return

    def _drive(self, head: Head) -> Task[None]:
        first = last = head.step
        act = Act(new_id(), last.id, last.number)
        world = yield from self.cursor.seek(last)
        while last.frames - first.frames < LIVE_ACT_S * self._spec.fps:
            frames = self._spec.frames_in(last.number + 1)
            seconds = frames / self._spec.fps
            cost = seconds * self._models.offers[self._spec.name].pace
            yield self._plays_until - live_lead(seconds, cost, self.contended)
            if self.leaving or self._jobs or not (steering := self._control()):
                return
            poses = steer(world.pose, steering.control, self._spec, frames)
            if poses is None or not moves(world.pose, poses := world.collide(poses)):
                yield from self._committed()
                self._spent = viewer, number = steering.viewer, steering.control.number
                settled = {"epoch": steering.epoch, "control": number, "viewer": viewer}
                return self.claim.tell({"type": "settled"} | settled)
            step_id = new_id()
            step = yield from self.cursor.follow(world, step_id, poses, steering.prompt)
            head = (yield from self._committed()) or head
            last = self._record(step_id, last, act, step)
            self._store(head, world, last, step, steering)
            self._plays_until = max(self._plays_until, time.monotonic()) + seconds
        return None

    def _control(self) -> Steering | None:
        """The control to steer by, if it is fresh and has somewhere to go."""
        steering = self._steering
        if not steering or (steering.viewer, steering.control.number) == self._spent:
            return None
        fresh = steering.epoch == self._epoch and self._db.now() - steering.sent < CONTROL_STALE_S
        return steering if fresh else None

    def _record(
        self, step_id: str, parent: StepRecord | None, act: Act | None, step: Step
    ) -> StepRecord:
        frames = parent.frames + len(step.frames) if parent else 0
        period = MAP_EVERY_S * self._spec.fps
        same_map = parent and parent.frames // period == frames // period
        return StepRecord(
            id=step_id,
            session=self._session.id,
            parent=parent.id if parent else None,
            act=act,
            number=step.number,
            frames=frames,
            packed_poses=step.poses.astype("<f8").tobytes(),
            prompt=step.prompt,
            base=parent.base if parent and step.number % self._spec.snapshot_every else step_id,
            mapped=parent.mapped if parent and same_map else step_id,
            timings=step.timings,
        )

    def _store(
        self,
        before: Head | Setup,
        world: World,
        record: StepRecord,
        step: Step,
        cause: Job | Steering,
        ends_job: bool = False,
    ) -> None:
        if isinstance(before, Head):
            jobs.check_room(self._session, before)
            pace = step.timings["model"] * self._spec.fps / len(step.frames)
            self._models.record_pace(self._spec.name, pace)
        draft = Draft(
            record,
            step,
            cause,
            ends_job,
            snapshot=world.snapshot() if record.base == record.id else None,
            cloud=world.state.cloud if record.mapped == record.id else None,
            inspection=world.inspect() if self._inspected_until > self._db.now() else None,
        )
        self._committing = self._threads.submit(commit, self.claim, before, draft)

    def _committed(self) -> Task[Head | None]:
        """Wait for the commit in flight, if there is one."""
        if not (committing := self._committing):
            return None
        if not committing.done():
            yield committing
        self._committing = None
        head = committing.result()
        self._models.record(self._spec.name, head.step.timings)
        self._models.events["step"] += 1
        return head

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
        # Matched by name, so that a worker with only `preview` needs no torch.
        name = type(error).__name__
        if name == "AcceleratorError":
            raise error  # a CUDA fault spoils every later call of this process
        self.cursor.close()
        cause = "ran out of memory" if "MemoryError" in name else f"met a {name} (see its log)"
        return StepFailed(f"The worker {cause}. The world is at its last good step; try again.")

    def _fail(self, job: Job | None, error: WorldEngineError) -> Task[None]:
        with suppress(Exception):
            yield from self._committed()
        self._models.events["step_failed"] += isinstance(error, StepFailed)
        if job:
            outcome = jobs.failure(job, self._db.get(HEADS, self._session.id), error)
            jobs.finish(self.claim.change(), self._session, job, outcome).apply()
        else:
            self.claim.tell({"type": "error"} | Problem.of(error).model_dump(exclude_none=True))
            yield time.monotonic() + CONTROL_STALE_S
