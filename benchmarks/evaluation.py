"""What each stage of `worldengine eval` costs for one walk at full size."""

from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from worldengine import Engine
from worldengine.io.video import write_mp4
from worldengine.tools.evaluation import scoring
from worldengine.tools.evaluation.features import ImageFeatures
from worldengine.tools.evaluation.results import Record
from worldengine.tools.evaluation.run import CRF, film
from worldengine.tools.evaluation.walks import Suite, find_photos, plan


def timed(label, work):
    started = perf_counter()
    work()
    print(f"{label}: {perf_counter() - started:.2f} s")


def main():
    engine, dino = Engine("preview", depth_model="layout"), ImageFeatures("facebook/dinov2-small")
    spec = engine.spec()
    walks = {walk.route: walk for walk in plan(set(Suite), find_photos(None)[:1], [], spec)}

    def footage(route):
        scene, _ = walks[route].open((spec.width, spec.height))
        return film(engine.start(scene), walks[route].poses)

    record = Record(suite=Suite.CAMERA, source="", route="")
    long, short, arc = footage("wwawwdw"), footage("wdw").frames, footage("arc")
    default = scoring.compared_frames(short)
    with TemporaryDirectory() as folder:
        path = Path(folder, "walk.mp4")
        timed("MP4 of 225 frames", lambda: write_mp4(path, [long.frames], spec.fps, CRF))
        print(f"  {path.stat().st_size / 1e6:.0f} MB")
    timed("drift and flicker of 225 frames", lambda: scoring.score_steadiness(record, long))
    timed("fidelity", lambda: scoring.score_fidelity(record, short, default, dino))
    timed("pose recovery", lambda: scoring.score_camera(record, arc))


if __name__ == "__main__":
    main()
