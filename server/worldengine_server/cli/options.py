"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

_PANEL = "Engine"

Models = Annotated[
    list[str] | None, Option("--model", help="A model's name or folder. May be repeated.")
]
Model = Annotated[str | None, Option("--model", help="A model's name or folder.")]
Device = Annotated[str | None, Option(help="A torch device, like cuda:1.", rich_help_panel=_PANEL)]
Size = Annotated[str | None, Option(help="Frame size, like 832x480.", rich_help_panel=_PANEL)]
Weights = Annotated[
    Path | None, Option(help="Read weights from this folder, not the hub.", rich_help_panel=_PANEL)
]
DepthModel = Annotated[
    str | None,
    Option(help="depth-pro, depth-anything, layout or a folder.", rich_help_panel=_PANEL),
]
Eager = Annotated[
    bool, Option("--eager", help="No compilation or CUDA graphs.", rich_help_panel=_PANEL)
]
Turbo = Annotated[
    str | None,
    Option(help="Approximations: all, or some of fp8,tiny-vae,step-cache.", rich_help_panel=_PANEL),
]


def engine_options(
    device: str | None,
    size: str | None,
    weights: Path | None,
    depth_model: str | None,
    eager: bool,
    turbo: str | None,
) -> dict[str, Any]:
    """The keywords for `Engine`, checked."""
    from worldengine.settings import Options, validated

    given = {
        "device": device,
        "size": size,
        "weights": weights,
        "depth_model": depth_model,
        "eager": eager,
        "turbo": turbo or "",
    }
    return dict(validated(Options, given))
