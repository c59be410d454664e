"""What the tuned GPU path relies on, as far as a CPU can show it."""

import gc
import os
import weakref
from contextlib import nullcontext
from functools import partial
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from tests.support.checkpoints import frames_of, tiny_engine, tiny_world
from tests.support.devices import CPU, Ledger, Stander, TapeCapture, hollow_generator, use
from worldengine.errors import ModelUnavailable
from worldengine.models.magicworld import flops as work
from worldengine.models.magicworld import seeded
from worldengine.models.wan.encoders import open_encoders
from worldengine.runtime import accelerator as acceleration
from worldengine.runtime.accelerator import Accelerator
from worldengine.runtime.fp8 import Fp8Linear
from worldengine.runtime.graphs import CudaCapture
from worldengine.settings import Settings
from worldengine.tools.evaluation.metrics import psnr

CHUNK, CAUSAL = "magicworld", "magicworld-fast"
KEYS = {CHUNK: "wd", CAUSAL: "wwddawww"}


def two_worlds(engine, model):
    """The frames of two worlds that take turns; the second has every setting that adds work."""
    extra = {"seed": 1, "prompt": "rain", "memory": True, "text_on_unseen": True}
    worlds = tiny_world(engine, model), tiny_world(engine, model, **extra)
    return np.concatenate([world.step(key).frames for key in KEYS[model] for world in worlds])


@pytest.fixture(scope="module")
def reference():
    engine = tiny_engine(CHUNK, CAUSAL)
    return {model: two_worlds(engine, model) for model in KEYS}


@pytest.fixture
def fresh_compiler():
    yield
    torch.compiler.reset()


def test_graphs_captured_at_load_serve_every_world(reference):
    capture = TapeCapture()
    engine = use(tiny_engine(CAUSAL), Accelerator(CPU, capture=capture))
    accelerator = engine.load().generator.accelerator
    assert capture.captures == 6
    assert np.array_equal(two_worlds(engine, CAUSAL), reference[CAUSAL])
    assert (capture.captures, accelerator.setbacks) == (6, [])


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    collecting = []
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", MagicMock())
        CudaCapture(CPU)(lambda: collecting.append(gc.isenabled()))
    assert [*collecting, gc.isenabled()] == [True, False, True]


def test_a_failed_capture_destroys_no_graph_while_others_may_be_replayed(monkeypatch):
    made = weakref.WeakSet()

    class CudaGraph:
        def __init__(self):
            made.add(self)

    cuda = MagicMock(CUDAGraph=CudaGraph, graph=lambda *_: 1 / 0, stream=nullcontext)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        capture = CudaCapture(CPU)
        with pytest.raises(ZeroDivisionError):
            capture(lambda: None)
    gc.collect()
    assert len(made) == 1


def compiled_worlds(model, backend, dtype=torch.float32, turbo=()):
    """Fails if anything compiles, or fails to, after the model has loaded."""
    accelerator = Accelerator(CPU, dtype, backend, turbo=frozenset(turbo))
    engine = use(tiny_engine(model), accelerator)
    engine.load()
    with torch.compiler.set_stance("fail_on_recompile"):
        frames = two_worlds(engine, model)
        frames_of(tiny_world(engine, guidance=1), "ww")
    assert accelerator.setbacks == []
    return frames


@pytest.mark.parametrize("model", KEYS)
def test_whole_graphs_compile_at_load_and_never_again(model, reference, fresh_compiler):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    assert psnr(compiled_worlds(model, backend), reference[model]) > 60
    # Fourteen for the VAE; the rest do not grow with the blocks or the length of the cache.
    assert len(graphs) == {CHUNK: 14 + 12, CAUSAL: 14 + 4}[model]


@pytest.mark.soak
@pytest.mark.parametrize("model", KEYS)
@pytest.mark.parametrize(
    ("backend", "dtype", "turbo", "least_db"),
    [
        ("inductor", torch.float32, (), 60),
        ("inductor", torch.bfloat16, (), 28),
        (aot_eager, torch.bfloat16, ("fp8",), 22),
    ],
    ids=["float32", "bfloat16", "fp8"],
)
def test_inductor_agrees_with_eager(
    model, backend, dtype, turbo, least_db, reference, fresh_compiler, monkeypatch
):
    # This optimisation, which only the CPU backend has, crashes on kernels that write in place.
    fusion = "torch._inductor.codegen.cpp.CppScheduling.can_fuse_vertical_outer_loop"
    monkeypatch.setattr(fusion, lambda *_: False)
    agreement = psnr(compiled_worlds(model, backend, dtype, turbo), reference[model])
    print(f"{model} {dtype} {turbo}: {agreement:.1f} dB")
    assert agreement > least_db


def test_failed_compilation_and_capture_run_eager_and_say_why(reference, fresh_compiler, caplog):
    def broken(*_):
        raise RuntimeError("no C compiler")

    engine = use(tiny_engine(CAUSAL), Accelerator(CPU, compiler=broken, capture=broken))
    frames = tiny_world(engine).step("w").frames
    assert np.array_equal(frames, reference[CAUSAL][: len(frames)])
    assert "without CUDA graphs: RuntimeError: no C compiler" in caplog.text
    assert "without compilation: RuntimeError: no C compiler" in caplog.text


