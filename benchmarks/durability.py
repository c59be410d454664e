"""What syncing adds to a step: two servers take turns, and one has its syncs taken out."""

import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.servers import SITE, cluster, serve

STEPS = 160
SNAPSHOT_EVERY = 16
UNSYNCED = """
import os
from worldengine_server.stores.base import WriteBatch
os.fsync = lambda descriptor: None
WriteBatch.synced = property(lambda batch: False, lambda batch, value: None)
"""


def start(stack, folder, store, env):
    if store == "SQLite":
        return stack.enter_context(serve(folder, models=["preview"], env=env))
    return stack.enter_context(cluster(folder)).ready(models=["preview"], env=env)[0]


def service_ms(server, session):
    """The caller's time for one step, less the engine's and the encoder's."""
    started = time.perf_counter()
    timings = server.act(session, keys="wd")["timings"]
    return (time.perf_counter() - started - timings["model"] - timings["encode"]) * 1000


def compare(folder, store):
    (folder / "sitecustomize.py").write_text(UNSYNCED)
    unsynced = {"PYTHONPATH": os.pathsep.join([str(folder), str(SITE), *sys.path])}
    with ExitStack() as stack:
        servers = [start(stack, folder / n, store, env) for n, env in (("a", {}), ("b", unsynced))]
        walkers = [(server, server.create()) for server in servers]
        pairs = [[service_ms(*walker) for walker in walkers] for _ in range(STEPS)]
    snapshots = pairs[SNAPSHOT_EVERY - 1 :: SNAPSHOT_EVERY]
    for name, chosen in (("all steps", pairs), ("with a snapshot", snapshots)):
        synced, plain = (median(times) for times in zip(*chosen, strict=True))
        print(f"{store:7}{name:16}{plain:6.1f} ms unsynced, and {synced - plain:+.1f} ms synced")


if __name__ == "__main__":
    for store in ("SQLite", "Redis"):
        # The temporary folder is often in memory, where a sync costs nothing.
        with TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else ".") as scratch:
            compare(Path(scratch).resolve(), store)
