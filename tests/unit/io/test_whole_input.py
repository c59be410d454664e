"""All that the user gives is in the world: the whole photo, a panorama, a clip's views."""

import io
import json
import shutil
import zipfile
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image

from tests.support.checkpoints import tiny_engine
from tests.support.clips import write_posed_clip
from tests.support.worlds import SIZE, engine
from worldengine import Poses
from worldengine.camera import Camera, invert, make_pose
from worldengine.errors import InvalidInput, TooLarge
from worldengine.io import clip_files
from worldengine.io.clip import MAX_VIEWS
from worldengine.io.inputs import open_input
from worldengine.io.posed import PosedClip, read_posed_clip
from worldengine.io.scene import Scene, open_scene
from worldengine.models.preview.specs import PREVIEW
from worldengine.procedural import photograph
from worldengine.tools.evaluation.metrics import psnr

CAMERA = Camera.centred(*SIZE)


def seen_from(world, pose):
    return world.step(Poses.of(pose[None]))


def room(camera, pose=None):
    return photograph(3, camera, pose, kind="room", supersample=2)


@cache
def upright_photo():
    return room(Camera.centred(416, 640, CAMERA.fx))


@pytest.mark.parametrize("with_depth", [True, False])
def test_looking_down_shows_the_photos_own_floor(with_depth):
    image, depth = upright_photo()
    world = engine(depth_model="relief").start(image, depth=depth if with_depth else None)
    assert np.array_equal(world.frame, image[200:440])
    down = make_pose(pitch_deg=-25)
    assert psnr(seen_from(world, down).frames[0, :, 90:-90], room(CAMERA, down)[0][:, 90:-90]) > 32


def test_a_large_model_gets_the_frames_own_depth_and_a_cloud_of_the_whole_photo():
    large, (image, _) = tiny_engine("magicworld-base"), upright_photo()
    scene = open_scene(image, (large.spec().width, large.spec().height))
    whole, cropped = large.start(scene), large.start(replace(scene, whole=None))
    assert np.array_equal(whole.depth, cropped.depth)
    below = make_pose(pitch_deg=-25), scene.camera
    assert whole.state.cloud.render(*below).seen.mean() > 0.85
    assert cropped.state.cloud.render(*below).seen.mean() < 0.7


def test_a_very_long_photo_is_kept_up_to_four_frames():
    assert open_scene(np.zeros((9000, 100, 3), np.uint8), SIZE).whole.image.shape == (960, 416, 3)


def paint(directions):
    """A room's colours by direction: fine waves that run on across the seam and the poles."""
    unit = directions / np.linalg.norm(directions, axis=-1, keepdims=True)
    waves = np.sin(unit @ np.random.default_rng(0).normal(0, 30, (3, 12)))
    colour = (127.5 + 30 * waves.reshape(*unit.shape, 4).sum(-1)).round().astype(np.uint8)
    return colour, (1 / np.abs(unit / (3, 1.6, 4)).max(-1)).astype(np.float32)


