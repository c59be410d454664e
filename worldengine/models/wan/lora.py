"""LoRA files for the transformer, in the forms that PEFT, diffusers, Kohya and ComfyUI write.

diffusers' own LoRA converters drop what PEFT cannot hold (the `diff` of norms, `diff_m`, the patch
embedding), so only its table of tensor names is used. Here every tensor is applied or refused.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from worldengine.errors import CheckpointMismatch
from worldengine.models.wan.dit import DiT
from worldengine.runtime.tensors import Tensors, read_tensors

_KEY = re.compile(
    r"(?:(?:base_model|model|diffusion_model|transformer|pipe\.dit)\.|lora_unet_+)*(?P<layer>.+?)\."
    r"(?:lora[._](?P<side>A|B|down|up)(?:\.\w+)?\.(?P<part>weight|bias)|(?P<kind>alpha|diff\w*))"
)
_ROLES = {"A": "down", "B": "up"}
_DIFFERENCES = {"diff": "weight", "diff_b": "bias", "diff_m": "modulation"}
_WIDTH_OF_14B = 5120


@dataclass(frozen=True)
class Delta:
    """Adds `scale` times a tensor, or times the product of a pair, to one of the network's."""

    target: str
    scale: float
    factors: tuple[Tensor, ...]

    def fits(self, tensor: Tensor) -> bool:
        if len(self.factors) == 1:
            return self.factors[0].squeeze().shape == tensor.squeeze().shape
        up, down = (factor.flatten(1) for factor in self.factors)
        product = len(up), down.shape[1]
        return up.shape[1] == len(down) and product == (len(tensor), tensor[0].numel())

    def add_to(self, tensor: Tensor) -> None:
        first, *second = (factor.to(tensor) for factor in self.factors)
        change = first.flatten(1) @ second[0].flatten(1) if second else first
        tensor.add_(change.view(tensor.shape), alpha=self.scale)


@dataclass(frozen=True)
class Lora:
    identity: str
    """From the file's contents and the scale, whatever the file is called."""
    changes: tuple[Delta, ...]


def open_lora(path: Path, scale: float, dit: DiT) -> Lora:
    """Read a file and check it against `dit`, or raise `CheckpointMismatch` with its faults."""
    tensors, weights = read_tensors(path), dit.state_dict()
    if dit.config.dim != _WIDTH_OF_14B and any(_WIDTH_OF_14B in t.shape for t in tensors.values()):
        raise CheckpointMismatch(f"{path} is a LoRA for Wan's 14B model. Use one for Wan2.1 1.3B.")
    names, default_scale = _spellings(weights), _stated_scale(path)
    changes, applied = [], set()
    for layer, keys in _by_layer(tensors).items():
        for target, factor, used in _changes(layer, keys, tensors, default_scale):
            if name := names.get(target.replace(".", "_")):
                factors = tuple(tensors[key] for key in used if key != keys.get("alpha"))
                change = Delta(name, scale * factor, factors)
                if change.fits(_part_for(change, weights[name], dit)):
                    changes.append(change)
                    applied.update(used)
    faults = [
        f"{key} {list(tensor.shape)} "
        + ("holds NaN or infinity" if key in applied else "fits nothing")
        for key, tensor in sorted(tensors.items())
        if key not in applied or not tensor.float().isfinite().all()
    ]
    if faults or not changes:
        more = f" and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise CheckpointMismatch(
            f"{path} is no LoRA for this model: {'; '.join(faults[:3]) or 'it is empty'}{more}. "
            "Use a plain LoRA of the transformer of Wan2.1 1.3B."
        )
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(repr([change.scale for change in changes]).encode())
    return Lora(f"lora {digest.hexdigest()[:12]} at {scale:g}", tuple(changes))


