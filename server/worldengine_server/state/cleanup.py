"""Removing what is no longer wanted. Every replica may do this, at any time and more than once."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from worldengine.errors import DiskFull
from worldengine_server.errors import Damaged, DataUnavailable
from worldengine_server.state import jobs, lineage, snapshots
from worldengine_server.state.database import Change, Database, Table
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
    StepRecord,
)

log = logging.getLogger(__name__)

_LATE_WRITES_S = 60
_STORE_RECOVERS_S = 8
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


def delete(db: Database, session: SessionRecord, last_used: float | None = None) -> bool:
    """Whether this call deleted it. With `last_used`, only if it has not been used since."""
    if finish := unlist(db, session, last_used):
        finish()
    return finish is not None


def unlist(
    db: Database, session: SessionRecord, last_used: float | None = None
) -> Callable[[], None] | None:
    """Take a session out of sight, in a change small enough for a full disk.

    Returns the slow part, which frees its space, unless the session has gone or been used.
    """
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
    change.drop(JOBS.of(session.id)).drop(SNAPSHOTS.of(session.id))
    change.put(TRASH, session.id, (session.family, db.now() + _LATE_WRITES_S))
    if not _apply_making_room(db, jobs.wake(change, session.id, lease).post(POOL, b""), session):
        return None
    # A worker that dies in mid-step may leave one more blob, so sweep again later.
    return lambda: sweep(db, session.id, session.family, again=working)


def sweep(db: Database, session_id: str, family: str, again: bool = False) -> None:
    """Free a deleted session's space. If the storage refuses, `tidy` keeps trying."""
    try:
        _remove_data(db, session_id, family)
    except (DataUnavailable, DiskFull, Damaged) as error:
        if (entry := db.get(TRASH, session_id)) and entry != (family, 0):
            log.error("A deletion is unfinished. %s", error, extra={"session": session_id})
            db.change().swap(TRASH, session_id, entry, (family, 0)).apply()
    else:
        if not again:
            db.change().put(TRASH, session_id, None).apply()


def tidy(db: Database) -> None:
    """Finish interrupted deletions and forget dead workers."""
    now = db.now()
    for session_id, (family, due) in db.all(TRASH).items():
        if now > due:
            sweep(db, session_id, family)
    for name, status in db.all(WORKERS).items():
        if now - status.expires > _LATE_WRITES_S:
            db.change().swap(WORKERS, name, status, None).drop(WAKEUPS.of(name)).apply()


def _apply_making_room(db: Database, change: Change, session: SessionRecord) -> bool:
    """A store that shares a full disk with the data writes nothing until some blobs have gone.

    The photo stays, so the session can still be rebuilt if the deletion fails after all.
    """
    with suppress(DiskFull):
        return change.apply()
    steps, members = db.all(STEPS.of(session.family)), db.all(MEMBERS.of(session.family))
    members.pop(session.id, None)
    first = {k: found for k, found in db.all(SNAPSHOTS.of(session.id)).items() if not found.number}
    keep = {f"{session.id}/{file}" for file in snapshots.files_of(first) | {snapshots.SCENE}}
    db.blobs.clear(session.id, keep | {steps[key].blob for key in _inherited(steps, members)})
    deadline = time.monotonic() + _STORE_RECOVERS_S
    while time.monotonic() < deadline:
        with suppress(DiskFull):
            return change.apply()
        time.sleep(0.1)
    return change.apply()


def _inherited(steps: Mapping[str, StepRecord], members: Mapping[str, str]) -> set[str]:
    return set().union(*(lineage.ancestry(steps, origin) for origin in set(members.values())))


def _remove_data(db: Database, session_id: str, family: str) -> None:
    """Remove a session's blobs and tables, and the steps of its family that nobody can reach."""
    table, steps = STEPS.of(family), {}
    try:
        # Steps are read first, so that those of a fork made meanwhile are not taken for orphans.
        steps = db.all(table)
    except Damaged:
        if db.keys(MEMBERS.of(family)):
            raise
    members = db.all(MEMBERS.of(family))
    if session_id in members:  # a backup has brought it back
        return
    inherited = _inherited(steps, members)
    orphans = {key: step for key, step in steps.items() if step.session not in members}
    keep = {step.blob for key, step in orphans.items() if key in inherited}
    # Blobs go first, which on a full disk makes the room that the larger change below needs.
    for folder in {step.session for step in orphans.values()} | {session_id}:
        db.blobs.clear(folder, [name for name in keep if name.startswith(folder)])
    db.archives.discard(OUTCOMES.of(session_id).name)

    change = db.change().drop(OUTCOMES.of(session_id))
    change.drop(WORLD.of(session_id)).drop(LIVE.of(session_id))
    if members:
        db.archives.remove(table.name, orphans.keys() - inherited)
        for step_id in orphans.keys() - inherited:
            change.put(table, step_id, None)
    else:
        db.archives.discard(table.name)
        change.drop(table)
    change.apply()
