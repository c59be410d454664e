"""Fine-tunes of tiny seeded checkpoints in the released layout."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import SIZE, frames_of, tiny_engine, tiny_weights, tiny_world
from tests.support.clips import write_posed_clip
from tests.support.redis import free_port
from tests.support.servers import serve
from worldengine import Engine
from worldengine.camera import Camera, make_pose
from worldengine.errors import InvalidInput
from worldengine.family import resolve
from worldengine.io.posed import PosedClip
from worldengine.io.trajectory import format_trajectory, read_trajectory
from worldengine.io.video import read_mp4, write_mp4
from worldengine.models.magicworld.specs import ChunkConfig
from worldengine.models.magicworld.transformer import WEIGHTS, load_dit
from worldengine.procedural import photograph
from worldengine.runtime.context import Runtime
from worldengine.samples import SAMPLES
from worldengine.settings import Options
from worldengine.tools.training.finetune import FineTune
from worldengine.tools.training.prepare import in_metres
from worldengine.tools.training.recipes import choose
from worldengine.tools.training.run import train
from worldengine.tools.training.sources import find_footage

TINY = ["size=48x32", "frames=5", "batch=1", "accumulate=1", "warmup=2", "videos=false"]
BOTH = ["lora_rank=4", "epipolar_width=32", "epipolar_every=1", "learning_rate=1e-2"]


def rendered(seed, size=SIZE, frames=9):
    camera = Camera.centred(*size)
    poses = np.array([make_pose((0, 0, 0.15 * i), yaw_deg=i) for i in range(frames)])
    images, depths = zip(*(photograph(seed, camera, pose) for pose in poses), strict=True)
    return PosedClip(np.array(images), poses, camera, list(depths))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for seed in range(2):
        write_posed_clip(folder / str(seed), rendered(seed))
    (folder / "0" / "caption.txt").write_text("a street")
    return folder


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return {"weights": tiny_weights(), "depth_model": "layout", "cache": cache, "device": "cpu"}


@pytest.fixture
def tune(clips, options):
    def run(out, *changes, recipe="interaction", clips=clips):
        train(choose(recipe, [*TINY, *changes]), out, clips, **options)
        return load_file(out / "training" / "state.safetensors")

    return run


def manifest(folder, frames=9, title="", **fields):
    clip = rendered(0, (96, 54), 9)
    write_mp4(folder / "walk.mp4", [clip.frames[:frames]], 16)
    _, rows = format_trajectory(clip.poses, clip.camera).split("\n", 1)
    (folder / "walk.txt").write_text(f"{title}\n{rows}")
    entry = {"file_path": "walk.mp4", "control_file_path": "walk.txt", "text": "a walk"} | fields
    (folder / "manifest.json").write_text(json.dumps([entry | {"type": "video"}]))
    return folder / "manifest.json"


def mean_loss(model, out, options):
    """On the run's samples, with the same noise whichever the model."""
    dit = load_dit(resolve(model), Runtime(Options(**options)))
    samples = sorted(out.glob("training/prepared/*/*"))
    task = FineTune(choose("magicworld", [*TINY, "batch=16"]), dit, samples, ChunkConfig(), {})
    with torch.no_grad():
        return float(task(0, torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("recipe", ["interaction", "epipolar"])
def test_the_saved_model_has_a_lower_loss_and_only_its_own_part_changed(
    tune, options, tmp_path, recipe
):
    own = ["epipolar_width=32", "epipolar_every=1"] if recipe == "epipolar" else ["lora_rank=4"]
    tune(tmp_path, *own, "steps=40", "learning_rate=1e-2", recipe=recipe)
    before, after = (mean_loss(model, tmp_path, options) for model in ("magicworld", tmp_path))
    print(f"{recipe}: loss {before:.3f} to {after:.3f}")
    assert after < 0.9 * before

    base = load_dit(resolve("magicworld"), Runtime(Options(**options))).state_dict()
    changed = {
        name.split(".")[0]
        for name, weight in load_file(tmp_path / WEIGHTS).items()
        if name not in base or not torch.equal(weight, base[name])
    }
    assert changed == {"plugin" if recipe == "epipolar" else "blocks"}

    assert (tmp_path / "lora.safetensors").exists() == (recipe == "interaction")
    if recipe == "interaction":
        adapted = tiny_engine("magicworld", lora=tmp_path / "lora.safetensors")
        frames = [
            frames_of(tiny_world(e), "w").astype(int) for e in (adapted, tiny_engine(tmp_path))
        ]
        assert np.abs(frames[0] - frames[1]).max() <= 1


def test_merged_adapters_compute_what_was_trained(tune, options, tmp_path):
    state = tune(tmp_path, *BOTH, "steps=4", "ema=0")
    dit = load_dit(resolve("magicworld"), Runtime(Options(**options)))
    samples = sorted(tmp_path.glob("training/prepared/*/*"))
    task = FineTune(
        choose("interaction", [*TINY, *BOTH, "batch=16"]), dit, samples, ChunkConfig(), {}
    )
    trained = {k.removeprefix("weight/"): v for k, v in state.items() if k.startswith("weight/")}
    assert not task.load_state_dict(trained, strict=False).unexpected_keys
    with torch.no_grad():
        unmerged = float(task(0, torch.Generator().manual_seed(0)))
    assert mean_loss(tmp_path, tmp_path, options) == pytest.approx(unmerged, rel=1e-5)


def test_resuming_is_exact(tune, tmp_path):
    straight = tune(tmp_path / "straight", *BOTH, "steps=6")
    stopped = tune(tmp_path / "resumed", *BOTH, "steps=6", "minutes=1e-9")
    assert len(stopped["losses"]) == 1
    tune(tmp_path / "resumed", *BOTH, "steps=3")
    resumed = tune(tmp_path / "resumed", *BOTH, "steps=6")
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


def test_two_processes_resume_and_do_what_one_does_and_the_result_serves(tune, clips, tmp_path):
    one = tune(tmp_path / "one", *BOTH, "steps=5", "accumulate=2")
    two = tmp_path / "two"
    tune(two, *BOTH, "steps=2", "accumulate=2")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = ["train", "interaction", "--out", two, "--clips", clips, "--weights", tiny_weights()]
    changes = [f"--change={change}" for change in (*TINY, *BOTH, "steps=5")]
    subprocess.run(
        [
            sys.executable,
            *launcher,
            f"--master-port={free_port()}",
            "-m",
            "worldengine_server",
            *command,
            *changes,
            "--device=cpu",
        ],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=600,
    )
    state = load_file(two / "training" / "state.safetensors")
    torch.testing.assert_close(state, one, rtol=1e-3, atol=1e-4)

    flags = "--device=cpu", "--size=48x32", "--weights", str(tiny_weights())
    with serve(tmp_path, *flags, models=[str(two)]) as server:
        session = server.create(SAMPLES["street"].image, model="two")
        video = server.get(server.act(session, keys="wd")["video_url"])
    assert read_mp4(video.content).shape == (32, 32, 48, 3)


def test_magicworlds_recipe_adds_geometry_to_the_camera_model(tune, options, tmp_path):
    out = tmp_path / "out"
    tune(out, "steps=2", "videos=true", recipe="magicworld", clips=manifest(tmp_path))
    assert Engine(out, **options).spec().geometry
    assert load_file(out / WEIGHTS)["patch_embedding.weight"][:, 32:].any()
    assert read_mp4(out / "training" / "step-000002.mp4").shape == (32, 32, 48, 3)
    first, second = (load_file(path) for path in sorted(out.glob("training/prepared/*/*")))
    assert "history" not in first
    assert all(frame in first["latents"][0, 0] for frame in second["history"][0, 0])


def test_changed_footage_is_prepared_again(tune, tmp_path):
    for text, folders in (("a walk", 1), ("a walk", 1), ("a run", 2)):
        path = tmp_path / "manifest.json"
        if not path.exists():
            manifest(tmp_path)
        path.write_text(path.read_text().replace("a walk", text))
        tune(tmp_path / "out", "steps=1", clips=path)
        assert len(list((tmp_path / "out").glob("training/prepared/*"))) == folders


def test_realestate10k_paths_are_read_as_unscaled(real_data, tmp_path):
    path = real_data / "trajectories" / "cameractrl-2f25826f0d0ef09a.txt"
    write_mp4(tmp_path / "a.mp4", [np.zeros((16, 36, 64, 3), np.uint8)], 16)
    (tmp_path / "m.json").write_text(
        json.dumps([{"file_path": "a.mp4", "control_file_path": str(path)}])
    )
    clip = find_footage(tmp_path / "m.json")[0].read(SIZE)
    assert not clip.metric
    np.testing.assert_array_equal(clip.poses, read_trajectory(path).poses)


def test_unscaled_poses_are_brought_to_the_depths_scale():
    clip = rendered(0, (96, 54), 5)
    unscaled = clip.poses.copy()
    unscaled[:, :3, 3] *= 37
    poses = in_metres(clip.frames, unscaled, clip.depths[0], clip.camera, torch.device("cpu"))
    np.testing.assert_allclose(poses, clip.poses, rtol=0.15)


@pytest.mark.parametrize(
    ("changes", "entry", "message"),
    [
        (["base=magicworld-fast"], {}, "cannot be fine-tuned"),
        (["frames=13"], {}, "No clip has 13 frames"),
        (["frames=6"], {}, "multiple of 4"),
        (["lora_rank=0"], {}, "Nothing would be trained"),
        (["stpes=1"], {}, "stpes"),
        ([], {"frames": 5}, "walk.mp4: It has 5 frames and walk.txt has 9 poses"),
        ([], {"file_path": "gone.mp4"}, "Entry 0 .* names .*gone.mp4"),
    ],
)
def test_mistakes_are_named(tune, tmp_path, changes, entry, message):
    with pytest.raises(InvalidInput, match=message):
        tune(tmp_path / "out", *changes, clips=manifest(tmp_path, **entry))


def test_neither_a_foreign_folder_nor_another_run_is_overwritten(tune, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InvalidInput, match="not empty"):
        tune(tmp_path)
    tune(tmp_path / "run", "steps=1")
    with pytest.raises(InvalidInput, match="lora_rank=32, not 2"):
        tune(tmp_path / "run", "lora_rank=2")
