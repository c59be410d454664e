"""What a run stores: a record for each walk, and `results.json`."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from worldengine.tools.evaluation.walks import Suite

FORMAT = 1
ALL = "all"

Scores = dict[str, float]
"""A score that does not apply, or could not be taken, is left out."""


class Record(BaseModel):
    """One walk of one variant."""

    format: int = FORMAT
    suite: Suite
    source: str
    route: str
    video: str | None = None
    """Relative to the run's folder, like `truth`."""
    truth: str | None = None
    error: str | None = None
    depth_source: str | None = None
    """Of the walk's first frame."""
    scores: Scores = {}
    series: dict[str, list[float]] = {}
    """Curves over the walk, paths and feature vectors."""


class VariantResult(BaseModel):
    name: str
    chosen: dict[str, Any]
    """The model, its settings and its engine's options."""
    identity: str
    summary: dict[Suite, dict[str, Scores]]
    """Means by suite, then by route and over `all` routes."""
    vbench: Scores = {}
    vbench_command: str | None = None
    walks: list[Record]

    @property
    def depth_sources(self) -> list[str]:
        return sorted({walk.depth_source for walk in self.walks if walk.depth_source})


class Results(BaseModel):
    format: int = FORMAT
    version: str
    fps: int
    image_features: str | None
    video_features: str | None
    variants: list[VariantResult]
    """The first is the default, which fidelity is measured against."""


def summarise(records: Iterable[Record]) -> dict[Suite, dict[str, Scores]]:
    taken: dict[tuple[Suite, str, str], list[float]] = defaultdict(list)
    for record in records:
        for route in (ALL, record.route):
            for name, score in record.scores.items():
                taken[record.suite, route, name].append(score)
    summary: dict[Suite, dict[str, Scores]] = {}
    for (suite, route, name), scores in taken.items():
        summary.setdefault(suite, {}).setdefault(route, {})[name] = fmean(scores)
    return summary


def save(path: Path, model: BaseModel) -> None:
    """Write whole or not at all, since a record's presence marks its walk as done."""
    partial = path.with_suffix(".partial")
    partial.write_text(model.model_dump_json(), encoding="utf-8")
    partial.replace(path)
