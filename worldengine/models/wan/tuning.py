"""Fits networks to an accelerator, in place.

Small functions are compiled, not whole networks: thirty blocks then share one compilation, and
attention stays outside, so that the lengths of the cache and the prompt cause no other.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from worldengine.models.wan.dit import DiT
from worldengine.models.wan.vae import WanVAE
from worldengine.models.wan.vae_layers import Kernels
from worldengine.runtime.accelerator import Accelerator
from worldengine.runtime.fp8 import Fp8Linear
from worldengine.runtime.tensors import Network

PRECISE = ("time_", "head.")
"""The transformer's weights that stay float32. They are few, and every token depends on them."""

_PER_TOKEN = ("self_attn.qkv", "self_attn.o", "cross_attn.q", "cross_attn.o", "ffn.0", "ffn.2")


def tune_dit(dit: DiT, accelerator: Accelerator) -> DiT:
    for block in dit.blocks:
        block.self_attn.fuse()
        if "fp8" in accelerator.turbo:
            for name in _PER_TOKEN:
                linear = block.get_submodule(name)
                assert isinstance(linear, nn.Linear)
                block.set_submodule(name, Fp8Linear(linear))
        for name in ("project", "ask", "update"):
            setattr(block, name, accelerator.compiled(getattr(block, name)))
    return dit


def tune_vae(vae: WanVAE, accelerator: Accelerator) -> WanVAE:
    if accelerator.compiler:
        vae.kernels = Kernels(*(_for_any_size(accelerator.compiled(f)) for f in Kernels()))
    return channels_last(vae)


def _for_any_size(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """One compilation for each count of channels serves all frames, sizes and strips."""

    def loosened(view: Tensor) -> Tensor:
        tensor = view.detach()  # the code for a view would also depend on what it is a view of
        for dim in range(tensor.ndim - 1):
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return tensor

    return lambda *tensors: compiled(*(None if t is None else loosened(t) for t in tensors))


def channels_last(network: Network) -> Network:
    """The layout that tensor cores convolve in."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            weight = layer.weight.contiguous(memory_format=layouts[layer.weight.ndim])
            layer.weight = nn.Parameter(weight, requires_grad=False)
    return network
