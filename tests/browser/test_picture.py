"""What is on screen, set against what the server generated."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import SAME_PICTURE_DB, head_frame
from worldengine.camera import heading
from worldengine.evaluation.metrics import psnr
from worldengine.registry import PREVIEW
from worldengine.samples import SAMPLES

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


def committed(server, visitor):
    return np.array(server.session(visitor.session)["pose"])


@pytest.mark.parametrize("keys", ["w", "e", "di"])
def test_reprojection_agrees_with_the_servers_render_of_the_same_pose(server, relay, enter, keys):
    visitor = enter(relay.url)
    photo = head_frame(server, visitor.session)
    with relay.stalled():
        with visitor.holding(*keys):
            visitor.until(lambda: np.abs(visitor.view - np.eye(4)).max() > 0.15, "motion")
        visitor.until(
            lambda: not any(visitor.control["velocity"] + visitor.control["turn"]), "rest"
        )
        reprojected = visitor.picture(photo)
    visitor.rest()
    generated = head_frame(server, visitor.session)

    in_photo = np.zeros(photo.shape[:2], bool)
    in_photo[120 if "i" in keys else 0 :, : 200 if "d" in keys else 340] = True
    agreement, unmoved = (psnr(picture, generated, in_photo) for picture in (reprojected, photo))
    print(f"{keys}: {agreement:.1f} dB, unmoved {unmoved:.1f} dB")
    assert agreement > max(25, unmoved + 6)
    np.testing.assert_allclose(committed(server, visitor), visitor.view, atol=1e-3)
    visitor.wait_to_see(generated)


def test_the_view_leads_by_at_most_one_step(relay, enter):
    visitor = enter(relay.url)
    with relay.stalled(), visitor.holding("Shift", "w"):
        visitor.until(lambda: visitor.view[2, 3] > 1.19, "the end of the leash")
        with visitor.holding("d"):
            visitor.until(lambda: heading(visitor.view)[0] > 29.9, "the end of the leash")
            visitor.page.wait_for_timeout(300)

            assert np.linalg.norm(visitor.view[:3, 3]) == pytest.approx(4.8 * STEP_S)
            assert heading(visitor.view)[0] == pytest.approx(120 * STEP_S)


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
    files = visitor.page.evaluate_handle(
        """async () => {
          const { samples } = await (await fetch("/samples")).json();
          const transfer = new DataTransfer();
          transfer.items.add(new File([await (await fetch(samples[0].image_url)).blob()], "a.jpg"));
          return transfer;
        }"""
    )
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
