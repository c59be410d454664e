"""What is compared: a model with its settings and engine options, written as `name=value` text."""

import shlex
from dataclasses import dataclass
from typing import Any, Self

from worldengine.errors import InvalidInput
from worldengine.family import ModelSpec, resolve
from worldengine.settings import Options, Settings, validated


@dataclass(frozen=True)
class Variant:
    name: str
    spec: ModelSpec
    settings: Settings
    options: Options

    def changed(self, changes: str, name: str | None = None) -> Self:
        """This variant with changes like `memory=on turbo=fp8,tiny-vae model=FOLDER`."""
        spec, settings, options = self.spec, dict(self.settings), dict(self.options)
        for key, value in _pairs(changes):
            if key == "model":
                spec = resolve(value)
            elif key in settings:
                settings[key] = value
            elif key in options:
                options[key] = value
            else:
                known = ", ".join(["model", *settings, *options])
                raise InvalidInput(f"There is no setting {key!r}. Choose from: {known}.")
        return type(self)(
            name or changes, spec, validated(Settings, settings), validated(Options, options)
        )

    def ablations(self) -> list[Self]:
        """The rows of the MagicWorld paper's table 3."""
        if self.spec.bare is None:
            raise InvalidInput(f"{self.spec.name} has no trained guide or history to take away.")
        rows = ("guide=off", "history=none", "history=random", f"model={self.spec.bare}")
        return [self.changed(row) for row in rows]

    def describe(self) -> dict[str, Any]:
        """Everything chosen that can change a frame, as JSON."""
        options = self.options.model_dump(mode="json", exclude={"cache"})
        options["turbo"].sort()
        return {"model": self.spec.name, **self.settings.model_dump(), **options}


def _pairs(changes: str) -> list[tuple[str, str]]:
    try:
        pairs = [word.split("=", 1) for word in shlex.split(changes)]
        return [(key.replace("-", "_"), value) for key, value in pairs]
    except ValueError:
        raise InvalidInput(f"Write {changes!r} as name=value, with spaces between pairs.") from None
