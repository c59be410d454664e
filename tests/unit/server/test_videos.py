"""A step's blob is checked when it is read, whichever release wrote it."""

import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.servers import ROOT
from worldengine_server import messages
from worldengine_server.errors import DamagedStep
from worldengine_server.state import videos
from worldengine_server.state.database import Database
from worldengine_server.state.records import StepRecord


def record(step_id):
    return StepRecord(step_id, "s", None, None, 3, 0, b"", "", "", "", "", {})


@pytest.fixture(scope="module")
def old_blobs():
    """Every step's blob from release 0.1.0, which wrote no checksum, by the step's id."""
    with tarfile.open(ROOT / "tests/data/stores/0.1.0-redis.tar.xz") as archive:
        files = (file for file in archive if "/step-" in file.name and file.isfile())
        return {file.name[-16:]: archive.extractfile(file).read() for file in files}


@pytest.fixture(scope="module")
def stored(old_blobs, tmp_path_factory):
    """The step with the most video, its message, and its blob as this release writes it."""
    step_id = max(old_blobs, key=lambda key: len(messages.unpack(old_blobs[key])[1]["fragment"]))
    db, step = Database.open(None, str(tmp_path_factory.mktemp("data"))), record(step_id)
    videos.write(db, step, old_blobs[step_id])
    assert videos.read(db, step) == old_blobs[step_id]
    return step, old_blobs[step_id], db.blobs.get(step.blob)


def test_every_old_blob_passes(old_blobs):
    assert len(old_blobs) > 500
    assert all(videos.checked(record(key), blob) == blob for key, blob in old_blobs.items())


@given(st.data())
def test_any_changed_bit_is_found(stored, data):
    step, _, blob = stored
    changed = bytearray(blob)
    changed[data.draw(st.integers(0, len(blob) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert videos.checked(step, bytes(changed)) is None


def test_a_cut_at_any_place_is_found(stored):
    step, message, _ = stored
    assert not any(videos.checked(step, message[:size]) for size in range(len(message)))


def test_a_zeroed_block_in_an_old_blob_is_found(stored):
    step, message, _ = stored
    start = message.index(b"mdat") + 4
    assert videos.checked(step, message[:start] + bytes(512) + message[start + 512 :]) is None


def test_the_blob_of_another_step_is_refused(stored):
    assert [videos.checked(record("other"), blob) for blob in stored[1:]] == [None, None]


def test_a_missing_blob_names_its_step(tmp_path):
    with pytest.raises(DamagedStep, match=r"step 3 \(lost\)"):
        videos.read(Database.open(None, str(tmp_path)), record("lost"))
