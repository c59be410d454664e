"""Exchanges of tensors among the members of a group, over NCCL or, between CPUs, gloo."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from threading import Thread
from typing import Any

import torch
from torch import Tensor, distributed

TIMEOUT = timedelta(minutes=10)
"""How long a member waits for one that is alive and behind, as it may be while it compiles."""

dist: Any = distributed  # its classes are made at run time, and have no public types


@dataclass
class Communicator:
    """Consecutive members that make the same exchanges in the same order.

    Every exchange is one all-to-all with uneven parts, so no size has to divide evenly. The
    default is one member alone, which exchanges nothing.
    """

    rank: int = 0
    size: int = 1
    backend: Any = None
    half: "Communicator | None" = None
    """The half of the members that this one is in."""
    calls: int = 0

    def nested(self) -> list["Communicator"]:
        """This one, its half, and so on down to this member alone."""
        return [self, *self.half.nested()] if self.half else [self]

    def at_most(self, size: int) -> "Communicator":
        """For work with only so many parts. Each such set of members then does all of it."""
        return next(inner for inner in self.nested() if inner.size <= size)

    def spans(self, total: int) -> list[range]:
        """Each member's share of so many items."""
        bounds = (total * rank // self.size for rank in range(self.size + 1))
        return [range(*pair) for pair in pairwise(bounds)]

    def sizes(self, total: int) -> list[int]:
        return [*map(len, self.spans(total))]

    def share(self, whole: Tensor, dim: int) -> Tensor:
        """This member's part of a tensor that every member has."""
        span = self.spans(whole.shape[dim])[self.rank]
        return whole.narrow(dim, span.start, len(span))

    def exchange(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send each member its count of `rows`, in order, and join the rows that they send."""
        if self.size == 1:
            return rows
        self.calls += 1
        result = rows.new_empty(sum(received), *rows.shape[1:])
        self.backend.alltoall_base(result, rows.contiguous(), received, sent).wait()
        return result

    def gather(self, part: Tensor, sizes: Sequence[int], dim: int) -> Tensor:
        """All members' parts, whose lengths along `dim` are `sizes`, joined."""
        rows = part.movedim(dim, 0)
        whole = self.exchange(torch.cat([rows] * self.size), [len(rows)] * self.size, sizes)
        return whole.movedim(0, dim)

    def abort(self) -> None:
        """From any thread: release whatever waits on the device for a member that is gone."""
        for inner in self.nested()[:-1]:
            # NCCL releases its kernels at once, but returns only when no CUDA graph holds them.
            aborting = Thread(target=inner.backend.abort, daemon=True)
            aborting.start()
            aborting.join(1)


def connect(rendezvous: str, rank: int, size: int, device: torch.device) -> Communicator:
    """Meet the other members through a file. Every socket is on the loopback interface.

    The backends are made directly. Torch's default process group, which its device meshes need,
    is one to a process: it would allow one engine, and none in a program that has its own group.
    """
    store, communicator = dist.FileStore(rendezvous), Communicator()
    while (members := 2 * communicator.size) <= size:
        index, place = divmod(rank, members)
        prefixed = dist.PrefixStore(f"{members}/{index}", store)
        backend = (_nccl if device.type == "cuda" else _gloo)(prefixed, place, members)
        communicator = Communicator(place, members, backend, communicator)
    return communicator


def _nccl(store: object, rank: int, size: int) -> Any:
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = TIMEOUT
    return dist.ProcessGroupNCCL(store, rank, size, options)


def _gloo(store: object, rank: int, size: int) -> Any:
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._devices = TIMEOUT, [gloo.create_device(hostname="127.0.0.1")]
    return gloo(store, rank, size, options)
