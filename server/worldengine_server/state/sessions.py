"""A session's life: create, find, undo, fork and share. `cleanup` ends it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from secrets import token_urlsafe
from threading import Lock

from worldengine.errors import DiskFull, InvalidInput
from worldengine_server import messages
from worldengine_server.errors import (
    IdempotencyMismatch,
    LimitReached,
    NotFound,
    NothingToUndo,
    StoreUnavailable,
    Undone,
)
from worldengine_server.state import cleanup, jobs, lineage, snapshots
from worldengine_server.state.database import Change, Database, new_id
from worldengine_server.state.records import (
    CONTROLS,
    HEADS,
    JOBS,
    LEASES,
    LIVE,
    MEMBERS,
    OWNED,
    RETRIES,
    SESSIONS,
    SHARES,
    SNAPSHOTS,
    STRIKES,
    TRASH,
    USED,
    Head,
    Job,
    SessionRecord,
    StepRecord,
)

_STAGING_S = 600


@dataclass(frozen=True)
class Limits:
    """The first three are for each key, the others for each session."""

    sessions: int
    viewers: int
    rate: float
    minutes: float
    gigabytes: float
    expire_days: float
    """0 means never."""


@dataclass(frozen=True)
class Requester:
    """Who asks for a new session, and how to know the same request again."""

    owner: str
    retry_key: str | None = None
    fingerprint: str = ""


class Sessions:
    def __init__(self, db: Database, limits: Limits) -> None:
        self._db = db
        self._limits = limits
        self._registering = Lock()

    def find(self, owner: str, session_id: str) -> SessionRecord:
        """The owner's session. Finding it counts as using it, which puts off its expiry."""
        session, used = self._db.gather((SESSIONS, session_id), (USED, session_id))
        if not isinstance(session, SessionRecord) or session.owner != owner:
            raise NotFound(jobs.NO_SESSION)
        if used and self._db.now() - used > min(60, self._limits.expire_days * 86400 / 10 or 60):
            with suppress(StoreUnavailable, DiskFull):  # a store that takes no writes is still read
                self._db.change().swap(USED, session.id, used, self._db.now()).apply()
        return session

    def head(self, session: SessionRecord) -> Head:
        return jobs.read_head(self._db, session)

    def recent(self, owner: str) -> list[str]:
        used = self._db.some(USED, list(self._db.keys(OWNED.of(owner))))
        return sorted(used, key=used.__getitem__, reverse=True)

    def earlier(self, requester: Requester) -> SessionRecord | None:
        """The session that this same request has already made."""
        key = requester.retry_key
        session_id = key and self._db.get(RETRIES.of(requester.owner), key)
        session = self._db.get(SESSIONS, session_id) if session_id else None
        if session and session.fingerprint != requester.fingerprint:
            raise IdempotencyMismatch("This Idempotency-Key was used for another request.")
        return session

    def create(
        self, requester: Requester, model: str, fps: int, scene: bytes, start: Job, may_queue: bool
    ) -> SessionRecord:
        """The session has no head until a worker has done the job, which takes its id."""
        session = self._new(requester, model, fps)

        def stage(change: Change) -> None:
            jobs.admit(self._db, session, may_queue)
            self._db.blobs.put(f"{session.id}/{snapshots.SCENE}", scene)
            job = replace(start, id=session.id, queued=session.created)
            jobs.enqueue(change, session, job, None)

        return self._register(requester, session, stage)

    def fork(
        self, requester: Requester, parent: SessionRecord, at: int | str | None
    ) -> SessionRecord:
        db, head = self._db, self.head(parent)
        jobs.check_strikes(db.get(STRIKES, parent.id))
        step = head.step if at is None else self._locate(parent, head, at)
        session = replace(
            self._new(requester, parent.model, parent.fps),
            family=parent.family,
            forked_from=parent.id,
            origin=step.id,
        )

        def stage(change: Change) -> None:
            jobs.check_exists(db, parent)
            snapshots.snapshot_for(db, parent, step)
            stored = db.all(SNAPSHOTS.of(parent.id))
            inherited = {k: found for k, found in stored.items() if found.number <= step.number}
            for step_id, manifest in inherited.items():
                change.expect(SNAPSHOTS.of(parent.id), step_id, manifest)
                change.put(SNAPSHOTS.of(session.id), step_id, manifest)
            change.expect(SESSIONS, parent.id, parent)
            change.put(HEADS, session.id, Head(head.setup, step, frames_made=step.frames))
            for file in snapshots.files_of(inherited) | {snapshots.SCENE}:
                # If its snapshot has just been replaced, the change fails. Else a worker mends it.
                with suppress(FileNotFoundError):
                    db.blobs.copy(f"{parent.id}/{file}", f"{session.id}/{file}")

        return self._register(requester, session, stage)

    def undo(self, session: SessionRecord, to: int | str | None, retry_key: str | None) -> None:
        db = self._db
        while True:
            head = self.head(session)
            if retry_key in head.undo_keys:
                return
            acts = _queued_acts(db, session)
            if to is not None:
                step = self._locate(session, head, to)
            elif acts and not any(jobs.steps_done(job, head) for job in acts):
                step = head.step
            elif head.step.act:
                step = lineage.read_step(db, session, head.step.act.start)
            else:
                raise NothingToUndo("This session is at its photo, so there is nothing to undo.")
            snapshots.snapshot_for(db, session, step)

            keys = (*head.undo_keys[-7:], retry_key) if retry_key else head.undo_keys
            after = replace(head, step=step, undo_keys=keys)
            if move_head(db, db.change(), session, head, after).apply():
                return

    def share(self, session: SessionRecord) -> str:
        while not (token := self._db.get(SHARES, session.id)):
            jobs.check_exists(self._db, session)
            change = self._db.change().expect(SESSIONS, session.id, session)
            change.swap(SHARES, session.id, None, token_urlsafe(24)).apply()
        return token

    def revoke(self, session: SessionRecord) -> None:
        change = self._db.change().expect(SESSIONS, session.id, session)
        change.put(SHARES, session.id, None)
        change.post(LIVE.of(session.id), messages.pack(messages.Notice(type="revoked"))).apply()

    def _locate(self, session: SessionRecord, head: Head, step: int | str) -> StepRecord:
        if isinstance(step, str):
            return lineage.find_step(self._db, session, step)
        if step > head.step.number:
            raise InvalidInput(f"This session is at step {head.step.number}; name one up to that.")
        if step == 0:
            return lineage.read_step(self._db, session, head.setup.root)
        return lineage.steps_up_to(self._db, session, head.step, step)[0]

    def _new(self, requester: Requester, model: str, fps: int) -> SessionRecord:
        session_id = new_id()
        return SessionRecord(
            id=session_id,
            owner=requester.owner,
            family=session_id,
            model=model,
            fps=fps,
            created=self._db.now(),
            max_frames=round(self._limits.minutes * 60 * fps),
            max_bytes=round(self._limits.gigabytes * 1e9),
            retry_key=requester.retry_key,
            fingerprint=requester.fingerprint,
        )

    def _register(
        self, requester: Requester, session: SessionRecord, stage: Callable[[Change], None]
    ) -> SessionRecord:
        """Write a session's blobs, then its records. Until then the blobs count as trash."""
        db = self._db
        db.change().put(TRASH, session.id, (session.family, db.now() + _STAGING_S)).apply()
        try:
            while not (earlier := self.earlier(requester)):
                change = db.change().put(TRASH, session.id, None)
                stage(change)
                register(change, session, session.created)
                if session.retry_key:
                    change.expect(RETRIES.of(session.owner), session.retry_key, None)
                with self._registering:
                    self._check_quota(session.owner)
                    if change.apply():
                        return session
                db.blobs.clear(session.id)
            return earlier
        finally:
            if db.get(TRASH, session.id):
                cleanup.sweep(db, session.id, session.family)

    def _check_quota(self, owner: str) -> None:
        if len(self._db.keys(OWNED.of(owner))) >= self._limits.sessions:
            raise LimitReached(
                f"You have {self._limits.sessions} sessions, which is the limit. Delete one first."
            )


