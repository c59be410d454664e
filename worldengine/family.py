"""What a model family declares, and how families are found. This module loads no torch.

A package offers models by naming a `Family` in the entry point group `worldengine.families`.
Each `ModelSpec` says what is known before loading, and names a loader that gives a `Generator`.
The generator holds the weights and serves any number of worlds; each world has a `Rollout`.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from collections.abc import Generator as Coroutine
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from worldengine.arrays import Depth, Mask, Pixels, Pose
from worldengine.camera import Camera
from worldengine.errors import (
    CheckpointMismatch,
    InvalidInput,
    ModelUnavailable,
    OutOfMemory,
    StepFailed,
)
from worldengine.geometry.sliding import Barrier
from worldengine.runtime.context import GpuNeeds, Runtime
from worldengine.runtime.files import Files
from worldengine.runtime.lazy import Lazy, resolved
from worldengine.runtime.probe import missing_gpu
from worldengine.runtime.tuning import TuningReport
from worldengine.settings import Options, Settings
from worldengine.snapshot import Snapshot

if TYPE_CHECKING:  # importing it starts Numba, which the API and the client do without
    from worldengine.geometry.cloud import Cloud

FOLDER_FORMAT = 1
"""Of the `worldengine` entry in a model folder's `config.json`."""

REVISION = 1
"""Of the rules by which steps are made. A stored step replays by its own; release 0.1.0's is 0."""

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
    lazy_depth: Depth | Lazy[Depth]
    cloud: "Cloud"
    revision: int = REVISION

    @property
    def depth(self) -> Depth:
        """Of `frame`, complete, as its source gave it: not aligned to the cloud."""
        return resolved(self.lazy_depth)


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
    geometry: Callable[[int], tuple[Depth, Mask]] | None = None
    """Draws frame i's depth, and which of its pixels show what the user gave. For any thread."""
    guide: Pixels | None = None
    """The last frame of the guide, for people to look at."""
    history: tuple[Pixels, ...] = ()
    """Thumbnails of the retrieved frames, best first."""
    timings: dict[str, float] = field(default_factory=dict)
    """Seconds by stage."""


class Rollout(ABC):
    """One world's state in a generator. It makes one step at a time, until it is closed."""

    @abstractmethod
    def step(self, request: StepInput) -> Work[StepOutput]:
        """Make the next frames. Failing or abandoning this leaves the rollout usable."""

    def edge(self, cloud: "Cloud", pose: Pose) -> Barrier | None:
        """Where the world ends for keys and moves from `pose`, if it does."""
        return None

    def snapshot(self) -> Snapshot:
        """What `Generator.restore` needs to go on from here with the same frames."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Give back what the rollout holds, such as GPU memory."""


class Generator(ABC):
    """A loaded model. It lives as long as its engine, and keeps no state of any world."""

    identity: str
    """Names the weights and all else that changes the frames. A world resumes only on the same."""
    capacity = 32
    """How many rollouts fit in memory at once."""
    approximations: frozenset[str] = frozenset()
    """The turbo parts that act on it."""
    tuning: TuningReport | None = None
    """What it found out about the card, if it tunes itself."""
    warm_up_steps = 0
    """Steps to take while loading, so that nothing is compiled while a user waits."""

    @abstractmethod
    def restore(self, snapshot: Snapshot, camera: Camera, settings: Settings) -> Rollout:
        """A rollout from its snapshot, which is empty for a new world."""

    def start(self, photo: Pixels, camera: Camera, settings: Settings) -> Rollout:
        return self.restore({}, camera, settings)

    def imagine(self, prompt: str, camera: Camera, settings: Settings) -> tuple[Pixels, Depth]:
        """A first picture and its depth, from a prompt alone."""
        raise InvalidInput("This model cannot start from a prompt alone; give it a photo.")

    def unread_tokens(self, prompt: str) -> int:
        """How many tokens at the end of a prompt are past what the model reads."""
        return 0


