"""What a model's folder holds. This module loads no torch."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from worldengine.errors import CheckpointMismatch, ModelUnavailable

WEIGHTS = "diffusion_pytorch_model.safetensors"
HISTORY_TENSOR = "history_patch_embedding.weight"
FORMAT = 1
"""Of the `worldengine` entry that our own checkpoints have in `config.json`."""


def weight_files(folder: Path) -> list[Path]:
    for pattern in (WEIGHTS, "*.safetensors", "diffusion_pytorch_model.bin", "*.pt"):
        if found := sorted(folder.glob(pattern)):
            return found if found[0].suffix == ".safetensors" else found[:1]
    raise ModelUnavailable(
        f"{folder} holds no weights. Give the folder that has the .safetensors or .pt file."
    )


def read_config(path: Path) -> dict[str, Any]:
    """A `config.json`; empty if there is none."""
    if not path.exists():
        return {}
    try:
        config = json.loads(path.read_bytes())
        newer = config.get("worldengine", {}).get("format", FORMAT) > FORMAT
    except (ValueError, AttributeError, TypeError) as error:
        raise CheckpointMismatch(f"{path} is not a model's config; download it again.") from error
    if newer:
        raise CheckpointMismatch(f"A later release wrote {path}; upgrade worldengine to load it.")
    return dict(config)


def has_history(files: list[Path]) -> bool:
    """From the files' headers. A damaged file is left for the loader to report."""
    for path in files:
        with suppress(SafetensorError, OSError), safe_open(path, "numpy") as header:
            if HISTORY_TENSOR in header.keys():  # noqa: SIM118
                return True
    return False
