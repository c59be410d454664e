"""Running a network whose weights stay in the host's memory, and visit the device in parts."""

from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

PART_BYTES = 100e6


def offload(module: nn.Module, device: torch.device) -> None:
    """From now on, each part of about `PART_BYTES` is on the device only while it runs."""
    tensors: dict[str, Tensor] = dict(module.named_parameters()) | dict(module.named_buffers())
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    is_large = sum(tensor.nbytes for tensor in tensors.values()) > PART_BYTES
    if is_container or (is_large and any(module.children())):
        module._apply(lambda tensor: tensor.to(device), recurse=False)
        for child in module.children():
            offload(child, device)
    elif tensors:
        module.forward = partial(_visit, module, module.forward, tensors, device, Lock())


def _visit(
    module: nn.Module,
    forward: Callable[..., Any],
    tensors: dict[str, Tensor],
    device: torch.device,
    lock: Lock,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """One thread at a time, since the module's own tensors are swapped for the device's."""
    with lock, _reparametrize_module(module, {name: x.to(device) for name, x in tensors.items()}):
        return forward(*args, **kwargs)