@dataclass(frozen=True)
class ModelSpec:
    """What is known of a model before it loads. A family with weights overrides the methods."""

    name: str
    summary: str
    """For people choosing a model, in plain words."""
    loader: str
    """`module:function` of a `Loader`."""
    step_frames: tuple[int, ...] = (4,)
    """New frames in each step; the pattern repeats."""
    snapshot_every: int = 16
    """Steps between snapshots, which bounds what a restore must replay."""
    width: int = 832
    height: int = 480
    fps: int = 16
    sizes: tuple[tuple[int, int], ...] = ()
    """What a world may choose. `width` and `height`, the default, are always allowed."""
    trained_sizes: tuple[tuple[int, int], ...] = ()
    any_size: bool = False
    any_fps: bool = False
    """Whether a world may choose any even size, and any rate, within the bounds of `io.sizes`."""
    top_speed_mps: float = 4.8
    top_turn_dps: float = 120.0
    settings: tuple[str, ...] = ()
    """The fields of `Settings` that act on this model, besides `seed` and `collision`."""
    memory: bool = False
    """The default of the `memory` setting."""
    uses_prompt: bool = False
    gives_depth: bool = False
    """Whether every step gives its own depth, so that only the photo's is ever estimated."""
    depth_model: str | None = None
    """The estimator that the weights depend on; without one, the best at hand is used."""
    bare: str | None = None
    """The same network, trained without the guide and history."""
    licence: str = ""
    gpu_gb: float = 0
    """The smallest GPU that holds it and one world. With 0 it runs well on a CPU."""
    idle_gpu_gb: float = 0
    """What it keeps on a GPU while another model works."""
    roomy_gpu_gb: float = 0
    """The smallest on which it need not trade speed for memory."""
    host_gb: float = 2
    stand_in: str | None = None
    """A loader of the same networks with seeded weights, for `bench` to time without files."""
    folder: Path | None = None
    """Set when the weights come from a local folder."""

    def frames_in(self, step_number: int) -> int:
        """New frames in a step. Step 0 is the photo, so the first is step 1."""
        return self.step_frames[(step_number - 1) % len(self.step_frames)]

    def seeded(self) -> Self:
        """The model that `stand_in` loads."""
        assert self.stand_in is not None
        return replace(self, loader=self.stand_in)

    @contextmanager
    def first_use(self) -> Iterator[None]:
        """A step that fails while the model loads means that the model is unavailable."""
        try:
            yield
        except OutOfMemory as error:
            raise ModelUnavailable(
                f"{self.name} does not fit in the GPU's free memory. It needs {self.gpu_gb:g} GB: "
                "serve fewer models, or end other programs that use the GPU."
            ) from error
        except StepFailed as error:
            raise ModelUnavailable(f"{self.name} failed its first step. {error}") from error

    def files(self, options: Options) -> list[Files]:
        """What it needs from the hub, apart from a depth network."""
        return []

    def faults(self, runtime: Runtime) -> list[str]:
        """How the files on this machine differ from those expected. Nothing is downloaded."""
        return []

    def was_released_as(self, folder: Path) -> bool:
        """Whether its publisher gave its weights a folder of this name."""
        return False

    def configured(self, entry: Mapping[str, Any]) -> Self:
        """This model as changed by the further fields of a folder's `worldengine` entry."""
        return self


Loader = Callable[[ModelSpec, Runtime], Generator]


@dataclass(frozen=True)
class Family:
    models: tuple[ModelSpec, ...] = ()
    defaults: tuple[ModelSpec, ...] = ()
    """Those of `models` that a machine serves when none is named, as far as they fit."""
    folder_models: tuple[ModelSpec, ...] = ()
    """Models without published weights, which only a folder's config can name."""


@cache
def families() -> tuple[Family, ...]:
    found = sorted(entry_points(group="worldengine.families"), key=lambda entry: entry.name)
    return tuple(entry.load() for entry in found)


