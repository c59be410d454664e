"""A cheap model whose every frame depends on all earlier steps, and that misbehaves on request.

A step that is lost, doubled or replayed wrongly changes every frame after it. The prompt gives
orders: `sleep SECONDS`, `gate FOLDER`, `hang FOLDER`, `crash`, `oom`, `nan`, or `unsteady`, which
makes the step come out differently each time, as it may on a GPU.
"""

import os
import signal
import time
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from tests.support.redis import wait_until
from worldengine.family import Generator, Rollout, StepOutput
from worldengine.models.magicworld.specs import MAGICWORLD, MAGICWORLD_FAST
from worldengine.models.preview.specs import PREVIEW

PUPPET = replace(
    PREVIEW,
    name="puppet",
    loader=f"{__name__}:load",
    width=96,
    height=64,
    snapshot_every=4,
    uses_prompt=True,
)


@dataclass
class Gate:
    """Holds a step in mid-flight for as long as it is shut."""

    folder: Path

    def shut(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "reached").unlink(missing_ok=True)
        (self.folder / "shut").touch()
        return self

    def open(self):
        (self.folder / "shut").unlink()

    @property
    def prompt(self):
        return f"gate {self.folder}"

    def wait_reached(self):
        """The id of the process that is being held."""
        reached = self.folder / "reached"
        return int(wait_until(lambda: reached.exists() and reached.read_text(), "the gate"))

    def hold(self):
        if (self.folder / "shut").exists():
            (self.folder / "reached").write_text(str(os.getpid()))
        while (self.folder / "shut").exists():
            time.sleep(0.005)
            yield


@dataclass
class PuppetRollout(Rollout):
    past: bytes

    def step(self, request):
        yield from _obey(*request.prompt.partition(" ")[::2])
        chance = os.urandom(8) if request.prompt == "unsteady" else b""
        past = sha256(self.past + request.poses.tobytes() + chance).digest()
        frames = np.empty((len(request.poses) - 1, *request.frame.shape), np.uint8)
        frames[:] = np.frombuffer(past, np.uint8)[: 3 * len(frames)].reshape(-1, 1, 1, 3)
        frames[:, 0, :32, 0] = np.frombuffer(past, np.uint8)
        depth = np.full(request.depth.shape, np.nan if request.prompt == "nan" else 5, np.float32)
        return StepOutput(frames, lambda: setattr(self, "past", past), depth, request.cloud)

    def snapshot(self):
        return {"past": self.past}


def _obey(order, argument):
    if order == "sleep":
        for _ in range(round(float(argument) / 0.01)):
            time.sleep(0.01)
            yield
    elif order == "gate":
        yield from Gate(Path(argument)).hold()
    elif order == "hang":
        list(Gate(Path(argument)).hold())
    elif order == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif order == "oom":
        np.empty(2**60, np.uint8)


class Puppet(Generator):
    identity = os.environ.get("PUPPET_IDENTITY", "puppet")
    capacity = 64

    def start(self, photo, camera, settings):
        return PuppetRollout(sha256(photo).digest() + b"%d" % settings.seed)

    def restore(self, snapshot, camera, settings):
        return PuppetRollout(snapshot["past"])


def load(spec, runtime):
    return Puppet()


REAL = {spec.name: spec for spec in (PREVIEW, MAGICWORLD, MAGICWORLD_FAST)}


def gated(name):
    """A real model, whose step N waits at the gate `$TEST_GATES/gated-NAME/N` before it ends."""
    return replace(REAL[name], name=f"gated-{name}", loader=f"{__name__}:load_gated")


GATED_PREVIEW = replace(gated("preview"), snapshot_every=4)
GATED_CHUNK, GATED_CAUSAL = gated("magicworld"), gated("magicworld-fast")


def load_gated(spec, runtime):
    real = REAL[spec.name.removeprefix("gated-")]
    generator = resolve_name(real.loader)(replace(spec, name=real.name), runtime)

    def behind_gate(rollout):
        ungated = rollout.step

        def step(request):
            clip = yield from ungated(request)
            yield from Gate(Path(os.environ["TEST_GATES"], spec.name, str(request.number))).hold()
            return clip

        rollout.step = step
        return rollout

    restore = generator.restore
    generator.restore = lambda *arguments: behind_gate(restore(*arguments))
    return generator
