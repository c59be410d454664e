"""The processes that follow a group's leader: starting, asking, watching and ending them."""

import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection, Pipe
from threading import Event, Lock, RLock, Thread
from typing import Any

from worldengine.errors import GroupLost

STOPPED_S = 3.0
"""A follower that a signal has stopped for this long is given up."""
GRACE_S = 10.0
"""Once a call has failed on one member, the others have this long to fail likewise."""

Replies = list[Future[Any]]

_POLL_S = 0.25
_MAIN = "worldengine.runtime.parallel.follower"


class Followers:
    """Members 1 and up. They live and end together.

    Each is a child that reads requests from a private socket pair. When one exits or stays
    stopped, all are killed, `on_loss` is told, and every open and later request fails with
    `GroupLost`. The kernel kills them if the leader dies.
    """

    def __init__(self, number: int, on_loss: Callable[[GroupLost], None]):
        self.folder = tempfile.mkdtemp(prefix="worldengine-group-")
        """Private to this user, and removed when the followers end."""
        self._on_loss = on_loss
        self._reason: str | None = None
        self._deadline, self._doubt = math.inf, ""
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._open: dict[tuple[int, int], Future[Any]] = {}
        self._numbers = count()
        self._state, self._sending = RLock(), Lock()
        for rank in range(1, number + 1):
            started = Event()
            Thread(target=self._keep, args=(rank, started), name="follower", daemon=True).start()
            started.wait()

    def ask(self, request: bytes) -> Replies:
        """Send a request to every follower, and give their replies to come."""
        with self._sending:
            with self._state:
                self._check()
                number, replies = next(self._numbers), [Future[Any]() for _ in self._pipes]
                self._open |= {(rank, number): reply for rank, reply in enumerate(replies, 1)}
            for pipe in self._pipes:
                with suppress(OSError):  # its keeper finds out why
                    pipe.send((number, request))
        return replies

    def wait(self, replies: Replies, timeout_s: float | None) -> list[Any]:
        if wait(replies, timeout_s).not_done:
            self.lose(f"a member has not replied for {timeout_s:g} s")
        self._check()
        return [reply.result() for reply in replies]

    def doubt(self, cause: str) -> None:
        """Lose the group unless `trust` follows soon: members may be waiting for each other."""
        with self._state:
            if not self._doubt:
                self._deadline, self._doubt = time.monotonic() + GRACE_S, cause

    def trust(self) -> None:
        with self._state:
            self._deadline, self._doubt = math.inf, ""
            self._check()

    def lose(self, cause: str) -> None:
        """End the followers because of a fault. Only the first cause counts."""
        with self._state:
            if not self._reason:
                self.end(f"The group of devices is lost: {cause}.")
                self._on_loss(GroupLost(self._reason))

    def end(self, reason: str = "The engine is closed.") -> None:
        with self._state:
            self._reason = self._reason or reason
            for process in self._processes:
                process.kill()
            for process in self._processes:
                with suppress(subprocess.TimeoutExpired):  # a faulty driver may hold it for ever
                    process.wait(5)
            shutil.rmtree(self.folder, ignore_errors=True)
            while self._open:
                self._open.popitem()[1].set_result(None)

    def _check(self) -> None:
        with self._state:
            if self._reason:
                raise GroupLost(f"{self._reason} Restore its worlds' snapshots in a new engine.")

    def _keep(self, rank: int, started: Event) -> None:
        """Start a follower and hear it. The kernel ties its life to that of this thread."""
        try:
            process, pipe = self._start(rank)
        except OSError as error:
            return self.lose(f"member {rank} could not start ({error})")
        finally:
            started.set()
        stopped_s = 0.0
        with suppress(EOFError, OSError):
            while stopped_s < STOPPED_S:
                if time.monotonic() > self._deadline:
                    return self.lose(self._doubt)
                if pipe.poll(_POLL_S):
                    number, reply = pipe.recv()
                    with self._state:
                        if waiting := self._open.pop((rank, number), None):
                            waiting.set_result(reply)
                elif os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
                    stopped_s += _POLL_S
                else:
                    stopped_s = 0
            return self.lose(f"member {rank} (process {process.pid}) is stopped")
        return self.lose(f"member {rank} (process {process.pid}) has ended")

    def _start(self, rank: int) -> tuple["subprocess.Popen[bytes]", Connection]:
        """A fresh interpreter, which never runs the user's script. Ctrl-C does not reach it."""
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", _MAIN, str(theirs.fileno()), str(rank)],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._processes.append(process)
        self._pipes.append(ours)
        return process, ours
