"""Cards of 8 and 12 GB run the same function, in less memory."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
import torch

from tests.support.checkpoints import tiny_engine, tiny_world
from tests.support.devices import ALLOWANCE_GB, CPU, META, Ledger, counted_peak_gb, use
from worldengine.family import resolve
from worldengine.runtime import offload
from worldengine.runtime.accelerator import Accelerator

CHUNK, CAUSAL = "magicworld", "magicworld-fast"


@pytest.mark.parametrize(
    ("model", "keys", "turbo"),
    [(CHUNK, "wd", ()), (CHUNK, "w", ("step-cache",)), (CAUSAL, "wwdd", ())],
)
def test_a_small_card_gives_a_large_cards_frames(model, keys, turbo):
    def frames(small):
        accelerator = Accelerator(CPU, turbo=frozenset(turbo), small=small)
        engine = use(tiny_engine(model, size=(32, 64)), accelerator)
        world = tiny_world(engine, prompt="rain", steps=6 if turbo else 2)
        return np.concatenate([world.step(key).frames for key in keys]).astype(int)

    assert np.abs(frames(small=True) - frames(small=False)).max() <= 1


def test_an_offloaded_network_holds_one_part_on_the_device_and_only_while_it_runs(monkeypatch):
    monkeypatch.setattr(offload, "PART_BYTES", 50_000)
    network = torch.nn.Sequential(*(torch.nn.Linear(100, 100) for _ in range(8)))
    with Ledger() as ledger, torch.no_grad():
        offload.offload(network, META)
        assert network(torch.ones(1, 100, device=META)).is_meta
        assert ledger.live == 0
        assert 40_400 < ledger.peak < 2 * 40_400


def test_threads_may_share_an_offloaded_network():
    """The loader warms a model up with the depth network that starts `preview`'s worlds."""

    class Part(torch.nn.Linear):
        def forward(self, tell, wait_for):
            tell.set()
            wait_for.wait(0.2)
            return self.weight.device

    part, first_in, second_in, first_out = Part(2, 2), Event(), Event(), Event()
    offload.offload(part, META)
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(part, first_in, second_in)
        first.add_done_callback(lambda _: first_out.set())
        first_in.wait()
        second = threads.submit(part, second_in, first_out)
    assert (first.result(), second.result(), part.weight.device) == (META, META, CPU)


@pytest.mark.soak
@pytest.mark.parametrize("settings", [{}, {"memory": True}], ids=str)
@pytest.mark.parametrize("model", [CHUNK, CAUSAL])
def test_the_counted_peak_fits_the_smallest_card(model, settings, tmp_path):
    peak_gb = counted_peak_gb(model, tmp_path, small=True, **settings)
    print(f"{model} {settings}: {peak_gb:.1f} GB")
    assert peak_gb + ALLOWANCE_GB < resolve(model).gpu_gb


@pytest.mark.soak
@pytest.mark.parametrize("model", [CHUNK, CAUSAL])
def test_the_counted_peak_fits_the_smallest_card_that_counts_as_large(model, tmp_path):
    peak_gb = counted_peak_gb(model, tmp_path, small=False)
    print(f"{model}: {peak_gb:.1f} GB")
    assert peak_gb + ALLOWANCE_GB < resolve(model).roomy_gpu_gb
