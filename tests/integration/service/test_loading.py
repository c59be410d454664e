"""A worker's first start: what it calls ready answers, and what the hub stopped is tried again."""

import httpx

from tests.support.depth_networks import write_depth_anything
from tests.support.hub import Hub
from tests.support.loaders import COMPILING, DOWNLOADED, LARGE
from tests.support.redis import free_port
from tests.support.servers import cluster, serve, wait_until


def models_of(server):
    return {model["name"]: model for model in server.get("/models").json()["models"]}


def test_a_ready_model_answers_while_another_compiles_and_is_warmed_where_it_steps(tmp_path):
    gate, network = tmp_path / "gate", write_depth_anything(tmp_path / "depth")
    options = "--size=96x64", "--device=cpu", f"--depth-model={network}"
    models = [LARGE, COMPILING, "preview"]
    with serve(tmp_path, *options, models=models, env={"GATE": str(gate)}, ready=False) as server:
        wait_until(lambda: models_of(server).get("compiling", {}).get("progress"), "compiling", 120)
        wait_until(lambda: models_of(server)["compiling"]["progress"]["total"] == 4)
        states = {name: model["state"] for name, model in models_of(server).items()}
        assert states == {"large": "loading", "compiling": "loading", "preview": "ready"}
        session = server.create(model="preview")
        assert server.session(session)["depth_source"] == "depth-anything"
        server.act(session, keys="w")

        gate.touch()
        server.wait_ready()
        (warm_up,) = gate.with_suffix(".threads").read_text().split()
        assert models_of(server)["large"]["realtime"] is None
        server.act(server.create(model="large"), keys="w")
        assert gate.with_suffix(".threads").read_text().split() == [warm_up, warm_up]


def test_a_model_that_the_hub_failed_is_loaded_once_the_hub_is_back(tmp_path):
    weights, port = tmp_path / "hub" / "tests" / "stand-in" / "weights", free_port()
    weights.parent.mkdir(parents=True)
    weights.write_bytes(b"weights")

    def probe():
        return httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).status_code

    with Hub(tmp_path / "hub") as hub, cluster(tmp_path) as pool:
        hub.status, server = 503, pool.api()
        options, env = ("--size=96x64", f"--health-port={port}"), hub.environment(tmp_path / "home")
        pool.worker(*options, models=[DOWNLOADED, "preview"], env=env)
        server.wait_ready()
        error = wait_until(lambda: models_of(server)["downloaded"]["error"], "the failure")
        assert "The worker keeps trying" in error
        assert probe() == 503

        hub.status = None
        wait_until(lambda: probe() == 200, "every model")
        server.act(server.create(model="downloaded"), keys="w")
        assert models_of(server)["downloaded"]["error"] is None
