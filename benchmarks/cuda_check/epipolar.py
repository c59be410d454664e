"""The one compiled function that no released model runs: the epipolar layers' FlexAttention."""

from unittest.mock import patch

import numpy as np
import torch
from torch.nn.attention import flex_attention

from benchmarks.cuda_check.codegen import generate, pretending
from worldengine.camera import Camera
from worldengine.models.egosim.plugin import HEAD_SIZE, EpipolarLayers

WIDTH = 512
"""As in the training recipe."""


def codes():
    """For both masks of a chunk, with guidance."""
    layers, made = EpipolarLayers(1536, WIDTH, [0]).to("meta"), []
    geometry = layers.prepare(Camera.centred(832, 480), np.tile(np.eye(4), (9, 1, 1)), 30, 52)

    def heads(tokens):
        shape = 2, tokens, WIDTH // HEAD_SIZE, HEAD_SIZE
        return torch.empty(shape, dtype=torch.bfloat16, device="meta").transpose(1, 2)

    def backend(graph, inputs):
        made.append(("flex_attention", generate(graph, inputs)))
        return lambda *_: (query,)

    attend = torch.compile(flex_attention.flex_attention, backend=backend, dynamic=False)
    with pretending(), torch.no_grad(), patch.object(flex_attention, "_validate_device", _any):
        for mask in (geometry.spacetime, geometry.to_first):
            query, key, value = map(heads, (*mask.shape, mask.shape[1]))
            attend(query, key, value, block_mask=mask.blocks)
    assert len(made) == 2
    return made


def _any(*_):
    """FlexAttention would refuse the meta device."""
