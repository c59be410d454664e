"""Asking workers for things: queued jobs, live controls, and admission to the pool."""

from collections.abc import Sequence
from dataclasses import replace

from worldengine.errors import AtCapacity, ModelUnavailable, WorldEngineError
from worldengine_server.errors import IdempotencyMismatch, LimitReached, NotFound, Quarantined
from worldengine_server.schemas import Problem
from worldengine_server.state.database import Change, Database
from worldengine_server.state.identity import read_setups
from worldengine_server.state.pool import Pool
from worldengine_server.state.records import (
    CONTROLS,
    FINISHED,
    HEADS,
    JOBS,
    LEASES,
    OUTCOMES,
    POOL,
    SESSIONS,
    STRIKES,
    WAKEUPS,
    WORKERS,
    ControlRecord,
    Head,
    Job,
    Lease,
    Outcome,
    SessionRecord,
)

MAX_QUEUED = 64
"""Calls that wait on one session, and one key's new sessions that wait for one model."""
MAX_STRIKES = 3
PATIENCE_S = 30
"""How long a call waits for a worker or the store to come, or to come back."""
RECHECK_S = 0.5
"""How often a waiting call checks that its job still has a worker to wait for."""
LIVE_KEPT_S = 5.0
"""How long after its last control a session keeps its reserved time or its place in line."""

NO_SESSION = "There is no such session. It may have been deleted, or have expired."


def read_pool(db: Database, about: Sequence[str] = (), gone_s: float = 0) -> Pool:
    """With the needs of the sessions that wait, and of those that it is `about`.

    Workers that were lost up to `gone_s` ago count as living.
    """
    now, (leases, workers) = db.now(), db.gather((LEASES, None), (WORKERS, None))
    pool = Pool(now, leases, {name: w for name, w in workers.items() if w.expires > now - gone_s})
    unplaced = (s for s in about if s not in leases)
    return replace(pool, setups=read_setups(db, [*pool.waiting(), *unplaced]))


def admit(db: Database, session: SessionRecord, may_queue: bool = False) -> None:
    """Refuse a session that needs a slot, if all are busy and its key has its share of them.

    One that no worker fits is refused too, once a worker that did has had time to come back.
    """
    model = session.model
    pool = read_pool(db, [session.id]).open_to(session.id, model)
    if not pool.workers and (error := _recent_pool(db, session).unserved(session.id, model)):
        raise error
    slots, shares, leases = pool.slots(model), pool.shares(model), pool.leases
    own = [lease for lease in leases.values() if lease.owner == session.owner]
    if len(own) < max(shares.values(), default=0):
        return
    if may_queue and len(own) - shares[session.owner] < MAX_QUEUED:
        return
    taken = len(leases)
    for other, lease in leases.items():
        if taken < slots:
            break
        taken -= not busy(db, other, lease)
    if 0 < slots <= taken:
        raise AtCapacity(f"Every worker for {model} is busy. Try again in a moment.")


def busy(db: Database, session_id: str, lease: Lease) -> bool:
    return lease.live(db.now()) or bool(db.keys(JOBS.of(session_id)))


def check_room(session: SessionRecord, head: Head | None) -> None:
    if head and head.frames_made >= session.max_frames:
        limit = f"{session.max_frames / session.fps / 60:.3g} minutes"
    elif head and head.bytes_made >= session.max_bytes:
        limit = f"{session.max_bytes / 1e9:.3g} GB"
    else:
        return
    raise LimitReached(
        f"This session has made its {limit} of video. Its exports still work; "
        "fork an earlier step or start a new session to go on."
    )


def check_strikes(strikes: int | None) -> None:
    if (strikes or 0) > MAX_STRIKES:
        raise Quarantined(
            f"This session crashed {MAX_STRIKES} workers in a row and will not run again. "
            "Its video and trajectory can still be exported."
        )


def submit(db: Database, session: SessionRecord, job: Job) -> None:
    """Queue a job, unless one with its id is queued or has had any effect."""
    jobs, done = JOBS.of(session.id), OUTCOMES.of(session.id)
    while True:
        cells = ((table, session.id) for table in (HEADS, LEASES, STRIKES))
        head, lease, strikes, queued, outcome = db.gather(*cells, (jobs, None), (done, job.id))
        if earlier := outcome or queued.get(job.id):
            if earlier.fingerprint != job.fingerprint:
                raise IdempotencyMismatch("This Idempotency-Key was used for another request.")
            if not (outcome and _worth_retrying(outcome)):
                return
        if len(queued) >= MAX_QUEUED:
            raise AtCapacity(f"This session has {MAX_QUEUED} calls waiting. Let some finish.")
        check_strikes(strikes)
        if head is None:
            raise NotFound(NO_SESSION)
        if job.kind == "act":
            check_room(session, head)
        if lease is None:
            admit(db, session)
        now = db.now()
        asked = max(now, lease.asked + 1e-6) if lease else now
        change = enqueue(db.change(), session, replace(job, queued=asked), lease)
        change.swap(done, job.id, outcome, None).expect(SESSIONS, session.id, session)
        if change.apply():
            return
        check_exists(db, session)


