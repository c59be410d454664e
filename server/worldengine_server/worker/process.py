"""A worker as a process: its signals and its health port."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from ctypes import c_bool
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from worldengine_server.logs import log_as_json
from worldengine_server.state.database import Database
from worldengine_server.worker.config import WorkerConfig

log = logging.getLogger(__name__)


def run_worker(config: WorkerConfig, ready: c_bool | None = None) -> None:
    """Work until told to stop, then end the process. A supervisor gives a flag to keep current."""
    from worldengine_server.worker.loop import Worker

    log_as_json()
    # The commit threads need the interpreter for a moment at a time, many times a step.
    sys.setswitchinterval(0.001)
    worker = Worker(Database.open(config.redis, config.data), config)
    signal.signal(signal.SIGTERM, lambda *_: worker.drain())
    if ready is not None and (parent := multiprocessing.parent_process()):

        def report_while_supervised() -> None:
            while parent.is_alive():
                ready.value = worker.ready
                parent.join(0.2)
            worker.drain()

        Thread(target=report_while_supervised, daemon=True).start()
    else:
        signal.signal(signal.SIGINT, lambda *_: worker.drain())
    if config.health:
        answer_probes(lambda: worker.ready, config.health)

    # A download or a commit that waits for the store must not hold up the exit.
    try:
        with worker.models.engine:
            worker.run()
    except Exception:
        log.exception("The worker failed")
        os._exit(1)
    os._exit(0)


def answer_probes(ready: Callable[[], bool], address: tuple[str, int]) -> None:
    class Probe(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            statuses = {"/healthz": 200, "/readyz": 200 if ready() else 503}
            self.send_response_only(statuses.get(self.path, 404))
            self.end_headers()

    Thread(target=ThreadingHTTPServer(address, Probe).serve_forever, daemon=True).start()
