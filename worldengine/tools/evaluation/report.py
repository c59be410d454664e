"""The HTML report and the tables in it."""

from base64 import b64encode
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from worldengine.geometry.depth.sources import WEIGHTLESS
from worldengine.tools.evaluation import vbench
from worldengine.tools.evaluation.plots import plots
from worldengine.tools.evaluation.results import ALL, Record, Results, Scores
from worldengine.tools.evaluation.walks import Suite

COLUMNS = {
    "psnr": ("PSNR, dB ↑", ".1f"),
    "estimated_psnr": ("Without depth, dB ↑", ".1f"),
    "depth_error": ("Depth error ↓", ".0%"),
    "first_psnr": ("At the start, dB ↑", ".1f"),
    "still_psnr": ("Standing still, dB", ".1f"),
    "ssim": ("SSIM ↑", ".3f"),
    "estimated_ssim": ("SSIM without depth ↑", ".3f"),
    "similarity": ("Feature cosine ↑", ".3f"),
    "fvd": ("Fréchet distance ↓", ".4g"),
    "shapes_kept": ("Shapes kept in an orbit ↑", ".0%"),
    "return_psnr": ("On return, dB ↑", ".1f"),
    "return_similarity": ("Feature cosine ↑", ".3f"),
    "way_similarity": ("Cosine in an orbit ↑", ".3f"),
    "away_psnr": ("Farthest view, dB", ".1f"),
    "frozen": ("Frozen ↓", ".0%"),
    "unrecovered": ("Poses not recovered ↓", ".0%"),
    "rot_err": ("RotErr, rad ↓", ".3f"),
    "trans_err": ("TransErr, m ↓", ".3f"),
    "colour_drift": ("Colour drift, ΔE ↓", ".1f"),
    "seam_flicker": ("Seam flicker (1 is none)", ".2f"),
    "frames_per_second": ("Frames a second ↑", ".1f"),
    **{name: (f"{name.replace('_', ' ').capitalize()} ↑", ".4f") for name in vbench.DIMENSIONS},
    "mean": ("Mean of the six ↑", ".4f"),
}

TITLES = {
    Suite.FIDELITY: "Fidelity against the default",
    Suite.REVISIT: "Revisit",
    Suite.CAMERA: "Camera control",
    Suite.POSED: "Posed clips",
    Suite.WORLDBENCH: "WorldBench",
}


@dataclass(frozen=True)
class ScoreTable:
    columns: list[str]
    rows: list[tuple[str, list[str]]]

    @classmethod
    def of(cls, rows: dict[str, Scores]) -> "ScoreTable":
        names = [name for name in COLUMNS if any(name in scores for scores in rows.values())]
        return cls(
            [COLUMNS[name][0] for name in names],
            [(label, [_cell(scores, name) for name in names]) for label, scores in rows.items()],
        )


def suites(results: Results) -> list[Suite]:
    return [suite for suite in Suite if any(w.suite is suite for w in results.variants[0].walks)]


def table(results: Results, suite: Suite, by_route: bool = False) -> ScoreTable:
    summaries = {variant.name: variant.summary.get(suite, {}) for variant in results.variants}
    if not by_route:
        return ScoreTable.of({name: summary.get(ALL, {}) for name, summary in summaries.items()})
    routes = dict.fromkeys(w.route for w in results.variants[0].walks if w.suite is suite)
    return ScoreTable.of(
        {
            f"{route}: {name}": summary.get(route, {})
            for route in routes
            for name, summary in summaries.items()
        }
    )


def guessed_depth(results: Results) -> str | None:
    """A warning, if any walk's depth came from no network and no sensor."""
    used = {source for variant in results.variants for source in variant.depth_sources}
    if guesses := sorted(used & WEIGHTLESS.keys()):
        return f"Depth was guessed with no network ({', '.join(guesses)}), which limits the scores."
    return None


def write_report(results: Results, folder: Path) -> Path:
    """One page that needs no network. It plays the videos from beside it."""
    sections = [
        {
            "suite": suite,
            "title": TITLES[suite],
            "table": table(results, suite),
            "routes": table(results, suite, by_route=True),
            "plots": [(text, b64encode(svg).decode()) for text, svg in plots(results, suite)],
            "walks": _side_by_side(results, suite),
        }
        for suite in suites(results)
    ]
    scored = {variant.name: variant.vbench for variant in results.variants if variant.vbench}
    paper = {f"Paper: {name}": scores for name, scores in vbench.paper_scores().items()}
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    page = templates.get_template("report.html").render(
        results=results,
        sections=sections,
        vbench=ScoreTable.of(scored | paper),
        caption=_caption,
        guessed=guessed_depth(results),
    )
    path = folder / "report.html"
    path.write_text(page, encoding="utf-8")
    return path


def _side_by_side(results: Results, suite: Suite) -> list[tuple[Record, ...]]:
    together = zip(*(variant.walks for variant in results.variants), strict=True)
    return [walks for walks in together if walks[0].suite is suite]


def _caption(record: Record) -> str:
    if record.scores.get("unrecovered"):
        return "poses not recovered"
    names = [name for name in COLUMNS if name in record.scores and name != "unrecovered"][:2]
    return " · ".join(f"{COLUMNS[n][0].rstrip(' ↑↓')}: {_cell(record.scores, n)}" for n in names)


def _cell(scores: Scores, name: str) -> str:
    return format(scores[name], COLUMNS[name][1]) if name in scores else "–"
