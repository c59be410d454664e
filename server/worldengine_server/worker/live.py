"""Live control on a worker: which control to follow, when, and where one act ends."""

import time
from dataclasses import replace

from worldengine.family import Work
from worldengine_server.control import moves, plan_step
from worldengine_server.messages import Settled
from worldengine_server.state.database import new_id
from worldengine_server.state.records import Act, ControlRecord, StepRecord
from worldengine_server.worker.commit import Result
from worldengine_server.worker.runner import ModelRunner

CONTROL_STALE_S = 1.0
LIVE_ACT_S = 4


class ControlFollower:
    """Turns a session's newest control into steps, and groups one unbroken movement into an act."""

    def __init__(self) -> None:
        self.plays_until = 0.0
        """When the viewer will run out of video."""
        self._newest: ControlRecord | None = None
        self._settled: ControlRecord | None = None
        self._moved_at = 0.0
        self._act: Act | None = None
        self._act_s = 0.0

    def receive(self, control: ControlRecord | None) -> None:
        self._newest = control
        if control is None or control.sent - self._moved_at > CONTROL_STALE_S:
            self._act = None
        if control and replace(control, sent=0) != self._settled:
            self._moved_at = control.sent

    def control(self, now: float, epoch: int) -> ControlRecord | None:
        """The newest control, unless it is stale, from before an undo, or already reached."""
        newest = self._newest
        fresh = newest and newest.epoch == epoch and now - newest.sent < CONTROL_STALE_S
        return newest if newest and fresh and replace(newest, sent=0) != self._settled else None

    def step(self, runner: ModelRunner, last: StepRecord, control: ControlRecord) -> Work[Result]:
        """One step toward the control, or the message that it has nowhere more to go."""
        world, target = runner.world, control.control
        spec = world.setup.spec
        poses = plan_step(world.pose, target, spec, spec.frames_in(last.number + 1))
        route = None if poses is None else world.collide(poses)
        if route is None or not moves(world.pose, route.poses):
            self._settled = replace(control, sent=0)
            # With a velocity the page is only slow, and its next control continues the act.
            if not any((*target.velocity, *target.turn)):
                self._act = None
            blocked = route is not None and route.blocked
            return Settled(
                epoch=control.epoch, control=target.number, viewer=control.viewer, blocked=blocked
            )
        act = self._act
        if act is None or act != last.act or self._act_s >= LIVE_ACT_S:
            act = self._act = Act(new_id(), last.id, last.number)
            self._act_s = 0.0
        draft = yield from runner.step(last, act, route, control.prompt)
        self._act_s += len(route.poses) / spec.fps
        self.plays_until = max(self.plays_until, time.monotonic()) + len(route.poses) / spec.fps
        return replace(draft, control=control)
