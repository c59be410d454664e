"""The one place that decides on the device. It asks NVIDIA's driver, since torch loads slowly."""

import ctypes
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from worldengine.errors import InvalidInput, ModelUnavailable

_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
_FIRST_DRIVER = {12: 525, 13: 580}


class Card(NamedTuple):
    total_bytes: int
    generation: int
    """The major compute capability."""
    driver_cuda: int
    """The newest major version of CUDA that the driver runs."""


def choose_device(device: str | None) -> str:
    """The named torch device, or else a GPU that torch can use, or else the CPU."""
    return device or ("cpu" if _unusable(None) else "cuda")


def require_gpu(model: str, device: str | None, needed_gb: float) -> None:
    """Refuse to run a large model on anything but a fitting GPU, or a device named for it."""
    if _is_cuda(device) and (reason := missing_gpu(device, needed_gb)):
        if device:
            raise InvalidInput(f"The device {device!r} cannot be used for {model}: {reason}.")
        raise ModelUnavailable(
            f"{model} needs a GPU, and {reason}. To run it on the CPU all the same, which takes "
            "hours at full size, give --device cpu."
        )


def missing_gpu(device: str | None, needed_gb: float) -> str | None:
    """Why models that need so much GPU memory cannot run on this device, or None if they can."""
    if reason := _unusable(device):
        return reason
    card = _card(device)
    assert card is not None
    if card.generation < 8:
        return "the GPU has no bfloat16; the large models need an A100, an RTX 30 or later"
    if card.total_bytes < needed_gb * 1e9:
        return f"the GPU has {card.total_bytes / 1e9:.0f} GB, where {needed_gb:g} GB are needed"
    return None


def missing_compiler() -> str | None:
    """Why Triton could not build the small Python extension that launches its kernels."""
    compiler = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
    if not compiler:
        return "there is no C compiler; install gcc"
    command = [compiler, f"-I{sysconfig.get_path('include')}", "-fsyntax-only", "-xc", "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode:
        return f"{compiler} cannot compile against Python.h; install python3-dev"
    return None


def describe(index: int) -> Card | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    card, size, major, cuda = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(card), index)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(size), card)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, card)
        or driver.cuDriverGetVersion(ctypes.byref(cuda))
    )
    return None if failed else Card(size.value, major.value, cuda.value // 1000)


@cache
def torch_cuda() -> int | None:
    """The major version of CUDA that the installed torch was built for."""
    package = find_spec("torch")
    assert package is not None
    version = runpy.run_path(str(Path(str(package.origin)).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else None


def _unusable(device: str | None) -> str | None:
    if not _is_cuda(device):
        return f"the device is {device}"
    if (card := _card(device)) is None:
        return "no CUDA GPU was found"
    if (built_for := torch_cuda()) is None:
        return "the installed torch is a CPU build; install a CUDA build of it"
    if card.driver_cuda < built_for:
        return (
            f"the NVIDIA driver runs only CUDA {card.driver_cuda}, while this torch needs CUDA "
            f"{built_for}; install driver {_FIRST_DRIVER.get(built_for, 580)} or later, or get a "
            "CUDA 12 build with TORCH_BUILD=cu126 (see Deployment in the docs)"
        )
    return None


def _is_cuda(device: str | None) -> bool:
    return (device or "cuda").partition(":")[0] == "cuda"


def _card(device: str | None) -> Card | None:
    index = (device or "").partition(":")[2]
    return describe(int(index) if index.isdecimal() else 0)
