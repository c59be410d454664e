"""A model that is still loading, and a server with room for one."""

import pytest
from playwright.sync_api import expect

from tests.support.servers import serve
from tests.support.stand_ins import GATED


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("waiting") / "gate"


@pytest.fixture(scope="module")
def server(gate):
    options = {"models": [GATED], "env": {"GATE": str(gate)}, "ready": False}
    with serve(gate.parent, "--size=160x96", "--slots=1", **options) as server:
        yield server


def test_a_photo_waits_for_its_model_and_shows_the_progress(server, gate, visit):
    visitor = visit(server.url)
    expect(visitor.page.locator("#models")).to_contain_text("Downloading: 25%")

    with visitor.new_world():
        visitor.button("Mountain trail").click()
        expect(visitor.page.locator("#busy")).to_contain_text("Downloading: 25%")
        gate.touch()


def test_visitors_to_a_full_server_see_their_place_and_get_their_turn(server, gate, enter, visit):
    gate.touch()
    server.wait_ready()
    second, first, newcomer = enter(), enter(), visit(server.url)

    with first.holding("d"):
        expect(first.page.locator("#world-step")).to_contain_text("step")
        second.page.keyboard.press("w", delay=100)
        expect(second.page.locator("#status")).to_contain_text("number 1 in the queue")
        newcomer.button("Mountain trail").click()
        expect(newcomer.page.locator("#busy")).to_contain_text("number 2 in the queue")
        newcomer.page.keyboard.press("Escape")
        newcomer.until(lambda: server.metric("worldengine_queue_depth") == 1, "a shorter queue")
        newcomer.button("Mountain trail").click()
        expect(newcomer.page.locator("#busy[open]")).to_contain_text("number 2 in the queue")
    first.page.close()

    expect(second.page.locator("#world-step")).to_contain_text("step")
    second.page.close()
    newcomer.wait_for_picture()
