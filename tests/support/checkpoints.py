"""Tiny seeded checkpoints in the released file layout.

    tiny_world(tiny_engine("magicworld")).step("w")

Their output is noise: they show that the plumbing works, and nothing about pictures.
"""

import atexit
import json
import shutil
import string
import tempfile
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, processors

from worldengine import Engine
from worldengine.samples import SAMPLES

VECTORS = Path(__file__).parents[1] / "data" / "conformance"
SIZE = (48, 32)
RELEASED = ("magicworld", "magicworld-fast", "magicworld-base", "wan-camera")

MAGICWORLD = "LuckyLiGY/MagicWorld"
WAN_CAMERA = "alibaba-pai/Wan2.1-Fun-V1.1-1.3B-Control-Camera"
FROZEN = "alibaba-pai/Wan2.1-Fun-V1.1-1.3B-InP"
WEIGHTS = "diffusion_pytorch_model.safetensors"

PATHS = {
    "magicworld": f"{MAGICWORLD}/MagicWorld/{WEIGHTS}",
    "magicworld-base": f"{MAGICWORLD}/MagicWorld-Base/{WEIGHTS}",
    "magicworld-fast": f"{MAGICWORLD}/MagicWorld-Fast/model.pt",
    "wan-fun-control-camera": f"{WAN_CAMERA}/{WEIGHTS}",
    "wan-vae": f"{FROZEN}/Wan2.1_VAE.pth",
    "clip": f"{FROZEN}/models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth",
    "umt5": f"{FROZEN}/models_t5_umt5-xxl-enc-bf16.pth",
    "taew2_1": "lightx2v/Autoencoders/taew2_1.safetensors",
}


def normal(key, shape):
    return np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)


def seeded(key, shape):
    """The recipe of the conformance vectors."""
    z = normal(key, shape)
    if key.endswith(("modulation", "cls_embedding", "pos_embedding")):
        z = 0.5 * z
    elif key.endswith("bias"):
        z = 0.1 * z
    elif key.endswith("norm_q.weight"):
        z = 2 + 0.2 * z
    elif key.endswith("gamma") or len(shape) == 1:
        z = 1 + 0.2 * z
    else:
        z = z / np.sqrt(np.prod(shape[1:]))
    return torch.from_numpy(z).float()


def write_weights(folder, vectors=VECTORS):
    """Write all four models and the frozen networks; give `folder` as `--weights`."""
    cases = json.loads((vectors / "cases.json").read_text())
    for model, name in PATHS.items():
        listing = VECTORS / "manifests" if model == "taew2_1" else vectors / "tiny"
        shapes = json.loads((listing / f"{model}.json").read_text())
        tensors = {n: seeded(f"{cases['salt_prefix']}{model}/{n}", s) for n, s in shapes.items()}
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if model == "magicworld-fast":
            torch.save({"generator": {f"model.{n}": t for n, t in tensors.items()}}, path)
        elif path.suffix == ".pth":
            unused = {"log_scale": torch.ones(()), "textual.norm.weight": torch.ones(4)}
            torch.save(tensors | unused if model == "clip" else tensors, path)
        else:
            save_file(tensors, path)
        if path.name == WEIGHTS:
            config = dict(cases["config"]["transformer"], model_type="i2v", patch_size=[1, 2, 2])
            config["in_dim"] = shapes["patch_embedding.weight"][1]
            del config["clip_dim"]
            (path.parent / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder / FROZEN / "google/umt5-xxl", cases["config"]["umt5"]["vocab"])
    return folder


@cache
def tiny_weights():
    """One copy for this process, to be left as it is."""
    folder = Path(tempfile.mkdtemp(prefix="tiny-weights-"))
    atexit.register(shutil.rmtree, folder)
    return write_weights(folder)


def write_tokenizer(folder, size):
    """A token for each letter, so only a prompt's first eleven letters reach the tiny models."""
    pieces = ["<pad>", "</s>", "<unk>", " ", *string.ascii_lowercase, *string.digits][:size]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))


def tiny_engine(*models, **options):
    usual = {"weights": tiny_weights(), "size": SIZE, "depth_model": "layout", "device": "cpu"}
    return Engine(*models or RELEASED, **usual | options)


def tiny_world(engine, model=None, **settings):
    street = SAMPLES["street"]
    return engine.start(street.image, depth=street.depth, model=model, **{"steps": 2} | settings)


def frames_of(world, keys):
    return np.concatenate([world.step(key).frames for key in keys])
