"""Choosing a model's depth source. Torch loads only if a network is chosen."""

import logging
from pathlib import Path

from worldengine.errors import InvalidInput, ModelUnavailable
from worldengine.geometry.depth.base import DepthSource
from worldengine.geometry.depth.layout import LayoutDepth
from worldengine.geometry.depth.relief import ReliefDepth
from worldengine.runtime.context import Runtime
from worldengine.runtime.files import APACHE, Files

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
    return runtime.shared(("depth", None), lambda: _best_at_hand(runtime))


def depth_files(wanted: str | None, runtime: Runtime) -> Files | None:
    """What `open_depth_source` would download."""
    return NETWORKS.get(runtime.options.depth_model or wanted or _USUAL)


def _best_at_hand(runtime: Runtime) -> DepthSource:
    from worldengine.runtime.hub import fetch

    try:
        fetch(NETWORKS[_USUAL], runtime)
    except ModelUnavailable as error:
        log.warning("There is no depth network, so depth is a guess (relief). %s", error)
        return WEIGHTLESS["relief"]
    return _open(_USUAL, runtime)


def _open(choice: str, runtime: Runtime) -> DepthSource:
    if choice in WEIGHTLESS:
        return WEIGHTLESS[choice]
    if choice not in NETWORKS and not Path(choice).is_dir():
        names = ", ".join([*NETWORKS, *WEIGHTLESS])
        raise InvalidInput(f"There is no depth model {choice!r}. Choose {names} or a folder.")

    def build() -> DepthSource:
        from worldengine.runtime.hub import fetch

        folder = fetch(NETWORKS[choice], runtime) if choice in NETWORKS else Path(choice)

        from worldengine.geometry.depth.networks import load

        return load(folder, runtime)

    return runtime.shared(("depth", choice), build)
