"""From a scene to the depth of a world's first frame, and a cloud of all that the user gave."""

from dataclasses import dataclass, replace

import numpy as np

from worldengine.arrays import Depth
from worldengine.camera import Camera
from worldengine.geometry.cloud import Cloud
from worldengine.geometry.depth.base import DepthSource
from worldengine.geometry.depth.completion import complete
from worldengine.geometry.patch import Patch
from worldengine.geometry.views import PosedImage
from worldengine.io.scene import Scene


@dataclass(frozen=True)
class FirstCloud:
    camera: Camera
    """The scene's, unless the estimator knew better."""
    depth: Depth
    """Of the first frame."""
    cloud: Cloud


def first_cloud(scene: Scene, estimator: DepthSource, frame_alone: bool) -> FirstCloud:
    """With `frame_alone`, the frame's depth owes nothing to what its crop leaves out.

    Networks that were trained on the depth of single frames need that.
    """
    camera, depth, views = scene.camera, scene.depth, list(scene.views)
    if scene.panorama:
        panorama = scene.panorama.with_distances(estimator)
        depth, views = panorama.view(camera, np.eye(4)).depth, panorama.faces()

    whole = scene.whole or PosedImage(scene.image, camera)
    frame = scene.frame_in(whole)
    image = whole.image.copy()
    image[frame] = scene.image
    known = np.zeros(image.shape[:2], np.float32)
    if depth is not None:
        known = known if whole.depth is None else whole.depth.copy()
        known[frame] = complete(depth)
        whole_depth = complete(known)
    elif frame_alone and scene.whole:
        camera, depth = _estimated(PosedImage(scene.image, camera), estimator, scene.calibrated)
        # The whole photo's estimate is bent to meet the frame's along their border.
        rough = estimator.estimate(image, whole.camera).depth
        known[frame] = depth / rough[frame]
        whole_depth = rough * complete(known)
        whole_depth[frame] = depth
    else:
        found, whole_depth = _estimated(
            PosedImage(image, whole.camera), estimator, scene.calibrated
        )
        camera = replace(camera, fx=found.fx, fy=found.fy)

    whole_camera = replace(whole.camera, fx=camera.fx, fy=camera.fy)
    patches = [Patch.cut(image, whole_depth, np.eye(4), whole_camera, real=True)]
    for view in views:
        assert view.depth is not None
        seen = view.image, complete(view.depth), view.pose, view.camera, view.keep
        patches.append(Patch.cut(*seen, real=True))
    return FirstCloud(camera, whole_depth[frame].copy(), Cloud(tuple(filter(len, patches))))


def _estimated(view: PosedImage, estimator: DepthSource, calibrated: bool) -> tuple[Camera, Depth]:
    camera, estimate = view.camera, estimator.estimate(view.image, view.camera)
    if calibrated or not estimate.focal_px:
        return camera, estimate.depth
    refocused = Camera.centred(camera.width, camera.height, estimate.focal_px)
    return refocused, estimate.refocused(camera, estimate.focal_px)
