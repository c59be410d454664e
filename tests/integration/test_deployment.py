"""The commands and environment that the deployment files give, run as local processes.

Only what a container would provide is replaced: host names, ports and volume paths.
"""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.redis import free_port, wait_until
from worldengine.samples import SAMPLES

ROOT = Path(__file__).parents[2]
PASSWORD = "a1b2c3"
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
IMAGE_ENV = dict(pair.split("=") for pair in re.search(r"^ENV (.*)", DOCKERFILE, re.M)[1].split())
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.M)[1])
HEALTHCHECK = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)", DOCKERFILE, re.M)[1])


def compose():
    text = (ROOT / "docker-compose.yml").read_text()
    services = yaml.safe_load(re.sub(r"\$\{REDIS_PASSWORD[^}]*\}", PASSWORD, text))["services"]
    assert "ports" not in services["redis"]
    assert services["gpu"]["environment"] == services["cpu"]["environment"]
    return [
        (services[name]["command"], {k: v for k, v in services[name]["environment"].items() if v})
        for name in ("redis", "api", "cpu")
    ]


def kubernetes():
    def container(name):
        text = re.sub(
            r"\$\(REDIS\w+\)", PASSWORD, (ROOT / f"deploy/kubernetes/{name}.yml").read_text()
        )
        (first,) = next(yaml.safe_load_all(text))["spec"]["template"]["spec"]["containers"]
        return first["args"], {e["name"]: e["value"] for e in first["env"] if "value" in e}

    return [container(name) for name in ("redis", "api", "worker")]


class Node:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.redis_port = folder, stack, free_port()

    def start(self, name, command, env):
        """Gives the process's environment."""
        local = {}
        port = str(free_port())
        for key, value in (IMAGE_ENV | env).items():
            value = re.sub("^/", f"{self.folder}/", value).replace("8000", port)
            local[key] = value.replace("@redis:6379", f"@127.0.0.1:{self.redis_port}")
        local = os.environ | local | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        log = self.stack.enter_context((self.folder / f"{name}.log").open("w"))
        process = subprocess.Popen(command, cwd=self.folder, env=local, stdout=log, stderr=log)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process, local


def test_compose_passes_on_all_of_env_and_all_gpus_and_shares_no_tag():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    for name in ("api", "gpu", "cpu"):
        assert [file["path"] for file in services[name]["env_file"]] == [".env"]
        assert "image" not in services[name]
    (gpus,) = services["gpu"]["deploy"]["resources"]["reservations"]["devices"]
    assert gpus["count"] == "all"


def test_a_rollout_needs_no_spare_gpu_and_waits_for_a_first_start():
    spec = next(yaml.safe_load_all((ROOT / "deploy/kubernetes/worker.yml").read_text()))["spec"]
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    probe = spec["template"]["spec"]["containers"][0]["startupProbe"]
    assert spec["progressDeadlineSeconds"] > probe["periodSeconds"] * probe["failureThreshold"]


def healthy(env):
    return subprocess.run(HEALTHCHECK, env=env, capture_output=True).returncode == 0


@pytest.mark.parametrize("files", [compose, kubernetes])
def test_the_deployment_serves_a_walk(files, tmp_path):
    (redis_command, _), (api_command, api_env), (worker_command, worker_env) = files()
    with ExitStack() as stack:
        node = Node(tmp_path, stack)
        node.start(
            "redis", [*redis_command, "--bind", "127.0.0.1", "--port", str(node.redis_port)], {}
        )
        wait_until(lambda: "Ready to accept" in (tmp_path / "redis.log").read_text(), "Redis")
        _, api = node.start("api", ENTRYPOINT + api_command, api_env)
        key = wait_until(
            lambda: re.search(r"API key: (\S+)\n", (tmp_path / "api.log").read_text())
        )[1]
        url = f"http://127.0.0.1:{api['WORLDENGINE_PORT']}"
        http = stack.enter_context(httpx.Client(base_url=url, timeout=60))
        assert http.get("/healthz").is_success
        assert not healthy(api)

        cpu = {"WORLDENGINE_DEVICE": "cpu"}
        worker, worker_env = node.start("worker", ENTRYPOINT + worker_command, worker_env | cpu)
        wait_until(lambda: healthy(worker_env) and healthy(api), "the health checks")
        photo = {"image": SAMPLES["trail"].image.read_bytes()}
        assert http.post("/sessions", files=photo).status_code == 401
        http.headers["Authorization"] = f"Bearer {key}"
        session = http.post("/sessions", files=photo).json()["id"]
        assert http.post(f"/sessions/{session}/act", json={"keys": "w"}).json()["step"] == 1

        watched = (ROOT / "deploy/alerts.yml").read_text()
        watched += (ROOT / "deploy/kubernetes/worker.yml").read_text()
        offered = set(re.findall(r"^worldengine_\w+", http.get("/metrics").text, re.M))
        assert set(re.findall(r"worldengine_\w+", watched)) <= offered

        worker.terminate()
        assert worker.wait(30) == 0
    assert all(PASSWORD not in (tmp_path / f"{name}.log").read_text() for name in ("api", "worker"))
