"""The service's own errors, and the one table that gives every error its HTTP status."""

from worldengine.errors import InvalidInput, ModelUnavailable, WorldEngineError


class Unauthorized(WorldEngineError):
    code = "unauthorized"


class Forbidden(WorldEngineError):
    code = "forbidden"


class NotFound(WorldEngineError):
    code = "not_found"


class Undone(WorldEngineError):
    code = "undone"


class NothingToUndo(WorldEngineError):
    code = "nothing_to_undo"


class LimitReached(WorldEngineError):
    """Waiting will not help."""

    code = "limit_reached"


class Quarantined(WorldEngineError):
    code = "quarantined"


class OutOfReach(WorldEngineError):
    """The snapshot that the step would be replayed from is gone."""

    code = "out_of_reach"


class NotServed(ModelUnavailable):
    """Workers are ready, but none has this world's model or its depth source."""

    code = "not_served"


class ReplayDiffers(WorldEngineError):
    """Running a step again gave other frames than were shown, as a GPU may."""

    code = "replay_differs"


class IdempotencyMismatch(InvalidInput):
    code = "idempotency_mismatch"


class RequestTimeout(WorldEngineError):
    code = "request_timeout"


class ShuttingDown(WorldEngineError):
    """The replica stopped before the answer was ready. Accepted work goes on."""

    code = "shutting_down"


class RateLimited(WorldEngineError):
    code = "rate_limited"


class StoreUnavailable(WorldEngineError):
    """A write that raised this may or may not have been applied."""

    code = "store_unavailable"


class DataUnavailable(WorldEngineError):
    """The folder or bucket of blobs is read-only or out of reach."""

    code = "data_unavailable"


class Damaged(WorldEngineError):
    """Stored data is missing or fails its check. Only a backup brings it back."""

    code = "damaged"


class DamagedStep(Damaged):
    """A step's video, which a worker may be able to make again."""

    def __init__(self, step_id: str, number: int) -> None:
        super().__init__(f"The video of step {number} ({step_id}) is missing or damaged.")
        self.step_id = step_id


STATUS = {
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "request_timeout": 408,
    "undone": 409,
    "nothing_to_undo": 409,
    "limit_reached": 409,
    "quarantined": 409,
    "checkpoint_mismatch": 409,
    "unreadable_snapshot": 409,
    "replay_differs": 409,
    "out_of_reach": 410,
    "damaged": 410,
    "too_large": 413,
    "invalid_input": 422,
    "idempotency_mismatch": 422,
    "at_capacity": 429,
    "rate_limited": 429,
    "step_failed": 500,
    "internal": 500,
    "model_unavailable": 503,
    "not_served": 503,
    "store_unavailable": 503,
    "shutting_down": 503,
    "data_unavailable": 503,
    "disk_full": 507,
}
