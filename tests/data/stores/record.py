"""Have a release write sessions to each store, for `test_upgrade.py` to open in every later one.

Run it in the environment of that release, which it knows only by its command and its routes:

    python tests/data/stores/record.py 0.1.0

Each archive holds `data/`, Redis's `redis/dump.rdb`, and what the release answered, in `expected/`.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import redis

from worldengine.samples import SAMPLES

KEY, PORT, REDIS_PORT = "fixture", 8731, 8732
ENGINE = ["--model=preview", "--size=48x32", "--depth-model=layout"]


def make_sessions(http):
    def post(path, headers=None, **body):
        return http.post(f"/sessions/{path}", json=body or None, headers=headers).json()

    def create(sample, **fields):
        files = {"image": SAMPLES[sample].image.read_bytes()}
        return http.post("/sessions", files=files, data=fields).json()["id"]

    long = create("trail")
    for keys in "wsqe":
        post(f"{long}/act", keys=keys, seconds=2)
    post(f"{long}/act", keys="w", seconds=70)
    post(f"{long}/act", keys="we", seconds=60)

    parent = create("meadow", prompt="A meadow", seed=7)
    first = post(f"{parent}/act", {"Idempotency-Key": "first"}, keys="w", seconds=5)
    undone = post(f"{parent}/act", keys="d", seconds=1)
    post(f"{parent}/undo")
    post(f"{parent}/act", move=[0, 0, 0.3], turn=[5, 0], prompt="At dusk")
    fork = post(f"{parent}/fork", step=18)["id"]
    post(f"{fork}/act", keys="a", seconds=1)

    deleted = create("trail")
    post(f"{deleted}/act", keys="w", seconds=1)
    orphan = post(f"{deleted}/fork", step=3)["id"]
    http.delete(f"/sessions/{deleted}")

    names = {"long": long, "parent": parent, "fork": fork, "orphan": orphan}
    facts = {"first": first, "undone": undone, "share": post(f"{parent}/share")["token"]}
    return names | {"photo": create("meadow")}, facts


def save_answers(http, sessions, folder):
    for name, session in sessions.items():
        view = http.get(f"/sessions/{session}")
        (folder / f"{name}.json").write_bytes(view.content)
        (folder / f"{name}.png").write_bytes(http.get(view.json()["frame_url"]).content)
        for file in ("video.mp4", "trajectory.txt"):
            (folder / f"{name}-{file}").write_bytes(http.get(f"/sessions/{session}/{file}").content)


def record(folder, with_redis):
    """Every process ends by `kill -9`, with its leases held and one act still queued."""
    processes = []

    def run(*command, **options):
        processes.append(subprocess.Popen(command, process_group=0, **options))

    def worldengine(*arguments):
        run(sys.executable, "-m", "worldengine_server", *arguments, f"--data={folder / 'data'}")

    (folder / "expected").mkdir()
    serve = ["serve", f"--port={PORT}", f"--api-key={KEY}"]
    http = httpx.Client(
        base_url=f"http://127.0.0.1:{PORT}", headers={"Authorization": f"Bearer {KEY}"}, timeout=300
    )
    try:
        if with_redis:
            (folder / "redis").mkdir()
            options = f"--bind 127.0.0.1 --port {REDIS_PORT} --dir {folder / 'redis'}".split()
            run("redis-server", *options, stdout=subprocess.DEVNULL)
            time.sleep(1)
            worldengine(*serve, f"--redis=redis://127.0.0.1:{REDIS_PORT}")
            worldengine("worker", f"--redis=redis://127.0.0.1:{REDIS_PORT}", *ENGINE)
        else:
            worldengine(*serve, *ENGINE)
        while True:
            with suppress(httpx.TransportError):
                if http.get("/readyz").is_success:
                    break
            time.sleep(0.2)

        sessions, facts = make_sessions(http)
        save_answers(http, sessions, folder / "expected")
        files = {"image": SAMPLES["trail"].image.read_bytes()}
        busy = http.post("/sessions", files=files).json()["id"]
        url, action = f"/sessions/{busy}/act", {"keys": "q", "seconds": 10}
        facts["unfinished"] = http.post(
            url, json=action, headers={"Prefer": "respond-async"}
        ).json()
        (folder / "expected" / "facts.json").write_text(json.dumps(facts | {"sessions": sessions}))
        if with_redis:
            os.killpg(processes[-1].pid, signal.SIGSTOP)
            redis.Redis("127.0.0.1", REDIS_PORT).save()
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


if __name__ == "__main__":
    for store in ("sqlite", "redis"):
        with TemporaryDirectory() as scratch:
            record(Path(scratch), store == "redis")
            archive = Path(__file__).with_name(f"{sys.argv[1]}-{store}")
            shutil.make_archive(str(archive), "xztar", scratch)
