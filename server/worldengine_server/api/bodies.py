"""Bounds on request bodies: their size, their time, and how many one key may have in flight."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.requests import HTTPConnection
from starlette.types import Message, Receive

from worldengine.errors import AtCapacity, TooLarge
from worldengine.io.photo import MAX_BYTES
from worldengine_server.errors import RequestTimeout

LARGEST_AT_ONCE = 32
"""How many of the largest bodies, or their worth in smaller ones, one key may have in flight."""

# Each wrong field or value costs the event loop an error object. Counting these marks bounds both
# before any parsing, with room for the longest path and a prompt made of nothing else.
_MAX_COLONS, _MAX_COMMAS_AND_BRACKETS = 10_000, 60_000


@dataclass(frozen=True)
class Allowance:
    max_bytes: int
    refusal: str
    wait_s: float
    renewed: bool = True
    """Whether each piece that arrives starts the wait again."""


KEYLESS = Allowance(4096, "without a key, a body may have 4 KB", wait_s=5, renewed=False)
JSON = Allowance(4_000_000, "JSON may have 4 MB", wait_s=30)
UPLOAD = Allowance(2 * MAX_BYTES + 100_000, f"a file may have {MAX_BYTES // 10**6} MB", wait_s=30)


class Bodies:
    """Keeps count of what each key's unanswered requests have sent to this replica."""

    def __init__(self) -> None:
        self._in_flight: defaultdict[tuple[str, Allowance], int] = defaultdict(int)

    @contextmanager
    def bounded(
        self, request: HTTPConnection, receive: Receive, owner: str | None
    ) -> Iterator[Receive]:
        """A `receive` that raises once the body passes a bound. `owner` is None without a key."""
        keyed = UPLOAD if request.scope["path"] == "/sessions" else JSON
        allowance = keyed if owner else KEYLESS
        too_large = f"The request is too large: {allowance.refusal}."
        if int(request.headers.get("content-length", 0)) > allowance.max_bytes:
            raise TooLarge(too_large)
        now, account = asyncio.get_running_loop().time, (owner or "", allowance)
        started, whole, received, colons, commas = now(), False, 0, 0, 0

        async def receive_within_bounds() -> Message:
            nonlocal whole, received, colons, commas
            if whole:
                return await receive()
            deadline = (now() if allowance.renewed else started) + allowance.wait_s
            message = await _by(deadline, receive)
            piece, whole = message.get("body", b""), not message.get("more_body")
            received += len(piece)
            self._in_flight[account] += len(piece)
            if received > allowance.max_bytes:
                raise TooLarge(too_large)
            if owner and self._in_flight[account] > LARGEST_AT_ONCE * allowance.max_bytes:
                raise AtCapacity("This key has too many large requests under way. Let some end.")
            if allowance is JSON:
                colons += piece.count(b":")
                commas += piece.count(b",") + piece.count(b"[")
                if colons > _MAX_COLONS or commas > _MAX_COMMAS_AND_BRACKETS:
                    raise TooLarge("The JSON has more fields or values than any request takes.")
            return message

        try:
            yield receive_within_bounds
        finally:
            self._in_flight[account] -= received


async def _by(deadline: float, receive: Receive) -> Message:
    try:
        async with asyncio.timeout_at(deadline):
            return await receive()
    except TimeoutError:
        raise RequestTimeout("The request's body did not arrive in time. Send it again.") from None
