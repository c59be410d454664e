"""One world: where the walker stands, what has been seen, and how to take the next step."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any, Self

import numpy as np

from worldengine import snapshot as parts
from worldengine.actions import ActionLike, Poses, parse_action, split
from worldengine.arrays import Depth, Pixels, Pose
from worldengine.camera import Camera
from worldengine.errors import InvalidInput, StepFailed
from worldengine.family import ModelSpec, Rollout, StepInput, StepOutput, Work, finish
from worldengine.geometry.cloud import Cloud, PendingCloud, Render
from worldengine.geometry.depth.base import DepthSource
from worldengine.geometry.fusion import align, remember
from worldengine.geometry.queries import stop_short
from worldengine.settings import MAX_PROMPT_CHARACTERS, Settings


@dataclass(frozen=True)
class Step:
    """One run of a generator."""

    number: int
    frames: Pixels
    """`[T, H, W, 3]`, all new: the previous step's last frame is not repeated."""
    poses: Pose
    """`[T, 4, 4]`. To replay the step, give these to `World.follow` with `prompt`."""
    depth: Depth
    """Of the last frame."""
    prompt: str
    timings: dict[str, float]
    """Seconds by stage."""


@dataclass(frozen=True)
class WorldSetup:
    """What never changes in a world."""

    spec: ModelSpec
    identity: str
    settings: Settings
    camera: Camera
    depth_source: str
    """Where the photo's depth came from."""


@dataclass(frozen=True)
class WorldState:
    """What a step replaces, all at once."""

    number: int
    prompt: str
    pose: Pose
    frame: Pixels
    depth: Depth
    """As its source gave it; times `depth_scale` it agrees with the cloud."""
    depth_scale: float
    cloud: Cloud


class World:
    """Made by `Engine.start` or `Engine.restore`. A failed step leaves it as it was."""

    def __init__(
        self, setup: WorldSetup, state: WorldState, rollout: Rollout, estimator: DepthSource
    ):
        self.setup = setup
        self.state = state
        self._rollout = rollout
        self._estimator = estimator
        self._guide: Pixels | None = None
        self._history: tuple[Pixels, ...] = ()
        self._helper: ThreadPoolExecutor | None = None

    @property
    def pose(self) -> Pose:
        return self.state.pose

    @property
    def frame(self) -> Pixels:
        return self.state.frame

    @property
    def depth(self) -> Depth:
        return self.state.depth * np.float32(self.state.depth_scale)

    def step(self, action: ActionLike, prompt: str | None = None) -> Step:
        """Take one step. A new `prompt` holds from this step on."""
        return finish(self.follow(self.plan(action), prompt))

    def act(self, action: ActionLike, prompt: str | None = None) -> Iterator[Step]:
        """Take as many steps as `action` needs, one for each item drawn."""
        steps = split(parse_action(action), self.setup.spec, self.state.number)
        return (self.step(one, prompt) for one in steps)

    def plan(self, action: ActionLike) -> Pose:
        """The next step's poses under a one-step action."""
        spec = self.setup.spec
        one, *more = split(parse_action(action), spec, self.state.number)
        if more:
            raise InvalidInput(f"This action takes {len(more) + 1} steps; use `act` for it.")
        poses = one.path(self.pose, spec.frames_in(self.state.number + 1), spec)
        return poses if isinstance(one, Poses) else self.collide(poses)

    def collide(self, poses: Pose) -> Pose:
        """`poses`, held back from remembered surfaces if the world has collision on."""
        if not self.setup.settings.collision:
            return poses
        return stop_short(self.state.cloud, self.pose, poses)

    def follow(self, poses: Pose, prompt: str | None = None) -> Work[Step]:
        """Take one step along exactly `poses`, pausing wherever other work may run."""
        before = self.state
        prompt = before.prompt if prompt is None else checked_prompt(prompt)
        path = np.concatenate([before.pose[None], poses])
        known: Callable[[], Render] = partial(before.cloud.render, poses[-1], self.setup.camera)
        if self._helper:  # the CPU draws what fusion will need while the GPU generates
            known = self._helper.submit(known).result
        clip = yield from self._rollout.step(
            StepInput(before.number + 1, prompt, path, before.frame, before.depth, before.cloud)
        )
        started = perf_counter()
        depth = self._depth_of(clip)
        estimated = perf_counter()
        after = replace(
            before,
            number=before.number + 1,
            prompt=prompt,
            pose=poses[-1].copy(),
            frame=clip.frames[-1].copy(),
            depth=depth,
        )
        # On a GPU the accept only queues work, which then runs beside what follows.
        clip.accept()
        self.state = self._remembered(after, clip, known)
        self._guide, self._history = clip.guide, clip.history
        timings = {"depth": estimated - started, "remember": perf_counter() - estimated}
        return Step(after.number, clip.frames, poses, self.depth, prompt, clip.timings | timings)

    def inspect(self) -> tuple[Pixels, tuple[Pixels, ...]]:
        """The last step's guide (else the cloud from here) and the history frames it retrieved."""
        if self._guide is not None:
            return self._guide, self._history
        return self.state.cloud.render(self.pose, self.setup.camera).on_grey(), self._history

    def snapshot(self) -> parts.Snapshot:
        """Everything that `Engine.restore` needs."""
        setup, state = self.setup, self.state
        header: dict[str, Any] = {
            "format": parts.FORMAT,
            "model": setup.spec.name,
            "identity": setup.identity,
            "settings": setup.settings.model_dump(),
            "camera": asdict(setup.camera),
            "depth_source": setup.depth_source,
            "number": state.number,
            "prompt": state.prompt,
            "depth_scale": state.depth_scale,
        }
        return {
            "world": json.dumps(header).encode(),
            "view": parts.pack(pose=state.pose, frame=state.frame, depth=state.depth),
            **parts.nest("cloud", state.cloud.snapshot()),
            **parts.nest("rollout", self._rollout.snapshot()),
        }

    def close(self) -> None:
        """Give the GPU slot back."""
        self._rollout.close()
        self._helper = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _depth_of(self, clip: StepOutput) -> Depth:
        depth = clip.depth
        if depth is None:
            depth = self._estimator.estimate(clip.frames[-1], self.setup.camera).depth
        if not np.isfinite(depth).all():
            raise StepFailed("The step's depth holds NaN. The world is unchanged; try again.")
        return depth

    def _remembered(
        self, state: WorldState, clip: StepOutput, draw_known: Callable[[], Render]
    ) -> WorldState:
        if clip.cloud is not None:
            return replace(state, depth_scale=1.0, cloud=clip.cloud)
        self._helper = self._helper or ThreadPoolExecutor(1, "cloud")
        camera, known = self.setup.camera, draw_known()
        scale = 1.0 if clip.depth is not None else align(state.depth, known, state.depth_scale)
        depth = state.depth * np.float32(scale)
        # Unless the next step generates from the cloud, it need not wait for this.
        fusing = self._helper.submit(
            lambda: remember(state.cloud, state.frame, depth, state.pose, camera, known).patches
        )
        return replace(state, depth_scale=scale, cloud=PendingCloud(fusing))


def checked_prompt(prompt: str) -> str:
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise InvalidInput(f"The prompt is over {MAX_PROMPT_CHARACTERS} characters; shorten it.")
    return prompt
