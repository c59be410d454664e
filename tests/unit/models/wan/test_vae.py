"""The VAE's ways of splitting its work, against diffusers' own calls on the whole clip."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.checkpoints import PATHS, tiny_weights
from tests.support.devices import CPU, META, Ledger
from worldengine.models.wan.frozen import open_vae
from worldengine.models.wan.strips import in_strips, shares
from worldengine.models.wan.tuning import channels_last
from worldengine.models.wan.vae import WanVAE
from worldengine.models.wan.vae_layers import Kernels, convolve_doubled

ROWS = 27
"""Latent rows: enough that the halo of a middle strip reaches neither edge."""


@pytest.fixture(scope="module")
def vae():
    return channels_last(
        open_vae(tiny_weights() / PATHS["wan-vae"]).place(CPU, torch.float32, None)
    )


@pytest.fixture(scope="module")
def plain(vae):
    """Latents, their video, and the latents of that."""
    latents = torch.randn(1, 16, 4, ROWS, 2, generator=torch.Generator().manual_seed(0))
    video = vae.model.decode(latents * vae.deviation + vae.mean).sample
    return latents, video, (vae.model.encode(video).latent_dist.mean - vae.mean) / vae.deviation


@pytest.mark.parametrize(("frames", "strips"), [(3, 1), (1, 1), (2, 2), (3, 5)])
def test_any_frames_and_strips_give_the_whole_clips_result(vae, plain, frames, strips):
    latents, video, encoded = plain
    vae.frames, vae.split, stream = frames, in_strips(strips), {}
    streamed = torch.cat([vae.decode(piece, stream) for piece in latents.split([1, 3], 2)], 2)
    torch.testing.assert_close(streamed.clamp(-1, 1), video, atol=5e-5, rtol=0)
    torch.testing.assert_close(vae.encode(video), encoded, atol=2e-5, rtol=0)


def test_shares_cover_the_rows_and_none_is_empty():
    assert shares(60, 8)[-2:] == [range(45, 52), range(52, 60)]
    assert shares(2, 8) == [range(1), range(1, 2)]


@pytest.mark.parametrize("bias", [True, False])
def test_convolving_before_doubling_equals_convolving_after(bias):
    conv = torch.nn.Conv2d(5, 3, 3, padding=1, bias=bias).requires_grad_(False)
    x = torch.randn(2, 5, 4, 7)
    expected = conv(F.interpolate(x, scale_factor=2.0))
    doubled = convolve_doubled(conv, x.movedim(1, 3), Kernels())
    torch.testing.assert_close(doubled.movedim(3, 1), expected)


@pytest.mark.parametrize(
    ("height", "width", "frames", "strips", "gb"), [(480, 832, 1, 4, 1.2), (720, 1280, 3, 1, 8)]
)
def test_the_peak_is_bounded_by_strips_and_for_large_frames(height, width, frames, strips, gb):
    with META:
        vae = channels_last(WanVAE().to(META, torch.bfloat16).requires_grad_(False))
        video = torch.empty(1, 3, 9, height, width)
    vae.frames, vae.split = frames, in_strips(strips)
    with Ledger() as ledger:
        vae.decode(vae.encode(video))
    assert ledger.peak < gb * 1e9
