"""The library's front door: load models once, then start and restore any number of worlds."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
from safetensors import SafetensorError

from worldengine import snapshot as parts
from worldengine.camera import Camera
from worldengine.errors import (
    CheckpointMismatch,
    InvalidInput,
    UnreadableSnapshot,
)
from worldengine.family import (
    Generator,
    Loader,
    ModelSpec,
    Work,
    default_models,
    finish,
    gpu_needs,
    resolve,
)
from worldengine.geometry.depth.base import DepthSource
from worldengine.geometry.depth.sources import depth_files, open_depth_source, same_source
from worldengine.io.equirectangular import Projection
from worldengine.io.first_cloud import first_cloud
from worldengine.io.inputs import open_input
from worldengine.io.photo import File, Source
from worldengine.io.scene import Intrinsics, Scene, open_scene
from worldengine.io.sizes import SizeLike, choose_fps, choose_size, fitted
from worldengine.runtime.context import OnLoss, Progress, Runtime
from worldengine.runtime.files import Files
from worldengine.runtime.hub import fetch
from worldengine.runtime.parallel.devices import check_group
from worldengine.runtime.probe import require_gpu
from worldengine.runtime.progress import reporting
from worldengine.samples import SAMPLES
from worldengine.settings import Options, Settings, validated
from worldengine.world import World, WorldSetup, WorldState, checked_prompt

log = logging.getLogger(__name__)

ModelLike = str | Path | ModelSpec


@dataclass(frozen=True)
class LoadedModel:
    spec: ModelSpec
    generator: Generator
    runtime: Runtime
    defaults: Settings
    """The settings of a new world that gives none."""

    @property
    def estimator(self) -> DepthSource:
        """For new worlds. It changes when a depth network's download succeeds at last."""
        return open_depth_source(self.spec.depth_model, self.runtime)

    def warnings(self, settings: Settings, prompt: str) -> tuple[str, ...]:
        """A sentence for each setting, and for any part of the prompt, that has no effect."""
        name, acting = self.spec.name, {"seed", "collision", *self.spec.settings}
        changed = [key for key, value in settings if value != getattr(self.defaults, key)]
        said = [f"The setting {k} has no effect on {name}." for k in changed if k not in acting]
        if prompt and not self.spec.uses_prompt:
            said.append(f"The prompt has no effect on {name}.")
        elif unread := self.generator.unread_tokens(prompt):
            said.append(f"The prompt is too long for {name}: its last {unread} tokens are unread.")
        return tuple(said)

    def spec_for(self, camera: Camera, fps: int | None) -> ModelSpec:
        """The model as one world has it."""
        spec = self.spec
        return replace(spec, width=camera.width, height=camera.height, fps=fps or spec.fps)

    def start(self, scene: Scene, prompt: str, settings: Settings, fps: int | None = None) -> World:
        estimator = self.estimator
        first = first_cloud(scene, estimator, frame_alone=not self.spec.gives_depth)
        camera, source = first.camera, "given" if scene.has_depth else estimator.name
        lens = scene.intrinsics_source if camera == scene.camera else "estimated"
        spec = self.spec_for(camera, fps)
        return World(
            WorldSetup(spec, self.generator.identity, settings, camera, source, lens),
            WorldState(0, prompt, np.eye(4), scene.image, first.depth, 1.0, first.cloud),
            self.generator.start(scene.image, camera, settings),
            estimator,
        )

    def warm_up(self, steps: int, advance: Callable[[], None] = lambda: None) -> Work[None]:
        """Take steps in a throwaway world, so that no user pays for what happens only once."""
        spec = self.spec
        scene = open_scene(SAMPLES["trail"].image, (spec.width, spec.height))
        with (
            spec.first_use(),
            self.start(scene, "", self.defaults.model_copy(update={"steps": 2})) as world,
        ):
            for _ in range(steps):
                yield from world.follow(world.plan("wd"))
                advance()