def merge(dit: DiT, loras: Sequence[Lora]) -> None:
    """Change the weights in place. Sums are float32, so each weight is rounded once."""
    by_target: dict[str, list[Delta]] = defaultdict(list)
    for lora in loras:
        for change in lora.changes:
            by_target[change.target].append(change)
    weights = dit.state_dict()
    for name, changes in by_target.items():
        total = weights[name].float()
        for change in changes:
            change.add_to(_part_for(change, total, dit))
        weights[name].copy_(total)


def save_lora(pairs: Mapping[str, tuple[Tensor, Tensor]], path: Path) -> None:
    """Write each layer's down and up matrices, under names that ComfyUI and diffusers also read."""
    tensors = {
        f"diffusion_model.{layer}.lora_{side}.weight": matrix.contiguous()
        for layer, pair in pairs.items()
        for side, matrix in zip("AB", pair, strict=True)
    }
    save_file(tensors, path)


def _by_layer(tensors: Tensors) -> dict[str, dict[str, str]]:
    """For each layer that the file names, its keys by role."""
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(tensors):
        if found := _KEY.fullmatch(key):
            side = _ROLES.get(found["side"], found["side"])
            layers[found["layer"]][found["kind"] or f"{side} {found['part']}"] = key
    return layers


def _changes(
    layer: str, keys: dict[str, str], tensors: Tensors, stated: Callable[[str, int], float]
) -> list[tuple[str, float, list[str]]]:
    """What a layer's keys change: each target, its scale, and the keys that it uses."""
    changes = [(f"{layer}.{part}", 1.0, [keys[k]]) for k, part in _DIFFERENCES.items() if k in keys]
    if "diff" in keys:  # of a tensor that is no layer's weight, such as `blocks.0.modulation`
        changes.append((layer, 1.0, [keys["diff"]]))
    pair = [keys[role] for role in ("up weight", "down weight") if role in keys]
    if len(pair) == 2 and all(tensors[key].ndim > 1 and tensors[key].numel() for key in pair):
        rank = len(tensors[pair[1]])
        scale = stated(layer, rank)
        if "alpha" in keys and tensors[keys["alpha"]].numel() == 1:
            scale, pair = float(tensors[keys["alpha"]]) / rank, [*pair, keys["alpha"]]
        changes.append((f"{layer}.weight", scale, pair))
        if "up bias" in keys:
            changes.append((f"{layer}.bias", scale, [keys["up bias"]]))
    return changes


def _stated_scale(path: Path) -> Callable[[str, int], float]:
    """A layer's scale from its rank, by the config that PEFT or diffusers saved; else 1."""
    config: dict[str, Any] = {}
    beside = path.with_name("adapter_config.json")
    try:
        if path.stem == "adapter_model" and beside.exists():
            config = json.loads(beside.read_bytes())
        elif path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                packed = json.loads((file.metadata() or {}).get("lora_adapter_metadata", "{}"))
            config = {key.removeprefix("transformer."): value for key, value in packed.items()}
        stated = config.get("alpha_pattern") or {}
        if "lora_alpha" in config:
            stated = stated | {".*": config["lora_alpha"]}
        alphas = [(re.compile(rf"(.*\.)?({key})"), float(alpha)) for key, alpha in stated.items()]
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise CheckpointMismatch(f"The config of the LoRA {path} is damaged: {error}.") from error

    def scale(layer: str, rank: int) -> float:
        divisor = rank**0.5 if config.get("use_rslora") else rank
        return next((alpha / divisor for key, alpha in alphas if key.fullmatch(layer)), 1.0)

    return scale


def _spellings(weights: Tensors) -> dict[str, str]:
    """Our name for each tensor, by its own and by diffusers', with underscores as Kohya has."""
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    own = {name: name for name in weights}
    spellings = own | convert_wan_transformer_to_diffusers(dict(own))
    return {spelling.replace(".", "_"): name for spelling, name in spellings.items()}


def _part_for(change: Delta, tensor: Tensor, dit: DiT) -> Tensor:
    """A text-to-video model's patch embedding reads only the noise, which is our first channels."""
    if change.target == "patch_embedding.weight" and not change.fits(tensor):
        return tensor[:, : dit.config.out_dim]
    return tensor
