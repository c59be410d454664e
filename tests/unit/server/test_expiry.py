"""When a session expires, by a clock that the test moves."""

import pytest

from worldengine_server.state import expiry, sessions
from worldengine_server.state.database import Database
from worldengine_server.state.expiry import DAY_S
from worldengine_server.state.records import SESSIONS, SessionRecord

MONTH_S = 30 * DAY_S
START = 1e9


class Replica:
    """One session, last used at `START`, under a lifetime of a month."""

    def __init__(self, folder):
        self.now, self.db = START, Database.open(None, str(folder))
        self.db.store.now = lambda: self.now
        session = SessionRecord("s", "owner", "s", "preview", 16, START, 1000, 1000)
        sessions.register(self.db.change(), session, START).apply()

    def start(self, day):
        self.now = START + day * DAY_S
        expiry.renew(self.db, MONTH_S, starting=True)

    def run_until(self, day):
        """Whether the session is still there."""
        while self.now < START + day * DAY_S:
            self.now += DAY_S / 100
            expiry.expire(self.db, MONTH_S)
        return bool(self.db.keys(SESSIONS))

    @property
    def day_shown(self):
        return round((expiry.dates(self.db, ["s"])["s"] - START) / DAY_S, 1)


@pytest.fixture
def replica(tmp_path, monkeypatch):
    monkeypatch.setattr(expiry, "LAPSE_S", DAY_S / 50)
    return Replica(tmp_path)


def test_a_session_goes_on_the_day_shown(replica):
    replica.start(day=20)
    assert (replica.day_shown, replica.run_until(29.9), replica.run_until(30.1)) == (
        30,
        True,
        False,
    )


@pytest.mark.parametrize(("down_from", "grace_days"), [(None, 7), (9, 7), (29.5, 2.5)])
def test_a_start_leaves_as_much_grace_as_the_absence(replica, down_from, grace_days):
    if down_from:
        replica.start(day=down_from - 8)
        replica.run_until(down_from)
    replica.start(day=32)
    assert replica.day_shown == 32 + grace_days
    assert replica.run_until(31.9 + grace_days)
    assert not replica.run_until(32.1 + grace_days)


def test_a_store_that_went_back_under_a_running_replica_gets_grace(replica):
    replica.start(day=0)
    replica.now += 100 * DAY_S
    assert (replica.run_until(100.1), replica.day_shown) == (True, 107)


def test_no_date_is_shown_once_the_policy_has_lapsed(replica):
    replica.start(day=0)
    replica.now += DAY_S
    assert expiry.dates(replica.db, ["s"]) == {}
