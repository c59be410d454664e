"""The API's answers. This module imports neither FastAPI nor torch, so clients can share it."""

from datetime import datetime
from http import HTTPStatus
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field

from worldengine.actions import Matrix
from worldengine.errors import WorldEngineError
from worldengine.io.scene import IntrinsicsSource
from worldengine.runtime.tuning import TuningReport
from worldengine.settings import Settings
from worldengine_server.errors import STATUS

EXACT_HEADER = "Worldengine-Exact"
"""On a frame, a depth map or a cloud: `no` marks a stand-in for what the model made."""

CameraPose = Annotated[
    Matrix,
    Field(
        description="Camera-to-world 4×4, OpenCV axes, metres.",
        examples=[[[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 3.2], [0, 0, 0, 1]]],
    ),
]
StepNumber = Annotated[int, Field(description="How many steps lead here.", examples=[8])]
StepId = Annotated[
    str, Field(description="Names the step for good.", examples=["c41d07be92aa6f35"])
]


Warnings = Annotated[
    tuple[str, ...], Field(description="A sentence for each setting or prompt text with no effect.")
]


class StepSummary(BaseModel):
    id: StepId
    step: StepNumber
    frames: int = Field(description="How many frames the step added.", examples=[4])
    blocked: bool = Field(False, description="A surface or the world's edge cut its move short.")


class Problem(BaseModel):
    status: int = Field(examples=[422])
    title: str = Field(examples=["Unprocessable Entity"])
    code: str = Field(description="Stable.", examples=["invalid_input"])
    detail: str = Field(
        description="The cause and the remedy.",
        examples=["keys: Unknown key 'x'. Use any of w s a d q e r f i k."],
    )
    steps: list[StepSummary] | None = Field(None, description="What a failed act committed.")

    @classmethod
    def of(cls, error: WorldEngineError) -> Self:
        status = HTTPStatus(STATUS.get(error.code, 500))
        return cls(status=status.value, title=status.phrase, code=error.code, detail=str(error))


class SessionView(BaseModel):
    id: str = Field(examples=["5f0c9a1e7b3d4c62"])
    model: str = Field(examples=["preview"])
    step: StepNumber
    step_id: StepId
    width: int = Field(examples=[832])
    height: int = Field(examples=[480])
    fps: int = Field(examples=[16])
    intrinsics: tuple[float, float, float, float] = Field(
        description="fx, fy, cx, cy in pixels of the frames.", examples=[[454.1, 454.1, 416, 240]]
    )
    intrinsics_source: IntrinsicsSource | None = Field(
        None, description="Null for a session from release 0.1.0."
    )
    pose: CameraPose
    prompt: str
    settings: Settings
    depth_source: str = Field(description="Where the photo's depth came from.", examples=["given"])
    created: datetime
    expires: datetime | None = Field(
        None, description="When it will be deleted, unless it is used before. Null means never."
    )
    forked_from: str | None = Field(description="The session that this one was forked from.")
    shared: bool = Field(description="Whether a view-only link is in force.")
    frame_url: str = Field(description="The current frame, as a lossless PNG.")
    depth_url: str = Field(description="Its depth, as float32 metres in a `.npy` file.")
    thumbnail_url: str
    warnings: Warnings = ()


class Starting(BaseModel):
    id: str = Field(description="`DELETE` this session to give up its place.")
    url: str = Field(description="Poll this until it answers something other than 202.")
    place: int | None = Field(description="In the queue, from 1. Null once a worker has room.")


class SessionList(BaseModel):
    sessions: list[SessionView] = Field(description="Last used first.")
    total: int


class ActProgress(BaseModel):
    id: str
    state: Literal["queued", "running"]
    url: str = Field(description="Poll this until it answers something other than 202.")
    steps_done: int


class ActResult(BaseModel):
    id: str
    state: Literal["done"]
    url: str = Field(description="Gives this answer again.")
    step: StepNumber
    step_id: StepId
    pose: CameraPose
    poses: list[CameraPose] = Field(description="One for each frame of the act.")
    steps: list[StepSummary]
    blocked: bool = Field(False, description="Whether any of its steps is blocked.")
    video_url: str = Field(description="A playable MP4 of the act.")
    frame_url: str = Field(description="Its last frame, as a lossless PNG.")
    depth_url: str = Field(description="That frame's depth, as float32 metres in a `.npy` file.")
    timings: dict[str, float] = Field(
        description="Seconds by stage, summed over the steps. `model` is all that the engine took.",
        examples=[{"model": 0.36, "encode": 0.13}],
    )
    warnings: Warnings = ()


class Share(BaseModel):
    token: str = Field(description="Lets its holder watch the stream, and nothing else.")
    url: str = Field(description="The page, with the token in its fragment.")


class Loading(BaseModel):
    what: str
    done: int
    total: int


class ModelInfo(BaseModel):
    name: str = Field(examples=["preview"])
    summary: str
    licence: str
    state: Literal["loading", "ready", "failed"]
    progress: Loading | None = None
    error: str | None = None
    width: int
    height: int
    fps: int
    sizes: tuple[tuple[int, int], ...] = Field(
        (), description="What a session may choose. `width` and `height` are always allowed."
    )
    trained_sizes: tuple[tuple[int, int], ...] = ()
    any_size: bool = Field(False, description="Whether it takes any even size up to 1920×1920.")
    any_fps: bool = Field(False, description="Whether it takes any `fps` from 8 to 60.")
    step_frames: tuple[int, ...] = Field(description="New frames in each step; it repeats.")
    top_speed_mps: float = Field(description="Live control is held to this.")
    top_turn_dps: float = Field(description="Live control is held to this.")
    uses_prompt: bool
    memory: bool = Field(description="The default of the `memory` setting.")
    depth_source: str | None = Field(None, description="Used for a photo that brings no depth.")
    realtime: float | None = Field(None, description="Seconds of video made in a second.")
    tuning: TuningReport | None = Field(None, description="What a GPU model chose for its card.")


class ModelList(BaseModel):
    models: list[ModelInfo] = Field(description="The default first.")
    note: str = Field(description="Why these are the models, unless they were named.")


class SampleInfo(BaseModel):
    name: str
    title: str
    credit: str
    image_url: str
    depth_url: str | None
    intrinsics: str | None = Field(description="As `POST /sessions` takes them.")


class SampleList(BaseModel):
    samples: list[SampleInfo]


class Login(BaseModel):
    required: bool
    signed_in: bool
    owner: str | None = Field(
        None, description="The name under which the caller's sessions are kept, once signed in."
    )


class Health(BaseModel):
    status: Literal["ok"] = "ok"
