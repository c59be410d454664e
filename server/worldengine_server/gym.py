"""A world on a server as a Gymnasium environment. Needs the `gym` extra.

env = gymnasium.make("worldengine_server.gym:Walk-v0", photo="photo.jpg")
"""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.error import InvalidAction, ResetNeeded

from worldengine.actions import Action, Move, parse_action
from worldengine.arrays import Pixels, Pose
from worldengine.errors import InvalidInput, ModelUnavailable
from worldengine.io.photo import File
from worldengine.io.sizes import choose_fps, choose_size
from worldengine_server.client import Client, Session
from worldengine_server.errors import LimitReached
from worldengine_server.schemas import ActResult, ModelInfo, SessionView

Info = dict[str, Any]


class WalkEnv(gymnasium.Env[Pixels, Any]):
    """One episode is one session, and one step is one step of the model.

    With `keys`, action `i` holds `keys[i]`. With `keys=None`, an action is five numbers from -1
    to 1: right, down, forward, yaw and pitch, as shares of the model's top speeds.
    Further keywords go to `Client.create`, as do the `options` of `reset`.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012  (Gymnasium's own form)

    def __init__(
        self,
        photo: File | Pixels,
        url: str = "http://localhost:8000",
        api_key: str | None = None,
        *,
        model: str | None = None,
        keys: Sequence[str] | None = ("", "w", "s", "a", "d", "q", "e"),
        reward: Callable[[Pixels, Pose], float] = lambda frame, pose: 0.0,
        render_mode: str | None = None,
        **create: Any,
    ) -> None:
        if "seed" in create:
            raise InvalidInput("Give the seed to `reset`.")
        self._keys = [parse_action(held) for held in keys or ()]
        self.client = Client(url, api_key)
        self.model = _chosen(self.client.models(), model)
        self.session: Session | None = None
        self.render_mode = render_mode
        self.action_space = spaces.Discrete(len(keys)) if keys else spaces.Box(-1, 1, (5,))
        self._create = {"photo": photo, "model": self.model.name, **create}
        self._reward = reward
        self._fps = choose_fps(self.model, create.get("fps"))
        self.metadata = self.metadata | {"render_fps": self._fps / self._frames_in(1)}
        size = choose_size(self.model, create.get("size"))
        if callable(size):  # the server settles `auto`, and every episode keeps that size
            with self.client.create(**self._create) as session:
                size = self._create["size"] = (view := session.view()).width, view.height
        self.observation_space = spaces.Box(0, 255, (size[1], size[0], 3), np.uint8)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Pixels, Info]:
        """`seed` is the world's own, so the same one gives the same world through any interface."""
        super().reset(seed=seed)
        self._end()
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        self.session = self.client.create(**self._create | (options or {}), seed=seed)
        view = self.session.view()
        self._intrinsics = view.intrinsics
        return self._observe(self.session, view)

    def step(self, action: Any) -> tuple[Pixels, float, bool, bool, Info]:
        """A world has no end, but the server's limit on a session's length truncates it."""
        if self.session is None:
            raise ResetNeeded("Call reset before step.")
        try:
            at = self.session.act(self._action(action))
        except LimitReached:
            frame, info = self._observe(self.session, self.session.view())
            return frame, 0.0, False, True, info
        frame, info = self._observe(self.session, at)
        return frame, float(self._reward(frame, info["pose"])), False, False, info

    def render(self) -> Any:
        return self._frame.copy() if self.render_mode else None

    def close(self) -> None:
        self._end()
        self.client.close()

    def _end(self) -> None:
        if self.session:
            self.session.delete()
            self.session = None

    def _observe(self, session: Session, at: ActResult | SessionView) -> tuple[Pixels, Info]:
        self._frame, self._steps = session.frame(at), at.step
        return self._frame.copy(), {
            "pose": np.array(at.pose),
            "step": at.step,
            "depth": session.depth(at),
            "intrinsics": np.array(self._intrinsics),
            "blocked": isinstance(at, ActResult) and at.blocked,
        }

    def _action(self, action: Any) -> Action:
        if self._keys:
            if action not in self.action_space:
                raise InvalidAction(f"{action!r} is not in {self.action_space}.")
            return self._keys[int(action)]
        if np.shape(action) != (5,) or not np.isfinite(action).all():
            raise InvalidAction(f"{action!r} is not five finite numbers.")
        shares = np.clip(action, -1, 1) * self._frames_in(self._steps + 1) / self._fps
        return Move(
            move=(shares[:3] * self.model.top_speed_mps).tolist(),
            turn=(shares[3:] * self.model.top_turn_dps).tolist(),
        )

    def _frames_in(self, step: int) -> int:
        return self.model.step_frames[(step - 1) % len(self.model.step_frames)]


def _chosen(models: list[ModelInfo], name: str | None) -> ModelInfo:
    for model in models:
        if name in (None, model.name):
            return model
    if not models:
        raise ModelUnavailable("The server has no worker yet. Wait for /readyz.")
    raise InvalidInput(f"There is no model {name!r}, only {', '.join(m.name for m in models)}.")


gymnasium.register("Walk-v0", f"{__name__}:WalkEnv")
