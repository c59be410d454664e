"""A whole run: the output folder, the data, the loop, and what is written along the way.

DIR/config.json, *.safetensors    the model, for `--model DIR`
DIR/training/                     recipe.json, state.safetensors, loss.csv, videos, prepared/
"""

import json
from datetime import timedelta
from pathlib import Path
from shutil import copymode
from statistics import fmean
from typing import Any

from accelerate import PartialState
from rich.console import Console
from safetensors.torch import save_file
from torch import Tensor

from worldengine import Engine
from worldengine.errors import InvalidInput
from worldengine.family import declared_in, installed_models, read_config, resolve
from worldengine.geometry.depth.sources import open_depth_source
from worldengine.io.video import write_mp4
from worldengine.models.magicworld.specs import ChunkConfig, WanSpec
from worldengine.models.magicworld.transformer import load_dit
from worldengine.models.wan.encoders import open_encoders
from worldengine.runtime.context import Runtime
from worldengine.runtime.probe import choose_device, require_gpu
from worldengine.runtime.progress import reporting, tracked
from worldengine.samples import SAMPLES
from worldengine.settings import Options, validated
from worldengine.tools.training.ablation import ablate, table
from worldengine.tools.training.finetune import FineTune, with_geometry
from worldengine.tools.training.loop import Task, Trainer
from worldengine.tools.training.mini_task import MiniTask
from worldengine.tools.training.prepare import Preparer
from worldengine.tools.training.recipes import Ablation, FineTuneRecipe, Recipe
from worldengine.tools.training.sources import Footage, find_footage

FORMAT = 1

_MAY_CHANGE = {"steps", "accumulate", "minutes", "save_every", "videos", "seeds"}
_PATIENCE = timedelta(hours=6)  # for the process with the most footage to prepare


def train(recipe: Recipe, out: Path, clips: Path | None = None, **options: Any) -> None:
    """Train, or resume, in `out`. Keywords are the fields of `settings.Options`."""
    if (device := options.get("device")) not in (None, "cpu", "cuda"):
        raise InvalidInput("Train with --device cpu or cuda; CUDA_VISIBLE_DEVICES picks the GPUs.")
    if isinstance(recipe, FineTuneRecipe):
        require_gpu(recipe.base, device, 0)
    cluster = PartialState(cpu=choose_device(device) == "cpu", timeout=_PATIENCE)
    console = Console(stderr=True, quiet=not cluster.is_main_process, markup=False, soft_wrap=True)
    options |= {"device": str(cluster.device), "eager": True}
    task: Task
    if isinstance(recipe, FineTuneRecipe):
        if clips is None:
            raise InvalidInput("This recipe needs --clips: a JSON manifest, or posed clips.")
        options["size"] = recipe.size
        task = _fine_tune(recipe, out, clips, validated(Options, options), console)
    elif clips is not None:
        raise InvalidInput("This recipe makes its own worlds; leave out --clips.")
    else:
        _claim(out, recipe)
        if isinstance(recipe, Ablation):
            if cluster.num_processes > 1:
                raise InvalidInput("The ablation runs in one process; start it without a launcher.")
            for name in ablate(recipe, out):
                console.print(f"Scored: {name}")
            print(table(out))
            return
        task = MiniTask(recipe)

    trainer, state = Trainer(task, recipe), out / "training" / "state.safetensors"
    if state.exists():
        trainer.progress.restore(state)
    losses = trainer.progress.losses

    def save() -> None:
        weights, tensors = trainer.averaged(), trainer.progress.tensors()
        if cluster.is_main_process:
            _publish(task, weights, tensors, state)
            if recipe.videos:
                _film(out, state.with_name(f"step-{len(losses):06}.mp4"), options)

    quiet = None if cluster.is_main_process else lambda *_: None
    with reporting(quiet, "Training", recipe.steps) as advance:
        for _ in trainer.run(save):
            advance.reach(len(losses), f"step {len(losses)}, loss {fmean(losses[-100:]):.4f}")
    console.print(f"{out} is at step {len(losses)} of {recipe.steps}. Use it with --model {out}")
    cluster.wait_for_everyone()


