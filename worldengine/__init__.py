"""Give it one photo and walk through it. Importing this package loads no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from worldengine.actions import Keyframes, Keys, Move, Poses, Shot
    from worldengine.engine import Engine
    from worldengine.errors import WorldEngineError
    from worldengine.io.trajectory import read_trajectory
    from worldengine.world import Step, World

__all__ = [
    "Engine",
    "Keyframes",
    "Keys",
    "Move",
    "Poses",
    "Shot",
    "Step",
    "World",
    "WorldEngineError",
    "read_trajectory",
]

_HOMES = {
    "Engine": "engine",
    "Keyframes": "actions",
    "Keys": "actions",
    "Move": "actions",
    "Poses": "actions",
    "Shot": "actions",
    "Step": "world",
    "World": "world",
    "WorldEngineError": "errors",
    "read_trajectory": "io.trajectory",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
