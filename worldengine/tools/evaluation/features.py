"""Pretrained networks that turn pictures and videos into vectors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModel

from worldengine.arrays import Floats, Pixels
from worldengine.errors import ModelUnavailable

_I3D_FRAMES, _I3D_SIZE = 16, (224, 224)


class ImageFeatures:
    """DINOv2, or any transformers image encoder with a class token, by name or folder."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._processor, self._model = _pretrained(name)

    @torch.inference_mode()
    def similarity(self, a: Sequence[Pixels], b: Sequence[Pixels]) -> float:
        """The mean cosine between the class tokens of each pair of pictures."""
        batch = self._processor([*map(Image.fromarray, [*a, *b])], return_tensors="pt")
        tokens_a, tokens_b = self._model(**batch).last_hidden_state[:, 0].chunk(2)
        return float(torch.cosine_similarity(tokens_a, tokens_b).mean())


class VideoFeatures:
    """The I3D TorchScript file that published FVD figures use, or a transformers video encoder."""

    def __init__(self, name: str) -> None:
        self.name = name
        if Path(name).is_file():
            try:
                self._processor, self._model = None, torch.jit.load(name, "cpu").eval()
            except (RuntimeError, ValueError) as error:
                raise ModelUnavailable(f"{name} is not a TorchScript file: {error}") from error
        else:
            self._processor, self._model = _pretrained(name)
            if not hasattr(self._model.config, "num_frames"):
                raise ModelUnavailable(f"{name} is not a video encoder; name one such as VideoMAE.")

    @torch.inference_mode()
    def embed(self, frames: Pixels) -> Floats:
        """One vector for a video, from frames spread evenly over it."""
        if self._processor is None:
            crops = [ImageOps.fit(image, _I3D_SIZE) for image in _spread(frames, _I3D_FRAMES)]
            video_CTHW = torch.from_numpy(np.array(crops)).permute(3, 0, 1, 2) / 127.5 - 1
            vectors = self._model(
                video_CTHW[None].contiguous(), rescale=False, resize=False, return_features=True
            )
        else:
            images = _spread(frames, self._model.config.num_frames)
            batch = self._processor(images, return_tensors="pt")
            vectors = self._model(**batch).last_hidden_state.mean(1)
        vector: Floats = vectors[0].double().numpy()
        return vector


def _spread(frames: Pixels, count: int) -> list[Image.Image]:
    return [Image.fromarray(frames[round(i)]) for i in np.linspace(0, len(frames) - 1, count)]


def _pretrained(name: str) -> tuple[Any, Any]:
    """On the CPU, which leaves the GPU's memory to the model being measured."""
    try:
        processor = AutoImageProcessor.from_pretrained(name, backend="pil")
        return processor, AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    except (OSError, ValueError) as error:
        raise ModelUnavailable(
            f"Cannot load the feature network {name}: {str(error).splitlines()[0]} "
            "Name one on the hub, or a folder that holds one."
        ) from error
