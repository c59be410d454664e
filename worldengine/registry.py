"""The models by name. No other module knows a model's name, and this one loads no torch."""

from dataclasses import dataclass
from pathlib import Path

from worldengine.errors import InvalidInput


@dataclass(frozen=True)
class ModelSpec:
    """What is known of a model before it loads."""

    name: str
    summary: str
    """For people choosing a model, in plain words."""
    loader: str
    """`module:function` of a `generators.base.Loader`."""
    step_frames: tuple[int, ...]
    """New frames in each step; the pattern repeats."""
    snapshot_every: int
    """Steps between snapshots, which bounds what a restore must replay."""
    width: int = 832
    height: int = 480
    fps: int = 16
    top_speed_mps: float = 3.2
    top_turn_dps: float = 20.0
    memory: bool = False
    """Whether worlds generate from the remembered cloud unless told otherwise."""
    uses_prompt: bool = True
    depth_model: str | None = None
    """The estimator that the weights depend on; without one, the best at hand is used."""
    bare: str | None = None
    """The same network, trained without the guide and history."""
    licence: str = ""
    folder: Path | None = None
    """Set when the weights come from a local folder."""

    def frames_in(self, step_number: int) -> int:
        """New frames in a step. Step 0 is the photo, so the first is step 1."""
        return self.step_frames[(step_number - 1) % len(self.step_frames)]


PREVIEW = ModelSpec(
    name="preview",
    summary="Your photo in 3D, at once, on any computer. It mirrors what it cannot see.",
    loader="worldengine.generators.preview:load",
    step_frames=(4,),
    snapshot_every=64,
    top_speed_mps=4.8,
    top_turn_dps=120.0,
    memory=True,
    uses_prompt=False,
)

MODELS = {spec.name: spec for spec in (PREVIEW,)}


def resolve(model: str | Path | ModelSpec) -> ModelSpec:
    """The model that a name or a local folder stands for."""
    if isinstance(model, ModelSpec):
        return model
    if model in MODELS:
        return MODELS[str(model)]
    raise InvalidInput(f"There is no model {str(model)!r}. Choose one of: {', '.join(MODELS)}.")


def default_models() -> tuple[list[ModelSpec], str]:
    """What this machine serves when none is named, the default first, and why."""
    return [PREVIEW], "no CUDA GPU was found"
