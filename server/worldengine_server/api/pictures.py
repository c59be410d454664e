"""What can be shown from stored steps alone, with no worker."""

import numpy as np

from worldengine.io.photo import encode_png
from worldengine.io.video import Segment, read_mp4
from worldengine.snapshot import under
from worldengine_server import messages
from worldengine_server.state import jobs, lineage, snapshots, videos
from worldengine_server.state.database import Database
from worldengine_server.state.records import Job, SessionRecord, StepRecord

PATH_POINTS = 1000


def stored(db: Database, step: StepRecord) -> tuple[messages.NewStep, dict[str, bytes]]:
    message, parts = messages.unpack(videos.read(db, step))
    assert isinstance(message, messages.NewStep)
    return message, parts


def segment(db: Database, step: StepRecord) -> Segment:
    _, parts = stored(db, step)
    return Segment(parts["init"], parts["fragment"])


def last_picture(video: Segment, width: int | None = None) -> bytes:
    return messages.jpeg(read_mp4(video.init + video.fragment)[-1], width)


def reset_message(db: Database, step: StepRecord, epoch: int) -> bytes:
    made, parts = stored(db, step)
    same = made.model_dump(include={"id", "step", "prompt", "depth_size"})
    reset = messages.Reset(epoch=epoch, pose=made.poses[-1], **same)
    picture = last_picture(Segment(parts["init"], parts["fragment"]))
    return messages.pack(reset, picture=picture, depth=parts["depth"])


def map_message(db: Database, session: SessionRecord, step: StepRecord) -> bytes:
    line = lineage.steps_up_to(db, session, step, 0)
    _, parts = stored(db, next(s for s in reversed(line) if s.id == step.mapped))
    chosen = np.linspace(0, len(line) - 1, min(len(line), PATH_POINTS)).round().astype(int)
    path = messages.float32([line[index].poses[-1, :3, 3] for index in chosen])
    cloud = {name: parts[name] for name in ("points", "colours")}
    return messages.pack(messages.Notice(type="map"), **cloud, path=path)


def stand_in(db: Database, session: SessionRecord, job: Job) -> bytes:
    """The nearest that stored data comes to a worker's frame, depth map or cloud."""
    head = jobs.read_head(db, session)
    if job.step is None:
        from worldengine.geometry.cloud import Cloud  # it brings a compiler, which is seldom needed
        from worldengine.world import marked_ply

        snapshot = snapshots.load_nearest(db, session, head.step).parts
        return marked_ply(Cloud.restore(under("cloud", snapshot)))
    message, parts = stored(db, lineage.read_step(db, session, job.step))
    if job.kind == "frame":
        return encode_png(read_mp4(parts["init"] + parts["fragment"])[job.index])
    size = head.setup.camera.width, head.setup.camera.height
    return messages.npy(messages.enlarged_depth(message.depth_size, parts["depth"], *size))