class Engine(AbstractContextManager["Engine"]):
    """`Engine("preview")`. Keywords are the fields of `settings.Options`.

    The first model is the default. Each loads on first use, or when `load` is called, which
    may be on another thread than the one that steps worlds. With `parallel`, the first large
    model to load starts processes, which end with `close`, with the engine or with the program.
    """

    def __init__(
        self,
        *models: ModelLike,
        progress: Progress | None = None,
        on_loss: OnLoss | None = None,
        **options: Any,
    ):
        chosen = validated(Options, options)
        check_group(chosen)
        specs = [resolve(model) for model in models] or default_models(chosen.device)[0]
        self.runtime = Runtime(chosen, progress, gpu_needs(specs), on_loss)
        if size := chosen.size:
            specs = [replace(spec, width=size[0], height=size[1]) for spec in specs]
        self.specs = {spec.name: spec for spec in specs}
        if len(self.specs) < len(specs):
            raise InvalidInput("Two of the models have the same name; give each once.")
        for default in chosen.default:
            named = default.model and (self.specs.get(default.model) or resolve(default.model))
            if named and default.name not in named.settings:
                raise InvalidInput(f"{named.name} has no setting {default.name}; leave it out.")

    def close(self) -> None:
        """End the processes of the engine's group, if it has one."""
        self.runtime.closing.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def spec(self, model: str | None = None) -> ModelSpec:
        if model is None:
            return next(iter(self.specs.values()))
        if model not in self.specs:
            raise InvalidInput(f"This engine has no {model!r}, only {', '.join(self.specs)}.")
        return self.specs[model]

    def settings(self, model: str | None = None, **given: Any) -> Settings:
        """A new world's settings: those given, else the operator's defaults, else the model's."""
        spec, chosen = self.spec(model), validated(Settings, given)
        defaults = self.runtime.options.defaults_for(spec.name, spec.settings)
        return Settings(**{"memory": spec.memory} | defaults | chosen.model_dump(exclude_none=True))

    def download(self) -> dict[Files, Path]:
        """Fetch what the models need and this machine lacks. Gives the folder of each part."""
        return {
            files: fetch(files, self.runtime, spec.folder)
            for spec in self.specs.values()
            for files in (
                *spec.files(self.runtime.options),
                depth_files(spec.depth_model, self.runtime),
            )
            if files
        }

    def fetch(self, model: str | None = None) -> None:
        """The part of `load` that needs the hub. It first refuses a model that cannot run here."""
        spec, runtime, options = self.spec(model), self.runtime, self.runtime.options
        if spec.gpu_gb:  # how much it needs at another size is not known
            require_gpu(spec.name, options.device, 0 if options.size else spec.gpu_gb)
            from worldengine.runtime.accelerator import open_accelerator

            open_accelerator(runtime)
        for files in spec.files(options):
            fetch(files, runtime, spec.folder)
        open_depth_source(spec.depth_model, runtime)

    def load(self, model: str | None = None) -> LoadedModel:
        """Load, tune and compile a model, or raise `ModelUnavailable` with the cause."""
        spec = self.spec(model)

        def build() -> LoadedModel:
            self.fetch(model)
            loader: Loader = resolve_name(spec.loader)
            with spec.first_use():
                generator = loader(spec, self.runtime)
            loaded = LoadedModel(spec, generator, self.runtime, self.settings(model))
            if steps := generator.warm_up_steps:
                # With guidance there are two branches and without it one, so the shapes differ.
                scales = (2, 1) if "guidance" in spec.settings else (None,)
                total = steps * len(scales)
                with reporting(self.runtime.progress, f"Compiling {spec.name}", total) as advance:
                    for scale in scales:
                        defaults = loaded.defaults.model_copy(update={"guidance": scale})
                        finish(replace(loaded, defaults=defaults).warm_up(steps, advance))
            return loaded

        return self.runtime.shared(("model", spec.name), build)

    def start(
        self,
        photo: Source | Scene | None = None,
        *,
        model: str | None = None,
        prompt: str = "",
        size: SizeLike | None = None,
        fps: int | None = None,
        depth: Source | None = None,
        depth_scale: float | None = None,
        intrinsics: Intrinsics | None = None,
        projection: Projection | None = None,
        clip: File | None = None,
        **settings: Any,
    ) -> World:
        """Start a world from a photo, a posed `clip` or, where the model can, `prompt` alone.

        Further keywords are the fields of `settings.Settings`.
        """
        spec, chosen = self.spec(model), self.settings(model, **settings)
        prompt = checked_prompt(prompt)
        choice, fps = choose_size(spec, size), choose_fps(spec, fps)
        if not isinstance(photo, Scene):
            photo = open_input(
                photo,
                choice,
                depth=depth,
                depth_scale=depth_scale,
                intrinsics=intrinsics,
                projection=projection,
                clip=clip,
            )
        if photo is None:
            camera = Camera.centred(*fitted(choice, None))
            image, depth_HW = self.load(model).generator.imagine(prompt, camera, chosen)
            photo = Scene(image, camera, calibrated=False, depth=depth_HW)
        loaded = self.load(model)
        for warning in loaded.warnings(chosen, prompt):
            log.warning("%s", warning)
        return loaded.start(photo, prompt, chosen, fps)

    def restore(self, snapshot: Mapping[str, bytes]) -> World:
        """Resume a world from `World.snapshot`, in any process that has the same weights."""
        try:
            header = json.loads(snapshot["world"])
            if header["format"] != parts.FORMAT:
                raise UnreadableSnapshot(
                    f"The snapshot has format {header['format']}; upgrade worldengine to open it."
                )
            state = WorldState.restore(snapshot)
        except (KeyError, ValueError, SafetensorError) as error:
            raise UnreadableSnapshot(f"The snapshot is damaged: {error!r}.") from error
        loaded = self.load(header["model"])
        if loaded.generator.identity != header["identity"]:
            raise CheckpointMismatch(
                f"This world was made with {header['identity']}, and this engine has "
                f"{loaded.generator.identity}. Load the same weights, or start a new world."
            )
        # Release 0.1.0 stored only the source of the photo's depth.
        estimator, name = loaded.estimator, header.get("estimator", header["depth_source"])
        if name not in ("given", estimator.name) and not loaded.spec.gives_depth:
            estimator = same_source(name, self.runtime)
        settings, camera = Settings(**header["settings"]), Camera(**header["camera"])
        spec = loaded.spec_for(camera, header.get("fps"))
        sources = header["depth_source"], header.get("intrinsics_source")
        return World(
            WorldSetup(spec, header["identity"], settings, camera, *sources),
            state,
            loaded.generator.restore(parts.under("rollout", snapshot), camera, settings),
            estimator,
        )