def register(change: Change, session: SessionRecord, last_used: float) -> Change:
    """Add a session to the tables in which it is found."""
    change.put(SESSIONS, session.id, session).put(USED, session.id, last_used)
    change.put(OWNED.of(session.owner), session.id, session.created)
    if session.retry_key:
        change.put(RETRIES.of(session.owner), session.retry_key, session.id)
    return change.put(MEMBERS.of(session.family), session.id, session.origin or "")


def move_head(db: Database, change: Change, session: SessionRecord, head: Head, to: Head) -> Change:
    """Begin a new epoch at another step, which cancels the acts and resets the viewers."""
    acts = _queued_acts(db, session)
    # A cancelled act leaves a record, so it counts toward the session's limit.
    after = replace(to, epoch=head.epoch + 1, frames_made=head.frames_made + len(acts))
    change.swap(HEADS, session.id, head, after)
    for job in acts:
        outcome = jobs.failure(job, head, Undone("An undo cancelled this act."))
        jobs.finish(change, session, job, outcome)
    change.put(CONTROLS, session.id, None).put(USED, session.id, db.now())
    change.post(LIVE.of(session.id), messages.pack(after.position))
    return jobs.wake(change, session.id, db.get(LEASES, session.id))


def _queued_acts(db: Database, session: SessionRecord) -> list[Job]:
    return [job for job in db.all(JOBS.of(session.id)).values() if job.kind == "act"]
