import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps

from worldengine.camera import Camera
from worldengine.errors import InvalidInput, TooLarge
from worldengine.io import upright
from worldengine.io.footprint import OverMemory
from worldengine.io.scene import Scene, open_scene

SIZE = 208, 120
RED, BLUE = (220, 30, 30), (30, 30, 220)


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def marked(size=SIZE):
    """Blue, with a red top left quarter."""
    image = Image.new("RGB", size, BLUE)
    image.paste(RED, (0, 0, size[0] // 2, size[1] // 2))
    return image


def with_exif(image, **tags):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base[k]: v for k, v in tags.items()})
    return saved(image, "JPEG", exif=exif)


def error_against(image, expected):
    return np.abs(image.astype(int) - np.asarray(expected)).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize(
    ("orientation", "undo"),
    [
        (2, "FLIP_LEFT_RIGHT"),
        (3, "ROTATE_180"),
        (5, "TRANSPOSE"),
        (6, "ROTATE_90"),
        (8, "ROTATE_270"),
    ],
)
def test_photos_open_upright(format, orientation, undo):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = marked((1041, 601)).transpose(Image.Transpose[undo])
    assert error_against(open_scene(saved(stored, format, exif=exif), SIZE).image, marked()) < 3


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("resample", ["NEAREST", "BILINEAR", "BICUBIC"])
def test_shrinking_in_bands_equals_shrinking_whole(orientation, resample, monkeypatch):
    monkeypatch.setattr(upright, "_BAND_PIXELS", 1000)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(150, 170, 3), dtype="B"))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    how = (24, 12), Image.Resampling[resample], (3.5, 40.25, 135.5, 106.25)
    banded = upright.Upright(image).resized(how[0], how[2], how[1], lambda band: band)
    assert np.array_equal(banded, ImageOps.exif_transpose(image).resize(*how))


def test_what_would_take_too_much_memory_is_refused_by_its_header():
    photo, memory = marked((2000, 1500)), 2_000_000
    assert open_scene(saved(photo, "JPEG"), SIZE, memory=memory)
    for costly in (claiming(2000, 1500), saved(photo, "JPEG", progressive=True)):
        with pytest.raises(OverMemory, match=r"photo would take \d+ MB"):
            open_scene(costly, SIZE, memory=memory)
    for depth in (saved(Image.new("I;16", photo.size, 9)), npy(np.ones((1500, 2000), "f2"))):
        with pytest.raises(OverMemory, match="depth map"):
            open_scene(saved(photo, "JPEG"), SIZE, depth, memory=memory)


