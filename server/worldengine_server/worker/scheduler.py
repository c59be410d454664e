"""Which session runs next on a worker. Pure: no store, no clock, no tensors."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

BATCH_STARVES_S = 2.0
STEP_GRACE_S = 1.0
"""A step keeps its turn among equals this long, since a switch in mid-step may copy a KV cache."""


class _FairShare:
    """Picks whoever has had the least time. Being away earns no credit."""

    def __init__(self) -> None:
        self._ahead: dict[str, float] = {}
        """The seconds that each has had beyond the one that was picked last."""

    def pick(self, among: Iterable[str]) -> str:
        chosen = min(among, key=lambda name: self._ahead.get(name, 0))
        level = self._ahead.get(chosen, 0)
        self._ahead = {name: s - level for name, s in self._ahead.items() if s > level}
        return chosen

    def charge(self, name: str, seconds: float) -> None:
        self._ahead[name] = self._ahead.get(name, 0) + seconds


class Scheduler:
    """Live sessions go first. Then keys share the time evenly, as do each key's sessions.

    Each `pick` that gives a session is followed by a `charge` of the time that it then took.
    """

    def __init__(self) -> None:
        self._keys: defaultdict[bool, _FairShare] = defaultdict(_FairShare)
        self._sessions: defaultdict[tuple[bool, str], _FairShare] = defaultdict(_FairShare)
        self._owner = ""
        self._batch_served = 0.0
        self._mid_step: tuple[str, float] | None = None

    def pick(
        self, ready: Mapping[str, bool], now: float, owners: Mapping[str, str] | None = None
    ) -> str | None:
        """`ready` says of each session that could run whether it is live, and `owners` its key."""
        if all(ready.values()):
            self._batch_served = now
        live = any(ready.values()) and now - self._batch_served < BATCH_STARVES_S
        rivals = {s: (owners or {}).get(s, "") for s in ready if ready[s] == live}
        if self._mid_step and self._mid_step[0] in rivals and now < self._mid_step[1]:
            return self._mid_step[0]
        self._mid_step = None
        if not rivals:
            return None
        self._owner = self._keys[live].pick(rivals.values())
        return self._sessions[live, self._owner].pick(s for s in rivals if rivals[s] == self._owner)

    def charge(self, session: str, live: bool, seconds: float, now: float, mid_step: bool) -> None:
        self._keys[live].charge(self._owner, seconds)
        self._sessions[live, self._owner].charge(session, seconds)
        self._mid_step = (
            (self._mid_step or (session, now - seconds + STEP_GRACE_S)) if mid_step else None
        )
        if not live:
            self._batch_served = now


def live_lead(step_seconds: float, cost_s: float, contended: bool) -> float:
    """How long before the viewer runs out of video the next live step should start.

    The later it starts, the newer the control that it answers. With others on the worker it
    may have to wait, so it takes the whole step that it is allowed.
    """
    return step_seconds if contended else min(step_seconds, 1.5 * cost_s + 0.05)
