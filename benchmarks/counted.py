"""Arithmetic and memory of the full-size models, counted on the meta device. Needs no GPU.

python -m benchmarks.counted
"""

import gc
from tempfile import TemporaryDirectory

from tests.support.devices import Ledger, Stander, hollow_generator
from worldengine.models.magicworld.baseline import Baseline
from worldengine.settings import Settings


def count(name, turbo, cache):
    gc.collect()
    with Ledger() as ledger:
        model = hollow_generator(name, cache, turbo)
        gc.collect()
        loaded, period = ledger.live, len(model.spec.step_frames)
        frames, usual = sum(model.spec.step_frames), 4 if period > 1 else 20
        tuned, plain = [], []
        # The work is linear in the iterations, so two short runs give that of any number.
        for steps in (1, 2):
            world = Stander(model, Settings(steps=steps))
            if period == 1:
                world.step()  # for history
            ledger.reset()
            resting = 0
            for _ in range(period):
                world.step()
                resting = max(resting, ledger.live - loaded)
            tuned.append(ledger.flops)
            peak, reads = ledger.peak, ledger.reads / period
        print(f"{name} {' '.join(turbo)}")
        print(f"  loaded {loaded / 1e9:.1f} GB, a world {resting / 1e9:.1f} GB more")
        print(f"  peak {peak / 1e9:.1f} GB, {reads:.0f} reads by the host in a step")
        if turbo:
            return
        for steps in (1, 2):
            ledger.reset()
            path = world.frame, world.depth, world.camera, world.poses(frames)
            Baseline(model, Settings(steps=steps)).run(*path)
            plain.append(ledger.flops)
    for label, (one, two) in (("tuned", tuned), ("baseline", plain)):
        print(
            f"  {label}: {(one + (usual - 1) * (two - one)) / 1e12:.0f} TFLOP for {frames} frames"
        )


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        count("magicworld-fast", (), folder)
        count("magicworld", (), folder)
        count("magicworld-fast", ("fp8", "tiny-vae"), folder)
