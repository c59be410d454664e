"""Groups of real processes on tiny seeded weights, against one process."""

import gc
import ipaddress
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Timer

import numpy as np
import pytest

from benchmarks.parallel import count_member
from tests.support.checkpoints import frames_of, tiny_engine, tiny_world
from tests.support.devices import Stander
from tests.support.groups import fail_on, followers_of, gone, note_thread
from tests.support.redis import wait_until
from tests.support.servers import ROOT
from worldengine.errors import GroupLost, InvalidInput
from worldengine.family import StepInput, finish
from worldengine.runtime.parallel import processes
from worldengine.runtime.parallel.group import open_communicator, open_group
from worldengine.settings import Settings

CHUNK, CAUSAL = "magicworld", "magicworld-fast"
KEYS = {CHUNK: "wda", CAUSAL: "wwddawwwa"}
"""The causal model's anchor falls after its seventh step."""
SIZE = 16, 48
"""Three tokens in a frame and six latent rows, which few counts divide."""

both = pytest.mark.parametrize("model", KEYS)
soak = pytest.mark.soak


@pytest.fixture(scope="module")
def alone():
    return tiny_engine(*KEYS, size=SIZE)


@pytest.fixture(scope="module", params=[2, *(pytest.param(n, marks=soak) for n in (4, 8))])
def group(request):
    with tiny_engine(*KEYS, size=SIZE, parallel=request.param) as engine:
        yield engine


def assert_within_rounding(frames, expected):
    error = np.abs(frames.astype(int) - expected)
    print(f"largest error {error.max()}, mean {error.mean():.4f}")
    assert error.max() <= 1
    assert error.mean() < 0.01


def interleaved(engine, model):
    """Two worlds that take turns at every pause, and whose prompts change in the second step."""
    extra = {"seed": 1, "memory": True, "text_on_unseen": True}
    worlds = tiny_world(engine, model), tiny_world(engine, model, **extra)
    frames = []
    for number, key in enumerate(KEYS[model]):
        works = [w.follow(w.plan(key), "snow" if number else "rain") for w in worlds]
        for work in works * 2:
            next(work)
        frames += [finish(work).frames for work in works]
    return np.concatenate(frames)


@both
def test_a_group_gives_the_frames_of_one_process(alone, group, model):
    assert_within_rounding(interleaved(group, model), interleaved(alone, model))
    assert open_communicator(group.runtime).calls > 0


@soak
def test_without_guidance_all_members_split_the_tokens(alone, group):
    made, expected = (frames_of(tiny_world(e, CHUNK, guidance=1), "wd") for e in (group, alone))
    assert_within_rounding(made, expected)


@both
def test_a_snapshot_resumes_with_another_count(alone, group, model):
    for first, second in ((alone, group), (group, alone)):
        world = tiny_world(first, model, memory=True)
        world.step("w")
        resumed = second.restore(world.snapshot())
        assert resumed.setup.identity == world.setup.identity
        assert_within_rounding(resumed.step("a").frames, world.step("a").frames)


@soak
@both
def test_an_abandoned_step_leaves_no_trace(group, model):
    calm, world = tiny_world(group, model), tiny_world(group, model)
    calm.step("w"), world.step("w")
    work = world.follow(world.plan("s"))
    next(work), next(work)
    work.close()
    assert np.array_equal(world.step("d").frames, calm.step("d").frames)


@soak
def test_threads_may_share_a_group(group):
    def walk(model):
        return frames_of(tiny_world(group, model), "wd")

    with ThreadPoolExecutor(2) as threads:
        for model, frames in zip(KEYS, list(threads.map(walk, KEYS)), strict=True):
            assert np.array_equal(frames, walk(model))


def test_followers_change_threads_with_the_leader(group, tmp_path):
    """Or a trial of cuDNN's timed search would find their plans made already."""
    members = open_group(group.runtime)
    members.run(note_thread, tmp_path)
    with ThreadPoolExecutor(1) as trial:
        for _ in range(2):
            trial.submit(members.run, note_thread, tmp_path).result()
    members.run(note_thread, tmp_path)
    noted = [path.read_text().split() for path in tmp_path.iterdir()]
    assert len(noted) == members.communicator.size
    assert all(a == d != b == c for a, b, c, d in noted)


def test_a_failure_of_all_members_is_an_ordinary_error(group):
    members = open_group(group.runtime)
    with pytest.raises(InvalidInput, match="as planned"):
        members.run(fail_on, members.runtime, range(8))
    assert tiny_world(group).step("w").number == 1


