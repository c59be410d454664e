"""Tiny seeded depth networks in the published layout."""

import torch
from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, Dinov2Config

VIT = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}


def write_depth_anything(folder):
    torch.manual_seed(0)
    backbone = Dinov2Config(**VIT, out_indices=[1, 2, 3, 4], reshape_hidden_states=False)
    config = DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=16,
        neck_hidden_sizes=[4, 4, 4, 4],
        fusion_hidden_size=8,
        head_hidden_size=4,
        initializer_range=0.3,
    )
    model = DepthAnythingForDepthEstimation(config)
    model.head.conv3.weight.data.abs_()  # or the last ReLU may give zeros only
    model.save_pretrained(folder)
    return folder
