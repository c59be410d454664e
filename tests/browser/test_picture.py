"""What is on screen, set against what the server generated."""

import io

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import SAME_PICTURE_DB, head_frame
from worldengine.camera import Camera, make_pose, transform
from worldengine.models.preview.specs import PREVIEW
from worldengine.samples import SAMPLES
from worldengine.tools.evaluation.metrics import psnr

NO_WEBGL = """
const getContext = HTMLCanvasElement.prototype.getContext;
HTMLCanvasElement.prototype.getContext = function (kind, ...rest) {
  return kind === "webgl2" ? null : getContext.call(this, kind, ...rest);
};
"""
VIDEO_LAG = """() => {
  const video = document.querySelector("video");
  return video.buffered.length ? video.buffered.end(0) - video.currentTime : 0;
}"""
STEP_S = PREVIEW.step_frames[0] / PREVIEW.fps
REACH_M, REACH_DEG = PREVIEW.top_speed_mps * STEP_S, PREVIEW.top_turn_dps * STEP_S


def committed(server, visitor):
    return np.array(server.session(visitor.session)["pose"])


def in_photo(server, session):
    """Which pixels of the committed frame lie inside the photo's field of view."""
    view = server.session(session)
    camera = Camera(view["width"], view["height"], *view["intrinsics"])
    depth = np.load(io.BytesIO(server.get(view["depth_url"]).content))
    pixels = camera.project(transform(np.array(view["pose"]), camera.rays() * depth[..., None]))
    return ((pixels >= 0) & (pixels < (camera.width, camera.height))).all(-1)


@pytest.mark.parametrize(
    ("keys", "one_step"),
    [
        ("w", make_pose((0, 0, REACH_M))),
        ("e", make_pose((REACH_M, 0, 0))),
        ("di", make_pose(yaw_deg=REACH_DEG, pitch_deg=REACH_DEG)),
    ],
)
def test_the_view_leads_by_one_step_and_agrees_with_the_server_there(
    server, relay, enter, keys, one_step
):
    visitor = enter(relay.url)
    photo = head_frame(server, visitor.session)
    with relay.stalled():
        with visitor.holding("Shift", *keys):
            visitor.until(lambda: np.allclose(visitor.view, one_step), "the end of the leash")
            visitor.page.wait_for_timeout(200)
        reprojected = visitor.picture(photo)
    visitor.rest()
    generated = head_frame(server, visitor.session)

    mask = in_photo(server, visitor.session)
    agreement, unmoved = (psnr(picture, generated, mask) for picture in (reprojected, photo))
    print(f"{keys}: re-projected {agreement:.1f} dB, unmoved {unmoved:.1f} dB")
    assert agreement > max(22, unmoved + 6)
    np.testing.assert_allclose(visitor.view, one_step, atol=1e-6)
    np.testing.assert_allclose(committed(server, visitor), one_step, atol=1e-3)
    visitor.wait_to_see(generated)


def test_a_long_step_is_spent_only_on_where_the_walker_stopped(server, enter):
    visitor = enter(settings={"model": "long-steps"})
    visitor.page.keyboard.press("w", delay=200)
    visitor.until(lambda: visitor.control, "a control")
    visitor.rest()

    assert server.session(visitor.session)["step"] == 1
    assert visitor.view[2, 3] > 0
    np.testing.assert_allclose(committed(server, visitor), visitor.view, atol=1e-3)


def test_without_webgl_the_plain_video_plays(server, enter):
    visitor = enter(script=NO_WEBGL)
    photo = head_frame(server, visitor.session)
    visitor.wait_to_see(photo)

    visitor.walk(1)

    visitor.wait_to_see(head_frame(server, visitor.session))
    assert visitor.likeness(photo) < 22


def test_a_lost_webgl_context_comes_back(server, enter):
    visitor = enter()
    visitor.walk(0.5)
    picture = visitor.page.locator("#picture")

    visitor.page.evaluate("""window.gpu = document.querySelector("#picture canvas")
        .getContext("webgl2").getExtension("WEBGL_lose_context"); gpu.loseContext()""")
    expect(picture).to_have_class("plain")
    visitor.wait_to_see(head_frame(server, visitor.session))
    visitor.page.evaluate("gpu.restoreContext()")

    expect(picture).not_to_have_class("plain")
    visitor.wait_to_see(head_frame(server, visitor.session))


