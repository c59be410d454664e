"""Which session runs next on a worker. Pure: no store, no clock, no tensors."""

from collections.abc import Mapping

BATCH_STARVES_S = 2.0
STEP_GRACE_S = 1.0
"""A step keeps its turn among equals this long, since a switch in mid-step may copy a KV cache."""


class Scheduler:
    """Live sessions go first, and among equals the one that has had the least time."""

    def __init__(self) -> None:
        # For live and for batch: the seconds that each session is ahead of the last one picked.
        # Time spent away earns no credit, or a newcomer would shut the others out.
        self._ahead: dict[bool, dict[str, float]] = {True: {}, False: {}}
        self._batch_served = 0.0
        self._mid_step: tuple[str, float] | None = None

    def pick(self, ready: Mapping[str, bool], now: float) -> str | None:
        """`ready` says of each session that could run whether it is live."""
        if all(ready.values()):
            self._batch_served = now
        live = any(ready.values()) and now - self._batch_served < BATCH_STARVES_S
        rivals, ahead = [s for s in ready if ready[s] == live], self._ahead[live]
        if self._mid_step and self._mid_step[0] in rivals and now < self._mid_step[1]:
            return self._mid_step[0]
        self._mid_step = None
        chosen = min(rivals, key=lambda session: ahead.get(session, 0), default=None)
        level = ahead.get(chosen or "", 0)
        self._ahead[live] = {s: seconds - level for s, seconds in ahead.items() if seconds > level}
        return chosen

    def charge(self, session: str, live: bool, seconds: float, now: float, mid_step: bool) -> None:
        self._ahead[live][session] = self._ahead[live].get(session, 0) + seconds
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
