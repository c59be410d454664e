"""What `mini` learns from: one step in a procedural world, and the views that came before.

Shapes: B episodes, V views, H rows, W columns. View 0 is the one to imagine, view 1 is the
current frame, and the rest are the past.
"""

from random import Random
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from worldengine.arrays import Pose
from worldengine.camera import Camera, make_pose
from worldengine.models.egosim.mini.network import HISTORY, Given, likeness
from worldengine.models.egosim.mini.pictures import shown, to_picture
from worldengine.models.egosim.mini.words import WORDS
from worldengine.models.egosim.rays import lens_of
from worldengine.procedural import KINDS, SKY_M, Layout, Stage, lay_out
from worldengine.procedural.layouts import PAINTS, UNPAINTED

PAST = 4
FIRST_TRAINING_WORLD = 1_000_000
"""Worlds below this seed are never trained on."""
_GROUP = 32

Retrieval = Literal["similar", "random", "none"]


class Episodes(NamedTuple):
    pictures_BV4HW: Tensor
    """View 0 is as the world stood before the step."""
    target_B5HW: Tensor
    seen_BVHW: Tensor
    """Which pixels of view 0 each later view saw."""
    paint_BHW: Tensor
    poses_BV44: Tensor
    lens_B4: Tensor
    words_B3: Tensor
    """Without the colour, which depends on what the guide leaves unseen."""

    def pick(self, index: Tensor | slice) -> Self:
        return type(self)(*(field[index] for field in self))

    def given(self, kept_BV: Tensor, memory_B: Tensor, history: Retrieval, guide: bool) -> Given:
        """What the network is shown if only the `kept` views exist.

        With `memory` the guide draws on all of them; without, on the current frame alone.
        """
        is_current_V = torch.arange(1 + PAST, device=kept_BV.device) == 0
        guiding_BV = kept_BV & (is_current_V | memory_B[:, None])
        seen_BHW = (self.seen_BVHW & guiding_BV[..., None, None]).any(1)

        rank_BV = likeness(self.poses_BV44[:, 0], self.poses_BV44[:, 2:])
        if history == "random":
            rank_BV = torch.zeros_like(rank_BV)  # the past is in no order
        best_BV = (rank_BV + 100 * kept_BV[:, 1:]).argsort(dim=1, descending=True, stable=True)
        index_BV = F.pad(best_BV[:, :HISTORY] + 2, (1, 0), value=1)
        known_BV = kept_BV.gather(1, index_BV - 1)
        known_BV[:, 1:] &= history != "none"
        # A missing view is blank and stands where the view to imagine does.
        each_B1 = torch.arange(len(index_BV), device=index_BV.device)[:, None]
        index_BV = F.pad(index_BV * known_BV, (1, 0))
        known_BVHW = known_BV[..., None, None].expand(-1, -1, *seen_BHW.shape[1:])
        known_BVHW = torch.cat([seen_BHW[:, None] & guide, known_BVHW], 1)
        return Given(
            shown(self.pictures_BV4HW[each_B1, index_BV], known_BVHW),
            self.poses_BV44[each_B1, index_BV],
            self.lens_B4,
            self._caption(seen_BHW),
        )

    def _caption(self, seen_BHW: Tensor) -> Tensor:
        """The colour word names the paint that covers most of what is new."""
        new_BHW = self.paint_BHW.long().masked_fill(seen_BHW, UNPAINTED)
        area, paint = F.one_hot(new_BHW, UNPAINTED + 1).sum((1, 2))[:, :UNPAINTED].max(1)
        words_B3 = self.words_B3.clone()
        words_B3[:, 1] = (WORDS.index(next(iter(PAINTS))) + paint) * (area > 0)
        return words_B3


def film(worlds: range, size: tuple[int, int], device: torch.device | str = "cpu") -> Episodes:
    """One episode in each of these worlds."""
    # Worlds of one kind go together, so that a room is not padded to a street's size.
    kinds = [worlds[first :: len(KINDS)] for first in range(len(KINDS))]
    groups = [kind[at : at + _GROUP] for kind in kinds for at in range(0, len(kind), _GROUP)]
    parts = [_film_together(group, size, device) for group in groups]
    return Episodes(*map(torch.cat, zip(*parts, strict=True)))