def test_video_that_piled_up_in_a_stall_is_skipped(server, relay, enter):
    visitor = enter(relay.url)
    visitor.page.evaluate("""window.shown = 0; const video = document.querySelector("video");
        (function count() { video.requestVideoFrameCallback(() => (shown++, count())); })()""")
    with relay.stalled():
        server.act(visitor.session, keys="w", seconds=2)

    visitor.wait_to_see(head_frame(server, visitor.session))
    assert visitor.page.evaluate(VIDEO_LAG) <= STEP_S
    assert 0 < visitor.page.evaluate("shown") < 2 * PREVIEW.fps * 0.75


def test_nothing_stale_shows_after_an_undo_in_mid_step(server, enter):
    visitor = enter()
    photo = head_frame(server, visitor.session)
    with visitor.holding("w"):
        visitor.until(lambda: visitor.view[2, 3] > 1.5, "the walk")
    visitor.button("Restart").click()
    expect(visitor.page.locator("#world-step")).to_have_text("at the photo")

    visitor.wait_to_see(photo)
    assert min(visitor.likeness(photo) for _ in range(5)) > SAME_PICTURE_DB
    assert server.session(visitor.session)["step"] == 0

    visitor.button("Return to step").click()
    visitor.until(lambda: committed(server, visitor)[2, 3] > 0, "the way back")
    visitor.wait_to_see(head_frame(server, visitor.session))


def test_a_dropped_photo_replaces_the_world_with_no_reload(server, enter):
    visitor = enter()
    visitor.page.evaluate("window.sameDocument = true")
    files = visitor.carry(SAMPLES["meadow"].image)
    with visitor.holding("w"):
        visitor.until(lambda: visitor.view[2, 3] > 1, "the walk")
        with visitor.new_world():
            visitor.page.dispatch_event("body", "drop", {"dataTransfer": files})
        expect(visitor.page.locator("#world-step")).to_have_text("at the photo")
        visitor.wait_for_picture()
        photo = head_frame(server, visitor.session)

        assert min(visitor.likeness(photo) for _ in range(3)) > 25
    assert visitor.page.evaluate("window.sameDocument")


def test_a_dropped_connection_says_so_releases_the_keys_and_resumes(server, relay, enter):
    visitor = enter(relay.url)
    status = visitor.page.locator("#status")
    with visitor.holding("w"):
        visitor.until(lambda: visitor.view[2, 3] > 1, "the walk")
        with relay.cut():
            expect(status).to_contain_text("Reconnecting")
        expect(status).to_be_empty()
        visitor.rest()
    visitor.wait_to_see(head_frame(server, visitor.session))

    visitor.page.reload()
    visitor.wait_for_picture()
    visitor.wait_to_see(head_frame(server, visitor.session))


def test_with_collision_the_view_stops_short_of_a_wall(server, visit, tmp_path):
    np.save(tmp_path / "wall.npy", np.full((480, 832), 1.5, np.float32))
    wall = (tmp_path / "wall.npy").read_bytes()
    session = server.create(SAMPLES["street"].image, wall, collision=True)
    visitor = visit(f"{server.url}/#session={session}")
    visitor.wait_for_picture()

    with visitor.holding("w"):
        visitor.until(lambda: visitor.control, "a control")
        visitor.rest()

    assert 0.5 < committed(server, visitor)[2, 3] < 1.1
    visitor.wait_to_see(head_frame(server, session))


def test_at_the_worlds_edge_the_view_is_held_back_and_can_leave(server, visit, tmp_path):
    np.save(tmp_path / "wall.npy", np.full((480, 832), 1.5, np.float32))
    session = server.create(SAMPLES["street"].image, (tmp_path / "wall.npy").read_bytes())
    visitor = visit(f"{server.url}/#session={session}")
    visitor.wait_for_picture()

    with visitor.holding("w"):
        visitor.until(lambda: committed(server, visitor)[2, 3] > 1.1, "the edge")
    visitor.rest()
    assert committed(server, visitor)[2, 3] < 1.2
    visitor.wait_to_see(head_frame(server, session))

    with visitor.holding("s"):
        visitor.until(lambda: committed(server, visitor)[2, 3] < 0.8, "the way back")
