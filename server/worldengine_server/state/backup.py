"""Backing up and restoring sessions while the service runs, whichever store it has.

A backup is laid out like `--data`. Beside each session's blobs lie its records, and an index,
written last, marks the backup as whole. Each session is saved as it stood at one moment.
"""

import gzip
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from worldengine.errors import InvalidInput
from worldengine_server.errors import Damaged
from worldengine_server.state import archiving, expiry, lineage, sessions, snapshots, videos
from worldengine_server.state.database import Database, Table
from worldengine_server.state.records import (
    HEADS,
    MEMBERS,
    META,
    OUTCOMES,
    SESSIONS,
    SHARES,
    SNAPSHOTS,
    STEPS,
    TRASH,
    USED,
    Head,
    Manifest,
    Outcome,
    SessionRecord,
    StepRecord,
)
from worldengine_server.stores.blobs import Blobs

T = TypeVar("T")

Track = Callable[[list[str]], Iterable[str]]
"""Passes on the ids of the sessions, and may show progress."""
Faults = dict[str, list[str]]
"""For each session that was copied, the blobs that were missing or damaged."""

_INDEX = "index.json.gz"
_THREADS = 8
_ROWS_AT_ONCE = 500


@dataclass(frozen=True)
class Index:
    format: Literal[1]
    sessions: list[str]
    meta: dict[str, str]


@dataclass(frozen=True)
class SavedSession:
    session: SessionRecord
    head: Head
    used: float
    share: str | None
    snapshots: dict[str, Manifest]
    outcomes: dict[str, Outcome]
    steps: dict[str, StepRecord]
    """Its own, undone ones included, and those that it inherited."""


def back_up(db: Database, backup: Blobs, track: Track = iter) -> Faults:
    if backup.matching("*"):
        raise InvalidInput("The destination already holds data. Name a new folder.")
    faults, saved = {}, []
    for session_id in track(sorted(db.keys(SESSIONS))):
        try:
            if (lost := _save(db, backup, session_id)) is None:
                continue
            saved.append(session_id)
        except Damaged as error:
            lost = [str(error)]
        faults[session_id] = lost
    meta = db.some(META, list(db.keys(META) - {"format"}))
    _write(backup, _INDEX, Index(1, saved, meta))
    return faults


def restore(db: Database, backup: Blobs, only: Collection[str] = (), track: Track = iter) -> Faults:
    """Take each session back to where the backup has it, as an undo would. Nothing is deleted."""
    index = _read(backup, _INDEX, Index)
    if unknown := set(only).difference(index.sessions):
        raise InvalidInput(f"This backup has no session {', '.join(sorted(unknown))}.")
    expiry.postpone(db)
    if not only:
        # What the store knows of sign-outs is newer. The made-up key owns the backup's sessions.
        kept = db.keys(META) - {"api_key"}
        _put_all(db, META, {key: value for key, value in index.meta.items() if key not in kept})
    faults = {}
    for session_id in track(list(only) or index.sessions):
        try:
            saved = _read(backup, _records(session_id), SavedSession)
            faults[session_id] = _install(db, backup, saved)
        except Damaged as error:
            faults[session_id] = [str(error)]
    return faults


def _save(db: Database, backup: Blobs, session_id: str) -> list[str] | None:
    """Returns the blobs that could not be copied, or None if the session has gone or not begun."""
    cells = [(table, session_id) for table in (SESSIONS, HEADS, USED, SHARES)]
    tables = [(table.of(session_id), None) for table in (SNAPSHOTS, OUTCOMES)]
    # A walker's snapshots replace one another, so they go first, until a set is caught whole.
    while True:
        session, head, used, share, manifests, outcomes = db.gather(*cells, *tables)
        if not head:
            return None
        lost = _copy(db.blobs, backup, _snapshot_checks(session, manifests))
        still_needed = _snapshot_checks(session, db.all(SNAPSHOTS.of(session_id)))
        if all(name in still_needed for name in lost):
            break

    family = db.all(STEPS.of(session.family))
    kept = lineage.ancestry(family, session.origin)
    steps = {key: s for key, s in family.items() if s.session == session_id or key in kept}
    lost += _copy(db.blobs, backup, _step_checks(steps))
    _copy_scene(db.blobs, backup, session)
    if db.get(SESSIONS, session_id) is None:
        return None
    saved = SavedSession(session, head, used, share, manifests, outcomes, steps)
    _write(backup, _records(session_id), saved)
    return lost


