"""Who is calling, and whether they may: keys, cookies, host names, origins and rates."""

import asyncio
import hmac
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from ipaddress import ip_address
from secrets import token_hex, token_urlsafe
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection

from worldengine_server.api.rates import Rate
from worldengine_server.errors import Forbidden, RateLimited, StoreUnavailable, Unauthorized
from worldengine_server.state import sign_outs
from worldengine_server.state.database import Database
from worldengine_server.state.records import META

COOKIE = "worldengine"
COOKIE_S = 30 * 86400
ANYONE = "local"
"""Owns the sessions of a server without keys."""

_RECHECK_S = 0.5
_OWNED_KEY = re.compile(rf"(.+)@([0-9a-f]{{32}}|{ANYONE})")
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_ADDRESS_GROUPS = 4096
"""Addresses share this many rates of signing in, so that their table is bounded."""


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def shared_key(db: Database) -> str:
    """The key that the first replica to need one made up."""
    while not (key := db.get(META, "api_key")):
        db.change().swap(META, "api_key", None, f"we_{token_urlsafe(24)}").apply()
    return key


def digest(*parts: str | bytes) -> str:
    whole = sha256()
    for part in parts:
        whole.update(sha256(part if isinstance(part, bytes) else ascii(part).encode()).digest())
    return whole.hexdigest()[:32]


def _key_and_owner(entry: str) -> tuple[str, str]:
    """A key owns sessions under its digest, unless it is given as `KEY@OWNER`."""
    named = _OWNED_KEY.fullmatch(entry)
    return (named[1], named[2]) if named else (entry, digest(entry))


class Access:
    """Tells each caller's owner: the name under which its sessions and quotas are kept."""

    def __init__(self, db: Database, keys: Sequence[str], rate: float) -> None:
        self._db = db
        self._owners = dict(map(_key_and_owner, keys))
        self._keys = {digest(key): key for key in self._owners}
        self._calls = Rate(rate, burst_s=5)
        self._sign_ins = Rate(2, burst_s=10)

    @property
    def required(self) -> bool:
        return bool(self._keys)

    def check_site(self, connection: HTTPConnection) -> None:
        """Keep other web pages out, whether they call from their origin or rebind a name."""
        host, origin = connection.headers.get("host", ""), connection.headers.get("origin")
        try:
            name = urlsplit(f"//{host}").hostname or ""
            foreign = origin is not None and urlsplit(origin).netloc.lower() != host.lower()
        except ValueError:
            raise Forbidden("The Host or Origin header is malformed.") from None
        if not self.required and not is_loopback(name):
            raise Forbidden(
                "A server without keys answers only to localhost. Start it with --api-key."
            )
        if not self.required and any(header in connection.headers for header in _PROXY_HEADERS):
            raise Forbidden(
                "A server without keys does not answer through a proxy. Start it with --api-key."
            )
        if foreign:
            raise Forbidden("Origin must match Host. A proxy must pass the Host header unchanged.")

    async def owner(self, connection: HTTPConnection) -> str | None:
        if not self.required:
            return ANYONE
        scheme, _, key = connection.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self._owners[known] if (known := self._known(key)) else None
        cookie = self._cookie(connection)
        if cookie and not await run_in_threadpool(sign_outs.includes, self._db, *cookie):
            return cookie[0]
        return None

    async def admit(self, connection: HTTPConnection) -> str:
        """The caller, charged for one call."""
        if (owner := await self.owner(connection)) is None:
            raise Unauthorized("Send a valid API key as `Authorization: Bearer KEY`, or sign in.")
        if not self._calls.allows(owner):
            raise RateLimited(f"This key is over {self._calls.per_s:g} calls a second. Slow down.")
        return owner

    def admit_sign_in(self, connection: HTTPConnection) -> None:
        address = connection.client and connection.client.host
        if not self._sign_ins.allows(hash(address) % _ADDRESS_GROUPS):
            raise RateLimited("This address has tried to sign in too often. Wait a moment.")

    def cookie_for(self, key: str) -> str:
        """Signed with the key, so that every replica can check it and it dies with the key."""
        if (known := self._known(key)) is None:
            raise Unauthorized("That is not one of this server's keys.")
        stamp = f"{int(time.time()) + COOKIE_S}-{token_hex(8)}"
        return f"{stamp}.{_sign(known, stamp)}"

    def sign_out(self, connection: HTTPConnection) -> None:
        """Voids the cookie and its copies, on every replica."""
        if (cookie := self._cookie(connection)) and not sign_outs.includes(self._db, *cookie):
            sign_outs.add(self._db, *cookie)

    async def until_signed_out(self, connection: HTTPConnection) -> None:
        """Raises `Unauthorized` once the cookie that admitted an open stream is void."""
        while True:
            await asyncio.sleep(_RECHECK_S)
            with suppress(StoreUnavailable):
                if await self.owner(connection) is None:
                    raise Unauthorized("You have been signed out. Sign in again.")

    def _cookie(self, connection: HTTPConnection) -> tuple[str, str] | None:
        """The owner and the stamp of a cookie that is genuine and has not expired."""
        stamp, _, signature = connection.cookies.get(COOKIE, "").partition(".")
        for key, owner in self._owners.items():
            if hmac.compare_digest(digest(signature), digest(_sign(key, stamp))):
                return (owner, stamp) if int(stamp.partition("-")[0]) > time.time() else None
        return None

    def _known(self, key: str) -> str | None:
        """Looked up by digest, so that the time taken says nothing about the keys."""
        return self._keys.get(digest(key.strip()))


def _sign(key: str, text: str) -> str:
    return hmac.new(key.encode(), text.encode(), sha256).hexdigest()
