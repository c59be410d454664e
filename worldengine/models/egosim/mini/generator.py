"""`mini` as a generator: the cloud supplies what was seen, and the network the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from PIL.Image import Resampling
from torch import Tensor

from worldengine.arrays import Depth, Mask, Pixels, Pose
from worldengine.camera import Camera
from worldengine.errors import StepFailed
from worldengine.family import Generator, ModelSpec, Rollout, StepInput, StepOutput, Work
from worldengine.geometry.canvas import lay_over
from worldengine.geometry.cloud import Cloud, Render
from worldengine.geometry.depth.completion import complete
from worldengine.geometry.fusion import Scalar, add_unseen, remember
from worldengine.geometry.patch import Patch
from worldengine.models.egosim.mini.network import CHANNELS, HISTORY, Given, Mini, likeness
from worldengine.models.egosim.mini.pictures import from_picture, shown, to_picture
from worldengine.models.egosim.mini.weights import load_mini
from worldengine.models.egosim.mini.words import SCENERY_SLOTS, tokenise
from worldengine.models.egosim.rays import lens_of
from worldengine.models.wan.sampling import draw_noise
from worldengine.runtime.accelerator import open_accelerator
from worldengine.runtime.context import Runtime
from worldengine.settings import Settings
from worldengine.snapshot import Snapshot, pack, unpack

_ITERATIONS = 2
_PAST_VIEWS = 20
_SAME_VIEW = 0.95  # of `likeness`: 18°, or half a metre
_IMAGINE_LAST_AT = 0.002
_IMAGINE_BETWEEN_AT = 0.1
"""Shares of a frame left unseen. The frames between mostly show what the last one added."""


class InputView(NamedTuple):
    shown_CHW: Tensor
    pose: Pose

    @property
    def thumbnail(self) -> Pixels:
        return _bytes(from_picture(self.shown_CHW)[0])


class Imagined(NamedTuple):
    colour: Pixels
    depth: Depth
    changed: Mask


@dataclass
class MiniGenerator(Generator):
    network: Mini
    identity: str

    def restore(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> "MiniRollout":
        stored = (unpack(snapshot[str(place)]) for place in range(len(snapshot)))
        past = tuple(InputView(torch.tensor(view["shown"]), view["pose"]) for view in stored)
        return MiniRollout(self.network, camera, settings, past)

    def imagine(self, prompt: str, camera: Camera, settings: Settings) -> tuple[Pixels, Depth]:
        rollout = self.restore({}, camera, settings)
        return rollout.imagine([rollout.blank(np.eye(4))], tokenise(prompt), 0)[:2]


@dataclass
class MiniRollout(Rollout):
    network: Mini
    camera: Camera
    settings: Settings
    past: tuple[InputView, ...]
    """The photo, then later views that differ from those kept."""

    def step(self, request: StepInput) -> Work[StepOutput]:
        started, camera, words = perf_counter(), self.camera, tokenise(request.prompt)
        here, *path = request.poses
        cloud = request.cloud
        if not self.settings.memory:
            cloud = Cloud((Patch.cut(request.frame, request.depth, here, camera),))
        current = self._view(request.frame, request.depth, request.depth > 0, here)
        history = self._history(path[-1], request.number)

        frames: list[Pixels] = []
        beneath, depths, guide, thinking = request.frame, [], None, 0.0
        for pose in reversed(path):
            yield
            known = cloud.render(pose, camera)
            acting = not frames and any(words[SCENERY_SLOTS:])
            tolerated = _IMAGINE_BETWEEN_AT if frames else _IMAGINE_LAST_AT
            if acting or np.count_nonzero(known.seen) < known.seen.size * (1 - tolerated):
                view, asked = self._guide(known, pose), perf_counter()
                imagined = self.imagine([view, current, *history], words, request.number)
                thinking += perf_counter() - asked
                frame, depth, cloud = _merged(
                    cloud, known, imagined, acting, pose, camera, request.revision
                )
                guide = view.thumbnail if guide is None else guide
            else:
                frame, depth = known.colour, known.depth
                lay_over(frame, known.canvas.clarity, beneath)
            frames.append(beneath := frame)
            depths.append(depth)
        return StepOutput(
            np.stack(frames[::-1]),
            accept=lambda: self._keep(current),
            depth=complete(depths[0]),
            cloud=cloud if self.settings.memory else None,
            guide=guide,
            history=tuple(view.thumbnail for view in history),
            timings={"denoise": thinking, "render": perf_counter() - started - thinking},
        )

    @torch.inference_mode()
    def imagine(self, views: list[InputView], words: list[int], number: int) -> Imagined:
        """The whole picture at the first view's pose, at full size."""
        device, settings = self.network.roles.device, self.settings
        views = views + [self.blank(views[0].pose)] * (2 + HISTORY - len(views))
        given = Given(
            torch.stack([view.shown_CHW for view in views])[None].to(device),
            _poses(views).to(device),
            lens_of(self.camera)[None].to(device),
            torch.tensor([words], device=device),
        )
        noise = next(draw_noise((1, *views[0].shown_CHW.shape), settings.seed, number, device))
        picture = self.network.sample(
            given, noise, settings.steps or _ITERATIONS, settings.text_on_unseen
        )
        if not picture.isfinite().all():
            raise StepFailed("The model's output holds NaN. The world is unchanged; try again.")
        size = self.camera.width, self.camera.height
        colour_HW3, depth_HW = from_picture(picture[0].cpu())
        return Imagined(
            _resized(_bytes(colour_HW3), size, Resampling.BICUBIC),
            1 / _resized(1 / depth_HW.numpy(), size, Resampling.BILINEAR),
            _resized(picture[0, -1].cpu().numpy(), size, Resampling.BILINEAR) > 0.5,
        )

    def blank(self, pose: Pose) -> InputView:
        return InputView(torch.zeros(CHANNELS, *self.network.config.size[::-1]), pose)

    def snapshot(self) -> Snapshot:
        return {
            str(place): pack(shown=view.shown_CHW.numpy(), pose=view.pose)
            for place, view in enumerate(self.past)
        }

    def close(self) -> None:
        self.past = ()

    def _guide(self, known: Render, pose: Pose) -> InputView:
        if not self.settings.guide:
            return self.blank(pose)
        return self._view(known.colour, known.depth, known.seen, pose)

    def _view(self, colour: Pixels, depth: Depth, seen: Mask, pose: Pose) -> InputView:
        size = self.network.config.size
        colour_HW3 = torch.tensor(_resized(colour, size, Resampling.BOX)) / 255
        depth_HW = torch.tensor(_resized(depth, size, Resampling.NEAREST))
        seen_HW = torch.tensor(_resized(seen * np.uint8(255), size, Resampling.BOX)) > 230
        return InputView(
            shown(to_picture(colour_HW3, depth_HW), seen_HW & (depth_HW > 0)), pose.copy()
        )

    def _history(self, pose: Pose, number: int) -> list[InputView]:
        if self.settings.history == "none" or not self.past:
            return []
        scores = self._likeness(pose)
        if self.settings.history == "random":
            scores = torch.tensor(
                np.random.default_rng([self.settings.seed, number]).random(len(scores))
            )
        return [self.past[place] for place in scores.argsort(descending=True)[:HISTORY]]

    def _keep(self, view: InputView) -> None:
        if not self.past or self._likeness(view.pose).max() < _SAME_VIEW:
            first, *later = *self.past, view
            self.past = first, *later[1 - _PAST_VIEWS :]

    def _likeness(self, pose: Pose) -> Tensor:
        return likeness(torch.tensor(pose)[None].float(), _poses(self.past))[0]


