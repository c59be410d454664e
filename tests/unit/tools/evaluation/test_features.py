import numpy as np
import pytest
import torch

from worldengine.errors import ModelUnavailable
from worldengine.io.scene import open_scene
from worldengine.samples import SAMPLES
from worldengine.tools.evaluation.features import ImageFeatures, VideoFeatures


def picture(name):
    return open_scene(SAMPLES[name].image, (416, 240)).image


def test_dinov2_knows_a_shifted_place_from_another_place():
    try:
        dino = ImageFeatures("facebook/dinov2-small")
    except ModelUnavailable as error:
        pytest.skip(str(error))
    trail = picture("trail")

    assert dino.similarity([trail[:, 16:]], [trail[:, :-16]]) > 0.9
    assert dino.similarity([trail], [picture("street")]) < 0.3


class LikeI3D(torch.nn.Module):
    """Takes the published file's arguments, and reports what it was given."""

    def forward(self, x, rescale: bool, resize: bool, return_features: bool):
        assert return_features
        assert not rescale
        assert not resize
        return torch.cat([torch.tensor(x.shape), x[0, :, 0, 0, 0], x[0, :, -1, 0, 0]])[None]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_i3d_gets_sixteen_frames_of_224_pixels_from_minus_one_to_one(tmp_path):
    torch.jit.script(LikeI3D()).save(tmp_path / "i3d.pt")
    video = np.zeros((40, 48, 80, 3), np.uint8)
    video[0, ..., 0] = video[-1, ..., 2] = 255

    vector = VideoFeatures(str(tmp_path / "i3d.pt")).embed(video)

    assert vector.tolist() == [1, 3, 16, 224, 224, 1, -1, -1, -1, -1, 1]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_the_wrong_kind_of_network_is_refused_by_name(tmp_path, tiny_dino):
    (tmp_path / "notes.pt").write_text("not a network")

    with pytest.raises(ModelUnavailable, match="not a video encoder"):
        VideoFeatures(tiny_dino)
    with pytest.raises(ModelUnavailable, match="not a TorchScript file"):
        VideoFeatures(str(tmp_path / "notes.pt"))
    with pytest.raises(ModelUnavailable, match="Cannot load the feature network"):
        ImageFeatures(str(tmp_path))
