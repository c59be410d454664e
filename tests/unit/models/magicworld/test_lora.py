"""Each form of LoRA file gives the weights of the same change merged by hand."""

import json
import shutil

import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import (
    PATHS,
    frames_of,
    seeded,
    tiny_engine,
    tiny_weights,
    tiny_world,
)
from worldengine.errors import CheckpointMismatch, InvalidInput
from worldengine.models.magicworld.transformer import load_dit
from worldengine.models.wan.lora import merge, open_lora

RANK = 4
LAYERS = ["blocks.0.self_attn.q", "blocks.1.cross_attn.o", "blocks.1.ffn.0", "time_projection.1"]


@pytest.fixture(scope="module")
def base():
    return load_file(tiny_weights() / PATHS["magicworld"])


@pytest.fixture
def dit():
    engine = tiny_engine("magicworld")
    return load_dit(engine.spec(), engine.runtime)


def pair(base, layer):
    rows, columns = base[f"{layer}.weight"].shape
    return seeded(f"{layer} down", (RANK, columns)), seeded(f"{layer} up", (rows, RANK))


def lora_file(folder, base, spell=lambda layer, side: f"{layer}.lora_{'AB'[side]}.weight", **more):
    tensors = {spell(layer, side): pair(base, layer)[side] for layer in LAYERS for side in (0, 1)}
    save_file(tensors | more, folder / "lora.safetensors")
    return folder / "lora.safetensors"


def by_hand(base, scale):
    pairs = {f"{layer}.weight": pair(base, layer) for layer in LAYERS}
    return base | {name: base[name] + scale * up @ down for name, (down, up) in pairs.items()}


def assert_merges_to(expected, dit, path, scale=1.0):
    merge(dit, [open_lora(path, scale, dit)])
    torch.testing.assert_close(dict(dit.state_dict()), dict(expected))


@pytest.mark.parametrize(
    ("prefix", "sides", "alpha"),
    [
        ("diffusion_model.", ("lora_A", "lora_B"), None),
        ("diffusion_model.", ("lora_down", "lora_up"), 2),
        ("model.diffusion_model.", ("lora_down", "lora_up"), None),
        ("transformer.", ("lora_A", "lora_B"), None),
        ("", ("lora_A.default", "lora_B.default"), None),
        ("lora_unet_", ("lora_down", "lora_up"), 1),
        ("lora_unet__", ("lora_down", "lora_up"), 8),
    ],
)
def test_comfyui_and_kohya_forms(tmp_path, base, dit, prefix, sides, alpha):
    def name(layer):
        return prefix + (layer.replace(".", "_") if "unet" in prefix else layer)

    alphas = {f"{name(layer)}.alpha": torch.tensor(alpha) for layer in LAYERS if alpha}
    path = lora_file(tmp_path, base, lambda at, side: f"{name(at)}.{sides[side]}.weight", **alphas)
    assert_merges_to(by_hand(base, 0.7 * (alpha or RANK) / RANK), dit, path, 0.7)


@pytest.mark.parametrize("rslora", [False, True])
def test_what_peft_saves_gives_what_peft_merges(tmp_path, dit, rslora):
    torch.manual_seed(0)
    engine = tiny_engine("magicworld")
    theirs = load_dit(engine.spec(), engine.runtime)
    del theirs.config  # PEFT would take it for that of a transformers model
    config = LoraConfig(
        r=RANK,
        lora_alpha=6,
        target_modules=LAYERS,
        rank_pattern={"ffn.0": 2},
        alpha_pattern={"ffn.0": 1},
        use_rslora=rslora,
        lora_bias=True,
        init_lora_weights=False,
    )
    adapted = get_peft_model(theirs, config)
    adapted.save_pretrained(tmp_path)
    expected = adapted.merge_and_unload().state_dict()
    assert_merges_to(expected, dit, tmp_path / "adapter_model.safetensors")


def test_what_diffusers_saves_gives_what_diffusers_fuses(tmp_path, base, dit):
    torch.manual_seed(0)
    sizes = dit.config
    theirs = WanTransformer3DModel(
        num_attention_heads=sizes.num_heads,
        attention_head_dim=sizes.dim // sizes.num_heads,
        **{
            name: getattr(sizes, name) for name in ("text_dim", "freq_dim", "ffn_dim", "num_layers")
        },
    )
    layers = ["blocks.0.attn1.to_q", "blocks.1.attn2.to_out.0", "blocks.1.ffn.net.0.proj"]
    layers.append("condition_embedder.time_proj")
    for layer, ours in zip(layers, LAYERS, strict=True):
        theirs.get_submodule(layer).weight.data.copy_(base[f"{ours}.weight"])
    config = LoraConfig(r=RANK, lora_alpha=2, target_modules=layers, init_lora_weights=False)
    theirs.add_adapter(config)
    WanPipeline.save_lora_weights(
        tmp_path,
        get_peft_model_state_dict(theirs),
        transformer_lora_adapter_metadata=config.to_dict(),
    )
    theirs.fuse_lora()
    fused = (theirs.get_submodule(layer).weight for layer in layers)
    expected = base | {f"{ours}.weight": w for ours, w in zip(LAYERS, fused, strict=True)}
    assert_merges_to(expected, dit, tmp_path / "pytorch_lora_weights.safetensors")


