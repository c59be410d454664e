"""`worldengine explore`: a photo and a path in, an MP4 or a dataset out."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from worldengine.errors import InvalidInput
from worldengine.settings import Options
from worldengine_server.cli.options import Model, engine_options

if TYPE_CHECKING:
    from worldengine.actions import Action
    from worldengine.family import ModelSpec
    from worldengine.world import Step, World

KEY_SECONDS = 2


@engine_options()
def explore(
    photo: Annotated[
        Path | None, Argument(help="A photo, or a sample: trail, meadow or street.")
    ] = None,
    keys: Annotated[str | None, Option(help="Like w,w,a,wd.")] = None,
    speed: Annotated[float | None, Option(help="Of the keys, times the usual speed.")] = None,
    shot: Annotated[str | None, Option(help="orbit, dolly, truck, crane, pan or tilt.")] = None,
    amount: Annotated[
        float | None, Option(help="The shot's degrees or metres. Default: suits the scene.")
    ] = None,
    target: Annotated[str | None, Option(help="Of an orbit or dolly, like 0.3,0.6.")] = None,
    seconds: Annotated[float | None, Option(help="Of the shot (3), or of each key (2).")] = None,
    action: Annotated[
        list[str] | None, Option(help="Any action as JSON, such as keyframes. May be repeated.")
    ] = None,
    trajectory: Annotated[Path | None, Option(help="A RealEstate10K, TUM or KITTI path.")] = None,
    timestamps: Annotated[
        bool | None, Option(help="Follow the path's timestamps. Default: only a TUM file's.")
    ] = None,
    output: Annotated[Path, Option("--output", "-o", help="An .mp4, or a dataset's .zip.")] = Path(
        "walk.mp4"
    ),
    depth: Annotated[Path | None, Option(help="16-bit PNG in mm, or .npy in metres.")] = None,
    depth_scale: Annotated[float | None, Option(help="The depth map's units in a metre.")] = None,
    size: Annotated[
        str | None, Option(help="Like 1080x1920, or auto for the photo's shape.")
    ] = None,
    fps: Annotated[int | None, Option(help="For preview: 8 to 60.")] = None,
    intrinsics: Annotated[
        str | None, Option(help="fx,fy,cx,cy in the photo's pixels, or ignore-exif.")
    ] = None,
    projection: Annotated[
        Literal["perspective", "equirectangular"] | None,
        Option(help="equirectangular for a 360° photo. Default: what its tags say."),
    ] = None,
    clip: Annotated[Path | None, Option(help="A posed clip, in place of a photo.")] = None,
    prompt: Annotated[str, Option(help="What the scene shows.")] = "",
    seed: int = 0,
    setting: Annotated[
        list[str] | None, Option("--set", help="A setting, like memory=true. May be repeated.")
    ] = None,
    model: Model = None,
    *,
    options: Options,
) -> None:
    """Write an MP4 or a dataset of a walk through a photo."""
    from worldengine import Engine
    from worldengine.io.sizes import choose_fps
    from worldengine.io.video import write_mp4
    from worldengine.samples import SAMPLES
    from worldengine.settings import Settings, validated

    if (
        output.suffix.lower() not in (".mp4", ".zip")
        or not output.parent.is_dir()
        or output.is_dir()
    ):
        raise BadParameter("name an .mp4 or a .zip in a folder that exists", param_hint="--output")
    if photo and not photo.exists() and (sample := SAMPLES.get(str(photo))):
        photo, depth = sample.image, depth or sample.depth
    settings = validated(
        Settings, {"seed": seed} | dict(s.partition("=")[::2] for s in setting or ())
    )
    with suppress(
        InvalidInput
    ):  # an engine made for this one walk can take sizes that no model lists
        options = validated(Options, dict(options) | {"size": size})
    engine = Engine(*[model] if model else [], **dict(options))
    spec = replace(engine.spec(), fps=choose_fps(engine.spec(), fps))
    if sum(way is not None for way in (keys, shot, action, trajectory)) != 1:
        raise BadParameter("give one of --shot, --action, --keys or --trajectory")
    aimed = {"amount": amount, "target": target and target.split(",")}
    details = {
        k: v for k, v in (aimed | {"speed": speed, "seconds": seconds}).items() if v is not None
    }
    if details and keys is None and shot is None:
        raise BadParameter("it goes with --shot or --keys", param_hint=f"--{min(details)}")
    if trajectory:
        actions = [_path(trajectory, timestamps, spec)]
    else:
        actions = _actions(keys, shot, action, details)

    with engine.start(
        photo,
        prompt=prompt,
        size=size,
        fps=fps,
        depth=depth,
        depth_scale=depth_scale,
        intrinsics=intrinsics,
        projection=projection,
        clip=clip,
        **dict(settings),
    ) as world:
        steps = _steps(world, actions)
        if output.suffix.lower() == ".zip":
            world.write_dataset(output, steps)
        else:
            write_mp4(output, (step.frames for step in steps), spec.fps)
    frames = sum(spec.frames_in(number + 1) for number in range(world.state.number))
    print(f"{output}: {frames} frames from {spec.name}, depth: {world.setup.depth_source}")


def _actions(
    keys: str | None, shot: str | None, given: list[str] | None, details: dict[str, Any]
) -> "list[Action]":
    from worldengine.actions import Keys, Shot, parse_action
    from worldengine.settings import validated

    if shot is not None:
        return [validated(Shot, {"shot": shot} | details)]
    if keys is not None:
        details = {"seconds": KEY_SECONDS} | details
        return [validated(Keys, {"keys": held.strip()} | details) for held in keys.split(",")]
    try:
        fields = [dict(json.loads(text)) for text in given or ()]
    except (TypeError, ValueError):
        raise BadParameter("give a JSON object", param_hint="--action") from None
    return [*map(parse_action, fields)]


def _path(file: Path, timestamps: bool | None, spec: "ModelSpec") -> "Action":
    from worldengine.actions import whole_path
    from worldengine.io.trajectory import read_trajectory

    trajectory = read_trajectory(file)
    path = whole_path(trajectory.path(spec.fps, timestamps))
    for warning in trajectory.warnings(spec.fps, timestamps):
        print(warning, file=sys.stderr)
    return path


def _steps(world: "World", actions: "list[Action]") -> "Iterator[Step]":
    from worldengine.actions import count_steps
    from worldengine.runtime.progress import reporting

    blocked, steps = False, 0
    for action in actions:  # how many steps one takes depends on where it falls in the pattern
        steps += count_steps(action, world.setup.spec, steps)
    with reporting(None, "Walking", steps) as advance:
        for step in chain.from_iterable(map(world.act, actions)):
            blocked |= step.blocked
            yield step
            advance()
    if blocked:
        print("A surface or the world's edge cut the walk short.", file=sys.stderr)