def _film_together(worlds: range, size: tuple[int, int], device: torch.device | str) -> Episodes:
    random = Random(worlds.start)
    camera = Camera.centred(832, 480, random.uniform(400, 750)).resized(*size)
    layouts = [lay_out(seed) for seed in worlds]
    paths, doors, words = zip(*map(_script, layouts), strict=True)
    poses_BV44 = torch.tensor(np.array(paths), dtype=torch.float32, device=device)
    was_open_B, is_open_B = torch.tensor(doors, device=device).unbind(1)
    stage = Stage.of(layouts, device)

    before = [stage.opened(was_open_B).render(camera, pose) for pose in poses_BV44.unbind(1)]
    after = stage.opened(is_open_B).render(camera, poses_BV44[:, 0], supersample=2)
    changed_BHW = (after.depth / before[0].depth).log().abs() > 0.05
    before[0] = before[0]._replace(
        colour=before[0].colour.where(changed_BHW[..., None], after.colour)
    )
    seen = [
        _visible(before[0].depth, poses_BV44[:, 0], view.depth, pose, camera)
        for view, pose in zip(before[1:], poses_BV44.unbind(1)[1:], strict=True)
    ]
    pictures = [to_picture(view.colour, view.depth) for view in before]
    target = [to_picture(after.colour, after.depth), changed_BHW[:, None].float()]
    return Episodes(
        torch.stack(pictures, 1),
        torch.cat(target, 1),
        torch.stack(seen, 1),
        after.paint.byte(),
        poses_BV44,
        lens_of(camera).to(device).expand(len(worlds), -1),
        torch.tensor(words, device=device),
    )


def _script(layout: Layout) -> tuple[list[Pose], tuple[float, float], list[int]]:
    """The poses, how far the door is open before and after, and the words."""
    random = layout.random
    at_door = layout.kind == "room" and random.random() < 0.5

    def somewhere(yaw_deg: float) -> Pose:
        place = random.uniform(-0.8, 0.4), random.uniform(-0.4, 0.3), random.uniform(-1.2, 1.2)
        return make_pose(place, yaw_deg, random.gauss(0, 5))

    yaw_deg = random.gauss(0, 12) if at_door else random.uniform(-180, 180)
    target = somewhere(yaw_deg)
    turn_deg = random.choice((-1, 1)) * random.uniform(0, 10 if at_door else 45)
    stride = random.gauss(0, 0.15), 0, random.uniform(-0.3, 0.6)
    place = target[:3, 3] - target[:3, :3] @ stride
    current = make_pose(place, yaw_deg - turn_deg, random.gauss(0, 5))
    past = [somewhere(yaw_deg + random.uniform(-180, 180)) for _ in range(PAST)]

    was_open, asked = random.random() < 0.2, random.random() < (0.5 if at_door else 0.1)
    words = [WORDS.index(layout.kind), 0, WORDS.index("open") * asked]
    return [target, current, *past], (float(was_open), float(was_open or asked)), words


def _visible(
    depth_BHW: Tensor, pose_B44: Tensor, other_BHW: Tensor, other_B44: Tensor, camera: Camera
) -> Tensor:
    """Which pixels of one view another has in frame and unhidden."""
    T_other_own = torch.linalg.solve(other_B44, pose_B44)[:, None]
    points_BHW3 = torch.from_numpy(camera.rays()).to(depth_BHW) * depth_BHW[..., None]
    points_BHW3 = points_BHW3 @ T_other_own[..., :3, :3].mT + T_other_own[..., None, :3, 3]
    focal, principal = lens_of(camera).to(depth_BHW).chunk(2)
    z_BHW: Tensor = points_BHW3[..., 2]
    grid = (points_BHW3[..., :2] / z_BHW[..., None].clamp_min(1e-3) * focal + principal) * 2 - 1
    # The farthest of the neighbours, lest a slanted surface hide itself.
    farthest = F.max_pool2d(other_BHW[:, None], 3, 1, 1)
    there_BHW = F.grid_sample(farthest, grid, "nearest", align_corners=False)[:, 0]
    return (z_BHW > 0) & ((z_BHW < there_BHW * 1.1) | (there_BHW >= SKY_M))
