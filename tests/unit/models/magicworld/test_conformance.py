"""The released function, case by case. `WORLDENGINE_CONFORMANCE=DIR` gives other vectors."""

import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.support.checkpoints import PATHS, VECTORS, normal, write_weights
from worldengine.camera import Camera
from worldengine.family import StepInput, finish, resolve
from worldengine.io.trajectory import parse_rows, read_trajectory
from worldengine.models.magicworld import causal, chunk, transformer
from worldengine.models.magicworld.guide import guide_channels, point_cloud_video
from worldengine.models.magicworld.retrieval import History, LatentFrames
from worldengine.models.wan import frozen
from worldengine.models.wan.dit import DiTConfig
from worldengine.models.wan.encoders import Encoders
from worldengine.models.wan.kv_cache import BlockInput, KVCache
from worldengine.models.wan.layers import rotary, rotate
from worldengine.models.wan.pixels import to_video
from worldengine.models.wan.prompts import NEGATIVE_PROMPT
from worldengine.models.wan.rays import packed_rays
from worldengine.models.wan.sampling import (
    causal_sigmas,
    chunk_sigmas,
    sample_distilled,
    sample_guided,
)
from worldengine.runtime.accelerator import Accelerator
from worldengine.runtime.context import Runtime
from worldengine.settings import Options, Settings

FOLDER = Path(os.environ.get("WORLDENGINE_CONFORMANCE", VECTORS))
INDEX = json.loads((FOLDER / "cases.json").read_text())
CPU = torch.device("cpu")
CHUNK, CAUSAL = resolve("magicworld").config, resolve("magicworld-fast").config
BLOCK_FRAMES = CAUSAL.block_frames
NAMES = {"wan-fun-control-camera": "wan-camera"}


class Case:
    def __init__(self, name):
        self.facts = INDEX["cases"][name]
        self.tensors = load_file(FOLDER / f"{name}.safetensors")

    def __getitem__(self, name):
        if made := self.facts.get("generated", {}).get(name):
            return torch.from_numpy(normal(made["key"], made["shape"])).float()
        return self.tensors[f"in.{name}"]

    def batch(self, name):
        return self[name][None] if name == "camera" or f"in.{name}" in self.tensors else None

    def outputs(self, prefix):
        found = [name[4:] for name in self.tensors if name.startswith(f"out.{prefix}")]
        assert found
        return found

    def check(self, name, actual):
        expected = self.tensors[f"out.{name}"]
        torch.testing.assert_close(actual, expected, atol=self.facts["atol"], rtol=0)

    def rays(self, latents):
        path = parse_rows(self["poses"].numpy())
        height, width = (8 * side for side in latents.shape[-2:])
        return packed_rays(path.cameras(width, height), path.poses, CHUNK.frame_stride, CPU)


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    return Runtime(Options(device="cpu", weights=write_weights(folder, FOLDER), cache=folder))


@pytest.fixture(autouse=True)
def clip_heads(monkeypatch):
    heads = INDEX["config"]["clip"]["heads"]
    monkeypatch.setattr(frozen, "open_clip", partial(frozen.open_clip, heads=heads))


def dit_of(case, runtime):
    model = case.facts["models"][0]
    return transformer.load_dit(resolve(NAMES.get(model, model)), runtime).requires_grad_(False)


def frozen_part(opener, name, runtime):
    return opener(runtime.options.weights / PATHS[name]).place(CPU, torch.float32, None)


def generator_of(kind, name, runtime, height, width):
    return kind.load(replace(resolve(name), width=width, height=height), runtime)


def test_every_case_is_covered():
    source = Path(__file__).read_text()
    assert [name for name in INDEX["cases"] if f'"{name}"' not in source] == []


def test_the_weights_follow_the_recipe(runtime):
    tensors = load_file(runtime.options.weights / PATHS["magicworld"])
    for key, values in INDEX["recipe_probe"].items():
        assert tensors[key.rpartition("/")[2]].flatten()[:3].tolist() == pytest.approx(values)


