"""What one member of a group holds, and how a follower serves the leader's requests."""

import logging
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from threading import Thread
from typing import Any, NamedTuple

import torch

from worldengine.errors import WorldEngineError
from worldengine.runtime.accelerator import open_accelerator
from worldengine.runtime.context import GpuNeeds, Runtime
from worldengine.runtime.parallel.communicator import Communicator, connect
from worldengine.settings import Options

log = logging.getLogger(__name__)


class Key(int):
    """In a request's arguments, stands for the object that each member keeps under it."""


MEMBER, RUNTIME = Key(0), Key(1)


class Request(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    dropped: list[Key]
    """What the leader no longer refers to."""
    thread: int
    """The leader's. A follower has one for each, since cuDNN keeps its plans by thread."""
    keep: Key | None = None
    background: bool = False
    """Later requests need not wait for this one, which must exchange nothing."""


class Reply(NamedTuple):
    rank: int
    calls: int
    """The member's exchanges so far. Members whose counts differ are out of step."""
    error: str | None = None


class Member:
    def __init__(self, rank: int):
        self.rank = rank
        self.communicator = Communicator()
        self._kept: dict[Key, Any] = {MEMBER: self}
        self._thread_like = lru_cache(16)(lambda _: ThreadPoolExecutor(1))

    def open(self, options: Options, needs: GpuNeeds, first: torch.device) -> Runtime:
        """A follower's runtime, on the device that is `rank` places after the leader's."""
        device = f"cuda:{first.index + self.rank}" if first.type == "cuda" else first.type
        options = options.model_copy(update={"device": device})
        runtime = Runtime(options, lambda *_: None, needs)
        open_accelerator(runtime)
        return runtime

    def connect(self, runtime: Runtime, rendezvous: str, threads: int) -> None:
        device = open_accelerator(runtime).device
        torch.set_num_threads(threads)
        self.communicator = connect(rendezvous, self.rank, runtime.options.parallel, device)
        if self.rank:
            runtime.shared(Communicator, lambda: self.communicator)

    def reply(self, error: BaseException | None = None) -> Reply:
        calls = sum(inner.calls for inner in self.communicator.nested())
        describe = str if isinstance(error, WorldEngineError) else repr
        return Reply(self.rank, calls, describe(error) if error else None)

    def serve(self, pickled: bytes, send: Callable[[Reply], None]) -> None:
        request: Request = pickle.loads(pickled)
        arguments = [self._kept[a] if isinstance(a, Key) else a for a in request.arguments]
        for key in request.dropped:
            self._kept.pop(key, None)

        def call() -> None:
            try:
                result = request.function(*arguments)
            except Exception as error:
                if not isinstance(error, WorldEngineError):
                    log.exception("Member %d failed", self.rank)
                return send(self.reply(error))
            if request.keep is not None:
                self._kept[request.keep] = result
            return send(self.reply())

        if request.background:
            Thread(target=call, daemon=True).start()
        else:
            self._thread_like(request.thread).submit(call).result()