def _merged(
    cloud: Cloud,
    known: Render,
    imagined: Imagined,
    acting: bool,
    pose: Pose,
    camera: Camera,
    revision: int,
) -> tuple[Pixels, Depth, Cloud]:
    """A frame, its depth and the grown cloud. Only an action may overrule what was seen."""
    changed = imagined.changed & known.seen & acting
    new = changed | ~known.seen
    frame, depth = known.colour, np.where(new, imagined.depth, known.depth)
    lay_over(frame, known.trust * ~changed, imagined.colour)
    if changed.any():
        return frame, depth, remember(cloud, frame, depth, pose, camera, known, revision == 0)
    return frame, depth, add_unseen(cloud, frame, depth, pose, camera, new)


def _poses(views: Sequence[InputView]) -> Tensor:
    return torch.tensor(np.array([[view.pose for view in views]]), dtype=torch.float32)


def _resized(array: NDArray[Scalar], size: tuple[int, int], how: Resampling) -> NDArray[Scalar]:
    return np.array(Image.fromarray(array).resize(size, how))


def _bytes(colour_HW3: Tensor) -> Pixels:
    return (colour_HW3 * 255).round().byte().contiguous().numpy()


def load(spec: ModelSpec, runtime: Runtime) -> MiniGenerator:
    assert spec.folder is not None
    network, digest = load_mini(spec.folder)
    return MiniGenerator(network.to(open_accelerator(runtime).device), f"mini-{digest}")
