"""Footage to samples: latents, guides and features, made by the code that makes them in a walk."""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from shutil import rmtree

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from worldengine.arrays import Depth, Pixels, Pose
from worldengine.camera import Camera
from worldengine.errors import InvalidInput
from worldengine.geometry.depth.base import DepthSource
from worldengine.geometry.depth.completion import complete
from worldengine.io.photo import Size
from worldengine.io.posed import PosedClip
from worldengine.models.magicworld.guide import point_cloud_video
from worldengine.models.magicworld.retrieval import History, LatentFrames
from worldengine.models.wan.encoders import Encoders
from worldengine.models.wan.pixels import to_video
from worldengine.models.wan.rays import latent_poses, relative
from worldengine.tools.training.sources import Footage

FORMAT = 1


@dataclass(frozen=True)
class Preparer:
    """Cuts clips into windows of `frames`, each starting on the last frame of the one before."""

    encoders: Encoders
    depth: DepthSource | None
    """None for a model without guide and history."""
    size: Size
    frames: int
    stride: int
    """Video frames in a latent frame."""
    text_len: int
    root: Path

    def folder(self, footage: Footage) -> Path:
        """Named for all that the samples depend on, so that stale ones are never used."""
        files = [
            (str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in footage.files()
        ]
        networks = self.encoders.fingerprint, self.depth and self.depth.name
        key = FORMAT, footage, footage.text, files, networks, self.size, self.frames, self.text_len
        return self.root / sha256(repr(key).encode()).hexdigest()[:24]

    @torch.inference_mode()
    def prepare(self, footage: Footage, scratch: str) -> None:
        """`scratch` names a folder that no other process uses."""
        folder, partial = self.folder(footage), self.root / scratch
        if folder.exists():
            return
        try:
            clip = footage.read(self.size)
        except InvalidInput as error:
            raise InvalidInput(f"{footage.files()[0]}: {error}") from None
        rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        prompt = self.encoders.prompt
        texts = {"text": prompt(footage.text, self.text_len), "no_text": prompt("", self.text_len)}
        for number, sample in enumerate(self._samples(clip)):
            tensors = {name: x.cpu().contiguous().clone() for name, x in (sample | texts).items()}
            save_file(tensors, partial / f"{number:04}.safetensors")
        partial.replace(folder)

    def _samples(self, clip: PosedClip) -> Iterator[dict[str, Tensor]]:
        encoders, history = self.encoders, History()
        for first in range(0, len(clip.frames) - self.frames + 1, self.frames - 1):
            frames = clip.frames[first : first + self.frames]
            poses = relative(clip.poses[first : first + self.frames], clip.poses[first])
            sample = {
                "latents": encoders.vae.encode(to_video(frames, encoders.device)),
                "picture": encoders.picture(frames[0]),
                "intrinsics": torch.tensor(clip.camera.intrinsics, dtype=torch.float64),
            }
            if self.depth:
                given = clip.depths[first]
                estimate = self.depth.estimate
                depth = estimate(frames[0], clip.camera).depth if given is None else complete(given)
                if not clip.metric:
                    poses = in_metres(frames, poses, depth, clip.camera, encoders.device)
                video, _ = point_cloud_video(frames[0], depth, clip.camera, poses, encoders.device)
                sample["cloud"] = encoders.vae.encode(to_video(video, encoders.device))

                latents_FCHW = sample["latents"][0].transpose(0, 1).float().cpu().numpy()
                if history.entries:
                    best = history.best(history.similarity(latents_FCHW[0]))
                    retrieved = np.concatenate([entry.latents_FCHW for entry in best])
                    sample["history"] = torch.tensor(retrieved).transpose(0, 1)[None]
                chunk = LatentFrames(
                    latents_FCHW, latent_poses(poses, self.stride), frames[:: self.stride, :0]
                )
                history = history.plus(chunk.frame(0), chunk)
            yield sample | {"poses": torch.tensor(poses)}


def in_metres(
    frames: Pixels, poses: Pose, depth: Depth, camera: Camera, device: torch.device
) -> Pose:
    """Unscaled poses, at the scale that best re-projects the first frame onto the furthest."""
    distances = np.linalg.norm(poses[:, :3, 3], axis=1)
    furthest = int(distances.argmax())
    if not distances[furthest]:
        return poses

    def scaled(share_of_depth: float) -> Pose:
        result = poses.copy()
        result[:, :3, 3] *= share_of_depth * np.median(depth) / distances[furthest]
        return result

    def error(candidate: Pose) -> float:
        ends = candidate[[0, furthest]]
        video, holes = point_cloud_video(frames[0], depth, camera, ends, device, radius_px=1)
        difference = video[1].cpu().float() - torch.tensor(frames[furthest])
        covered = ~holes[1].cpu()
        return float(difference[covered].abs().mean()) if covered.float().mean() > 0.2 else np.inf

    return min(map(scaled, np.geomspace(0.01, 2, 48)), key=error)
