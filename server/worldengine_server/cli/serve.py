"""`worldengine serve` and `worldengine worker`."""

import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Context, Option

from worldengine.settings import Options
from worldengine_server.cli.options import Models, engine_options

DEFAULT_DATA = str(
    Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "worldengine"
)
SLOTS, IDLE_S, HANG_S = 32, 300.0, 180.0
EMBEDDED_DRAIN_S = 2.0


def _limit(text: str) -> Any:
    return Option(help=text, min=0, rich_help_panel="Limits")


def _worker(text: str, least: float = 0) -> Any:
    return Option(help=text, min=least, rich_help_panel="Worker")


Data = Annotated[str, Option(help="Where video and snapshots go: a folder or an fsspec URL.")]
Slots = Annotated[int, _worker("Sessions of one model in memory at once, if that many fit.", 1)]
Idle = Annotated[float, _worker("Free an idle session's memory after this long.")]
Hang = Annotated[float, _worker("Exit if a step makes no progress for this long.", 1)]


@engine_options()
def serve(
    context: Context,
    host: Annotated[str, Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    model: Models = None,
    redis: Annotated[str | None, Option(help="Join this pool, and run no worker.")] = None,
    data: Data = DEFAULT_DATA,
    api_key: Annotated[list[str] | None, Option(help="May be repeated.")] = None,
    max_sessions: Annotated[int, _limit("Sessions for each key.")] = 1000,
    max_viewers: Annotated[int, _limit("Open streams for each key, on each replica.")] = 500,
    max_rate: Annotated[float, _limit("Calls a second for each key, on each replica.")] = 500,
    max_minutes: Annotated[float, _limit("Video that one session may make.")] = 120,
    max_gigabytes: Annotated[float, _limit("Video that one session may store.")] = 4,
    expire_days: Annotated[float, _limit("Delete sessions unused this long; 0: never.")] = 0,
    slots: Slots = SLOTS,
    idle_seconds: Idle = IDLE_S,
    hang_seconds: Hang = HANG_S,
    *,
    options: Options,
) -> None:
    """Serve the page and the API. Without --redis, also run workers and use SQLite."""
    from worldengine.family import resolve
    from worldengine_server.logs import log_as_json
    from worldengine_server.state.database import Database
    from worldengine_server.worker.config import WorkerConfig
    from worldengine_server.worker.supervisor import supervised_workers

    log_as_json()
    if redis:
        _refuse_worker_options(context)
    models = [] if redis else [resolve(name) for name in dict.fromkeys(model or ())]
    config = WorkerConfig(
        redis, data, models, dict(options), slots, idle_seconds, hang_seconds, EMBEDDED_DRAIN_S
    )
    db = Database.open(redis, data)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with nullcontext() if redis else supervised_workers(config):
        # Imported only now, so that the worker starts up meanwhile.
        from worldengine_server.api.app import run_api
        from worldengine_server.state.sessions import Limits

        limits = Limits(
            max_sessions, max_viewers, max_rate, max_minutes, max_gigabytes, expire_days
        )
        run_api(db, host, port, api_key or [], limits)


@engine_options()
def worker(
    redis: Annotated[str, Option(help="The pool's Redis, like redis://localhost:6379.")],
    model: Models = None,
    data: Data = DEFAULT_DATA,
    slots: Slots = SLOTS,
    idle_seconds: Idle = IDLE_S,
    hang_seconds: Hang = HANG_S,
    drain_seconds: Annotated[float, _worker("Time to hand over sessions after SIGTERM.")] = 25,
    health_port: Annotated[int | None, _worker("Answer /healthz and /readyz here.", 1)] = None,
    health_host: Annotated[str, Option(rich_help_panel="Worker")] = "127.0.0.1",
    *,
    options: Options,
) -> None:
    """Run models for the API replicas that share this Redis and data, on every GPU."""
    from worldengine.family import resolve
    from worldengine_server.worker.config import WorkerConfig
    from worldengine_server.worker.supervisor import run_workers

    models = [resolve(name) for name in dict.fromkeys(model or ())]
    health = (health_host, health_port) if health_port else None
    run_workers(
        WorkerConfig(
            redis,
            data,
            models,
            dict(options),
            slots,
            idle_seconds,
            hang_seconds,
            drain_seconds,
            health,
        )
    )


def _refuse_worker_options(context: Context) -> None:
    """Variables are let through, since replicas and workers often share one environment."""
    for option in context.command.params:
        name, panel = option.name or "", getattr(option, "rich_help_panel", None)
        typed = getattr(context.get_parameter_source(name), "name", None) == "COMMANDLINE"
        if typed and (name == "model" or panel in ("Engine", "Worker")):
            remedy = "with --redis, give this to `worldengine worker`"
            raise BadParameter(remedy, param_hint=option.opts)
