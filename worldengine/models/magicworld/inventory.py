"""Everything that a model needs, apart from its depth network."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from worldengine.errors import ModelUnavailable
from worldengine.family import ModelSpec
from worldengine.models.wan import catalogue
from worldengine.runtime.context import Runtime
from worldengine.runtime.files import Files
from worldengine.runtime.hub import fetch, find


def needed(spec: ModelSpec, runtime: Runtime) -> list[Files]:
    if spec.files is None:
        return []
    own = [] if spec.folder else [spec.files]
    tiny = [catalogue.TINY_VAE] if "tiny-vae" in runtime.options.turbo else []
    return [*own, catalogue.VAE, catalogue.CLIP, catalogue.UMT5, *tiny]


def download(spec: ModelSpec, runtime: Runtime) -> list[Path]:
    """Fetch what is not here yet; gives the folder of each part."""
    return [fetch(files, runtime, spec.folder) for files in needed(spec, runtime)]


def differences(spec: ModelSpec, runtime: Runtime) -> dict[str, list[str]]:
    """For each part, how it differs from what is expected. Nothing is downloaded."""
    if spec.files is None:
        return {}
    from worldengine.models.magicworld.transformer import open_dit
    from worldengine.models.wan import frozen

    openers: dict[Files, Callable[[Path], object]] = {
        catalogue.VAE: frozen.open_vae,
        catalogue.CLIP: frozen.open_clip,
        catalogue.UMT5: frozen.open_umt5,
        catalogue.TINY_VAE: frozen.open_tiny_vae,
    }
    transformer = partial(open_dit, spec, runtime)
    report = {spec.name: _faults(transformer)} if spec.folder else {}
    for files in needed(spec, runtime):
        if (folder := find(files, runtime, spec.folder)) is None:
            report[files.title] = [f"{files.patterns[0]} of {files.repository} is not here"]
        elif files in openers:
            report[files.title] = _faults(partial(openers[files], folder / files.patterns[0]))
        else:
            report[files.title] = _faults(transformer)
    return report


def _faults(open_part: Callable[[], object]) -> list[str]:
    try:
        open_part()
    except ModelUnavailable as error:
        return getattr(error, "differences", [str(error)])
    return []
