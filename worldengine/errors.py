"""Errors, typed by remedy. Each has a stable `code` and a message that names cause and fix."""

from typing import ClassVar


class WorldEngineError(Exception):
    code: ClassVar[str] = "internal"


class InvalidInput(WorldEngineError, ValueError):
    """The caller must send something else."""

    code = "invalid_input"


class TooLarge(InvalidInput):
    code = "too_large"


class ModelUnavailable(WorldEngineError):
    """The operator must provide the weights."""

    code = "model_unavailable"


class HubUnreachable(ModelUnavailable):
    """The hub or the network failed for now. Loading again later resumes the download."""


class CheckpointMismatch(ModelUnavailable):
    """The weights are there, but are not the ones expected."""

    code = "checkpoint_mismatch"


class DiskFull(WorldEngineError):
    code = "disk_full"


class AtCapacity(WorldEngineError):
    """Try again later."""

    code = "at_capacity"


class StepFailed(WorldEngineError):
    """One step went wrong; the world is as it was before it."""

    code = "step_failed"


class GroupLost(WorldEngineError):
    """A member of the engine's group died or hung. Worlds are unchanged, and need a new engine."""

    code = "group_lost"


class OutOfMemory(StepFailed):
    """The GPU had too little memory free."""


class UnreadableSnapshot(WorldEngineError):
    """A later release wrote the snapshot, or it is damaged."""

    code = "unreadable_snapshot"
