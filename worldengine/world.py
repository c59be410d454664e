"""One world: where the walker stands, what has been seen, and how to take the next step."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from itertools import chain
from os import PathLike
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import numpy as np

from worldengine import snapshot as parts
from worldengine.actions import ActionLike, Poses, Shot, ShotPoses, StepAction, parse_action, split
from worldengine.arrays import Depth, Pixels, Pose
from worldengine.camera import Camera
from worldengine.errors import InvalidInput, StepFailed
from worldengine.family import REVISION, ModelSpec, Rollout, StepInput, StepOutput, Work, finish
from worldengine.geometry.cloud import Cloud
from worldengine.geometry.depth.base import DepthSource
from worldengine.geometry.frames import Geometry, StepGeometry
from worldengine.geometry.framing import aim
from worldengine.geometry.keyframes import Fusion, Keyframe, scaled
from worldengine.geometry.queries import walls
from worldengine.geometry.sliding import Route, slide
from worldengine.io import dataset
from worldengine.io.ply import to_ply
from worldengine.io.scene import IntrinsicsSource
from worldengine.io.zip_stream import write_zip
from worldengine.runtime.lazy import Lazy, resolved
from worldengine.settings import MAX_PROMPT_CHARACTERS, Settings

Inspection = tuple[Pixels, tuple[Pixels, ...]]
"""A step's guide, and the history frames that it retrieved."""


@dataclass(frozen=True)
class Step:
    """One run of a generator."""

    number: int
    frames: Pixels
    """`[T, H, W, 3]`, all new: the previous step's last frame is not repeated."""
    poses: Pose
    """`[T, 4, 4]`. To replay the step, give these to `World.follow` with `prompt`."""
    lazy_depth: Depth | Lazy[Depth]
    prompt: str
    timings: dict[str, float]
    """Seconds by stage."""
    geometries: StepGeometry
    blocked: bool = False
    """Whether a surface or the world's edge cut the move short."""

    @property
    def depth(self) -> Depth:
        """Of the last frame. The first reader may wait for it."""
        return resolved(self.lazy_depth)

    def geometry(self, index: int = -1) -> Geometry:
        """A frame's depth, and a mask of its pixels that show what the user gave."""
        return self.lazy_geometry(index)()

    def lazy_geometry(self, index: int) -> Lazy[Geometry]:
        """`geometry`, for another thread to finish."""
        index = range(len(self.frames))[index]
        depth = self.lazy_depth if index == len(self.frames) - 1 else None
        return self.geometries.of(index, self.frames[index], self.poses[index], depth)

    def dataset_files(self, index: int, number: int) -> Lazy[dataset.NamedFiles]:
        """One frame as a dataset's frame `number`. Other threads begin on it at once."""
        frame, geometry = self.frames[index], self.lazy_geometry(index)
        return Lazy(lambda: dataset.frame_files(number, frame, *geometry())).start()


@dataclass(frozen=True)
class WorldSetup:
    """What never changes in a world."""

    spec: ModelSpec
    identity: str
    settings: Settings
    camera: Camera
    depth_source: str
    """Where the photo's depth came from."""
    intrinsics_source: IntrinsicsSource | None = None
    """Release 0.1.0 did not record it."""


@dataclass(frozen=True)
class WorldState:
    """What a step replaces, all at once."""

    number: int
    prompt: str
    pose: Pose
    frame: Pixels
    lazy_depth: Depth | Lazy[Depth]
    """As its source gave it; times `depth_scale` it agrees with the cloud."""
    depth_scale: float | Lazy[float]
    cloud: Cloud
    keyframe: Keyframe | None = None
    """`cloud` is this one's with `frame` fused in. None at the photo, or if the model keeps it."""

    def snapshot(self, header: dict[str, Any]) -> parts.Snapshot:
        """The newest view is stored unfused, so a snapshot does not wait for that."""
        header = header | {
            "number": self.number,
            "prompt": self.prompt,
            "depth_scale": resolved(self.depth_scale),
        }
        if keyframe := self.keyframe:
            scale = resolved(keyframe.depth_scale)
            header["keyframe"] = {"pose": keyframe.pose.tolist(), "depth_scale": scale}
        return {
            "world": json.dumps(header).encode(),
            "view": parts.pack(pose=self.pose, frame=self.frame, depth=resolved(self.lazy_depth)),
            **parts.nest("cloud", (keyframe or self).cloud.snapshot()),
        }

    @classmethod
    def restore(cls, snapshot: Mapping[str, bytes]) -> Self:
        header, view = json.loads(snapshot["world"]), parts.unpack(snapshot["view"])
        pose, frame, depth, scale = (
            view["pose"],
            view["frame"],
            view["depth"],
            header["depth_scale"],
        )
        cloud, keyframe = Cloud.restore(parts.under("cloud", snapshot)), None
        if stored := header.get("keyframe"):
            keyframe = Keyframe(np.array(stored["pose"]), stored["depth_scale"], cloud)
            fusion = Fusion(keyframe, pose, Camera(**header["camera"]))
            cloud = fusion.cloud(frame, depth, scale)
        return cls(header["number"], header["prompt"], pose, frame, depth, scale, cloud, keyframe)


