"""Runs one session's world: new steps, replays of stored ones, and lossless exports."""

from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import dropwhile
from time import perf_counter
from typing import Any

import numpy as np

from worldengine.family import REVISION, Work
from worldengine.geometry.sliding import Route
from worldengine.io.photo import encode_png
from worldengine.io.scene import Scene
from worldengine.runtime.lazy import Lazy
from worldengine.snapshot import Snapshot, pack
from worldengine.world import Inspection, Step, World, marked_ply, starting_points
from worldengine_server.errors import ReplayDiffers
from worldengine_server.messages import npy
from worldengine_server.state import lineage, snapshots
from worldengine_server.state.database import new_id
from worldengine_server.state.records import Act, Job, SetupRecord, StepRecord
from worldengine_server.state.snapshots import RestorePoint
from worldengine_server.worker.commit import (
    Committer,
    Draft,
    Export,
    Result,
    checksum,
    encode_step,
)
from worldengine_server.worker.models import Models
from worldengine_server.worker.recovery import completed

MAP_EVERY_S = 2
RECENT_STEPS, RECENT_BYTES = 64, 200_000_000


class RecentSteps(dict[tuple[str, str], Step]):
    """A worker's newest steps by session and id, so that their lossless frames need no replay."""

    def add(self, session_id: str, step_id: str, step: Step) -> None:
        self[session_id, step_id] = step
        size = sum(map(_bytes_of, self.values()))
        while size > RECENT_BYTES or len(self) > RECENT_STEPS:
            size -= _bytes_of(self.pop(next(iter(self))))

    def forget(self, session_id: str) -> None:
        for key in [key for key in self if key[0] == session_id]:
            del self[key]


