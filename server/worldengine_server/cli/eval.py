"""`worldengine eval`."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from worldengine.errors import WorldEngineError
from worldengine.settings import Options, Settings
from worldengine_server.cli.options import Model, engine_options

if TYPE_CHECKING:
    from worldengine.tools.evaluation.results import Results
    from worldengine.tools.evaluation.walks import Suite


@engine_options()
def evaluate(
    photos: Annotated[
        Path | None,
        Argument(exists=True, help="A photo or a folder of photos. Default: the built-in samples."),
    ] = None,
    output: Annotated[
        Path, Option("--output", "-o", file_okay=False, help="Run again on it to resume.")
    ] = Path("evaluation"),
    model: Model = None,
    variant: Annotated[
        list[str] | None,
        Option(help="Changes to compare, like 'memory=on' or 'turbo=fp8 steps=10'. Repeatable."),
    ] = None,
    ablations: Annotated[
        bool, Option("--ablations", help="Add the variants of the paper's table 3.")
    ] = False,
    common: Annotated[
        list[str] | None,
        Option("--set", help="For the default and all variants, like seed=3. Repeatable."),
    ] = None,
    suite: Annotated[
        str | None,
        Option(help="Some of fidelity,revisit,camera,posed,worldbench. Default: all that apply."),
    ] = None,
    clips: Annotated[
        Path | None, Option(exists=True, help="A posed clip or a folder of them.")
    ] = None,
    image_features: Annotated[
        str, Option(help="The image encoder for similarity: a name, a folder or 'none'.")
    ] = "facebook/dinov2-small",
    video_features: Annotated[
        str | None,
        Option(help="For the Fréchet video distance: an I3D TorchScript file or a video encoder."),
    ] = None,
    *,
    options: Options,
) -> None:
    """Measure a model, and variants of it, and write JSON and an HTML report."""
    if missing := [name for name in ("jinja2", "matplotlib", "pycolmap") if not find_spec(name)]:
        raise WorldEngineError(f"eval needs {', '.join(missing)}: install the `eval` extra.")

    from worldengine.family import default_models, resolve
    from worldengine.tools.evaluation.variants import Variant
    from worldengine.tools.evaluation.walks import Suite, find_clips, find_photos, plan

    spec = resolve(model) if model else default_models(options.device)[0][0]
    default = Variant("", spec, Settings(), options)
    default = default.changed(" ".join(common or []), "default")
    variants = [default, *(default.ablations() if ablations else [])]
    variants += map(default.changed, variant or [])
    suites = _suites(suite, compared=len(variants) > 1, posed=clips is not None)
    posed = find_clips(clips) if clips else []
    if video_features and (Suite.POSED not in suites or len(posed) < 2):
        raise BadParameter(
            "needs the posed suite, on two or more --clips", param_hint="--video-features"
        )
    walks = plan(suites, find_photos(photos), posed, default.spec)

    from worldengine.runtime.progress import reporting
    from worldengine.tools.evaluation.features import ImageFeatures, VideoFeatures
    from worldengine.tools.evaluation.report import write_report
    from worldengine.tools.evaluation.run import Run

    run = Run(output)
    if image_features != "none" and suites & {Suite.FIDELITY, Suite.REVISIT}:
        run.image_features = ImageFeatures(image_features)
    if video_features:
        run.video_features = VideoFeatures(video_features)
    with reporting(None, "Walking", len(variants) * len(walks)) as run.on_walk:
        results = run.evaluate(variants, walks)
    _print(results, write_report(results, output))


def _suites(named: str | None, compared: bool, posed: bool) -> "set[Suite]":
    from worldengine.tools.evaluation.walks import Suite

    lacking = {}
    if not compared:
        lacking[Suite.FIDELITY] = "fidelity needs a --variant to compare"
    if not posed:
        lacking[Suite.POSED] = "posed needs --clips"
    if named is None:
        return set(Suite) - lacking.keys()
    try:
        suites = {Suite(name.strip()) for name in named.split(",")}
    except ValueError:
        raise BadParameter(f"choose from {','.join(Suite)}", param_hint="--suite") from None
    for suite in suites & lacking.keys():
        raise BadParameter(lacking[suite], param_hint="--suite")
    return suites


def _print(results: "Results", page: Path) -> None:
    from rich.box import SIMPLE_HEAD
    from rich.console import Console
    from rich.table import Column, Table

    from worldengine.tools.evaluation import report

    console = Console(markup=False, highlight=False, emoji=False)
    for suite in report.suites(results):
        scores = report.table(results, suite)
        name = Column(report.TITLES[suite], overflow="fold")
        table = Table(name, *_headlines(scores.columns), box=SIMPLE_HEAD)
        for label, cells in scores.rows:
            table.add_row(label, *_headlines(cells))
        console.print(table)
    if guessed := report.guessed_depth(results):
        console.print(guessed, soft_wrap=True)
    console.print(f"Report: {page}", soft_wrap=True)
    if errors := [walk.error for one in results.variants for walk in one.walks if walk.error]:
        console.print(f"{len(errors)} walks failed; run again to retry them. {errors[0]}")
        raise Exit(1)


def _headlines(row: list[str]) -> list[str]:
    """What fits a terminal: a suite's first scores, and speed."""
    return row[:-1][:4] + row[-1:]
