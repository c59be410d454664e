"""The local folder that holds a repository's files: the operator's own, else the hub's cache."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from worldengine.errors import ModelUnavailable
from worldengine.runtime.context import Runtime
from worldengine.runtime.download import download
from worldengine.runtime.files import Files


def fetch(files: Files, runtime: Runtime, beside: Path | None = None) -> Path:
    """The folder with `files`, downloaded if need be. Raises `ModelUnavailable` or `DiskFull`."""
    if folder := find(files, runtime, beside):
        return folder
    if weights := runtime.options.weights:
        raise ModelUnavailable(
            f"The {files.title} weights are not in {weights}. Copy {' and '.join(files.patterns)} "
            f"of {files.repository} into {weights / files.repository}."
        )
    download(files, runtime.progress)
    if folder := find(files, runtime):
        return folder
    raise ModelUnavailable(
        f"{files.repository} does not have {' and '.join(files.patterns)}. "
        "Give a folder of weights with --weights."
    )


def find(files: Files, runtime: Runtime, beside: Path | None = None) -> Path | None:
    """The folder with `files` if they are on this machine. `beside` is looked in first."""
    folders = [beside] if beside else []
    if weights := runtime.options.weights:
        for repository in (files.repository, *files.copies):
            folders += [weights / repository, weights / Path(repository).name]
        folders.append(weights)
    else:
        with suppress(LocalEntryNotFoundError):
            patterns = list(files.patterns)
            cached = snapshot_download(
                files.repository, allow_patterns=patterns, local_files_only=True
            )
            folders.append(Path(cached))
    return next((folder for folder in folders if _holds(folder, files)), None)


def _holds(folder: Path, files: Files) -> bool:
    return all(any(folder.glob(pattern)) for pattern in files.patterns)
