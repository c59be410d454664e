"""What each kind of input and export costs, at its usual size and at ten times that."""

import io
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from tests.support.servers import serve
from worldengine import Keyframes, read_trajectory
from worldengine.actions import split
from worldengine.camera import make_pose
from worldengine.io.scene import open_scene
from worldengine.io.trajectory import format_tum
from worldengine.models.preview.specs import PREVIEW
from worldengine.samples import SAMPLES
from worldengine_server.client import Client

SIZE = 832, 480


def report(what, function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    print(f"{what}: {time.perf_counter() - started:.2f} s", flush=True)


def png(image, **options):
    image.save(file := io.BytesIO(), "PNG", compress_level=1, **options)
    return file.getvalue()


def inputs():
    photo, pq = Image.open(SAMPLES["trail"].image), PngImagePlugin.PngInfo()
    pq.add(b"cICP", bytes([9, 16, 0, 1]))
    for size in (1920, 1080), (6072, 3416):
        report(f"HDR PNG of {size}", open_scene, png(photo.resize(size), pnginfo=pq), SIZE)
    for size in (256, 192), (812, 609):
        depth = png(Image.fromarray(np.full(size[::-1], 2000, np.uint16)))
        report(f"Photo with depth of {size}", open_scene, photo.resize((1024, 768)), SIZE, depth)
    poses = np.stack([make_pose((0, 0, i / 100), i / 10) for i in range(30_000)])
    read_trajectory(format_tum(poses[:2], 1).encode()).path(16)  # imports SciPy
    for lines in 3000, 30_000:
        text = format_tum(poses[:lines], 100).encode()
        report(f"TUM path of {lines} lines", lambda text: read_trajectory(text).path(16), text)
    for count in 12, 120:
        stops = [{"seconds": i + 1, "pose": poses[100 * i].tolist()} for i in range(count)]
        report(f"{count} keyframes", split, Keyframes(keyframes=stops), PREVIEW, 0)


def dataset(server, seconds, path):
    with Client(server.url) as client, client.create(SAMPLES["trail"].image) as session:
        session.act({"shot": "orbit", "seconds": seconds})
        report(f"dataset.zip of {seconds} s", session.write_dataset, path)
        report("cloud.ply", session.cloud)
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in (server.pid, server.worker_pid))
    api, worker = (int(text.split("VmHWM:")[1].split()[0]) // 1000 for text in statuses)
    print(f"{path.stat().st_size // 10**6} MB; peaks: API {api} MB, worker {worker} MB", flush=True)


if __name__ == "__main__":
    inputs()
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(Path(folder), "--size=832x480", models=["preview"]) as server,
    ):
        for seconds in 3, 30:
            dataset(server, seconds, Path(folder, "walk.zip"))
