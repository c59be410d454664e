"""Choosing a model's depth source. Torch loads only if a network is chosen."""

import logging
from pathlib import Path

from worldengine.errors import InvalidInput, ModelUnavailable
from worldengine.geometry.depth.base import DepthSource
from worldengine.geometry.depth.layout import LayoutDepth
from worldengine.geometry.depth.relief import ReliefDepth
from worldengine.runtime.context import Runtime
from worldengine.runtime.files import APACHE, Files
from worldengine.runtime.hub import fetch, find

log = logging.getLogger(__name__)

_FILES = ("model.safetensors", "config.json")
NETWORKS = {
    "depth-pro": Files("Depth Pro", "apple/DepthPro-hf", _FILES, "Apple's own terms"),
    "depth-anything": Files(
        "Depth Anything", "depth-anything/Depth-Anything-V2-Small-hf", _FILES, APACHE
    ),
}
WEIGHTLESS: dict[str, DepthSource] = {"relief": ReliefDepth(), "layout": LayoutDepth()}
"""Estimators that only guess from the picture's lines and colours."""
_USUAL = "depth-anything"


def open_depth_source(wanted: str | None, runtime: Runtime) -> DepthSource:
    """The operator's choice, else the one `wanted` by the model, else the best at hand."""
    if required := runtime.options.depth_model or wanted:
        return _open(required, runtime)
    runtime.shared(("depth", None), lambda: try_usual_network(runtime))
    return _open(_USUAL, runtime) if runtime.has(("depth", _USUAL)) else WEIGHTLESS["relief"]


def depth_files(wanted: str | None, runtime: Runtime) -> Files | None:
    """What `open_depth_source` would download."""
    return NETWORKS.get(runtime.options.depth_model or wanted or _USUAL)


def try_usual_network(runtime: Runtime) -> None:
    """From its first success on, the best source at hand is that network."""
    try:
        fetch(NETWORKS[_USUAL], runtime)
    except ModelUnavailable as error:
        log.warning("There is no depth network, so missing depth is a guess (relief). %s", error)
    else:
        _open(_USUAL, runtime)


def names_at_hand(runtime: Runtime) -> list[str]:
    """The sources that need no download."""
    return [*WEIGHTLESS, *(name for name, files in NETWORKS.items() if find(files, runtime))]


def same_source(name: str, runtime: Runtime) -> DepthSource:
    """The source that a stored world began with. Any other would change its frames."""
    if name not in names_at_hand(runtime):
        raise ModelUnavailable(
            f"This world's depth comes from {name}, which is not on this machine. The world goes "
            f"on once it is: run `worldengine download --depth-model {name}`."
        )
    return _open(name, runtime)


def _open(choice: str, runtime: Runtime) -> DepthSource:
    if choice in WEIGHTLESS:
        return WEIGHTLESS[choice]
    if choice not in NETWORKS and not Path(choice).is_dir():
        names = ", ".join([*NETWORKS, *WEIGHTLESS])
        raise InvalidInput(f"There is no depth model {choice!r}. Choose {names} or a folder.")

    def build() -> DepthSource:
        folder = fetch(NETWORKS[choice], runtime) if choice in NETWORKS else Path(choice)

        from worldengine.geometry.depth.networks import load

        return load(folder, runtime)

    return runtime.shared(("depth", choice), build)
