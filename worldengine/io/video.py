"""H.264 in MP4: a fragment for each step, and whole files made from fragments."""

import io
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image

from worldengine.arrays import Pixels
from worldengine.errors import InvalidInput

_CRF = 23
# A step is encoded whole, so threads that each take a frame delay nothing. Their number is fixed,
# since the bytes may depend on it.
_X264 = {"preset": "superfast", "tune": "zerolatency", "threads": "4", "thread_type": "frame"}
_FRAGMENTED = {"movflags": "empty_moov+default_base_moof+frag_custom+skip_trailer"}
_SEEKABLE = {"movflags": "faststart"}


@dataclass(frozen=True)
class Segment:
    """One step's video, which starts with a key frame at time 0.

    `init` depends only on the frame size and rate, so any worker can continue a stream.
    A player appends fragments in Media Source Extensions' `sequence` mode.
    """

    init: bytes
    fragment: bytes


def encode_segment(frames: Pixels, fps: int) -> Segment:
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4", options=_FRAGMENTED) as container:
        _encode(container, [frames], fps, _CRF)
    data = buffer.getvalue()
    start = 0
    while data[start + 4 : start + 8] != b"moof":
        start += int.from_bytes(data[start : start + 4])
    return Segment(data[:start], data[start:])


def write_mp4(path: Path, clips: Iterable[Pixels], fps: int, crf: int = _CRF) -> None:
    """Encode clips of `[T, H, W, 3]` as they arrive. `path` appears only when it is whole."""
    with TemporaryDirectory(dir=path.parent, prefix=".worldengine-") as folder:
        partial = Path(folder, "partial.mp4")
        with av.open(partial, "w", options=_SEEKABLE) as container:
            _encode(container, clips, fps, crf)
        partial.replace(path)


def join(segments: Iterable[Segment]) -> Iterator[bytes]:
    """An ordinary, seekable MP4 of the segments, in pieces. Nothing is re-encoded."""
    with TemporaryDirectory(prefix="worldengine-") as folder:
        path = Path(folder, "joined.mp4")
        with (
            av.open(_Reader(_in_sequence(segments)), "r", "mp4") as source,
            av.open(path, "w", options=_SEEKABLE) as target,
        ):
            stream = target.add_stream_from_template(source.streams.video[0])
            for packet in source.demux():
                if packet.size:
                    packet.stream = stream
                    target.mux(packet)
        file = path.open("rb")
    with file:
        while piece := file.read(1 << 20):
            yield piece


def read_mp4(source: Path | bytes) -> Pixels:
    try:
        with av.open(io.BytesIO(source) if isinstance(source, bytes) else source, "r") as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return np.asarray(np.stack(frames), np.uint8)
    except (av.FFmpegError, IndexError, ValueError) as error:
        raise InvalidInput(f"Cannot read the video: {error}.") from error


def encode_png(frame: Pixels) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _encode(
    container: av.container.OutputContainer, clips: Iterable[Pixels], fps: int, crf: int
) -> None:
    stream = container.add_stream("libx264", fps, _X264 | {"crf": str(crf)})
    assert isinstance(stream, av.VideoStream)
    # BT.601 at limited range, tagged as sRGB: untagged, browsers shift colours by up to 26/255.
    codec = stream.codec_context
    codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range = 6, 1, 13, 1
    converter = VideoReformatter()
    for number, pixels in enumerate(frame for clip in clips for frame in clip):
        if number == 0:
            codec.height, codec.width, _ = pixels.shape
        frame = converter.reformat(
            av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU601,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )
        frame.pts, frame.time_base, frame.duration = number, Fraction(1, fps), 1
        container.mux(stream.encode(frame))
    container.mux(stream.encode())


def _in_sequence(segments: Iterable[Segment]) -> Iterator[bytes]:
    """One fragmented MP4, with each fragment's start time moved to the end of the one before."""
    start = 0
    for segment in segments:
        if start == 0:
            yield segment.init
        data = bytearray(segment.fragment)
        (frame_duration,) = struct.unpack_from(">I", data, data.index(b"tfhd") + 12)
        (frames,) = struct.unpack_from(">I", data, data.index(b"trun") + 8)
        struct.pack_into(">Q", data, data.index(b"tfdt") + 8, start)
        start += frames * frame_duration
        yield bytes(data)


class _Reader:
    """Lets the demuxer read from an iterator."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._piece = io.BytesIO()

    def read(self, size: int) -> bytes:
        if not (data := self._piece.read(size)):
            self._piece = io.BytesIO(next(self._pieces, b""))
            data = self._piece.read(size)
        return data
