"""The REST API, over both stores."""

import io
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from tests.support.puppet import PUPPET, Gate
from tests.support.servers import PHOTO, cluster, problem, serve, wait_until
from worldengine import Engine
from worldengine.camera import make_pose
from worldengine.io.trajectory import read_trajectory
from worldengine.io.video import read_mp4

SIZE = 160, 96


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def server(request, tmp_path_factory):
    folder, models = tmp_path_factory.mktemp(request.param), [PUPPET, "preview"]
    if request.param == "sqlite":
        with serve(folder, "--size=160x96", models=models) as server:
            yield server
    else:
        with cluster(folder) as pool:
            yield pool.ready("--size=160x96", models=models)[0]


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate").shut()


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)))


def walked(server, *actions, **fields):
    session = server.create(**fields)
    for keys in actions:
        server.act(session, keys=keys)
    return session


def test_any_range_of_a_video_is_that_part_of_the_whole(server):
    url = f"/sessions/{walked(server, *'wad')}/video.mp4"
    whole = server.get(url)
    data, etag = whole.content, whole.headers["ETag"]
    cuts = [0, 1, *range(700, len(data), len(data) // 7), len(data) - 1]
    ranges = {f"{a}-{b}": data[a : b + 1] for a, b in pairwise(cuts)}
    ranges |= {"0-": data, "900-": data[900:], "-5": data[-5:], "5-99999999": data[5:]}
    for asked, expected in ranges.items():
        part = server.http.get(url, headers={"Range": f"bytes={asked}", "If-Range": etag})
        assert (part.status_code, part.content) == (206, expected)
    assert part.headers["Content-Range"] == f"bytes 5-{len(data) - 1}/{len(data)}"
    for headers in ({"Range": "bytes=0-1,5-6"}, {"Range": "bytes=0-1", "If-Range": '"older"'}):
        assert server.http.get(url, headers=headers).content == data
    assert problem(server.http.get(url, headers={"Range": f"bytes={len(data)}-"}))[0] == 416


def test_a_later_range_reads_only_the_steps_that_it_covers(server):
    session = server.create()
    act = server.act(session, keys="w", seconds=0.75)
    end = server.http.get(act["video_url"], headers={"Range": "bytes=-2"}).content
    (first_step,) = server.data.glob(f"blobs/{session}/*{act['steps'][0]['id']}")
    first_step.unlink()
    assert server.http.get(act["video_url"], headers={"Range": "bytes=-2"}).content == end
    assert not first_step.exists()  # to have read it is to have had it made again


def test_an_act_gives_exactly_what_the_library_does(server):
    world = Engine("preview", size=SIZE, depth_model="layout").start(PHOTO, seed=3)
    steps = list(world.act({"keys": "wd", "seconds": 0.6}))
    frames = np.concatenate([step.frames for step in steps])

    session = server.create(model="preview", seed=3)
    result = server.act(session, keys="wd", seconds=0.6)
    assert [step["step"] for step in result["steps"]] == [1, 2, 3]
    assert np.array_equal(result["poses"], np.concatenate([step.poses for step in steps]))
    assert result["pose"] == server.session(session)["pose"] == world.pose.tolist()
    assert np.array_equal(pixels(server.get(result["frame_url"]).content), frames[-1])
    assert np.array_equal(np.load(io.BytesIO(server.get(result["depth_url"]).content)), world.depth)
    early = f"/sessions/{session}/steps/{result['steps'][0]['id']}/frame.png?index=1"
    assert np.array_equal(pixels(server.get(early).content), frames[1])
    replayed = early.replace(session, server.post(f"/sessions/{session}/fork")["id"])
    assert np.array_equal(pixels(server.get(replayed).content), frames[1])
    video = read_mp4(server.get(result["video_url"]).content)
    assert np.abs(video.astype(int) - frames).mean() < 10


def test_exports_cover_the_whole_walk(server):
    session = server.create(model="preview", collision=True, memory=False)
    assert len(read_mp4(server.get(f"/sessions/{session}/video.mp4").content)) == 1
    first = server.act(session, move=[0, 0, 0.2], turn=[5, 0])
    second = server.act(session, poses=[make_pose((0, 0, 0.3)).tolist()] * 5)

    assert len(read_mp4(server.get(second["video_url"]).content)) == 8
    assert len(read_mp4(server.get(f"/sessions/{session}/video.mp4").content)) == 12
    whole = server.get(second["video_url"]).content
    assert (
        server.http.get(second["video_url"], headers={"Range": "bytes=4-9"}).content == whole[4:10]
    )
    path = read_trajectory(server.get(f"/sessions/{session}/trajectory.txt").content).poses
    assert np.allclose(path, [np.eye(4), *first["poses"], *second["poses"]], atol=1e-4)
    assert server.get(f"/sessions/{session}/cloud.ply").content.startswith(b"ply\n")
    view = server.session(session)
    assert pixels(server.get(view["thumbnail_url"]).content).shape == (96, 160, 3)
    assert (view["settings"]["collision"], view["settings"]["memory"]) == (True, False)


def test_interleaved_sessions_equal_solo_ones(server):
    def walk(seed):
        session = server.create(seed=seed, prompt="sleep 0.02")
        server.act(session, keys="wa", seconds=1.5)
        return server.frame(session)

    with ThreadPoolExecutor(3) as threads:
        together = list(threads.map(walk, range(3)))
    assert together == [walk(seed) for seed in range(3)]
    assert len(set(together)) == 3


def test_twenty_concurrent_acts_each_apply_once(server):
    session = server.create()
    with ThreadPoolExecutor(20) as threads:
        results = list(threads.map(lambda _: server.act(session, keys="w"), range(20)))
    assert sorted(result["step"] for result in results) == list(range(1, 21))
    assert server.frame(session) == server.frame(walked(server, *"w" * 20))


def test_undo_takes_back_one_act_and_urls_keep_their_meaning(server):
    session = walked(server, "w")
    undone = server.act(session, keys="d", seconds=2)
    frame = server.get(undone["frame_url"]).content

    assert server.post(f"/sessions/{session}/undo")["step"] == 1
    server.act(session, keys="a")
    assert server.get(undone["frame_url"]).content == frame
    assert server.frame(session) == server.frame(walked(server, "w", "a"))

    assert server.post(f"/sessions/{session}/undo", step=undone["step_id"])["step"] == 9
    assert server.post(f"/sessions/{session}/undo", step="6")["step"] == 6
    assert server.frame(session) == server.frame(walked(server, "w", *"d" * 5))
    assert server.post(f"/sessions/{session}/undo?step=0")["pose"] == np.eye(4).tolist()
    assert problem(server.http.post(f"/sessions/{session}/undo")) == (409, "nothing_to_undo")


def test_an_undo_during_a_step_discards_it(server, gate):
    session = walked(server, "w")
    running = server.begin(session, keys="d", prompt=gate.prompt)
    waiting = server.begin(session, keys="a")
    gate.wait_reached()
    assert server.post(f"/sessions/{session}/undo")["step"] == 1
    assert problem(server.finish(running)) == problem(server.finish(waiting)) == (409, "undone")

    # The gate is still shut, so this can run only if the held step was dropped.
    assert server.act(session, keys="s")["step"] == 2
    assert server.frame(session) == server.frame(walked(server, "w", "s"))


def test_a_replay_is_served_only_if_it_is_what_was_shown(server):
    session = server.create()
    steady = server.act(session, keys="w")
    unsteady = server.act(session, keys="w", prompt="unsteady")
    files = "frame.png", "frame.png?index=1", "depth.npy"
    fork = server.post(f"/sessions/{session}/fork")["id"]  # no worker has its frames in memory

    def answers(session, act):
        return [server.get(f"/sessions/{session}/steps/{act['step_id']}/{file}") for file in files]

    for made, replayed in zip(answers(session, steady), answers(fork, steady), strict=True):
        assert (replayed.content, replayed.headers["Worldengine-Exact"]) == (made.content, "yes")
        assert "immutable" in replayed.headers["Cache-Control"]
    assert {answer.headers["Worldengine-Exact"] for answer in answers(session, unsteady)} == {"yes"}

    video = read_mp4(server.get(unsteady["video_url"]).content)
    last, second, _ = stand_ins = answers(fork, unsteady)
    assert np.array_equal(Image.open(io.BytesIO(last.content)), video[-1])
    assert np.array_equal(Image.open(io.BytesIO(second.content)), video[1])
    for headers in (answer.headers for answer in stand_ins):
        assert (headers["Worldengine-Exact"], headers["Cache-Control"]) == ("no", "no-store")
    wait_until(lambda: server.metric("worldengine_worker_events_total", event="replay_differs"))
    onward = server.act(fork, keys="w", prompt="")
    assert server.get(onward["frame_url"]).headers["Worldengine-Exact"] == "yes"


def test_undo_reaches_the_last_act_the_recent_past_and_the_photo(server):
    session = walked(server, "w", "w")
    long = server.act(session, keys="w", seconds=75)
    ids = {step["step"]: step["id"] for step in long["steps"]}
    assert problem(server.http.post(f"/sessions/{session}/undo?step=40")) == (410, "out_of_reach")
    lost = f"/sessions/{session}/steps/{ids[40]}"
    assert problem(server.http.get(f"{lost}/frame.png")) == (410, "out_of_reach")
    assert len(read_mp4(server.get(f"{lost}/video.mp4").content)) == 38 * 4
    assert len(list((server.data / "blobs" / session).glob("[0-9a-f]*-*"))) < 60

    earlier = server.post(f"/sessions/{session}/fork", step=302 - 48 * 4)
    server.act(earlier["id"], keys="w", seconds=48)
    assert server.frame(earlier["id"]) == server.frame(session)
    assert server.post(f"/sessions/{session}/undo")["step"] == 2
    assert server.frame(session) == server.frame(walked(server, "w", "w"))

    for long_session in (session, earlier["id"]):
        server.http.delete(f"/sessions/{long_session}")
    wait_until(lambda: not (server.data / "blobs" / session).exists(), "the sweep")


def test_a_fork_leaves_its_parent_unchanged(server):
    parent = walked(server, *"wwwwwd")
    before = server.session(parent), server.frame(parent)
    fork = server.post(f"/sessions/{parent}/fork", step=5)
    assert (fork["step"], fork["forked_from"]) == (5, parent)
    own = server.act(fork["id"], keys="a")

    assert (server.session(parent), server.frame(parent)) == before
    assert server.frame(fork["id"]) == server.frame(walked(server, *"wwwwwa"))
    assert server.http.get(own["video_url"].replace(fork["id"], parent)).status_code == 404


def test_deleting_removes_all_data_and_leaves_forks_whole(server):
    def blobs():
        return set((server.data / "blobs").rglob("*"))

    before = blobs()
    parent = walked(server, *"wwwwwd")
    fork = server.post(f"/sessions/{parent}/fork", step=5)["id"]
    grandchild = server.post(f"/sessions/{fork}/fork")["id"]
    video, frame = server.get(f"/sessions/{fork}/video.mp4").content, server.frame(fork)

    for session in (parent, fork):
        assert server.http.delete(f"/sessions/{session}").status_code == 204
        assert problem(server.http.get(f"/sessions/{session}")) == (404, "not_found")
    assert len(list((server.data / "blobs" / parent).iterdir())) == 6
    assert server.get(f"/sessions/{grandchild}/video.mp4").content == video
    assert server.frame(grandchild) == frame
    assert server.post(f"/sessions/{grandchild}/undo", step=0)["step"] == 0
    assert server.act(grandchild, keys="w")["step"] == 1
    server.http.delete(f"/sessions/{grandchild}")
    assert blobs() == before


def test_deleting_ends_a_waiting_act(server, gate):
    session = server.create()
    with ThreadPoolExecutor(1) as threads:
        body = {"keys": "w", "prompt": gate.prompt}
        waiting = threads.submit(server.http.post, f"/sessions/{session}/act", json=body)
        gate.wait_reached()
        server.http.delete(f"/sessions/{session}")
        assert problem(waiting.result()) == (404, "not_found")


def test_retries_with_an_idempotency_key_apply_once(server):
    def thrice(url, **request):
        def send(_):
            return server.http.post(url, headers={"Idempotency-Key": url}, **request)

        with ThreadPoolExecutor(3) as threads:
            first, *others = (response.json() for response in threads.map(send, range(3)))
        assert others == [first, first]
        return first

    def mismatch(url, **request):
        return problem(server.http.post(url, headers={"Idempotency-Key": url}, **request))

    total = server.get("/sessions").json()["total"]
    photo = {"image": PHOTO.read_bytes()}
    session = walked(server, "w")
    thrice("/sessions", files=photo)
    thrice(f"/sessions/{session}/fork")
    assert server.get("/sessions").json()["total"] == total + 3
    assert thrice(f"/sessions/{session}/act", json={"keys": "w"})["step"] == 2
    assert thrice(f"/sessions/{session}/undo")["step"] == 1
    assert mismatch("/sessions", files=photo, data={"seed": 1}) == (422, "idempotency_mismatch")
    assert mismatch(f"/sessions/{session}/act", json={"keys": "s"})[1] == "idempotency_mismatch"


def test_a_long_act_can_be_polled(server, gate):
    session = server.create()
    url = server.begin(session, keys="w", seconds=0.5, prompt=gate.prompt)
    pending = server.http.get(url, headers={"Prefer": "wait=1"})
    assert (pending.status_code, pending.json()["steps_done"]) == (202, 0)
    gate.open()
    result = server.finish(url).json()
    assert (result["state"], result["step"]) == ("done", 2)
    assert server.get(url).json() == result


@pytest.mark.parametrize(("prompt", "cause"), [("nan", "NaN"), ("oom", "out of memory")])
def test_a_failed_step_keeps_the_last_good_state(server, prompt, cause):
    session = walked(server, "w")
    failed = server.http.post(f"/sessions/{session}/act", json={"keys": "w", "prompt": prompt})
    assert problem(failed) == (500, "step_failed")
    assert cause in failed.json()["detail"]
    assert server.act(session, keys="a")["step"] == 2
    assert server.frame(session) == server.frame(walked(server, "w", "a"))
    assert server.metric("worldengine_worker_events_total", event="takeover") == 0


def test_sessions_are_listed_last_used_first(server):
    older, newer = server.create(prompt="<b>雪</b>"), server.create()
    server.act(older, keys="w")
    listed = server.get("/sessions?limit=2").json()["sessions"]
    assert [(s["id"], s["prompt"]) for s in listed] == [(older, "<b>雪</b>"), (newer, "")]
    assert server.get("/sessions?limit=1&offset=1").json()["sessions"] == listed[1:]
