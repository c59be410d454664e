"""How a machine's GPUs divide into groups and workers, with a stand-in for the driver."""

import pytest

from worldengine import Engine
from worldengine.errors import InvalidInput
from worldengine.runtime import probe
from worldengine.runtime.parallel.devices import worker_devices
from worldengine.settings import Options

H100, GTX_1080 = probe.Card(85e9, 9, 13), probe.Card(8e9, 6, 13)


@pytest.fixture
def install(monkeypatch):
    monkeypatch.setattr(probe, "torch_cuda", lambda: 13)
    return lambda cards: monkeypatch.setattr(probe, "describe", dict(enumerate(cards)).get)


@pytest.mark.parametrize(
    ("cards", "options", "devices"),
    [
        ([], {}, [None]),
        ([], {"parallel": 2}, [None]),
        ([H100] * 3, {}, ["cuda:0", "cuda:1", "cuda:2"]),
        ([H100] * 8, {"parallel": 4}, ["cuda:0", "cuda:4"]),
        ([H100] * 5, {"parallel": 2}, ["cuda:0", "cuda:2"]),
        ([H100] * 8, {"parallel": 4, "device": "cuda:2"}, ["cuda:2"]),
        ([H100] * 2, {"parallel": 8, "device": "cpu"}, ["cpu"]),
        ([GTX_1080, H100], {}, ["cuda:1"]),
        ([GTX_1080] * 2, {}, [None]),
    ],
)
def test_there_is_a_worker_for_each_gpu_or_group(install, cards, options, devices):
    install(cards)
    assert worker_devices(Options(**options)) == devices


@pytest.mark.parametrize(
    ("gpus", "options", "counts"),
    [
        (8, {"parallel": 3}, "1, 2, 4, 8"),
        (8, {"parallel": 0}, "1, 2, 4, 8"),
        (6, {"parallel": 8}, "1, 2, 4"),
        (8, {"parallel": 4, "device": "cuda:5"}, "1, 2"),
        (0, {"parallel": 2, "device": "cuda"}, "1"),
    ],
    ids=str,
)
def test_a_count_that_cannot_work_is_refused_with_those_that_can(install, gpus, options, counts):
    install([H100] * gpus)
    with pytest.raises(InvalidInput, match=f"Counts that work: {counts}\\.$"):
        Engine("magicworld", **options)
