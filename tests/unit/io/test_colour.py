"""HDR and wide-gamut photos, and HEIC's container."""

import io
import struct
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from worldengine.errors import InvalidInput
from worldengine.io.scene import open_scene

INPUTS = Path(__file__).parents[2] / "data" / "inputs"
SIZE = 64, 64


def colour_of(photo):
    return open_scene(photo, SIZE).image.mean((0, 1))


def tagged_png(colour, primaries, transfer):
    chunks, file = PngImagePlugin.PngInfo(), io.BytesIO()
    chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
    Image.new("RGB", SIZE, colour).save(file, "PNG", pnginfo=chunks)
    return file.getvalue()


def box(kind, *parts):
    body = b"".join(parts)
    return struct.pack(">I4s", 8 + len(body), kind) + body


def heic(pixels, primaries=1, transfer=13):
    """x265's picture in the least container. A second item, as a gain map is, claims to be PQ."""
    height, width, _ = pixels.shape
    with av.open(video := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx265", 1, {"x265-params": "log-level=none:pools=none"})
        stream.codec_context.width, stream.codec_context.height = width, height
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels)), *stream.encode()])
    with av.open(io.BytesIO(video.getvalue())) as container:
        config, coded = container.streams[0].codec_context.extradata, bytes(next(container.demux()))
    properties = [
        box(b"colr", b"nclx", struct.pack(">3HB", 9, 16, 6, 0)),
        box(b"hvcC", config),
        box(b"ispe", struct.pack(">3I", 0, width, height)),
        box(b"colr", b"nclx", struct.pack(">3HB", primaries, transfer, 6, 0)),
    ]
    owners = struct.pack(">2I H4B H2B", 0, 2, 1, 3, 0x82, 3, 4, 2, 1, 1)
    entries = [(1, b"hvc1"), (2, b"mime")]
    items = [box(b"infe", struct.pack(">B3x2H4s2x", 2, item, 0, kind)) for item, kind in entries]

    def head(offset):
        places = [struct.pack(">3H2I", item, 0, 1, offset, len(coded)) for item, _ in entries]
        return box(b"ftyp", b"heic", bytes(4), b"mif1heic") + box(
            b"meta",
            bytes(4),
            box(b"hdlr", bytes(8), b"pict", bytes(13)),
            box(b"pitm", struct.pack(">IH", 0, 1)),
            box(b"iloc", struct.pack(">I2H", 0, 0x4400, 2), *places),
            box(b"iinf", struct.pack(">IH", 0, 2), *items),
            box(b"iprp", box(b"ipco", *properties), box(b"ipma", owners)),
        )

    return head(len(head(0)) + 8) + box(b"mdat", coded)


@pytest.mark.parametrize("name", ["hdr-pq.avif", "hdr-pq.png"])
def test_a_pq_photo_has_the_colour_of_its_sdr_original(name):
    assert colour_of(INPUTS / name) == pytest.approx((200, 60, 40), abs=4)


def test_a_heic_is_read_by_its_main_pictures_codes():
    pixels = np.full((64, 64, 3), (123, 87, 68), np.uint8)
    assert colour_of(heic(pixels, 9, 16)) == pytest.approx((200, 60, 40), abs=8)
    assert colour_of(heic(pixels)) == pytest.approx((123, 87, 68), abs=3)


@pytest.mark.parametrize(
    ("colour", "codes", "expected"),
    [
        ((97, 97, 97), (9, 18), 100),  # BT.2408's grey card: 38% in HLG and PQ, and 26 of 203 nits
        ((97, 97, 97), (9, 16), 100),
        ((234, 51, 35), (12, 13), (255, 0, 0)),  # sRGB's red in Display P3
        ((200, 60, 40), (1, 13), (200, 60, 40)),
    ],
)
def test_each_named_space_is_converted(colour, codes, expected):
    np.testing.assert_allclose(colour_of(tagged_png(colour, *codes)), expected, atol=3)


def test_highlights_above_white_stay_apart():
    white, brighter, sun = (colour_of(tagged_png((v,) * 3, 9, 16))[0] for v in (148, 166, 255))
    assert 235 < white < brighter < sun == 255


def test_an_icc_profile_may_name_hdr():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile, file = srgb + b"cicp" + bytes([0, 0, 0, 0, 9, 16, 0, 1]), io.BytesIO()
    Image.new("RGB", SIZE, (123, 87, 68)).save(file, "PNG", icc_profile=profile)
    assert colour_of(file.getvalue()) == pytest.approx((200, 60, 40), abs=4)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("format", ["HEIC", "JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP"])
def test_a_file_cut_anywhere_is_refused(format):
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    if format == "HEIC":
        data = heic(pixels)
        assert open_scene(data + b"a phone's own trailer", SIZE).image.std() > 20
    else:
        Image.fromarray(pixels).save(file := io.BytesIO(), format)
        data = file.getvalue()
    for kept in np.linspace(40, len(data) - 40, 12, dtype=int):
        with pytest.raises(InvalidInput, match="truncated"):
            open_scene(data[:kept], SIZE)


def test_a_phones_tiled_heic_is_refused_when_cut(real_data):
    data = (real_data / "image-forms/phone.heic").read_bytes()
    for share in (0.3, 0.9, 0.999):
        with pytest.raises(InvalidInput, match="truncated"):
            open_scene(data[: int(len(data) * share)], SIZE)