class ModelRunner:
    """Owns a session's `World`, which stands at the step `at`. It never writes to the store.

    Its `work` is at most one new step, one replay or one export, and `run` advances it a piece at
    a time. Work that fails or is cancelled leaves the world at the last step that it completed.
    """

    world: World

    def __init__(self, committer: Committer, models: Models, recent: RecentSteps) -> None:
        self.at: str | None = None
        self.work: Work[Result | None] | None = None
        self.rebuilding = False
        self.inspected_until = 0.0
        self._db, self._session = committer.claim.db, committer.claim.session
        self._in_background, self._models, self._recent = committer.background, models, recent
        self._committer = committer
        self._differs_at: str | None = None
        """The last step whose replay gave other frames than were shown."""
        self._inputs: Future[Any] | None = None
        self._spent = self._resumed = 0.0
        self._dataset_at: tuple[str | None, Lazy[Snapshot]] | None = None
        """Where a dataset's last batch ended, so that acts in between cost it no long replay."""

    @property
    def reading(self) -> bool:
        """Whether the work waits for a scene or a snapshot to be read."""
        return self._inputs is not None and not self._inputs.done()

    def run(self) -> Result | None:
        """Run the work until its next pause. Returns its result if it has ended with one."""
        self._resumed = perf_counter()
        try:
            return next(self.work) if self.work and not self.reading else None
        except StopIteration as ended:
            self.work = self._inputs = None
            result: Result | None = ended.value
            return result
        finally:
            self._spent = self._clock()

    def cancel(self) -> None:
        work, self.work, self._inputs = self.work, None, None
        if work:
            work.close()

    def start(self, job: Job) -> Work[Draft]:
        """Make a new world, with its photo as step 0."""
        self.close()
        self._inputs = self._in_background(self._db.blobs.get, f"{self._session.id}/scene")
        yield
        scene, prompt, started = self._inputs.result(), job.prompt or "", perf_counter()
        world = self.world = self._models.engine.start(
            Scene.from_bytes(scene) if scene else None,
            model=self._session.model,
            size=job.size,
            fps=self._session.fps,
            prompt=prompt,
            **(job.settings.model_dump() if job.settings else {}),
        )
        self.at, timings = new_id(), {"start": perf_counter() - started}
        camera, settings = world.setup.camera, world.setup.settings
        needs = world.setup.identity, world.estimator.name
        setup = SetupRecord(camera, settings, world.setup.depth_source, self.at, *needs)
        setup = replace(setup, intrinsics_source=world.setup.intrinsics_source)
        photo = replace(world.still(), timings=timings)
        return replace(self._draft(None, None, photo), setup=setup)

    def rebuild(self, target: StepRecord, however_far: bool = False) -> Work[None]:
        """Replay up to `target`: from `at` if that is on the way, else from a snapshot."""
        if self.at == target.id:
            return
        db, session, damaged = self._db, self._session, {}
        first = target if however_far else snapshots.snapshot_for(db, session, target)
        line = lineage.steps_up_to(db, session, target, first.number)
        self.rebuilding, started = True, perf_counter()
        try:
            if self.at not in {step.id for step in line}:
                self._inputs = self._in_background(snapshots.load_nearest, db, session, target)
                yield
                point: RestorePoint = self._inputs.result()
                line, damaged = point.line, point.damaged
                if self.at not in {step.id for step in line}:
                    self._restore(point)
            for step in dropwhile(lambda step: step.id != self.at, line):
                if step.id != self.at:
                    yield
                    yield from self._replay(step)
                if files := damaged.get(step.id):
                    self._in_background(snapshots.mend, db, session, files, self.world.snapshot())
        finally:
            self.rebuilding = False
        self._models.record(session.model, {"restore": perf_counter() - started})

    def step(
        self, parent: StepRecord, act: Act, route: Route, prompt: str | None, ends_job: bool = False
    ) -> Work[Draft]:
        """Take a new step. The world must stand at `parent`."""
        step = yield from self._follow(step_id := new_id(), route, prompt)
        self._recent.add(self._session.id, step_id, step)
        pace = step.timings["model"] * self._session.fps / len(route.poses)
        self._models.record_pace(self._session.model, pace)
        return replace(self._draft(parent, act, step), ends_job=ends_job)

    def export(self, job: Job, target: StepRecord) -> Work[Export]:
        """A lossless frame, a depth map or the cloud. A `warm` job only brings the world there."""
        step = kept = self._recent.get((self._session.id, target.id))
        if step is None and target.parent and 0 <= job.index < len(target.poses) - 1:
            # A world holds only its last frame, so an earlier one needs its step to run again.
            yield from self.rebuild(lineage.read_step(self._db, self._session, target.parent))
            step = yield from self._replay(target)
        elif step is None or job.kind in ("warm", "cloud"):
            yield from self.rebuild(target)
        if job.kind == "warm":
            return Export(None, self._inspection())
        if job.kind == "cloud":
            return Export(partial(marked_ply, self.world.state.cloud))
        if kept is None:
            self._check_replay(target)
        if job.kind == "depth" and step and 0 <= job.index < len(target.poses) - 1:
            geometry = step.lazy_geometry(job.index)
            return Export(lambda: npy(geometry()[0]))
        if job.kind == "depth":
            return Export(partial(npy, (step or self.world).depth))
        return Export(partial(encode_png, step.frames[job.index] if step else self.world.frame))

    def dataset(self, first: int, last: StepRecord) -> Work[Export]:
        """A dataset's files for the steps from number `first` to `last`."""
        files = []
        for record in lineage.steps_up_to(self._db, self._session, last, first):
            step = self._recent.get((self._session.id, record.id))
            if step is None:
                step = yield from self._made_again(record)
                self._check_replay(record)
                self._dataset_at = self.at, self.world.lazy_snapshot()
            if not record.number:
                files.append(Lazy(partial(starting_points, step.geometries.cloud)))
            for index in range(-len(step.frames), 0):
                files.append(step.dataset_files(index, record.frames + 1 + index))
                yield

        def encode() -> bytes:
            return pack(**{k: np.frombuffer(v, "B") for made in files for k, v in made().items()})

        return Export(encode)

    def redo_video(self, target: StepRecord) -> Work[Export]:
        """The step's message, for a blob that has been damaged."""
        step, mapped = self._recent.get((self._session.id, target.id)), target.mapped == target.id
        if step is None:
            step = yield from self._made_again(target)
        elif mapped:
            yield from self.rebuild(target, however_far=True)
        cloud = self.world.state.cloud if mapped else None
        draft = Draft(target, step, None, cloud, None)
        return Export(lambda: encode_step(draft, 0, self._session.fps)[1])

    def close(self) -> None:
        if self.at:
            self.at = None
            self.world.close()
            del self.world

    def _check_replay(self, target: StepRecord) -> None:
        if self._differs_at == target.id:
            raise ReplayDiffers(f"A replay of step {target.number} differs from what was shown.")

    def _made_again(self, target: StepRecord) -> Work[Step]:
        """A step of any age. The world then stands at it."""
        if not target.parent:
            yield from self.rebuild(target, however_far=True)
            return self.world.still()
        if self._dataset_at and self._dataset_at[0] == target.parent != self.at:
            snapshot = self._dataset_at[1]()
            self.close()
            self.world, self.at = self._models.engine.restore(snapshot), target.parent
        parent = lineage.read_step(self._db, self._session, target.parent)
        yield from self.rebuild(parent, however_far=True)
        return (yield from self._replay(target))

    def _restore(self, point: RestorePoint) -> None:
        self.close()
        engine, head = self._models.engine, self._committer.head
        assert head
        snapshot = completed(point, engine, self._session.model, head.setup, self._session.fps)
        self.world, self.at = engine.restore(snapshot), point.line[0].id
        self._differs_at = None

    def _clock(self) -> float:
        """The seconds spent in `run`, which leave out the pauses in which other sessions ran."""
        return self._spent + perf_counter() - self._resumed

    def _replay(self, record: StepRecord) -> Work[Step]:
        """Run a stored step again. The world goes on from it even if it comes out differently."""
        route = Route(record.poses, record.blocked)
        step = yield from self._follow(record.id, route, record.prompt, record.revision)
        if record.checksum is None or record.checksum == checksum(step):
            self._differs_at = None
            self._recent.add(self._session.id, record.id, step)
        else:
            self._differs_at = record.id
            self._models.events["replay_differs"] += 1
        return step

    def _follow(
        self, step_id: str, route: Route, prompt: str | None, revision: int = REVISION
    ) -> Work[Step]:
        started = self._clock()
        step = yield from self.world.follow(route.poses, prompt, revision)
        timings = step.timings | {"model": self._clock() - started}
        step = replace(step, timings=timings, blocked=route.blocked)
        self.at = step_id
        return step

    def _inspection(self) -> Lazy[Inspection] | None:
        return self.world.lazy_inspection() if self.inspected_until > self._db.now() else None

    def _draft(self, parent: StepRecord | None, act: Act | None, step: Step) -> Draft:
        assert self.at
        frames = parent.frames + len(step.frames) if parent else 0
        every, map_frames = self.world.setup.spec.snapshot_every, MAP_EVERY_S * self._session.fps
        since_milestone = step.number % (every * snapshots.MILESTONE_EVERY)
        model = self._models.engine.load(self._session.model)
        record = StepRecord(
            id=self.at,
            session=self._session.id,
            parent=parent.id if parent else None,
            act=act,
            number=step.number,
            frames=frames,
            packed_poses=step.poses.astype("<f8").tobytes(),
            prompt=step.prompt,
            base=parent.base if parent and step.number % every else self.at,
            milestone=parent.milestone if parent and since_milestone else self.at,
            mapped=parent.mapped if parent and frames % map_frames >= len(step.frames) else self.at,
            timings=step.timings,
            blocked=step.blocked,
            revision=REVISION,
            warnings=model.warnings(self.world.setup.settings, step.prompt),
        )
        snapshot = self.world.lazy_snapshot() if record.base == record.id else None
        cloud = self.world.state.cloud if record.mapped == record.id else None
        return Draft(record, step, snapshot, cloud, self._inspection())


def _bytes_of(step: Step) -> int:
    """With its float32 depth, which is not read, since that would wait for it."""
    return step.frames.nbytes + 4 * step.frames[0, ..., 0].size