def enqueue(change: Change, session: SessionRecord, job: Job, lease: Lease | None) -> Change:
    wanted = replace(lease or _new_lease(session, job.queued), asked=job.queued)
    change.swap(JOBS.of(session.id), job.id, None, job).swap(LEASES, session.id, lease, wanted)
    return wake(change, session.id, lease)


def finish(change: Change, session: SessionRecord, job: Job, outcome: Outcome) -> Change:
    change.swap(JOBS.of(session.id), job.id, job, None)
    if job.kind != "warm":
        change.put(OUTCOMES.of(session.id), job.id, outcome).post(FINISHED, job.id.encode())
    return change


def failure(job: Job, head: Head | None, error: WorldEngineError) -> Outcome:
    last = head.step.id if head and steps_done(job, head) else None
    return Outcome(job.fingerprint, last, Problem.of(error))


def steps_done(job: Job, head: Head) -> int:
    """The head alone records an act's progress, so a step and its count commit as one."""
    act = head.step.act
    return head.step.number - act.start_number if act and act.id == job.id else 0


def withdraw_if_stranded(db: Database, session: SessionRecord, job: Job) -> None:
    """Fail a job that has gone too long without a worker that fits it, even a loading one."""
    if (waited_s := db.now() - job.queued) < RECHECK_S:
        return
    pool = _recent_pool(db, session)
    error = pool.unserved(session.id, session.model)
    if waited_s > PATIENCE_S and not pool.open_to(session.id, session.model).workers:
        error = error or ModelUnavailable(f"No worker has {session.model}. Start one and retry.")
    if error:
        head = db.get(HEADS, session.id)
        change = finish(db.change(), session, job, failure(job, head, error))
        wake(change.expect(HEADS, session.id, head), session.id, db.get(LEASES, session.id)).apply()


def set_control(
    db: Database, session: SessionRecord, control: ControlRecord, lease: Lease | None
) -> Lease:
    """Replace the session's control, and ask its worker to reserve time for it.

    `lease` is what the last call returned, and is read again only if it has changed since.
    """
    while True:
        now, change = db.now(), db.change().expect(SESSIONS, session.id, session)
        control, after = replace(control, sent=now), lease or _new_lease(session, now)
        if not after.live(now):
            check_strikes(db.get(STRIKES, session.id))
            # A session that already waits for a slot keeps its place.
            after = replace(after, since=now if after.worker else after.since, seated=False)
            change.post(POOL, b"")
        if after.live_until < now + LIVE_KEPT_S - 1:
            after = replace(after, live_until=now + LIVE_KEPT_S)
        if after.worker:
            wakeup = f"{session.id} ".encode() + CONTROLS.dump(control)
            change.post(WAKEUPS.of(after.worker), wakeup)
        if change.swap(LEASES, session.id, lease, after).put(CONTROLS, session.id, control).apply():
            return after
        check_exists(db, session)
        lease = db.get(LEASES, session.id)


def clear_control(db: Database, session: SessionRecord, viewer: str) -> None:
    """Give up a departed viewer's control and reserved time."""
    while (control := db.get(CONTROLS, session.id)) and control.viewer == viewer:
        change = db.change().swap(CONTROLS, session.id, control, None)
        if lease := db.get(LEASES, session.id):
            rest = replace(lease, live_until=0) if lease.worker or lease.asked else None
            wake(change.swap(LEASES, session.id, lease, rest), session.id, lease).post(POOL, b"")
        change.apply()


def wake(change: Change, session_id: str, lease: Lease | None) -> Change:
    if lease and lease.worker:
        return change.post(WAKEUPS.of(lease.worker), session_id.encode())
    return change.post(POOL, b"")


def read_wakeup(data: bytes) -> tuple[str, ControlRecord | None]:
    session_id, _, control = data.partition(b" ")
    return session_id.decode(), CONTROLS.load(control) if control else None


def read_head(db: Database, session: SessionRecord) -> Head:
    """A session that has yet to start has no head, and is not found."""
    if head := db.get(HEADS, session.id):
        return head
    raise NotFound(NO_SESSION)


def check_exists(db: Database, session: SessionRecord) -> None:
    if db.get(SESSIONS, session.id) is None:
        raise NotFound(NO_SESSION)


def _recent_pool(db: Database, session: SessionRecord) -> Pool:
    return read_pool(db, [session.id], gone_s=PATIENCE_S)


def _new_lease(session: SessionRecord, now: float) -> Lease:
    return Lease(session.model, now, owner=session.owner)


def _worth_retrying(outcome: Outcome) -> bool:
    """It failed before its first step, for a reason that may pass."""
    return not outcome.step and outcome.problem is not None and outcome.problem.status >= 429
