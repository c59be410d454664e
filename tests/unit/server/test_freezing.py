import gc

from tests.support.redis import wait_until
from worldengine.models.preview.specs import PREVIEW
from worldengine_server.worker.config import WorkerConfig
from worldengine_server.worker.loader import Loader
from worldengine_server.worker.models import Models


def test_the_garbage_collector_no_longer_walks_a_loaded_model():
    engine = {"size": "64x32", "depth_model": "layout"}
    config = WorkerConfig(None, "", [PREVIEW], engine, slots=1, idle_s=1, hang_s=1, drain_s=1)
    models = Models(config)
    loader = Loader(models, lambda: None)
    try:
        loader.start()
        wait_until(lambda: not loader.warm_up() and models.named("ready"), "the model")
        generator = models.engine.load().generator
        assert gc.is_tracked(generator)
        assert id(generator) not in map(id, gc.get_objects())
    finally:
        gc.unfreeze()
