"""The interface between a world and whatever makes its frames.

Weights are shared and state is passed: a `Generator` serves any number of worlds, and each
world has a `Rollout` of its own.
"""

from collections.abc import Callable
from collections.abc import Generator as Coroutine
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar, runtime_checkable

from worldengine.arrays import Depth, Pixels, Pose
from worldengine.camera import Camera
from worldengine.errors import InvalidInput
from worldengine.models.magicworld.folder import has_history, read_config, weight_files
from worldengine.models.wan import catalogue
from worldengine.runtime.context import Runtime
from worldengine.runtime.files import APACHE, Files
from worldengine.runtime.probe import missing_gpu, too_small
from worldengine.settings import Settings
from worldengine.snapshot import Snapshot

if TYPE_CHECKING:  # importing it starts Numba, which the API and the client do without
    from worldengine.geometry.cloud import Cloud

T = TypeVar("T")

Work = Coroutine[None, None, T]
"""Work that pauses wherever other work may run, then returns a `T`."""


def finish(work: Work[T]) -> T:
    """Run `work` through its pauses."""
    try:
        while True:
            next(work)
    except StopIteration as done:
        result: T = done.value
        return result


@dataclass(frozen=True)
class StepInput:
    """Where a world stands and where it is to go."""

    number: int
    """Of the step to make, from 1."""
    prompt: str
    poses: Pose
    """`[T + 1, 4, 4]`: the current pose, then one for each new frame."""
    frame: Pixels
    """The picture at the current pose."""
    depth: Depth
    """Its depth, complete, as its source gave it: not aligned to the cloud."""
    cloud: "Cloud"


@dataclass(frozen=True)
class StepOutput:
    """What a step made. The rollout is unchanged until `accept` is called."""

    frames: Pixels
    """`[T, H, W, 3]`, without the frame at the current pose."""
    accept: Callable[[], None] = lambda: None
    depth: Depth | None = None
    """Of the last frame, in the cloud's scale, if the generator knows it; else it is estimated."""
    cloud: "Cloud | None" = None
    """The cloud after this step, if the generator keeps it; else the last frame is added."""
    guide: Pixels | None = None
    """The last frame of the guide, for people to look at."""
    history: tuple[Pixels, ...] = ()
    """Thumbnails of the retrieved frames, best first."""
    timings: dict[str, float] = field(default_factory=dict)
    """Seconds by stage."""


class Rollout(Protocol):
    """One world's share of a generator: caches, history, a GPU slot."""

    def step(self, request: StepInput) -> Work[StepOutput]:
        """Make the next frames. Failing or abandoning this leaves the rollout usable."""

    def snapshot(self) -> Snapshot:
        """What `Generator.restore` needs, at any step."""

    def close(self) -> None:
        """Give back what the rollout holds."""


