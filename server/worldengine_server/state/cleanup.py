"""Removing what is no longer wanted. Every replica may do this, at any time and more than once."""

from collections.abc import Callable
from typing import Any

from worldengine_server.state import jobs
from worldengine_server.state.database import Database, Table
from worldengine_server.state.records import (
    CONTROLS,
    FENCES,
    HEADS,
    INSPECTED_UNTIL,
    JOBS,
    LEASES,
    LIVE,
    MEMBERS,
    OUTCOMES,
    OWNED,
    POOL,
    RETRIES,
    SESSIONS,
    SHARES,
    SNAPSHOTS,
    STEPS,
    STRIKES,
    TRASH,
    USED,
    WAKEUPS,
    WORKERS,
    WORLD,
    SessionRecord,
)

_LATE_WRITES_S = 60
_BY_SESSION: list[Table[Any]] = [
    HEADS,
    USED,
    SHARES,
    LEASES,
    FENCES,
    STRIKES,
    CONTROLS,
    INSPECTED_UNTIL,
]


def delete(db: Database, session: SessionRecord, last_used: float | None = None) -> None:
    """With `last_used`, only if the session has not been used since."""
    unlist(db, session, last_used)()


def unlist(
    db: Database, session: SessionRecord, last_used: float | None = None
) -> Callable[[], None]:
    """Delete a session's records at once. Returns the slow part, which removes its steps."""
    lease = db.get(LEASES, session.id)
    working = lease is not None and jobs.busy(db, session.id, lease)
    change = db.change().swap(SESSIONS, session.id, session, None)
    if last_used:
        change.expect(USED, session.id, last_used)
    for table in _BY_SESSION:
        change.put(table, session.id, None)
    change.put(OWNED.of(session.owner), session.id, None)
    change.put(MEMBERS.of(session.family), session.id, None)
    if session.retry_key:
        change.put(RETRIES.of(session.owner), session.retry_key, None)
    change.drop(JOBS.of(session.id)).drop(OUTCOMES.of(session.id))
    change.drop(SNAPSHOTS.of(session.id)).drop(WORLD.of(session.id))
    change.drop(LIVE.of(session.id))
    change.put(TRASH, session.id, (session.family, db.now() + _LATE_WRITES_S))
    if not jobs.wake(change, session.id, lease).post(POOL, b"").apply():
        return lambda: None
    # A worker that dies in mid-step may leave one more blob, so sweep again later.
    return lambda: sweep(db, session.id, session.family, again=working)


def sweep(db: Database, session_id: str, family: str, again: bool = False) -> None:
    """Remove a deleted session's blobs, and the steps of its family that nobody can reach."""
    # Steps are read first, so that those of a fork made meanwhile are not taken for orphans.
    steps, members = db.all(STEPS.of(family)), db.all(MEMBERS.of(family))
    inherited = set()
    for origin in members.values():
        step = steps.get(origin)
        while step and step.id not in inherited:
            inherited.add(step.id)
            step = steps.get(step.parent or "")

    orphans = [step for step in steps.values() if step.session not in members]
    keep = {step.blob for step in orphans if step.id in inherited}
    for folder in {step.session for step in orphans} | {session_id}:
        db.blobs.clear(folder, [name for name in keep if name.startswith(folder)])

    change = db.change()
    if members:
        for step_id in {step.id for step in orphans} - inherited:
            change.put(STEPS.of(family), step_id, None)
    else:
        change.drop(STEPS.of(family))
    if not again:
        change.put(TRASH, session_id, None)
    change.apply()


def tidy(db: Database, lifetime_s: float) -> None:
    """Expire idle sessions, finish interrupted deletions and forget dead workers."""
    now = db.now()
    for session_id, used in db.all(USED).items():
        if now - used > lifetime_s and (session := db.get(SESSIONS, session_id)):
            delete(db, session, last_used=used)
    for session_id, (family, due) in db.all(TRASH).items():
        if now > due:
            sweep(db, session_id, family)
    for name, status in db.all(WORKERS).items():
        if now - status.expires > _LATE_WRITES_S:
            db.change().swap(WORKERS, name, status, None).drop(WAKEUPS.of(name)).apply()
