"""One session on a worker: what the store asks of it, and so which work comes next."""

import time
from collections.abc import Callable
from dataclasses import replace
from math import inf

from worldengine.actions import Shot, StepAction, split
from worldengine.errors import StepFailed, WorldEngineError
from worldengine.family import Work
from worldengine.geometry.framing import aim
from worldengine_server.errors import StoreUnavailable
from worldengine_server.messages import Error
from worldengine_server.state import jobs, lineage
from worldengine_server.state.records import (
    CONTROLS,
    FENCES,
    HEADS,
    INSPECTED_UNTIL,
    JOBS,
    LEASES,
    Act,
    ControlRecord,
    Job,
    StepRecord,
)
from worldengine_server.worker.commit import Claim, Committer, Result, Superseded
from worldengine_server.worker.failures import CrashCounter, explain
from worldengine_server.worker.live import CONTROL_STALE_S, ControlFollower
from worldengine_server.worker.models import Models
from worldengine_server.worker.runner import ModelRunner, RecentSteps
from worldengine_server.worker.scheduler import live_lead

REFRESH_S = 1.0
"""A working session reads the store this often, to see renewals, which send no wake-up."""


class ActiveSession:
    """A session from its claim until `close`. Only the worker's main thread uses it.

    In each round the worker calls `update`, then asks when the session is `due`. If it is picked,
    it makes a `plan`, its runner runs until a pause, and the result goes to `commit` or `fail`.
    """

    def __init__(
        self, claim: Claim, models: Models, recent: RecentSteps, notify: Callable[[], None]
    ) -> None:
        self.claim, self.id, self.model = claim, claim.session.id, claim.session.model
        self.committer = Committer(claim, models, notify)
        self.runner = ModelRunner(self.committer, models, recent)
        self.crashes = CrashCounter(claim)
        self.follower = ControlFollower()
        self.stale = True
        """Whether the store has changed since it was last read."""
        self.live = False
        """Whether a viewer is controlling it, and this worker has reserved the time for that."""
        self.leaving = False
        """Set when it is to be handed over or evicted, so that no new work starts."""
        self.fenced_out = False
        """Whether the store has another fence, as after a takeover or when it has gone back."""
        self.active_at = time.monotonic()
        self._db, self._models, self._recent, self._notify = claim.db, models, recent, notify
        self._spec = replace(models.engine.spec(self.model), fps=claim.session.fps)
        self._jobs: list[Job] = []
        self._job: Job | None = None
        self._actions: dict[Act, list[StepAction]] = {}
        self._failure: tuple[Job | None, Exception] | None = None
        self._read_at = self._paused_until = 0.0

    @property
    def working(self) -> bool:
        return bool(self.runner.work or self.committer.pending or self._failure)

    @property
    def control(self) -> ControlRecord | None:
        head = self.committer.head
        return self.follower.control(self._db.now(), head.epoch) if head and self.live else None

    def update(self) -> None:
        """Take in finished writes, report a failure once none is left, and reread the store."""
        while failure := self.committer.collect():
            self._abort(*failure)
        if self._failure and not self.committer.pending:
            failure, self._failure = self._failure, None
            self.stale, self.follower = True, ControlFollower()
            self._report(*failure)
        if not self.working:
            self.crashes.take_back()
        old = time.monotonic() - self._read_at > REFRESH_S
        if self.stale or (old and (self.working or self.control)):
            self._refresh()

    def due(self, contended: bool) -> float:
        """The monotonic time from which it can run. Infinite while it waits for something."""
        if self.runner.work:
            return inf if self.runner.reading else 0
        last, job = self.committer.last, next(iter(self._jobs), None)
        # A new step may run while the one before is committed. All else waits for the store.
        overlaps = self.runner.at == (last and last.id) and (job is None or job.kind == "act")
        if self.leaving or self._failure or len(self.committer.pending) > overlaps:
            return inf
        if job or not (last and self.control):
            return self._paused_until if job else inf
        seconds = self._spec.frames_in(last.number + 1) / self._spec.fps
        lead = live_lead(seconds, seconds * self._models.offers[self.model].pace, contended)
        return max(self._paused_until, self.follower.plays_until - lead)

    def plan(self) -> None:
        """Unless the runner has work, give it the next for the first job or the live control."""
        if self.runner.work is None:
            self._job = next(iter(self._jobs), None)
            self.crashes.count_in_advance(self._models.events)
            self.runner.work = self._next_work(self._job, self.committer.last)

    def commit(self, result: Result) -> None:
        self.active_at = time.monotonic()
        self.committer.submit(result, self._job)
        self._jobs = [job for job in self._jobs if not self.committer.ends(job)]

    def fail(self, error: Exception) -> None:
        self._abort(self._job, error)

    def close(self) -> None:
        self.runner.cancel()
        self.runner.close()
        self.committer.close()
        self._recent.forget(self.id)

    def _next_work(self, job: Job | None, last: StepRecord | None) -> Work[Result | None] | None:
        if job and job.kind == "start":
            return self.runner.start(job)
        if last is None:
            raise Superseded
        if job and job.kind != "act":
            target = lineage.read_step(self._db, self.claim.session, job.step) if job.step else last
            if job.kind == "dataset":
                return self.runner.dataset(job.index, target)
            if job.kind == "video":
                return self.runner.redo_video(target)
            return self.runner.export(job, target)
        jobs.check_room(self.claim.session, self.committer.head)
        if self.runner.at != last.id:
            return self.runner.rebuild(last)
        if job is None:
            control = self.control
            return self.follower.step(self.runner, last, control) if control else None
        act = last.act if last.act and last.act.id == job.id else self._begin(job, last)
        if act not in self._actions:
            self._actions = {act: self._split(job, act, last)}
        one, *rest = self._actions[act][last.number - act.start_number :]
        return self.runner.step(last, act, self.runner.world.route(one), job.prompt, not rest)

    def _begin(self, job: Job, last: StepRecord) -> Act:
        world, action = self.runner.world, job.action
        shot = aim(action, world.depth, world.setup.camera) if isinstance(action, Shot) else None
        return Act(job.id, last.id, last.number, shot)

    def _split(self, job: Job, act: Act, last: StepRecord) -> list[StepAction]:
        action, session = act.shot or job.action, self.claim.session
        assert not isinstance(action, Shot | None)
        start = last if last.id == act.start else lineage.read_step(self._db, session, act.start)
        return split(action, self._spec, start.number, start.poses[-1])

    def _refresh(self) -> None:
        cells = [(table, self.id) for table in (HEADS, LEASES, FENCES, CONTROLS, INSPECTED_UNTIL)]
        found = self._db.gather(*cells, (JOBS.of(self.id), None))
        head, lease, fence, control, inspected, queued = found
        self.fenced_out = fence != self.claim.fence
        self.stale, self._read_at, before = False, time.monotonic(), self.committer.head
        if self.working and before and (head is None or head.epoch != before.epoch):
            self.fail(Superseded())
        if not self.committer.pending:
            self.committer.head, self.committer.last = head, head and head.step
        self.live = bool(lease and lease.reserved(self._db.now()))
        self.follower.receive(control)
        self.runner.inspected_until = inspected or 0
        # Pictures and exports go first, or a long act would hold them up for minutes.
        waiting = (job for job in queued.values() if not self.committer.ends(job))
        self._jobs = sorted(waiting, key=lambda job: (job.kind == "act", job.queued))

    def _abort(self, job: Job | None, error: Exception) -> None:
        """Drop the work in hand. Only the first error counts, since it causes the later ones."""
        self._failure = self._failure or (job, error)
        self.runner.cancel()
        self._notify()

    def _report(self, job: Job | None, cause: Exception) -> None:
        if isinstance(cause, Superseded | StoreUnavailable):
            self._paused_until = time.monotonic() + 0.01
            return
        if not isinstance(cause, WorldEngineError):
            self.runner.close()
        error = explain(cause, self.id)
        self._models.events["step_failed"] += isinstance(error, StepFailed)
        if job:
            outcome = jobs.failure(job, self.committer.head, error)
            jobs.finish(self.claim.change(), self.claim.session, job, outcome).apply()
        else:
            self.claim.tell(Error.of(error))
            self._paused_until = time.monotonic() + CONTROL_STALE_S
