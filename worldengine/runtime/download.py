"""Downloads into the hub's cache that outlast failures and resume after a stop.

The hub's client starts each file from zero in each process. So the bytes are fetched here, in
ranges over several connections, and the client only links the finished files into its cache.
"""

import errno
import hashlib
import logging
import os
import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    hf_raise_for_status,
)
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import WeakFileLock, build_hf_headers, filter_repo_objects, httpx

from worldengine.errors import DiskFull, HubUnreachable, ModelUnavailable
from worldengine.runtime.context import Progress
from worldengine.runtime.files import Files
from worldengine.runtime.progress import Meter, reporting

log = logging.getLogger(__name__)

T = TypeVar("T")

PIECE_BYTES = 16 * 2**20
CONNECTIONS = 8
PAUSES_S: Sequence[float] = (1, 2, 4, 8, 16)
"""Between attempts that bring no new bytes."""
_LISTING_PAUSES = 3
"""Fewer, so that a machine with no network soon learns it."""


def download(files: Files, progress: Progress | None) -> None:
    """Puts the matching files in the cache.

    Raises `DiskFull`, `HubUnreachable` where trying later may help, or else `ModelUnavailable`.
    """
    cache = Path(constants.HF_HUB_CACHE)
    with _explained(files, cache):
        blobs = _retried(partial(_list, files, cache), PAUSES_S[:_LISTING_PAUSES])
        size = sum(blob.size for blob in blobs)
        cache.mkdir(parents=True, exist_ok=True)
        if size - sum(blob.present() for blob in blobs) > shutil.disk_usage(cache).free:
            raise _disk_full(files, cache, f"its {size / 1e9:.1f} GB")
        what = f"Downloading {files.title} ({size / 1e9:.1f} GB, {files.licence})"
        log.info("%s", what)
        with reporting(progress, what, size) as meter:
            _complete(blobs, meter)
        # Linked last, so that an interrupted download never looks complete.
        for blob in blobs:
            hf_hub_download(files.repository, blob.name)


@dataclass(frozen=True)
class _Blob:
    """One file of a repository. The cache keeps it at `path`, which its hash names."""

    name: str
    url: str
    size: int
    path: Path

    @property
    def unfinished(self) -> Path:
        """Holds the file's beginning. It is named by both the contents and the file's name."""
        named = hashlib.sha256(self.name.encode()).hexdigest()[:16]
        return self.path.with_suffix(f".{named}.incomplete")

    def present(self) -> int:
        if self.path.exists():
            return self.size
        return self.unfinished.stat().st_size if self.unfinished.exists() else 0

    def complete(self, reach: Callable[[int], None]) -> None:
        """Fetches what is missing, under the same lock that the hub's client takes."""
        repository = self.path.parents[1]
        lock = repository.parent / ".locks" / repository.name / f"{self.path.name}.lock"
        for folder in (lock.parent, self.path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            self._remove_strays()
            if not self.path.exists():
                resumed = self.present() > 0
                if not (self._fetch(reach) or (resumed and self._fetch(reach))):
                    raise OSError(f"{self.name} does not match its checksum")
        reach(self.size)

    def _remove_strays(self) -> None:
        """Beginnings that the hub's client left, and those of this file's older versions."""
        for pattern in (f"{self.path.name}.*incomplete", f"*{''.join(self.unfinished.suffixes)}"):
            for stray in set(self.path.parent.glob(pattern)) - {self.unfinished}:
                stray.unlink(missing_ok=True)

    def _fetch(self, reach: Callable[[int], None]) -> bool:
        """Says whether the file came out whole. One that did not is removed."""
        self.unfinished.touch()
        with self.unfinished.open("r+b") as file:
            digest = hashlib.file_digest(file, "sha256")
            for data in self._rest(file):
                if not file.tell():
                    digest = hashlib.sha256()
                file.write(data)
                digest.update(data)
                reach(file.tell())
            file.flush()
            os.fsync(file.fileno())
        # Large files are named by their SHA-256. Small ones have git's shorter hash.
        matches = len(self.path.name) != 64 or self.path.name == digest.hexdigest()
        if matches and self.present() == self.size:
            self.unfinished.replace(self.path)
        else:
            self.unfinished.unlink()
        return self.path.exists()

    def _rest(self, file: BinaryIO) -> Iterator[bytes]:
        """What follows the file's position, in order. A mirror without ranges rewinds the file."""
        starts = range(file.tell(), self.size, PIECE_BYTES)
        if not starts:
            return
        with self._piece(starts[0]) as first:
            if first.status_code != httpx.codes.PARTIAL_CONTENT:
                file.truncate(file.seek(0))
                starts = starts[:1]
            yield from first.iter_bytes()
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            ahead: deque[Future[bytes]] = deque()
            for start in starts[1:]:
                ahead.append(pool.submit(self._read_piece, start))
                if len(ahead) == CONNECTIONS:
                    yield ahead.popleft().result()
            yield from (piece.result() for piece in ahead)

    def _read_piece(self, start: int) -> bytes:
        with self._piece(start) as response:
            return response.read()

    @contextmanager
    def _piece(self, start: int) -> Iterator[httpx.Response]:
        last = min(start + PIECE_BYTES, self.size) - 1
        wanted = {"Range": f"bytes={start}-{last}", "Accept-Encoding": "identity"}
        headers, timeout = build_hf_headers(headers=wanted), constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", self.url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            yield response


def _list(files: Files, cache: Path) -> list[_Blob]:
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    info = HfApi().model_info(files.repository, timeout=timeout)
    names = [sibling.rfilename for sibling in info.siblings or ()]
    folder = cache / f"models--{files.repository.replace('/', '--')}" / "blobs"
    blobs = []
    for name in filter_repo_objects(names, allow_patterns=list(files.patterns)):
        url = hf_hub_url(files.repository, name, revision=info.sha)
        about = get_hf_file_metadata(url, timeout=timeout)
        if about.size is None or not about.etag or not re.fullmatch(r"[\w-]+", about.etag):
            raise OSError(f"the hub gives no size or hash for {name}")
        blobs.append(_Blob(name, url, about.size, folder / about.etag))
    return blobs


def _complete(blobs: list[_Blob], meter: Meter) -> None:
    before = 0

    def reach(done: int) -> None:
        meter.reach(before + done)

    for blob in blobs:
        _retried(partial(blob.complete, reach), PAUSES_S, blob.present)
        before += blob.size


def _retried(
    attempt: Callable[[], T], pauses_s: Sequence[float], present: Callable[[], int] = lambda: 0
) -> T:
    """The pauses start over whenever more bytes are present than ever before."""
    most, remaining = present(), iter(pauses_s)
    while True:
        try:
            return attempt()
        except Exception as error:
            if present() > most:
                most, remaining = present(), iter(pauses_s)
            if not _transient(error) or (pause_s := next(remaining, None)) is None:
                raise
            log.warning("A download failed: %s. Trying again in %g s.", _cause(error), pause_s)
            time.sleep(pause_s)


def _transient(error: BaseException) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.is_server_error or error.response.status_code in (408, 429)
    if isinstance(error, httpx.TransportError):
        return True
    return error.__cause__ is not None and _transient(error.__cause__)


@contextmanager
def _explained(files: Files, cache: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, httpx.HTTPError) as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise _disk_full(files, cache, "the download") from error
        kind = HubUnreachable if _transient(error) else ModelUnavailable
        raise kind(
            f"{files.title} could not be downloaded from {files.repository}: {_cause(error)}. "
            "Check the network and HF_TOKEN, or give a folder of weights with --weights."
        ) from error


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
