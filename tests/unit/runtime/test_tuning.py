"""At its first load on a card, a model tries each way to run, and keeps the fastest that agrees."""

import sys
import threading
import time
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.checkpoints import frames_of, tiny_engine, tiny_world
from tests.support.devices import CPU, use
from worldengine.models.magicworld.specs import MAGICWORLD, MAGICWORLD_FAST
from worldengine.models.magicworld.trials import Tunable, advice
from worldengine.models.wan import kv_cache
from worldengine.runtime import attention
from worldengine.runtime.accelerator import Accelerator, try_kernels
from worldengine.runtime.tuning import ACTIVE, Trial, Tuning, all_remembered, choose

CAUSAL, PLAIN = "magicworld-fast", attention.KERNELS["torch"]


def test_the_fastest_candidate_that_agrees_is_kept():
    frames = np.random.default_rng(0).integers(200, size=(2, 8, 8, 3), dtype=np.uint8)
    seconds = {"torch": 10, "slow": 12, "good": 8, "wrong": 1, "equal": 7.99, "jittered": 10}

    def run(tuning):
        assert threading.current_thread() is not threading.main_thread(), "it would keep the plans"
        if tuning.compilation:
            raise RuntimeError("no kernel image\nat length")
        given = frames[::-1] if tuning.attention == "wrong" else frames + 1
        return Trial(given, seconds[tuning.attention] - tuning.graphs)

    candidates = {"attention": [*seconds][1:-1], "compilation": ["default"], "graphs": [True]}
    choices, rejected = choose(candidates, run, lambda: None)
    assert choices == Tuning(attention="good", graphs=True)
    assert rejected[0].startswith("attention=wrong: ArithmeticError: its frames are")
    assert rejected[1:] == ["compilation=default: RuntimeError: no kernel image"]


def tuned(cache, candidates, **fields):
    accelerator = Accelerator(CPU, candidates=candidates, **fields)
    return use(tiny_engine(CAUSAL, cache=cache, size=(32, 32)), accelerator)


def test_planted_wrong_kernels_are_caught_at_load_and_the_result_is_remembered(
    tmp_path, monkeypatch
):
    calls = []

    def forgets_the_scale(query, key, value):
        calls.append(1)
        return PLAIN(query * query.shape[-1] ** 0.5, key, value)

    def stale(function):
        return lambda: None, function()

    monkeypatch.setitem(attention.KERNELS, "planted", forgets_the_scale)
    candidates = {"attention": ["planted"], "graphs": [True]}
    engine = tuned(tmp_path, candidates, capture=stale)
    report = engine.load().generator.tuning
    assert [reason.partition(":")[0] for reason in report.rejected] == [
        "attention=planted",
        "graphs=True",
    ]
    assert report.choices == Tuning()
    plain = tiny_world(tiny_engine(CAUSAL, size=(32, 32)))
    assert np.array_equal(frames_of(tiny_world(engine), "wd"), frames_of(plain, "wd"))

    calls.clear()
    assert tuned(tmp_path, candidates, capture=stale).load().generator.tuning == report
    assert (calls, list(all_remembered(tmp_path))) == ([], [report])
    monkeypatch.setattr(Accelerator, "device_name", lambda _: "another card")
    assert tuned(tmp_path, {"attention": ["planted"]}).load().generator.tuning.device != "cpu"


def test_a_wrong_slide_of_the_window_is_caught(tmp_path, monkeypatch):
    def slide(keys, values, *rest):
        right(keys, values, *rest)
        if ACTIVE.get().compilation:
            values[1].fill_(100)

    right = kv_cache._slide
    monkeypatch.setattr(kv_cache, "_slide", slide)
    (reason,) = tuned(tmp_path, {"compilation": ["default"]}).load().generator.tuning.rejected
    assert "its frames are" in reason


@pytest.mark.parametrize(
    ("name", "value", "error", "said", "kept"),
    [
        ("compilation", "default", OSError("disk full"), "OSError: disk full", False),
        ("compilation", "max-autotune", RuntimeError("no kernel"), "RuntimeError: no kernel", True),
        ("graphs", True, RuntimeError("no capture"), "RuntimeError: no capture", True),
        ("graphs", True, torch.OutOfMemoryError(), "OutOfMemory:", False),
    ],
)
def test_a_failed_candidate_is_rejected_and_not_remembered_if_the_cause_may_pass(
    name, value, error, said, kept, tmp_path, monkeypatch
):
    def broken(*_, **__):
        raise error

    monkeypatch.setattr(torch, "compile", broken)
    engine = tuned(tmp_path, {name: [value]}, compiler="inductor", capture=broken)
    report = engine.load().generator.tuning
    assert report.rejected[0].startswith(f"{name}={value}: {said}")
    assert (report.choices, [*all_remembered(tmp_path)]) == (Tuning(), [report] * kept)


def test_a_chosen_mode_that_fails_later_costs_speed_and_not_the_step(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: 1 / 0)
    accelerator = Accelerator(CPU, compiler="inductor", tuning=Tuning(compilation="max-autotune"))
    with accelerator.working():
        assert [accelerator.compiled(abs)(-1) for _ in range(2)] == [1, 1]
    (setback,) = accelerator.setbacks
    assert setback.startswith("Running without max-autotune: ZeroDivisionError")


