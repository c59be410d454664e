"""Making the damaged parts of the first snapshot anew, from the photo."""

from dataclasses import replace

from worldengine.engine import Engine
from worldengine.io.scene import Scene
from worldengine.snapshot import Snapshot, unpack
from worldengine_server.errors import Damaged
from worldengine_server.state.records import SetupRecord
from worldengine_server.state.snapshots import PHOTO_PART, RestorePoint


def completed(point: RestorePoint, engine: Engine, model: str, setup: SetupRecord) -> Snapshot:
    """The point's snapshot, with any missing parts taken from a world started as this one was."""
    if not point.missing:
        return point.parts
    view = unpack(point.parts[PHOTO_PART])
    photo = Scene(view["frame"], setup.camera, calibrated=True, depth=view["depth"])
    # Not `engine.start`, which would fill in today's defaults.
    with engine.load(model).start(photo, point.line[0].prompt, setup.settings) as world:
        world.setup = replace(world.setup, depth_source=setup.depth_source)
        fresh = world.snapshot()
    if lost := point.missing - fresh.keys():
        raise Damaged(f"The photo cannot bring back {', '.join(sorted(lost))}. Restore a backup.")
    return point.parts | {part: fresh[part] for part in point.missing}
