"""Choosing how a model runs on a card, by trying each way there. This module loads no torch."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from worldengine.arrays import Pixels
from worldengine.settings import Frozen

log = logging.getLogger(__name__)

JITTERED = "jittered"
"""An attention kernel that adds an error of the size of rounding, to see how far that grows."""
_WORTH_CHANGING = 0.99
"""A candidate must take less than this share of the best time so far, or it is only noise."""


class Tuning(Frozen):
    """Ways to compute the same function. The defaults are plain eager PyTorch."""

    attention: str = Field("torch", description="The attention kernel; `torch` lets torch choose.")
    convolutions: str = Field("heuristic", description="How cuDNN picks algorithms, or `timed`.")
    compilation: str | None = Field(None, description="The mode of `torch.compile`.")
    graphs: bool = Field(False, description="Whether passes are replayed as CUDA graphs.")


ACTIVE = ContextVar("tuning", default=Tuning())  # noqa: B039
"""That of the model which this thread is running."""

Candidates = dict[str, Sequence[Any]]
"""For fields of `Tuning`, in the order in which they are settled, the values to try."""


class TuningReport(BaseModel):
    """What was found for one model on one kind of card."""

    model: str
    device: str
    choices: Tuning
    rejected: list[str] = Field(description="Candidates that failed or gave other frames, and why.")
    fps: float = Field(description="Measured for the networks alone, at default settings.")
    advice: str | None = Field(description="Below real time, what is estimated to reach it.")

    def __str__(self) -> str:
        choices = ", ".join(f"{name} {value}" for name, value in self.choices)
        found = f"{self.model} on {self.device}: {self.fps:.1f} fps with {choices}."
        return " ".join([found, *(f"Not {x}." for x in self.rejected), self.advice or ""]).strip()


class Trial(NamedTuple):
    frames: Pixels
    seconds: float
    failure: str | None = None
    """Why a part of the tuning could not run, so that these frames were made without it."""


def choose(
    candidates: Candidates, run: Callable[[Tuning], Trial], advance: Callable[[], None]
) -> tuple[Tuning, list[str]]:
    """The fastest tuning whose frames agree with eager's, and what was rejected on the way."""

    def attempt(tuning: Tuning, runs: int = 2) -> Trial:
        """Of two runs, the first compiles, plans and captures."""
        # cuDNN keeps the first plan that a thread makes for a shape, however it was chosen. So
        # each trial has a new thread, and none runs on the caller's.
        with ThreadPoolExecutor(1, "tuning") as thread:
            return [thread.submit(run, tuning).result() for _ in range(runs)][-1]

    best, rejected = Tuning(), []
    reference, best_seconds, _ = attempt(best)
    # Weights differ in how much they amplify rounding. The decoder's own is a level or two.
    limit = 3 * _distance(attempt(Tuning(attention=JITTERED), runs=1).frames, reference) + 2
    for name, values in candidates.items():
        for value in values:
            tuning = best.model_copy(update={name: value})
            try:
                frames, seconds, failure = attempt(tuning)
                if (off := _distance(frames, reference)) > limit:
                    raise ArithmeticError(
                        f"its frames are {off:.1f} levels from eager's, over {limit:.1f}"
                    )
            except Exception as error:  # a kernel or a compiler may raise anything
                failure = first_line(error)
            if failure:
                rejected.append(f"{name}={value}: {failure}")
                log.warning("Running without %s", rejected[-1])
            elif seconds < _WORTH_CHANGING * best_seconds:
                best, best_seconds = tuning, seconds
            advance()
    return best, rejected


def remembered(
    cache: Path, facts: object, measure: Callable[[], tuple[TuningReport, bool]]
) -> TuningReport:
    """The report kept for these facts, or else a new one. `measure` says whether it will hold."""
    name = sha256(repr(facts).encode()).hexdigest()[:16]
    for report in all_remembered(cache, name):
        return report
    report, lasting = measure()
    if not lasting:
        return report
    with suppress(OSError):  # a read-only cache costs time at the next start, not this one
        (cache / "tuning").mkdir(parents=True, exist_ok=True)
        (cache / "tuning" / f"{name}.json").write_text(report.model_dump_json(indent=1))
    return report


def all_remembered(cache: Path, name: str = "*") -> Iterator[TuningReport]:
    for path in sorted(cache.glob(f"tuning/{name}.json")):
        with suppress(OSError, ValidationError):
            yield TuningReport.model_validate_json(path.read_bytes())


def first_line(error: BaseException) -> str:
    cause = getattr(error, "inner_exception", error)
    line = str(cause).strip().partition("\n")[0]
    return f"{type(cause).__name__}: {line}"


def _distance(frames: Pixels, others: Pixels) -> float:
    return float(np.sqrt(np.square(np.subtract(frames, others, dtype=np.float32)).mean()))
