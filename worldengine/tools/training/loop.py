"""The one training loop.

Every random choice follows from the seed and the number of the batch, so a resumed run needs no
generator states, and two processes do exactly what one does in two turns.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic

import numpy as np
import torch
from accelerate import Accelerator, PartialState
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from worldengine.errors import StepFailed
from worldengine.tools.training.recipes import Schedule
from worldengine.tools.training.state import TrainingState, whole


class Task(nn.Module):
    """A network with its data. `forward(draw, random)` is the loss on batch number `draw`."""

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write a model folder from this module's whole state dict."""
        raise NotImplementedError


class Trainer:
    def __init__(self, task: Task, schedule: Schedule):
        self.task, self.schedule = task, schedule
        on_gpu = PartialState().device.type == "cuda"
        self.accelerator = Accelerator(cpu=not on_gpu, mixed_precision="bf16" if on_gpu else "no")
        task.to(self.accelerator.device)
        if (processes := self.accelerator.num_processes) > 1:
            # At the root, since the networks use some of a block's weights outside that block.
            fully_shard(task, mesh=init_device_mesh(self.accelerator.device.type, (processes,)))
        weights = {name: p for name, p in task.named_parameters() if p.requires_grad}
        optimiser = torch.optim.AdamW(
            weights.values(), betas=(0.9, 0.95), weight_decay=schedule.weight_decay, foreach=True
        )
        average = {name: weight.detach().clone() for name, weight in weights.items()}
        self.progress = TrainingState(weights, average, optimiser)

    def run(self, save: Callable[[], None] = lambda: None) -> Iterator[float]:
        """Train to the end or the time limit, giving each step's loss."""
        schedule, losses = self.schedule, self.progress.losses
        deadline = monotonic() + 60 * (schedule.minutes or math.inf)
        while len(losses) < schedule.steps:
            # Averaged with the loss, so that all processes stop at the same step.
            loss, late = self._step(late=monotonic() > deadline)
            losses.append(loss)
            if late or len(losses) % schedule.save_every == 0 or len(losses) == schedule.steps:
                save()
            yield loss
            if late:
                return

    def averaged(self) -> dict[str, Tensor]:
        """The task's state dict with the averaged weights. Every process must call this."""
        return whole(self.task.state_dict() | self.progress.average)

    def _step(self, late: bool) -> tuple[float, bool]:
        schedule, accelerator, progress = self.schedule, self.accelerator, self.progress
        step, total = len(progress.losses), torch.zeros((), device=accelerator.device)
        for turn in range(step * schedule.accumulate, (step + 1) * schedule.accumulate):
            draw = turn * accelerator.num_processes + accelerator.process_index
            seed = np.random.SeedSequence([schedule.seed, draw]).generate_state(1, np.uint64)
            random = torch.Generator(accelerator.device).manual_seed(int(seed[0]))
            with accelerator.autocast():
                share = self.task(draw, random) / schedule.accumulate
            accelerator.backward(share)
            total += share.detach()
        loss, lateness = accelerator.reduce(torch.stack([total, total.new_tensor(late)]), "mean")
        if not loss.isfinite():
            raise StepFailed(
                f"The loss is not finite at step {step + 1}. The last save is intact; "
                "check the data, or start again with a lower learning_rate."
            )
        nn.utils.clip_grad_norm_(progress.weights.values(), 1.0)
        progress.optimiser.param_groups[0]["lr"] = schedule.rate_at(step)
        progress.optimiser.step()
        progress.optimiser.zero_grad()
        kept = min(schedule.ema, (1 + step) / (10 + step))
        for name, weight in progress.weights.items():
            progress.average[name].lerp_(weight.detach(), 1 - kept)
        return float(loss), bool(lateness)