def installed_models(with_folder_models: bool = False) -> dict[str, ModelSpec]:
    models: dict[str, ModelSpec] = {}
    for family in families():
        for spec in family.models + family.folder_models * with_folder_models:
            if models.setdefault(spec.name, spec) is not spec:
                raise ModelUnavailable(f"Two installed families offer {spec.name}; remove one.")
    return models


def resolve(model: str | Path | ModelSpec) -> ModelSpec:
    """The model that a name or a local folder stands for."""
    if isinstance(model, ModelSpec):
        return model
    if model in (models := installed_models()):
        return models[str(model)]
    if model and (folder := Path(model).expanduser().resolve()).is_dir():
        return replace(declared_in(folder), name=folder.name, folder=folder)
    raise InvalidInput(
        f"There is no model {str(model)!r}. Give a folder, or one of: {', '.join(models)}."
    )


def default_models(device: str | None = None) -> tuple[list[ModelSpec], str]:
    """What this machine serves when none is named, the default first, and why."""
    offered = [spec for family in families() for spec in family.defaults]
    chosen, reasons = list[ModelSpec](), dict[str, list[str]]()
    # Where not all fit, those with short steps are kept: people can walk them live.
    for spec in sorted(offered, key=lambda spec: max(spec.step_frames)):
        if spec.gpu_gb and (reason := missing_gpu(device, gpu_needs([*chosen, spec]).least_gb)):
            reasons.setdefault(reason, []).append(spec.name)
        else:
            chosen.append(spec)
    why = [f"left out {' and '.join(names)}, since {reason}" for reason, names in reasons.items()]
    ordered = sorted((spec for spec in offered if spec in chosen), key=lambda s: not s.gpu_gb)
    return ordered, "; ".join(why) or "a CUDA GPU with room for all of them was found"


def gpu_needs(specs: Sequence[ModelSpec]) -> GpuNeeds:
    """Models work one at a time, so the peak is that of one while the others are idle."""
    idle_gb = sum(spec.idle_gpu_gb for spec in specs)
    least_gb = max(idle_gb - spec.idle_gpu_gb + spec.gpu_gb for spec in specs)
    roomy_gb = max(idle_gb - spec.idle_gpu_gb + spec.roomy_gpu_gb for spec in specs)
    return GpuNeeds(sum(spec.gpu_gb > 0 for spec in specs) or 1, least_gb, roomy_gb)


def declared_in(folder: Path) -> ModelSpec:
    """The model that a folder's config names or, without that, that was released under its name."""
    path, models = folder / "config.json", installed_models(with_folder_models=True)
    entry = dict(read_config(path).get("worldengine", {}))
    entry.pop("format", None)
    released = next((name for name, spec in models.items() if spec.was_released_as(folder)), None)
    if (name := entry.pop("model", released)) in list(models):
        try:
            return models[name].configured(entry)
        except InvalidInput as error:
            raise CheckpointMismatch(f"{path}: {error}") from None
    if not any(file.is_file() for file in folder.iterdir()):
        raise ModelUnavailable(f"{folder} holds no weights. Give the folder that has the files.")
    said = f"names {name!r}, which is not installed" if name else "does not say which model it is"
    raise CheckpointMismatch(
        f'{folder} {said}. Put "worldengine": {{"model": "NAME"}} in the object in {path}, '
        f"where NAME is one of: {', '.join(models)}."
    )


def read_config(path: Path) -> dict[str, Any]:
    """A `config.json`; empty if there is none."""
    if not path.exists():
        return {}
    try:
        config = json.loads(path.read_bytes())
        newer = config.get("worldengine", {}).get("format", FOLDER_FORMAT) > FOLDER_FORMAT
    except (ValueError, AttributeError, TypeError) as error:
        raise CheckpointMismatch(f"{path} is not a model's config: {error}.") from error
    if newer:
        raise CheckpointMismatch(f"A later release wrote {path}; upgrade worldengine to load it.")
    return dict(config)