def test_the_chosen_kernel_is_the_one_that_steps_use(tmp_path, monkeypatch):
    used = []

    def kernel(name, pause_s):
        return lambda *inputs: (used.append(name), time.sleep(pause_s), PLAIN(*inputs))[-1]

    monkeypatch.setitem(attention.KERNELS, "torch", kernel("torch", 0.01))
    monkeypatch.setitem(attention.KERNELS, "quick", kernel("quick", 0))
    engine = tuned(tmp_path, {"attention": ["quick"]})
    report = engine.load().generator.tuning
    assert f"{CAUSAL} on cpu: {report.fps:.1f} fps with attention quick" in str(report)
    used.clear()
    tiny_world(engine).step("w")
    assert set(used) == {"quick"}


def test_the_rate_is_measured_at_the_operators_defaults(tmp_path, monkeypatch):
    asked = []

    def roll_out(_, settings, steps):
        asked.append((settings.steps, settings.guidance))
        frames = np.zeros((1, 1, 1, 3), np.uint8)
        return [frames], [{"all": 2.5, "denoise": 2.4, "decode": 0}] * steps

    monkeypatch.setattr(Tunable, "_roll_out", roll_out)
    engine = tiny_engine("magicworld", cache=tmp_path, default=["steps=4", "guidance=1"])
    generator = engine.load().generator
    generator.tune({}, engine.runtime)
    assert (set(asked[:-1]), asked[-1]) == ({(2, 1)}, (4, 1))
    assert generator.tuning.advice.endswith("steps=3.")
    generator.tune({}, tiny_engine("magicworld", cache=tmp_path).runtime)
    assert asked[-1] == (None, None)


@pytest.mark.soak
@pytest.mark.parametrize("model", ["magicworld", CAUSAL])
def test_the_rounding_of_compiled_bfloat16_is_not_taken_for_a_fault(model, tmp_path):
    candidates = {"attention": ["flash"], "compilation": ["default"]}
    accelerator = Accelerator(CPU, torch.bfloat16, "inductor", candidates=candidates)
    report = use(tiny_engine(model, cache=tmp_path), accelerator).load().generator.tuning
    assert (report.rejected, accelerator.setbacks) == ([], [])


def library(monkeypatch, name, **functions):
    module = SimpleNamespace(__spec__=ModuleSpec(name, None), **functions)
    monkeypatch.setitem(sys.modules, name, module)


def test_a_kernel_whose_answer_is_wrong_or_that_the_card_lacks_is_no_candidate(monkeypatch):
    def unsupported(*_, **__):
        raise RuntimeError("not on this card")

    library(monkeypatch, "flash_attn_interface", flash_attn_func=PLAIN)
    monkeypatch.setitem(attention.KERNELS, "cudnn", lambda query, key, value: value)
    monkeypatch.setitem(attention.KERNELS, "flash", unsupported)
    monkeypatch.setattr(torch, "_scaled_mm", unsupported)
    candidates, turbo = {"attention": attention.exact_kernels()}, {"fp8", "sage-attention"}
    accelerator = Accelerator(CPU, candidates=candidates, turbo=frozenset(turbo))
    try_kernels(accelerator)
    assert (candidates, accelerator.turbo) == ({"attention": ["efficient", "flash-3"]}, set())
    assert "without cudnn attention: ArithmeticError" in accelerator.setbacks[0]
    assert len(accelerator.setbacks) == 3


def test_quantised_attention_is_used_only_under_turbo_and_joins_the_identity(monkeypatch):
    calls = []

    def sageattn(query, key, value, tensor_layout):
        calls.append(tensor_layout)
        return PLAIN(query, key, value)

    library(monkeypatch, "sageattention", sageattn=sageattn)
    tiny_world(tiny_engine(CAUSAL)).step("w")
    assert calls == []
    world = tiny_world(tiny_engine(CAUSAL, turbo="sage-attention"))
    calls.clear()
    world.step("w")
    assert set(calls) == {"NHD"}
    assert world.setup.identity.endswith("+ sage-attention")


def test_under_quantised_attention_rounding_is_still_allowed_for(tmp_path, monkeypatch):
    used, turbo = set(), frozenset({"sage-attention"})
    library(monkeypatch, "sageattention", sageattn=lambda *inputs, **_: PLAIN(*inputs))
    monkeypatch.setitem(attention.KERNELS, "jittered", lambda *x: used.add(1) or PLAIN(*x))
    candidates = {"attention": ["flash"], "convolutions": ["timed"]}
    try_kernels(Accelerator(CPU, candidates=candidates, turbo=turbo))
    assert [*candidates] == ["convolutions"]
    report = tuned(tmp_path, candidates, turbo=turbo).load().generator.tuning
    assert (used, report.choices.attention) == ({1}, "sage-attention")


@pytest.mark.parametrize(
    ("spec", "denoise", "decode", "said"),
    [
        (MAGICWORLD_FAST, 3, 1, None),
        (MAGICWORLD_FAST, 4, 2, "estimated to need --turbo tiny-vae."),
        (MAGICWORLD_FAST, 8, 3, "estimated to need --turbo tiny-vae and the setting steps=2."),
        (MAGICWORLD, 9, 1, "No setting"),
    ],
)
def test_below_real_time_the_mildest_remedy_is_named(spec, denoise, decode, said):
    seconds = {"denoise": denoise, "decode": decode, "all": denoise + decode + 0.1}
    given = advice(spec, seconds, has_tiny_vae=False)
    assert said in given if said else given is None
