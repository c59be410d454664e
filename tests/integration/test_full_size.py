"""Full-size seeded files in the released layout, from a hub to an act. It takes 45 GB of disk."""

import json
import math
import shutil
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

from tests.support.checkpoints import FROZEN, PATHS, VECTORS, WEIGHTS, write_tokenizer
from tests.support.hub import Hub
from tests.support.servers import serve, wait_until
from worldengine.io.video import read_mp4
from worldengine.models.wan.dit import DiTConfig

pytestmark = pytest.mark.soak

FLOAT32 = "wan-vae", "clip"


def full_size(part):
    """Each tensor is a window on one pool of noise, which is quicker than drawing 11 GB."""
    shapes = json.loads((VECTORS / "manifests" / f"{part}.json").read_text())
    dtype = torch.float32 if part in FLOAT32 else torch.bfloat16
    noise = torch.randn(2**22 + 1, generator=torch.Generator().manual_seed(0))
    for name, shape in shapes.items():
        count, is_gain = math.prod(shape), len(shape) == 1 or name.endswith("gamma")
        values = noise.roll(len(name) * count)[:count] / math.sqrt(math.prod(shape[1:]))
        values = 0.02 * values + (not name.endswith("bias")) if is_gain else values
        values = values.to(dtype).repeat(-(-count // len(values)))[:count]
        yield name, values.view(shape)


def write(folder, part):
    path, tensors = folder / PATHS[part], dict(full_size(part))
    path.parent.mkdir(parents=True, exist_ok=True)
    if part == "magicworld-fast":
        torch.save({"generator": tensors}, path)
    else:
        (save_file if path.name == WEIGHTS else torch.save)(tensors, path)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full-size")
    for part in ("wan-vae", "clip", "magicworld", "magicworld-fast", "umt5"):
        write(folder / "hub", part)
    write_tokenizer(folder / "hub" / FROZEN / "google/umt5-xxl", 40)
    for model in ("magicworld", "magicworld-base"):
        config = folder / "hub" / Path(PATHS[model]).with_name("config.json")
        config.parent.mkdir(exist_ok=True)
        config.write_text(json.dumps({"num_heads": DiTConfig().num_heads}))
    with Hub(folder / "hub") as hub:
        hub.hash_files()
        yield hub
    shutil.rmtree(folder)


@pytest.mark.parametrize(("model", "frames"), [("magicworld-fast", 8), ("magicworld", 32)])
def test_a_full_size_model_downloads_loads_and_answers(hub, model, frames, tmp_path):
    env = hub.environment(hub.folder.parent / "home") | {"OMP_NUM_THREADS": "2"}
    options, started = ("--device=cpu", "--size=64x32"), time.monotonic()
    with serve(tmp_path, *options, models=[model], env=env, ready=False) as server:
        own_gb = 0

        def state():
            nonlocal own_gb
            for child in psutil.Process(server.pid).children():
                memory = child.memory_info()
                own_gb = max(own_gb, (memory.rss - memory.shared) / 1e9)
            infos = server.get("/models").json()["models"]
            return infos and infos[0]["state"] != "loading" and infos[0]

        assert wait_until(state, "the model", 900)["error"] is None
        ready = time.monotonic()
        url = server.begin(server.create(prompt="a trail", steps=2), keys="w")
        wait_until(lambda: state() and server.http.get(url).status_code != 202, "the act", 600)
        act_s = time.monotonic() - ready
        video = read_mp4(server.get(server.get(url).json()["video_url"]).content)
        print(f"{model}: ready in {ready - started:.0f} s, an act in {act_s:.0f} s")
        print(f"RAM at the peak, besides mapped files: {own_gb:.1f} GB")
    assert video.shape == (frames, 32, 64, 3)
    assert video.std() > 0
