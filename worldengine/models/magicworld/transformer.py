"""The transformer's checkpoints: released ones, and those that training writes."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from safetensors.torch import save_file

from worldengine.family import ModelSpec
from worldengine.models.magicworld.folder import FORMAT, WEIGHTS, read_config, weight_files
from worldengine.models.wan.dit import DiT, DiTConfig
from worldengine.runtime.context import Runtime
from worldengine.runtime.hub import fetch
from worldengine.runtime.tensors import (
    Checkpoint,
    Tensors,
    count_layers,
    fill,
    read_tensors,
    sizing,
)

_PLUGIN = "worldengine.models.egosim.plugin:build"


def open_dit(spec: ModelSpec, runtime: Runtime) -> Checkpoint[DiT]:
    """Sizes come from the tensors, and from `config.json` where they do not show."""
    assert spec.files is not None
    weights, config_file = map(Path, spec.files.patterns)
    if spec.folder:
        folder, root = spec.folder, spec.folder.parent
    else:
        root = fetch(spec.files, runtime)
        folder = root / weights.parent
    paths = weight_files(folder)
    tensors = {
        name.removeprefix("model."): tensor
        for path in paths
        for name, tensor in read_tensors(path, "generator").items()
    }
    # The causal model has no config of its own, and uses that of a folder beside it.
    stated = read_config(folder / "config.json") or read_config(root / config_file)
    with sizing(paths[0]):
        config = _config(tensors, stated, spec.geometry)
        egosim = stated.get("worldengine", {}).get("egosim")
        dit = DiT(config, None if egosim is None else resolve_name(_PLUGIN)(config, **egosim))
    fill(dit, tensors, paths[0])
    return Checkpoint(spec.name, dit)


def load_dit(spec: ModelSpec, runtime: Runtime) -> DiT:
    """In float32 on the CPU, ready to train."""
    dit = open_dit(spec, runtime).place(torch.device("cpu"), torch.float32, runtime.progress)
    return dit.requires_grad_()


def save_dit(dit: DiT, folder: Path, model: str, egosim: dict[str, Any] | None = None) -> None:
    """Write a folder that `--model` runs as the named model, with this plug-in if there is one."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: t.contiguous() for name, t in dit.state_dict().items()}, folder / WEIGHTS)
    ours = {"format": FORMAT, "model": model, "egosim": egosim}
    config = json.dumps(asdict(dit.config) | {"worldengine": ours}, indent=2)
    (folder / "config.json").write_text(config + "\n")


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
