from collections import Counter
from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worldengine.models.preview.specs import PREVIEW
from worldengine_server.messages import Status
from worldengine_server.schemas import ModelInfo
from worldengine_server.state.pool import Pool
from worldengine_server.state.records import Lease, Offer, SetupRecord, WorkerStatus
from worldengine_server.worker.scheduler import Scheduler, live_lead

NOW = 100.0


def worker(slots=4, realtime=2.5, model="m", state="ready", **fields):
    info = ModelInfo(**asdict(PREVIEW), state=state, realtime=realtime)
    return WorkerStatus(NOW + 2, {model: Offer(info, slots)}, **fields)


def batch(on=None, since=0, **fields):
    return Lease("m", since, on, **fields)


def live(on=None, since=0, **fields):
    return Lease("m", since, on, live_until=NOW + 1, **fields)


def placed(leases, **workers):
    return {s: lease.worker for s, lease in Pool(NOW, leases, workers).placements.items()}


def test_a_session_goes_to_the_least_loaded_worker_that_has_its_model():
    workers = {"a": worker(), "b": worker(), "c": worker(model="x"), "d": worker(draining=True)}
    assert placed({"old": batch("a"), "new": batch()}, **workers) == {"new": "b"}


def having(identity="new", estimators=None, **fields):
    status = worker(**fields)
    offer = replace(status.offers["m"], identity=identity, estimators=estimators)
    return replace(status, offers={"m": offer})


def world(identity="new", estimator=None):
    return SetupRecord(None, None, "given", "root", identity, estimator)


def test_a_world_waits_for_its_identity_and_its_depth_source_and_holds_nobody_up():
    setups = {"old": world("old"), "deep": world(estimator="depth-pro"), "plain": world()}
    leases = {session: batch(since=n) for n, session in enumerate(setups)}
    pool = Pool(NOW, leases, {"a": having(estimators=("layout",), slots=1)}, setups)
    assert list(pool.placements) == ["plain"]
    assert "made with old" in pool.status("old", "m").detail
    assert "from depth-pro" in pool.status("deep", "m").detail
    assert "No worker has gone" in pool.status("other", "gone").detail

    full = replace(pool, leases=leases | pool.placements | {"next": batch(since=9)})
    assert full.status("next", "m") == Status(state="queued", place=1)
    assert not replace(pool, leases=leases | pool.placements).slot_wanted("plain", idle_s=60)

    workers = {"b": having("old"), "c": having(estimators=("layout", "depth-pro"))}
    placements = replace(pool, workers=pool.workers | workers).placements
    assert [placements[session].worker for session in setups] == ["b", "c", "a"]


def test_a_session_stays_until_its_worker_is_lost():
    leases = {"s": batch("a"), "t": batch("a")}
    assert placed(leases, a=worker(), b=worker()) == {}
    assert placed(leases, b=worker()) == {"s": "b", "t": "b"}


def test_sessions_queue_in_the_order_that_they_came():
    leases = {"batch": batch(since=1), "late": live(since=3), "early": live(since=2)}
    pool = Pool(NOW, leases, {"a": worker(slots=1)})
    assert [pool.status(session, "m") for session in ("batch", "early", "late")] == [
        Status(state="ready"),
        Status(state="queued", place=1),
        Status(state="queued", place=2),
    ]


def test_a_cheap_live_session_does_not_overtake_a_dear_one_that_waits_for_time():
    offers = worker(realtime=1.1).offers | worker(realtime=5, model="cheap").offers
    cheap = replace(live("a", seated=True), model="cheap")
    leases = {"on": cheap, "dear": live("a", 1), "next": replace(cheap, since=2, seated=False)}
    assert placed(leases, a=replace(worker(), offers=offers)) == {}


def evicted(leases, **offer):
    return Pool(NOW, leases, {"a": worker(**offer)}).evictions()


def test_a_key_with_more_than_its_share_gives_up_its_oldest_batch_slot():
    held = {
        "walking": live("a", seated=True, owner="A", placed=NOW - 3),
        "older": batch("a", owner="A", placed=NOW - 2),
        "newer": batch("a", owner="A", placed=NOW - 1),
    }
    assert evicted(held | {"s": batch(owner="B")}, slots=3) == {"older"}
    assert evicted(held | {"s": batch(owner="B")}, slots=4) == set()
    assert evicted(held | {"s": batch(owner="A")}, slots=3) == set()
    assert evicted(held | {"s": batch(owner="B", since=NOW)}, slots=3) == set()


def test_keys_take_turns_at_an_odd_slot_unless_someone_is_walking_in_it():
    def turn_ends(holder):
        return bool(evicted({"h": replace(holder, owner="A"), "s": batch(owner="B")}, slots=1))

    assert not turn_ends(batch("a", placed=NOW - 10))
    assert turn_ends(batch("a", placed=NOW - 31))
    assert not turn_ends(live("a", seated=True, placed=NOW - 31))


