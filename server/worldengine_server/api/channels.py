"""Fan-out: each replica reads a session's stream once, and no viewer waits for another."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.concurrency import run_in_threadpool

from worldengine.errors import DiskFull, WorldEngineError
from worldengine_server import messages
from worldengine_server.api import pictures
from worldengine_server.errors import Forbidden, NotFound, StoreUnavailable
from worldengine_server.messages import NewStep, Position, Status
from worldengine_server.state import jobs, lineage
from worldengine_server.state.database import Database, new_id
from worldengine_server.state.records import FINISHED, HEADS, LIVE, SHARES, Head, SessionRecord
from worldengine_server.stores.base import START, StreamEntry
from worldengine_server.stores.listener import Listener

BACKLOG = 8
WATCH_S = 0.25
STATUS_EVERY_S = 2


class LatestStep:
    """The step that a channel has reached. Its reset and map are made once, when first wanted."""

    def __init__(self, db: Database, session: SessionRecord, at: Position | NewStep) -> None:
        self._db, self._session = db, session
        self.id, self.order = at.id, (at.epoch, at.step)
        self._made: dict[str, asyncio.Future[bytes]] = {}

    async def reset(self) -> bytes:
        return await self._once(
            "reset", lambda step: pictures.reset_message(self._db, step, self.order[0])
        )

    async def map(self) -> bytes:
        return await self._once(
            "map", lambda step: pictures.map_message(self._db, self._session, step)
        )

    async def _once(self, name: str, make: Callable[..., bytes]) -> bytes:
        def build() -> bytes:
            return make(lineage.read_step(self._db, self._session, self.id))

        made = self._made.get(name)
        if made is None or (made.done() and made.exception()):
            made = self._made[name] = asyncio.ensure_future(run_in_threadpool(build))
        return await asyncio.shield(made)


Item = bytes | str | LatestStep | WorldEngineError
"""A message, a step to reset to, or the reason to close."""


@dataclass(eq=False)
class Viewer:
    token: str | None
    """A spectator's."""
    id: str = field(default_factory=new_id)
    inspecting: bool = False
    queue: asyncio.Queue[Item] = field(default_factory=asyncio.Queue)
    _closing: bool = False

    @property
    def behind(self) -> bool:
        return self.queue.qsize() >= BACKLOG

    def send(self, item: Item) -> None:
        if self._closing:
            return
        while not isinstance(item, bytes | str) and not self.queue.empty():
            self.queue.get_nowait()
        self._closing = isinstance(item, WorldEngineError)
        self.queue.put_nowait(item)


class Channel:
    """One session's viewers on this replica."""

    def __init__(self, db: Database, session: SessionRecord, head: Head) -> None:
        self._db, self.session = db, session
        self.viewers: set[Viewer] = set()
        self._last_head = head.position
        self._known: set[Viewer] = set()
        self.latest = LatestStep(db, session, self._last_head)
        self._reached = 0, 0
        """The epoch and the step that it had at the last comparison."""
        self._status, self._status_sent = "", 0.0

    def add(self, viewer: Viewer, status: Status) -> None:
        self.viewers.add(viewer)
        viewer.send(self.latest)
        viewer.send(status.model_dump_json())

    def deliver(self, data: bytes) -> None:
        match message := messages.unpack(data)[0]:
            case NewStep() | Position():
                self._advance(message, data)
            case messages.Inspect():
                self._send(data, lambda viewer: viewer.inspecting)
            case messages.Notice(type="revoked"):
                self._check_tokens(None, self.viewers)
            case _:
                self._send(message.model_dump_json(exclude_none=True))

    def compare(self, head: Head | None, token: str | None, status: Status) -> None:
        """Catch up with whatever the stream did not bring."""
        if head is None:
            return self._send(NotFound(jobs.NO_SESSION))
        # The head just read may be ahead of the stream; the one before has had time to arrive.
        if (head.epoch, head.step.number) < self._reached:  # the store has gone back
            self.latest = LatestStep(self._db, self.session, head.position)
            self._send(self.latest)
        else:
            self._advance(self._last_head, b"")
        self._last_head, self._reached = head.position, self.latest.order
        # Likewise, a viewer that has only just come may hold a newer token than this one.
        self._check_tokens(token, self._known)
        self._known = self.viewers.copy()
        return self.report(status)

    def report(self, status: Status) -> None:
        message, now = status.model_dump_json(), time.monotonic()
        if message != self._status or now - self._status_sent > STATUS_EVERY_S:
            self._status, self._status_sent = message, now
            self._send(message)

    def _advance(self, to: Position | NewStep, data: bytes) -> None:
        before, after = self.latest, LatestStep(self._db, self.session, to)
        if after.order > before.order:
            self.latest = after
            follows = isinstance(to, NewStep) and to.parent == before.id
            self._send(data if follows and to.epoch == before.order[0] else after)

    def _check_tokens(self, token: str | None, among: set[Viewer]) -> None:
        revoked = Forbidden("The owner has revoked this link.")
        self._send(revoked, lambda viewer: viewer in among and viewer.token not in (None, token))

    def _send(self, item: Item, wanted: Callable[[Viewer], bool] = lambda _: True) -> None:
        for viewer in filter(wanted, self.viewers):
            viewer.send(self.latest if viewer.behind and isinstance(item, bytes | str) else item)


