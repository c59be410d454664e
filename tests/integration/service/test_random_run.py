"""A seeded mix of calls and faults, checked against a model of the service.

The model is a list of steps for each session. `puppet` draws a digest of its whole past into each
frame, so the model can say what every acknowledged step must look like.
"""

import io
import json
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from hashlib import sha256

import httpx
import numpy as np
import pytest
from PIL import Image

from tests.support.puppet import PUPPET
from tests.support.servers import PHOTO, SITE, Process, cluster, serve, wait_until
from worldengine.io.video import read_mp4
from worldengine_server.state.database import Database
from worldengine_server.state.records import SESSIONS, SNAPSHOTS
from worldengine_server.stores.base import WriteBatch

pytestmark = pytest.mark.soak

SEED = int(os.environ.get("WORLDENGINE_TEST_SEED", "1"))
MOVES = 300
KEYS = "ann", "bob", "cat"
MOST_SESSIONS, MOST_STEPS = 8, 150
PATIENCE_S = 40
WORKER = "--idle-seconds=0.5"


@dataclass(frozen=True)
class Step:
    id: str
    act: str | None
    pose: np.ndarray
    past: bytes


@dataclass(frozen=True)
class Walk:
    key: str
    steps: tuple[Step, ...]
    made: int = 0


class Run:
    def __init__(self, folder, server, workers=(), redis=None):
        self.folder, self.server, self.workers, self.redis = folder, server, workers, redis
        self.db = Database.open(redis and redis.url, str(server.data))
        self.random = random.Random(SEED)
        self.walks, self.deleted = {}, {}
        self.backups = []
        self.counts = Counter()

    def play(self):
        weights = {
            self.create: 4,
            self.act: 24,
            self.act_through_a_kill: 3,
            self.undo: 8,
            self.fork: 6,
            self.delete: 5,
            self.damage: 12,
            self.rewrite_records: 3,
            self.back_up: 2,
            self.restore: 2,
            self.take_redis_back: 1 if self.redis else 0,
        }
        for _ in range(MOVES):
            (move,) = self.random.choices(list(weights), list(weights.values()))
            if not self.walks:
                self.create(None)
            session = self.random.choice(list(self.walks))
            move(session)
            self.counts[move.__name__] += 1
            self.check(session)
            if self.walks:
                self.check(self.random.choice(list(self.walks)))
        self.check_all()
        for session in list(self.walks):
            self.delete(session)
        wait_until(lambda: not list(self.server.data.glob("blobs/*/*")), "the blobs to go")

    def call(self, key, method, url, expected=200, **options):
        """As a client should: the same request again for as long as the service is away."""
        headers = {"Authorization": f"Bearer {key}", **options.pop("headers", {})}
        deadline = time.monotonic() + PATIENCE_S
        while True:
            with suppress(httpx.ConnectError, httpx.RemoteProtocolError, httpx.ReadError):
                response = self.server.http.request(
                    method, url, headers=headers, timeout=PATIENCE_S, **options
                )
                if response.status_code != 503:
                    assert response.status_code == expected, f"{method} {url}: {response.text}"
                    return response
            assert time.monotonic() < deadline, f"{method} {url} never came back"
            time.sleep(0.1)

    def retry_key(self):
        return {"Idempotency-Key": f"{self.random.getrandbits(64):x}"}

    def create(self, _):
        if len(self.walks) < MOST_SESSIONS:
            key, seed = self.random.choice(KEYS), self.random.randrange(1000)
            form = {"files": {"image": PHOTO.read_bytes()}, "data": {"seed": seed}}
            view = self.call(key, "POST", "/sessions", 201, headers=self.retry_key(), **form).json()
            past = sha256(pixels(self.call(key, "GET", view["frame_url"]))).digest() + b"%d" % seed
            self.walks[view["id"]] = Walk(key, (Step(view["step_id"], None, np.eye(4), past),))

    def act(self, session, meanwhile=None):
        walk, count = self.walks[session], self.random.choice([1, 1, 2, 5, 9])
        if walk.made > MOST_STEPS:  # past this, an early step may rightly be out of reach
            return self.delete(session)
        action = {"keys": self.random.choice("wasdqe"), "seconds": count / 4, "prompt": ""}
        url, headers = f"/sessions/{session}/act", self.retry_key()
        if meanwhile:
            action["prompt"], patient = "sleep 0.02", headers | {"Prefer": "respond-async"}
            self.call(walk.key, "POST", url, 202, json=action, headers=patient)
            time.sleep(self.random.uniform(0, 0.03 * count))
            meanwhile()
        result = self.call(walk.key, "POST", url, json=action, headers=headers).json()
        assert len(result["steps"]) == count
        steps, poses = list(walk.steps), np.reshape(result["poses"], (count, 4, 4, 4))
        for made, path in zip(result["steps"], poses, strict=True):
            past = sha256(steps[-1].past + steps[-1].pose.tobytes() + path.tobytes()).digest()
            steps.append(Step(made["id"], result["id"], path[-1], past))
        self.walks[session] = Walk(walk.key, tuple(steps), walk.made + count)
        self.counts["steps"] += count
        return None

    def act_through_a_kill(self, session):
        victim = self.random.choice([self.server, self.redis, *self.workers])

        def kill():
            if victim:
                victim.kill()
                victim.start()
            else:
                os.kill(self.server.wait_ready().worker_pid, signal.SIGKILL)

        self.act(session, kill)

    def undo(self, session):
        walk, url = self.walks[session], f"/sessions/{session}/undo"
        last = walk.steps[-1].act
        self.call(walk.key, "POST", url, 200 if last else 409, headers=self.retry_key())
        if last:
            self.walks[session] = replace(walk, steps=tuple(s for s in walk.steps if s.act != last))

    def fork(self, session):
        if len(self.walks) < MOST_SESSIONS:
            walk = self.walks[session]
            at = self.random.randrange(len(walk.steps))
            url = f"/sessions/{session}/fork?step={at}"
            fork = self.call(walk.key, "POST", url, 201, headers=self.retry_key()).json()["id"]
            self.walks[fork] = replace(walk, steps=walk.steps[: at + 1])

    def delete(self, session):
        self.deleted[session] = self.walks.pop(session)
        self.call(self.deleted[session].key, "DELETE", f"/sessions/{session}", 204)

    def damage(self, session):
        """Any of its files but the photo, and of an archive only the first copy."""
        blobs, manifests = self.server.data / "blobs", self.db.all(SNAPSHOTS.of(session)).values()
        photo = next(found.files["view"] for found in manifests if found.number == 0)
        newest = max(manifests, key=lambda found: found.taken)
        parts = [blobs / session / file for file in newest.files.values() if file != photo]
        step = self.random.choice(self.walks[session].steps)
        choices = [*parts, *blobs.glob(f"*/step-{step.id}"), *blobs.glob(f"*-{session}/*-a")]
        # Each file draws from its own generator, so that later moves do not depend on how many.
        draw = random.Random(self.random.random())
        for path in (path for path in choices if draw.random() < 0.6):
            with suppress(FileNotFoundError):
                data = path.read_bytes()
                cut = draw.randrange(len(data) + 1)
                path.unlink()
                if kept := draw.choice([None, data[:cut], data[:cut] + b"?" + data[cut + 1 :]]):
                    path.write_bytes(kept)
                self.counts["files damaged"] += 1
        time.sleep(0.8 * (draw.random() < 0.5))  # so that the worker lets go, and must read them

    def rewrite_records(self, session):
        """As a release with another field would have written them."""
        for table in ("sessions", "heads"):
            (stored,) = self.db.store.get(table, [session])
            other = json.dumps(json.loads(stored) | {"other": 1}).encode()
            self.db.store.apply(WriteBatch([(table, session, stored)], [(table, session, other)]))

    def command(self, *arguments):
        store = [f"--redis={self.redis.url}"] if self.redis else []
        command = Process(self.folder, *arguments, *store)
        command.process.wait()
        assert "sessions whole" in command.log.read_text(), command.log.read_text()

    def back_up(self, _):
        self.backups.append((self.folder / f"backup-{len(self.backups)}", dict(self.walks)))
        self.command("backup", self.backups[-1][0])

    def restore(self, _):
        if self.backups:
            folder, walks = self.random.choice(self.backups[-2:])
            self.command("restore", folder)
            for session, walk in walks.items():
                now = self.walks.get(session) or self.deleted.pop(session)
                self.walks[session] = replace(walk, made=now.made)
            self.check_all()

    def take_redis_back(self, session):
        if self.walks[session].made <= MOST_STEPS:
            old, walk = self.folder / "old-redis", self.walks[session]
            shutil.copytree(self.redis.folder, old)
            time.sleep(0.8)  # so that the worker lets go, and claims the session anew
            self.act(session)
            self.redis.kill()
            shutil.rmtree(self.redis.folder)
            old.rename(self.redis.folder)
            self.redis.start()
            self.walks[session] = walk
            self.act(session)

    def check(self, session):
        url = f"/sessions/{session}"
        if session in self.deleted:
            self.call(self.deleted[session].key, "GET", url, 404)
            return
        key, steps = self.walks[session].key, self.walks[session].steps
        self.call(KEYS[KEYS.index(key) - 1], "GET", url, 404)
        view = self.call(key, "GET", url).json()
        assert (view["step"], view["step_id"]) == (len(steps) - 1, steps[-1].id)
        if len(steps) > 1:
            frame = pixels(self.call(key, "GET", view["frame_url"]))
            assert frame[0, :32, 0].tobytes() == steps[-1].past
            video = read_mp4(self.call(key, "GET", f"{url}/video.mp4").content)
            colours = np.frombuffer(b"".join(step.past[:12] for step in steps[1:]), np.uint8)
            assert len(video) == 4 * (len(steps) - 1)
            assert np.abs(video[:, 32:].mean((1, 2)).ravel() - colours).max() < 12
        self.counts["checks"] += 1

    def check_all(self):
        for key in KEYS:
            listed = {view["id"] for view in self.call(key, "GET", "/sessions").json()["sessions"]}
            assert listed == {session for session, walk in self.walks.items() if walk.key == key}
        assert self.db.keys(SESSIONS) == self.walks.keys()
        for session in (*self.walks, *self.deleted):
            self.check(session)


