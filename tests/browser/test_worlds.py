"""The list of earlier worlds."""

from datetime import datetime, timedelta

from playwright.sync_api import expect

from worldengine_server.state import expiry
from worldengine_server.state.database import Database
from worldengine_server.state.records import EXPIRY_POLICIES


def test_a_world_shows_its_date_only_under_an_expiry(server, visit):
    server.create()
    page = visit(server.url).page
    date = page.locator("#worlds .expiry").first
    expect(date).to_have_text("")

    db = Database.open(None, str(server.data))
    expiry.renew(db, 1000 * expiry.DAY_S)  # as a replica with `--expire-days 1000` does
    try:
        page.reload()
        expect(date).to_contain_text("Deleted after")
        expect(date).to_contain_text(str((datetime.now() + timedelta(1000)).year))
    finally:
        db.change().drop(EXPIRY_POLICIES).apply()