@cache
def panorama(width=2048):
    longitude = ((np.arange(width) + 0.5) / width - 0.5) * 2 * np.pi
    down = ((np.arange(width // 2)[:, None] + 0.5) / width - 0.25) * 2 * np.pi
    level = np.cos(down)
    axes = np.broadcast_arrays(level * np.sin(longitude), np.sin(down), level * np.cos(longitude))
    return paint(np.stack(axes, -1))


def tagged(image, **tags):
    file = io.BytesIO()
    xmp = " ".join(f'GPano:{name}="{value}"' for name, value in tags.items())
    Image.fromarray(image).save(file, "JPEG", quality=95, xmp=f"<rdf {xmp}/>".encode())
    return file.getvalue()


@pytest.mark.parametrize("with_depth", [True, False])
def test_a_panorama_matches_direct_views_in_every_direction(with_depth):
    image, distance = panorama()
    given = {"depth": distance if with_depth else None, "projection": "equirectangular"}
    scene = Scene.from_bytes(open_input(image, SIZE, **given).to_bytes())
    world = engine().restore(engine(depth_model="relief").start(scene).snapshot())
    assert world.setup.depth_source == ("given" if with_depth else "relief")
    scores = []
    for yaw, pitch in [(0, 0), (45, 35), (90, 0), (180, 0), (-160, -40), (20, 90), (70, -90)]:
        pose = make_pose(yaw_deg=yaw, pitch_deg=pitch)
        step, (colour, reach) = seen_from(world, pose), paint(CAMERA.rays() @ pose[:3, :3].T)
        scores.append(psnr(step.frames[0], colour))
        if with_depth:
            off = np.abs(step.depth * np.linalg.norm(CAMERA.rays(), axis=-1) / reach - 1)
            assert off.max() < 0.02
    print(f"\nleast {min(scores):.1f} dB")
    assert min(scores) > 30
    assert all(patch.real for patch in world.state.cloud.patches)


def test_a_panorama_is_known_by_its_tags_also_when_it_lacks_its_poles():
    image, _ = panorama()
    area = {"FullPanoWidthPixels": 2048, "FullPanoHeightPixels": 1024, "CroppedAreaTopPixels": 200}
    tags = {"ProjectionType": "equirectangular", "CroppedAreaImageWidthPixels": 2048} | area
    photo = tagged(image[200:900], **tags)
    world = engine().start(photo)
    assert psnr(world.frame, paint(CAMERA.rays())[0]) > 30
    up = make_pose(pitch_deg=90)
    assert not world.state.cloud.real().render(up, CAMERA).seen[120, 208]
    assert open_input(photo, SIZE, projection="perspective").panorama is None
    half = tagged(image[200:600, :1024], **tags | {"CroppedAreaImageWidthPixels": 1024})
    assert open_input(half, SIZE).panorama is None


POSES = np.stack([make_pose((0.2 * i, 0, 0), yaw_deg=50 * i) for i in range(3)])


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips") / "room"
    frames, depths = zip(*(room(CAMERA, pose) for pose in POSES), strict=True)
    elsewhere = make_pose((5, 1, 2), 30, 10) @ POSES
    write_posed_clip(folder, PosedClip(np.stack(frames), elsewhere, CAMERA, list(depths)))
    return folder


def as_nerfstudio(folder, target, **lens):
    shutil.copytree(folder, target)
    frames = [
        {
            "file_path": "./" + frame["image"],
            "depth_file_path": frame["depth"],
            "transform_matrix": (frame["camera_to_world"] * np.array([1, -1, -1, 1])).tolist(),
        }
        for frame in json.loads((target / "cameras.json").read_text())["frames"]
    ]
    names = "w", "h", "fl_x", "fl_y", "cx", "cy"
    lens |= dict(zip(names, (*SIZE, *CAMERA.intrinsics), strict=True))
    (target / "cameras.json").unlink()
    (target / "transforms.json").write_text(json.dumps(lens | {"frames": frames[::-1]}))
    return target


def zipped(folder):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for path in folder.rglob("*.*"):
            archive.write(path, path.relative_to(folder.parent))
    return file.getvalue()


@pytest.mark.parametrize("form", ["folder", "nerfstudio's zip"])
def test_a_clips_world_holds_all_of_its_views(ours, tmp_path, form):
    clip = ours if form == "folder" else zipped(as_nerfstudio(ours, tmp_path / "clip"))
    scene = Scene.from_bytes(open_input(None, SIZE, clip=clip).to_bytes())
    world = engine().restore(engine().start(scene).snapshot())
    assert psnr(world.frame, room(CAMERA)[0]) > 50
    between = make_pose((0.3, 0, 0), yaw_deg=75)
    step, (image, depth) = seen_from(world, between), room(CAMERA, between)
    assert psnr(step.frames[0, 20:-20], image[20:-20]) > 26
    assert np.mean(np.abs(step.depth / depth - 1) < 0.02) > 0.95


def test_a_lens_that_distorts_is_undone(ours, tmp_path):
    folder = as_nerfstudio(ours, tmp_path / "clip", k1=-0.1)
    picture = np.zeros((*SIZE[::-1], 3), np.uint8)
    picture[:, round(CAMERA.cx + CAMERA.fx * 0.8 * (1 - 0.1 * 0.8**2))] = 255
    Image.fromarray(picture).save(folder / "frames/000.png")
    column = open_input(None, SIZE, clip=folder).image[120, :, 0].argmax()
    assert column == pytest.approx(CAMERA.cx + CAMERA.fx * 0.8, abs=1.5)


def changed(folder, target, change):
    shutil.copytree(folder, target)
    index = json.loads((target / "cameras.json").read_text())
    change(index)
    (target / "cameras.json").write_text(json.dumps(index))
    return target


def test_only_what_a_mask_calls_seen_is_kept(ours, tmp_path):
    folder = changed(ours, tmp_path / "clip", lambda index: index["frames"][2].update(mask="m.png"))
    Image.fromarray(np.tile(np.arange(416) < 300, (240, 1))).save(folder / "m.png")
    seen = engine().start(clip=folder).state.cloud.render(POSES[2], CAMERA).seen
    assert seen[:, :290].mean() > 0.95
    assert not seen[:, 310:].any()


def test_of_a_long_clip_the_views_that_differ_most_are_kept(ours, tmp_path):
    def lengthen(index):
        path = [make_pose((0, 0, z)).tolist() for z in (*np.linspace(0, 1, 400), 5, 5, 9)]
        index["frames"] = [index["frames"][0] | {"camera_to_world": pose} for pose in path]

    views = open_input(None, (32, 16), clip=changed(ours, tmp_path / "clip", lengthen)).views
    assert len(views) == MAX_VIEWS - 1
    assert [view.pose[2, 3] for view in views[-3:]] == [1, 5, 9]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda index: index["frames"][0].pop("depth"), "first frame has no depth"),
        (lambda index: index["frames"][1].update(image="../../x.png"), r"zip has no \.\./x.png"),
        (lambda index: index["frames"][1].update(depth="cameras.json"), "001.png: The depth map"),
        (lambda index: index["frames"][1].update(camera_to_world=[[2] * 4] * 4), "1 is not rigid"),
        (lambda index: index.update(height=400), "shape of its camera"),
        (lambda index: index.update(K=[[0] * 3] * 3), "do not fit"),
        (lambda index: index.update(frames=index["frames"] * 4000), "at most 10000"),
    ],
)
def test_a_faulty_clip_is_refused(ours, tmp_path, change, said):
    with pytest.raises(InvalidInput, match=said):
        open_input(None, SIZE, clip=zipped(changed(ours, tmp_path / "clip", change)))