class Generator(Protocol):
    identity: str
    """Names the weights and any approximation; a world resumes only on the same identity."""
    capacity: int
    """How many rollouts fit in memory at once. One more raises `AtCapacity`."""

    def start(self, photo: Pixels, camera: Camera, settings: Settings) -> Rollout: ...

    def restore(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> Rollout: ...


@runtime_checkable
class Imaginer(Protocol):
    """A generator that can also start a world from a prompt alone."""

    def imagine(self, prompt: str, camera: Camera, settings: Settings) -> tuple[Pixels, Depth]: ...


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
    geometry: bool = False
    """Whether the transformer takes the point-cloud video and history."""
    files: Files | None = None
    """The transformer's weights, then its config."""
    folder: Path | None = None
    """Set when the weights come from a local folder."""

    def frames_in(self, step_number: int) -> int:
        """New frames in a step. Step 0 is the photo, so the first is step 1."""
        return self.step_frames[(step_number - 1) % len(self.step_frames)]


PREVIEW = ModelSpec(
    name="preview",
    summary="Your photo in 3D, at once, on any computer. It mirrors what it cannot see.",
    loader="worldengine.models.preview.generator:load",
    step_frames=(4,),
    snapshot_every=16,
    top_speed_mps=4.8,
    top_turn_dps=120.0,
    memory=True,
    uses_prompt=False,
)

MINI = replace(
    PREVIEW,
    name="mini",
    summary="A small model, trained on made-up worlds, imagines what your photo does not show.",
    loader="worldengine.models.egosim.mini.generator:load",
    uses_prompt=True,
)
"""No weights ship, so this is only ever a folder that `worldengine train` wrote."""


def _released(title: str, weights: str, config: str) -> Files:
    return Files(
        title, catalogue.MAGICWORLD_REPOSITORY, (weights, config), catalogue.NON_COMMERCIAL
    )


MAGICWORLD_BASE = ModelSpec(
    name="magicworld-base",
    summary="MagicWorld without geometry or history: it follows the camera, and forgets.",
    loader="worldengine.models.magicworld.chunk:ChunkGenerator.load",
    step_frames=(32,),
    snapshot_every=1,
    licence=catalogue.NON_COMMERCIAL,
    files=_released(
        "MagicWorld-Base", "MagicWorld-Base/*.safetensors", "MagicWorld-Base/config.json"
    ),
)

MAGICWORLD = replace(
    MAGICWORLD_BASE,
    name="magicworld",
    summary="The paper's model, guided by geometry. Two seconds of video at a time; not live.",
    depth_model="depth-pro",
    geometry=True,
    bare=MAGICWORLD_BASE.name,
    files=_released("MagicWorld", "MagicWorld/*.safetensors", "MagicWorld/config.json"),
)

MAGICWORLD_FAST = ModelSpec(
    name="magicworld-fast",
    summary="The real-time model. It imagines the world as you walk.",
    loader="worldengine.models.magicworld.causal:CausalGenerator.load",
    step_frames=(8, 12, 12, 12, 12, 12, 12),
    snapshot_every=7,
    licence=catalogue.NON_COMMERCIAL,
    files=_released("MagicWorld-Fast", "MagicWorld-Fast/*.pt", "MagicWorld-Base/config.json"),
)

WAN_CAMERA = replace(
    MAGICWORLD_BASE,
    name="wan-camera",
    summary="Wan's camera-controlled model, free for commercial use. No geometry or history.",
    licence=APACHE,
    files=Files(
        "Wan2.1-Fun Control-Camera",
        catalogue.WAN_CAMERA_REPOSITORY,
        ("diffusion_pytorch_model*.safetensors", "config.json"),
        APACHE,
    ),
)

MODELS = {
    spec.name: spec for spec in (MAGICWORLD, MAGICWORLD_FAST, MAGICWORLD_BASE, WAN_CAMERA, PREVIEW)
}
GPU_MODELS = MAGICWORLD, MAGICWORLD_FAST, PREVIEW


def resolve(model: str | Path | ModelSpec) -> ModelSpec:
    """The model that a name or a local folder stands for."""
    if isinstance(model, ModelSpec):
        return model
    if model in MODELS:
        return MODELS[str(model)]
    if model and Path(model).expanduser().is_dir():
        folder = Path(model).expanduser().resolve()
        return replace(_kind_of(folder), name=folder.name, folder=folder)
    raise InvalidInput(
        f"There is no model {str(model)!r}. Give a folder, or one of: {', '.join(MODELS)}."
    )


def default_models(device: str | None = None) -> tuple[list[ModelSpec], str]:
    """What this machine serves when none is named, the default first, and why."""
    if reason := missing_gpu(device):
        return [PREVIEW], reason
    if reason := too_small(device, 2):
        return [MAGICWORLD_FAST, PREVIEW], f"{reason}; --model {MAGICWORLD.name} serves the other"
    return list(GPU_MODELS), "a CUDA GPU with room for both large models was found"


def _kind_of(folder: Path) -> ModelSpec:
    """The model that a folder's weights run as."""
    config = read_config(folder / "config.json")
    files = weight_files(folder)
    if named := (MODELS | {MINI.name: MINI}).get(config.get("worldengine", {}).get("model")):
        return named
    if files[0].suffix == ".pt":
        return MAGICWORLD_FAST
    if has_history(files):
        return MAGICWORLD
    # Wan's weights differ from Base's only in value, so unless named so the stricter licence holds.
    return (
        WAN_CAMERA if folder.name == Path(catalogue.WAN_CAMERA_REPOSITORY).name else MAGICWORLD_BASE
    )


Loader = Callable[[ModelSpec, Runtime], Generator]
