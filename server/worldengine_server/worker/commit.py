"""Making a step durable: encode it, write its blobs, then move the head in one fenced change."""

import time
import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from worldengine.errors import DiskFull
from worldengine.geometry.cloud import Cloud
from worldengine.io.video import encode_segment
from worldengine.runtime.lazy import Lazy
from worldengine.snapshot import Snapshot
from worldengine.world import Inspection, Step
from worldengine_server import messages
from worldengine_server.errors import DataUnavailable, StoreUnavailable
from worldengine_server.state import jobs, lineage, snapshots, videos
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
from worldengine_server.worker.models import Models

MAP_POINTS = 3000

T = TypeVar("T")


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

    def tell(self, message: messages.Message, **parts: bytes) -> None:
        self.change().post(LIVE.of(self.session.id), messages.pack(message, **parts)).apply()


@dataclass(frozen=True)
class Draft:
    """A step that has been computed and not yet stored. Reading its geometry may wait."""

    record: StepRecord
    step: Step
    snapshot: Lazy[Snapshot] | None
    cloud: Cloud | None
    inspection: Lazy[Inspection] | None
    ends_job: bool = True
    control: ControlRecord | None = None
    setup: SetupRecord | None = None
    """Only step 0 has one."""


@dataclass(frozen=True)
class Export:
    """The answer to a job that makes no step. `encode` gives its file, if it has one."""

    encode: Callable[[], bytes] | None
    inspection: Lazy[Inspection] | None = None


Result = Draft | Export | messages.Settled


