"""What can be chosen: `Settings` for one world, `Options` for the process that runs worlds."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from worldengine.errors import InvalidInput

MAX_PROMPT_CHARACTERS = 4000

Prompt = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]
Side = Annotated[int, Field(ge=16, le=2048, multiple_of=16)]
TurboPart = Literal["fp8", "tiny-vae", "step-cache", "sage-attention"]
GROUP_SIZES = 1, 2, 4, 8


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Settings(Frozen):
    """Fixed for a world's life. The defaults give the released function."""

    seed: int = Field(0, ge=0, lt=2**53, description="Noise is drawn from (seed, step number).")
    steps: int | None = Field(None, ge=1, le=100, description="Denoising iterations in a step.")
    guidance: float | None = Field(None, ge=0, le=30, description="Text guidance scale.")
    shift: float | None = Field(
        None, gt=0, le=100, description="How long the schedule dwells near pure noise."
    )
    guide: bool = Field(True, description="Off is the paper's 'no point cloud' ablation.")
    history: Literal["similar", "random", "none"] = Field(
        "similar", description="How history is retrieved; the others are the paper's ablations."
    )
    history_policy: Literal["code", "paper"] = Field(
        "code", description="Keep 20 whole steps, or 20 latent frames with the photo pinned."
    )
    memory: bool | None = Field(
        None, description="Generate from the remembered cloud. Default: the model's own."
    )
    collision: bool = Field(False, description="Slide along remembered surfaces.")
    text_on_unseen: bool = Field(False, description="Let the prompt act only on unseen patches.")


class LoraFile(Frozen):
    """Also as text: `FILE` or `FILE:SCALE`."""

    path: Path
    scale: float = 1

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: object) -> object:
        if not isinstance(given, str | Path):
            return given
        path, _, scale = str(given).rpartition(":")
        with suppress(ValueError):
            return {"path": path, "scale": float(scale)}
        return {"path": given}

    @field_validator("path")
    @classmethod
    def _existing(cls, path: Path) -> Path:
        if not path.expanduser().is_file():
            raise ValueError(f"There is no file {path}. Give FILE or FILE:SCALE.")
        return path.expanduser().absolute()


class DefaultSetting(Frozen):
    """A value for new worlds that give none. Also as text: `NAME=VALUE` or `MODEL:NAME=VALUE`."""

    model: str | None = None
    name: Literal["steps", "guidance", "shift"]
    value: float

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: object) -> object:
        if not isinstance(given, str):
            return given
        key, equals, value = given.rpartition("=")
        if not equals:
            raise ValueError("Give NAME=VALUE or MODEL:NAME=VALUE, like magicworld:steps=4.")
        model, _, name = key.rpartition(":")
        return {"model": model or None, "name": name, "value": value}

    @model_validator(mode="after")
    def _in_range(self) -> Self:
        validated(Settings, {self.name: self.value})
        return self


class Options(Frozen):
    """Fixed for an engine's life. Each field is also an option of the commands."""

    device: str | None = Field(None, description="A torch device, like cuda:1. Default: a GPU.")
    parallel: int = Field(1, description="So many devices make each step together: 2, 4 or 8.")
    size: tuple[Side, Side] | None = Field(None, description="Frame size, like 832x480.")
    weights: Path | None = Field(None, description="Read weights from this folder, not the hub.")
    depth_model: str | None = Field(
        None, description="depth-pro, depth-anything, relief, layout or a folder."
    )
    eager: bool = Field(False, description="No compilation or CUDA graphs.")
    turbo: frozenset[TurboPart] = Field(
        frozenset(),
        description="Approximations: all, or some of fp8,tiny-vae,step-cache,sage-attention.",
    )
    lora: tuple[LoraFile, ...] = Field(
        (), description="FILE or FILE:SCALE, to merge into the large models. May be repeated."
    )
    default: tuple[DefaultSetting, ...] = Field(
        (),
        description="steps, guidance or shift for new worlds, like steps=4 or magicworld:steps=4. "
        "May be repeated.",
    )
    cache: Path = Field(
        default_factory=lambda: (
            Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "worldengine"
        ),
        description="Keep compiled code, tunings and stock prompts in this folder.",
    )

    @field_validator("parallel")
    @classmethod
    def _count(cls, parallel: int) -> int:
        if parallel not in GROUP_SIZES:
            raise ValueError("Counts that work: 1, 2, 4, 8.")
        return parallel

    def defaults_for(self, model: str, acting: Collection[str]) -> dict[str, Any]:
        """The operator's values for a model on which these settings act."""
        applying = (d for d in self.default if d.model in (None, model) and d.name in acting)
        return {default.name: default.value for default in applying}

    @field_validator("size", mode="before")
    @classmethod
    def _sides(cls, size: object) -> object:
        if not isinstance(size, str):
            return size
        if size.count("x") != 1:
            raise ValueError("Give WIDTHxHEIGHT, like 832x480.")
        return size.split("x")

    @field_validator("lora", "default", mode="before")
    @classmethod
    def _one_or_many(cls, given: object) -> object:
        return [given] * bool(given) if isinstance(given, str | Path) else given

    @field_validator("turbo", mode="before")
    @classmethod
    def _parts(cls, turbo: object) -> object:
        if not isinstance(turbo, str):
            return turbo
        return get_args(TurboPart) if turbo == "all" else turbo.replace(",", " ").split()


Model = TypeVar("Model", bound=BaseModel)


def explain(fault: Mapping[str, Any]) -> str:
    """One of pydantic's errors, in words that a caller can act on."""
    if fault["type"] == "extra_forbidden":
        return "No such field is taken here. Check its spelling, or leave it out."
    if fault["type"] == "missing" and isinstance(fault["loc"][-1], int):
        return "The list has too few numbers."
    return str(fault["msg"]).removeprefix("Value error, ")


def validated(model: type[Model], values: object) -> Model:
    """Build `model`, turning pydantic's report into one `InvalidInput` line."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        message = explain(first)
        raise InvalidInput(f"{where}: {message}" if where else message) from None
