import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support.checkpoints import SIZE, tiny_weights
from tests.support.clips import write_posed_clip
from tests.support.faulty import faulty, steps_taken
from worldengine.camera import Camera, make_pose
from worldengine.io.posed import PosedClip
from worldengine.io.video import read_mp4
from worldengine.models.magicworld.specs import MAGICWORLD
from worldengine.models.preview.specs import PREVIEW
from worldengine.procedural import photograph
from worldengine.settings import Options, Settings
from worldengine.tools.evaluation import vbench
from worldengine.tools.evaluation.features import ImageFeatures, VideoFeatures
from worldengine.tools.evaluation.results import ALL, Results
from worldengine.tools.evaluation.run import Run
from worldengine.tools.evaluation.variants import Variant
from worldengine.tools.evaluation.walks import Suite, find_clips, find_photos, plan

STREET = [photo for photo in find_photos(None) if photo.name == "street"]


def variant(fault, size=(64, 48)):
    return Variant(fault, faulty(fault), Settings(), Options(size=size, depth_model="layout"))


def walks(suite, *routes):
    return [w for w in plan({suite}, STREET, [], PREVIEW) if not routes or w.route in routes]


def means(results, suite):
    return [one.summary[suite][ALL] for one in results.variants]


def test_revisit_catches_a_colour_ramp_a_frozen_video_and_seams(tmp_path, tiny_dino):
    variants = [variant(fault) for fault in ("sound", "ramp", "frozen", "pulsing")]
    run = Run(tmp_path, ImageFeatures(tiny_dino))

    results = run.evaluate(variants, walks(Suite.REVISIT, "full turn"))
    sound, ramp, frozen, pulsing = means(results, Suite.REVISIT)

    assert sound["return_psnr"] > 40 > 25 > ramp["return_psnr"]
    assert sound["return_similarity"] > 0.9999 > ramp["return_similarity"]
    assert sound["colour_drift"] < 0.5 < 10 < ramp["colour_drift"]
    assert sound["seam_flicker"] < 1.3 < 10 < pulsing["seam_flicker"]
    assert (sound["frozen"], frozen["frozen"]) == (0, 1)
    assert "return_psnr" not in frozen


def test_camera_control_catches_a_model_that_goes_the_other_way(tmp_path):
    variants = [variant(fault, (192, 112)) for fault in ("sound", "backwards")]

    results = Run(tmp_path).evaluate(variants, walks(Suite.CAMERA, "turn"))
    sound, backwards = means(results, Suite.CAMERA)

    assert sound["rot_err"] < 0.3
    assert backwards["rot_err"] == pytest.approx(16 * np.radians(40), rel=0.05)
    assert sound["unrecovered"] == backwards["unrecovered"] == 0


def test_posed_clips_rank_a_sound_model_over_a_frozen_one(tmp_path, tiny_videomae):
    camera = Camera.centred(64, 48)
    poses = np.stack([make_pose((0, 0, 0.5 * i)) for i in range(4)])
    for seed in (4, 5):
        frames, depths = zip(
            *(photograph(seed, camera, p, kind="room") for p in poses), strict=True
        )
        clip = PosedClip(np.stack(frames), poses, camera, list(depths))
        write_posed_clip(tmp_path / "clips" / str(seed), clip)
    planned = plan({Suite.POSED}, [], find_clips(tmp_path / "clips"), PREVIEW)
    run = Run(tmp_path, video_features=VideoFeatures(tiny_videomae))

    sound, frozen = means(run.evaluate([variant("sound"), variant("frozen")], planned), Suite.POSED)

    assert sound["psnr"] > frozen["psnr"] + 3
    assert sound["ssim"] > frozen["ssim"] + 0.1
    assert sound["fvd"] < frozen["fvd"] / 2
    assert frozen["psnr"] == pytest.approx(frozen["still_psnr"], abs=0.1)
    assert frozen["unrecovered"] == 1
    assert sound["depth_error"] > 0.05
    assert frozen["estimated_psnr"] == frozen["psnr"]


def test_the_way_there_shows_distortion_that_the_return_hides(tmp_path):
    """The same photo with its true depth, and with depth that ripples."""
    true, rows = np.load(STREET[0].depth), np.arange(480)[:, None]
    np.save(tmp_path / "rippled.npy", (true.clip(max=8) * (1 + 0.3 * np.sin(rows / 6))).astype("f"))
    [walk] = walks(Suite.REVISIT, "orbit and back")
    rippled = replace(walk, source=replace(walk.source, depth=tmp_path / "rippled.npy"))
    preview = Variant(
        "preview", PREVIEW, Settings(), Options(size=(416, 240), depth_model="relief")
    )

    sound, bent = Run(tmp_path).evaluate([preview], [walk, rippled]).variants[0].walks

    assert sound.depth_source == "given"
    assert min(sound.scores["return_psnr"], bent.scores["return_psnr"]) > 60
    assert bent.scores["shapes_kept"] < sound.scores["shapes_kept"] / 2


