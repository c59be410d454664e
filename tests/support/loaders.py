"""`preview` behind loaders that download, or that hold the accelerator as compilation does."""

import os
import threading
from dataclasses import replace
from pathlib import Path

from tests.support.stand_ins import _stepping_by, load_gated
from worldengine.models.preview import generator as preview
from worldengine.models.preview.specs import PREVIEW
from worldengine.runtime import download
from worldengine.runtime.files import Files
from worldengine.runtime.hub import fetch

LARGE = replace(PREVIEW, name="large", loader=f"{__name__}:load_large", gpu_gb=1)
COMPILING = replace(LARGE, name="compiling", loader=f"{__name__}:load_compiling", step_frames=(8,))
DOWNLOADED = replace(PREVIEW, name="downloaded", loader=f"{__name__}:load_downloaded")


def _working(runtime):
    from worldengine.runtime.accelerator import open_accelerator

    return open_accelerator(runtime).working()


def load_large(spec, runtime):
    """Notes the thread of each step in the file `$GATE.threads`."""

    def step(inner, request):
        with _working(runtime), Path(f"{os.environ['GATE']}.threads").open("a") as log:
            print(threading.get_ident(), file=log)
        return (yield from inner(request))

    return _stepping_by(step, spec, runtime)


def load_compiling(spec, runtime):
    with _working(runtime):
        return load_gated(spec, runtime)


def load_downloaded(spec, runtime):
    download.PAUSES_S = (0.01,)
    fetch(Files("Stand-in", "tests/stand-in", ("weights",), "none"), runtime)
    return preview.load(spec, runtime)
