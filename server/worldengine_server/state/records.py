"""Everything that the store holds. Times are Unix seconds by the store's clock."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import ConfigDict

from worldengine.actions import Action, AimedShot
from worldengine.arrays import Pose
from worldengine.camera import Camera
from worldengine.io.scene import IntrinsicsSource
from worldengine.settings import Settings
from worldengine_server.control import Control
from worldengine_server.messages import Position
from worldengine_server.schemas import ModelInfo, Problem
from worldengine_server.state.database import Stream, Table, json_table


@dataclass(frozen=True)
class SessionRecord:
    """Never changes, so to expect it is to expect that the session exists."""

    id: str
    owner: str
    family: str
    """A session and its forks keep their steps in one table."""
    model: str
    fps: int
    created: float
    max_frames: int
    max_bytes: int
    forked_from: str | None = None
    origin: str | None = None
    """The step that a fork started at."""
    retry_key: str | None = None
    fingerprint: str = ""
    """Of the request that made it."""


@dataclass(frozen=True)
class Act:
    id: str
    start: str
    """The step before the act's first."""
    start_number: int
    shot: AimedShot | None = None
    """A shot is aimed from the depth at its start, which a worker that takes over does not have."""


@dataclass(frozen=True)
class StepRecord:
    """Never changes. With its snapshot, a line of these is enough to rebuild a world."""

    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    id: str
    session: str
    """The one that made it."""
    parent: str | None
    act: Act | None
    number: int
    frames: int
    """From the photo to the end of this step."""
    packed_poses: bytes
    prompt: str
    base: str
    """The nearest step, this one or earlier, that was given a snapshot."""
    milestone: str
    """Likewise, the nearest whose snapshot is of the kind that is kept for longer."""
    mapped: str
    """Likewise, the nearest whose blob holds points for the minimap."""
    timings: dict[str, float]
    blocked: bool = False
    revision: int = 0
    """Of the rules that made it, which a replay follows."""
    warnings: tuple[str, ...] = ()
    checksum: int | None = None
    """Of its lossless frames, to check a replay against. Release 0.1.0 stored none."""

    @property
    def poses(self) -> Pose:
        return np.frombuffer(self.packed_poses, "<f8").reshape(-1, 4, 4).copy()

    @property
    def blob(self) -> str:
        return f"{self.session}/step-{self.id}"


@dataclass(frozen=True)
class SetupRecord:
    """What the worker settled when it started the world."""

    camera: Camera
    settings: Settings
    depth_source: str
    root: str
    """The id of step 0."""
    identity: str | None = None
    estimator: str | None = None
    """A worker needs both to continue the world. Release 0.1.0 stored neither here."""
    intrinsics_source: IntrinsicsSource | None = None


@dataclass(frozen=True)
class Head:
    setup: SetupRecord
    step: StepRecord
    epoch: int = 0
    """Counts undos, so that work from before one cannot land after it."""
    frames_made: int = 0
    bytes_made: int = 0
    """Both count undone steps too, as those stay stored."""
    undo_keys: tuple[str, ...] = ()
    """The last few undos' idempotency keys."""

    @property
    def position(self) -> Position:
        return Position(epoch=self.epoch, id=self.step.id, step=self.step.number)


@dataclass(frozen=True)
class Manifest:
    """A snapshot: the file that holds each of its parts, in the session's folder."""

    number: int
    taken: float
    milestone: bool
    files: dict[str, str]


@dataclass(frozen=True)
class Job:
    """Work for whichever worker holds the session."""

    id: str
    kind: Literal["start", "act", "warm", "frame", "depth", "cloud", "video", "dataset"]
    queued: float = 0
    fingerprint: str = ""
    settings: Settings | None = None
    action: Action | None = None
    prompt: str | None = None
    step: str | None = None
    index: int = -1
    """Of a frame in `step`, or the number of the step that a dataset's batch begins with."""
    size: str | None = None
    """Of a world that starts from a prompt alone."""

    def answer(self, session: SessionRecord) -> str:
        """The blob that takes the file that was asked for from the worker to the API."""
        return f"{session.id}/answer-{self.id}"


