import io

import av
import numpy as np
import pytest

from worldengine.io.video import encode_segment, join, read_mp4, write_mp4


def flat(colours):
    return np.broadcast_to(np.array(colours, np.uint8)[:, None, None], (len(colours), 48, 64, 3))


def test_segments_join_into_one_seekable_file_with_true_colours():
    colours = np.random.default_rng(0).integers(256, size=(21, 3))
    segments = [encode_segment(flat(part), 16) for part in np.split(colours, [1, 9])]
    assert len({segment.init for segment in segments}) == 1
    joined = b"".join(join(segments))
    assert np.abs(read_mp4(joined)[:, 24, 32] - colours).max() <= 6
    with av.open(io.BytesIO(joined)) as container:
        assert container.streams.video[0].frames == 21
        assert [frame.time for frame in container.decode()] == [i / 16 for i in range(21)]


def test_a_joined_file_has_its_length_and_seeks_to_any_step():
    colours = np.random.default_rng(0).integers(256, size=(24, 3))
    segments = [encode_segment(flat(part), 25) for part in np.split(colours, 3)]
    with av.open(io.BytesIO(b"".join(join(segments)))) as container:
        assert container.duration == 24 * av.time_base // 25
        container.seek(19 * av.time_base // 25)
        frame = next(container.decode())
    assert frame.time == 16 / 25
    assert np.abs(frame.to_ndarray(format="rgb24")[24, 32] - colours[16]).max() <= 6


def test_a_failed_walk_leaves_the_old_file(tmp_path):
    def clips():
        yield flat([(9, 9, 9)])
        raise RuntimeError

    path = tmp_path / "walk.mp4"
    path.write_text("old")
    with pytest.raises(RuntimeError):
        write_mp4(path, clips(), 16)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_four_threads_encode_a_step_and_give_the_same_bytes_every_time():
    frames = np.random.default_rng(0).integers(256, size=(3, 480, 64, 3), dtype=np.uint8)
    segment = encode_segment(frames, 16)
    assert b" threads=4 lookahead_threads=1 sliced_threads=0 " in segment.fragment
    assert len(read_mp4(segment.init + segment.fragment)) == 3
    assert encode_segment(frames, 16) == segment
