"""Disk space held back, so that SQLite can still delete when the disk is full."""

import os
from pathlib import Path

RESERVE_BYTES = 16 << 20
_PORTION_BYTES = 1 << 20


class Reserve:
    """A file of zeros. Any number of processes may share it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def fill(self) -> None:
        """Raises `OSError` if the disk has no room for all of it."""
        if (missing := RESERVE_BYTES - self._size()) > 0:
            with self._path.open("ab") as file:
                file.write(bytes(missing))

    def release(self) -> bool:
        """Give a portion back to the disk, if any is left."""
        if size := self._size():
            os.truncate(self._path, max(size - _PORTION_BYTES, 0))
        return size > 0

    def _size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0
