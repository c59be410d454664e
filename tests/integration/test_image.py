"""The real Dockerfile, built and run by Buildah, which needs no Docker engine and no registry."""

import json
import os
import shutil
import ssl
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.redis import free_port, wait_until
from worldengine.io.video import read_mp4
from worldengine.samples import SAMPLES

ROOT = Path(__file__).parents[2]
KEY = "image-key-0123456789"
PYTHON = "python3,python3-pip,python3-dev,python-is-python3"

pytestmark = [
    pytest.mark.soak,
    pytest.mark.skipif(os.getuid() != 0, reason="debootstrap and chroot need root"),
]


@pytest.fixture
def buildah(tmp_path):
    """The command, with a storage of its own that holds the image `worldengine`."""
    command = ["buildah", "--storage-driver=vfs", f"--root={tmp_path}/storage"]
    command += [f"--runroot={tmp_path}/run"]
    base, wheels = tmp_path / "base", os.environ.get("PIP_FIND_LINKS", "")

    def run(*arguments):
        subprocess.run([*command, *arguments], check=True)

    # Stands in for the Python image. Its pip trusts and finds what this machine's does.
    debootstrap = ["debootstrap", "--variant=minbase", f"--include={PYTHON}", "bookworm", base]
    subprocess.run(debootstrap, check=True, stdout=subprocess.DEVNULL)
    shutil.copy(ssl.get_default_verify_paths().cafile, base / "etc/pip.crt")
    settings = "break-system-packages = true", "cert = /etc/pip.crt", f"find-links = {wheels}"
    (base / "etc/pip.conf").write_text("\n".join(["[global]", *settings, ""]))
    run("from", "--name=base", "scratch")
    run("add", "--quiet", "base", base, "/")
    run("config", "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", "base")
    run("commit", "--quiet", "--rm", "base", "base")

    mounts = [f"--volume={path}:{path}:ro" for path in wheels.split() if Path(path).is_dir()]
    options = "--isolation=chroot", "--pull-never", "--format=docker", "--from=localhost/base"
    run("build", *options, *mounts, "--tag=worldengine", ROOT)
    run("from", "--pull-never", "--name=container", "localhost/worldengine")
    yield command
    for folder in (base, tmp_path / "storage"):
        shutil.rmtree(folder)


def test_the_image_serves_a_walk_as_its_own_user(buildah):
    about = json.loads(subprocess.check_output([*buildah, "inspect", "container"]))
    config, port = about["Docker"]["config"], free_port()
    settings = {"HOST": "127.0.0.1", "PORT": port, "API_KEY": KEY, "DEPTH_MODEL": "layout"}
    environment = [f"--env=WORLDENGINE_{name}={value}" for name, value in settings.items()]
    inside = [*buildah, "run", "--isolation=chroot", *environment, "container", "--"]
    subprocess.run([*inside, "python", "-c", "import s3fs, torch"], check=True)

    health_check = [*inside, *config["Healthcheck"]["Test"][1:]]
    container = psutil.Popen([*inside, *config["Entrypoint"], *config["Cmd"]])
    try:
        wait_until(
            lambda: subprocess.run(health_check, capture_output=True).returncode == 0,
            "the image's health check",
            300,
        )
        headers, url = {"Authorization": f"Bearer {KEY}"}, f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
            assert "<title>" in http.get("/").text
            photo = {"image": SAMPLES["trail"].image.read_bytes()}
            session = http.post("/sessions", files=photo).json()["id"]
            act = http.post(f"/sessions/{session}/act", json={"keys": "w", "seconds": 1}).json()
            assert read_mp4(http.get(act["video_url"]).content).shape == (16, 480, 832, 3)
        inner = container.children(recursive=True)
        assert {p.uids().real for p in inner if "python" in p.exe()} == {10001}
    finally:
        for process in [*container.children(recursive=True), container]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        container.wait()
