"""Large immutable values, in a folder or a bucket. Names are `folder/file`."""

import errno
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from worldengine.errors import DiskFull, InvalidInput
from worldengine_server.errors import DataUnavailable

_LEAST_FREE_BYTES = 8 << 20
_FULL = "The disk that holds the server's data (--data) is full. Delete some sessions."


class Blobs:
    """A blob appears whole or not at all, and survives a power cut once its write returns.

    Any call may raise `DiskFull` or `DataUnavailable`.
    """

    def __init__(self, location: str) -> None:
        try:
            self._files, root = url_to_fs(location)
            self.folder = Path(root) if isinstance(self._files, LocalFileSystem) else None
            """Set if the location is on this machine."""
            if self.folder:
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
        except (ImportError, ValueError, OSError) as error:
            raise InvalidInput(f"Cannot use --data: {error}") from error
        self._root = f"{root}/blobs"

    def get(self, name: str) -> bytes:
        """Raises `FileNotFoundError` if there is no such blob."""
        with _reached("read", passing=FileNotFoundError):
            return bytes(self._files.cat_file(self._path(name)))

    def put(self, name: str, data: bytes) -> None:
        with _reached("write to"):
            if self.folder:
                _write_durably(Path(self._path(name)), data)
            else:
                self._files.pipe_file(self._path(name), data)

    def copy(self, source: str, target: str) -> None:
        """Raises `FileNotFoundError` if there is no such blob."""
        with _reached("write to", passing=FileNotFoundError):
            if not self.folder:
                self._files.cp_file(self._path(source), self._path(target))
                return
            path = Path(self._path(target))
            with suppress(OSError):  # not every file system has hard links
                _make_durably(path.parent)
                path.hardlink_to(self._path(source))
                _sync(path.parent)
                return
        self.put(target, self.get(source))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with _reached("delete from"), suppress(FileNotFoundError):
                self._files.rm_file(self._path(name))

    def matching(self, pattern: str) -> set[str]:
        with _reached("read"):
            self._files.invalidate_cache()
            paths = self._files.glob(self._path(pattern))
        return {path.removeprefix(self._path("")) for path in paths}

    def clear(self, folder: str, keep: Collection[str] = ()) -> None:
        """Remove all of a folder's blobs but `keep`."""
        if self.folder and not keep:
            shutil.rmtree(self._path(folder), ignore_errors=True)  # what it leaves raises below
        names = self.matching(f"{folder}/*").difference(keep)
        if names and not self.folder:
            with _reached("delete from"), suppress(FileNotFoundError):
                self._files.rm([self._path(name) for name in names])  # many in one request
            names &= self.matching(f"{folder}/*")
        self.remove(names)

    def check(self) -> None:
        """Raise what storing a step would raise now."""
        with _reached("read"):
            full = self.folder and shutil.disk_usage(self.folder).free < _LEAST_FREE_BYTES
        if full:
            raise DiskFull(_FULL)
        name = f"probe-{token_hex(8)}"
        self.put(name, b"probe")
        self.remove([name])

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"


@contextmanager
def _reached(verb: str, passing: type[OSError] | tuple[()] = ()) -> Iterator[None]:
    try:
        yield
    except passing:
        raise
    except Exception as error:  # each of fsspec's drivers has errors of its own
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFull(_FULL) from error
        cause = getattr(error, "strerror", None) or error
        raise DataUnavailable(f"Cannot {verb} the server's data (--data): {cause}") from error


def _write_durably(path: Path, data: bytes) -> None:
    _make_durably(path.parent)
    partial = path.with_name(f"partial-{token_hex(8)}")
    try:
        partial.write_bytes(data)
        # Nothing refers to the name yet, so it may come first and share the data's journal entry.
        partial.replace(path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        raise
    _sync(path)
    _sync(path.parent)


def _make_durably(folder: Path) -> None:
    if not folder.is_dir():
        _make_durably(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
