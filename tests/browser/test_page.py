"""Starting, keeping and sharing worlds."""

import numpy as np
from playwright.sync_api import expect

from tests.support.browser import SAME_PICTURE_DB, head_frame, start_street
from tests.support.servers import PHOTO
from worldengine.io.trajectory import read_trajectory
from worldengine.io.video import read_mp4

MARKUP = "<img src=x onerror=alert(1)> & <b>rain</b>"


def test_a_world_starts_by_keyboard_with_the_chosen_settings(server, visit):
    visitor = visit(server.url)
    page = visitor.page
    expect(page.get_by_role("radio", name="prompted")).to_be_checked()
    expect(page.get_by_role("radio", name="broken")).to_be_disabled()
    expect(page.locator("#models")).to_contain_text("The weights are missing")

    page.locator("#prompt").fill(MARKUP)
    for key in ("Tab", "Space", "Tab", "Space"):
        page.keyboard.press(key)
    with visitor.new_world():
        visitor.button("Rendered street").press("Enter")

    session = server.session(visitor.session)
    assert (session["model"], session["prompt"]) == ("prompted", MARKUP)
    assert session["settings"]["memory"]
    assert session["settings"]["collision"]
    assert session["depth_source"] == "given"
    expect(page.locator("#walk-prompt")).to_have_value(MARKUP)


def test_a_file_that_is_no_photo_is_refused_in_plain_words(server, visit):
    visitor = visit(server.url)
    file = {"name": f"{MARKUP}.jpg", "mimeType": "image/jpeg", "buffer": b"a shopping list"}

    visitor.page.locator("#photo").set_input_files(file)

    expect(visitor.page.locator("#notice.error")).to_contain_text("JPEG")
    visitor.choose_sample()
    expect(visitor.page.locator("#notice")).to_be_hidden()


def test_a_pasted_photo_starts_a_world_that_can_fill_the_screen(server, visit):
    visitor = visit(server.url)

    with visitor.new_world():
        visitor.page.evaluate(
            "clipboardData => dispatchEvent(new ClipboardEvent('paste', { clipboardData }))",
            visitor.carry(PHOTO),
        )
    visitor.button("Full screen").click()

    visitor.until(lambda: visitor.page.evaluate("!!document.fullscreenElement"), "full screen")


def test_a_browser_without_h264_is_told_so(server, visit):
    visitor = visit(server.url, script="MediaSource.isTypeSupported = () => false;")

    expect(visitor.page.locator("#notice.error")).to_contain_text("H.264")


def test_earlier_worlds_are_listed_opened_and_deleted(server, visit):
    session = start_street(server, prompt=MARKUP)
    visitor = visit(server.url)
    card = visitor.page.locator(f"li:has([href='#session={session}'])")
    expect(card).to_contain_text(MARKUP)
    card.scroll_into_view_if_needed()
    expect(card.locator("img")).to_have_js_property("naturalWidth", 320)

    with visitor.new_world():
        card.get_by_role("link").click()
    visitor.page.get_by_role("link", name="Worlds").click()
    visitor.page.on("dialog", lambda question: question.accept())
    card.get_by_role("button").click()
    expect(card).to_have_count(0)

    visitor.page.go_back()
    expect(visitor.page.locator("#status")).to_contain_text("deleted")
    expect(visitor.page.get_by_role("link", name="Worlds")).to_be_visible()


def test_undo_takes_back_one_movement_and_a_fork_leaves_its_parent(server, enter):
    visitor = enter()
    visitor.walk(0.3)
    parent = server.session(visitor.session)
    frame = head_frame(server, visitor.session)

    with visitor.new_world():
        visitor.button("Fork").click()
    expect(visitor.page.locator("#notice")).to_contain_text("copy")
    visitor.wait_to_see(frame)
    visitor.walk(0.3, "e")
    visitor.until(lambda: visitor.likeness(frame) < SAME_PICTURE_DB, "the walk to show")
    visitor.page.keyboard.press("z")

    visitor.wait_to_see(frame)
    assert server.session(parent["id"])["step_id"] == parent["step_id"]


def test_the_video_cloud_and_path_download(server, enter):
    visitor = enter()
    server.act(visitor.session, keys="w", seconds=0.5)

    def download(name):
        visitor.button("Download").click()
        with visitor.page.expect_download() as saving:
            visitor.button(name).click()
        return saving.value.path()

    assert len(read_mp4(download("Video"))) >= 8
    assert download("Point cloud").read_bytes().startswith(b"ply")
    end = read_trajectory(download("Camera path")).poses[-1]
    np.testing.assert_allclose(end[:3, 3], (0, 0, 0.8), atol=1e-4)


def test_the_geometry_panel_and_the_map_show_the_world(enter):
    visitor = enter(settings={"model": "prompted"})
    page = visitor.page
    colours = """canvas => {
      const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
      return new Set(new Uint32Array(data.buffer)).size;
    }"""

    page.keyboard.press("g")
    visitor.walk(0.3)

    expect(page.locator("#guide img")).not_to_have_js_property("naturalWidth", 0)
    expect(page.locator("#history img")).to_have_count(3)
    assert page.locator("#depth").evaluate(colours) > 50
    assert page.locator("#minimap canvas").evaluate(colours) > 200
    page.keyboard.press("m")
    expect(page.locator("#minimap")).to_be_hidden()
