"""Worlds of the shipped samples, at half size."""

from worldengine import Engine
from worldengine.samples import SAMPLES

SIZE = 416, 240


def engine(*models, **options):
    return Engine(*models or ["preview"], **{"size": SIZE, "depth_model": "layout"} | options)


def sample_world(name="street", *models, **settings):
    return engine(*models).start(SAMPLES[name].image, depth=SAMPLES[name].depth, **settings)
