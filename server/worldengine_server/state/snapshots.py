"""The snapshots that a session's steps are replayed from."""

from collections.abc import Mapping
from hashlib import sha256

from worldengine.snapshot import Snapshot
from worldengine_server.errors import OutOfReach
from worldengine_server.state.database import Database
from worldengine_server.state.records import SNAPSHOTS, WORLD, Manifest, SessionRecord, StepRecord

KEPT_RECENT = 4
MILESTONE_EVERY = 8
KEPT_MILESTONES = 7
"""Recent snapshots make undo quick; every eighth is kept for longer, so that it reaches far."""


def snapshot_for(db: Database, session: SessionRecord, step: StepRecord) -> Manifest:
    found = db.some(SNAPSHOTS.of(session.id), [step.base, step.milestone])
    if manifest := found.get(step.base) or found.get(step.milestone):
        return manifest
    raise OutOfReach(
        f"Step {step.number} is too far back to rebuild. Choose a later one, or step 0. "
        "Its video is still there."
    )


def load_snapshot(db: Database, session: SessionRecord, manifest: Manifest) -> Snapshot:
    """The current world comes from the store, and older ones from blobs."""
    return {
        part: db.get(WORLD.of(session.id), file) or db.blobs.get(f"{session.id}/{file}")
        for part, file in manifest.files.items()
    }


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
        digest = sha256(data).hexdigest()[:32]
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
