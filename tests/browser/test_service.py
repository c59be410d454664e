"""The page as operators deploy it: behind a key, on plain http, with workers that come and go."""

import os
import signal

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import PLAIN_HOST, head_frame, start_street
from tests.support.servers import PHOTO, serve

KEY = "a-key-for-the-browser-tests"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("keyed"), "--size=416x240", key=KEY) as server:
        yield server


@pytest.fixture
def url(server):
    return f"http://{PLAIN_HOST}:{server.port}"


def sign_in(visitor, key=KEY):
    visitor.page.get_by_label("API key").fill(key)
    visitor.page.keyboard.press("Enter")


@pytest.fixture
def owner(server, url, visit):
    """Follows a link to a world, and is asked for the key on the way."""
    visitor = visit(f"{url}/#session={start_street(server)}")
    sign_in(visitor)
    visitor.wait_for_picture()
    return visitor


def test_a_visitor_signs_in_uploads_a_photo_and_walks_on_plain_http(server, url, visit):
    visitor = visit(url)
    page = visitor.page
    assert not page.evaluate("isSecureContext")
    sign_in(visitor, "a guess")
    expect(page.locator("#sign-in-error")).to_contain_text("key")
    sign_in(visitor)
    expect(page.locator("#sign-in")).to_be_hidden()

    visitor.upload(PHOTO)
    photo = head_frame(server, visitor.session)
    at_first = visitor.likeness(photo)
    visitor.walk(1.5)

    np.testing.assert_allclose(server.session(visitor.session)["pose"], visitor.view, atol=1e-3)
    assert visitor.likeness(head_frame(server, visitor.session)) > 26
    assert at_first > 26 > visitor.likeness(photo) + 4
    fetched = page.evaluate("performance.getEntriesByType('resource').map(({ name }) => name)")
    assert all(name.startswith(url) and KEY not in name for name in fetched)

    page.get_by_role("link", name="Worlds").click()
    visitor.button("Sign out").click()
    expect(page.locator("#sign-in")).to_be_visible()


def test_a_spectator_needs_no_key_cannot_steer_and_can_be_shut_out(server, owner, visit):
    owner.button("Share").click()
    expect(owner.page.locator("#share")).to_be_visible()
    spectator = visit(owner.page.locator("#share-link").input_value())
    spectator.wait_for_picture()
    expect(spectator.button("Undo")).to_be_hidden()

    with spectator.holding("s"):
        server.act(owner.session, keys="wd", seconds=0.5)
        spectator.wait_to_see(head_frame(server, owner.session))
    assert spectator.control is None

    owner.button("Revoke link").click()
    expect(spectator.page.locator("#status")).to_contain_text("revoked")
    expect(spectator.page.locator("#picture")).to_be_hidden()


def test_a_lost_worker_shows_as_reconnecting_and_the_walk_goes_on(server, owner):
    owner.walk(0.3)
    status = owner.page.locator("#status")

    with owner.holding("w"):
        os.kill(server.worker_pid, signal.SIGKILL)
        expect(status).to_contain_text("Reconnecting")
    expect(status).to_be_empty()
    owner.walk(0.3)

    owner.wait_to_see(head_frame(server, owner.session))
