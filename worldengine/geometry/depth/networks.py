"""Depth Pro and Depth Anything. transformers' own image processors would need torchvision."""

import math
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.functional import interpolate
from transformers import AutoModelForDepthEstimation, PreTrainedModel

from worldengine.arrays import Floats, Pixels
from worldengine.camera import Camera
from worldengine.errors import CheckpointMismatch, StepFailed
from worldengine.geometry.depth.base import FAR_M, NEAR_M, DepthSource, Estimate
from worldengine.geometry.depth.metric import to_metres
from worldengine.runtime.accelerator import Accelerator, open_accelerator
from worldengine.runtime.context import Runtime
from worldengine.runtime.lazy import Lazy
from worldengine.runtime.offload import offload
from worldengine.runtime.progress import reporting


class DepthPro:
    """Metric depth and a focal length."""

    name = "depth-pro"

    def __init__(self, model: PreTrainedModel, accelerator: Accelerator) -> None:
        self._model, self._accelerator = _placed(model, accelerator), accelerator
        self._side = round(model.config.patch_size / min(model.config.scaled_images_ratios))

    def estimate(self, image: Pixels, camera: Camera) -> Estimate:
        with self._accelerator.running():
            image_13HW = 2 * _floats(image, self._accelerator) - 1
            square_13HW = interpolate(image_13HW, (self._side, self._side), mode="bilinear")
            output = self._model(square_13HW.to(self._model.dtype))
            # The network's inverse depth is for a focal length equal to the picture's width.
            inverse_HW = _at_size(output.predicted_depth, camera) * (camera.width / camera.fx)
        depth = (1 / inverse_HW.clip(1 / FAR_M, 1 / NEAR_M)).astype("float32")
        fov_deg = 0.0 if output.field_of_view is None else float(output.field_of_view)
        if not 1 < fov_deg < 170:
            return Estimate(depth)
        return Estimate(depth, camera.width / 2 / math.tan(math.radians(fov_deg) / 2))


class DepthAnything:
    """Disparity up to scale and shift, which `to_metres` then fixes."""

    name = "depth-anything"

    def __init__(self, model: PreTrainedModel, accelerator: Accelerator) -> None:
        self._model, self._accelerator = _placed(model, accelerator), accelerator
        # It was trained at 518 pixels; a CPU gets a third of that work, to start a world sooner.
        self._short_side = 518 if accelerator.device.type == "cuda" else 308
        imagenet = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]
        self._mean, self._std = torch.tensor(imagenet, device=accelerator.device)[..., None, None]

    def estimate(self, image: Pixels, camera: Camera) -> Estimate:
        patch, scale = self._model.config.patch_size, self._short_side / min(image.shape[:2])
        size = [round(side * scale / patch) * patch for side in image.shape[:2]]
        with self._accelerator.running():
            image_13HW = _floats(image, self._accelerator)
            image_13HW = interpolate(image_13HW, size, mode="bicubic", antialias=True)
            output = self._model(((image_13HW - self._mean) / self._std).to(self._model.dtype))
            disparity_HW = _at_size(output.predicted_depth, camera)
        return Estimate(Lazy(lambda: to_metres(disparity_HW, camera)))


def load(folder: Path, runtime: Runtime) -> DepthSource:
    """Load either network from a folder in transformers' layout, strictly."""
    accelerator = open_accelerator(runtime)
    try:
        with reporting(runtime.progress, "Loading depth", 1) as advance:
            model, report = AutoModelForDepthEstimation.from_pretrained(
                folder,
                # While it loads, this is torch's default type, also for steps on other threads.
                dtype=torch.float32,
                use_safetensors=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
            advance(1)
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise CheckpointMismatch(
            f"The depth network in {folder} is missing, truncated or damaged ({cause}). "
            "Download it again."
        ) from error
    for kind in ("missing", "unexpected", "mismatched"):
        if names := sorted(report[f"{kind}_keys"]):
            raise CheckpointMismatch(
                f"The depth network in {folder} has {len(names)} {kind} tensors, "
                f"such as {names[0]}. Download it again."
            )
    if accelerator.device.type == "cuda":
        model.half()  # not bf16: its 8 bits would cut smooth ground into terraces
    match model.config.model_type:
        case "depth_pro":
            return DepthPro(model, accelerator)
        case "depth_anything":
            return DepthAnything(model, accelerator)
    raise CheckpointMismatch(f"{folder} holds neither Depth Pro nor Depth Anything.")


def _placed(model: PreTrainedModel, accelerator: Accelerator) -> PreTrainedModel:
    with accelerator.running():
        if accelerator.small:
            offload(model.cpu(), accelerator.device)
        else:
            torch.nn.Module.to(model, accelerator.device)
    return model


def _floats(image: Pixels, accelerator: Accelerator) -> Tensor:
    return torch.tensor(image, device=accelerator.device).permute(2, 0, 1)[None] / 255


def _at_size(values_1hw: Tensor, camera: Camera) -> Floats:
    size = camera.height, camera.width
    values_HW = interpolate(values_1hw[None].float(), size, mode="bilinear")[0, 0].cpu()
    if not values_HW.isfinite().all():
        raise StepFailed("The depth network gave NaN. The world is unchanged; try again.")
    return values_HW.numpy()
