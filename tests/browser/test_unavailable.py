"""A world whose model the server no longer has."""

from dataclasses import replace

from playwright.sync_api import expect

from tests.support.browser import start_street
from worldengine_server.state.database import Database
from worldengine_server.state.records import HEADS


def test_the_owner_sees_why_and_continues_from_the_picture(server, visit):
    db = Database.open(None, str(server.data))
    session = server.post(f"/sessions/{start_street(server)}/fork")["id"]
    head = db.get(HEADS, session)
    retired = replace(head, setup=replace(head.setup, identity="preview-0"))
    db.change().put(HEADS, session, retired).apply()

    visitor = visit(f"{server.url}/#session={session}")
    visitor.wait_for_picture()
    expect(visitor.page.locator("#status")).to_contain_text("waits for a worker")
    expect(visitor.page.locator("#notice")).to_contain_text("made with preview-0")
    visitor.button("Continue from this picture").click()
    expect(visitor.page.locator("#notice")).to_be_hidden()
    visitor.wait_for_picture()
    assert session not in visitor.page.url
    with visitor.holding("w"):
        expect(visitor.page.locator("#world-step")).to_contain_text("step")