@given(st.integers(40, 1500), st.integers(40, 1500))
def test_a_square_stays_square(width, height):
    side = min(width, height) // 8 * 2
    image = Image.new("L", (width, height))
    image.paste(
        255, ((width - side) // 2, (height - side) // 2, (width + side) // 2, (height + side) // 2)
    )
    white = open_scene(saved(image, "JPEG"), SIZE).image[..., 0] > 127
    assert white.any(0).sum() == pytest.approx(white.any(1).sum(), abs=2)
    assert white[60, 104]


@pytest.mark.parametrize("size", [(1, 1), (1, 4000), (4000, 1)])
def test_any_shape_opens(size):
    assert (open_scene(saved(Image.new("RGB", size, RED)), SIZE).image == RED).all()


@pytest.mark.parametrize(
    ("image", "format", "expected"),
    [
        (Image.new("RGB", SIZE, RED).convert("CMYK"), "JPEG", RED),
        (Image.new("RGB", SIZE, RED).quantize(), "GIF", RED),
        (Image.new("I;16", SIZE, 32896), "PNG", 128),
        (Image.new("RGBA", SIZE, (0, 0, 0, 0)), "PNG", 255),
        (Image.new("LA", SIZE, (0, 128)), "PNG", 127),
        (Image.new("1", SIZE, 1), "PNG", 255),
    ],
)
def test_every_mode_keeps_its_colour(image, format, expected):
    assert error_against(open_scene(saved(image, format), SIZE).image, expected) < 1.5


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    photo = saved(Image.new("RGB", SIZE, RED), icc_profile=swapped)
    assert error_against(open_scene(photo, SIZE).image, BLUE) < 2


@pytest.mark.parametrize(
    "tags",
    [
        {"FocalLengthIn35mmFilm": 36},
        {
            "FocalLength": 18.0,
            "FocalPlaneXResolution": 200.0,
            "FocalPlaneResolutionUnit": 4,
            "ExifImageWidth": 3600,
        },
    ],
)
def test_exif_gives_the_focal_length(tags):
    scene = open_scene(with_exif(marked((900, 600)), **tags), SIZE)
    assert scene.calibrated
    assert Scene.from_bytes(scene.to_bytes()).intrinsics_source == "exif"
    assert scene.camera.intrinsics == pytest.approx((208, 208, 104, 60))


def test_given_intrinsics_outrank_exif_and_follow_the_crop():
    photo = with_exif(marked((416, 416)), FocalLengthIn35mmFilm=36)
    scene = open_scene(photo, SIZE, intrinsics="300, 310, 200, 208")
    assert scene.camera.intrinsics == pytest.approx((150, 155, 100, 60))
    assert scene.intrinsics_source == "given"


def test_the_lens_in_exif_can_be_declined():
    photo = with_exif(marked(), FocalLengthIn35mmFilm=200)
    scene = open_scene(photo, SIZE, intrinsics="ignore-exif")
    assert (scene.camera, scene.intrinsics_source) == (Camera.centred(*SIZE), "default")


@pytest.mark.parametrize("intrinsics", ["1,2,3", "a,b,c,d", "0.5,0.9,0.5,0.5", "nan,100,104,60"])
def test_unusable_intrinsics_are_refused(intrinsics):
    with pytest.raises(InvalidInput, match="intrinsics"):
        open_scene(marked(), SIZE, intrinsics=intrinsics)


def test_a_stored_scene_is_the_same_with_or_without_location_tags():
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (48.0, 51.0, 24.0)
    stored = open_scene(saved(marked(), exif=exif), SIZE).to_bytes()
    assert stored == open_scene(saved(marked()), SIZE).to_bytes()
    assert (Scene.from_bytes(stored).image == marked()).all()


def claiming(width, height):
    png = bytearray(saved(marked()))
    struct.pack_into(">II", png, 16, width, height)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    return bytes(png)


NOISE = Image.effect_noise(SIZE, 60)
BAD_PHOTOS = {
    "empty": (lambda: b"", InvalidInput, "empty"),
    "text": (lambda: b"<svg></svg>", InvalidInput, "not an image"),
    "half a JPEG": (lambda: saved(NOISE, "JPEG")[:5000], InvalidInput, "truncated"),
    "half a PNG": (lambda: saved(NOISE)[:5000], InvalidInput, "truncated"),
    "half a WebP": (lambda: saved(NOISE, "WEBP")[:5000], InvalidInput, "truncated"),
    "heavy": (lambda: saved(NOISE) + bytes(50_000_000), TooLarge, "50 MB"),
    "large": (lambda: claiming(11_000, 11_000), TooLarge, "120 megapixels"),
    "vast": (lambda: claiming(90_000, 90_000), TooLarge, "120 megapixels"),
    "missing": (lambda: "no-such-photo.jpg", InvalidInput, "No such file"),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("case", BAD_PHOTOS)
def test_a_bad_photo_is_refused_with_its_cause(case):
    make, error, cause = BAD_PHOTOS[case]
    with pytest.raises(error, match=cause):
        open_scene(make(), SIZE)


def test_depth_forms_agree_and_keep_edges_and_holes():
    metres = np.full((416, 416), 2.0)
    metres[:, 209:], metres[:, :40] = 8, 0
    forms = [
        saved(Image.fromarray((metres * 1000).astype(np.uint16))),
        npy(metres),
        npy(np.asfortranarray(np.where(metres > 0, metres, np.nan), ">f4")[..., None]),
    ]
    for form in forms:
        depth = open_scene(marked((416, 416)), SIZE, form).depth
        assert np.unique(depth.round(3)).tolist() == [0, 2, 8]
        assert (depth[:, :20] == 0).all()


@pytest.mark.parametrize(
    ("depth", "cause"),
    [
        (npy(np.ones((208, 120))), "shape"),
        (saved(Image.new("L", SIZE, 9)), "16-bit"),
        (npy(np.zeros((120, 208))), "no known depth"),
        (npy(-np.ones((120, 208))), "negative"),
        (npy(np.full((120, 208), 3000, np.uint16)), "millimetres"),
        (npy(np.tile(np.uint8([9, 90, 90, 255]), (120, 52))), "millimetres"),
        (npy(np.tile(np.float32([3000, np.nan]), (120, 104))), "millimetres"),
        (npy(np.ones((120, 208)))[:999], "truncated"),
        (npy(np.array([{}])), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_depth_map_is_refused_with_its_cause(depth, cause):
    with pytest.raises(InvalidInput, match=cause):
        open_scene(marked(), SIZE, depth)


@pytest.mark.parametrize(
    ("values", "write", "scale"),
    [
        (np.uint16([2000, 65535]), Image.fromarray, None),
        (np.uint16([10_000, 0]), Image.fromarray, 5000),
        (np.uint16([512, 65535]), npy, 256),
        (np.float32([2000, 65535]), npy, 1000),
        (np.float32([2, np.nan]), lambda values: saved(Image.fromarray(values), "TIFF"), None),
    ],
)
def test_depth_has_its_scale_and_its_marks_for_no_reading(values, write, scale):
    depth = open_scene(marked(), SIZE, write(np.tile(values, (120, 104))), depth_scale=scale).depth
    assert np.unique(depth.round(4)).tolist() == [0, 2]


@pytest.mark.parametrize(("depth", "scale"), [(None, 5000), *((np.ones(SIZE), s) for s in (0, -1))])
def test_a_scale_that_cannot_apply_is_refused(depth, scale):
    with pytest.raises(InvalidInput, match="depth_scale"):
        open_scene(marked(), SIZE, depth, depth_scale=scale)


@pytest.mark.parametrize(("width", "height"), [(256, 192), (125, 93), (2000, 1500)])
def test_a_depth_map_of_the_photos_shape_lines_up_at_any_size(width, height):
    metres = np.full((height, width), 8.0)
    metres[: height // 2, : width // 2] = 2
    scene = open_scene(marked((1000, 750)), SIZE, metres)
    assert np.unique(scene.depth.round()).tolist() == [2, 8]
    assert ((scene.depth < 5) == (scene.image[..., 0] > 125)).mean() > 0.99


def test_an_aerial_depth_map_is_not_taken_for_millimetres():
    depth = np.linspace(400, 900, 120 * 208).reshape(120, 208)
    np.testing.assert_allclose(open_scene(marked(), SIZE, depth).depth, depth, rtol=1e-5)


def test_every_real_file_opens(real_data):
    files = [*(real_data / "image-forms").iterdir(), *(real_data / "photos").glob("*.jpg")]
    images = {file.name: open_scene(file, SIZE).image.astype(int) for file in files}
    assert len(images) >= 20
    assert all(image.shape == (120, 208, 3) and image.std() > 10 for image in images.values())
    sky = images["exif-orientation-6.jpg"][:30, :80].mean((0, 1))
    assert sky[2] > 180 > sky[0]
    letters = images["cmyk.jpg"].max((0, 1))
    assert letters[0] > 200 > 100 > letters[2]
    assert open_scene(real_data / "image-forms/phone.heic", SIZE).camera.fx == pytest.approx(
        224, abs=1
    )
