"""`worldengine backup` and `worldengine restore`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from worldengine.errors import InvalidInput
from worldengine_server.cli.serve import DEFAULT_DATA, Data

Redis = Annotated[str | None, Option(help="The pool's Redis. Without it, SQLite in --data.")]


def backup(
    destination: Annotated[str, Argument(help="A new folder, or an fsspec URL.")],
    redis: Redis = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """Save every session. The service may keep running."""
    from worldengine.runtime.progress import tracked
    from worldengine_server.state.backup import back_up
    from worldengine_server.state.database import Database
    from worldengine_server.stores import SQLITE_FILE
    from worldengine_server.stores.blobs import Blobs

    if not redis and not Path(data, SQLITE_FILE).expanduser().exists():
        raise InvalidInput(f"{data} has no sessions. Give the --data and --redis of the service.")
    db = Database.open(redis, data)
    _report("Saved", back_up(db, Blobs(destination), partial(tracked, what="Saving")))


def restore(
    source: Annotated[str, Argument(help="What `worldengine backup` wrote.")],
    session: Annotated[list[str] | None, Option(help="Only this one. May be repeated.")] = None,
    redis: Redis = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """Put sessions back as a backup has them. The service may keep running."""
    from worldengine.runtime.progress import tracked
    from worldengine_server.state import backup
    from worldengine_server.state.database import Database
    from worldengine_server.stores.blobs import Blobs

    db, track = Database.open(redis, data), partial(tracked, what="Restoring")
    _report("Restored", backup.restore(db, Blobs(source), session or (), track))


def _report(verb: str, faults: dict[str, list[str]]) -> None:
    damaged = {session: lost for session, lost in faults.items() if lost}
    print(f"{verb} {len(faults) - len(damaged)} of {len(faults)} sessions whole.")
    if damaged:
        lines = (f"{session}: {', '.join(lost)}" for session, lost in damaged.items())
        raise SystemExit("\n".join(["These are missing or damaged:", *lines]))
