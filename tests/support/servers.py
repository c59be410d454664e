"""`worldengine serve` and `worldengine worker` as real processes on loopback.

with serve(tmp_path, "--size", "160x96", models=[PUPPET], key="secret") as server:
    session = server.create()
    server.act(session, keys="w")
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.redis import PATIENCE_S, RedisServer, free_port, wait_until
from worldengine.family import ModelSpec
from worldengine.samples import SAMPLES

ROOT = Path(__file__).parents[2]
SITE = ROOT / "tests" / "support" / "site"
PHOTO = SAMPLES["trail"].image

_numbers = count()


class Process:
    """One `worldengine` command. `models` are names, folders, or specs in `family.FAMILY`.

    `prefix` is a command that runs it.
    """

    def __init__(self, folder, *arguments, models=(), env=None, data=None, prefix=()):
        folder.mkdir(parents=True, exist_ok=True)
        names = [model.name if isinstance(model, ModelSpec) else model for model in models]
        self.log = folder / f"{arguments[0]}-{next(_numbers)}.log"
        self._command = [*prefix, sys.executable, "-m", "worldengine_server", *map(str, arguments)]
        self._command += [
            f"--data={data or folder / 'data'}",
            *(f"--model={name}" for name in names),
        ]
        self._env = {
            "WORLDENGINE_DEPTH_MODEL": "layout",
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(SITE), *sys.path]),
            **(env or {}),
        }
        self.start()

    @property
    def pid(self):
        return self.process.pid

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, cwd=ROOT, env=self._env, stdout=log, stderr=log, process_group=0
            )

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        """`kill -9`, of an embedded worker too."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE_S)

    def records(self):
        """The JSON lines of the log."""
        lines = self.log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith('{"time"')]

    def check_running(self):
        assert self.process.poll() is None, self.log.read_text()


class Server(Process):
    def __init__(self, folder, *arguments, key=None, **options):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.data = folder / "data"
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=self.headers, timeout=PATIENCE_S, trust_env=False
        )
        keys = ["--api-key", key] if key else []
        super().__init__(folder, "serve", "--port", self.port, *keys, *arguments, **options)

    @property
    def worker_pid(self):
        """Of the embedded worker."""
        return [record["pid"] for record in self.records() if "pid" in record][-1]

    def wait_listening(self):
        wait_until(lambda: self._status("/healthz") == 200, "the server")
        return self

    def wait_ready(self):
        """Until no model is still loading."""
        self.wait_listening()

        def settled():
            states = [model["state"] for model in self.http.get("/models").json()["models"]]
            return states and "loading" not in states

        wait_until(settled, "the models", 3 * PATIENCE_S)
        return self

    def wait_workers(self, count):
        """Each of a worker's ready models counts once."""
        wait_until(lambda: self.metric("worldengine_workers", state="ready") == count, "workers")

    def wait_unready(self, storage, fault, words):
        """Until `/readyz`, the metrics and the log all name a fault of the storage."""
        wait_until(lambda: self.metric("worldengine_storage_fault", storage=storage, fault=fault))
        unready = self.http.get("/readyz")
        assert (unready.status_code, words in unready.text) == (503, True), unready.text
        assert any(record.get("storage") == storage for record in self.records())

    def create(self, photo=PHOTO, depth=None, **fields):
        """Start a session and return its id."""
        files = {"image": Path(photo).read_bytes()} | ({"depth": depth} if depth else {})
        return checked(self.http.post("/sessions", files=files, data=fields)).json()["id"]

    def act(self, session, **action):
        return checked(self.http.post(f"/sessions/{session}/act", json=action)).json()

    def begin(self, session, **action):
        """Start an act without waiting, and return the URL to poll."""
        headers = {"Prefer": "respond-async"}
        response = self.http.post(f"/sessions/{session}/act", json=action, headers=headers)
        return checked(response).headers["Location"]

    def finish(self, url):
        """The response that a begun act ends with."""
        return self.http.get(url, headers={"Prefer": f"wait={PATIENCE_S}"})

    def post(self, url, **body):
        return checked(self.http.post(url, json=body or None)).json()

    def frame(self, session):
        """The current frame's PNG."""
        return self.get(self.session(session)["frame_url"]).content

    def metric(self, name, **labels):
        """The sum of the matching samples."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def get(self, url):
        return checked(self.http.get(url))

    def session(self, session):
        return self.get(f"/sessions/{session}").json()

    def _status(self, url):
        self.check_running()
        with suppress(httpx.TransportError):
            return self.http.get(url).status_code


def checked(response):
    assert response.is_success, f"{response.status_code}: {response.text}"
    return response


def problem(response):
    """The status and the code of an error."""
    assert response.headers["Content-Type"] == "application/problem+json", response.text
    return response.status_code, response.json()["code"]


@contextmanager
def serve(folder, *arguments, ready=True, **options):
    """A server with its own worker and SQLite. `models`, `env` and `key` are the keywords."""
    server = Server(Path(folder), *arguments, **options)
    try:
        yield server.wait_ready() if ready else server.wait_listening()
    finally:
        server.http.close()
        server.kill()


class Cluster:
    """A Redis, to which a test adds API replicas and workers."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.redis = stack.enter_context(RedisServer(folder / "redis"))

    def api(self, *arguments, **options):
        server = Server(self.folder, "--redis", self.redis.url, *arguments, **options)
        self._stack.callback(server.kill)
        self._stack.callback(server.http.close)
        return server

    def ready(self, *arguments, workers=1, api=(), **options):
        """A replica and its warmed workers, which take `arguments` and `options`."""
        server, started = (
            self.api(*api),
            [self.worker(*arguments, **options) for _ in range(workers)],
        )
        server.wait_ready()
        server.wait_workers(workers * max(len(options.get("models", ())), 1))
        return server, *started

    def worker(self, *arguments, **options):
        worker = Process(self.folder, "worker", "--redis", self.redis.url, *arguments, **options)
        self._stack.callback(worker.kill)
        return worker


@contextmanager
def cluster(folder):
    with ExitStack() as stack:
        yield Cluster(Path(folder), stack)
