"""CLIP's image tower, as the released models read a picture."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import CLIPVisionConfig, CLIPVisionModel

_MEAN = (0.48145466, 0.4578275, 0.40821073)
_DEVIATION = (0.26862954, 0.26130258, 0.27577711)


class PictureEncoder(nn.Module):
    def __init__(self, width: int = 1280, ffn_dim: int = 5120, layers: int = 32, heads: int = 16):
        super().__init__()
        config = CLIPVisionConfig(
            hidden_size=width,
            intermediate_size=ffn_dim,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            image_size=224,
            patch_size=14,
            hidden_act="gelu",
        )
        model = CLIPVisionModel(config)
        self.model: Any = getattr(model, "vision_model", model)
        embeddings = self.model.embeddings
        embeddings.position_ids = torch.arange(embeddings.num_positions, device="cpu")[None]

    def forward(self, picture_BCHW: Tensor) -> Tensor:
        """`[B, 257, width]` before the last layer, from pictures of any size in −1…1."""
        # Stretched, with no antialiasing and no clamp, as in training.
        x = F.interpolate(picture_BCHW, (224, 224), mode="bicubic") / 2 + 0.5
        mean, deviation = torch.tensor([_MEAN, _DEVIATION]).to(x.device)[..., None, None]
        tokens: Tensor = self.model.pre_layrnorm(self.model.embeddings((x - mean) / deviation))
        for layer in self.model.encoder.layers[:-1]:
            tokens = layer(tokens, None)
        return tokens
