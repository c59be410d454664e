"""The local folder that holds a repository's files: the operator's own, else the hub's cache."""

import errno
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from tqdm.auto import tqdm

from worldengine.errors import DiskFull, ModelUnavailable
from worldengine.runtime.context import Progress, Runtime
from worldengine.runtime.files import Files
from worldengine.runtime.progress import reporting

log = logging.getLogger(__name__)


def fetch(files: Files, runtime: Runtime, beside: Path | None = None) -> Path:
    """The folder with `files`, downloaded if need be. Raises `ModelUnavailable` or `DiskFull`."""
    if folder := find(files, runtime, beside):
        return folder
    if weights := runtime.options.weights:
        raise ModelUnavailable(
            f"The {files.title} weights are not in {weights}. Copy {' and '.join(files.patterns)} "
            f"of {files.repository} into {weights / files.repository}."
        )
    return _download(files, runtime.progress)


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


def _download(files: Files, progress: Progress | None) -> Path:
    cache = Path(constants.HF_HUB_CACHE)
    try:
        listed = snapshot_download(
            files.repository,
            allow_patterns=list(files.patterns),
            dry_run=True,
            tqdm_class=_counter(lambda _: None),
        )
        size = sum(file.file_size or 0 for file in listed if file.will_download)
        cache.mkdir(parents=True, exist_ok=True)
        if size > shutil.disk_usage(cache).free:
            raise _disk_full(files, cache, f"its {size / 1e9:.1f} GB")
        what = f"Downloading {files.title} ({size / 1e9:.1f} GB, {files.licence})"
        log.info("%s", what)
        with reporting(progress, what, size) as advance:
            # The small files come last, so that an interrupted download never looks complete.
            for file in sorted(listed, key=lambda file: -(file.file_size or 0)):
                hf_hub_download(files.repository, file.filename, tqdm_class=_counter(advance))
    except DiskFull:
        raise
    except Exception as error:  # the hub's two transports share no base class
        if getattr(error, "errno", None) == errno.ENOSPC or "No space left" in str(error):
            raise _disk_full(files, cache, "the download") from error
        raise ModelUnavailable(
            f"{files.title} could not be downloaded from {files.repository}: {_cause(error)}. "
            "Check the network and HF_TOKEN, or give a folder of weights with --weights."
        ) from error
    if listed:
        first = listed[0]
        folder = Path(first.local_path).parents[first.filename.count("/")]
        if _holds(folder, files):
            return folder
    raise ModelUnavailable(
        f"{files.repository} does not have {' and '.join(files.patterns)}. "
        "Give a folder of weights with --weights."
    )


def _disk_full(files: Files, cache: Path, need: str) -> DiskFull:
    return DiskFull(
        f"{files.title} does not fit: {cache} has {shutil.disk_usage(cache).free / 1e9:.1f} GB "
        f"free, too little for {need}. Free some space, or set HF_HOME to a larger disk."
    )


def _cause(error: BaseException) -> str:
    if isinstance(error, HfHubHTTPError):
        return f"the hub refused it (HTTP {error.response.status_code})"
    if error.__cause__:
        return _cause(error.__cause__)
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def _counter(advance: Callable[[int], None]) -> Any:
    """The hub reports bytes only to a tqdm class."""

    class Counter(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any):
            super().__init__(*args, **options | {"disable": True})

        def update(self, n: float = 1) -> None:
            advance(int(n))

    return Counter
