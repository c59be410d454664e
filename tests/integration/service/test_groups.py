"""A machine's workers: one for each GPU or group, and started again when a member is lost."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.support.checkpoints import SIZE, tiny_weights
from tests.support.groups import followers_of, gone
from tests.support.puppet import GATED_CAUSAL, GATED_CHUNK, PUPPET, Gate
from tests.support.redis import free_port
from tests.support.servers import Server, cluster, wait_until
from tests.support.viewers import watch

pytestmark = pytest.mark.soak


class TwoGpuServer(Server):
    def start(self):
        self._command[1:3] = [
            "-c",
            "from worldengine.runtime import probe\n"
            "probe.describe = dict.fromkeys((0, 1), probe.Card(85e9, 9, 13)).get\n"
            "probe.torch_cuda = lambda: 13\n"
            "from worldengine_server.cli import main\n"
            "main()",
        ]
        super().start()


def test_serve_runs_a_worker_on_each_gpu_and_ends_them_all(tmp_path):
    server = TwoGpuServer(tmp_path, models=[PUPPET])
    try:
        server.wait_ready().wait_workers(2)
        gates = [Gate(tmp_path / name).shut() for name in "ab"]
        acts, pids = [], set()
        for gate in gates:
            acts.append(server.begin(server.create(), keys="w", prompt=gate.prompt))
            pids.add(gate.wait_reached())
        for gate, act in zip(gates, acts, strict=True):
            gate.open()
            assert server.finish(act).is_success
        first, second = map(psutil.Process, pids)
        server.stop()
        assert gone(first)
        assert gone(second)
    finally:
        server.http.close()
        server.kill()


def test_a_lost_member_restarts_the_group_and_no_step_is_lost_or_doubled(tmp_path):
    models, port = (GATED_CHUNK, GATED_CAUSAL), free_port()
    options = [f"--weights={tiny_weights()}", "--size={}x{}".format(*SIZE), "--device=cpu"]
    options += ["--parallel=2", f"--health-port={port}"]
    (temporary := tmp_path / "tmp").mkdir()
    env = {"TEST_GATES": str(tmp_path), "TMPDIR": str(temporary)}
    with cluster(tmp_path) as pool, ThreadPoolExecutor(2) as threads, ExitStack() as stack:
        server, worker = pool.ready(*options, models=models, env=env)

        def start():
            return [server.create(model=spec.name, steps=2, memory=True) for spec in models]

        def act(session, spec):
            """One step."""
            server.act(session, keys="wd", seconds=min(spec.step_frames) / spec.fps)

        calm = start()
        for _ in range(4):
            list(map(act, calm, models))
        sessions = start()
        viewers = [stack.enter_context(watch(server, session)) for session in sessions]
        list(map(act, sessions, models))

        members = []
        for step, fault in enumerate([signal.SIGKILL, signal.SIGSTOP], 2):
            (follower,) = followers_of(worker.pid)
            members += [follower, follower.parent()]
            gates = [Gate(tmp_path / spec.name / str(step)).shut() for spec in models]
            acts = threads.map(act, sessions, models)
            for gate in gates:
                gate.wait_reached()
            follower.send_signal(fault)
            for gate in gates:
                gate.open()
            list(acts)
            assert all(map(gone, members))

        list(map(act, sessions, models))
        for session, expected, viewer in zip(sessions, calm, viewers, strict=True):
            assert server.frame(session) == server.frame(expected)
            viewer.wait_for("step", step=4)
            viewer.assert_unbroken()
            assert [step["step"] for step in viewer.of("step")] == [1, 2, 3, 4]
        causes = [r["message"] for r in worker.records() if "is lost" in r["message"]]
        assert ["has ended" in causes[0], "stopped" in causes[1], len(causes)] == [True, True, 2]
        assert httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).status_code == 200

        left = psutil.Process(worker.pid).children(recursive=True)
        assert worker.stop() == 0
        wait_until(lambda: all(map(gone, left)), "the processes' end")
        assert not [*temporary.glob("worldengine-group-*")]
