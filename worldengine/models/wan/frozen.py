"""The frozen networks, from their original files. Sizes come from the tensors."""

import re
from pathlib import Path

from worldengine.models.wan import files
from worldengine.models.wan.clip import PictureEncoder
from worldengine.models.wan.tiny_vae import SplitFrames, TinyVAE
from worldengine.models.wan.umt5 import TextEncoder
from worldengine.models.wan.vae import WanVAE
from worldengine.runtime.tensors import (
    Checkpoint,
    count_layers,
    fill,
    read_tensors,
    renamed,
    sizing,
)


def _up_block(match: re.Match[str]) -> str:
    stage, place = divmod(int(match[1]), 4)
    return f"up_blocks.{stage}." + (f"resnets.{place}" if place < 3 else "upsamplers.0")


def open_vae(path: Path) -> Checkpoint[WanVAE]:
    tensors = renamed(
        read_tensors(path),
        [
            (r"^conv1\.", "quant_conv."),
            (r"^conv2\.", "post_quant_conv."),
            (r"coder\.conv1\.", "coder.conv_in."),
            (r"head\.0", "norm_out"),
            (r"head\.2", "conv_out"),
            (r"middle\.0", "mid_block.resnets.0"),
            (r"middle\.1", "mid_block.attentions.0"),
            (r"middle\.2", "mid_block.resnets.1"),
            (r"downsamples", "down_blocks"),
            (r"upsamples\.(\d+)", _up_block),
            (r"residual\.0", "norm1"),
            (r"residual\.2", "conv1"),
            (r"residual\.3", "norm2"),
            (r"residual\.6", "conv2"),
            (r"shortcut", "conv_shortcut"),
        ],
    )
    with sizing(path):
        vae = WanVAE(tensors["encoder.conv_in.weight"].shape[0])
    fill(vae.model, tensors, path)
    return Checkpoint(files.VAE.title, vae)


def open_tiny_vae(path: Path) -> Checkpoint[TinyVAE]:
    tensors = read_tensors(path)
    with sizing(path):
        vae = TinyVAE()
        for name, layer in vae.named_modules():
            if isinstance(layer, SplitFrames):  # some releases grow more frames than are used
                key = f"{name}.conv.weight"
                tensors[key] = tensors[key][-layer.conv.out_channels :]
    fill(vae, tensors, path)
    return Checkpoint(files.TINY_VAE.title, vae)


def open_clip(path: Path, heads: int = 16) -> Checkpoint[PictureEncoder]:
    """The number of heads is the one size that the tensors do not show."""
    unused = ("textual.", "log_scale", "visual.head")
    tensors = renamed(
        {name: t for name, t in read_tensors(path).items() if not name.startswith(unused)},
        [
            (r"^visual\.", ""),
            (r"^cls_embedding", "embeddings.class_embedding"),
            (r"^pos_embedding", "embeddings.position_embedding.weight"),
            (r"^patch_embedding", "embeddings.patch_embedding"),
            (r"^pre_norm", "pre_layrnorm"),
            (r"^post_norm", "post_layernorm"),
            (r"^transformer", "encoder.layers"),
            (r"attn\.proj", "self_attn.out_proj"),
            (r"\.norm(\d)", r".layer_norm\1"),
            (r"mlp\.0", "mlp.fc1"),
            (r"mlp\.2", "mlp.fc2"),
        ],
    )
    with sizing(path):
        for name in ("embeddings.class_embedding", "embeddings.position_embedding.weight"):
            tensors[name] = tensors[name].squeeze()
        for name in [name for name in tensors if "attn.to_qkv" in name]:
            for letter, third in zip("qkv", tensors.pop(name).chunk(3), strict=True):
                tensors[name.replace("attn.to_qkv", f"self_attn.{letter}_proj")] = third
        ffn_dim, width = tensors["encoder.layers.0.mlp.fc1.weight"].shape
        clip = PictureEncoder(width, ffn_dim, count_layers(tensors, "encoder.layers."), heads)
    fill(clip.model, tensors, path)
    return Checkpoint(files.CLIP.title, clip)


def open_umt5(path: Path) -> Checkpoint[TextEncoder]:
    tensors = renamed(
        read_tensors(path),
        [
            (r"^token_embedding", "embed_tokens"),
            (r"^norm\.", "final_layer_norm."),
            (r"^blocks\.(\d+)", r"block.\1.layer"),
            (r"\.norm1", ".0.layer_norm"),
            (r"\.attn", ".0.SelfAttention"),
            (r"pos_embedding\.embedding", "0.SelfAttention.relative_attention_bias"),
            (r"\.norm2", ".1.layer_norm"),
            (r"ffn\.gate\.0", "1.DenseReluDense.wi_0"),
            (r"ffn\.fc1", "1.DenseReluDense.wi_1"),
            (r"ffn\.fc2", "1.DenseReluDense.wo"),
        ],
    )
    with sizing(path):
        attention = "block.0.layer.0.SelfAttention"
        vocabulary, dim = tensors["embed_tokens.weight"].shape
        buckets, heads = tensors[f"{attention}.relative_attention_bias.weight"].shape
        head_size = tensors[f"{attention}.q.weight"].shape[0] // heads
        ffn_dim = tensors["block.0.layer.1.DenseReluDense.wi_0.weight"].shape[0]
        layers = count_layers(tensors, "block.")
        umt5 = TextEncoder(vocabulary, dim, head_size, heads, ffn_dim, layers, buckets)
    fill(umt5.model, tensors, path)
    return Checkpoint(files.UMT5.title, umt5)
