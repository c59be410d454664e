"""The transformer's shortcuts, against the long way, and the window that worlds share."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.checkpoints import frames_of, tiny_engine, tiny_world
from tests.support.devices import CPU, TapeCapture, use
from worldengine.models.wan.dit import DiT, DiTConfig
from worldengine.models.wan.kv_cache import BlockInput, KVCache
from worldengine.models.wan.layers import repeated_key_bias
from worldengine.models.wan.tuning import tune_dit
from worldengine.runtime.accelerator import Accelerator

CONFIG = DiTConfig(48, 64, 2, 2, freq_dim=8, text_dim=8, text_len=32, image_dim=0, ray_stride=1)


@pytest.fixture
def dit():
    torch.manual_seed(0)
    return DiT(CONFIG).requires_grad_(False)


def noise():
    return torch.randn(1, 16, 1, 4, 4)


def condition(dit, contexts):
    return dit.condition(noise(), torch.randn(1, 24, 1, 4, 4), contexts)


@pytest.mark.parametrize(("lengths", "keys"), [((1,), 8), ((7, 2), 8), ((8, 2), 32)], ids=str)
def test_one_weighted_key_stands_for_the_padding(dit, lengths, keys):
    texts = [5 * torch.randn(length, 8) for length in lengths]
    padded = [F.pad(text, (0, 0, 0, 32 - len(text))) for text in texts]
    given, x, timestep = condition(dit, dit.read(texts, None)), noise(), torch.tensor([500.0])
    assert given.contexts[0].text[0].shape[1] == keys
    whole = given._replace(contexts=dit.read(padded, None))
    torch.testing.assert_close(dit(x, timestep, given), dit(x, timestep, whole))


def test_the_paddings_weight_survives_bfloat16():
    bias = repeated_key_bias(128, 385, torch.empty(0, dtype=torch.bfloat16)).flatten().double()
    assert (bias[-1] - bias[:-1]).exp().tolist() == pytest.approx([385] * 127, rel=1e-4)


def test_fused_projections_give_the_same_prediction(dit):
    inputs = noise(), torch.tensor([500.0]), condition(dit, dit.read([torch.randn(3, 8)], None))
    tuned = tune_dit(copy.deepcopy(dit), Accelerator(CPU))
    assert "blocks.0.self_attn.q.weight" in dit.state_dict().keys() - tuned.state_dict().keys()
    torch.testing.assert_close(tuned(*inputs), dit(*inputs))


def test_a_past_leaves_the_window_only_for_another_worlds_turn(dit, monkeypatch):
    cache, contexts = (
        KVCache(dit, Accelerator(CPU), (1, 2, 2), 0.5),
        dit.read([torch.ones(1, 8)], None),
    )

    def commit(past):
        return cache.remember(BlockInput(past, condition(dit, contexts)), noise())

    past = commit(None)
    window = past.data_ptr()
    for _ in range(3):
        past = commit(past)
        assert past.data_ptr() == window
    before, other = past.clone(), commit(None)
    assert other.data_ptr() == window != past.data_ptr()
    assert torch.equal(past, before)

    del other  # as at an anchor: what a world has dropped is not worth a copy
    monkeypatch.setattr(torch.Tensor, "clone", None)
    assert commit(past).data_ptr() == window


def test_short_and_long_prompts_take_turns_in_graphs():
    def walk(engine):
        worlds = tiny_world(engine, prompt="a"), tiny_world(engine, prompt="a long road")
        return np.concatenate([frames_of(world, key) for key in "wdw" for world in worlds])

    capture = TapeCapture()
    graphed = use(tiny_engine("magicworld-fast"), Accelerator(CPU, capture=capture))
    assert np.array_equal(walk(graphed), walk(tiny_engine("magicworld-fast")))
    assert capture.captures == 12


def test_a_lone_world_never_has_a_second_copy_of_its_past(monkeypatch):
    engine = tiny_engine("magicworld-fast")
    engine.load()
    monkeypatch.setattr(torch.Tensor, "set_", None)  # which moves a past out of the window
    with tiny_world(engine, steps=1) as world:
        steps = [world.step("w") for _ in range(9)]  # past an anchor
    assert len(tiny_world(engine).step("w").frames) == len(steps[0].frames)