@pytest.mark.parametrize(
    "name", ["v1_forward", "v1_forward_history", "base_forward", "control_camera_forward"]
)
def test_one_forward(name, runtime):
    case = Case(name)
    dit, x = dit_of(case, runtime), case.batch("x")
    given = dit.condition(
        guide_channels(case.batch("start"), x.shape[2], case.batch("render")),
        case.batch("camera"),
        dit.read([case["text"]], case.batch("clip")),
        case.batch("history"),
    )
    case.check("velocity", dit(x, case["t"], given)[0])


def test_schedules():
    case = Case("schedules")
    for name in case.outputs("sigmas_"):
        case.check(name, torch.tensor(chunk_sigmas(int(name.removeprefix("sigmas_")), CHUNK.shift)))
    case.check("fast_sigmas", torch.tensor(causal_sigmas(CAUSAL.iterations, CAUSAL.shift)))


@pytest.mark.parametrize("name", ["v1_loop", "base_loop"])
def test_guided_sampling(name, runtime):
    case = Case(name)
    dit, noise = dit_of(case, runtime), case.batch("noise")
    given = dit.condition(
        guide_channels(case.batch("start"), noise.shape[2], case.batch("render")),
        case.rays(noise),
        dit.read([case["text"], case["negative_text"]], case.batch("clip")),
        case.batch("history"),
    )
    sigmas = chunk_sigmas(case.facts["steps"], CHUNK.shift)
    steps = sample_guided(partial(dit, given=given), noise, sigmas, case.facts["guidance"])
    case.check("latents_after_step", torch.cat(list(steps)))


def test_history_cache():
    case, history, picked = Case("history_cache"), History(), []
    for number, (latents, query) in enumerate(zip(case["chunks"], case["queries"], strict=True)):
        if number:
            best = history.best(history.similarity(query[:, 0].numpy()))
            picked.append([e.poses[0].tolist() for e in best] + [[-1, -1]] * (3 - len(best)))
        labels = np.array([(number, frame) for frame in range(latents.shape[1])])
        entry = LatentFrames(latents.transpose(0, 1).numpy(), labels, labels)
        history = history.plus(entry, entry)
    case.check("picked", torch.tensor(picked))


