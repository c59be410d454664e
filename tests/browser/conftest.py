from contextlib import closing

import pytest

from tests.support.browser import Visitor, chromium, start_street
from tests.support.relay import Relay
from tests.support.servers import serve
from tests.support.stand_ins import BROKEN, LONG_STEPS, PROMPTED


@pytest.fixture(scope="module")
def browser():
    """For one module only: Playwright's event loop would get in the way of other tests."""
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    models = ["preview", LONG_STEPS, PROMPTED, BROKEN]
    with serve(tmp_path_factory.mktemp("server"), "--size=416x240", models=models) as server:
        yield server


@pytest.fixture
def relay(server):
    with closing(Relay(server.url)) as relay:
        yield relay


@pytest.fixture
def visit(browser):
    visitors = []

    def visit(url, **options):
        visitors.append(Visitor(browser, url, **options))
        return visitors[-1]

    yield visit
    for visitor in visitors:
        visitor.context.close()
    assert [fault for visitor in visitors for fault in visitor.faults] == []


@pytest.fixture
def enter(server, visit):
    """Open the rendered street, skipping the start screen."""

    def enter(url=server.url, settings=None, **options):
        visitor = visit(f"{url}/#session={start_street(server, **settings or {})}", **options)
        visitor.wait_for_picture()
        return visitor

    return enter
