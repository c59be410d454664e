"""Which devices a group takes, and how a machine's GPUs divide into workers. It loads no torch."""

import sys
from itertools import count, takewhile

from worldengine.errors import InvalidInput
from worldengine.runtime import probe
from worldengine.settings import GROUP_SIZES, Options


def visible_gpus() -> int:
    return sum(1 for _ in takewhile(probe.describe, count()))


def check_group(options: Options) -> None:
    """Refuse a count that this machine cannot give, and name those that it can."""
    if options.parallel == 1:
        return
    if sys.platform != "linux":
        raise InvalidInput("parallel: A group needs Linux, so here the count can only be 1.")
    gpus = visible_gpus()
    kind, _, index = (options.device or ("cuda" if gpus else "cpu")).partition(":")
    if kind == "cpu":
        return
    first = int(index) if index.isdecimal() else 0
    available = gpus - first if kind == "cuda" else 1
    if options.parallel > available:
        counts = ", ".join(str(size) for size in GROUP_SIZES if size <= max(available, 1))
        raise InvalidInput(
            f"parallel: {options.parallel} needs as many GPUs from cuda:{first} on, and this "
            f"machine shows {gpus} in all. Counts that work: {counts}."
        )


def worker_devices(options: Options) -> list[str | None]:
    """The first device of each worker: the chosen one, or one for each whole group of GPUs."""
    check_group(options)
    size = options.parallel
    firsts = range(0, 0 if options.device else visible_gpus() - size + 1, size)
    return [f"cuda:{first}" for first in firsts if not probe.missing_gpu(f"cuda:{first}", 0)] or [
        options.device
    ]
