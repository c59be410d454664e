"""`worldengine bench`: the frame rate that a user gets."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from worldengine_server.cli import options


def bench(
    model: options.Models = None,
    seconds: Annotated[float, Option(min=0, help="How long to sustain the walk.")] = 60,
    viewers: Annotated[int, Option(min=1, help="Worlds that take turns.")] = 1,
    steps: Annotated[int | None, Option(help="Denoising iterations in a step.")] = None,
    compare: Annotated[
        bool, Option("--compare", help="Also run eager, two viewers and each turbo part.")
    ] = False,
    baseline: Annotated[bool, Option(help="Also run the model in plain eager PyTorch.")] = True,
    memory_cap: Annotated[float | None, Option(min=1, help="GB of GPU memory to stay in.")] = None,
    device: options.Device = None,
    size: options.Size = None,
    weights: options.Weights = None,
    depth_model: options.DepthModel = None,
    eager: options.Eager = False,
    turbo: options.Turbo = None,
) -> None:
    """Measure frame rate, latency and memory: a table on stderr, a line of JSON on stdout."""
    from rich.console import Console

    from worldengine.family import default_models, resolve
    from worldengine.tools.bench.run import Plan, run

    chosen = options.engine_options(device, size, weights, depth_model, eager, turbo)
    for spec in [resolve(name) for name in model or ()] or default_models(device)[0]:
        plan = Plan(spec, chosen, {"steps": steps}, seconds, viewers, compare, baseline, memory_cap)
        report = run(plan)
        Console(stderr=True).print(report)
        print(json.dumps(asdict(report)), flush=True)
