"""`worldengine bench`: the frame rate that a user gets."""

import json
from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from worldengine.settings import Options
from worldengine_server.cli.options import Models, engine_options


@engine_options()
def bench(
    model: Models = None,
    seconds: Annotated[float, Option(min=0, help="How long to sustain the run.")] = 60,
    viewers: Annotated[int, Option(min=1, help="Worlds that take turns.")] = 1,
    steps: Annotated[int | None, Option(help="Denoising iterations in a step.")] = None,
    compare: Annotated[
        bool, Option("--compare", help="Also run eager, two viewers and each turbo part.")
    ] = False,
    baseline: Annotated[bool, Option(help="Also run the model in plain eager PyTorch.")] = True,
    memory_cap: Annotated[float | None, Option(min=1, help="GB of GPU memory to stay in.")] = None,
    *,
    options: Options,
) -> None:
    """Measure frame rate, latency and memory: a table on stderr, a line of JSON on stdout."""
    from rich.console import Console

    from worldengine.family import default_models, resolve
    from worldengine.tools.bench.measure import Plan
    from worldengine.tools.bench.run import run

    for spec in [resolve(name) for name in model or ()] or default_models(options.device)[0]:
        plan = Plan(spec, dict(options), {"steps": steps}, seconds, viewers)
        report = run(replace(plan, compare=compare, baseline=baseline, memory_cap_gb=memory_cap))
        Console(stderr=True).print(report)
        print(json.dumps(asdict(report)), flush=True)
