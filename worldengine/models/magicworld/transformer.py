"""The transformer's checkpoints: released ones, and those that training writes."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from worldengine.errors import ModelUnavailable
from worldengine.family import FOLDER_FORMAT, read_config
from worldengine.models.egosim import plugin
from worldengine.models.magicworld.specs import WanSpec
from worldengine.models.wan import files, frozen
from worldengine.models.wan.dit import DiT, DiTConfig
from worldengine.runtime.context import Runtime
from worldengine.runtime.files import Files
from worldengine.runtime.hub import fetch, find
from worldengine.runtime.tensors import (
    Checkpoint,
    Tensors,
    count_layers,
    fill,
    read_tensors,
    sizing,
)

WEIGHTS = "diffusion_pytorch_model.safetensors"


def open_dit(spec: WanSpec, runtime: Runtime) -> Checkpoint[DiT]:
    """Sizes come from the tensors, and from `config.json` where they do not show."""
    weights, config_file = map(Path, spec.weights.patterns)
    if spec.folder:
        folder, root = spec.folder, spec.folder.parent
    else:
        root = fetch(spec.weights, runtime)
        folder = root / weights.parent
    paths = _weight_files(folder)
    tensors = {
        name.removeprefix("model."): tensor
        for path in paths
        for name, tensor in read_tensors(path, "generator").items()
    }
    stated = read_config(folder / "config.json")
    if stated.keys() <= {"worldengine"}:  # the causal model's sizes are those of a folder beside it
        stated = read_config(root / config_file) | stated
    with sizing(paths[0]):
        config = _config(tensors, stated, spec.geometry)
        egosim = stated.get("worldengine", {}).get("egosim")
        dit = DiT(config, None if egosim is None else plugin.build(config, **egosim))
    fill(dit, tensors, paths[0])
    return Checkpoint(spec.name, dit)


def load_dit(spec: WanSpec, runtime: Runtime) -> DiT:
    """In float32 on the CPU, ready to train."""
    dit = open_dit(spec, runtime).place(torch.device("cpu"), torch.float32, runtime.progress)
    return dit.requires_grad_()


def save_dit(dit: DiT, folder: Path, entry: dict[str, Any]) -> None:
    """Write a folder for `--model`. `entry` names the model that it runs as, and any plug-in."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: t.contiguous() for name, t in dit.state_dict().items()}, folder / WEIGHTS)
    config = asdict(dit.config) | {"worldengine": entry | {"format": FOLDER_FORMAT}}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def list_faults(spec: WanSpec, runtime: Runtime) -> list[str]:
    openers: dict[Files, Callable[[Path], object]] = {
        spec.weights: lambda _: open_dit(spec, runtime),
        files.VAE: frozen.open_vae,
        files.CLIP: frozen.open_clip,
        files.UMT5: frozen.open_umt5,
        files.TINY_VAE: frozen.open_tiny_vae,
    }
    faults = []
    for part in spec.weights, *files.frozen_files(runtime.options):
        own = spec.folder if part == spec.weights else None
        try:
            if not (folder := own or find(part, runtime, spec.folder)):
                raise ModelUnavailable(f"{part.patterns[0]} of {part.repository} is not here")
            openers[part](folder / part.patterns[0])
        except ModelUnavailable as error:
            faults += [f"{part.title}: {fault}" for fault in getattr(error, "differences", [error])]
    return faults


def _weight_files(folder: Path) -> list[Path]:
    for pattern in (WEIGHTS, "*.safetensors", "diffusion_pytorch_model.bin", "*.pt"):
        if found := sorted(folder.glob(pattern)):
            return found if found[0].suffix == ".safetensors" else found[:1]
    raise ModelUnavailable(
        f"{folder} holds no weights. Give the folder that has the .safetensors or .pt file."
    )


def _config(tensors: Tensors, stated: dict[str, Any], geometry: bool) -> DiTConfig:
    released = DiTConfig()
    dim = tensors["patch_embedding.weight"].shape[0]
    heads = stated.get("num_heads", dim * released.num_heads // released.dim)
    if dim % (2 * heads):
        raise ValueError(f"a width of {dim} does not split into {heads} heads")
    config = DiTConfig(
        dim=dim,
        ffn_dim=tensors["blocks.0.ffn.0.weight"].shape[0],
        num_heads=heads,
        num_layers=stated.get("num_layers", count_layers(tensors, "blocks.")),
        freq_dim=tensors["time_embedding.0.weight"].shape[1],
        text_dim=tensors["text_embedding.0.weight"].shape[1],
        text_len=stated.get("text_len", released.text_len),
        image_dim=tensors["img_emb.proj.1.weight"].shape[1],
        eps=stated.get("eps", released.eps),
    )
    if geometry:
        return replace(config, in_dim=3 * config.out_dim, history_dim=config.out_dim)
    return config
