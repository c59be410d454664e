"""`worldengine explore`: a photo and a path in, an MP4 out."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from worldengine.settings import Options
from worldengine_server.cli.options import Model, engine_options

if TYPE_CHECKING:
    from worldengine.actions import Action
    from worldengine.family import ModelSpec

KEY_SECONDS = 2


@engine_options()
def explore(
    photo: Annotated[
        Path | None, Argument(help="A photo, or a sample: trail, meadow or street.")
    ] = None,
    keys: Annotated[str | None, Option(help="Like w,w,a,wd. Each lasts two seconds.")] = None,
    trajectory: Annotated[Path | None, Option(help="A RealEstate10K, TUM or KITTI path.")] = None,
    timestamps: Annotated[
        bool | None, Option(help="Follow the path's timestamps. Default: only a TUM file's.")
    ] = None,
    output: Annotated[Path, Option("--output", "-o", help="The MP4 to write.")] = Path("walk.mp4"),
    depth: Annotated[Path | None, Option(help="16-bit PNG in mm, or .npy in metres.")] = None,
    intrinsics: Annotated[str | None, Option(help="fx,fy,cx,cy in the photo's pixels.")] = None,
    prompt: Annotated[str, Option(help="What the scene shows.")] = "",
    seed: int = 0,
    setting: Annotated[
        list[str] | None, Option("--set", help="A setting, like memory=true. May be repeated.")
    ] = None,
    model: Model = None,
    *,
    options: Options,
) -> None:
    """Write an MP4 of a walk through a photo."""
    from worldengine import Engine
    from worldengine.io.video import write_mp4
    from worldengine.runtime.progress import tracked
    from worldengine.samples import SAMPLES
    from worldengine.settings import Settings, validated

    if output.suffix.lower() != ".mp4" or not output.parent.is_dir() or output.is_dir():
        raise BadParameter("name an .mp4 in a folder that exists", param_hint="--output")
    if photo and not photo.exists() and (sample := SAMPLES.get(str(photo))):
        photo, depth = sample.image, depth or sample.depth
    settings = validated(
        Settings, {"seed": seed} | dict(s.partition("=")[::2] for s in setting or ())
    )
    engine = Engine(*[model] if model else [], **dict(options))
    spec = engine.spec()
    actions = _one_step_actions(keys, trajectory, timestamps, spec)

    with engine.start(
        photo, prompt=prompt, depth=depth, intrinsics=intrinsics, **dict(settings)
    ) as world:
        clips = (world.step(action).frames for action in tracked(actions, "Walking"))
        write_mp4(output, clips, spec.fps)
    frames = sum(spec.frames_in(number + 1) for number in range(len(actions)))
    print(f"{output}: {frames} frames from {spec.name}, depth: {world.setup.depth_source}")


def _one_step_actions(
    keys: str | None, trajectory: Path | None, timestamps: bool | None, spec: "ModelSpec"
) -> "list[Action]":
    """The whole walk, checked before any model loads."""
    from worldengine.actions import along, parse_action, split
    from worldengine.io.trajectory import read_trajectory

    if trajectory is not None and keys is None:
        read = read_trajectory(trajectory)
        path = read.path(spec.fps, timestamps)
        for warning in read.warnings(spec.fps, timestamps):
            print(warning, file=sys.stderr)
        return along(path, spec)
    if keys is None or trajectory is not None:
        raise BadParameter("give either --keys or --trajectory")
    actions: list[Action] = []
    for held in keys.split(","):
        action = parse_action({"keys": held.strip(), "seconds": KEY_SECONDS})
        actions += split(action, spec, len(actions))
    return actions
