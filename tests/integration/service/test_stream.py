"""The live stream: steering, pacing, resets and spectators."""

import io
import time

import numpy as np
import pytest
from PIL import Image

from tests.support.puppet import PUPPET
from tests.support.servers import serve, wait_until
from tests.support.viewers import watch
from worldengine.io.video import read_mp4

STEP_S = 0.25


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stream")
    with serve(folder, "--size=160x96", models=[PUPPET, "preview"]) as server:
        yield server


@pytest.fixture
def session(server):
    return server.create()


def wait_steps(viewer, count):
    wait_until(lambda: len(viewer.of("step")) >= count, f"{count} steps")
    return viewer.of("step")


def test_a_control_is_answered_with_video_until_it_has_arrived(server):
    session = server.create(model="preview")
    with watch(server, session) as viewer, viewer.steering((0, 0, 2), number=7, prompt="dusk"):
        viewer.wait_for("settled", control=7)
    assert [message["type"] for message in viewer.received[:3]] == ["hello", "reset", "map"]
    viewer.assert_unbroken()

    first, last = viewer.of("step", control=7, viewer=viewer.received[0]["viewer"])
    view, parts = server.session(session), last["parts"]
    assert (last["id"], last["poses"][-1], "dusk") == (
        view["step_id"],
        view["pose"],
        view["prompt"],
    )
    assert np.allclose(view["pose"][2][3], 2)
    assert first["parts"]["init"] == parts["init"]
    assert read_mp4(parts["init"] + parts["fragment"]).shape == (4, 96, 160, 3)
    depth = np.load(io.BytesIO(server.get(view["depth_url"]).content))[4::8, 4::8]
    inverse = np.frombuffer(parts["depth"], "<u2").reshape(last["depth_size"][::-1])
    assert np.allclose(inverse, 6553.5 / depth, atol=1)
    assert server.post(f"/sessions/{session}/undo")["step"] == 0


def test_a_movement_is_one_act_even_if_the_worker_catches_up_with_it(server, session):
    with watch(server, session) as viewer:
        with viewer.steering((0, 0, 0.2), number=1, velocity=(0, 0, 1.6)):
            viewer.wait_for("settled", control=1)
        with viewer.steering((0, 0, 1), number=2):
            viewer.wait_for("settled", control=2)
    assert viewer.of("step", control=1)
    assert viewer.of("step", control=2)
    assert server.post(f"/sessions/{session}/undo")["step"] == 0


def test_steps_are_at_most_one_ahead_of_real_time(server, session):
    with watch(server, session) as viewer:
        started = time.monotonic()
        with viewer.steering():
            steps = wait_steps(viewer, 8)
    for count, step in enumerate(steps):
        assert step["at"] - started >= (count - 1) * STEP_S


def test_a_stale_control_makes_no_more_steps(server, session):
    with watch(server, session) as viewer:
        with viewer.steering():
            wait_steps(viewer, 1)
        before = server.session(session)["step"]
        time.sleep(2.5)
        assert server.session(session)["step"] <= before + 6
        assert not viewer.of("settled")


def test_an_undo_resets_the_picture_and_voids_earlier_controls(server, session):
    with watch(server, session) as viewer:
        with viewer.steering():
            wait_steps(viewer, 2)
            server.post(f"/sessions/{session}/undo", step=0)
            reset = viewer.wait_for("reset", epoch=1)
            time.sleep(0.5)
            assert server.session(session)["step"] == 0
        assert reset["parts"] == viewer.of("reset")[0]["parts"]
        with viewer.steering((1, 0, 0), number=2, epoch=1):
            viewer.wait_for("settled", control=2)
        viewer.assert_unbroken()


def test_a_late_viewer_gets_the_current_picture_and_the_map(server, session):
    result = server.act(session, keys="w", seconds=3)
    with watch(server, session) as viewer:
        reset, parts = viewer.wait_for("reset", id=result["step_id"]), viewer.of("map")[0]["parts"]
    picture = np.asarray(Image.open(io.BytesIO(reset["parts"]["picture"])), int)
    assert np.abs(picture - Image.open(io.BytesIO(server.frame(session)))).mean() < 6
    path = np.frombuffer(parts["path"], "<f4").reshape(-1, 3)
    assert np.allclose(path[:, 2], np.arange(13) * 0.4)
    assert 0 < len(parts["points"]) == 4 * len(parts["colours"]) <= 3000 * 12


def test_inspection_reaches_only_those_who_ask(server, session):
    with watch(server, session) as asking, watch(server, session) as other:
        asking.send(type="inspect", on=True)
        asking.wait_for("inspect", id=server.session(session)["step_id"])
        guide = asking.wait_for("inspect", id=server.act(session, keys="w")["step_id"])
        assert Image.open(io.BytesIO(guide["parts"]["guide"])).size == (160, 96)
        other.wait_for("step", control=None)
    assert not other.of("inspect")


@pytest.mark.parametrize(
    "message",
    ["{", b"\0", "[" * 30_000, "1" * 5000, '{"type": "jump"}', '{"type": "control", "control": 1}'],
    ids=lambda message: repr(message[:20]),
)
def test_a_bad_message_is_refused_and_the_stream_goes_on(server, session, message):
    with watch(server, session) as viewer:
        viewer.socket.send(message)
        viewer.wait_for("error", code="invalid_input")
        server.act(session, keys="w")
        viewer.wait_for("step")


def test_a_failed_live_step_is_reported(server, session):
    with watch(server, session) as viewer, viewer.steering(prompt="nan"):
        viewer.wait_for("error", code="step_failed")


def test_a_spectator_can_only_watch_until_the_link_is_revoked(server, session):
    token = server.post(f"/sessions/{session}/share")["token"]
    with watch(server, session, token=token) as spectator, watch(server, session) as owner:
        spectator.steer((0, 0, 1))
        spectator.wait_for("error", code="forbidden")
        assert server.act(session, keys="w")["step"] == spectator.wait_for("step")["step"] == 1
        server.http.delete(f"/sessions/{session}/share")
        assert spectator.close_code() == 4403
        with watch(server, session, token=token) as late:
            assert late.close_code() == 4403
        server.http.delete(f"/sessions/{session}")
        assert owner.close_code() == 4404


def test_a_live_viewer_goes_before_batch_callers(server, session):
    """Shared evenly with three others, this model would fall behind real time."""
    callers = [server.create(prompt="sleep 0.1") for _ in range(3)]
    for caller in callers:
        server.begin(caller, keys="w", seconds=120)
    with watch(server, session) as viewer, viewer.steering(prompt="sleep 0.1"):
        steps = wait_steps(viewer, 12)
    for caller in callers:
        assert server.session(caller)["step"] > 0
        server.http.delete(f"/sessions/{caller}")
    assert np.median(np.diff([step["at"] for step in steps])) < 1.4 * STEP_S