def test_live_time_is_shared_between_keys_too():
    walkers = {str(n): live("a", seated=True, owner="A", placed=n) for n in (1, 2)}
    assert evicted(walkers | {"s": live("a", owner="B")}) == {"1"}
    assert evicted(walkers | {"s": live("a", owner="A")}) == set()


def test_a_key_keeps_its_share_between_two_calls():
    held = {"a1": batch("a", owner="A"), "a2": batch("a", owner="A"), "b": batch("a", owner="B")}
    pool = Pool(NOW, held | {"a3": batch(owner="A")}, {"a": worker(slots=3)})
    assert pool.slot_wanted("a1", idle_s=0.1)
    assert not pool.slot_wanted("b", idle_s=0.1)
    assert pool.slot_wanted("b", idle_s=6)


def test_a_live_session_moves_only_if_its_worker_has_no_time():
    leases = {"s": live("a", seated=True), "t": live("a")}
    assert placed(leases, a=worker(realtime=2.5), b=worker()) == {"t": "a"}
    assert placed(leases, a=worker(realtime=1.5), b=worker()) == {"t": "b"}
    assert placed(leases, a=worker(realtime=1.5)) == {}


def test_a_model_slower_than_real_time_still_seats_one():
    assert placed({"s": live("a")}, a=worker(realtime=0.1)) == {"s": "a"}


def test_a_viewer_is_told_why_nothing_happens():
    def state(lease, **workers):
        return Pool(NOW, {"s": lease}, workers).status("s", "m").state

    assert state(batch("lost")) == "reconnecting"
    assert state(batch("lost"), a=worker()) == "reconnecting"
    assert state(batch("a"), a=worker()) == "ready"
    assert state(batch("a"), a=replace(worker(), expires=NOW + 1)) == "reconnecting"
    assert state(batch(), a=worker(slots=0, state="loading")) == "loading"
    assert state(batch("a"), a=worker(rebuilding=("s",))) == "rebuilding"


@given(st.lists(st.booleans(), max_size=30), st.lists(st.integers(0, 5), max_size=4))
def test_placement_fills_but_never_exceeds_memory_and_frame_rate(liveness, slots):
    leases = {
        str(i): live(since=i) if wants else batch(since=i) for i, wants in enumerate(liveness)
    }
    pool = Pool(NOW, leases, {str(i): worker(count) for i, count in enumerate(slots)})
    chosen = pool.placements
    assert len(chosen) == min(len(leases), sum(slots))
    for name, count in Counter(lease.worker for lease in chosen.values()).items():
        assert count <= slots[int(name)]
        assert sum(lease.seated for lease in chosen.values() if lease.worker == name) <= 2
    assert replace(pool, leases=leases | chosen).placements == {}


def time_given(costs, liveness, turns=None, start=0.0, owners=None):
    turns, now, given = turns or Scheduler(), start, Counter()
    while now < start + 100:
        session = turns.pick(liveness, now, owners)
        now += costs[session]
        given[session] += costs[session]
        turns.charge(session, liveness[session], costs[session], now, mid_step=False)
    return given


def test_time_is_shared_evenly_whatever_the_slices_and_however_late_one_joins():
    turns, costs = Scheduler(), {"short": 0.05, "long": 1}
    time_given(costs, {"short": False}, turns)
    given = time_given(costs, {"short": False, "long": False}, turns, start=100)
    assert given["short"] == pytest.approx(given["long"], abs=1.5)


def test_keys_get_equal_time_however_many_sessions_each_has():
    owners = dict.fromkeys("abcdefg", "many") | {"z": "one"}
    given = time_given(dict.fromkeys(owners, 0.1), dict.fromkeys(owners, False), owners=owners)
    assert given["z"] == pytest.approx(50, abs=0.2)
    assert given["a"] == pytest.approx(50 / 7, abs=0.2)


def test_live_goes_first_but_batch_never_starves():
    given = time_given({"live": 0.1, "batch": 0.1}, {"batch": False, "live": True})
    assert 0 < given["batch"] < given["live"] / 10


def test_a_short_step_is_interrupted_only_for_a_live_one():
    turns, ready = Scheduler(), {"a": False, "b": False}
    turns.charge(turns.pick(ready, 0), False, 0.3, 0.3, mid_step=True)
    assert turns.pick(ready, 0.3) == "a"
    turns.charge("a", False, 0.8, 1.1, mid_step=True)
    assert turns.pick(ready, 1.1) == "b"
    turns.charge("b", False, 0.1, 1.2, mid_step=True)
    assert turns.pick(ready | {"c": True}, 1.2) == "c"


def test_a_live_step_starts_late_but_never_more_than_a_step_early():
    assert 0.1 < live_lead(0.75, 0.1, contended=False) < 0.25
    assert live_lead(0.75, 0.1, contended=True) == live_lead(0.75, 20, contended=False) == 0.75
