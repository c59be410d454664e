import pytest
import torch
from transformers import (
    BitImageProcessorPil,
    Dinov2Config,
    Dinov2Model,
    VideoMAEConfig,
    VideoMAEImageProcessorPil,
    VideoMAEModel,
)

TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
CROP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}


def saved(folder, model, config, processor):
    torch.manual_seed(0)
    model(config).save_pretrained(folder)
    processor(**CROP).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_dino(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dino")
    return saved(folder, Dinov2Model, Dinov2Config(**TINY), BitImageProcessorPil)


@pytest.fixture(scope="session")
def tiny_videomae(tmp_path_factory):
    config = VideoMAEConfig(**TINY, intermediate_size=32, num_frames=4)
    folder = tmp_path_factory.mktemp("videomae")
    return saved(folder, VideoMAEModel, config, VideoMAEImageProcessorPil)
