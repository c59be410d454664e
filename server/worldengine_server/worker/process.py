"""A worker as a process: its signals and health port, and the supervisor of the embedded one."""

import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from typing import TYPE_CHECKING

from worldengine_server.logs import log_as_json
from worldengine_server.state.database import Database
from worldengine_server.worker.config import WorkerConfig

if TYPE_CHECKING:
    from worldengine_server.worker.loop import Worker

log = logging.getLogger(__name__)


def run_worker(config: WorkerConfig) -> None:
    """Work until told to stop, then end the process."""
    from worldengine_server.worker.loop import Worker

    log_as_json()
    # The commit threads need the interpreter for a moment at a time, many times a step.
    sys.setswitchinterval(0.001)
    worker = Worker(Database.open(config.redis, config.data), config)
    signal.signal(signal.SIGTERM, lambda *_: worker.drain())
    if parent := multiprocessing.parent_process():

        def outlive_nobody() -> None:
            parent.join()
            worker.drain()

        Thread(target=outlive_nobody, daemon=True).start()
    else:
        signal.signal(signal.SIGINT, lambda *_: worker.drain())
    if config.health:
        _answer_probes(worker, config.health)

    # A download or a commit that waits for the store must not hold up the exit.
    try:
        worker.run()
    except Exception:
        log.exception("The worker failed")
        os._exit(1)
    os._exit(0)


@contextmanager
def embedded_worker(config: WorkerConfig) -> Iterator[None]:
    """Keep a worker process running beside this one."""
    stopping = Event()

    def supervise() -> None:
        pause_s = 0.0
        while not stopping.wait(pause_s):
            started = time.monotonic()
            process = multiprocessing.get_context("spawn").Process(target=_embedded, args=(config,))
            process.start()
            while process.is_alive() and not stopping.wait(0.1):
                pass
            process.terminate()
            process.join(config.drain_s + 2)
            process.kill()
            if not stopping.is_set():
                log.error("The worker exited with %s; starting another", process.exitcode)
            pause_s = 0 if time.monotonic() - started > 30 else min(2 * pause_s + 0.1, 10)

    supervisor = Thread(target=supervise, name="supervisor")
    supervisor.start()
    try:
        yield
    finally:
        stopping.set()
        supervisor.join()


def _embedded(config: WorkerConfig) -> None:
    # Ctrl-C reaches both processes, and the API still needs its worker to finish its calls.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    run_worker(config)


def _answer_probes(worker: "Worker", address: tuple[str, int]) -> None:
    class Probe(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            statuses = {"/healthz": 200, "/readyz": 200 if worker.ready else 503}
            self.send_response_only(statuses.get(self.path, 404))
            self.end_headers()

    Thread(target=ThreadingHTTPServer(address, Probe).serve_forever, daemon=True).start()
