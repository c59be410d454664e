"""Steps one after another, each computed while the one before is being committed."""

from concurrent.futures import Executor, Future

from worldengine.arrays import Pose
from worldengine.world import Step, World
from worldengine_server.state import jobs
from worldengine_server.state.database import new_id
from worldengine_server.state.records import Act, ControlRecord, Head, Job, SetupRecord, StepRecord
from worldengine_server.state.snapshots import MILESTONE_EVERY
from worldengine_server.worker.commit import Claim, Draft, commit
from worldengine_server.worker.cursor import Cursor, Task
from worldengine_server.worker.models import Models

MAP_EVERY_S = 2


class Pipeline:
    def __init__(self, claim: Claim, cursor: Cursor, models: Models, threads: Executor) -> None:
        self.inspected_until = 0.0
        self._claim = claim
        self._cursor = cursor
        self._models = models
        self._threads = threads
        self._spec = models.engine.spec(claim.session.model)
        self._committing: Future[Head] | None = None

    @property
    def inspected(self) -> bool:
        return self.inspected_until > self._claim.db.now()

    def start(self, job: Job) -> Task[None]:
        root = new_id()
        world, step = yield from self._cursor.start(job, root)
        setup = SetupRecord(
            world.setup.camera, world.setup.settings, world.setup.depth_source, root
        )
        self._send(setup, world, self._record(root, None, None, step), step, job, ends_job=True)

    def resume(self, head: Head) -> Task[World]:
        """The world at the head, from which `take` goes on."""
        jobs.check_room(self._claim.session, head)
        self._head = head
        return (yield from self._cursor.seek(head.step))

    def take(
        self,
        world: World,
        act: Act,
        poses: Pose,
        cause: Job | ControlRecord,
        ends_job: bool = False,
    ) -> Task[None]:
        """Compute a step and begin its commit."""
        step_id = new_id()
        step = yield from self._cursor.follow(world, step_id, poses, cause.prompt)
        pace = step.timings["model"] * self._spec.fps / len(poses)
        self._models.record_pace(self._spec.name, pace)
        yield from self.flush()
        jobs.check_room(self._claim.session, self._head)
        record = self._record(step_id, self._head.step, act, step)
        self._send(self._head, world, record, step, cause, ends_job)

    def flush(self) -> Task[None]:
        """Wait for the commit in flight, and raise what it raised."""
        if committing := self._committing:
            if not committing.done():
                yield committing
            self._committing = None
            self._head = committing.result()
            self._models.record(self._spec.name, self._head.step.timings)
            self._models.events["step"] += 1

    def _record(
        self, step_id: str, parent: StepRecord | None, act: Act | None, step: Step
    ) -> StepRecord:
        frames = parent.frames + len(step.frames) if parent else 0
        every, map_frames = self._spec.snapshot_every, MAP_EVERY_S * self._spec.fps
        return StepRecord(
            id=step_id,
            session=self._claim.session.id,
            parent=parent.id if parent else None,
            act=act,
            number=step.number,
            frames=frames,
            packed_poses=step.poses.astype("<f8").tobytes(),
            prompt=step.prompt,
            base=parent.base if parent and step.number % every else step_id,
            milestone=(
                parent.milestone if parent and step.number % (every * MILESTONE_EVERY) else step_id
            ),
            mapped=(
                parent.mapped if parent and frames % map_frames >= len(step.frames) else step_id
            ),
            timings=step.timings,
        )

    def _send(
        self,
        before: Head | SetupRecord,
        world: World,
        record: StepRecord,
        step: Step,
        cause: Job | ControlRecord,
        ends_job: bool,
    ) -> None:
        draft = Draft(
            record,
            step,
            cause,
            ends_job,
            snapshot=world.snapshot() if record.base == record.id else None,
            cloud=world.state.cloud if record.mapped == record.id else None,
            inspection=world.inspect() if self.inspected else None,
        )
        self._committing = self._threads.submit(commit, self._claim, before, draft)
