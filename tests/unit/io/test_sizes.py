"""Each world's own size and rate."""

import io

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from tests.support.checkpoints import SIZE, tiny_engine, tiny_world
from tests.support.devices import TapeCapture, use
from worldengine import Engine
from worldengine.errors import InvalidInput
from worldengine.io.sizes import choose_fps, choose_size, fitted
from worldengine.models.magicworld.specs import MAGICWORLD
from worldengine.models.preview.specs import PREVIEW
from worldengine.runtime.accelerator import Accelerator


@pytest.mark.parametrize(
    ("model", "asked", "photo", "expected"),
    [
        (PREVIEW, None, (3000, 4000), (832, 480)),
        (PREVIEW, "1080x1920", (4000, 3000), (1080, 1920)),
        (PREVIEW, "auto", (3000, 4000), (548, 730)),
        (PREVIEW, "auto", (9000, 10), (1920, 16)),
        (PREVIEW, "auto", None, (832, 480)),
        (MAGICWORLD, None, (3000, 4000), (832, 480)),
        (MAGICWORLD, "auto", (3000, 4000), (480, 832)),
        (MAGICWORLD, "auto", (1000, 1000), (832, 480)),
        (MAGICWORLD, (480, 832), (4000, 3000), (480, 832)),
    ],
)
def test_a_size_is_the_one_asked_for_or_the_nearest_to_the_photo(model, asked, photo, expected):
    assert fitted(choose_size(model, asked), photo) == expected


@pytest.mark.parametrize(
    ("choose", "model", "asked", "cause"),
    [
        (choose_size, PREVIEW, "1922x1080", "16 to 1920"),
        (choose_size, PREVIEW, "641x480", "even"),
        (choose_size, PREVIEW, "large", "WIDTHxHEIGHT"),
        (choose_size, MAGICWORLD, "1280x720", "832x480 or 480x832"),
        (choose_fps, PREVIEW, 61, "from 8 to 60"),
        (choose_fps, MAGICWORLD, 24, "only 16"),
    ],
)
def test_what_a_model_does_not_make_is_refused_with_what_it_does(choose, model, asked, cause):
    with pytest.raises(InvalidInput, match=cause):
        choose(model, asked)


def test_a_world_keeps_its_size_and_rate_through_a_snapshot():
    exif, photo = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.effect_noise((200, 150), 60).save(photo, "JPEG", exif=exif)
    engine = Engine("preview", size=(96, 64))
    world = engine.restore(engine.start(photo.getvalue(), size="auto", fps=32).snapshot())
    steps = list(world.act({"keys": "w", "seconds": 0.5}))
    assert np.concatenate([step.frames for step in steps]).shape == (16, 90, 68, 3)
    assert world.pose[2, 3] == pytest.approx(0.8)


@pytest.mark.parametrize("model", ["magicworld", "magicworld-fast"])
def test_an_upright_world_beside_a_wide_one_has_the_frames_of_an_upright_engine(model):
    engine = tiny_engine(model)
    wide, upright = tiny_world(engine), tiny_world(engine, size=SIZE[::-1])
    alone = tiny_world(tiny_engine(model, size=SIZE[::-1]))
    for key in "wd":
        wide.step(key)
        assert np.array_equal(upright.step(key).frames, alone.step(key).frames)
    assert engine.restore(upright.snapshot()).frame.shape == (*SIZE, 3)
    assert upright.setup.identity == wide.setup.identity


def test_an_upright_world_adds_one_set_of_graphs_and_no_more():
    def frames(engine):
        worlds = [tiny_world(engine, size=size) for size in (SIZE[::-1], SIZE, SIZE[::-1])]
        return [world.step(key).frames.tobytes() for key in "wda" for world in worlds]

    capture = TapeCapture()
    graphed = use(tiny_engine("magicworld-fast"), Accelerator(torch.device("cpu"), capture=capture))
    assert frames(graphed) == frames(tiny_engine("magicworld-fast"))
    assert capture.captures == 12