def test_too_little_memory_to_warm_up_is_one_message():
    def exhausted(_):
        raise torch.OutOfMemoryError

    with pytest.raises(ModelUnavailable, match="does not fit"):
        use(tiny_engine(CAUSAL), Accelerator(CPU, capture=exhausted)).load()


@pytest.mark.parametrize(
    ("gb", "alone", "beside"), [(17.1, 1, 1), (25.3, 3, 1), (42.4, 7, 3), (85, 19, 9)]
)
def test_models_share_the_memory_that_they_leave(gb, alone, beside, monkeypatch):
    monkeypatch.setattr(Accelerator, "device_bytes", lambda _: gb * 1e9)
    for models, capacity in (((CAUSAL, "preview"), alone), ((CAUSAL, CHUNK), beside)):
        engine = tiny_engine(*models)
        model = engine.load().generator
        model.world_bytes = 3.78e9  # at full size
        model.fit(engine.runtime.needs)
        assert model.capacity == capacity


@pytest.mark.parametrize("model", KEYS)
def test_bfloat16_stays_near_float32_over_a_rollout(model, reference):
    frames = two_worlds(use(tiny_engine(model), Accelerator(CPU, torch.bfloat16)), model)
    agreement = psnr(frames, reference[model])
    print(f"{model}: {agreement:.1f} dB")
    assert 28 < agreement < 60


@pytest.mark.parametrize("turbo", [[], ["tiny-vae"]], ids=["wan", "tiny"])
def test_streamed_decoding_equals_whole(turbo):
    codec = open_encoders(tiny_engine(turbo=turbo).runtime).codec
    latents, stream = torch.randn(1, 16, 7, 2, 3), {}
    pieces = [codec.decode(piece, stream) for piece in latents.split(3, 2)]
    assert [piece.shape[2] for piece in pieces] == [9, 12, 4]
    assert torch.equal(torch.cat(pieces, 2), codec.decode(latents, {}))


def test_fp8_keeps_each_token_to_its_own_precision():
    accelerator = Accelerator(CPU, turbo=frozenset({"fp8"}))
    acceleration.try_kernels(accelerator)
    if accelerator.setbacks:
        pytest.skip(accelerator.setbacks[0])
    torch.manual_seed(0)
    linear = torch.nn.Linear(256, 128).requires_grad_(False)
    linear.bias.zero_()
    x = torch.randn(2, 16, 256) * torch.logspace(-6, 6, 16)[:, None]
    error = (Fp8Linear(linear)(x) - linear(x)).norm(dim=-1) / linear(x).norm(dim=-1)
    assert 0.02 < error.min() < error.max() < 0.05
    assert not Fp8Linear(linear)(torch.zeros(1, 256)).any()


def test_the_step_cache_halves_the_passes_and_is_exact_while_it_skips_none(reference):
    engine, passes = tiny_engine(CHUNK, turbo=["step-cache"]), []
    frames = frames_of(tiny_world(engine), "w")
    assert psnr(frames, reference[CHUNK][: len(frames)]) > 60
    engine.load().generator.dit.blocks[0].register_forward_hook(lambda *_: passes.append(1))
    tiny_world(engine, steps=20).step("w")
    assert len(passes) == 10


def test_compiled_code_is_kept_unless_the_operator_chose_a_place(tmp_path, monkeypatch):
    for chosen, expected in ((default_cache_dir(), str(tmp_path)), ("/mine", "/mine")):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", chosen)
        acceleration.keep_compiled_code(tmp_path)
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == expected


@pytest.fixture
def shallow(monkeypatch):
    """Full width and full frames, but two layers: the meta device is slow."""
    monkeypatch.setattr(seeded, "DiTConfig", partial(seeded.DiTConfig, num_layers=2))
    monkeypatch.setattr(seeded, "PictureEncoder", partial(seeded.PictureEncoder, layers=2))


def test_a_full_size_block_keeps_to_one_device_and_to_its_counted_work(shallow, tmp_path):
    with Ledger() as ledger:
        model = hollow_generator(CAUSAL, tmp_path)
        world = Stander(model, Settings())
        world.step(), world.step()
        gc.collect()
        ledger.reset()
        held = ledger.live
        assert world.step().frames.shape == (12, 480, 832, 3)
        assert ledger.reads == 3  # the frames, whether they are finite, and the latents
        assert ledger.live - held < 1e6
        flops, held = ledger.flops, ledger.live
        world.rollout.close()
        state = held - ledger.live  # a lone world's past is in the window
        assert model.world_bytes >= state + model.kv_cache.past_bytes
    assert 0.95 < state / (2 * 832 * 480 * model.encoders.codec.state_per_pixel) < 1.05
    expected = 5 * work.pass_flops(model.dit.config, 4680, 14040) + 3 * work.decode_flops(model)
    assert flops == pytest.approx(expected, rel=0.02)


def test_a_full_size_turbo_chunk_keeps_to_one_device(shallow, tmp_path):
    with Ledger() as ledger:
        model = hollow_generator(CHUNK, tmp_path, ["fp8", "tiny-vae", "step-cache"])
        world = Stander(model, Settings(steps=1))
        world.step()
        ledger.reset()
        assert world.step().frames.shape == (32, 480, 832, 3)
        assert ledger.reads == 5  # as a block, with the start's latent and the guide's picture
