"""Making the damaged parts of the first snapshot anew, from the photo."""

import json
from contextlib import suppress
from dataclasses import replace

from safetensors import SafetensorError

from worldengine.engine import Engine
from worldengine.io.scene import Scene
from worldengine.snapshot import Snapshot, unpack
from worldengine_server.errors import Damaged
from worldengine_server.state.records import SetupRecord
from worldengine_server.state.snapshots import PHOTO_PART, RestorePoint, is_whole


def completed(
    point: RestorePoint, engine: Engine, model: str, setup: SetupRecord, fps: int | None = None
) -> Snapshot:
    """The point's snapshot, with any missing parts taken from a world started as this one was."""
    if not point.missing:
        return point.parts
    view = unpack(point.parts[PHOTO_PART])
    photo = Scene(view["frame"], setup.camera, calibrated=True, depth=view["depth"])
    with suppress(SafetensorError, KeyError, ValueError):
        scene = Scene.from_bytes(point.scene)
        photo = scene if scene.whole or scene.views or scene.panorama else photo
    # Not `engine.start`, which would fill in today's defaults.
    with engine.load(model).start(photo, point.line[0].prompt, setup.settings, fps) as world:
        world.setup = replace(
            world.setup, depth_source=setup.depth_source, intrinsics_source=setup.intrinsics_source
        )
        fresh = world.snapshot()
    if setup.estimator:  # the new world has taken today's
        header = json.loads(fresh["world"]) | {"estimator": setup.estimator}
        fresh["world"] = json.dumps(header).encode()
    # A patch's colours and depths fit together only if both are what they were.
    cloud = {part: file for part, file in point.missing.items() if part.startswith("cloud/")}
    if lost := {part for part, file in cloud.items() if not is_whole(file, fresh.get(part, b""))}:
        raise Damaged(f"The photo cannot bring back {', '.join(sorted(lost))}. Restore a backup.")
    return point.parts | {part: fresh[part] for part in point.missing if part in fresh}
