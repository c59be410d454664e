"""Give it one photo and walk through it. Importing this package loads no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from worldengine.actions import Keys, Move, Poses
    from worldengine.engine import Engine
    from worldengine.errors import WorldEngineError
    from worldengine.io.trajectory import read_trajectory
    from worldengine.world import Step, World

__all__ = [
    "Engine",
    "Keys",
    "Move",
    "Poses",
    "Step",
    "World",
    "WorldEngineError",
    "read_trajectory",
]

_HOMES = {
    "Engine": "engine",
    "Keys": "actions",
    "Move": "actions",
    "Poses": "actions",
    "Step": "world",
    "World": "world",
    "WorldEngineError": "errors",
    "read_trajectory": "io.trajectory",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
