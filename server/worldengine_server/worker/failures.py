"""What a failed step means for its caller, and which session to blame for a crashed worker."""

import logging
from collections import Counter

from worldengine.errors import DiskFull, StepFailed, WorldEngineError
from worldengine_server.errors import Damaged, DataUnavailable, Quarantined
from worldengine_server.state import jobs
from worldengine_server.state.records import STRIKES
from worldengine_server.worker.commit import Claim

log = logging.getLogger(__name__)


class CrashCounter:
    """Counts the workers that died in a row while they held one session.

    A worker that crashes cannot record it. So when a session was on a lost worker, the next crash
    is counted before it runs, and taken back if the worker survives. A committed step clears it.
    """

    def __init__(self, claim: Claim) -> None:
        self._claim, self._id = claim, claim.session.id
        self._suspected = True
        self._counted = 0

    @property
    def alone(self) -> bool:
        """Whether the worker's other sessions must pause, so that a crash has only one cause."""
        return self._counted > 2

    def count_in_advance(self, events: Counter[str]) -> None:
        """Raises `Quarantined` if the session has had all its tries."""
        if not self._suspected or self._counted:
            return
        crashes = self._claim.db.get(STRIKES, self._id)
        self._suspected = bool(crashes)
        if crashes:
            jobs.check_strikes(crashes)
            self._claim.change().put(STRIKES, self._id, crashes + 1).apply()
            events["quarantine"] += crashes == jobs.MAX_STRIKES
            jobs.check_strikes(crashes + 1)
            self._counted = crashes + 1

    def take_back(self) -> None:
        if self._counted:
            self._claim.change().swap(STRIKES, self._id, self._counted, self._counted - 1).apply()
            self._counted = 0


def explain(error: Exception, session_id: str) -> WorldEngineError:
    """Log an error, and give the one that the caller should see."""
    if isinstance(error, WorldEngineError):
        if isinstance(error, StepFailed | Quarantined | DiskFull | DataUnavailable | Damaged):
            log.warning("%s", error, extra={"session": session_id})
        return error
    log.error("A step failed", exc_info=error, extra={"session": session_id})
    if isinstance(error, FileNotFoundError):
        return StepFailed("A stored file is missing. The API and workers must share one --data.")
    # Matched by name, so that a worker with only `preview` needs no torch.
    name = type(error).__name__
    if name == "AcceleratorError":
        raise error  # a CUDA fault spoils every later call of this process
    cause = "ran out of memory" if "MemoryError" in name else f"met a {name} (see its log)"
    return StepFailed(f"The worker {cause}. The world is at its last good step; try again.")