class Channels:
    def __init__(self, db: Database, listener: Listener) -> None:
        self._db = db
        self._listener = listener
        self._open: dict[str, Channel] = {}

    def streams_of(self, owner: str, spectators: bool) -> int:
        """How many streams a key has open, or else how many its links' spectators have."""
        own = (channel for channel in self._open.values() if channel.session.owner == owner)
        return sum((v.token is not None) == spectators for channel in own for v in channel.viewers)

    async def join(self, session: SessionRecord, viewer: Viewer) -> Channel:
        db, stream = self._db, LIVE.of(session.id).name

        def look() -> tuple[str, Head | None, Status]:
            past = [] if stream in self._open else db.store.read({stream: START})
            status = jobs.read_pool(db, [session.id]).status(session.id, session.model)
            return past[-1].cursor if past else START, db.get(HEADS, session.id), status

        cursor, head, status = await run_in_threadpool(look)
        if head is None:
            raise NotFound(jobs.NO_SESSION)
        if opened := stream not in self._open:
            self._open[stream] = Channel(db, session, head)
            self._listener.follow(stream, cursor)
        channel = self._open[stream]
        channel.add(viewer, status)
        if opened:
            # Any entry wakes the listener, which then takes in the new stream.
            with suppress(StoreUnavailable, DiskFull):
                await run_in_threadpool(db.change().post(FINISHED, b"").apply)
        return channel

    def leave(self, session: SessionRecord, viewer: Viewer) -> None:
        stream = LIVE.of(session.id).name
        if channel := self._open.get(stream):
            channel.viewers.discard(viewer)
            if not channel.viewers:
                del self._open[stream]
                self._listener.forget(stream)

    def deliver(self, entry: StreamEntry) -> None:
        if channel := self._open.get(entry.stream):
            channel.deliver(entry.data)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_S)
            if not (channels := list(self._open.values())):
                continue
            try:
                heads, tokens, statuses = await run_in_threadpool(self._look, channels)
            except StoreUnavailable:
                for channel in channels:
                    channel.report(Status(state="reconnecting"))
                continue
            for channel, status in zip(channels, statuses, strict=True):
                channel.compare(
                    heads.get(channel.session.id), tokens.get(channel.session.id), status
                )

    def _look(
        self, channels: list[Channel]
    ) -> tuple[Mapping[str, Head], Mapping[str, str], list[Status]]:
        ids = [channel.session.id for channel in channels]
        pool = jobs.read_pool(self._db, ids)
        statuses = [pool.status(c.session.id, c.session.model) for c in channels]
        return self._db.some(HEADS, ids), self._db.some(SHARES, ids), statuses
