"""A machine's workers: a process for each GPU or group, started again whenever it ends."""

import logging
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_bool
from dataclasses import replace
from threading import Event, Thread

from worldengine.runtime.parallel.devices import worker_devices
from worldengine.settings import Options
from worldengine_server.logs import log_as_json
from worldengine_server.worker.config import WorkerConfig
from worldengine_server.worker.process import answer_probes, run_worker

log = logging.getLogger(__name__)

_SPAWN = multiprocessing.get_context("spawn")


def run_workers(config: WorkerConfig) -> None:
    """Work until told to stop. A lone worker on one device is this process itself."""
    first, *others = _by_device(config)
    if not others and Options(**config.engine).parallel == 1:
        return run_worker(first)
    log_as_json()
    told_to_stop = Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: told_to_stop.set())
    with supervised_workers(config) as ready:
        if config.health:
            answer_probes(ready, config.health)
        while not told_to_stop.is_set():
            time.sleep(0.1)
    return None


@contextmanager
def supervised_workers(config: WorkerConfig) -> Iterator[Callable[[], bool]]:
    """Keep the workers running beside this process. Gives a test of whether any is ready."""
    configs, stopping = _by_device(replace(config, health=None)), Event()
    flags = [_SPAWN.RawValue(c_bool) for _ in configs]
    supervisors = [
        Thread(target=_supervise, args=(one, flag, stopping), name="supervisor")
        for one, flag in zip(configs, flags, strict=True)
    ]
    for supervisor in supervisors:
        supervisor.start()
    try:
        yield lambda: any(flag.value for flag in flags)
    finally:
        stopping.set()
        for supervisor in supervisors:
            supervisor.join()


def _by_device(config: WorkerConfig) -> list[WorkerConfig]:
    devices = worker_devices(Options(**config.engine))
    return [replace(config, engine=config.engine | {"device": device}) for device in devices]


def _supervise(config: WorkerConfig, ready: c_bool, stopping: Event) -> None:
    pause_s = 0.0
    while not stopping.wait(pause_s):
        started = time.monotonic()
        process = _SPAWN.Process(target=_supervised, args=(config, ready))
        process.start()
        while process.is_alive() and not stopping.wait(0.1):
            pass
        process.terminate()
        process.join(config.drain_s + 2)
        process.kill()
        ready.value = False
        if not stopping.is_set():
            where = {"device": config.engine["device"]}
            log.error("The worker exited with %s; starting another", process.exitcode, extra=where)
        pause_s = 0 if time.monotonic() - started > 30 else min(2 * pause_s + 0.1, 10)


def _supervised(config: WorkerConfig, ready: c_bool) -> None:
    # Ctrl-C reaches all processes, and the API still needs its workers to finish its calls.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    run_worker(config, ready)
