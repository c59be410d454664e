"""`worldengine train`: a recipe in, a model folder out."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from worldengine.errors import WorldEngineError
from worldengine.settings import Options
from worldengine_server.cli.options import engine_options


@engine_options("device", "weights", "depth_model")
def train(
    recipe: Annotated[str, Argument(help="A recipe's name. An unknown one lists them.")],
    out: Annotated[Path, Option(help="The model folder to write. A run found there resumes.")],
    clips: Annotated[
        Path | None, Option(help="A JSON manifest, or a folder of posed clips.")
    ] = None,
    change: Annotated[
        list[str] | None, Option(help="To the recipe, like steps=100 or base=DIR. May be repeated.")
    ] = None,
    *,
    options: Options,
) -> None:
    """Train a small model from scratch, or fine-tune a large model."""
    if not (find_spec("accelerate") and find_spec("peft")):
        raise WorldEngineError("Training needs the `train` extra: pip install accelerate peft")

    from worldengine.tools.training import run
    from worldengine.tools.training.recipes import choose

    run.train(choose(recipe, change or ()), out, clips, **dict(options))
