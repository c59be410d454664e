"""Asks NVIDIA's driver about the GPU directly, since importing torch takes seconds."""

import ctypes
import sys
from importlib.metadata import version

NEEDED_BYTES = 20e9

_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR


def missing_gpu(device: str | None = None) -> str | None:
    """Why the large models cannot run on this torch device, or None if they can."""
    kind, _, index = (device or "cuda").partition(":")
    if kind != "cuda":
        return f"the device is {device}"
    if (card := describe(int(index) if index.isdecimal() else 0)) is None:
        return "no CUDA GPU was found"
    size, generation = card
    if size < NEEDED_BYTES:
        return f"the GPU has {size / 1e9:.0f} GB, and the large models need 20 GB"
    if generation < 8:
        return "the GPU has no bfloat16; the large models need an A100, an RTX 30 or later"
    if version("torch").endswith("+cpu"):
        return "there is a GPU, but the installed torch is a CPU build"
    return None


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
