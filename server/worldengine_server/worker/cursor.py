"""A session's world in memory, and how to bring it to any stored step."""

import io
from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future
from dataclasses import replace
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from worldengine.arrays import Pose
from worldengine.io.ply import to_ply
from worldengine.io.scene import Scene
from worldengine.io.video import encode_png
from worldengine.world import Step, World
from worldengine_server.state import lineage, snapshots
from worldengine_server.state.records import Job, StepRecord
from worldengine_server.worker.commit import Claim
from worldengine_server.worker.models import Models

T = TypeVar("T")

Wait = Future[Any] | float | None
"""Why a task pauses: for another thread, until a monotonic time, or only to let others run."""

Task = Generator[Wait, None, T]


RECENT_STEPS, RECENT_BYTES = 64, 200_000_000


class RecentSteps:
    """A worker's newest steps, so that their lossless frames need no replay."""

    def __init__(self) -> None:
        self._steps: dict[tuple[str, str], Step] = {}

    def get(self, session_id: str, step_id: str) -> Step | None:
        return self._steps.get((session_id, step_id))

    def add(self, session_id: str, step_id: str, step: Step) -> None:
        self._steps[session_id, step_id] = step
        size = sum(kept.frames.nbytes + kept.depth.nbytes for kept in self._steps.values())
        while size > RECENT_BYTES or len(self._steps) > RECENT_STEPS:
            oldest = self._steps.pop(next(iter(self._steps)))
            size -= oldest.frames.nbytes + oldest.depth.nbytes

    def forget(self, session_id: str) -> None:
        self._steps = {key: step for key, step in self._steps.items() if key[0] != session_id}


class Cursor:
    def __init__(
        self, claim: Claim, models: Models, threads: Executor, recent: RecentSteps
    ) -> None:
        self._db, self._session = claim.db, claim.session
        self._models = models
        self._threads = threads
        self._world: World | None = None
        self._at: str | None = None
        self._recent = recent
        self.stepping = self.rebuilding = False

    def start(self, job: Job, step_id: str) -> Task[tuple[World, Step]]:
        """A new world, with its photo as step 0."""
        self.close()
        scene = yield from self.offload(self._db.blobs.get, f"{self._session.id}/scene")
        started = perf_counter()
        world = self._models.engine.start(
            Scene.from_bytes(scene) if scene else None,
            model=self._session.model,
            prompt=job.prompt or "",
            **(job.settings.model_dump() if job.settings else {}),
        )
        self._world, self._at = world, step_id
        timings = {"start": perf_counter() - started}
        pose, prompt = world.pose[None], world.state.prompt
        return world, Step(0, world.frame[None], pose, world.depth, prompt, timings)

    def follow(self, world: World, step_id: str, poses: Pose, prompt: str | None) -> Task[Step]:
        """One step, timed without the pauses in which others ran."""
        work, spent = world.follow(poses, prompt), 0.0
        self.stepping = True
        try:
            while True:
                started = perf_counter()
                next(work)
                spent += perf_counter() - started
                yield None
        except StopIteration as done:
            step: Step = done.value
        finally:
            self.stepping = False
            work.close()
        step = replace(step, timings=step.timings | {"model": spent + perf_counter() - started})
        self._at = step_id
        self._recent.add(self._session.id, step_id, step)
        return step

    def seek(self, target: StepRecord) -> Task[World]:
        """Replay from where the world stands if that is on the way, else from a snapshot."""
        if self._world and self._at == target.id:
            return self._world
        manifest = snapshots.snapshot_for(self._db, self._session, target)
        line = lineage.steps_up_to(self._db, self._session, target, manifest.number)
        ids = [step.id for step in line]
        self.rebuilding, started = True, perf_counter()
        try:
            if self._world is None or self._at not in ids:
                self.close()
                parts = yield from self.offload(
                    snapshots.load_snapshot, self._db, self._session, manifest
                )
                self._world, self._at = self._models.engine.restore(parts), ids[0]
            for step in line[ids.index(self._at) + 1 :]:
                yield None
                yield from self.follow(self._world, step.id, step.poses, step.prompt)
        finally:
            self.rebuilding = False
        self._models.record(self._session.model, {"restore": perf_counter() - started})
        return self._world

    def answer(self, job: Job, target: StepRecord) -> Task[bytes]:
        """A lossless frame, a depth map or the cloud."""
        if job.kind == "cloud":
            cloud = (yield from self.seek(target)).state.cloud
            return (yield from self.offload(lambda: to_ply(*cloud.points())))

        step = self._recent.get(self._session.id, target.id)
        if step is None and target.parent and 0 <= job.index < len(target.poses) - 1:
            world = yield from self.seek(lineage.read_step(self._db, self._session, target.parent))
            step = yield from self.follow(world, target.id, target.poses, target.prompt)
        if step:
            frame, depth = step.frames[job.index], step.depth
        else:
            world = yield from self.seek(target)
            frame, depth = world.frame, world.depth
        if job.kind == "frame":
            return (yield from self.offload(encode_png, frame))
        buffer = io.BytesIO()
        np.save(buffer, depth)
        return buffer.getvalue()

    def offload(self, function: Callable[..., T], *arguments: Any) -> Task[T]:
        """Run `function` on another thread, and let other sessions run meanwhile."""
        future = self._threads.submit(function, *arguments)
        yield future
        return future.result()

    def close(self) -> None:
        if self._world:
            self._world.close()
        self._world = self._at = None
