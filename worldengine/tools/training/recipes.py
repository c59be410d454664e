"""What can be trained, and with which numbers."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from worldengine import models
from worldengine.errors import InvalidInput
from worldengine.models.egosim.mini.episodes import Retrieval
from worldengine.models.egosim.mini.network import MiniConfig
from worldengine.settings import Frozen, Side, validated


class Schedule(Frozen):
    steps: int = Field(ge=1)
    batch: int = Field(ge=1, description="Samples in one pass of one process.")
    accumulate: int = Field(1, ge=1, description="Passes in one step.")
    learning_rate: float = Field(gt=0)
    warmup: int = Field(100, ge=1)
    decay: bool = Field(False, description="Let the rate fall to zero at the last step.")
    weight_decay: float = Field(0.03, ge=0)
    ema: float = Field(0.999, ge=0, lt=1, description="The saved weights are this moving average.")
    seed: int = Field(0, ge=0, lt=2**32)
    save_every: int = Field(1000, ge=1)
    minutes: float | None = Field(None, gt=0, description="Save and stop after this long.")
    videos: bool = Field(True, description="Film a short walk at every save.")

    def rate_at(self, step: int) -> float:
        remaining = 1 - step / self.steps if self.decay else 1
        return self.learning_rate * min((step + 1) / self.warmup, remaining)


class MiniRecipe(Schedule):
    network: MiniConfig = MiniConfig()
    worlds: int = Field(2048, ge=3, description="Filmed at a time.")
    refilm_every: int = Field(400, ge=1, description="Batches drawn before new worlds are filmed.")
    guide: bool = True
    history: Retrieval = "similar"


class Ablation(MiniRecipe):
    seeds: int = Field(3, ge=2)
    test_worlds: int = Field(240, ge=3, le=10_000)


class FineTuneRecipe(Schedule):
    base: str = Field(description="A model's name or folder.")
    size: tuple[Side, Side] = (832, 480)
    frames: int = Field(33, ge=5)
    full: bool = Field(False, description="Train every weight.")
    geometry: bool = Field(False, description="Add the guide and history to a base without them.")
    lora_rank: int = Field(0, ge=0)
    epipolar_width: int = Field(0, ge=0, multiple_of=32)
    epipolar_every: int = Field(3, ge=1, description="One epipolar layer to this many blocks.")

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.frames % 4 != 1:
            raise ValueError("frames must be one more than a multiple of 4, like 33.")
        if not (self.full or self.lora_rank or self.epipolar_width):
            raise ValueError("Nothing would be trained. Set full, lora_rank or epipolar_width.")
        if self.full and self.lora_rank:
            raise ValueError("Set either full or lora_rank.")
        if self.geometry and not self.full:
            raise ValueError("The inputs that geometry adds are trained only with full=true.")
        return self


Recipe = MiniRecipe | FineTuneRecipe


def recipes() -> dict[str, Recipe]:
    """Those in each family's `recipes.toml`."""
    found: dict[str, Recipe] = {}
    for path in sorted(Path(models.__file__).parent.glob("*/recipes.toml")):
        for name, fields in tomllib.loads(path.read_text()).items():
            kind = (
                FineTuneRecipe
                if "base" in fields
                else Ablation
                if "seeds" in fields
                else MiniRecipe
            )
            found[name] = kind(**fields)
    return found


def choose(name: str, changes: Iterable[str] = ()) -> Recipe:
    """A recipe, with changes like `steps=100` or `network.dim=64`."""
    if name not in (known := recipes()):
        raise InvalidInput(f"There is no recipe {name!r}. Choose one of: {', '.join(known)}.")
    fields: dict[str, Any] = known[name].model_dump()
    for change in changes:
        key, _, value = change.partition("=")
        group, _, inner = key.partition(".")
        if inner and isinstance(fields.get(group), dict):
            fields[group][inner] = value
        else:
            fields[key] = value.split("x") if key == "size" else value or None
    recipe: Recipe = validated(type(known[name]), fields)
    return recipe
