"""The WebSocket: controls in, steps out."""

import asyncio
import hmac
import json
import time
from contextlib import suppress
from typing import Literal

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from starlette.concurrency import run_in_threadpool

from worldengine.errors import AtCapacity, InvalidInput, WorldEngineError
from worldengine.settings import validated
from worldengine_server.api.access import digest
from worldengine_server.api.answers import mending
from worldengine_server.api.channels import LatestStep, Viewer
from worldengine_server.api.service import App, Service
from worldengine_server.api.sessions import view
from worldengine_server.errors import Forbidden, StoreUnavailable
from worldengine_server.messages import Error, Hello, InspectRequest, Request
from worldengine_server.state import jobs
from worldengine_server.state.records import (
    INSPECTED_UNTIL,
    SESSIONS,
    SHARES,
    ControlRecord,
    Job,
    Lease,
    SessionRecord,
)

router = APIRouter()

PROTOCOL = "worldengine"
MAX_MESSAGE_BYTES = 32_768
SEND_DEADLINE_S = 10
CONTROLS_PER_S = 60
INSPECT_RENEWAL_S = 2


@router.websocket("/sessions/{id}/stream")
async def stream(id: str, socket: WebSocket, app: App) -> None:
    offered = socket.scope["subprotocols"]
    token = next((p.removeprefix("share.") for p in offered if p.startswith("share.")), None)
    # A page cannot read why a handshake failed, so refusals come as a message and a close code.
    await socket.accept(PROTOCOL if PROTOCOL in offered else None)
    with suppress(WebSocketDisconnect, TimeoutError):
        try:
            if token is None:
                owner = await app.access.admit(socket)
                session = await run_in_threadpool(app.sessions.find, owner, id)
            else:
                session = await run_in_threadpool(_shared, app, id, token)
            await Connection(app, socket, session, Viewer(token)).run()
        except WorldEngineError as error:
            async with asyncio.timeout(SEND_DEADLINE_S):
                await socket.send_text(_error_message(error))
                await socket.close(4000 + Error.of(error).status)


class Connection:
    def __init__(
        self, app: Service, socket: WebSocket, session: SessionRecord, viewer: Viewer
    ) -> None:
        self._app, self._db = app, app.db
        self._socket = socket
        self._session = session
        self._viewer = viewer
        self._control: ControlRecord | None = None
        self._lease: Lease | None = None
        self._warm = False
        self._asked = asyncio.Event()
        self._refused_at = 0.0

    async def run(self) -> None:
        app, session, viewer = self._app, self._session, self._viewer
        hello = await run_in_threadpool(self._hello)
        spectator, limit = viewer.token is not None, app.limits.viewers
        if app.channels.streams_of(session.owner, spectator) >= limit:
            raise AtCapacity(
                f"This world's owner has {limit} spectators already. Try again later."
                if spectator
                else f"This key has {limit} streams open. Close one first."
            )
        tasks = []
        try:
            await app.channels.join(session, viewer)
            await self._send(hello.model_dump_json())
            tasks = [asyncio.create_task(t) for t in (self._write(), self._read(), self._forward())]
            if not spectator:
                tasks.append(asyncio.create_task(app.access.until_signed_out(self._socket)))
            with app.metrics.viewers.track_inprogress():
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            app.channels.leave(session, viewer)
            await asyncio.gather(*tasks, return_exceptions=True)
            with suppress(StoreUnavailable):
                await run_in_threadpool(jobs.clear_control, self._db, session, viewer.id)

    def _hello(self) -> Hello:
        model = jobs.read_pool(self._db).models().get(self._session.model)
        role: Literal["owner", "spectator"] = "owner" if self._viewer.token is None else "spectator"
        session = view(self._db, self._session)
        return Hello(viewer=self._viewer.id, role=role, session=session, model=model)

    async def _write(self) -> None:
        while True:
            item = await self._viewer.queue.get()
            if isinstance(item, WorldEngineError):
                raise item
            if isinstance(item, LatestStep):
                await self._send(await mending(self._app, self._session, item.reset))
                self._ask_to_warm()
                item = await mending(self._app, self._session, item.map)
            await self._send(item)

    async def _send(self, message: bytes | str) -> None:
        async with asyncio.timeout(SEND_DEADLINE_S):
            if isinstance(message, bytes):
                await self._socket.send_bytes(message)
            else:
                await self._socket.send_text(message)

    async def _read(self) -> None:
        while (event := await self._socket.receive())["type"] == "websocket.receive":
            try:
                self._take(event.get("text") or "")
            except WorldEngineError as error:
                self._refuse(error)
            await asyncio.sleep(0.001)

    def _take(self, text: str) -> None:
        if self._viewer.token is not None:
            raise Forbidden("This link can only watch.")
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            raise InvalidInput("Send each message as JSON text.") from None
        message = validated(Request, fields).root
        if isinstance(message, InspectRequest):
            self._viewer.inspecting = message.on
            self._ask_to_warm()
        else:
            control, viewer = message.control, self._viewer.id
            self._control = ControlRecord(control, message.prompt, message.epoch, viewer, sent=0)
            self._asked.set()

    def _ask_to_warm(self) -> None:
        """Have a worker bring up the world now, so that the first control finds it ready."""
        if self._viewer.token is None:
            self._warm = True
            self._asked.set()

    async def _forward(self) -> None:
        """Pass on only the newest control, however fast they come."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(INSPECT_RENEWAL_S if self._viewer.inspecting else None):
                    await self._asked.wait()
            self._asked.clear()
            control, warm, self._control, self._warm = self._control, self._warm, None, False
            try:
                await run_in_threadpool(self._pass_on, control, warm)
            except StoreUnavailable:
                pass  # the status already says so
            except WorldEngineError as error:
                self._refuse(error)
            await asyncio.sleep(1 / CONTROLS_PER_S)

    def _pass_on(self, control: ControlRecord | None, warm: bool) -> None:
        db, session = self._db, self._session
        if self._viewer.inspecting:
            change = db.change().expect(SESSIONS, session.id, session)
            change.put(INSPECTED_UNTIL, session.id, db.now() + 2 * INSPECT_RENEWAL_S).apply()
        if control:
            self._lease = jobs.set_control(db, session, control, self._lease)
        if warm:
            with suppress(WorldEngineError):
                jobs.submit(db, session, Job("warm", "warm"))

    def _refuse(self, error: WorldEngineError) -> None:
        """A client that repeats its control would otherwise hear each refusal many times."""
        if time.monotonic() - self._refused_at > 0.5 and not self._viewer.behind:
            self._refused_at = time.monotonic()
            self._viewer.send(_error_message(error))


def _shared(app: Service, session_id: str, token: str) -> SessionRecord:
    session, wanted = app.db.get(SESSIONS, session_id), app.db.get(SHARES, session_id)
    if session and wanted and hmac.compare_digest(digest(token), digest(wanted)):
        return session
    raise Forbidden("This link has been revoked, or its world deleted.")


def _error_message(error: WorldEngineError) -> str:
    return Error.of(error).model_dump_json(exclude_none=True)
