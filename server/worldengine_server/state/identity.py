"""What a worker must have to continue a world: its model's identity and its depth estimator."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from worldengine.errors import CheckpointMismatch, WorldEngineError
from worldengine_server.errors import DataUnavailable, NotServed
from worldengine_server.state.database import Database
from worldengine_server.state.records import HEADS, SNAPSHOTS, Offer, SetupRecord

REMEDY = "Start a worker that has it, or continue in a new world from the last picture."


def mismatch(setup: SetupRecord | None, offer: Offer) -> WorldEngineError | None:
    """Why the offer cannot continue the world. What is not known yet is taken to match."""
    if setup is None:
        return None
    if setup.identity and offer.identity not in (None, setup.identity):
        return CheckpointMismatch(
            f"This world was made with {setup.identity}, and the server has {offer.identity}. "
            + REMEDY
        )
    if setup.estimator and offer.estimators and setup.estimator not in offer.estimators:
        return NotServed(
            f"This world takes its depth from {setup.estimator}, which no worker has loaded. "
            + REMEDY
        )
    return None


def read_setups(db: Database, session_ids: Sequence[str]) -> dict[str, SetupRecord]:
    """Of those sessions that have started."""
    setups = {session: head.setup for session, head in db.some(HEADS, session_ids).items()}
    for session, setup in setups.items():
        if setup.identity is None:
            # If it cannot be read, any worker may try, and will report the damage.
            with suppress(FileNotFoundError, DataUnavailable, KeyError, ValueError):
                identity = _identity_in_snapshot(db, session, setup.root)
                estimator = None if setup.depth_source == "given" else setup.depth_source
                setups[session] = replace(setup, identity=identity, estimator=estimator)
    return setups


@lru_cache(4096)
def _identity_in_snapshot(db: Database, session_id: str, root: str) -> str:
    """Release 0.1.0 kept the identity only in snapshots."""
    file = db.some(SNAPSHOTS.of(session_id), [root])[root].files["world"]
    return str(json.loads(db.blobs.get(f"{session_id}/{file}"))["identity"])
