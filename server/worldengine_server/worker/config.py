from dataclasses import dataclass
from typing import Any

from worldengine.family import ModelSpec


@dataclass(frozen=True)
class WorkerConfig:
    redis: str | None
    data: str
    models: list[ModelSpec]
    """None named means the machine's default."""
    engine: dict[str, Any]
    slots: int
    idle_s: float
    hang_s: float
    drain_s: float
    health: tuple[str, int] | None = None
