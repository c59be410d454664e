"""A group as its leader sees it. The leader is member 0, the process that made the engine."""

import pickle
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from threading import get_native_id
from typing import Any, Generic, TypeVar

import torch

from worldengine.errors import GroupLost, ModelUnavailable
from worldengine.runtime.accelerator import open_accelerator
from worldengine.runtime.context import Runtime
from worldengine.runtime.parallel.communicator import TIMEOUT, Communicator
from worldengine.runtime.parallel.member import MEMBER, RUNTIME, Key, Member, Reply, Request
from worldengine.runtime.parallel.processes import Followers, Replies

T = TypeVar("T")
Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Shared(Generic[T]):
    """An object of which every member has its own. The followers' live as long as this does."""

    value: T
    key: Key


class Group:
    """Runs calls on all members at once, in one order, whichever threads make them.

    A call that fails in the same way everywhere raises its error, and the group goes on. Any
    other fault leaves the members out of step, so the followers are ended, `runtime.on_loss` is
    told, and that call and all later ones raise `GroupLost`. The followers also end when the
    runtime is closed or collected, and with this process.
    """

    def __init__(self, runtime: Runtime):
        self._accelerator = open_accelerator(runtime)
        self._member = member = Member(0)
        self._keys, self._dropped = map(Key, count(RUNTIME + 1)), deque[Key]()
        self.runtime = Shared(runtime, RUNTIME)
        size, device, on_loss = runtime.options.parallel, self._accelerator.device, runtime.on_loss

        def lost(error: GroupLost) -> None:
            if on_loss:
                on_loss(error)
            member.communicator.abort()

        self._followers = followers = Followers(size - 1, lost)
        threads = torch.get_num_threads()
        close = weakref.finalize(self, _end, followers, member, threads)
        runtime.closing.callback(close)
        try:
            me = Shared(member, MEMBER)
            opening = me, runtime.options, runtime.needs, device
            self._make(RUNTIME, Member.open, opening)
            # Members on one CPU share its cores.
            each = threads if device.type == "cuda" else max(threads // size, 1)
            self.run(Member.connect, me, self.runtime, f"{followers.folder}/rendezvous", each)
        except BaseException:
            close()
            raise

    @property
    def communicator(self) -> Communicator:
        return self._member.communicator

    def share(
        self, value: T, make: Callable[..., T], *arguments: Any, background: bool = False
    ) -> Shared[T]:
        """Have each follower `make` its counterpart of `value`, with no exchange.

        In the `background`, other threads' calls go on meanwhile.
        """
        shared = Shared(value, next(self._keys))
        weakref.finalize(shared, self._dropped.append, shared.key)
        self._make(shared.key, make, arguments, background)
        return shared

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` on every member. For a `Shared` argument, each gives its own object."""
        with self._accelerator.working():
            replies = self._ask(function, arguments)
            for reply in replies:
                reply.add_done_callback(lambda done: self._heard(done.result()))
            try:
                result = function(*(a.value if isinstance(a, Shared) else a for a in arguments))
            except Exception as error:
                self._heard(ours := self._member.reply(error))
                self._agree(ours, replies)
                raise
            except BaseException:
                self._followers.lose("a step was interrupted")
                raise
            self._agree(self._member.reply(), replies)
            return result

    def _make(
        self, key: Key, make: Callable[..., Any], arguments: Arguments, background: bool = False
    ) -> None:
        replies = self._ask(make, arguments, keep=key, background=background)
        for reply in self._followers.wait(replies, None if background else TIMEOUT.total_seconds()):
            if reply.error:
                raise ModelUnavailable(f"Member {reply.rank} of the group failed: {reply.error}")

    def _ask(self, function: Callable[..., Any], arguments: Arguments, **how: Any) -> Replies:
        keyed = tuple(a.key if isinstance(a, Shared) else a for a in arguments)
        with self._accelerator.working():
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            request = Request(function, keyed, dropped, get_native_id(), **how)
            return self._followers.ask(pickle.dumps(request))

    def _heard(self, reply: Reply | None) -> None:
        if reply and reply.error:
            self._followers.doubt(f"member {reply.rank} failed alone ({reply.error})")

    def _agree(self, ours: Reply, replies: Replies) -> None:
        followers = self._followers
        for theirs in followers.wait(replies, TIMEOUT.total_seconds()):
            if theirs.calls != ours.calls or bool(theirs.error) != bool(ours.error):
                reason = theirs.error or ours.error or "their exchanges differ"
                followers.lose(f"members 0 and {theirs.rank} are out of step ({reason})")
        followers.trust()


def _end(followers: Followers, member: Member, threads: int) -> None:
    followers.end()
    member.communicator.abort()
    torch.set_num_threads(threads)


def open_group(runtime: Runtime) -> Group:
    return runtime.shared(Group, lambda: Group(runtime))


def open_communicator(runtime: Runtime) -> Communicator:
    """This member's, which a follower already has. One device starts nothing."""
    if runtime.options.parallel == 1:
        return Communicator()
    return runtime.shared(Communicator, lambda: open_group(runtime).communicator)
