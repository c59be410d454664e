"""A batched ray caster. Suffixes: B worlds, R rays, N solids, H rows, W columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from worldengine.camera import Camera
from worldengine.procedural.layouts import EYE_M, UNPAINTED, Layout, Solid
from worldengine.procedural.materials import Material, fractal_noise, surface

SKY_M = 1000.0
"""The depth given to the sky."""

_BURIED = Solid((0, 50, 0), (1, 1, 1), (0, 0, 0), Material.PLAIN, UNPAINTED)
_MISS = 1e9


class View(NamedTuple):
    colour: Tensor
    """`[B, H, W, 3]` in 0..1."""
    depth: Tensor
    """`[B, H, W]`: exact, at the pixel's centre."""
    paint: Tensor
    """`[B, H, W]`: see `Solid.paint`."""


@dataclass(frozen=True)
class Stage:
    """Several layouts as tensors on one device."""

    solids: Tensor
    """`[B, N, 12]`: the fields of `Solid`, boxes first."""
    boxes: int
    light: Tensor
    """`[B, 1, 10]`: sun, zenith, horizon, and 1 if the sun casts shadows."""

    @classmethod
    def of(cls, layouts: Sequence[Layout], device: torch.device | str = "cpu") -> Self:
        boxes = max(len(layout.boxes) for layout in layouts)
        balls = max(len(layout.balls) for layout in layouts)

        def rows(solids: list[Solid], count: int) -> list[tuple[float, ...]]:
            padded = solids + [_BURIED] * (count - len(solids))
            return [(*s.centre, *s.half, *s.colour, s.material, s.paint, s.slide) for s in padded]

        solids = [rows(one.boxes, boxes) + rows(one.balls, balls) for one in layouts]
        light = [[(*one.sun, *one.zenith, *one.horizon, one.kind != "room")] for one in layouts]
        return cls(torch.tensor(solids, device=device), boxes, torch.tensor(light, device=device))

    def opened(self, share_B: Tensor) -> Self:
        """The same worlds with their doors slid open by `share`."""
        solids = self.solids.clone()
        solids[..., 0] += solids[..., 11] * share_B[:, None]
        return replace(self, solids=solids)

    def render(self, camera: Camera, poses_B44: Tensor, supersample: int = 1) -> View:
        """One view of each world. Colour is the mean of `supersample`² rays."""
        if supersample > 1:
            fine = camera.resized(camera.width * supersample, camera.height * supersample)
            colour = self.render(fine, poses_B44).colour
            colour = colour.unflatten(2, (-1, supersample)).unflatten(1, (-1, supersample))
            return self.render(camera, poses_B44)._replace(colour=colour.mean((2, 4)))
        device = poses_B44.device
        axes_B33, eye_B13 = poses_B44[:, :3, :3].mT, poses_B44[:, None, :3, 3]
        rays_BR3 = torch.from_numpy(camera.rays()).to(device).view(-1, 3) @ axes_B33
        pitch_B23 = axes_B33[:, :2] / poses_B44.new_tensor([[camera.fx], [camera.fy]])
        # A CPU wants each pass to stay in its cache, a GPU wants few launches.
        at_once = max((2**13 if device.type == "cpu" else 2**21) // len(poses_B44), 1)
        parts = [self._trace(eye_B13, rays, pitch_B23) for rays in rays_BR3.split(at_once, 1)]
        size = camera.height, camera.width
        return View(*(torch.cat(part, 1).unflatten(1, size) for part in zip(*parts, strict=True)))

    def _trace(self, eye_B13: Tensor, rays_BR3: Tensor, pitch_B23: Tensor) -> View:
        sun, zenith, horizon, outdoors = self.light.split([3, 3, 3, 1], -1)
        depth, index = self._distances(eye_B13, rays_BR3).min(1)
        depth, is_ball = depth[..., None].clamp_max(SKY_M), index[..., None] >= self.boxes
        solid = self.solids.gather(1, index[..., None].expand(-1, -1, 12))
        centre, half, colour, material, paint, _ = solid.split([3, 3, 3, 1, 1, 1], -1)

        point = eye_B13 + rays_BR3 * depth
        offset = point - centre
        face = (offset.abs() - half).argmax(-1, keepdim=True)
        flat = torch.zeros_like(offset).scatter_(-1, face, 1) * offset.sign()
        normal = torch.where(is_ball, normalize(offset / half**2, dim=-1), flat)

        facing = _dot(normal, rays_BR3).clamp_max(-1e-3)
        footprint = depth * sum(
            (pitch - rays_BR3 * _dot(normal, pitch) / facing).abs()
            for pitch in pitch_B23.split(1, 1)
        )
        face = normal.abs().argmax(-1)
        across_up = face.new_tensor([[2, 1], [0, 2], [0, 1]])[face]
        uv = (half - offset).gather(-1, across_up)
        colour = surface(material[..., 0].long(), colour, uv, footprint.gather(-1, across_up))

        shadowed = self._distances(point + normal * 0.02, sun).amin(1)[..., None] < _MISS
        direct = _dot(normal, sun).clamp_min(0) * torch.where(outdoors > 0, ~shadowed, 0.5)
        down, height = normal[..., 1:2], (EYE_M - point[..., 1:2]).clamp_min(0)
        skirting = (-1.5 * height).exp() * (1 - down.abs())
        ambient = 0.92 - (0.14 + 0.1 * down) * outdoors - 0.15 * skirting
        cool, warm = point.new_tensor([[0.95, 0.97, 1.03], [0.48, 0.42, 0.28]])
        colour = colour * (ambient * cool + direct * warm)
        colour = horizon.lerp(colour, (-(point - eye_B13).norm(dim=-1, keepdim=True) / 320).exp())

        is_sky = depth >= SKY_M
        sky = _sky(rays_BR3, pitch_B23[:, :1].norm(dim=-1, keepdim=True), sun, zenith, horizon)
        return View(
            torch.where(is_sky, sky, colour).clamp(0, 1),
            depth[..., 0],
            torch.where(is_sky, UNPAINTED, paint)[..., 0].long(),
        )

    def _distances(self, starts_BR3: Tensor, rays_BR3: Tensor) -> Tensor:
        """`[B, N, R]`, in ray lengths. Either argument may hold one ray for all."""
        starts, rays = (x.permute(2, 0, 1)[:, :, None].contiguous() for x in (starts_BR3, rays_BR3))
        boxes, balls = self.solids.permute(2, 0, 1)[..., None].tensor_split([self.boxes], 2)

        inverse = 1 / torch.where(rays.abs() < 1e-9, 1e-9, rays)
        middle, reach = (boxes[:3] - starts) * inverse, boxes[3:6] * inverse.abs()
        enter, leave = (middle - reach).amax(0), (middle + reach).amin(0)
        to_boxes = torch.where((enter <= leave) & (enter > 0), enter, _MISS)

        towards, rays = (balls[:3] - starts) / balls[3:6], rays / balls[3:6]
        a, b, c = (rays * rays).sum(0), (towards * rays).sum(0), (towards * towards).sum(0) - 1
        discriminant = b * b - a * c
        enter = (b - discriminant.abs().sqrt()) / a
        return torch.cat([to_boxes, torch.where((discriminant > 0) & (enter > 0), enter, _MISS)], 1)


def _sky(rays_BR3: Tensor, pitch: Tensor, sun: Tensor, zenith: Tensor, horizon: Tensor) -> Tensor:
    direction = normalize(rays_BR3, dim=-1)
    rise = (-direction[..., 1:2]).clamp_min(0)
    overhead = direction[..., ::2] / (rise + 0.2) * 1.2 + sun[..., ::2] * 50
    cloud = (fractal_noise(overhead, pitch * 2 / (rise + 0.2) ** 2) * 4 - 0.1).clamp(0, 0.9)
    return horizon.lerp(zenith, rise**0.6).lerp(
        rise.new_tensor(0.97), cloud * (rise * 6).clamp_max(1)
    )


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)
