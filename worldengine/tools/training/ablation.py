"""Train `mini` with one part left out at a time, and score each on worlds it has never seen."""

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from worldengine.models.egosim.mini.episodes import PAST, Episodes, film
from worldengine.models.egosim.mini.network import Given, Mini
from worldengine.models.egosim.mini.words import WORDS
from worldengine.tools.training.loop import Trainer
from worldengine.tools.training.mini_task import MiniTask
from worldengine.tools.training.recipes import Ablation, MiniRecipe

VARIANTS: dict[str, dict[str, Any]] = {
    "full": {},
    "no point cloud": {"guide": False},
    "no history": {"history": "none"},
    "random history": {"history": "random"},
    "no epipolar attention": {"network": {"epipolar": False}},
    "shared text": {"network": {"exclusive_text": False}},
}
REGIONS = ("all", "in view", "revisited", "new")

Scores = dict[str, float]


def ablate(recipe: Ablation, out: Path) -> Iterator[str]:
    """Add each run's scores to `out/scores.json`, and name it. Runs found there are kept."""
    path = out / "scores.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for seed in range(recipe.seeds):
        for name, changes in VARIANTS.items():
            if str(seed) not in results.setdefault(name, {}):
                network = recipe.network.model_copy(update=changes.get("network"))
                own = recipe.model_copy(
                    update=changes | {"network": network, "seed": recipe.seed + seed}
                )
                results[name][str(seed)] = score(_trained(own), own, recipe.test_worlds)
                path.write_text(json.dumps(results, indent=1))
            yield f"{name}, seed {seed}"


@torch.no_grad()
def score(network: Mini, recipe: MiniRecipe, worlds: int) -> Scores:
    """PSNR by region, and what swapping a word does, for the network's own output.

    As in the MagicWorld paper the guide is drawn from the current frame alone, so what was
    seen earlier can come only from history.
    """
    episodes = _held_out(worlds, network.config.size, network.roles.device)
    kept_BV = episodes.seen_BVHW.new_ones(worlds, 1 + PAST)
    given = episodes.given(kept_BV, ~kept_BV[:, 0], recipe.history, recipe.guide)
    error_BHW = (_mean_picture(network, given) - episodes.target_B5HW[:, :3]).square().mean(1)
    in_view, ever = episodes.seen_BVHW[:, 0], episodes.seen_BVHW.any(1)
    regions = torch.ones_like(ever), in_view, ever & ~in_view, ~ever
    scores = {
        name: float(10 * (4 / error_BHW[region].mean()).log10())
        for name, region in zip(REGIONS, regions, strict=True)
    }
    patch = network.config.patch
    share_BHW = F.interpolate(F.avg_pool2d(in_view[:, None].float(), patch), scale_factor=patch)[
        :, 0
    ]
    for suffix, gated in (("", False), (", gated", True)):
        red, blue = (_mean_picture(network, _saying(given, w), gated) for w in ("red", "blue"))
        moved_BHW = (red - blue).abs().mean(1) * 127.5
        scores[f"prompt on seen{suffix}"] = float(moved_BHW[share_BHW == 1].mean())
        scores[f"prompt on unseen{suffix}"] = float(moved_BHW[share_BHW == 0].mean())
    return scores


def table(out: Path) -> str:
    """Markdown: mean ± standard deviation over seeds."""
    results: dict[str, dict[str, Scores]] = json.loads((out / "scores.json").read_text())
    columns = list(results["full"]["0"])
    rows = [["Variant", *columns], ["---"] * (1 + len(columns))]
    for name, runs in results.items():
        samples = ([run[column] for run in runs.values()] for column in columns)
        rows.append([name, *(f"{mean(x):.2f} ± {stdev(x):.2f}" for x in samples)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _trained(recipe: MiniRecipe) -> Mini:
    task = MiniTask(recipe)
    trainer = Trainer(task, recipe)
    for _ in trainer.run():
        pass
    task.load_state_dict(trainer.averaged())
    return task.network


@lru_cache(maxsize=1)
def _held_out(worlds: int, size: tuple[int, int], device: torch.device) -> Episodes:
    return film(range(worlds), size, device)


def _mean_picture(network: Mini, given: Given, gated: bool = False) -> Tensor:
    noise_BCHW = torch.zeros_like(given.views_BVCHW[:, 0])  # one step does not read it
    return network.sample(given, noise_BCHW, 1, gated)[:, :3].clamp(-1, 1)


def _saying(given: Given, colour: str) -> Given:
    words_B3 = given.words_B3.clone()
    words_B3[:, 1] = WORDS.index(colour)
    return given._replace(words_B3=words_B3)
