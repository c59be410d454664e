"""Writing files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def appearing_whole(path: Path) -> Iterator[Path]:
    """Where to write a file that is to become `path` only if nothing fails."""
    with TemporaryDirectory(dir=path.parent, prefix=".worldengine-") as folder:
        yield (partial := Path(folder, f"partial{path.suffix}"))
        partial.replace(path)
