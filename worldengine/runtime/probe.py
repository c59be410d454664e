"""Asks NVIDIA's driver about the GPU directly, since importing torch takes seconds."""

import ctypes
import sys
from importlib.metadata import version

_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR


def missing_gpu(device: str | None, needed_gb: float) -> str | None:
    """Why models that need so much GPU memory cannot run on this device, or None if they can."""
    kind, _, index = (device or "cuda").partition(":")
    if kind != "cuda":
        return f"the device is {device}"
    if (card := describe(int(index) if index.isdecimal() else 0)) is None:
        return "no CUDA GPU was found"
    size, generation = card
    if size < needed_gb * 1e9:
        return f"the GPU has {size / 1e9:.0f} GB, and {needed_gb:g} GB are needed"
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
