"""Colour spaces named by the code points of ITU-T H.273 (CICP): HDR and wide gamuts."""

import struct
from dataclasses import dataclass

import numpy as np
from PIL import Image

from worldengine.arrays import Floats
from worldengine.io.boxes import colour_codes

_PQ, _HLG, _BT709 = 16, 18, 1
_PRIMARIES_XY = {
    _BT709: [(0.64, 0.33), (0.3, 0.6), (0.15, 0.06)],
    9: [(0.708, 0.292), (0.17, 0.797), (0.131, 0.046)],  # BT.2020
    12: [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)],  # Display P3
}
_D65_XY = 0.3127, 0.329
_WHITE_NITS = 203
"""Paper white in HDR (ITU-R BT.2408)."""
_KNEE = 0.75
"""Light above this share of white is compressed, so that highlights keep their hue and detail."""


@dataclass(frozen=True)
class ColourSpace:
    primaries: int
    transfer: int

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    def to_srgb(self, image: Image.Image) -> Image.Image:
        light_HW3 = self._light(np.arange(256) / 255).astype("f")[np.asarray(image.convert("RGB"))]
        to_xyz = _to_xyz(self.primaries)
        if self.transfer == _HLG:  # as a display of 1000 nits shows it
            light_HW3 *= (light_HW3 @ to_xyz[1])[..., None] ** 0.2 * (1000 / _WHITE_NITS)
        light_HW3 = (light_HW3 @ np.linalg.solve(_to_xyz(_BT709), to_xyz).T).clip(0)
        if self.is_hdr:
            peak_HW1 = light_HW3.max(-1, keepdims=True).clip(_KNEE)
            light_HW3 *= (1 - (1 - _KNEE) ** 2 / (peak_HW1 + 1 - 2 * _KNEE)) / peak_HW1
        curved_HW3 = 1.055 * light_HW3.clip(max=1) ** (1 / 2.4) - 0.055
        srgb_HW3 = np.where(light_HW3 < 0.0031308, 12.92 * light_HW3, curved_HW3)
        return Image.fromarray((srgb_HW3 * 255 + 0.5).astype(np.uint8))

    def _light(self, code: Floats) -> Floats:
        """The transfer function's inverse (BT.2100). Viewers show every other as sRGB's."""
        if self.transfer == _PQ:
            root = code ** (32 / 2523)
            share = ((root - 107 / 128).clip(0) / (2413 / 128 - 299 / 16 * root)) ** (8192 / 1305)
            return np.asarray(share * 10_000 / _WHITE_NITS)
        if self.transfer == _HLG:
            bright = (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12
            return np.where(code <= 0.5, code**2 / 3, bright)
        return np.where(code < 0.04045, code / 12.92, ((code + 0.055) / 1.055) ** 2.4)


def named_space(image: Image.Image, data: bytes | None) -> ColourSpace | None:
    """The space that a file names, unless that is sRGB or its ICC profile describes it."""
    profile, codes = image.info.get("icc_profile"), None
    if data and image.format == "PNG":
        codes = _png_codes(data)
    elif data and image.format in ("AVIF", "HEIF"):
        codes = colour_codes(data)
    for primaries, transfer in filter(None, (codes, profile and _profile_codes(profile))):
        space = ColourSpace(primaries if primaries in _PRIMARIES_XY else _BT709, transfer)
        if space.is_hdr or (space.primaries != _BT709 and not profile):
            return space
    return None


def _png_codes(data: bytes) -> tuple[int, int] | None:
    at = 8
    while (kind := data[at + 4 : at + 8]) not in (b"cICP", b"IDAT", b""):
        at += 12 + int.from_bytes(data[at : at + 4])
    return (data[at + 8], data[at + 9]) if kind == b"cICP" else None


def _profile_codes(profile: bytes) -> tuple[int, int] | None:
    """The `cicp` tag of ICC 4.4: its type, four reserved bytes, and then the codes."""
    _, found, rest = profile.partition(b"cicp" + bytes(4))
    return struct.unpack("BB", rest[:2]) if found and len(rest) >= 2 else None


def _to_xyz(primaries: int) -> Floats:
    x, y = np.transpose([*_PRIMARIES_XY[primaries], _D65_XY])
    xyz_34 = np.stack([x, y, 1 - x - y]) / y
    return np.asarray(xyz_34[:, :3] * np.linalg.solve(xyz_34[:, :3], xyz_34[:, 3]), np.float32)
