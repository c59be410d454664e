"""The `worldengine` command. Command modules import heavy libraries only when they run."""

import sys
from pkgutil import resolve_name
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from worldengine.errors import WorldEngineError

COMMANDS = {
    "serve": "serve:serve",
    "worker": "serve:worker",
    "backup": "backup:backup",
    "restore": "backup:restore",
    "explore": "explore:explore",
    "bench": "bench:bench",
    "eval": "eval:evaluate",
    "train": "train:train",
    "download": "download:download",
    "doctor": "doctor:doctor",
}


class Command(TyperCommand):
    """Makes every `--some-option` a `WORLDENGINE_SOME_OPTION` variable too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for option in self.params:
            if isinstance(option, TyperOption) and not option.envvar:
                name = max(option.opts, key=len).lstrip("-")
                option.envvar = f"WORLDENGINE_{name.upper().replace('-', '_')}"


def build() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Give it one photo and walk through it.")(lambda: None)
    for name, target in COMMANDS.items():
        app.command(name, cls=Command)(resolve_name(f"{__name__}.{target}"))
    return app


def main() -> None:
    try:
        build()()
    except (WorldEngineError, OSError) as error:
        sys.exit(f"worldengine: {error}")
