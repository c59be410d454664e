"""What can be shown from stored steps alone, with no worker."""

import numpy as np

from worldengine.io.video import Segment, read_mp4
from worldengine_server import messages
from worldengine_server.state import lineage, videos
from worldengine_server.state.database import Database
from worldengine_server.state.records import SessionRecord, StepRecord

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
