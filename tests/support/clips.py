"""Posed clips on disk, as users give them."""

import json

import numpy as np
from PIL import Image


def write_posed_clip(folder, clip):
    """Depth is stored in millimetres, so beyond 65.5 m it becomes unknown."""
    (folder / "frames").mkdir(parents=True, exist_ok=True)
    (folder / "depth").mkdir(exist_ok=True)
    frames = []
    for i, (frame, depth, pose) in enumerate(
        zip(clip.frames, clip.depths, clip.poses, strict=True)
    ):
        image_name, depth_name = f"frames/{i:03}.png", None
        Image.fromarray(frame).save(folder / image_name)
        if depth is not None:
            depth_name = f"depth/{i:03}.png"
            millimetres = np.where(depth < 65.535, np.rint(depth * 1000), 0).astype(np.uint16)
            Image.fromarray(millimetres).save(folder / depth_name)
        frames.append({"image": image_name, "depth": depth_name, "camera_to_world": pose.tolist()})
    index = {
        "width": clip.camera.width,
        "height": clip.camera.height,
        "K": clip.camera.matrix.tolist(),
        "units": "metres" if clip.metric else "unscaled",
        "frames": frames,
    }
    (folder / "cameras.json").write_text(json.dumps(index, indent=1))
