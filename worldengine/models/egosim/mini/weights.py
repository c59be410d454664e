"""A `mini` folder: `config.json` beside half-precision weights."""

import json
from hashlib import sha256
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from worldengine.errors import CheckpointMismatch
from worldengine.family import FOLDER_FORMAT
from worldengine.models.egosim.mini.network import Mini, MiniConfig
from worldengine.models.egosim.specs import MINI

_WEIGHTS = "model.safetensors"


def save_mini(config: MiniConfig, weights: dict[str, Tensor], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: weight.half() for name, weight in weights.items()}, folder / _WEIGHTS)
    ours = {"model": MINI.name, "format": FOLDER_FORMAT, "network": config.model_dump()}
    (folder / "config.json").write_text(json.dumps({"worldengine": ours}, indent=1))


def load_mini(folder: Path) -> tuple[Mini, str]:
    """The network, and a digest of its files."""
    try:
        config, weights = (folder / "config.json").read_bytes(), (folder / _WEIGHTS).read_bytes()
        network = Mini(MiniConfig(**json.loads(config)["worldengine"]["network"]))
        network.load_state_dict(load(weights))
    except (OSError, KeyError, ValueError, RuntimeError, SafetensorError) as error:
        raise CheckpointMismatch(f"{folder} is not a whole mini model: {error}") from error
    return network.eval().requires_grad_(False), sha256(config + weights).hexdigest()[:16]
