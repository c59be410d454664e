"""The umT5 text encoder. Its 11 GB stay in the mapped file, and visit the device layer by layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from transformers import UMT5Config, UMT5EncoderModel


class TextEncoder(nn.Module):
    def __init__(
        self,
        vocabulary: int = 256_384,
        dim: int = 4096,
        head_size: int = 64,
        heads: int = 64,
        ffn_dim: int = 10_240,
        layers: int = 24,
        buckets: int = 32,
    ):
        super().__init__()
        config = UMT5Config(
            vocab_size=vocabulary,
            d_model=dim,
            d_kv=head_size,
            num_heads=heads,
            d_ff=ffn_dim,
            num_layers=layers,
            relative_attention_num_buckets=buckets,
            feed_forward_proj="gated-gelu",
        )
        config._attn_implementation = "eager"  # plain matrix products, on any card
        self.model: Any = UMT5EncoderModel(config).encoder

    def forward(self, ids_L: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        """`[L, dim]` for one prompt's token ids, which are on the CPU."""

        def visit(layer: nn.Module, tokens_BLD: Tensor) -> Tensor:
            weights = {name: w.to(device).to(dtype) for name, w in layer.named_parameters()}
            result = functional_call(layer, weights, (tokens_BLD,))
            output: Tensor = result[0] if isinstance(result, tuple) else result
            return output

        tokens_BLD = self.model.embed_tokens(ids_L[None]).to(device, dtype)
        for layer in (*self.model.block, self.model.final_layer_norm):
            tokens_BLD = visit(layer, tokens_BLD)
        features: Tensor = tokens_BLD[0]
        return features
