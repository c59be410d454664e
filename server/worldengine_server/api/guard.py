"""What every request passes before its body is read: site, key, rate and size checks."""

import logging
import time

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from worldengine.errors import TooLarge, WorldEngineError
from worldengine.io.photo import MAX_BYTES
from worldengine_server.api import problems
from worldengine_server.api.access import Access
from worldengine_server.api.metrics import Metrics
from worldengine_server.errors import Forbidden

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 4_000_000
MAX_UPLOAD_BYTES = 2 * MAX_BYTES + 100_000

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; "
    "media-src 'self' blob:; object-src 'none'; base-uri 'none'; frame-ancestors 'none'; "
    "form-action 'self'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}


def needs_key(path: str) -> bool:
    return f"{path}/".startswith(("/sessions/", "/models/"))


class Guard:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app = app
        self._access = access
        self._metrics = metrics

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
        started, status = time.perf_counter(), 500

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, headers = message["status"], MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            try:
                receive = self._check(HTTPConnection(scope), receive)
            except WorldEngineError as error:
                await problems.respond(error)(scope, receive, send_with_headers)
            else:
                await self._app(scope, receive, send_with_headers)
        finally:
            self._account(scope, status, time.perf_counter() - started)

    def _check(self, request: HTTPConnection, receive: Receive) -> Receive:
        path = request.scope["path"]
        self._access.check_site(request)
        if needs_key(path):
            request.state.owner = self._access.admit(request)

        limit, received = MAX_UPLOAD_BYTES if path == "/sessions" else MAX_JSON_BYTES, 0
        too_large = TooLarge(
            f"The request is too large: a file may have {MAX_BYTES // 10**6} MB, "
            f"and JSON {MAX_JSON_BYTES // 10**6} MB."
        )
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limit:
                raise too_large
            return message

        return receive_within_limit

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
