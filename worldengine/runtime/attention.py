"""Kernels for attention. Shapes: B batch, L tokens, N heads, E head size."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Final

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from worldengine.runtime.tuning import JITTERED

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Queries, keys and values to a result, each `[B, L, N, E]`."""

QUANTISED: Final = "sage-attention"
"""The one kernel that changes the function, and so is a turbo part."""

_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_LIBRARIES = {"flash-3": "flash_attn_interface", QUANTISED: "sageattention"}


def _torch(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    by_head = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return F.scaled_dot_product_attention(*by_head, bias).transpose(1, 2)


def _preferring(first: SDPBackend, *tensors: Tensor) -> Tensor:
    """The others stay allowed, since the choice also binds any other thread while it lasts."""
    order = dict.fromkeys([first, *_BACKENDS.values(), SDPBackend.MATH])
    with sdpa_kernel(list(order), set_priority=True):
        return _torch(*tensors)


def biased(query: Tensor, key: Tensor, value: Tensor, bias_BNLL: Tensor) -> Tensor:
    """No tuning checks this one, so it prefers the kernel that has long taken a bias everywhere."""
    return _preferring(SDPBackend.EFFICIENT_ATTENTION, query, key, value, bias_BNLL)


def _jittered(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    result = _torch(query, key, value)
    random = torch.Generator(result.device).manual_seed(0)
    noise = torch.empty_like(result).normal_(0, torch.finfo(result.dtype).eps, generator=random)
    return result.addcmul(result, noise)


def _flash_3(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    result: Tensor = import_module(_LIBRARIES["flash-3"]).flash_attn_func(query, key, value)
    return result


def _sage(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    sageattn = import_module(_LIBRARIES[QUANTISED]).sageattn
    # Some releases subtract the keys' mean in place, and these keys may lie in a cache.
    result: Tensor = sageattn(query, key.clone(), value, tensor_layout="NHD")
    return result


KERNELS: dict[str, Kernel] = {
    "torch": _torch,
    JITTERED: _jittered,
    **{name: partial(_preferring, backend) for name, backend in _BACKENDS.items()},
    "flash-3": _flash_3,
    QUANTISED: _sage,
}


def is_installed(kernel: str) -> bool:
    return kernel not in _LIBRARIES or find_spec(_LIBRARIES[kernel]) is not None


def exact_kernels() -> list[str]:
    """Those worth trying against torch's own choice."""
    return [*filter(is_installed, [*_BACKENDS, "flash-3"])]
