"""Making a step durable: encode it, write its blobs, then move the head in one fenced change.

This runs off the worker's main thread, while that computes the next step.
"""

import time
from dataclasses import dataclass, replace

from worldengine.arrays import Pixels
from worldengine.geometry.cloud import Cloud
from worldengine.io.video import encode_segment
from worldengine.snapshot import Snapshot
from worldengine.world import Step
from worldengine_server import messages
from worldengine_server.errors import StoreUnavailable
from worldengine_server.state import jobs, lineage, snapshots
from worldengine_server.state.database import Change, Database
from worldengine_server.state.records import (
    FENCES,
    HEADS,
    LIVE,
    OUTCOMES,
    SNAPSHOTS,
    STEPS,
    STRIKES,
    USED,
    WORLD,
    ControlRecord,
    Head,
    Job,
    Manifest,
    Outcome,
    SessionRecord,
    SetupRecord,
    StepRecord,
)

MAP_POINTS = 3000


class Superseded(Exception):
    """The head moved or the lease was lost, so the work in hand is void."""


@dataclass(frozen=True)
class Claim:
    """A worker's right to write to one session."""

    db: Database
    session: SessionRecord
    fence: str

    def change(self) -> Change:
        return self.db.change().expect(FENCES, self.session.id, self.fence)

    def tell(self, header: messages.Header, **parts: bytes) -> None:
        self.change().post(LIVE.of(self.session.id), messages.pack(header, **parts)).apply()

    def show(self, step_id: str, guide: Pixels, retrieved: tuple[Pixels, ...]) -> None:
        parts = {f"history{rank}": messages.jpeg(frame) for rank, frame in enumerate(retrieved)}
        self.tell({"type": "inspect", "id": step_id}, guide=messages.jpeg(guide, 416), **parts)


@dataclass(frozen=True)
class Draft:
    """A step that has been computed and not yet stored."""

    record: StepRecord
    step: Step
    cause: Job | ControlRecord
    ends_job: bool
    snapshot: Snapshot | None
    cloud: Cloud | None
    inspection: tuple[Pixels, tuple[Pixels, ...]] | None


def commit(claim: Claim, before: Head | SetupRecord, draft: Draft) -> Head:
    """Store a step after `before`, or as the first. Raises `Superseded` if it comes too late."""
    db, session = claim.db, claim.session
    head = before if isinstance(before, Head) else Head(before, draft.record)
    record, message = _encode(draft, head.epoch, session.fps)
    after = replace(
        head,
        step=record,
        frames_made=head.frames_made + len(draft.step.frames) * bool(record.number),
        bytes_made=head.bytes_made + len(message),
    )
    change = claim.change().swap(HEADS, session.id, head if head is before else None, after)
    change.put(STEPS.of(session.family), record.id, record).put(STRIKES, session.id, None)
    change.post(LIVE.of(session.id), message)
    if isinstance(job := draft.cause, Job):
        change.expect(OUTCOMES.of(session.id), job.id, None)
        if draft.ends_job:
            jobs.finish(change, session, job, Outcome(job.fingerprint, record.id))

    obsolete = [] if record.number else [f"{session.id}/scene"]
    try:
        db.blobs.put(record.blob, message)
        if draft.snapshot:
            obsolete += _add_snapshot(claim, change, record, draft.snapshot)
        if not _apply_once(claim, change.put(USED, session.id, db.now()), record):
            raise Superseded
    except Exception:
        db.blobs.remove(db.blobs.matching(f"{session.id}/*-{record.id}"))
        raise
    db.blobs.remove(obsolete)
    if draft.inspection:
        claim.show(record.id, *draft.inspection)
    return after


def _encode(draft: Draft, epoch: int, fps: int) -> tuple[StepRecord, bytes]:
    started, record = time.perf_counter(), draft.record
    segment = encode_segment(draft.step.frames, fps)
    timings = record.timings | {"encode": time.perf_counter() - started}
    record = replace(record, timings={stage: round(s, 5) for stage, s in timings.items()})

    depth_size, depth = messages.coarse_depth(draft.step.depth)
    parts = {"init": segment.init, "fragment": segment.fragment, "depth": depth}
    if draft.cloud:
        xyz, rgb = draft.cloud.points(MAP_POINTS)
        parts |= {"points": messages.float32(xyz), "colours": rgb.tobytes()}
    steering = draft.cause if isinstance(draft.cause, ControlRecord) else None
    header = {
        "type": "step",
        "epoch": epoch,
        "id": record.id,
        "parent": record.parent,
        "step": record.number,
        "poses": draft.step.poses.tolist(),
        "prompt": record.prompt,
        "control": steering and steering.control.number,
        "viewer": steering and steering.viewer,
        "timings": record.timings,
        "depth_size": depth_size,
    }
    return record, messages.pack(header, **parts)


def _add_snapshot(claim: Claim, change: Change, step: StepRecord, snapshot: Snapshot) -> list[str]:
    """Returns the blobs that nothing will need once the change is applied."""
    db, table = claim.db, SNAPSHOTS.of(claim.session.id)
    stored = db.all(table)
    stored[step.id] = snapshots.save_snapshot(db, step, snapshot, stored)
    _make_current(claim, change, stored[step.id], snapshot)
    act_start = lineage.read_step(db, claim.session, step.act.start) if step.act else step
    kept = snapshots.worth_keeping(stored, act_start)
    change.put(table, step.id, stored[step.id])
    for dropped in stored.keys() - kept.keys():
        change.put(table, dropped, None)
    return [
        f"{step.session}/{file}" for file in snapshots.files_of(stored) - snapshots.files_of(kept)
    ]


def _make_current(claim: Claim, change: Change, manifest: Manifest, snapshot: Snapshot) -> None:
    """Put only the new parts in the store, one at a time, so that no write stalls it."""
    world = WORLD.of(claim.session.id)
    present = claim.db.keys(world)
    for part, file in manifest.files.items():
        if file not in present:
            claim.change().put(world, file, snapshot[part]).apply()
    for file in present.difference(manifest.files.values()):
        change.put(world, file, None)


def _apply_once(claim: Claim, change: Change, step: StepRecord) -> bool:
    """Outlast an outage. If only the answer was lost, the step's record shows it."""
    while True:
        try:
            return change.apply() or bool(claim.db.get(STEPS.of(claim.session.family), step.id))
        except StoreUnavailable:
            time.sleep(0.1)
