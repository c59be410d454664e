"""Each part of the pool fails in the middle of a step, and no frame shows it."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx

from tests.support.checkpoints import SIZE, tiny_weights
from tests.support.puppet import GATED_CAUSAL, GATED_CHUNK, GATED_PREVIEW, Gate
from tests.support.servers import checked, cluster, wait_until
from tests.support.viewers import watch

MODELS = GATED_PREVIEW, GATED_CHUNK, GATED_CAUSAL
ACTS = [("w", None), ("wd", "snow"), ("a", None), ("q", "dusk"), ("s", None), ("d", None)]
"""Two steps each, so Fast's anchor at step 7 falls inside one, and the faults between anchors."""


class Walk:
    """One session that takes `ACTS`, under the eyes of a viewer on another replica."""

    def __init__(self, server, spec, gates):
        self.server, self.spec, self.gates = server, spec, gates
        self.session = server.create(model=spec.name, prompt="lake", steps=2, memory=True)
        self.results, self.frames = [], []

    def act(self):
        keys, prompt = ACTS[len(self.results)]
        seconds = (max(self.spec.step_frames) + 1) / self.spec.fps
        response = self.server.http.post(
            f"/sessions/{self.session}/act",
            json={"keys": keys, "prompt": prompt, "seconds": seconds},
            headers={"Idempotency-Key": str(len(self.results))},
        )
        self.results.append(checked(response).json())
        self.frames.append(self.server.get(self.results[-1]["frame_url"]).content)

    @property
    def gate(self):
        """At the second step of the next act."""
        return Gate(self.gates / self.spec.name / str(2 * len(self.results) + 2))

    def record(self):
        video = self.server.get(f"/sessions/{self.session}/video.mp4").content
        return video, self.frames, [result["step"] for result in self.results]


def hold_mid_step(walks, threads):
    """Start the next act of every walk, and return once each is held with one step committed."""
    gates = [walk.gate.shut() for walk in walks]
    calls = [threads.submit(walk.act) for walk in walks]
    for walk, gate in zip(walks, gates, strict=True):
        gate.wait_reached()
        wait_until(lambda walk=walk: walk.server.session(walk.session)["step"] % 2)
    return gates, calls


def test_no_step_is_lost_or_doubled_and_the_frames_are_the_same(tmp_path):
    options = "--device=cpu", f"--weights={tiny_weights()}", "--size={}x{}".format(*SIZE)
    gates = tmp_path / "gates"
    env = {"XDG_CACHE_HOME": str(tmp_path), "TEST_GATES": str(gates)}
    with cluster(tmp_path) as pool, ThreadPoolExecutor(3) as threads, ExitStack() as stack:
        front, (server, first) = pool.api(), pool.ready(*options, models=MODELS, env=env)
        calm, walks = ([Walk(server, spec, gates) for spec in MODELS] for _ in range(2))
        second = pool.worker(*options, models=MODELS, env=env)
        for walk in calm * len(ACTS) + walks:
            walk.act()
        expected = [walk.record() for walk in calm]
        for walk in calm:
            server.http.delete(f"/sessions/{walk.session}")
        front.wait_listening().wait_workers(2 * len(MODELS))
        viewers = [stack.enter_context(watch(front, walk.session)) for walk in walks]

        def survive(name, fault):
            held, calls = hold_mid_step(walks, threads)
            started = time.monotonic()
            fault()
            for gate in held:
                gate.open()
            for walk, call, viewer in zip(walks, calls, viewers, strict=True):
                if isinstance(call.exception(), httpx.TransportError) and name == "API restart":
                    walk.act()
                else:
                    call.result()
                took = viewer.wait_for("step", id=walk.results[-1]["step_id"])["at"] - started
                print(f"{name}, {walk.spec.name}: resumed in {took:.1f} s, rebuild included")

        def restart(process):
            process.kill()
            process.start()

        survive("SIGSTOP", lambda: first.signal(signal.SIGSTOP))
        # It wakes up in mid-step, with a lease that it has lost.
        first.signal(signal.SIGCONT)
        front.wait_workers(2 * len(MODELS))
        survive("kill -9", second.kill)
        survive("Redis restart", lambda: restart(pool.redis))
        survive("API restart", lambda: (restart(server), server.wait_listening()))

        for walk in walks:
            walk.act()
        assert [walk.record() for walk in walks] == expected
        for viewer in viewers:
            viewer.wait_for("step", step=12)
            viewer.assert_unbroken()
            assert [step["step"] for step in viewer.of("step")] == list(range(3, 13))
