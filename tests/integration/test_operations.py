"""`worldengine doctor` and `worldengine download`."""

import os
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import PATHS, tiny_weights
from tests.support.redis import RedisServer
from worldengine.io.video import read_mp4


@pytest.fixture
def run(tmp_path):
    def run(*arguments, **env):
        command = [sys.executable, "-m", "worldengine_server", *map(str, arguments)]
        env = os.environ | {"WORLDENGINE_DATA": "data", "WORLDENGINE_DEVICE": "cpu"} | env
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert "Traceback" not in result.stderr, result.stderr
        return result.returncode, result.stdout + result.stderr

    return run


def test_doctor_passes_a_sound_redis_and_fails_a_forgetful_or_dead_one(run, tmp_path):
    with RedisServer(tmp_path / "redis") as redis:
        status, output = run("doctor", "--redis", redis.url)
        assert (status, output.count("ok  ")) == (0, 6), output
        redis.client.config_set("maxmemory-policy", "allkeys-lru")
        status, output = run("doctor", "--redis", redis.url)
        assert status == 1
        assert "FAIL  Redis: It could lose sessions. Set maxmemory-policy noeviction." in output
    assert "FAIL  Redis: Redis is unavailable" in run("doctor", "--redis", redis.url)[1]


def test_doctor_lists_differing_tensors_and_samples_the_sound_model(run, tmp_path):
    weights = shutil.copytree(tiny_weights(), tmp_path / "weights")
    file = weights / PATHS["magicworld"]
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["stray.weight"] = tensors.pop("blocks.1.ffn.0.bias")
    save_file(tensors, file)
    models = ["--model=magicworld", "--model=magicworld-fast", "--size=48x32", "--device=cpu"]
    status, output = run("doctor", "--weights", weights, *models, CC="false")
    assert status == 1
    assert all(text in output for text in ("stray.weight", "blocks.1.ffn.0.bias", "FAIL  compiler"))
    assert [path.name for path in tmp_path.glob("*.mp4")] == ["sample-magicworld-fast.mp4"]
    assert len(read_mp4(tmp_path / "sample-magicworld-fast.mp4")) == 32


def test_download_lists_every_part_or_names_the_one_it_cannot_get(run, tmp_path):
    status, output = run("download", "--weights", tiny_weights())
    assert status == 0
    assert all(
        part in output for part in ("MagicWorld-Fast", "VAE", "CLIP", "umT5", "non-commercial")
    )
    status, output = run("download", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert status == 1
    assert output.startswith("worldengine: MagicWorld could not be downloaded")
