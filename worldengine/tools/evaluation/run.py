"""Walk every path with every variant, keeping each finished walk so that a run can resume.

A walk's files are named by a digest of all that went into it. A changed photo, setting or
checkpoint therefore makes new files, and never picks up old scores.
"""

import gc
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from worldengine.actions import along
from worldengine.arrays import Pixels, Pose
from worldengine.engine import Engine
from worldengine.errors import InvalidInput, StepFailed
from worldengine.family import REVISION
from worldengine.io.video import write_mp4
from worldengine.tools.evaluation import scoring, vbench
from worldengine.tools.evaluation.features import ImageFeatures, VideoFeatures
from worldengine.tools.evaluation.metrics import frechet_distance
from worldengine.tools.evaluation.results import (
    ALL,
    FORMAT,
    Record,
    Results,
    VariantResult,
    save,
    summarise,
)
from worldengine.tools.evaluation.variants import Variant
from worldengine.tools.evaluation.walks import ORBIT, WITHOUT_DEPTH, Suite, Walk
from worldengine.world import World

_VERSION = version("worldengine-server")
CRF = 14  # VBench reads these files, and should score the model rather than the codec


@dataclass
class Run:
    folder: Path
    image_features: ImageFeatures | None = None
    video_features: VideoFeatures | None = None
    on_walk: Callable[[], None] = lambda: None
    """Called as each walk is done, or found done."""
    _references: dict[str, Path] = field(default_factory=dict)
    """For each photo, the default variant's lossless frames."""

    def evaluate(self, variants: Sequence[Variant], walks: Sequence[Walk]) -> Results:
        """Write `results.json`. The first variant is the default."""
        if len({variant.name for variant in variants}) < len(variants):
            raise InvalidInput("Two of the variants are the same; give each once.")
        self._references.clear()
        fps, done, engine = variants[0].spec.fps, [], None
        for before, variant in zip([None, *variants], variants, strict=False):
            if not before or (before.spec, before.options) != (variant.spec, variant.options):
                engine = Engine(variant.spec, **dict(variant.options))
                gc.collect()  # the last model leaves the GPU before this one loads
            assert engine
            done.append(self._variant(engine, variant, walks, fps, is_default=not before))
        results = Results(
            version=_VERSION,
            fps=fps,
            image_features=self.image_features.name if self.image_features else None,
            video_features=self.video_features.name if self.video_features else None,
            variants=done,
        )
        save(self.folder / "results.json", results)
        return results

    def _variant(
        self, engine: Engine, variant: Variant, walks: Sequence[Walk], fps: int, is_default: bool
    ) -> VariantResult:
        records = []
        for walk in walks:
            records.append(self._walk(engine, variant, walk, fps, is_default))
            self.on_walk()
        result = VariantResult(
            name=variant.name,
            chosen=variant.describe(),
            identity=engine.load().generator.identity,
            summary=summarise(records),
            walks=records,
        )
        embedded = [record.series for record in records if "features" in record.series]
        if len(embedded) > 1:
            result.summary[Suite.POSED][ALL]["fvd"] = frechet_distance(
                np.array([series["features"] for series in embedded]),
                np.array([series["true_features"] for series in embedded]),
            )
        if videos := [
            self.folder / r.video for r in records if r.video and r.suite is Suite.WORLDBENCH
        ]:
            folder = self.folder / "vbench" / _slug(variant.name, variant.name)
            result.vbench_command = vbench.hand_over(folder, videos)
            result.vbench = vbench.read_scores(folder, videos)
        return result

    def _walk(
        self, engine: Engine, variant: Variant, walk: Walk, fps: int, is_default: bool
    ) -> Record:
        loaded, source = engine.load(), walk.source
        scene, truth = walk.open((loaded.spec.width, loaded.spec.height))
        is_reference = is_default and walk.suite is Suite.FIDELITY
        reference = self._references.get(source.name) if walk.suite is Suite.FIDELITY else None
        features = {
            Suite.FIDELITY: self.image_features,
            Suite.REVISIT: self.image_features,
            Suite.POSED: self.video_features,
        }.get(walk.suite)
        name = _slug(
            f"{source.name} {walk.route}",
            [FORMAT, REVISION, _VERSION, variant.describe(), loaded.generator.identity],
            [loaded.estimator.name, features and features.name, reference and reference.name],
            [source.name, source.prompt, fps, walk.poses.round(6).tolist()],
            b"" if truth is None else truth.tobytes(),
            scene.to_bytes(),
        )
        stem = Path("walks", walk.suite, name)
        saved = self.folder / stem.with_suffix(".json")
        if is_reference:
            self._references[source.name] = saved.with_suffix(".npy")
        if saved.exists():
            return Record.model_validate_json(saved.read_bytes())

        record = Record(suite=walk.suite, source=source.name, route=walk.route)
        saved.parent.mkdir(parents=True, exist_ok=True)
        poses, ratios, sensor = walk.poses.copy(), None, scene.depth
        if walk.route == WITHOUT_DEPTH:
            scene = replace(scene, depth=None)
        try:
            with engine.start(scene, prompt=source.prompt, **dict(variant.settings)) as world:
                record.depth_source = world.setup.depth_source
                if sensor is not None and scene.depth is None:
                    # An estimate's scale is arbitrary, so the path is brought to it.
                    ratios = scoring.depth_ratios(world.depth, sensor)
                    poses[:, :3, 3] *= np.median(ratios)
                footage = film(world, poses)
        except StepFailed as error:
            if is_reference:
                del self._references[source.name]
            return record.model_copy(update={"error": str(error)})

        record.video = self._written(stem.with_suffix(".mp4"), footage.frames, fps)
        if is_reference:
            np.save(saved.with_suffix(".npy"), scoring.compared_frames(footage.frames))
        if truth is not None:
            record.truth = self._written(stem.with_suffix(".true.mp4"), truth, fps)
        if truth is not None and ratios is not None:
            scoring.score_estimate(record, footage.frames, truth, ratios)
        else:
            self._score(record, footage, truth, reference)
        save(saved, record)
        return record

    def _score(
        self,
        record: Record,
        footage: scoring.Recording,
        truth: Pixels | None,
        reference: Path | None,
    ) -> None:
        scoring.score_steadiness(record, footage)
        if record.suite is Suite.REVISIT:
            scoring.score_revisit(record, footage.frames, self.image_features)
        if record.route == ORBIT:
            scoring.score_way(record, footage, self.image_features)
        if record.suite in (Suite.CAMERA, Suite.POSED):
            scoring.score_camera(record, footage)
        if truth is not None:
            scoring.score_truth(record, footage.frames, truth, self.video_features)
        if reference:
            scoring.score_fidelity(record, footage.frames, np.load(reference), self.image_features)

    def _written(self, path: Path, frames: Pixels, fps: int) -> str:
        write_mp4(self.folder / path, [frames], fps, CRF)
        return path.as_posix()


def film(world: World, poses: Pose) -> scoring.Recording:
    """Follow `poses[1:]` from the photo, dropping frames that only fill the last step."""
    frames = np.empty((len(poses), *world.frame.shape), np.uint8)
    frames[0] = world.frame
    seams, rates, done = [], [], 1
    for action in along(poses, world.setup.spec):
        started = perf_counter()
        made = world.step(action).frames
        rates.append(len(made) / (perf_counter() - started))
        frames[done : done + len(made)] = made[: len(poses) - done]
        seams.append(done - 1)
        done += len(made)
    return scoring.Recording(frames, poses, world.setup.camera, seams, median(rates))


def _slug(label: str, *contents: object) -> str:
    """A file name that people can read, which changes whenever `contents` do."""
    digest = hashlib.sha256()
    for content in contents:
        digest.update(content if isinstance(content, bytes) else json.dumps(content).encode())
    words = re.sub(r"[^a-z0-9]+", "-", label.lower())[-60:].strip("-")
    return f"{words}_{digest.hexdigest()[:12]}"
