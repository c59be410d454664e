"""Where the frozen networks are published. This module loads no torch."""

from worldengine.runtime.files import APACHE, Files
from worldengine.settings import Options

CAMERA_REPOSITORY = "alibaba-pai/Wan2.1-Fun-V1.1-1.3B-Control-Camera"


def _frozen(title: str, *patterns: str) -> Files:
    repository = "alibaba-pai/Wan2.1-Fun-V1.1-1.3B-InP"
    return Files(title, repository, patterns, APACHE, (CAMERA_REPOSITORY,))


VAE = _frozen("Wan VAE", "Wan2.1_VAE.pth")
CLIP = _frozen("CLIP", "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth")
UMT5 = _frozen("umT5", "models_t5_umt5-xxl-enc-bf16.pth", "google/umt5-xxl/tokenizer.json")
TINY_VAE = Files("taew2_1", "lightx2v/Autoencoders", ("taew2_1.safetensors",), "MIT")


def frozen_files(options: Options) -> list[Files]:
    return [VAE, CLIP, UMT5, *[TINY_VAE] * ("tiny-vae" in options.turbo)]
