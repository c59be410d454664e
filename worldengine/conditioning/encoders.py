"""The frozen networks around the transformer, which all models of an engine share."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from worldengine.acceleration.accelerator import Accelerator, open_accelerator
from worldengine.acceleration.tuning import tune_vae
from worldengine.arrays import Pixels
from worldengine.checkpoints import catalogue, frozen
from worldengine.checkpoints.hub import fetch
from worldengine.conditioning.pixels import to_video
from worldengine.conditioning.prompts import Prompts, read_tokenizer
from worldengine.generators.base import Runtime
from worldengine.networks.clip import PictureEncoder
from worldengine.networks.vae import Codec, WanVAE


@dataclass(frozen=True)
class Encoders:
    device: torch.device
    vae: WanVAE
    codec: Codec
    """For video: `vae`, or its tiny stand-in."""
    clip: PictureEncoder
    prompt: Prompts
    fingerprint: str

    @property
    def widths(self) -> tuple[int, int]:
        """Of the text features and of the picture features."""
        return self.prompt.network.model.config.d_model, self.clip.model.config.hidden_size

    def picture(self, image: Pixels) -> Tensor:
        """CLIP's tokens, `[1, 257, width]`."""
        tokens: Tensor = self.clip(to_video(image[None], self.device)[:, :, 0])
        return tokens

    def start(self, image: Pixels) -> Tensor:
        """The latent frame of a picture that opens a sequence, `[1, 16, 1, H / 8, W / 8]`."""
        return self.vae.encode(to_video(image[None], self.device))


def open_encoders(runtime: Runtime, beside: Path | None = None) -> Encoders:
    """Files in the folder `beside` are preferred."""
    wanted = [catalogue.VAE, catalogue.CLIP, catalogue.UMT5]
    if "tiny-vae" in runtime.options.turbo:
        wanted.append(catalogue.TINY_VAE)
    folders = [fetch(files, runtime, beside) for files in wanted]
    paths = tuple(
        folder / name
        for folder, files in zip(folders, wanted, strict=True)
        for name in files.patterns
    )
    return runtime.shared(paths, lambda: _load(runtime, open_accelerator(runtime), *paths))


def _load(
    runtime: Runtime,
    accelerator: Accelerator,
    vae_path: Path,
    clip_path: Path,
    umt5_path: Path,
    tokenizer_path: Path,
    tiny_path: Path | None = None,
) -> Encoders:
    vae, clip = frozen.open_vae(vae_path), frozen.open_clip(clip_path)
    tiny = frozen.open_tiny_vae(tiny_path) if tiny_path else None
    umt5, tokenizer = frozen.open_umt5(umt5_path), read_tokenizer(tokenizer_path)
    prompts = Prompts(umt5, tokenizer, accelerator, runtime.options.cache)
    fingerprints = [
        prompts.fingerprint,
        *(part.fingerprint() for part in (vae, clip, tiny) if part),
    ]

    where = accelerator.device, accelerator.dtype, runtime.progress
    wan = tune_vae(vae.place(*where), accelerator)
    codec = tiny.place(*where) if tiny else wan
    return Encoders(
        accelerator.device, wan, codec, clip.place(*where), prompts, " ".join(fingerprints)
    )