class Committer:
    """Writes one session's results in order on a thread of its own, while the model runs on.

    Once a write fails, those queued behind it fail too. While any is `pending`, only that thread
    may set `head`, and `last`, the newest step handed in, may be ahead of it.
    """

    def __init__(self, claim: Claim, models: Models, notify: Callable[[], None]) -> None:
        self.claim = claim
        self.head: Head | None = None
        self.last: StepRecord | None = None
        self.pending: deque[tuple[Future[StepRecord | None], Job | None, bool]] = deque()
        """Each write, its job, and whether it ends that job."""
        self._models, self._notify = models, notify
        self._thread = ThreadPoolExecutor(1, "commit")

    def submit(self, result: Result, job: Job | None) -> None:
        ends_job = True
        if isinstance(result, Draft):
            self.last, ends_job = result.record, result.ends_job
        previous = self.pending[-1][0] if self.pending else None
        self.pending.append((self.background(self._write, result, job, previous), job, ends_job))

    def ends(self, job: Job) -> bool:
        return any(ends_job and job == own for _, own, ends_job in self.pending)

    def collect(self) -> tuple[Job | None, Exception] | None:
        """Forget the writes that are done, up to the first that failed, and give its error."""
        while self.pending and self.pending[0][0].done():
            write, job, _ = self.pending.popleft()
            if isinstance(error := write.exception(), Exception):
                return job, error
            if step := write.result():
                self._models.record(self.claim.session.model, step.timings)
                self._models.events["step"] += 1
        return None

    def background(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Run `function` after the pending writes, and wake the worker when it is done."""
        future = self._thread.submit(function, *arguments)
        future.add_done_callback(lambda _: self._notify())
        return future

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _write(
        self, result: Result, job: Job | None, previous: Future[Any] | None
    ) -> StepRecord | None:
        if previous:
            previous.result()
        if isinstance(result, Draft):
            self.head = _commit_step(self.claim, self.head, result, job)
            self._show(result.inspection)
            return self.head.step
        if isinstance(result, Export) and job:
            self._show(result.inspection)
            _commit_export(self.claim, result, job)
        elif isinstance(result, messages.Settled):
            self.claim.tell(result)
        return None

    def _show(self, inspection: Lazy[Inspection] | None) -> None:
        if inspection and self.head:
            guide, retrieved = inspection()
            parts = {f"history{rank}": messages.jpeg(frame) for rank, frame in enumerate(retrieved)}
            parts["guide"] = messages.jpeg(guide, 416)
            self.claim.tell(messages.Inspect(id=self.head.step.id), **parts)


def _commit_export(claim: Claim, export: Export, job: Job) -> None:
    outcome = Outcome("")
    if export.encode:
        file = export.encode()
        try:
            claim.db.blobs.put(job.answer(claim.session), file)
        except (DiskFull, DataUnavailable):
            outcome = Outcome("", answer=file)
    if not jobs.finish(claim.change(), claim.session, job, outcome).apply():
        with suppress(DataUnavailable):
            claim.db.blobs.remove([job.answer(claim.session)])
        raise Superseded


def _commit_step(claim: Claim, before: Head | None, draft: Draft, job: Job | None) -> Head:
    """Store a step after `before`. Raises `Superseded` if it comes too late."""
    db, session = claim.db, claim.session
    head = Head(draft.setup, draft.record) if draft.setup else before
    assert head
    jobs.check_room(session, before)
    record, message = encode_step(draft, head.epoch, session.fps)
    after = replace(
        head,
        step=record,
        frames_made=head.frames_made + len(draft.step.frames) * bool(record.number),
        bytes_made=head.bytes_made + len(message),
    )
    change = claim.change().swap(HEADS, session.id, before, after)
    change.put(STEPS.of(session.family), record.id, record).put(STRIKES, session.id, None)
    change.post(LIVE.of(session.id), message)
    if job:
        change.expect(OUTCOMES.of(session.id), job.id, None)
        if draft.ends_job:
            jobs.finish(change, session, job, Outcome(job.fingerprint, record.id))

    obsolete: list[str] = []
    try:
        videos.write(db, record, message)
        if draft.snapshot:
            obsolete += _add_snapshot(claim, change, record, draft.snapshot())
        if not _apply_once(claim, change.put(USED, session.id, db.now()), record):
            raise Superseded
    except Exception:
        with suppress(DataUnavailable):
            db.blobs.remove(db.blobs.matching(f"{session.id}/*-{record.id}"))
        raise
    with suppress(DataUnavailable):  # the step stands, and these go with the session
        db.blobs.remove(obsolete)
    return after


def checksum(step: Step) -> int:
    return zlib.crc32(np.ascontiguousarray(step.frames).data)


def encode_step(draft: Draft, epoch: int, fps: int) -> tuple[StepRecord, bytes]:
    started, record = time.perf_counter(), draft.record
    geometry = Lazy(lambda: _geometry(draft)).start()
    segment = encode_segment(draft.step.frames, fps)
    timings = record.timings | {"encode": time.perf_counter() - started}
    rounded = {stage: round(seconds, 5) for stage, seconds in timings.items()}
    record = replace(record, timings=rounded, checksum=checksum(draft.step))

    depth_size, parts = geometry()
    parts = {"init": segment.init, "fragment": segment.fragment} | parts
    message = messages.NewStep(
        epoch=epoch,
        id=record.id,
        parent=record.parent,
        step=record.number,
        poses=draft.step.poses.tolist(),
        prompt=record.prompt,
        control=draft.control.control.number if draft.control else None,
        viewer=draft.control.viewer if draft.control else None,
        timings=record.timings,
        depth_size=depth_size,
        blocked=record.blocked,
    )
    return record, messages.pack(message, **parts)


def _geometry(draft: Draft) -> tuple[list[int], dict[str, bytes]]:
    """The size of a step's coarse depth, and the message's parts for that and the map."""
    depth_size, depth = messages.coarse_depth(draft.step.depth)
    if not draft.cloud:
        return depth_size, {"depth": depth}
    xyz, rgb = draft.cloud.points(MAP_POINTS)
    return depth_size, {"depth": depth, "points": messages.float32(xyz), "colours": rgb.tobytes()}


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
    unused = snapshots.files_of(stored) - snapshots.files_of(kept)
    return [f"{step.session}/{file}" for file in unused]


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