def test_fidelity_tells_an_approximation_from_an_exact_change(tmp_path):
    default = variant("sound")
    variants = [default, *map(default.changed, ["eager=on", "turbo=fp8", "size=128x96"])]

    results = Run(tmp_path).evaluate(variants, walks(Suite.FIDELITY))
    own, exact, coarse, larger = means(results, Suite.FIDELITY)

    assert "psnr" not in own
    assert (exact["psnr"], exact["ssim"]) == (100, pytest.approx(1))
    assert 25 < coarse["psnr"] < 40
    assert 20 < larger["psnr"] < 60


def test_an_interrupted_run_resumes_and_repeats_no_walk(tmp_path):
    variants, planned = [variant("sound")], walks(Suite.WORLDBENCH)[:3]

    def interrupt():
        if len(list(tmp_path.rglob("*.json"))) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Run(tmp_path, on_walk=interrupt).evaluate(variants, planned)
    steps_taken.clear()
    results = Run(tmp_path).evaluate(variants, planned)

    assert [request.number for request in steps_taken].count(1) == 1
    assert Results.model_validate_json((tmp_path / "results.json").read_bytes()) == results
    assert [len(read_mp4(tmp_path / w.video)) for w in results.variants[0].walks] == [225] * 3


def test_changed_inputs_never_reuse_old_scores(tmp_path):
    default, [walk] = variant("sound"), walks(Suite.FIDELITY)
    other = find_photos(None)[0]
    changes = [
        (default, walk),
        (default.changed("seed=1", default.name), walk),
        (default, replace(walk, source=replace(walk.source, prompt="snow"))),
        (default, replace(walk, source=replace(walk.source, path=other.path, depth=None))),
    ]
    for one, planned in changes:
        steps_taken.clear()
        Run(tmp_path).evaluate([one], [planned])
        assert steps_taken


def test_a_failed_walk_is_reported_and_tried_again(tmp_path):
    for _ in range(2):
        steps_taken.clear()
        results = Run(tmp_path).evaluate([variant("failing")], walks(Suite.FIDELITY))

        assert len(steps_taken) == 1
        assert results.variants[0].walks[0].error == "The step yielded NaN."
        assert results.variants[0].summary == {}


def score_as_vbench_does(command, stamp, **scores):
    words = shlex.split(command)
    flags = dict(zip(words[2::2], words[3::2], strict=True))
    assert flags["--mode"] == "custom_input"
    videos = list(Path(flags["--videos_path"]).iterdir())
    assert all(len(read_mp4(video)) == 225 for video in videos)
    each = [{"video_path": str(video), "video_results": 1.0} for video in videos]
    scored = {name: [scores.get(name, 0.5), each] for name in flags["--dimension"].split()}
    file = Path(flags["--output_path"], f"results_{stamp}_eval_results.json")
    file.write_text(json.dumps(scored))


def test_vbench_scores_are_folded_in_only_for_the_videos_they_were_taken_on(tmp_path):
    def evaluate(count):
        planned = walks(Suite.WORLDBENCH)[:count]
        return Run(tmp_path / "a folder").evaluate([variant("sound")], planned).variants[0]

    command = evaluate(2).vbench_command
    score_as_vbench_does(command, "2027-01-01-09:00:00", imaging_quality=0.1)
    score_as_vbench_does(command, "2027-01-01-10:00:00", imaging_quality=0.8)

    assert evaluate(2).vbench == dict.fromkeys(vbench.DIMENSIONS, 0.5) | {
        "imaging_quality": 0.8,
        "mean": pytest.approx(0.55),
    }
    assert evaluate(1).vbench == {}
    score_as_vbench_does(command, "2027-01-01-11:00:00")
    assert evaluate(1).vbench["mean"] == 0.5


def test_the_ablations_each_change_a_released_layout_model(tmp_path):
    options = Options(
        weights=tiny_weights(), size=SIZE, depth_model="layout", cache=tmp_path, device="cpu"
    )
    default = Variant("default", MAGICWORLD, Settings(steps=1), options)

    results = Run(tmp_path).evaluate([default, *default.ablations()], walks(Suite.FIDELITY))
    _, no_guide, no_history, random_history, bare = means(results, Suite.FIDELITY)

    assert no_guide["first_psnr"] < 100
    assert bare["first_psnr"] < 100
    # The first step has no history to retrieve.
    assert no_history["psnr"] < no_history["first_psnr"] == 100
    assert random_history["psnr"] < random_history["first_psnr"] == 100
