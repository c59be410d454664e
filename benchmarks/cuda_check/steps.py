"""The steps that are counted. Run as a program, it prints their counts as JSON."""

import json
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.cuda_check.codegen import pretending
from benchmarks.cuda_check.traffic import Traffic
from tests.support.devices import Stander, hollow_generator
from worldengine.settings import Settings


class Case(NamedTuple):
    model: str
    before: int
    """Steps that are taken first, and not counted."""
    counted: int = 1
    turbo: tuple[str, ...] = ()


CASES = {
    "magicworld-fast, a steady step": Case("magicworld-fast", 3),
    "magicworld-fast, seven steps from an anchor": Case("magicworld-fast", 7, 7),
    "magicworld, a step with history": Case("magicworld", 1),
    "magicworld-fast with turbo, a steady step": Case("magicworld-fast", 3, 1, ("fp8", "tiny-vae")),
}


def count():
    """Each case's kernels and bytes by their origin, and all the code that was generated."""
    counts, traffic = {}, Traffic()
    with TemporaryDirectory() as cache, pretending(), traffic, traffic.compiling():
        for case, (model, before, counted, turbo) in CASES.items():
            world = Stander(hollow_generator(model, cache, turbo), Settings())
            for steps in (before, counted):
                traffic.take()
                for _ in range(steps):
                    world.step()
            counts[case] = traffic.take()
    return counts, traffic.codes


if __name__ == "__main__":
    print(json.dumps(count()[0]))
