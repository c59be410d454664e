"""Keeping an idle session's share of Redis flat: its log of steps and acts moves to blobs."""

import logging
from typing import Any

from worldengine_server.errors import Damaged
from worldengine_server.state import videos
from worldengine_server.state.database import Database, Table
from worldengine_server.state.records import (
    HEADS,
    LEASES,
    OUTCOMES,
    SESSIONS,
    STEPS,
    USED,
    Head,
    SessionRecord,
)

log = logging.getLogger(__name__)


class Archiver:
    """Archives each session that no worker holds, once after each use."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._done: dict[str, float] = {}

    def run(self) -> None:
        db = self._db
        if not db.store.in_memory:
            return
        last_used, held = db.all(USED), db.keys(LEASES)
        self._done = {key: used for key, used in self._done.items() if last_used.get(key) == used}
        due = last_used.keys() - held - self._done.keys()
        for session in db.some(SESSIONS, list(due)).values():
            archive(db, session)
            self._done[session.id] = last_used[session.id]


def archive(db: Database, session: SessionRecord) -> None:
    head = db.get(HEADS, session.id) if db.store.in_memory else None
    try:
        if head:
            videos.read(db, head.step)  # a replica with the wrong --data must move nothing there
            _move_logs(db, session, head)
    except Damaged as error:
        log.warning("Not archived: %s", error, extra={"session": session.id})


def _move_logs(db: Database, session: SessionRecord, head: Head) -> None:
    # The head's step stays, so that a list of thumbnails opens no archive.
    while db.archives.move(STEPS.of(session.family).name, lambda key, _: key != head.step.id):
        pass
    # Other outcomes may yet be removed, by a retry or by the call that waits for them.
    outcomes = OUTCOMES.of(session.id)
    while db.archives.move(outcomes.name, lambda _, row: outcomes.load(row).step is not None):
        pass


def discard_if_damaged(db: Database, table: Table[Any]) -> None:
    try:
        db.keys(table)
    except Damaged:
        db.archives.discard(table.name)
