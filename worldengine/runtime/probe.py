"""Asks NVIDIA's driver about the GPU directly, since importing torch takes seconds."""

import ctypes
import sys
from importlib.metadata import version

NEEDED_BYTES = 20e9
_WORLD_BYTES = 4e9

_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR


def missing_gpu(device: str | None = None) -> str | None:
    """Why the large models cannot run on this torch device, or None if they can."""
    if (device or "cuda").partition(":")[0] != "cuda":
        return f"the device is {device}"
    if (card := _card(device)) is None:
        return "no CUDA GPU was found"
    size, generation = card
    if size < NEEDED_BYTES:
        return f"the GPU has {size / 1e9:.0f} GB, and the large models need 20 GB"
    if generation < 8:
        return "the GPU has no bfloat16; the large models need an A100, an RTX 30 or later"
    if version("torch").endswith("+cpu"):
        return "there is a GPU, but the installed torch is a CPU build"
    return None


def reserved_bytes(models: int) -> float:
    """What so many large models take before any world is open.

    One, with the encoders, Depth Pro and a step's scratch, counts 11 GB, and 2 GB are allowed for
    CUDA itself, graphs and fragmentation. Another adds a transformer and perhaps a causal window.
    """
    return 13e9 + 6e9 * (models - 1)


def too_small(device: str | None, models: int) -> str | None:
    """Why this GPU cannot hold so many large models and an open world, or None if it can."""
    size, _ = _card(device) or (0, 0)
    if size < (needed := reserved_bytes(models) + _WORLD_BYTES):
        has, needs = size // 1e9, needed / 1e9
        return f"the GPU has {has:.0f} GB, and {models} large models need {needs:.0f} GB"
    return None


def _card(device: str | None) -> tuple[int, int] | None:
    index = (device or "").partition(":")[2]
    return describe(int(index) if index.isdecimal() else 0)


def describe(index: int) -> tuple[int, int] | None:
    """A GPU's bytes of memory and major compute capability."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    card, size, major = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(card), index)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(size), card)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, card)
    )
    return None if failed else (size.value, major.value)