def test_other_faulty_starts_are_refused(ours, monkeypatch):
    photo, archive = upright_photo()[0], zipped(ours)
    for given, said in [
        ({"photo": photo, "clip": ours}, "image: leave it out"),
        ({"clip": b"words"}, "not a zip"),
        ({"clip": archive[:-40]}, "truncated or damaged"),
        ({"clip": zipped(ours / "depth")}, "has no cameras.json or transforms.json"),
        ({"clip": ours / "nowhere"}, "There is no clip"),
        ({"photo": photo, "projection": "equirectangular"}, "no whole panorama"),
        ({"photo": photo, "projection": "fisheye"}, "choose perspective or equirectangular"),
    ]:
        with pytest.raises(InvalidInput, match=said):
            engine().start(**given)
    for limit in ("_MAX_FILES", "MAX_UPLOAD_BYTES"):
        monkeypatch.setattr(clip_files, limit, 3)
        with pytest.raises(TooLarge, match="files" if limit == "_MAX_FILES" else "MB"):
            engine().start(clip=archive)


@pytest.mark.parametrize("name", ["hololens-office", "7scenes-kitchen"])
def test_between_every_fourth_frame_of_a_real_clip_the_nearest_view_is_beaten(
    real_data, tmp_path, name
):
    clip = read_posed_clip(real_data / "posed" / name)
    own = engine(replace(PREVIEW, width=clip.camera.width, height=clip.camera.height), size=None)
    write_posed_clip(
        tmp_path, PosedClip(clip.frames[::4], clip.poses[::4], clip.camera, clip.depths[::4])
    )
    fused, alone = own.start(clip=tmp_path), {i: own.start(clip.scene(i)) for i in (0, 4, 8)}
    scores = []
    for frame in (1, 2, 3, 5, 6, 7):
        pose = clip.poses[frame]
        nearest = min(alone, key=lambda i: np.linalg.norm(clip.poses[i, :3, 3] - pose[:3, 3]))
        worlds = (
            (fused, pose),
            (alone[nearest], invert(clip.poses[nearest]) @ pose),
            (alone[0], pose),
        )
        scores.append([psnr(seen_from(*world).frames[0], clip.frames[frame]) for world in worlds])
    print(f"\n{name}: fused, nearest, first {np.mean(scores, 0).round(1)}\n{np.round(scores, 1)}")
    gains = [ours - nearest for ours, nearest, _ in scores]
    assert np.mean(gains) > 0.3
    assert min(gains) > -0.5