def test_a_groups_sockets_are_on_loopback(group):
    group.load()
    followers = followers_of(os.getpid())
    assert len(followers) == group.runtime.options.parallel - 1
    for process in followers:
        addresses = [socket.laddr.ip for socket in process.net_connections("inet")]
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_one_device_starts_no_process_and_wraps_nothing(alone):
    before = followers_of(os.getpid())
    tiny_world(alone).step("w")
    assert followers_of(os.getpid()) == before
    assert type(alone.load().generator.dit).__name__ == "DiT"


@pytest.fixture
def doomed():
    """A world after one step, its engine, the engine's follower, and the losses that it reports."""
    others, losses = followers_of(os.getpid()), []
    with tiny_engine(CHUNK, size=SIZE, parallel=2, on_loss=losses.append) as engine:
        world = tiny_world(engine)
        world.step("w")
        (follower,) = set(followers_of(os.getpid())) - set(others)
        yield world, engine, follower, losses


@soak
@pytest.mark.parametrize(
    ("fault", "cause"),
    [(signal.SIGKILL, "has ended"), (signal.SIGSTOP, "is stopped")],
    ids=["kill -9", "SIGSTOP"],
)
def test_a_member_lost_in_mid_step_leaves_the_world_as_it_was(alone, doomed, fault, cause):
    world, _, follower, losses = doomed
    work = world.follow(world.plan("d"))
    next(work)
    follower.send_signal(fault)
    with pytest.raises(GroupLost, match=f"member 1 .*{cause}"):
        finish(work)
    assert len(losses) == 1
    assert gone(follower)
    with pytest.raises(GroupLost, match="new engine"):
        world.step("d")
    resumed, calm = alone.restore(world.snapshot()), tiny_world(alone)
    calm.step("w")
    assert_within_rounding(resumed.step("d").frames, calm.step("d").frames)
    world.close()


@soak
def test_a_member_lost_while_a_step_is_accepted_leaves_the_snapshot_as_it_was(doomed):
    _, engine, follower, _ = doomed
    stander = Stander(engine.load().generator, Settings(steps=1))
    request = StepInput(1, "", stander.poses(32), stander.frame, stander.depth, stander.cloud)
    output = finish(stander.rollout.step(request))
    follower.suspend()
    Timer(1, follower.kill).start()
    with pytest.raises(GroupLost):
        output.accept()
    assert stander.rollout.snapshot() == {}


@soak
@pytest.mark.parametrize("rank", [0, 1])
def test_a_member_that_fails_alone_does_not_leave_the_other_waiting(doomed, rank, monkeypatch):
    _, engine, follower, _ = doomed
    monkeypatch.setattr(processes, "GRACE_S", 0.5)
    group = open_group(engine.runtime)
    with pytest.raises(GroupLost, match=f"member {rank} failed alone .*as planned"):
        group.run(fail_on, group.runtime, [rank])
    assert gone(follower)


@soak
def test_a_group_ends_with_its_engine(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    others, engine = followers_of(os.getpid()), tiny_engine(CHUNK, parallel=2)
    engine.load()
    (follower,) = set(followers_of(os.getpid())) - set(others)
    del engine
    gc.collect()
    assert gone(follower)
    assert not [*tmp_path.glob("worldengine-group-*")]


SCRIPT = """
from benchmarks.parallel import count_member
from tests.support.checkpoints import tiny_engine, tiny_world
print("the script runs")
world = tiny_world(tiny_engine("magicworld", parallel=2))
print(len(world.step("w").frames), flush=True)
input()
"""


@soak
@pytest.mark.parametrize("killed", [False, True], ids=["exit", "kill -9"])
def test_a_script_needs_no_launcher_or_guard_and_leaves_no_process(tmp_path, killed):
    (path := Path(tmp_path, "walk.py")).write_text(SCRIPT)
    env = os.environ | {"TMPDIR": str(tmp_path)}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, path], env=env, text=True, **pipes) as script:
        assert [script.stdout.readline() for _ in range(2)] == ["the script runs\n", "32\n"]
        (follower,) = followers_of(script.pid)
        if killed:
            follower.suspend()
            script.kill()
        assert script.communicate("\n")[0] == ""
    assert script.returncode == (-signal.SIGKILL if killed else 0)
    wait_until(lambda: gone(follower), "the follower's end")


@soak
def test_eight_members_repeat_under_a_twentieth_of_a_full_size_step(tmp_path):
    whole, _ = count_member(0, 1, tmp_path)
    shares = [count_member(rank, 8, tmp_path)[0] for rank in range(8)]
    assert whole < sum(shares) < 1.05 * whole
    assert max(shares) < whole / 7.5