def test_whole_differences_are_added_and_alpha_leaves_them_alone(tmp_path, base, dit):
    targets = {
        "blocks.0.self_attn.q.diff_b": "blocks.0.self_attn.q.bias",
        "blocks.0.self_attn.norm_k.diff": "blocks.0.self_attn.norm_k.weight",
        "blocks.1.norm3.diff_b": "blocks.1.norm3.bias",
        "blocks.0.diff_m": "blocks.0.modulation",
        "blocks.1.modulation.diff": "blocks.1.modulation",
        "head.diff_m": "head.modulation",
        "head.head.diff": "head.head.weight",
    }
    differences = {key: seeded(key, base[name].shape) for key, name in targets.items()}
    alphas = {f"{layer}.alpha": torch.tensor(1.0) for layer in LAYERS}
    expected = by_hand(base, 0.5 / RANK)
    expected |= {name: base[name] + 0.5 * differences[key] for key, name in targets.items()}
    assert_merges_to(expected, dit, lora_file(tmp_path, base, **differences, **alphas), 0.5)


@pytest.mark.parametrize("as_pair", [False, True])
def test_a_text_to_video_patch_embedding_changes_the_noise_channels(tmp_path, base, dit, as_pair):
    weight = base["patch_embedding.weight"].clone()
    down, up = seeded("down", (RANK, 16, 1, 2, 2)), seeded("up", (len(weight), RANK, 1, 1, 1))
    change = torch.einsum("or,rcthw->octhw", up.flatten(1), down).contiguous()
    weight[:, :16] += change
    parts = {"lora_down.weight": down, "lora_up.weight": up} if as_pair else {"diff": change}
    path = lora_file(tmp_path, base, **{f"patch_embedding.{k}": t for k, t in parts.items()})
    assert_merges_to(by_hand(base, 1) | {"patch_embedding.weight": weight}, dit, path)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("blocks.9.diff_m", torch.ones(6, 4), "blocks.9.diff_m"),
        ("blocks.0.ffn.2.lora_A.weight", torch.ones(4, 4), "ffn.2.lora_A.weight"),
        ("blocks.0.ffn.2.alpha", torch.tensor(4), "ffn.2.alpha"),
        ("blocks.1.ffn.0.lora_B.weight", torch.ones(3, RANK), r"ffn.0.lora_B.weight \[3, 4\]"),
        ("blocks.1.ffn.0.lora_down.weight", torch.ones(4), "ffn.0.lora_down.weight"),
        ("blocks.1.ffn.0.dora_scale", torch.ones(4), "dora_scale"),
        ("blocks.1.ffn.0.alpha", torch.tensor(torch.nan), "ffn.0.alpha .* holds NaN"),
        ("lora_te_0.lora_up.weight", torch.ones(4, 4), "lora_te_0"),
        ("blocks.39.self_attn.q.lora_A.weight", torch.ones(4, 5120), "for Wan's 14B model"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_named(tmp_path, base, dit, key, tensor, message):
    with pytest.raises(CheckpointMismatch, match=message):
        open_lora(lora_file(tmp_path, base, **{key: tensor}), 1, dit)


def test_an_engine_with_loras_gives_the_frames_of_a_folder_merged_by_hand(tmp_path, base):
    folder = shutil.copytree((tiny_weights() / PATHS["magicworld"]).parent, tmp_path / "MagicWorld")
    save_file(by_hand(base, 0.75), folder / "diffusion_pytorch_model.safetensors")
    path = lora_file(tmp_path, base)
    merged, adapted, plain = (
        frames_of(tiny_world(engine), "w").astype(int)
        for engine in (
            tiny_engine(folder),
            tiny_engine("magicworld", lora=[path, f"{path}:-0.25"]),
            tiny_engine("magicworld"),
        )
    )
    assert abs(adapted - merged).max() <= 1 < abs(adapted - plain).mean()


def test_a_world_resumes_only_with_the_same_lora_at_the_same_scale(tmp_path, base):
    path = lora_file(tmp_path, base)
    saved = tiny_world(tiny_engine("magicworld-fast", lora=f"{path}:0.5")).snapshot()
    assert json.loads(saved["world"])["identity"].endswith(" at 0.5")
    renamed = path.rename(tmp_path / "a:b.safetensors")
    tiny_engine("magicworld-fast", lora=f"{renamed}:0.5").restore(saved).step("w")
    for other in (renamed, ()):
        with pytest.raises(CheckpointMismatch, match=r"made with .* lora"):
            tiny_engine("magicworld-fast", lora=other).restore(saved)


@pytest.mark.parametrize(("text", "message"), [("{}:nan", "finite"), ("{}:strong", "no file")])
def test_a_wrong_option_is_refused_before_anything_loads(text, message):
    with pytest.raises(InvalidInput, match=message):
        tiny_engine(lora=text.format(__file__))
