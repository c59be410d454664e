"""What a group gains. Needs no GPU.

python -m benchmarks.parallel counted    # each member's share at full size, on the meta device
python -m benchmarks.parallel measured   # two one-thread members against one, on a mid-sized model
"""

import os
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from types import SimpleNamespace

import numpy as np
import psutil
import torch

from tests.support.checkpoints import frames_of, tiny_engine, tiny_world
from tests.support.devices import META, Ledger, Stander, use
from tests.support.groups import followers_of
from worldengine import Engine
from worldengine.models.magicworld import seeded
from worldengine.models.magicworld.chunk import ChunkGenerator
from worldengine.models.magicworld.transformer import save_dit
from worldengine.models.wan.dit import DiT
from worldengine.runtime.accelerator import Accelerator
from worldengine.runtime.parallel.communicator import Communicator
from worldengine.settings import Settings


class Wire:
    """A backend that moves nothing, and counts the bytes that would leave this member."""

    def __init__(self, rank):
        self.rank, self.bytes = rank, 0

    def alltoall_base(self, result, rows, received, sent):
        self.bytes += (sum(sent) - sent[self.rank]) * rows[0].nbytes
        return SimpleNamespace(wait=lambda: None)


def member_of(rank, size):
    if size == 1:
        return Communicator()
    return Communicator(rank % size, size, Wire(rank % size), member_of(rank, size // 2))


def count_member(rank, size, cache):
    """TFLOP and GB sent in a step of `magicworld` with history."""
    engine = use(Engine("magicworld", device="cpu", parallel=size, cache=cache), hollow())
    member = engine.runtime.shared(Communicator, lambda: member_of(rank, size))
    totals = []
    with Ledger() as ledger:
        model = ChunkGenerator(engine.spec(), seeded.networks(engine.spec(), engine.runtime))
        first = Stander(model, Settings(steps=1))
        first.step()
        # The work is linear in the iterations, so two short runs give that of twenty.
        for steps in (1, 2):
            world = Stander(model, Settings(steps=steps))
            world.rollout = model.restore(
                first.rollout.snapshot(), world.camera, Settings(steps=steps)
            )
            before = spent(ledger, member)
            world.step()
            totals.append(spent(ledger, member) - before)
    return totals[0] + 19 * (totals[1] - totals[0])


def hollow():
    return Accelerator(META, torch.bfloat16)


def spent(ledger, member):
    sent = sum(inner.backend.bytes for inner in member.nested()[:-1])
    return np.array([ledger.flops / 1e12, sent / 1e9])


def counted(folder):
    whole, _ = count_member(0, 1, folder)
    print(f"1 device: {whole:.0f} TFLOP", flush=True)
    for size in (8, 4, 2):
        flops, sent = np.array([count_member(rank, size, folder) for rank in range(size)]).T
        print(
            f"{size} devices: {flops.sum():.0f} TFLOP, {flops.sum() / whole - 1:.1%} repeated; "
            f"at most {flops.max():.0f} TFLOP and {sent.max():.2f} GB sent for one",
            flush=True,
        )


def measured(folder):
    """The encoders and the VAE are the tests' tiny ones."""
    torch.set_num_threads(1)
    tiny = tiny_engine("magicworld").load().generator.dit.config
    torch.manual_seed(0)
    dit = DiT(replace(tiny, dim=512, ffn_dim=2048, num_heads=8, num_layers=14))
    save_dit(dit, model := Path(folder, "mid"), {"model": "magicworld"})
    seconds = {}
    for size in (2, 1):
        with tiny_engine(model, size=(64, 96), parallel=size, cache=folder) as engine:
            tiny_world(engine).step("w")
            world = tiny_world(engine, steps=20)
            members = [psutil.Process(), *followers_of(os.getpid())]
            before = clocks(members)
            frames_of(world, "ww")
            wall, *busy = (clocks(members) - before) / 2
        seconds[size] = np.array([wall, max(busy)])
        print(f"{size}: {wall:.2f} s a step, {max(busy):.2f} s of the busiest member's CPU time")
    print("gain: {:.2f} by the clock, {:.2f} by CPU time".format(*seconds[1] / seconds[2]))


def clocks(processes):
    return np.array([perf_counter(), *(sum(process.cpu_times()[:2]) for process in processes)])


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        {"counted": counted, "measured": measured}[sys.argv[1]](folder)
