"""Deleting unused sessions, if the operator has asked for that.

Each replica with a lifetime keeps its policy in the store, so that every replica can tell owners
the date, and so that time in which nobody could have used a session is noticed.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

from worldengine_server.state import cleanup
from worldengine_server.state.database import Database
from worldengine_server.state.records import EXPIRY_POLICIES, SESSIONS, USED, ExpiryPolicy

log = logging.getLogger(__name__)

DAY_S = 86400
SHORTEST_GRACE_S, LONGEST_GRACE_S = 600, 7 * DAY_S
LAPSE_S = 120


def renew(db: Database, lifetime_s: float, starting: bool = False) -> ExpiryPolicy:
    """Keep a policy in force. After a start or a lapse, the grace lasts as long as the absence."""
    while True:
        now, before = db.now(), db.get(EXPIRY_POLICIES, str(lifetime_s))
        policy = before or ExpiryPolicy(lifetime_s, not_before=0, renewed=0)
        if (absent_s := now - policy.renewed) > LAPSE_S or starting:
            policy = _with_grace(policy, now, absent_s)
        policy = replace(policy, renewed=now)
        if db.change().swap(EXPIRY_POLICIES, str(lifetime_s), before, policy).apply():
            return policy


def postpone(db: Database) -> None:
    """Give the longest grace, as for sessions that come from a backup."""
    for key, policy in db.all(EXPIRY_POLICIES).items():
        postponed = _with_grace(policy, db.now(), LONGEST_GRACE_S)
        db.change().put(EXPIRY_POLICIES, key, postponed).apply()


def dates(db: Database, session_ids: Sequence[str]) -> dict[str, float]:
    """When each session will be deleted unless it is used. Empty if no policy is in force."""
    now = db.now()
    policies = [p for p in db.all(EXPIRY_POLICIES).values() if now - p.renewed <= LAPSE_S]
    last_used = db.some(USED, session_ids) if policies else {}
    return {key: min(policy.date(used) for policy in policies) for key, used in last_used.items()}


def expire(db: Database, lifetime_s: float, starting: bool = False) -> None:
    policy = renew(db, lifetime_s, starting)
    for session_id, used in db.all(USED).items():
        session = db.get(SESSIONS, session_id) if policy.date(used) < policy.renewed else None
        if session and cleanup.delete(db, session, last_used=used):
            days = (policy.renewed - used) / DAY_S
            log.info("Deleted a session unused for %.3g days", days, extra={"session": session_id})


def _with_grace(policy: ExpiryPolicy, now: float, absent_s: float) -> ExpiryPolicy:
    grace_s = min(max(absent_s, SHORTEST_GRACE_S), LONGEST_GRACE_S, policy.lifetime_s)
    return replace(policy, not_before=max(policy.not_before, now + grace_s))
