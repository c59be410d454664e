"""The two samplers. Each takes its noise as an argument and yields after every iteration."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from worldengine.models.wan.dit import Conditioning, DiT

Velocity = Callable[[Tensor, Tensor], Tensor]
"""From a noisy latent and a timestep `[1]`: noise minus the clean latent, a row for each prompt."""


def _shifted(u: float, shift: float) -> float:
    return shift * u / (1 + (shift - 1) * u)


def chunk_sigmas(iterations: int, shift: float) -> list[float]:
    """With the final 0. The lower end is shifted twice, as in the released scripts."""
    levels = np.linspace(1, _shifted(0.001, shift), iterations).tolist()
    return [*(_shifted(u, shift) for u in levels), 0.0]


def causal_sigmas(iterations: int, shift: float) -> list[float]:
    return [_shifted(1 - done / iterations, shift) for done in range(iterations)]


def draw_noise(
    shape: tuple[int, ...], seed: int, step: int, device: torch.device
) -> Iterator[Tensor]:
    """One step's noise, draw after draw: the same on every device."""
    generator = np.random.default_rng([seed, step])
    while True:
        noise = torch.from_numpy(generator.standard_normal(shape, np.float32))
        yield noise.to(device, non_blocking=True)


def sample_guided(
    velocity: Velocity, noise: Tensor, sigmas: list[float], guidance: float
) -> Iterator[Tensor]:
    """Euler steps. A second row of the velocity is the negative prompt's."""
    x = noise
    for sigma, next_sigma in pairwise(sigmas):
        v = velocity(x, x.new_full((1,), 1000 * sigma))
        if len(v) > 1:
            v = v[1:] + guidance * (v[:1] - v[1:])
        x = x + (next_sigma - sigma) * v
        yield x


def sample_distilled(
    velocity: Velocity,
    noises: Iterable[Tensor],
    sigmas: list[float],
    adjust: Callable[[Tensor], Tensor] | None = None,
) -> Iterator[Tensor]:
    """Estimate the clean latent, `adjust` it, add fresh noise, and again."""
    noises = iter(noises)
    x = next(noises)
    for sigma, next_sigma in pairwise([*sigmas, 0.0]):
        clean = x - sigma * velocity(x, x.new_full((1,), 1000 * sigma))
        if next_sigma:
            x = (1 - next_sigma) * (adjust(clean) if adjust else clean) + next_sigma * next(noises)
        yield clean


class StepCache:
    """An approximation: on most later iterations, add the blocks' last effect in their place.

    The schedule is fixed, so the time that it saves does not depend on the weights.
    """

    def __init__(self, dit: DiT, given: Conditioning, iterations: int):
        self._dit, self._given = dit, given
        self._runs = (done < 4 or (iterations - 1 - done) % 3 == 0 for done in range(iterations))
        self._effect_BLD = torch.empty(0)

    def __call__(self, x: Tensor, timestep: Tensor) -> Tensor:
        dit, given = self._dit, self._given
        time_BD, time_B6D = dit.embed_time(timestep)
        tokens_BLD = dit.embed(x, given)
        video_BLD = tokens_BLD[:, : given.camera_BLD.shape[1]]
        if next(self._runs):
            self._effect_BLD = dit.transform(tokens_BLD, time_B6D, given) - video_BLD
        return dit.unembed(video_BLD + self._effect_BLD, time_BD, x.shape)
