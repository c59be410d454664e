"""Where published weights live, and under which licence."""

from worldengine.runtime.files import APACHE, Files

NON_COMMERCIAL = "CC BY-NC-SA 4.0 (non-commercial)"

MAGICWORLD_REPOSITORY = "LuckyLiGY/MagicWorld"
WAN_CAMERA_REPOSITORY = "alibaba-pai/Wan2.1-Fun-V1.1-1.3B-Control-Camera"


def _frozen(title: str, *patterns: str) -> Files:
    repository = "alibaba-pai/Wan2.1-Fun-V1.1-1.3B-InP"
    return Files(title, repository, patterns, APACHE, (WAN_CAMERA_REPOSITORY,))


VAE = _frozen("Wan VAE", "Wan2.1_VAE.pth")
CLIP = _frozen("CLIP", "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth")
UMT5 = _frozen("umT5", "models_t5_umt5-xxl-enc-bf16.pth", "google/umt5-xxl/tokenizer.json")
TINY_VAE = Files("taew2_1", "lightx2v/Autoencoders", ("taew2_1.safetensors",), "MIT")