class World(AbstractContextManager["World"]):
    """Made by `Engine.start` or `Engine.restore`. A failed step leaves it as it was.

    A step returns with its frames. Their depth in metres and their fusion into the cloud follow
    on other threads or when they are read, and are at most two keyframes behind.
    """

    def __init__(
        self, setup: WorldSetup, state: WorldState, rollout: Rollout, estimator: DepthSource
    ):
        self.setup = setup
        self.state = state
        self._rollout = rollout
        self.estimator = estimator
        self._guide: Pixels | None = None
        self._history: tuple[Pixels, ...] = ()

    @property
    def pose(self) -> Pose:
        return self.state.pose

    @property
    def frame(self) -> Pixels:
        return self.state.frame

    @property
    def depth(self) -> Depth:
        return scaled(self.state.lazy_depth, self.state.depth_scale)()

    def step(self, action: ActionLike, prompt: str | None = None) -> Step:
        """Take one step. A new `prompt` holds from this step on."""
        route = self.route(action)
        return replace(finish(self.follow(route.poses, prompt)), blocked=route.blocked)

    def act(self, action: ActionLike, prompt: str | None = None) -> Iterator[Step]:
        """Take as many steps as `action` needs, one for each item drawn."""
        return (self.step(one, prompt) for one in self.split(action))

    def split(self, action: ActionLike) -> list[StepAction]:
        """The one-step actions that make up `action`, if it begins now."""
        parsed = parse_action(action)
        aimed = aim(parsed, self.depth, self.setup.camera) if isinstance(parsed, Shot) else parsed
        return split(aimed, self.setup.spec, self.state.number, self.pose)

    def plan(self, action: ActionLike) -> Pose:
        """The next step's poses under a one-step action."""
        return self.route(action).poses

    def route(self, action: ActionLike) -> Route:
        """`plan`, and whether it was cut short. Absolute poses never are."""
        spec = self.setup.spec
        one, *more = self.split(action)
        if more:
            raise InvalidInput(f"This action takes {len(more) + 1} steps; use `act` for it.")
        poses = one.path(self.pose, spec.frames_in(self.state.number + 1), spec)
        heeds_walls = self.setup.settings.collision and isinstance(one, ShotPoses)
        exact = isinstance(one, Poses) and not heeds_walls
        return Route(poses) if exact else self.collide(poses)

    def collide(self, poses: Pose) -> Route:
        """`poses`, slid along the world's edge and, with collision on, along its surfaces."""
        cloud, path_T3 = self.state.cloud, np.vstack([self.pose[:3, 3], poses[:, :3, 3]])
        if not (length_m := np.linalg.norm(np.diff(path_T3, axis=0), axis=1).sum()):
            return Route(poses)
        barriers = [edge] if (edge := self._rollout.edge(cloud, self.pose)) else []
        if self.setup.settings.collision:
            barriers.append(walls(cloud, path_T3[0], length_m))
        return slide(self.pose, poses, barriers)

    def follow(
        self, poses: Pose, prompt: str | None = None, revision: int = REVISION
    ) -> Work[Step]:
        """Take one step along exactly `poses`, pausing wherever other work may run.

        To replay a step that an earlier release made, give that release's `revision`.
        """
        before, pose = self.state, poses[-1].copy()
        prompt = before.prompt if prompt is None else checked_prompt(prompt)
        path = np.concatenate([before.pose[None], poses])
        keyframe = self._keyframe_for(pose, revision)
        fusion = Fusion(keyframe, pose, self.setup.camera)
        if before.keyframe and self._reads_cloud:
            fusion.known.start()
        elif before.keyframe and keyframe is not before.keyframe:
            keyframe.cloud.prefetch()

        number = before.number + 1
        clip = yield from self._rollout.step(
            StepInput(number, prompt, path, before.frame, before.lazy_depth, before.cloud, revision)
        )
        started = perf_counter()
        frame = clip.frames[-1].copy()
        depth = self._depth_of(frame, clip)
        estimated = perf_counter()
        scale = 1.0 if clip.depth is not None or clip.cloud is not None else fusion.scale(depth)
        cloud = clip.cloud or fusion.cloud(frame, depth, scale, revision == 0)
        after = WorldState(
            number, prompt, pose, frame, depth, scale, cloud, None if clip.cloud else keyframe
        )
        fused = perf_counter()
        clip.accept()
        timings = {"depth": estimated - started, "remember": fused - estimated}
        timings["refresh"] = perf_counter() - fused  # a causal model's pass; a GPU only queues it
        self.state, self._guide, self._history = after, clip.guide, clip.history
        if after.keyframe and self._reads_cloud:
            cloud.prefetch()
        estimator = self.estimator if clip.depth is None else None
        geometries = StepGeometry(self.setup.camera, cloud, clip.geometry, estimator, scale)
        timings = clip.timings | timings
        return Step(number, clip.frames, poses, scaled(depth, scale), prompt, timings, geometries)

    def still(self) -> Step:
        """The current frame as a step of its own. In a new world that is the photo."""
        state, depth = self.state, self.depth
        whole = None if state.number else lambda _: (depth, np.ones(depth.shape, bool))
        geometries = StepGeometry(self.setup.camera, state.cloud, whole)
        frames, poses = state.frame[None], state.pose[None]
        return Step(state.number, frames, poses, depth, state.prompt, {}, geometries)

    def write_dataset(self, path: str | PathLike[str], steps: Iterable[Step]) -> None:
        """Write a zip of the current frame and those of `steps`, such as `world.act(...)`."""
        first, camera, fps = self.still(), self.setup.camera, self.setup.spec.fps

        def files() -> Iterator[dataset.NamedFiles]:
            yield starting_points(first.geometries.cloud)
            poses: list[Pose] = []
            for step in chain([first], steps):
                begun = [step.dataset_files(i, len(poses) + i) for i in range(len(step.frames))]
                yield from (made() for made in begun)
                poses += list(step.poses)
            yield from dataset.camera_files(np.array(poses), camera, fps)

        write_zip(Path(path), files())

    def lazy_inspection(self) -> Lazy[Inspection]:
        """The last step's guide (else the cloud from here) and history, for any thread to read."""
        state, camera, guide, history = self.state, self.setup.camera, self._guide, self._history
        if guide is not None:
            return Lazy(lambda: (guide, history))
        return Lazy(lambda: (state.cloud.render(state.pose, camera).on_grey(), history))

    def snapshot(self) -> parts.Snapshot:
        """Everything that `Engine.restore` needs."""
        return self.lazy_snapshot()()

    def lazy_snapshot(self) -> Lazy[parts.Snapshot]:
        """`snapshot` as of now, for another thread to finish."""
        setup, state = self.setup, self.state
        header: dict[str, Any] = {
            "format": parts.FORMAT,
            "model": setup.spec.name,
            "identity": setup.identity,
            "settings": setup.settings.model_dump(),
            "camera": asdict(setup.camera),
            "depth_source": setup.depth_source,
            "intrinsics_source": setup.intrinsics_source,
            "fps": setup.spec.fps,
            "estimator": self.estimator.name,
        }
        rollout = parts.nest("rollout", self._rollout.snapshot())
        return Lazy(lambda: state.snapshot(header) | rollout)

    def close(self) -> None:
        """Give the GPU slot back."""
        self._rollout.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _reads_cloud(self) -> bool:
        """Whether steps depend on the cloud. If they do, every view is a keyframe."""
        settings = self.setup.settings
        return bool(settings.memory or settings.collision or settings.text_on_unseen)

    def _keyframe_for(self, pose: Pose, revision: int) -> Keyframe:
        """The keyframe that the view from `pose` is to be fused into."""
        state = self.state
        if last := state.keyframe:
            if revision > 0 and not self._reads_cloud and last.reaches(pose, self.setup.camera):
                return last
            last.cloud.wait()  # so that a fast generator cannot pile up unfused views
        return Keyframe(state.pose, state.depth_scale, state.cloud)

    def _depth_of(self, frame: Pixels, clip: StepOutput) -> Depth | Lazy[Depth]:
        depth: Depth | Lazy[Depth] | None = clip.depth
        if depth is None:
            depth = self.estimator.estimate(frame, self.setup.camera).lazy_depth
        if not isinstance(depth, Lazy) and not np.isfinite(depth).all():
            raise StepFailed("The step's depth holds NaN. The world is unchanged; try again.")
        return depth


def starting_points(cloud: Cloud) -> dataset.NamedFiles:
    return dataset.point_files(*cloud.real().points(dataset.MAX_POINTS))


def marked_ply(cloud: Cloud) -> bytes:
    """Every point. Those that the user gave come first, and the others are marked as invented."""
    (xyz_N3, rgb_N3), real = cloud.points(), len(cloud.real().points()[0])
    return to_ply(xyz_N3, rgb_N3, np.arange(len(xyz_N3)) >= real)


def checked_prompt(prompt: str) -> str:
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise InvalidInput(f"The prompt is over {MAX_PROMPT_CHARACTERS} characters; shorten it.")
    return prompt
