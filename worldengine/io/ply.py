"""The cloud as a file that MeshLab, Blender and Open3D open."""

import numpy as np

from worldengine.arrays import Floats, Mask, Pixels


def to_ply(xyz_N3: Floats, rgb_N3: Pixels, invented_N: Mask) -> bytes:
    vertices = np.empty(len(xyz_N3), [("xyz", "<f4", 3), ("rgb", "u1", 3), ("invented", "u1")])
    vertices["xyz"], vertices["rgb"], vertices["invented"] = xyz_N3, rgb_N3, invented_N
    header = [
        "ply",
        "format binary_little_endian 1.0",
        "comment metres; x right, y down, z forward from the first camera",
        f"element vertex {len(vertices)}",
        *(f"property float {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue", "invented")),
        "end_header\n",
    ]
    return "\n".join(header).encode() + vertices.tobytes()
