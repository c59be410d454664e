"""Reading weight files, and putting their tensors into networks strictly."""

import hashlib
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from worldengine.errors import CheckpointMismatch, ModelUnavailable
from worldengine.runtime.context import Progress
from worldengine.runtime.progress import reporting

Tensors = dict[str, Tensor]
Network = TypeVar("Network", bound=nn.Module)

_SAMPLE = 4096


class WrongTensors(CheckpointMismatch):
    def __init__(self, source: Path, differences: list[str]):
        more = f" and {len(differences) - 3} more" if len(differences) > 3 else ""
        super().__init__(
            f"{source} is not the expected checkpoint: {'; '.join(differences[:3])}{more}. "
            "Replace it; `worldengine doctor --weights` lists every difference."
        )
        self.differences = differences


@dataclass(frozen=True)
class Checkpoint(Generic[Network]):
    """A network whose tensors have been checked, and still lie in the mapped file."""

    title: str
    network: Network

    def fingerprint(self) -> str:
        """Tells weights apart from a sample of each tensor. Take it before `place`."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.network.state_dict().items()):
            values = tensor.flatten()
            if len(values) > 3 * _SAMPLE:
                starts = (0, len(values) // 2, len(values) - _SAMPLE)
                values = torch.cat([values[start : start + _SAMPLE] for start in starts])
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(values.cpu().float().numpy().tobytes())
        return digest.hexdigest()

    def place(
        self,
        device: torch.device,
        dtype: torch.dtype,
        progress: Progress | None,
        precise: tuple[str, ...] = (),
    ) -> Network:
        """Read the weights onto a device. Those whose names start as in `precise` stay float32."""
        tensors = self.network.state_dict()
        size = sum(tensor.nbytes for tensor in tensors.values())
        with reporting(progress, f"Loading {self.title}", size) as advance:
            for name, tensor in tensors.items():
                wanted = torch.float32 if name.startswith(precise) else dtype
                tensors[name] = tensor.to(device, wanted, copy=True)
                advance(tensor.nbytes)
        self.network.load_state_dict(tensors, assign=True)
        return self.network.to(device)


def read_tensors(path: Path, entry: str | None = None) -> Tensors:
    """Map a safetensors or torch file, or the named entry of it. No code in it is run."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise CheckpointMismatch(
            f"{path} holds Python objects besides tensors, and loading them could run code. "
            "Replace it with the released file."
        ) from error
    except PermissionError as error:
        raise ModelUnavailable(f"{path} may not be read; change its permissions.") from error
    except (SafetensorError, RuntimeError, OSError, EOFError) as error:
        raise CheckpointMismatch(
            f"{path} is truncated or is not a weight file. Delete it and download it again."
        ) from error
    if isinstance(content, dict):
        content = content.get(entry, content)
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise WrongTensors(path, [f"it has no {entry!r} entry" if entry else "it is no state dict"])
    return dict(content)


@contextmanager
def sizing(source: Path) -> Iterator[None]:
    """Build a network without weights from the shapes of tensors, which may not be there."""
    try:
        with torch.device("meta"):
            yield
    except KeyError as error:
        raise WrongTensors(source, [f"{error.args[0]} is missing"]) from None
    except (ValueError, IndexError, ZeroDivisionError) as error:
        raise WrongTensors(source, [f"its sizes make no network ({error})"]) from None


def fill(network: nn.Module, tensors: Tensors, source: Path) -> None:
    """Give `network` exactly these tensors, without copying them."""
    expected = network.state_dict()
    differences = [f"{name} is missing" for name in expected if name not in tensors]
    for name, tensor in tensors.items():
        if name not in expected:
            differences.append(f"{name} is unexpected")
        elif tensor.shape != expected[name].shape:
            differences.append(f"{name} is {list(tensor.shape)}, not {list(expected[name].shape)}")
        elif not tensor.is_floating_point():
            differences.append(f"{name} is {tensor.dtype}, not floating point")
    if differences:
        raise WrongTensors(source, differences)
    network.load_state_dict(tensors, assign=True)
    network.requires_grad_(False).eval()


def renamed(
    tensors: Mapping[str, Tensor], rules: Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
) -> Tensors:
    """Apply each regular-expression rule in turn to every name."""

    def rename(name: str) -> str:
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): tensor for name, tensor in tensors.items()}


def count_layers(tensors: Tensors, prefix: str) -> int:
    return len({name[len(prefix) :].split(".")[0] for name in tensors if name.startswith(prefix)})