def _fine_tune(
    recipe: FineTuneRecipe, out: Path, clips: Path, options: Options, console: Console
) -> FineTune:
    spec, footage = resolve(recipe.base), find_footage(clips)
    if not (isinstance(spec, WanSpec) and isinstance(spec.config, ChunkConfig)):
        raise InvalidInput(
            f"{spec.name} cannot be fine-tuned: flow matching suits only the models that denoise "
            "a whole chunk."
        )
    _claim(out, recipe, clips)
    dit = load_dit(spec, Runtime(options))
    runs_as = declared_in(spec.folder) if spec.folder else spec
    widened = recipe.geometry and not spec.geometry
    if widened:
        family = (known for known in installed_models().values() if isinstance(known, WanSpec))
        dit, runs_as = with_geometry(dit), next(known for known in family if known.geometry)

    runtime = Runtime(options)
    preparer = Preparer(
        open_encoders(runtime, spec.folder),
        open_depth_source(runs_as.depth_model, runtime) if dit.config.history_dim else None,
        recipe.size,
        recipe.frames,
        spec.config.frame_stride,
        dit.config.text_len,
        out / "training" / "prepared",
    )
    windows = _prepared(preparer, footage)
    # History comes from a clip's earlier windows, so new history inputs need two.
    needed = 2 if widened else 1
    if max(map(len, windows)) < needed:
        length = needed * (recipe.frames - 1) + 1
        raise InvalidInput(f"No clip has {length} frames. Give longer clips, or lower `frames`.")
    samples = [path for clip in windows for path in clip]
    short = sum(not clip for clip in windows)
    console.print(f"{len(samples)} samples from {len(footage)} clips, {short} of them too short")
    stated = read_config(spec.folder / "config.json") if spec.folder else {}
    return FineTune(
        recipe, dit, samples, spec.config, stated.get("worldengine", {}) | {"model": runs_as.name}
    )


def _prepared(preparer: Preparer, footage: list[Footage]) -> list[list[Path]]:
    cluster = PartialState()
    own = footage[cluster.process_index :: cluster.num_processes]
    for clip in tracked(own, "Preparing"):
        preparer.prepare(clip, f"partial-{cluster.process_index}")
    cluster.wait_for_everyone()
    return [sorted(preparer.folder(clip).iterdir()) for clip in footage]


def _claim(out: Path, recipe: Recipe, clips: Path | None = None) -> None:
    """Make `out` this run's, unless that would overwrite something else."""
    cluster, path = PartialState(), out / "training" / "recipe.json"
    ours = recipe.model_dump(mode="json") | {
        "format": FORMAT,
        "clips": clips and str(clips.resolve()),
    }
    if not path.exists() and any(out.glob("*")):
        raise InvalidInput(f"{out} is not empty and holds no run. Choose another folder.")
    if path.with_name("state.safetensors").exists() or (out / "scores.json").exists():
        theirs = json.loads(path.read_bytes())
        may_change = _MAY_CHANGE - {"steps"} if isinstance(recipe, Ablation) else _MAY_CHANGE
        for key in sorted(ours.keys() - may_change):
            if theirs.get(key) != ours[key]:
                raise InvalidInput(
                    f"{out} holds a run with {key}={theirs.get(key)}, not {ours[key]}. "
                    "Resume it as it began, or choose another folder."
                )
    cluster.wait_for_everyone()
    if cluster.is_main_process:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(ours, indent=1))


def _publish(
    task: Task, weights: dict[str, Tensor], tensors: dict[str, Tensor], state: Path
) -> None:
    """Each file is replaced whole, and the state last, so a crash loses only this save."""
    staging = state.with_name("staging")
    task.export(weights, staging)
    save_file(tensors, staging / state.name)
    for file in set(staging.iterdir()) - {staging / state.name}:
        copymode(state.with_name("recipe.json"), file)  # safetensors leaves its files private
        file.replace(state.parents[1] / file.name)
    (staging / state.name).replace(state)
    staging.rmdir()
    rows = (f"{step},{loss:.6g}\n" for step, loss in enumerate(tensors["losses"].tolist(), 1))
    state.with_name("loss.csv").write_text("step,loss\n" + "".join(rows))


def _film(folder: Path, video: Path, options: dict[str, Any]) -> None:
    """Through the engine, so that the video shows what serving the folder would."""
    engine, street = Engine(folder, **options), SAMPLES["street"]
    with engine.start(street.image, depth=street.depth, prompt="a street") as world:
        steps = world.act({"keys": "wd", "seconds": 2})
        write_mp4(video, (step.frames for step in steps), engine.spec().fps)
