"""Who is calling, and whether they may: keys, cookies, host names, origins and rates."""

import hmac
import time
from collections.abc import Sequence
from hashlib import sha256
from ipaddress import ip_address
from secrets import token_urlsafe
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from worldengine_server.errors import Forbidden, RateLimited, Unauthorized
from worldengine_server.state.database import Database
from worldengine_server.state.records import META

COOKIE = "worldengine"
COOKIE_S = 30 * 86400
ANYONE = "local"
"""Owns the sessions of a server without keys."""

_BURST_S = 5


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


class Access:
    def __init__(self, keys: Sequence[str], rate: float) -> None:
        self._keys = {digest(key): key for key in keys}
        self._rate = rate
        self._paid_until: dict[str, float] = {}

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
        if foreign:
            raise Forbidden("Origin must match Host. A proxy must pass the Host header unchanged.")

    def owner(self, connection: HTTPConnection) -> str | None:
        if not self.required:
            return ANYONE
        scheme, _, key = connection.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self._owner_of(key.strip())
        expires, _, signature = connection.cookies.get(COOKIE, "").partition(".")
        for owner in self._keys:
            if hmac.compare_digest(digest(signature), digest(self._sign(owner, expires))):
                return owner if int(expires) > time.time() else None
        return None

    def admit(self, connection: HTTPConnection) -> str:
        """The caller, charged for one call."""
        if (owner := self.owner(connection)) is None:
            raise Unauthorized("Send a valid API key as `Authorization: Bearer KEY`, or sign in.")
        now = time.monotonic()
        paid_until = max(self._paid_until.get(owner, now), now)
        if paid_until - now > _BURST_S or not self._rate:
            raise RateLimited(f"This key is over {self._rate:g} calls a second. Slow down.")
        self._paid_until[owner] = paid_until + 1 / self._rate
        return owner

    def cookie_for(self, key: str) -> str:
        """Signed with the key, so that every replica can check it and it dies with the key."""
        if (owner := self._owner_of(key.strip())) is None:
            raise Unauthorized("That is not one of this server's keys.")
        expires = str(int(time.time()) + COOKIE_S)
        return f"{expires}.{self._sign(owner, expires)}"

    def _owner_of(self, key: str) -> str | None:
        return owner if (owner := digest(key)) in self._keys else None

    def _sign(self, owner: str, expires: str) -> str:
        return hmac.new(self._keys[owner].encode(), expires.encode(), sha256).hexdigest()