def run_blocks(dit, case, guide, rays, make, decay=CAUSAL.sink_decay):
    """`make(velocity, block, frames)` gives a block's output, and the latents to remember."""
    rows, columns = (side // 2 for side in guide.shape[-2:])
    window = KVCache(dit, Accelerator(CPU), (BLOCK_FRAMES, rows, columns), decay)
    contexts, past, outputs = dit.read([case["text"]], case.batch("clip")), None, []
    for block, frames in enumerate(torch.arange(guide.shape[2]).split(BLOCK_FRAMES)):
        given = dit.condition(
            guide[:, :, frames], rays[:, :, frames], contexts, first_time=window.first_time(past)
        )
        sink = None if past is None else past[-1, :, : BLOCK_FRAMES * rows * columns].clone()
        turn = BlockInput(past, given)
        output, clean = make(partial(window.velocity, turn), block, frames)
        outputs.append(output[0])
        past = window.remember(turn, clean)
    return torch.cat(outputs, 1), sink


def test_causal_blocks(runtime):
    case = Case("fast_blocks")
    dit, x, rays = dit_of(case, runtime), case.batch("x"), case.batch("camera")
    guide = guide_channels(case.batch("start"), x.shape[2])

    def make(velocity, block, frames):
        return velocity(x[:, :, frames], case["t"][block][None]), case.batch("clean")[:, :, frames]

    velocity, (keys, values) = run_blocks(dit, case, guide, rays, make)
    case.check("velocity", velocity)
    case.check("sink_v", values)
    angles = rotary(torch.arange(BLOCK_FRAMES), x.shape[3] // 2, x.shape[4] // 2, keys.shape[-1])
    case.check("sink_k", rotate(keys, angles * torch.tensor([1, -1])))
    case.check("velocity_decay_half", run_blocks(dit, case, guide, rays, make, decay=0.5)[0])
    with_render = guide + 0.3 * case.batch("render")
    case.check("velocity_with_render", run_blocks(dit, case, with_render, rays, make)[0])


def noises_of(case, frames):
    return iter(torch.cat([case.batch("noise"), case["renoise"]])[:, None, :, frames])


def test_causal_sampling(runtime):
    case = Case("fast_loop")
    noise = case.batch("noise")

    def make(velocity, block, frames):
        *_, clean = sample_distilled(
            velocity, noises_of(case, frames), causal_sigmas(CAUSAL.iterations, CAUSAL.shift)
        )
        return clean, clean

    guide = guide_channels(case.batch("start"), noise.shape[2])
    case.check("latents", run_blocks(dit_of(case, runtime), case, guide, case.rays(noise), make)[0])


def test_the_causal_generator_is_wired_as_released(runtime, monkeypatch):
    case = Case("fast_loop")
    frames, height, width = case["noise"].shape[1], *(8 * n for n in case["noise"].shape[2:])
    blocks = torch.arange(frames).split(BLOCK_FRAMES)[:6]
    model = generator_of(causal.CausalGenerator, "magicworld-fast", runtime, height, width)
    monkeypatch.setattr(Encoders, "start", lambda *_: case.batch("start"))
    monkeypatch.setattr(Encoders, "picture", lambda *_: case.batch("clip"))
    monkeypatch.setattr(model, "text", lambda _: case["text"])
    monkeypatch.setattr(causal, "draw_noise", lambda _, s, n, d: noises_of(case, blocks[n - 1]))
    path, photo = parse_rows(case["poses"].numpy()), np.zeros((height, width, 3), np.uint8)
    rollout, first = model.start(photo, path.cameras(width, height)[0], Settings()), 0
    for number in range(1, len(blocks) + 1):
        last = first + model.spec.frames_in(number)
        request = StepInput(number, "", path.poses[first : last + 1], photo, None, None)
        finish(rollout.step(request)).accept()
        first = last
    parts = rollout.snapshot()
    made = [
        causal.LatentBlock.from_bytes(parts[str(i)]).latents_BCFHW[0] for i in range(len(blocks))
    ]
    expected = case.tensors["out.latents"][:, : BLOCK_FRAMES * len(blocks)]
    np.testing.assert_allclose(np.concatenate(made, 1), expected, atol=case.facts["atol"], rtol=0)


def test_rays():
    case = Case("plucker")
    path = read_trajectory((FOLDER / case.facts["file"]).read_bytes().split(b"\n", 1)[1])
    for name in case.outputs("packed_"):
        size, _, stride = name.removeprefix("packed_").partition("_stride_")
        height, width = map(int, size.split("x"))
        rays = packed_rays(path.cameras(width, height), path.poses, CHUNK.frame_stride, CPU)[0]
        case.check(name, rays[..., :: int(stride or 1), :: int(stride or 1)])


def test_point_cloud_video():
    case = Case("point_cloud")
    height, width = case["depth"].shape
    frames, holes = point_cloud_video(
        case["image"].numpy(),
        case["depth"].numpy(),
        Camera.centred(width, height, case["focal"].item()),
        parse_rows(case["poses"].numpy()).poses,
        CPU,
        case.facts["radius_px"],
    )
    off = (frames.int() - case.tensors["out.frames"]).abs().amax(-1) > case.facts["atol"]
    allowed = case.facts["max_fraction_outside_atol"]
    assert off.float().mean() <= allowed
    assert (holes != case.tensors["out.holes"].bool()).float().mean() <= allowed


def test_vae(runtime):
    case, vae = Case("vae"), frozen_part(frozen.open_vae, "wan-vae", runtime)
    case.check("latents", vae.encode(to_video(case["video"], CPU))[0])
    case.check("video", vae.decode(case.batch("latents"), {})[0].clamp(-1, 1))


def test_tiny_vae(runtime):
    case, vae = Case("taew2_1"), frozen_part(frozen.open_tiny_vae, "taew2_1", runtime)
    case.check("latents", vae.encode(to_video(case["video"], CPU))[0])
    case.check("video_unclamped", vae.decode(case.batch("latents"), {})[0] / 2 + 0.5)


def test_clip(runtime):
    case, clip = Case("clip"), frozen_part(frozen.open_clip, "clip", runtime)
    case.check("features", clip(to_video(case.batch("image"), CPU)[:, :, 0])[0])


def test_umt5(runtime):
    case, umt5 = Case("umt5"), frozen.open_umt5(runtime.options.weights / PATHS["umt5"]).network
    case.check("features", umt5(case["ids"], CPU, torch.float32))


def test_a_rollout_from_pixels_through_the_chunk_generator(runtime, monkeypatch):
    """Upstream's quirks are put back from outside: a stretched photo, and rays never re-based."""
    case = Case("v1_rollout")
    height, width = case.facts["height"], case.facts["width"]
    model = generator_of(chunk.ChunkGenerator, "magicworld", runtime, height, width)
    umt5, picture = model.encoders.prompt.network, Encoders.picture
    ids = {"": case["ids"], NEGATIVE_PROMPT: case["negative_ids"]}
    monkeypatch.setattr(model, "text", lambda prompt: umt5(ids[prompt], CPU, torch.float32))
    monkeypatch.setattr(chunk, "relative", lambda poses, origin: poses)
    monkeypatch.setattr(chunk, "draw_noise", lambda _, s, n, d: iter([case["noise"][n - 1][None]]))
    path, images = parse_rows(case["poses"].numpy()), (case["image"], case["second_start_image"])
    settings = Settings(steps=case.facts["steps"], guidance=case.facts["guidance"])
    rollout = model.restore({}, path.cameras(width, height)[0], settings)
    for index, poses in enumerate(np.split(path.poses, 2)):
        image, guide = images[index].numpy(), case["render_frames"][index]
        monkeypatch.setattr(Encoders, "picture", lambda self, _, image=image: picture(self, image))
        monkeypatch.setattr(chunk, "point_cloud_video", lambda *_, guide=guide: (guide, None))
        frame = np.array(Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC))
        finish(rollout.step(StepInput(index + 1, "", poses, frame, None, None))).accept()

    entries = History.restore(rollout.snapshot()).entries
    latents = torch.stack([torch.tensor(e.latents_FCHW).transpose(0, 1) for e in entries])
    case.check("latents", latents)
    last = model.encoders.vae.decode(latents, {})[:, :, -1]
    case.check("last_frame", (last / 2 + 0.5).clamp(0, 1))


def manifest(name):
    shapes = json.loads((VECTORS / "manifests" / f"{name}.json").read_text())
    return {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}


@pytest.mark.parametrize("name", [name for name in PATHS if "magic" in name or name in NAMES])
def test_full_size_transformers_match_the_manifests(name, runtime, monkeypatch):
    monkeypatch.setattr(transformer, "read_tensors", lambda *_: manifest(name))
    monkeypatch.setattr(transformer, "read_config", lambda _: {})
    spec = resolve(NAMES.get(name, name))
    dit = transformer.open_dit(spec, runtime).network
    assert dit.config == (DiTConfig(in_dim=48, history_dim=16) if spec.geometry else DiTConfig())
    size = sum(weight.numel() for weight in dit.parameters())
    assert size == (1_616_511_296 if spec.geometry else 1_616_313_152)


@pytest.mark.parametrize(
    ("name", "opener"),
    [("wan-vae", "vae"), ("clip", "clip"), ("umt5", "umt5"), ("taew2_1", "tiny_vae")],
)
def test_full_size_frozen_networks_match_the_manifests(name, opener, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(frozen, "read_tensors", lambda _: manifest(name))
    loaded = getattr(frozen, f"open_{opener}")(Path(name)).network
    with torch.device("meta"):
        default = type(loaded)()
    shapes = [{k: v.shape for k, v in part.state_dict().items()} for part in (loaded, default)]
    assert shapes[0] == shapes[1]
