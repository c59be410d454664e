"""The snapshots that a session's steps are replayed from."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256

from worldengine.snapshot import Snapshot
from worldengine_server.errors import Damaged, NotFound, OutOfReach
from worldengine_server.state import lineage
from worldengine_server.state.database import Database
from worldengine_server.state.jobs import NO_SESSION
from worldengine_server.state.records import SNAPSHOTS, WORLD, Manifest, SessionRecord, StepRecord

log = logging.getLogger(__name__)

KEPT_RECENT = 4
MILESTONE_EVERY = 8
KEPT_MILESTONES = 7
"""Recent snapshots make undo quick; every eighth is kept for longer, so that it reaches far."""
PHOTO_PART = "view"
SCENE = "scene"
"""The blob with all that a session started from. Those that release 0.1.0 started have none."""


@dataclass(frozen=True)
class RestorePoint:
    line: list[StepRecord]
    """From the snapshot's step to the one that is wanted."""
    parts: Snapshot
    missing: dict[str, str]
    """The files of parts that must be made anew from the photo. Only step 0 may lack any."""
    damaged: dict[str, set[str]]
    """The files that were found damaged, by their snapshot's step."""
    scene: bytes = b""
    """Read only if parts are missing."""


def snapshot_for(db: Database, session: SessionRecord, step: StepRecord) -> Manifest:
    found = db.some(SNAPSHOTS.of(session.id), [step.base, step.milestone])
    if manifest := found.get(step.base) or found.get(step.milestone):
        return manifest
    raise OutOfReach(
        f"Step {step.number} is too far back to rebuild. Choose a later one, or step 0. "
        "Its video is still there."
    )


def load_nearest(db: Database, session: SessionRecord, target: StepRecord) -> RestorePoint:
    """The last whole snapshot on the way to `target`, or else what is left of the photo's."""
    manifests, files = db.all(SNAPSHOTS.of(session.id)), dict[str, bytes | None]()
    line, damaged = [target], dict[str, set[str]]()
    for number in sorted({m.number for m in manifests.values() if m.number <= target.number})[::-1]:
        line[:1] = lineage.steps_up_to(db, session, line[0], number)
        if not (manifest := manifests.get(line[0].id)):
            continue
        files |= {f: _read_part(db, session, f) for f in {*manifest.files.values()} - files.keys()}
        parts = {part: data for part, f in manifest.files.items() if (data := files[f]) is not None}
        missing = {part: file for part, file in manifest.files.items() if part not in parts}
        if missing:
            damaged[line[0].id] = set(missing.values())
            what = f"{number} is missing or damaged: {', '.join(sorted(missing.values()))}"
            log.warning("The snapshot of step %s", what, extra={"session": session.id})
        if not missing or (number == 0 and PHOTO_PART in parts):
            scene = b""
            with suppress(FileNotFoundError):
                scene = db.blobs.get(f"{session.id}/{SCENE}") if missing else b""
            return RestorePoint(line, parts, missing, damaged, scene)
    if not damaged:
        raise NotFound(NO_SESSION)
    raise Damaged(
        f"Step {target.number} cannot be rebuilt: every snapshot before it is damaged, and so is "
        f"the photo ({', '.join(sorted(damaged[line[0].id]))}). Restore the session from a backup, "
        "or check that the API and its workers share one --data."
    )


def mend(db: Database, session: SessionRecord, files: set[str], snapshot: Snapshot) -> None:
    """Write again those of the files whose bytes a replay has brought back."""
    parts = {_digest(data): data for data in snapshot.values()}
    for file in files:
        if (data := parts.get(file.partition("-")[0])) is not None:
            db.blobs.put(f"{session.id}/{file}", data)


def is_whole(file: str, data: bytes) -> bool:
    return file.startswith(_digest(data))


def save_snapshot(
    db: Database, step: StepRecord, snapshot: Snapshot, stored: Mapping[str, Manifest]
) -> Manifest:
    """Write the parts that no stored snapshot has.

    A new file's name ends in its step's id, so a name that has been let go never comes back,
    and removing it is safe however late that happens.
    """
    by_digest = {file.partition("-")[0]: file for file in files_of(stored)}
    files = {}
    for part, data in snapshot.items():
        digest = _digest(data)
        if digest not in by_digest:
            by_digest[digest] = f"{digest}-{step.id}"
            db.blobs.put(f"{step.session}/{by_digest[digest]}", data)
        files[part] = by_digest[digest]
    return Manifest(step.number, db.now(), step.milestone == step.id, files)


def worth_keeping(snapshots: Mapping[str, Manifest], act_start: StepRecord) -> dict[str, Manifest]:
    """The newest, the photo's, and those that undoing the act in hand would need."""
    by_age = sorted(snapshots, key=lambda step: snapshots[step].taken)
    milestones = [step for step in by_age if snapshots[step].milestone]
    kept = {*by_age[-KEPT_RECENT:], *milestones[-KEPT_MILESTONES:]}
    kept |= {act_start.base, act_start.milestone}
    return {step: found for step, found in snapshots.items() if step in kept or not found.number}


def files_of(snapshots: Mapping[str, Manifest]) -> set[str]:
    return {file for manifest in snapshots.values() for file in manifest.files.values()}


def _read_part(db: Database, session: SessionRecord, file: str) -> bytes | None:
    """The current world comes from the store, and older ones from blobs."""
    with suppress(FileNotFoundError):
        data = db.get(WORLD.of(session.id), file) or db.blobs.get(f"{session.id}/{file}")
        if is_whole(file, data):
            return data
    return None


def _digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]
