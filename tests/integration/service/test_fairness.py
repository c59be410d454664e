"""Two keys on one small server."""

import httpx
import pytest

from tests.support.puppet import PUPPET, Gate
from tests.support.servers import PHOTO, checked, problem, serve, wait_until
from tests.support.viewers import watch

ALICE, BOB = "alice-key-0123456789", "bob-key-0123456789"
PATIENT = {"Prefer": "respond-async"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    options = "--api-key", BOB, "--slots=3", "--max-viewers=2"
    with serve(tmp_path_factory.mktemp("fair"), *options, key=ALICE, models=[PUPPET]) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    for session in shared.get("/sessions").json()["sessions"]:
        shared.http.delete(f"/sessions/{session['id']}")


@pytest.fixture
def bob(server):
    headers = {"Authorization": f"Bearer {BOB}"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=60, trust_env=False) as client:
        yield client


def test_one_key_in_every_slot_gives_way_to_another_and_loses_nothing(server, bob):
    his = checked(bob.post("/sessions", files={"image": PHOTO.read_bytes()})).json()["id"]
    *hers, spare = [server.create() for _ in range(4)]
    acts = [server.begin(session, keys="w", seconds=120, prompt="sleep 0.01") for session in hers]
    wait_until(lambda: all(server.session(session)["step"] for session in hers), "all to run")
    refused = server.http.post(f"/sessions/{spare}/act", json={"keys": "w"})
    assert problem(refused) == (429, "at_capacity")

    before = [server.session(session)["step"] for session in hers]
    for _ in range(3):
        act = {"keys": "w", "seconds": 2.5, "prompt": "sleep 0.01"}
        checked(bob.post(f"/sessions/{his}/act", json=act))
    assert {server.get(url).status_code for url in acts} == {202}
    bob.delete(f"/sessions/{his}")

    now = [server.session(session)["step"] for session in hers]
    evicted = min(zip(hers, before, now, strict=True), key=lambda s: s[2] - s[1])[0]
    step = now[hers.index(evicted)]
    wait_until(lambda: server.session(evicted)["step"] > step + 1, "the evicted act to go on")
    there = server.post(f"/sessions/{evicted}/undo", step=step + 1)
    server.http.delete(f"/sessions/{next(s for s in hers if s != evicted)}")
    server.act(spare, keys="w", seconds=there["step"] / 4)
    assert server.frame(spare) == server.frame(evicted)


def test_a_newcomer_is_not_passed_over_by_someone_who_resumes_a_world(server, tmp_path):
    resumed, *busy = [server.create() for _ in range(4)]
    gates = [Gate(tmp_path / session).shut() for session in busy]
    for session, gate in zip(busy, gates, strict=True):
        server.begin(session, keys="w", prompt=gate.prompt)
        gate.wait_reached()
    new = server.http.post("/sessions", files={"image": PHOTO.read_bytes()}, headers=PATIENT)
    assert new.json()["place"] == 1

    with watch(server, resumed) as viewer, viewer.steering():
        viewer.wait_for("status", state="queued", place=2)
        gates[0].open()
        viewer.wait_for("step")
        assert server.session(new.json()["id"])["step"] == 0


def test_spectators_and_the_owner_have_a_quota_of_streams_each(server):
    session = server.create()
    link = {"token": server.post(f"/sessions/{session}/share")["token"]}
    with watch(server, session, **link), watch(server, session, **link):
        with watch(server, session, **link) as third:
            assert third.close_code() == 4429
        with watch(server, session), watch(server, session) as owner, owner.steering():
            owner.wait_for("step")
