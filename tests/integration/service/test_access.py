"""Keys, cookies, origins and limits."""

import re

import httpx
import pytest
from websockets.exceptions import InvalidStatus

from tests.support.puppet import PUPPET
from tests.support.servers import PHOTO, cluster, problem, serve, wait_until
from tests.support.viewers import open_stream, watch
from worldengine_server.api.access import is_loopback, shared_key
from worldengine_server.state import sign_outs
from worldengine_server.state.database import Database

ALICE, BOB = "alice-key-0123456789", "bob-key-0123456789"
AS_BOB = {"Authorization": f"Bearer {BOB}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = "--max-sessions=8", "--max-viewers=2", "--max-minutes=0.025"
    folder = tmp_path_factory.mktemp("keys")
    with serve(folder, "--api-key", BOB, *limits, key=ALICE, models=[PUPPET]) as server:
        yield server


@pytest.fixture
def stranger(server):
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def session(server):
    session = server.create()
    yield session
    server.http.delete(f"/sessions/{session}")


def test_every_session_route_is_closed_to_strangers_and_other_keys(server, stranger, session):
    act = server.act(session, keys="w")
    ids = {"id": session, "step": act["step_id"], "act": act["id"]}
    paths = server.get("/openapi.json").json()["paths"]
    routes = [(m, p.format(**ids)) for p in paths if p.startswith("/sessions/") for m in paths[p]]
    assert len(routes) > 12
    for method, path in routes:
        body = {"keys": "w"} if path.endswith("/act") else None
        assert problem(stranger.request(method, path, json=body)) == (401, "unauthorized")
        assert problem(stranger.request(method, path, json=body, headers=AS_BOB))[0] == 404
    for path in ("/sessions", "/models"):
        assert stranger.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert stranger.get("/sessions", headers=AS_BOB).json() == {"sessions": [], "total": 0}
    for headers, code in (({}, 4401), (AS_BOB, 4404)):
        with watch(server, session, headers=headers) as viewer:
            assert (viewer.close_code(), len(viewer.received)) == (code, 1)
    assert server.session(session)["step"] == 1


def test_a_share_token_opens_one_stream_and_nothing_else(server, stranger, session):
    token, other = server.post(f"/sessions/{session}/share")["token"], server.create()
    with watch(server, session, token=token, headers={}) as viewer:
        viewer.wait_for("hello", role="spectator")
    with watch(server, other, token=token, headers={}) as viewer:
        assert viewer.close_code() == 4403
    as_key = {"Authorization": f"Bearer {token}"}
    assert stranger.get(f"/sessions/{session}", headers=as_key).status_code == 401
    assert token not in server.log.read_text()


def test_a_browser_trades_its_key_for_a_cookie(server, stranger, session):
    assert stranger.get("/login").json() == {"required": True, "signed_in": False}
    assert problem(stranger.post("/login", json={"key": "wrong"})) == (401, "unauthorized")
    cookie = stranger.post("/login", json={"key": ALICE}).headers["Set-Cookie"]
    assert {"httponly", "samesite=strict"} <= set(cookie.lower().split("; "))
    assert ALICE not in cookie + server.log.read_text()
    assert stranger.get(f"/sessions/{session}").status_code == 200
    with watch(server, session, headers={"Cookie": cookie.split(";")[0]}) as viewer:
        viewer.wait_for("hello", role="owner")

    stranger.delete("/login")
    prolonged = {"Cookie": cookie.split(";")[0].replace("=", "=9", 1)}
    for headers in ({}, prolonged):
        assert stranger.get("/sessions", headers=headers).status_code == 401


def signed_in(server, key=ALICE):
    response = httpx.post(f"{server.url}/login", json={"key": key}, trust_env=False)
    return {"Cookie": response.headers["Set-Cookie"].split(";")[0]}


def test_signing_out_voids_copies_and_streams_of_that_cookie_alone(server, stranger, session):
    leaving, staying = signed_in(server), signed_in(server)
    with (
        watch(server, session, headers=leaving) as left,
        watch(server, session, headers=staying) as stayed,
    ):
        assert stranger.delete("/login", headers=leaving).status_code == 204
        assert left.close_code() == 4401
        with stayed.steering():
            stayed.wait_for("step")
    assert problem(stranger.get("/sessions", headers=leaving)) == (401, "unauthorized")
    assert stranger.get("/sessions", headers=staying).status_code == 200


def test_sign_outs_are_bounded_and_none_is_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(sign_outs, "KEPT", 3)
    db = Database.open(None, str(tmp_path))
    for stamp in "2457":
        sign_outs.add(db, "alice", stamp)
    assert [stamp for stamp in "12345678" if sign_outs.includes(db, "alice", stamp)] == [*"123457"]
    assert not sign_outs.includes(db, "bob", "2")


@pytest.mark.parametrize("origin", ["http://other.example", "http://127.0.0.1:1", "null"])
def test_another_page_cannot_drive_it(server, session, origin):
    refused = server.http.post(f"/sessions/{session}/fork", headers={"Origin": origin})
    assert problem(refused) == (403, "forbidden")
    with pytest.raises(InvalidStatus, match="403"), open_stream(server, session, origin=origin):
        pass
    assert server.http.get("/sessions", headers={"Origin": server.url}).status_code == 200


def test_the_page_and_the_docs_load_nothing_from_elsewhere(stranger):
    policy = stranger.get("/").headers["Content-Security-Policy"]
    assert "default-src 'self'" in policy
    assert "unsafe" not in policy
    assets = re.findall(r'(?:src|href)="([^"]+)"', stranger.get("/docs").text)
    assert [url[0] for url in assets] == ["/"] * 3
    assert all(stranger.get(url).status_code == 200 for url in assets)


def test_a_session_at_its_length_says_so_and_still_exports(server, session):
    response = server.http.post(f"/sessions/{session}/act", json={"keys": "w", "seconds": 3})
    assert problem(response) == (409, "limit_reached")
    assert len(response.json()["steps"]) == server.session(session)["step"] == 6
    with watch(server, session) as viewer, viewer.steering():
        viewer.wait_for("error", code="limit_reached")
    for export in ("video.mp4", "cloud.ply", "trajectory.txt"):
        assert server.get(f"/sessions/{session}/{export}").content


def test_each_key_has_its_own_quotas(server, stranger, session):
    with watch(server, session), watch(server, session), watch(server, session) as third:
        assert third.close_code() == 4429
    answers = [server.http.post(f"/sessions/{session}/fork") for _ in range(8)]
    assert problem(answers[-1]) == (409, "limit_reached")
    assert server.get("/sessions").json()["total"] == 8
    assert stranger.post(
        "/sessions", files={"image": PHOTO.read_bytes()}, headers=AS_BOB
    ).is_success
    assert len(list(server.data.glob("blobs/*"))) == 9


def test_without_keys_only_loopback_names_are_answered_and_the_rate_holds(tmp_path):
    with cluster(tmp_path) as pool:
        server = pool.api("--max-rate=1").wait_listening()
        for host, status in {"localhost": 200, "[::1]:1": 200, "localhost.example": 403}.items():
            assert server.http.get("/healthz", headers={"Host": host}).status_code == status
        for header in ("X-Forwarded-For", "Forwarded", "X-Real-IP"):
            proxied = server.http.get("/sessions", headers={header: "192.0.2.1"})
            assert problem(proxied) == (403, "forbidden")
        proxied = {"X-Forwarded-For": "192.0.2.1"}
        with pytest.raises(InvalidStatus, match="403"), open_stream(server, "a", headers=proxied):
            pass
        refused = wait_until(lambda: (r := server.http.get("/sessions")).is_error and r)
        assert problem(refused) == (429, "rate_limited")
        assert refused.headers["Retry-After"]


def test_sessions_follow_their_owner_from_no_key_to_a_key_and_its_replacement(tmp_path):
    with cluster(tmp_path) as pool:
        keyless, _ = pool.ready(models=[PUPPET])
        first = pool.api(f"--api-key={ALICE}@local", key=BOB).wait_listening()
        sessions = {"alice": keyless.create(), "bob": first.create()}
        owner = first.get("/login").json()["owner"]
        cookie = signed_in(first, BOB)
        second = pool.api(f"--api-key=bob-again@{owner}").wait_listening()

        for server, key, who in ((first, ALICE, "alice"), (second, "bob-again", "bob")):
            server.http.headers["Authorization"] = f"Bearer {key}"
            assert [s["id"] for s in server.get("/sessions").json()["sessions"]] == [sessions[who]]
            assert server.act(sessions[who], keys="w")["step"] == 1
        del second.http.headers["Authorization"]
        for old in (AS_BOB, cookie, {"Authorization": f"Bearer {owner}"}):
            assert second.http.get("/sessions", headers=old).status_code == 401


def test_on_another_address_replicas_share_one_generated_key(tmp_path):
    assert not any(map(is_loopback, ["0.0.0.0", "::", "", "gpu-box"]))
    with cluster(tmp_path) as pool:
        # `127.1` binds loopback, but is not a name that the server takes for it.
        replicas = [pool.api("--host=127.1") for _ in range(2)]
        key = shared_key(Database.open(pool.redis.url, str(tmp_path)))
        for replica in replicas:
            assert replica.wait_listening().http.get("/sessions").status_code == 401
            assert replica.http.get(
                "/sessions", headers={"Authorization": f"Bearer {key}"}
            ).is_success
            assert f"API key: {key}\n" in replica.log.read_text()
            assert key not in str(replica.records())