def pixels(response):
    return np.asarray(Image.open(io.BytesIO(response.content)))


@contextmanager
def running(folder, store, env=None):
    others = [f"--api-key={key}" for key in KEYS[1:]]
    if store == "sqlite":
        with serve(folder, WORKER, *others, key=KEYS[0], models=[PUPPET]) as server:
            yield Run(folder, server)
    else:
        with cluster(folder) as pool:
            server = pool.api(*others, key=KEYS[0], env=env)
            workers = [pool.worker(WORKER, models=[PUPPET], env=env) for _ in range(2)]
            yield Run(folder, server.wait_ready(), workers, pool.redis)


@pytest.mark.parametrize("store", ["redis", "sqlite"])
def test_every_acknowledged_step_survives(tmp_path, store):
    with running(tmp_path, store) as run:
        run.play()
    print(f"\n{store}, seed {SEED}: {dict(run.counts)}")


PLANTED = {
    "records compared as bytes": "database.Table.normalise = lambda table, stored: stored",
    "video not checked": "videos.checked = lambda step, blob: blob",
    "snapshots not checked": "snapshots.is_whole = lambda file, data: True",
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_fails_the_run(tmp_path, fault):
    imports = "from worldengine_server.state import database, snapshots, videos"
    (tmp_path / "sitecustomize.py").write_text(f"{imports}\n{PLANTED[fault]}\n")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(SITE), *sys.path])}
    with (
        running(tmp_path, "redis", env) as run,
        pytest.raises((AssertionError, httpx.ReadTimeout, ValueError)) as caught,
    ):
        run.play()
    print(f"\n{fault}: after {dict(run.counts)}: {caught.exconly()[:200]}")
    assert run.counts["damage"] or run.counts["rewrite_records"] or run.counts["files damaged"]
