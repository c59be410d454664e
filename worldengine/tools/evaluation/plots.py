"""The report's plots, as SVG. Each variant keeps one colour throughout."""

import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from worldengine.tools.evaluation.results import Record, Results
from worldengine.tools.evaluation.scoring import STRIDE
from worldengine.tools.evaluation.walks import Suite

_MAX_PATHS = 25
_TOP_DB = 60  # equal pictures would flatten the rest of the curve
_STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "text.parse_math": False,
}

Draw = Callable[[Axes, Sequence[Record], str], None]


def plots(results: Results, suite: Suite) -> Iterator[tuple[str, bytes]]:
    """Each plot of a suite, after its caption."""

    def curve(series: str, label: str, stride: int, first: int) -> tuple[str, Draw]:
        times = first / results.fps, stride / results.fps
        return series, partial(_mean_curve, series, label, *times)

    drift = curve("colour_drift", "ΔE", 1, 0)
    likeness = curve("psnr", f"dB, cut off at {_TOP_DB}", STRIDE, STRIDE)
    paths = "x", _paths
    wanted: dict[Suite, dict[str, tuple[str, Draw]]] = {
        Suite.FIDELITY: {"PSNR against the default": likeness},
        Suite.REVISIT: {
            "PSNR against the photo: it should fall, then come back": likeness,
            "Distance of the mean colour from the photo's": drift,
        },
        Suite.CAMERA: {"Recovered paths from above; the dashed one was asked for": paths},
        Suite.POSED: {"Recovered paths from above; the dashed ones are true": paths},
        Suite.WORLDBENCH: {
            "Distance of the mean colour from the photo's": drift,
            "Change from frame to frame: spikes are seams": curve("change", "grey levels", 1, 1),
        },
    }
    for caption, (series, draw) in wanted[suite].items():
        by_variant = [
            [walk for walk in variant.walks if walk.suite is suite and series in walk.series]
            for variant in results.variants
        ]
        if any(by_variant):
            yield caption, _figure(results, by_variant, draw)


def _figure(results: Results, by_variant: list[list[Record]], draw: Draw) -> bytes:
    """One panel for each route."""
    routes = list(dict.fromkeys(walk.route for walks in by_variant for walk in walks))
    with matplotlib.rc_context(_STYLE):
        figure = Figure((min(11, 5.5 * len(routes)), 3), layout="constrained")
        for axes, route in zip(
            figure.subplots(1, len(routes), sharey=True, squeeze=False)[0], routes, strict=True
        ):
            for index, walks in enumerate(by_variant):
                if on_route := [walk for walk in walks if walk.route == route]:
                    draw(axes, on_route, f"C{index}")
            axes.set_title(route)
            axes.label_outer()
        shown = [index for index, walks in enumerate(by_variant) if walks]
        figure.legend(
            [Line2D([], [], color=f"C{index}") for index in shown],
            [results.variants[index].name for index in shown],
            loc="outside lower center",
            ncols=3,
            frameon=False,
        )
        svg = io.BytesIO()
        figure.savefig(svg, format="svg")
    return svg.getvalue()


def _mean_curve(
    series: str,
    label: str,
    start_s: float,
    interval_s: float,
    axes: Axes,
    walks: Sequence[Record],
    colour: str,
) -> None:
    mean = np.mean([walk.series[series] for walk in walks], axis=0)
    if series == "psnr":
        mean = np.minimum(mean, _TOP_DB)
    axes.plot(start_s + np.arange(len(mean)) * interval_s, mean, color=colour, linewidth=1.2)
    axes.set(xlabel="seconds", ylabel=label)


def _paths(axes: Axes, walks: Sequence[Record], colour: str) -> None:
    for walk in walks[:_MAX_PATHS]:
        path = walk.series
        axes.plot(path["asked_x"], path["asked_z"], "k--", linewidth=1, zorder=3)
        axes.plot(path["x"], path["z"], ".-", color=colour, alpha=0.6, linewidth=1, markersize=3)
    axes.set(xlabel="metres right", ylabel="metres ahead")
    axes.set_aspect("equal", adjustable="datalim")