def _install(db: Database, backup: Blobs, saved: SavedSession) -> list[str]:
    session = saved.session
    # A member's blobs and steps are safe from the sweeps that its family's deletions cause.
    change = db.change().put(MEMBERS.of(session.family), session.id, session.origin or "")
    change.put(TRASH, session.id, None).apply()
    steps, outcomes = STEPS.of(session.family), OUTCOMES.of(session.id)
    archiving.discard_if_damaged(db, steps)
    archiving.discard_if_damaged(db, outcomes)
    _put_all(db, steps, saved.steps)
    _put_all(db, outcomes, saved.outcomes)
    lost = _copy(backup, db.blobs, _step_checks(saved.steps))
    _copy_scene(backup, db.blobs, session)
    parts = _snapshot_checks(session, saved.snapshots)
    _copy(backup, db.blobs, parts)

    while True:
        change, head = db.change(), db.get(HEADS, session.id)
        for step_id, manifest in saved.snapshots.items():
            change.put(SNAPSHOTS.of(session.id), step_id, manifest)
        if head is None:
            sessions.register(change, session, saved.used).put(SHARES, session.id, saved.share)
            change.swap(HEADS, session.id, None, saved.head)
        elif head.step.id == saved.head.step.id:
            change.expect(HEADS, session.id, head)
        else:
            sessions.move_head(db, change, session, head, replace(head, step=saved.head.step))
        if change.apply():
            break
    archiving.archive(db, session)
    # Until the head moved, a worker may have been removing these same parts as too old.
    return lost + _copy(backup, db.blobs, parts)


Check = Callable[[bytes], object]


def _snapshot_checks(session: SessionRecord, manifests: Mapping[str, Manifest]) -> dict[str, Check]:
    files = snapshots.files_of(manifests)
    return {f"{session.id}/{file}": partial(snapshots.is_whole, file) for file in files}


def _step_checks(steps: Mapping[str, StepRecord]) -> dict[str, Check]:
    return {step.blob: partial(videos.checked, step) for step in steps.values()}


def _copy_scene(source: Blobs, target: Blobs, session: SessionRecord) -> None:
    """Not every session has one, and it is read only to mend the first snapshot."""
    _copy(source, target, {f"{session.id}/{snapshots.SCENE}": bool})


def _copy(source: Blobs, target: Blobs, checks: Mapping[str, Check]) -> list[str]:
    """Copy the blobs that the target lacks, and return those that neither side has whole."""

    def whole(blobs: Blobs, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            if checks[name](data := blobs.get(name)):
                return data
        return None

    def arrives(name: str) -> bool:
        if whole(target, name) is not None:
            return True
        if (data := whole(source, name)) is not None:
            target.put(name, data)
        return data is not None

    with ThreadPoolExecutor(_THREADS) as threads:
        arrived = list(threads.map(arrives, checks))
    return [name for name, there in zip(checks, arrived, strict=True) if not there]


def _put_all(db: Database, table: Table[T], rows: Mapping[str, T]) -> None:
    keys = list(rows)
    for start in range(0, len(keys), _ROWS_AT_ONCE):
        change = db.change()
        for key in keys[start : start + _ROWS_AT_ONCE]:
            change.put(table, key, rows[key])
        change.apply()


def _records(session_id: str) -> str:
    return f"{session_id}/records.json.gz"


def _write(backup: Blobs, name: str, value: object) -> None:
    backup.put(name, gzip.compress(TypeAdapter(type(value)).dump_json(value), 1))


def _read(backup: Blobs, name: str, kind: type[T]) -> T:
    try:
        return TypeAdapter(kind).validate_json(gzip.decompress(backup.get(name)))
    except (OSError, EOFError, zlib.error, ValidationError) as error:
        raise Damaged(
            f"Cannot read blobs/{name}: the backup is missing, unfinished, damaged or too new."
        ) from error
