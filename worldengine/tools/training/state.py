"""What a run needs to resume, in one safetensors file that any number of processes can read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from accelerate import PartialState
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class TrainingState:
    weights: dict[str, nn.Parameter]
    """Only those that are trained."""
    average: dict[str, Tensor]
    optimiser: torch.optim.Optimizer
    losses: list[float] = field(default_factory=list)
    """One for each step done."""

    def tensors(self) -> dict[str, Tensor]:
        """Every process must call this."""
        tensors = {"losses": torch.tensor(self.losses)}
        for name, weight in self.weights.items():
            tensors |= {f"weight/{name}": weight, f"average/{name}": self.average[name]}
            tensors |= {f"{key}/{name}": x for key, x in self.optimiser.state[weight].items()}
        return whole(tensors)

    @torch.no_grad()
    def restore(self, path: Path) -> None:
        stored = load_file(path)
        self.losses[:] = stored["losses"].tolist()
        for name, weight in self.weights.items():
            weight.copy_(_placed(stored[f"weight/{name}"], weight))
            self.average[name].copy_(_placed(stored[f"average/{name}"], weight))
            if f"step/{name}" in stored:  # a weight that no loss has reached has no moments
                moments = {key: _placed(stored[f"{key}/{name}"], weight) for key in _MOMENTS}
                self.optimiser.state[weight] = moments | {"step": stored[f"step/{name}"].clone()}


def whole(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gathered from all processes onto the first one's CPU. The others get nothing."""
    gathered = ((k, x.full_tensor() if isinstance(x, DTensor) else x) for k, x in tensors.items())
    is_first = PartialState().is_main_process
    return {name: x.detach().cpu().contiguous() for name, x in gathered if is_first}


def _placed(tensor: Tensor, like: Tensor) -> Tensor:
    if isinstance(like, DTensor):
        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
    return tensor.to(like.device, copy=True)
