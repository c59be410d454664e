"""`worldengine doctor`: is this machine ready to serve?"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from worldengine.settings import Options
from worldengine_server.cli.options import Models, engine_options
from worldengine_server.cli.serve import DEFAULT_DATA, Data


@engine_options()
def doctor(
    folder: Annotated[
        Path | None,
        Argument(help="Read weights from here, not the hub's cache.", envvar="WORLDENGINE_WEIGHTS"),
    ] = None,
    weights: Annotated[
        bool,
        Option(
            "--weights",
            help="Also compare each model's tensors with those expected, and write a sample.",
            envvar="WORLDENGINE_CHECK_WEIGHTS",
        ),
    ] = False,
    model: Models = None,
    redis: Annotated[str | None, Option(help="The pool's Redis.")] = None,
    data: Data = DEFAULT_DATA,
    samples: Annotated[Path, Option(help="The folder for the samples.")] = Path(),
    *,
    options: Options,
) -> None:
    """Check GPU, memory, disk, compiler, codec and Redis. Exits with 1 if any check fails."""
    from worldengine import Engine, WorldEngineError
    from worldengine_server.checkup import checks

    failed = False
    engine = Engine(*model or (), **dict(options.model_copy(update={"weights": folder})))
    for name, check in checks(engine, redis, data, samples if weights else None):
        try:
            print(f"ok    {name}: {check()}", flush=True)
        except (WorldEngineError, OSError) as error:
            print(f"FAIL  {name}: {error}", flush=True)
            failed = True
    raise Exit(int(failed))
