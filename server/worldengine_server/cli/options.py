"""Options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, get_origin

from typer import Option

from worldengine.settings import Options, validated

Models = Annotated[
    list[str] | None, Option("--model", help="A model's name or folder. May be repeated.")
]
Model = Annotated[str | None, Option("--model", help="A model's name or folder.")]

Command = Callable[..., None]


def engine_options(*only: str) -> Callable[[Command], Command]:
    """Makes options of these fields of `Options`, or of all, and passes them on as `options`."""

    def decorate(command: Command) -> Command:
        own = dict(inspect.signature(command).parameters)
        del own["options"]
        names = [name for name in only or Options.model_fields if name not in own]

        @wraps(command)
        def run(**given: Any) -> None:
            chosen = {name: value for name in names if (value := given.pop(name))}
            command(**given, options=validated(Options, chosen))

        parameters = [*own.values(), *map(_parameter, names)]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    """A flag, a repeatable option for a tuple, or else text for `Options` to parse."""
    field = Options.model_fields[name]
    many = get_origin(field.annotation) is tuple
    kind = bool if field.annotation is bool else list[str] if many else str
    option = Option(f"--{name.replace('_', '-')}", help=field.description, rich_help_panel="Engine")
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
