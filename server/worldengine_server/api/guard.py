"""What every request passes before its body is read: site, key, rate and size checks."""

import asyncio
import logging
import time

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from worldengine.errors import WorldEngineError
from worldengine_server.api import problems
from worldengine_server.api.access import Access
from worldengine_server.api.bodies import Bodies
from worldengine_server.api.metrics import Metrics
from worldengine_server.errors import Forbidden, ShuttingDown

log = logging.getLogger(__name__)

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; "
    "media-src 'self' blob:; object-src 'none'; base-uri 'none'; frame-ancestors 'none'; "
    "form-action 'self'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}
_STOPPING = (
    "This server is stopping. Work that it accepted goes on: repeat the call with the same "
    "Idempotency-Key, or look at the session before you act again."
)


def needs_key(path: str) -> bool:
    return f"{path}/".startswith(("/sessions/", "/models/"))


class Guard:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app = app
        self._access = access
        self._metrics = metrics
        self._bodies = Bodies()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            return await self._request(scope, receive, send)
        if scope["type"] == "websocket":
            try:
                self._access.check_site(HTTPConnection(scope))
            except Forbidden:
                return await send({"type": "websocket.close"})
        return await self._app(scope, receive, send)

    async def _request(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 0

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, headers = message["status"], MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = HTTPConnection(scope)
        try:
            owner = await self._admit(request)
            with self._bodies.bounded(request, receive, owner) as bounded:
                await self._app(scope, bounded, send_with_headers)
        except (WorldEngineError, asyncio.CancelledError) as error:
            if status:
                raise
            # uvicorn cancels the calls that outlast its graceful shutdown.
            cause = error if isinstance(error, WorldEngineError) else ShuttingDown(_STOPPING)
            await problems.respond(cause)(scope, receive, send_with_headers)
        finally:
            self._account(scope, status or 500, time.perf_counter() - started)

    async def _admit(self, request: HTTPConnection) -> str | None:
        """The caller, on the routes that need a key."""
        self._access.check_site(request)
        path = request.scope["path"]
        if path == "/login" and request.scope["method"] == "POST":
            self._access.admit_sign_in(request)
        if not needs_key(path):
            return None
        owner = request.state.owner = await self._access.admit(request)
        return owner

    def _account(self, scope: Scope, status: int, seconds: float) -> None:
        """Routes are named by their pattern, so nothing that a caller typed is recorded."""
        route = scope.get("route")
        method = scope["method"] if scope["method"] in ("GET", "POST", "DELETE") else "other"
        pattern = getattr(route, "path", "") or "other"
        self._metrics.requests.labels(method, pattern, status).observe(seconds)
        if method != "GET" or (status >= 400 and pattern != "/readyz"):
            fields = {"status": status, "ms": round(seconds * 1000, 1)}
            session = getattr(HTTPConnection(scope).state, "session", None)
            log.info("%s %s", method, pattern, extra=fields | {"session": session})
