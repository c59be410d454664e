"""The frozen networks around the transformer, which all models of an engine share."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from worldengine.arrays import Pixels
from worldengine.models.wan import frozen
from worldengine.models.wan.clip import PictureEncoder
from worldengine.models.wan.files import frozen_files
from worldengine.models.wan.pixels import to_video
from worldengine.models.wan.prompts import Prompts, read_tokenizer
from worldengine.models.wan.strips import in_strips
from worldengine.models.wan.tiny_vae import TinyVAE
from worldengine.models.wan.tuning import channels_last, tune_vae
from worldengine.models.wan.vae import WanVAE
from worldengine.runtime.accelerator import open_accelerator
from worldengine.runtime.context import Runtime
from worldengine.runtime.hub import fetch
from worldengine.runtime.offload import offload
from worldengine.runtime.tensors import Checkpoint

Codec = WanVAE | TinyVAE

_STRIPS = 3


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
    wanted = frozen_files(runtime.options)
    folders = [fetch(files, runtime, beside) for files in wanted]
    paths = tuple(
        folder / name
        for folder, files in zip(folders, wanted, strict=True)
        for name in files.patterns
    )
    return runtime.shared(paths, lambda: _load(runtime, *paths))


def _load(
    runtime: Runtime, vae: Path, clip: Path, umt5: Path, tokenizer: Path, tiny: Path | None = None
) -> Encoders:
    return place_encoders(
        runtime,
        frozen.open_vae(vae),
        frozen.open_tiny_vae(tiny) if tiny else None,
        frozen.open_clip(clip),
        Prompts(frozen.open_umt5(umt5), read_tokenizer(tokenizer), runtime),
    )


def place_encoders(
    runtime: Runtime,
    vae: Checkpoint[WanVAE],
    tiny: Checkpoint[TinyVAE] | None,
    clip: Checkpoint[PictureEncoder],
    prompts: Prompts,
) -> Encoders:
    accelerator = open_accelerator(runtime)
    parts = [prompts.fingerprint, *(part.fingerprint() for part in (vae, clip, tiny) if part)]
    where = accelerator.device, accelerator.dtype, runtime.progress
    wan = tune_vae(vae.place(*where), accelerator)
    codec = channels_last(tiny.place(*where)) if tiny else wan
    if accelerator.small:
        wan.frames, wan.split = 1, in_strips(_STRIPS)
        offload(clip.place(torch.device("cpu"), *where[1:]), accelerator.device)
    else:
        clip.place(*where)
    return Encoders(accelerator.device, wan, codec, clip.network, prompts, " ".join(parts))
