import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from worldengine.errors import InvalidInput
from worldengine.models.preview.specs import PREVIEW
from worldengine.samples import SAMPLES
from worldengine.settings import Options, Settings
from worldengine.tools.evaluation import vbench
from worldengine.tools.evaluation.variants import Variant
from worldengine.tools.evaluation.walks import Suite, find_clips, find_photos, plan

DEFAULT = Variant("default", PREVIEW, Settings(seed=3), Options(eager=True))


def test_a_variant_changes_settings_and_options_and_keeps_the_rest():
    variant = DEFAULT.changed("memory=on turbo=fp8,tiny-vae size=64x48 depth-model='my depth'")

    assert variant.settings == Settings(seed=3, memory=True)
    assert variant.options == DEFAULT.options.model_copy(
        update={"turbo": {"fp8", "tiny-vae"}, "size": (64, 48), "depth_model": "my depth"}
    )
    assert variant.changed("turbo=").options.turbo == set()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("memory", "name=value"),
        ("memroy=on", "no setting 'memroy'"),
        ("steps=0", "steps"),
        ("turbo=fp4", "turbo"),
        ("model=nothing", "no model"),
    ],
)
def test_a_bad_variant_is_refused_with_its_cause(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        DEFAULT.changed(text)


def test_ablations_are_the_papers_four_and_need_a_model_that_has_them():
    rows = replace(DEFAULT, spec=replace(PREVIEW, name="full", bare="preview")).ablations()

    assert [(row.spec.name, row.settings.guide, row.settings.history) for row in rows] == [
        ("full", False, "similar"),
        ("full", True, "none"),
        ("full", True, "random"),
        ("preview", True, "similar"),
    ]
    with pytest.raises(InvalidInput, match="no trained guide"):
        DEFAULT.ablations()


def test_worldbench_is_five_groups_of_seven_steps_of_32_frames_for_each_photo():
    walks = plan({Suite.WORLDBENCH}, find_photos(None), [], PREVIEW)

    assert len({(walk.source.name, walk.route) for walk in walks}) == 5 * len(SAMPLES)
    assert {len(walk.poses) for walk in walks} == {1 + 7 * 32}


def test_every_revisit_leaves_and_ends_on_the_photos_pose():
    for walk in plan({Suite.REVISIT}, find_photos(None)[:1], [], PREVIEW):
        assert np.abs(walk.poses - np.eye(4)).max() >= 1.99
        np.testing.assert_allclose(walk.poses[-1], np.eye(4), atol=1e-9)


def test_a_folder_gives_its_photos_with_their_captions(tmp_path):
    for name in ("b.JPG", "a.jpeg", "._a.jpeg", "notes.txt"):
        shutil.copy(SAMPLES["trail"].image, tmp_path / name)
    (tmp_path / "captions.json").write_text(json.dumps({"b.JPG": "Hügel"}), "utf-8-sig")

    assert [(p.name, p.prompt) for p in find_photos(tmp_path)] == [
        ("a.jpeg", ""),
        ("b.JPG", "Hügel"),
    ]


def test_bad_inputs_are_named_before_any_walk(tmp_path):
    with pytest.raises(InvalidInput, match="no photos"):
        find_photos(tmp_path)
    with pytest.raises(InvalidInput, match="no posed clip"):
        find_clips(tmp_path)
    (tmp_path / "cut.jpg").write_bytes(SAMPLES["trail"].image.read_bytes()[:5000])
    with pytest.raises(InvalidInput, match=r"cut\.jpg"):
        plan({Suite.CAMERA}, find_photos(tmp_path), [], PREVIEW)
    (tmp_path / "captions.json").write_text("[]")
    with pytest.raises(InvalidInput, match=r"captions\.json"):
        find_photos(tmp_path)


def test_the_papers_rows_average_to_its_overall_scores():
    overall = [row["mean"] for row in vbench.paper_scores().values()]

    assert overall == pytest.approx([0.8412, 0.8305, 0.8391, 0.8398, 0.8238, 0.8172], abs=6e-5)
