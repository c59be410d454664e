"""Calls a second, with room for a burst."""

import time
from collections.abc import Hashable


class Rate:
    """Remembers one number for each caller, so the set of callers must be bounded."""

    def __init__(self, per_s: float, burst_s: float) -> None:
        self.per_s, self._burst_s = per_s, burst_s
        self._paid_until: dict[Hashable, float] = {}

    def allows(self, caller: Hashable) -> bool:
        """Charges the caller for one call, if it is within the rate."""
        now = time.monotonic()
        paid_until = max(self._paid_until.get(caller, now), now)
        if paid_until - now > self._burst_s or not self.per_s:
            return False
        self._paid_until[caller] = paid_until + 1 / self.per_s
        return True
