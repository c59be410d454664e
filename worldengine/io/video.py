"""H.264 in MP4: a fragment for each step, and whole files made from fragments."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from worldengine.arrays import Pixels
from worldengine.errors import InvalidInput
from worldengine.io import mp4
from worldengine.io.files import appearing_whole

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

    @property
    def clip(self) -> bytes:
        """A whole MP4 of this step alone."""
        return self.init + self.fragment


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
    with appearing_whole(path) as partial, av.open(partial, "w", options=_SEEKABLE) as container:
        _encode(container, clips, fps, crf)


def join(segments: Sequence[Segment]) -> Iterator[bytes]:
    """An ordinary, seekable MP4 of the segments, in pieces. Nothing is re-encoded."""
    yield mp4.lay_out(segment.clip for segment in segments).header
    yield from (mp4.payload(segment.fragment) for segment in segments)


def read_mp4(source: Path | bytes) -> Pixels:
    try:
        with av.open(io.BytesIO(source) if isinstance(source, bytes) else source, "r") as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return np.asarray(np.stack(frames), np.uint8)
    except (av.FFmpegError, IndexError, ValueError) as error:
        raise InvalidInput(f"Cannot read the video: {error}.") from error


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
