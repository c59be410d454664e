"""A zip file that is handed on as it is written."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from worldengine.io.files import appearing_whole


class _Tail(io.BytesIO):
    """The part of a file that has not been taken yet. `ZipFile` seeks only within an entry."""

    _taken = 0

    def tell(self) -> int:
        return self._taken + super().tell()

    def seek(self, position: int, whence: int = 0, /) -> int:
        return self._taken + super().seek(position - self._taken)

    def take(self) -> bytes:
        data = self.getvalue()
        self._taken += len(data)
        self.truncate(super().seek(0))
        return data


class ZipStream:
    """What `add` and then `end` return, joined, is the file. It keeps only the list of entries."""

    def __init__(self) -> None:
        self._tail = _Tail()
        self._zip = ZipFile(self._tail, "w")

    def add(self, files: Mapping[str, bytes]) -> bytes:
        for name, data in files.items():
            entry = ZipInfo(name)
            entry.external_attr = 0o644 << 16
            self._zip.writestr(entry, data, ZIP_STORED if name.endswith(".png") else ZIP_DEFLATED)
        return self._tail.take()

    def end(self) -> bytes:
        self._zip.close()
        return self._tail.take()


def write_zip(path: Path, groups: Iterable[Mapping[str, bytes]]) -> None:
    archive = ZipStream()
    with appearing_whole(path) as partial, partial.open("wb") as file:
        file.writelines(map(archive.add, groups))
        file.write(archive.end())
