"""A first start on whatever machine: which device is taken, and what is said when none fits."""

import os
import subprocess
import sys
from unittest.mock import MagicMock

import pytest
import torch

from tests.support.checkpoints import tiny_engine, tiny_weights
from tests.support.devices import CPU
from tests.support.hub import Hub
from worldengine import Engine, family
from worldengine.errors import InvalidInput, ModelUnavailable
from worldengine.runtime import accelerator as acceleration
from worldengine.runtime import probe
from worldengine.runtime.accelerator import Accelerator, open_accelerator
from worldengine.runtime.probe import Card
from worldengine.settings import Options

GIB = 2**30
CHUNK, CAUSAL = "magicworld", "magicworld-fast"


@pytest.fixture
def machine(monkeypatch):
    def machine(card, torch_cuda=13):
        monkeypatch.setattr(probe, "describe", lambda _: card)
        monkeypatch.setattr(probe, "torch_cuda", lambda: torch_cuda)

    return machine


@pytest.mark.parametrize(
    ("card", "torch_cuda", "device", "large", "why"),
    [
        (Card(80 * GIB, 9, 13), 13, "cuda:1", [CHUNK, CAUSAL], "room for all"),
        (Card(16 * GIB, 8, 12), 12, None, [CHUNK, CAUSAL], "room for all"),
        (Card(12 * GIB, 8, 13), 12, None, [CAUSAL], "has 13 GB, where 16 GB are needed"),
        (Card(8 * GIB, 8, 13), 13, None, [CHUNK], "has 9 GB, where 12 GB are needed"),
        (Card(6 * GIB, 8, 13), 13, None, [], "has 6 GB, where 8 GB are needed"),
        (Card(80 * GIB, 9, 13), 13, "cpu", [], "device is cpu"),
        (Card(80 * GIB, 9, 13), None, None, [], "CPU build"),
        (Card(80 * GIB, 9, 12), 13, None, [], "driver runs only CUDA 12"),
        (Card(32 * GIB, 7, 13), 13, None, [], "no bfloat16"),
        (None, 13, None, [], "no CUDA GPU"),
    ],
)
def test_the_default_models_follow_the_card(machine, card, torch_cuda, device, large, why):
    machine(card, torch_cuda)
    specs, reason = family.default_models(device)
    assert [spec.name for spec in specs] == [*large, "preview"]
    assert why in reason


@pytest.mark.parametrize(
    ("card", "said"),
    [
        (Card(80 * GIB, 9, 12), "install driver 580 or later, or get a CUDA 12 build"),
        (Card(4 * GIB, 9, 13), "the GPU has 4 GB"),
        (None, "no CUDA GPU was found"),
    ],
)
def test_a_large_model_is_refused_before_any_download(machine, card, said, tmp_path):
    machine(card)
    with Hub(tiny_weights()) as hub, hub.in_this_process(tmp_path):
        with pytest.raises(ModelUnavailable, match=f"{said}.* give --device cpu"):
            Engine(CHUNK).load()
        with pytest.raises(InvalidInput, match=f"'cuda:0' cannot be used.*{said}"):
            Engine(CHUNK, device="cuda:0").load()
        assert not hub.requests


def test_a_gpu_that_torch_cannot_use_never_becomes_the_cpu_in_silence(machine):
    machine(Card(80 * GIB, 9, 12))
    assert open_accelerator(Engine("preview").runtime).device == CPU
    if not torch.cuda.is_available():
        machine(Card(80 * GIB, 9, 13))
        with pytest.raises(InvalidInput, match="'cuda' cannot be used"):
            tiny_engine(CHUNK, device=None).load()


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this GPU")
def test_a_gpu_too_old_for_torch_does_not_stop_models_that_need_none(machine, caplog):
    machine(Card(8 * GIB, 6, 13))
    assert open_accelerator(Engine().runtime).device == CPU
    assert "'cuda' cannot be used" in caplog.text


def test_the_probe_reads_torchs_build_without_importing_it():
    code = "import sys; from worldengine.runtime.probe import torch_cuda as v; print(v())"
    said = subprocess.check_output(
        [sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"]
    )
    assert said.decode().strip() == str(torch.version.cuda).partition(".")[0]


@pytest.fixture
def equipped(monkeypatch, tmp_path):
    """The CPU, set up as a GPU would be."""
    monkeypatch.setattr(acceleration, "CudaCapture", MagicMock())
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def equipped(**options):
        accelerator = Accelerator(CPU)
        acceleration.equip(accelerator, Options(**options), 0)
        return accelerator

    return equipped


def test_without_a_compiler_the_remedy_is_named_and_nothing_is_compiled(equipped, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    accelerator = equipped()
    assert (accelerator.compiler, "compilation" in accelerator.candidates) == (None, False)
    assert "there is no C compiler; install gcc" in accelerator.setbacks[0]
    assert equipped(eager=True).setbacks == []


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="before torch 2.13")
def test_eager_operations_never_go_to_triton():
    """Torch's own override of `bmm`, registered for the CPU, stands in for a missing compiler."""
    code = """
import torch
from torch._native import registry
from worldengine.runtime import accelerator

def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")

registry.register_op_override("triton", "aten", "bmm", "CPU", lambda *_: True, no_compiler)
registry._register_all_overrides()
x = torch.ones(1, 1, 1)
try:
    torch.bmm(x, x)
except RuntimeError:
    accelerator._use_prebuilt_kernels()
    print(int(torch.bmm(x, x)))
"""
    assert subprocess.check_output([sys.executable, "-c", code]) == b"1\n"


def test_umt5_uses_no_fused_attention(monkeypatch):
    prompts = tiny_engine(CHUNK).load().generator.encoders.prompt
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    assert prompts.network(torch.tensor([5, 1]), CPU, torch.float32).isfinite().all()