@dataclass(frozen=True)
class Outcome:
    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    fingerprint: str
    step: str | None = None
    """The last that the job committed."""
    problem: Problem | None = None
    answer: bytes | None = None
    """The file that was asked for, if no blob could be written."""


@dataclass(frozen=True)
class ControlRecord:
    """The newest live control."""

    control: Control
    prompt: str | None
    epoch: int
    viewer: str
    sent: float


@dataclass(frozen=True)
class Lease:
    """Exists while a session has a worker or waits for one."""

    model: str
    since: float
    """When it began to wait."""
    worker: str | None = None
    asked: float = 0
    """When a job was last queued. Changing it keeps an idle worker from letting go."""
    live_until: float = 0
    seated: bool = False
    """Whether the worker has reserved the time to keep up a live frame rate."""
    owner: str = ""
    placed: float = 0
    """When it was given its worker."""

    def live(self, now: float) -> bool:
        return self.live_until > now

    def reserved(self, now: float) -> bool:
        return self.seated and self.live(now)


@dataclass(frozen=True)
class Offer:
    """One worker's state of one model."""

    info: ModelInfo
    slots: int = 0
    identity: str | None = None
    """Of its weights and options, once it is loaded."""
    estimators: tuple[str, ...] | None = None
    """The depth estimators that it can continue a world with. None if the model needs none."""

    @property
    def pace(self) -> float:
        """The share of the worker's time that a live session takes."""
        return 1 / self.info.realtime if self.info.realtime else 0.5


@dataclass(frozen=True)
class WorkerStatus:
    """A worker's leases hold until `expires`, which each heartbeat moves on."""

    expires: float
    offers: dict[str, Offer]
    note: str = ""
    draining: bool = False
    rebuilding: tuple[str, ...] = ()
    stages: tuple[tuple[str, str, int, float], ...] = ()
    """Model, stage, count and seconds."""
    events: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class ExpiryPolicy:
    """In force while a replica that has this lifetime keeps renewing it."""

    lifetime_s: float
    not_before: float
    """The end of the period of grace."""
    renewed: float

    def date(self, last_used: float) -> float:
        return max(last_used + self.lifetime_s, self.not_before)


# By session id.
SESSIONS = json_table("sessions", SessionRecord, grows=True, synced=True)
HEADS = json_table("heads", Head, synced=True)
USED = json_table("used", float)
SHARES = json_table("shares", str, synced=True)
LEASES = json_table("leases", Lease)
FENCES = json_table("fences", str)
"""A token that is new with each claim, and that every write of a worker expects."""
STRIKES = json_table("strikes", int)
"""How many workers in a row were lost while they held the session. See `CrashCounter`."""
CONTROLS = json_table("controls", ControlRecord)
INSPECTED_UNTIL = json_table("inspected", float)
TRASH = json_table("trash", tuple[str, float])
"""The family, and when to sweep if nobody has by then: 0 once a sweep has failed."""

# One of each for a session.
JOBS = json_table("jobs", Job)
OUTCOMES = json_table("outcomes", Outcome, archived=True)
SNAPSHOTS = json_table("snapshots", Manifest)
WORLD = Table[bytes]("world", bytes, bytes, grows=True)
"""The parts of the newest snapshot, by file name, for as long as the session is active."""
LIVE = Stream("live", 8)

# One of each for a family.
STEPS = json_table("steps", StepRecord, grows=True, archived=True)
MEMBERS = json_table("members", str)
"""Each living session's origin."""

# One of each for a key.
OWNED = json_table("owned", float)
RETRIES = json_table("retries", str)

WORKERS = json_table("workers", WorkerStatus)
EXPIRY_POLICIES = json_table("expiry", ExpiryPolicy)
PROBE = json_table("probe", str, grows=True)
"""Written to learn whether the store would take a step."""
META = json_table("meta", str, synced=True)
"""The store's format, the generated key, and the cookies that were signed out."""
WAKEUPS = Stream("bell", 256)
"""One for each worker: the id of a session that has changed, and its control if that is all."""
POOL = Stream("pool", 1)
"""Tells every worker to look at the leases."""
FINISHED = Stream("finished", 256)
"""The ids of jobs, for the API replicas that wait on them."""
