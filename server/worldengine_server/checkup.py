"""What `worldengine doctor` checks. Each check says what it found, or raises with the remedy."""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub.constants import HF_HUB_CACHE
from redis import Redis, ResponseError

from worldengine.engine import Engine
from worldengine.errors import WorldEngineError
from worldengine.io.video import encode_segment, join, read_mp4, write_mp4
from worldengine.runtime.hub import find
from worldengine.runtime.probe import choose_device, missing_compiler, missing_gpu
from worldengine.runtime.tuning import all_remembered
from worldengine.samples import SAMPLES
from worldengine_server.stores import open_store
from worldengine_server.stores.blobs import Blobs

_GB = 1e9
_DATA_GB, _WEIGHTS_GB = 2, 30


class Finding(WorldEngineError):
    pass


def checks(
    engine: Engine, redis_url: str | None, data: str, samples: Path | None
) -> Iterator[tuple[str, Callable[[], str]]]:
    specs, options = list(engine.specs.values()), engine.runtime.options
    gpu_gb = engine.runtime.needs.least_gb
    yield "GPU", partial(_gpu, engine, gpu_gb)
    yield "memory", partial(_memory, max(spec.host_gb for spec in specs))
    yield "data disk", partial(_data, data)
    if any(spec.files(options) for spec in specs):
        yield "weights disk", partial(_room_for_weights, engine)
    yield "compiler", partial(_compiler, gpu_gb > 0 and not options.eager)
    yield "codec", _codec
    yield "Redis", partial(_redis, redis_url, data)
    if samples:
        for name in engine.specs:
            yield name, partial(_model, engine, name, samples / f"sample-{name}.mp4")
    elif gpu_gb:
        yield "tuning", partial(_tunings, options.cache)


def _gpu(engine: Engine, needed_gb: float) -> str:
    device = engine.runtime.options.device
    if reason := missing_gpu(device, needed_gb):
        if needed_gb and device != "cpu":
            raise Finding(f"{reason}. Leave out --model to serve what this machine can run.")
        return f"{reason}; serving {', '.join(engine.specs)}"
    import torch

    device = choose_device(device)
    free, total = torch.cuda.mem_get_info(device)
    return f"{torch.cuda.get_device_name(device)}, {free / _GB:.0f} of {total / _GB:.0f} GB free"


def _memory(needed_gb: float) -> str:
    total_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / _GB
    if total_gb < needed_gb:
        raise Finding(f"{total_gb:.0f} GB is too little; these models need {needed_gb:g} GB.")
    return f"{total_gb:.0f} GB"


def _data(data: str) -> str:
    blobs, folder = Blobs(data), f"doctor-{os.getpid()}"
    blobs.put(f"{folder}/probe", b"probe")
    blobs.clear(folder)
    return _room(blobs.folder, _DATA_GB) if blobs.folder else "the bucket is writable"


def _room_for_weights(engine: Engine) -> str:
    runtime = engine.runtime
    absent = {
        files.title
        for spec in engine.specs.values()
        for files in spec.files(runtime.options)
        if not find(files, runtime, spec.folder)
    }
    if not absent:
        return "the weights are here"
    if runtime.options.weights:
        raise Finding(f"{runtime.options.weights} lacks {', '.join(sorted(absent))}.")
    return f"{_room(Path(HF_HUB_CACHE), _WEIGHTS_GB)}, to download {', '.join(sorted(absent))}"


def _room(folder: Path, needed_gb: int) -> str:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free_gb = shutil.disk_usage(existing).free / _GB
    if free_gb < needed_gb:
        raise Finding(f"{folder} has {free_gb:.1f} GB free and needs {needed_gb} GB.")
    return f"{free_gb:.0f} GB free in {folder}"


def _compiler(required: bool) -> str:
    if not required:
        return "not needed, since nothing is compiled for a GPU"
    if reason := missing_compiler():
        raise Finding(f"Models would run eagerly, and more slowly: {reason}.")
    return "a C compiler finds Python.h"


def _tunings(cache: Path) -> str:
    reports = map(str, all_remembered(cache))
    return "\n      ".join(reports) or "none yet; a model is tuned at its first load on a card"


def _codec() -> str:
    frames = np.full((2, 32, 32, 3), (200, 100, 50), np.uint8)
    decoded = read_mp4(b"".join(join([encode_segment(frames, 16)])))
    if np.abs(decoded.astype(int) - frames).max() > 6:
        raise Finding("H.264 does not give the colours back. Reinstall `av` from its wheel.")
    return "H.264 encodes and decodes"


def _redis(url: str | None, data: str) -> str:
    open_store(url, data)
    if not url:
        return "none given; sessions are kept in SQLite"
    wanted = {"appendonly": "yes", "maxmemory-policy": "noeviction"}
    with Redis.from_url(url, decode_responses=True) as redis:
        try:
            found = redis.config_get(*wanted)
        except ResponseError:
            return "reachable; it hides its settings, so check appendonly and noeviction yourself"
    if wrong := [f"{name} {value}" for name, value in wanted.items() if found.get(name) != value]:
        raise Finding(f"It could lose sessions. Set {' and '.join(wrong)}.")
    return "reachable, persistent, and evicts nothing"


def _model(engine: Engine, name: str, path: Path) -> str:
    spec = engine.spec(name)
    if faults := spec.faults(engine.runtime):
        raise Finding("\n      ".join(["The weights differ from those expected.", *faults]))
    with engine.start(SAMPLES["trail"].image, model=name) as world:
        write_mp4(path, (step.frames for step in world.act({"keys": "w", "seconds": 2})), spec.fps)
    checked = "the tensors are as expected; " if spec.files(engine.runtime.options) else ""
    tuning = engine.load(name).generator.tuning
    return f"{checked}watch {path}" + (f"\n      {tuning}" if tuning else "")
