"""The GPU's path through epipolar attention, traced on a CPU."""

from functools import partial

import numpy as np
import pytest
import torch

from worldengine.camera import Camera, make_pose
from worldengine.models.egosim import epipolar, plugin


def missing(*_):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize("backend", ["eager", missing], ids=["compiles", "fails"])
def test_flex_attention_or_its_fallback_equals_the_strips(backend, monkeypatch, caplog, request):
    request.addfinalizer(epipolar._flex.cache_clear)
    request.addfinalizer(torch.compiler.reset)
    poses = np.stack([make_pose((0.2 * n, 0, 0), 5 * n) for n in range(3)])
    geometry = plugin.EpipolarLayers(32, 32, [0]).prepare(Camera.centred(208, 120), poses, 15, 26)
    tokens = torch.randn(2, 3 * 15 * 26, 1, 32, generator=torch.Generator().manual_seed(0))

    def both():
        pairs = (geometry.spacetime, tokens), (geometry.to_first, tokens[:, geometry.first])
        return [mask.attend(tokens, source, source) for mask, source in pairs]

    expected = both()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True))
    torch.testing.assert_close(both(), expected)
    assert caplog.text.count("without FlexAttention") == (backend is missing)
