"""Large immutable values, in a folder or a bucket. Names are `folder/file`."""

import errno
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from worldengine.errors import DiskFull, InvalidInput


class Blobs:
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
        return bytes(self._files.cat_file(self._path(name)))

    def put(self, name: str, data: bytes) -> None:
        with self._writing(name) as path:
            self._files.pipe_file(path, data)

    def copy(self, source: str, target: str) -> None:
        with self._writing(target) as path:
            if self.folder:
                with suppress(OSError):
                    return os.link(self._path(source), path)
            self._files.cp_file(self._path(source), path)
        return None

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._files.rm_file(self._path(name))

    def matching(self, pattern: str) -> set[str]:
        self._files.invalidate_cache()
        return {path.removeprefix(self._path("")) for path in self._files.glob(self._path(pattern))}

    def clear(self, folder: str, keep: Collection[str] = ()) -> None:
        """Remove all of a folder's blobs but `keep`."""
        if keep:
            self.remove(self.matching(f"{folder}/*").difference(keep))
        elif self.folder:
            shutil.rmtree(self._path(folder), ignore_errors=True)
        else:
            self._files.invalidate_cache()
            with suppress(FileNotFoundError):
                self._files.rm(self._path(folder), recursive=True)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextmanager
    def _writing(self, name: str) -> Iterator[str]:
        path = self._path(name)
        try:
            if self.folder:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            yield path
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.remove([name])
            raise DiskFull("The server's data disk is full. Delete some sessions.") from error
