"""Teaching `mini` from procedural worlds, which are ray-cast on the training device."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from worldengine.models.egosim.mini.episodes import FIRST_TRAINING_WORLD, PAST, Episodes, film
from worldengine.models.egosim.mini.network import Given, Mini, shifted
from worldengine.models.egosim.mini.weights import save_mini
from worldengine.tools.training.loop import Task
from worldengine.tools.training.recipes import MiniRecipe


class MiniTask(Task):
    def __init__(self, recipe: MiniRecipe):
        super().__init__()
        self.recipe = recipe
        torch.manual_seed(recipe.seed)
        self.network = Mini(recipe.network)

    def forward(self, draw: int, random: torch.Generator) -> Tensor:
        recipe, device = self.recipe, random.device
        uniform = partial(torch.rand, generator=random, device=device)
        first = FIRST_TRAINING_WORLD + draw // recipe.refilm_every * recipe.worlds
        filmed = _filmed(range(first, first + recipe.worlds), recipe.network.size, device)
        episodes = filmed.pick((uniform(recipe.batch) * recipe.worlds).long())
        episodes = _relit(episodes, uniform(recipe.batch, 4))
        given = self._thinned(episodes, uniform)

        clean_BCHW = episodes.target_B5HW.clone()
        seen_B1HW = given.views_BVCHW[:, 0, 4:]
        clean_BCHW[:, 4:] *= seen_B1HW  # only what was seen can be said to change
        # A quarter start from pure noise, as every sample does.
        sigma_B = shifted((uniform(recipe.batch) * 4 / 3).clamp_max(1))
        noise_BCHW = torch.randn(clean_BCHW.shape, generator=random, device=device)
        noisy_BCHW = clean_BCHW.lerp(noise_BCHW, sigma_B[:, None, None, None])
        geometry = self.network.geometry(given)
        predicted = self.network(
            noisy_BCHW, sigma_B, given, geometry, recipe.network.exclusive_text
        )
        # Pixels that the cloud will supply matter only for the seam.
        weight_B1HW = 1 - 0.7 * seen_B1HW + 3 * clean_BCHW[:, 4:]
        loss: Tensor = ((predicted - clean_BCHW).square() * weight_B1HW).mean()
        return loss

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        own = {name.removeprefix("network."): weight for name, weight in weights.items()}
        save_mini(self.recipe.network, own, folder)

    def _thinned(self, episodes: Episodes, uniform: Callable[..., Tensor]) -> Given:
        """Leave out at random what a real walk may lack: a past, a photo, words."""
        batch = self.recipe.batch
        kept_BV = uniform(batch, 1 + PAST) < uniform(batch, 1) * 2
        kept_BV[:, 0] = True
        kept_BV &= uniform(batch, 1) > 0.08
        given = episodes.given(
            kept_BV, uniform(batch) < 0.3, self.recipe.history, self.recipe.guide
        )
        given.words_B3[:, :2] *= uniform(batch, 2) > 0.25
        return given


@lru_cache(maxsize=1)
def _filmed(worlds: range, size: tuple[int, int], device: torch.device) -> Episodes:
    with torch.autocast(device.type, enabled=False):
        return film(worlds, size, device)


def _relit(episodes: Episodes, uniform_B4: Tensor) -> Episodes:
    """Vary exposure and white balance, since photos are darker and less tidy than the worlds."""
    gain_B311 = ((1.1 - 0.7 * uniform_B4[:, :1] ** 3) * (0.92 + 0.16 * uniform_B4[:, 1:]))[
        ..., None, None
    ]
    pictures, target = episodes.pictures_BV4HW.clone(), episodes.target_B5HW.clone()
    pictures[:, :, :3] = ((pictures[:, :, :3] + 1) * gain_B311[:, None] - 1).clamp_max(1)
    target[:, :3] = ((target[:, :3] + 1) * gain_B311 - 1).clamp_max(1)
    return episodes._replace(pictures_BV4HW=pictures, target_B5HW=target)
