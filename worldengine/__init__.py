"""Give it one photo and walk through it. Importing this package loads no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from worldengine.actions import Keyframes as Keyframes
    from worldengine.actions import Keys as Keys
    from worldengine.actions import Move as Move
    from worldengine.actions import Poses as Poses
    from worldengine.actions import Shot as Shot
    from worldengine.engine import Engine as Engine
    from worldengine.errors import WorldEngineError as WorldEngineError
    from worldengine.io.trajectory import read_trajectory as read_trajectory
    from worldengine.world import Step as Step
    from worldengine.world import World as World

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
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
