"""Hand WorldBench's videos to the `vbench` package, and read back what it scored.

It needs an environment of its own, so it is never imported.
"""

import json
import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePath
from statistics import fmean

from worldengine.errors import InvalidInput
from worldengine.tools.evaluation.results import Scores

DIMENSIONS = (
    "temporal_flickering",
    "motion_smoothness",
    "subject_consistency",
    "background_consistency",
    "aesthetic_quality",
    "imaging_quality",
)

PAPER = {
    "Full model": (0.9701, 0.9901, 0.9373, 0.9294, 0.5258, 0.6945),
    "w/o Point (guide=off)": (0.9682, 0.9829, 0.9173, 0.9199, 0.5069, 0.6878),
    "w/o History (history=none)": (0.9690, 0.9897, 0.9361, 0.9288, 0.5174, 0.6936),
    "w/o Retrieval (history=random)": (0.9695, 0.9900, 0.9370, 0.9292, 0.5188, 0.6943),
    "Bare model": (0.9599, 0.9807, 0.9075, 0.9182, 0.5023, 0.6742),
    "Wan2.1-Camera": (0.9586, 0.9801, 0.8778, 0.9173, 0.5018, 0.6674),
}
"""Tables 1 and 3 of the MagicWorld paper, in the order of `DIMENSIONS`."""


def paper_scores() -> dict[str, Scores]:
    return {
        name: _with_mean(dict(zip(DIMENSIONS, row, strict=True))) for name, row in PAPER.items()
    }


def hand_over(folder: Path, videos: Sequence[Path]) -> str:
    """Link exactly `videos` into one folder, and return the command that scores it."""
    links = folder / "videos"
    if links.exists():
        shutil.rmtree(links)
    links.mkdir(parents=True)
    for video in videos:
        (links / video.name).symlink_to(os.path.relpath(video, links))
    paths = ["--videos_path", str(links.resolve()), "--output_path", str(folder.resolve())]
    mode = ["--mode", "custom_input", "--dimension", " ".join(DIMENSIONS)]
    return shlex.join(["vbench", "evaluate", *paths, *mode])


def read_scores(folder: Path, videos: Sequence[Path]) -> Scores:
    """The latest score in each dimension that was taken on exactly `videos`."""
    names = {video.name for video in videos}
    scores = {}
    for file in sorted(folder.glob("*_eval_results.json")):
        try:
            for dimension, (score, each) in json.loads(file.read_bytes()).items():
                if {PurePath(video["video_path"]).name for video in each} == names:
                    scores[dimension] = float(score)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InvalidInput(
                f"{file} is not what vbench writes ({error!r}); remove it."
            ) from None
    return _with_mean({name: scores[name] for name in DIMENSIONS if name in scores})


def _with_mean(scores: Scores) -> Scores:
    """The paper's overall score is the plain mean of the six, not VBench's weighted total."""
    return scores | {"mean": fmean(scores.values())} if len(scores) == len(DIMENSIONS) else scores
