"""Downloads from a hub that fails, stalls and is cut off."""

import errno
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from tests.support.hub import Hub
from tests.support.redis import wait_until
from worldengine.errors import DiskFull, HubUnreachable, ModelUnavailable
from worldengine.runtime import download
from worldengine.runtime.context import Runtime
from worldengine.runtime.files import Files
from worldengine.runtime.hub import fetch, find
from worldengine.settings import Options

FILES = Files("Tiny", "owner/tiny", ("net/*.bin", "config.json"), "MIT")
PIECE = 2**16
WEIGHTS = random.Random(0).randbytes(20 * PIECE + 5)
SIZE = len(WEIGHTS) + 2


@pytest.fixture
def hub(tmp_path, monkeypatch):
    repository = tmp_path / "served" / FILES.repository
    (repository / "net").mkdir(parents=True)
    (repository / "net/weights.bin").write_bytes(WEIGHTS)
    (repository / "config.json").write_text("{}")
    (repository / "README.md").write_text("Not wanted.")
    monkeypatch.setattr(download, "PIECE_BYTES", PIECE)
    monkeypatch.setattr(download, "PAUSES_S", (0.001, 0.002, 0.004))
    with Hub(tmp_path / "served") as hub, hub.in_this_process(tmp_path / "hub"):
        hub.unfinished = lambda: list((tmp_path / "hub").rglob("*.incomplete"))
        yield hub


def fetched(hub, expected=WEIGHTS):
    """Fetches, checks the files and the progress, and gives each amount that was reported."""
    told = []
    folder = fetch(FILES, Runtime(Options(), lambda _, done, total: told.append((done, total))))
    assert (folder / "net/weights.bin").read_bytes() == expected
    assert not hub.unfinished()
    assert all(done <= total == SIZE for done, total in told)
    assert told[-1] == (SIZE, SIZE)
    return [done for done, _ in told]


def interrupted(hub):
    """Leaves the config and the first half piece of the weights."""
    hub.faults += [None, "cut", *[503] * 3]
    with pytest.raises(HubUnreachable):
        fetch(FILES, Runtime(Options()))
    assert find(FILES, Runtime(Options())) is None
    (unfinished,) = hub.unfinished()
    return unfinished


def test_each_wanted_byte_is_sent_and_counted_once(hub):
    told = fetched(hub)
    assert told == sorted(told)
    assert len(set(told)) > 20
    assert sum(hub.sent) == SIZE


@pytest.mark.parametrize("fault", [500, 503, 429, "cut", "stall"])
def test_a_download_outlasts_failures(hub, fault, monkeypatch):
    if fault == "stall":
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
    hub.listing_faults += [fault]
    hub.faults += [None, fault, None, None, fault]
    fetched(hub)
    assert not hub.faults


def test_attempts_go_on_while_they_bring_new_bytes(hub):
    hub.faults += [None, *["cut"] * 12]
    fetched(hub)
    assert sum(hub.sent) == SIZE


def test_an_outage_is_tried_with_longer_pauses_and_then_called_transient(hub, monkeypatch):
    pauses, hub.status = [], 503
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=pauses.append))
    with pytest.raises(HubUnreachable, match="HTTP 503"):
        fetch(FILES, Runtime(Options()))
    assert pauses == [0.001, 0.002, 0.004]


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_is_one_line_and_is_not_tried_again(hub, status):
    hub.status = status
    said = rf"^[^\n]*refused it \(HTTP {status}\)[^\n]*$"
    with pytest.raises(ModelUnavailable, match=said) as refusal:
        fetch(FILES, Runtime(Options()))
    assert not isinstance(refusal.value, HubUnreachable)
    assert len(hub.requests) == 1


def test_a_killed_download_resumes(hub, tmp_path):
    hub.faults += [None, "stall"]
    code = "from worldengine.runtime import download, files; download.download(files.{}, None)"
    command = [sys.executable, "-c", code.format(FILES)]
    with subprocess.Popen(command, env=os.environ | hub.environment(tmp_path)) as process:
        try:
            wait_until(lambda: any(path.stat().st_size > 8 * PIECE for path in hub.unfinished()))
        finally:
            process.kill()
    kept = hub.unfinished()[0].stat().st_size
    hub.sent.clear()
    fetched(hub)
    assert sum(hub.sent) == len(WEIGHTS) - kept


def test_a_damaged_beginning_is_fetched_again(hub):
    interrupted(hub).write_bytes(bytes(1000))
    fetched(hub)


def test_a_mirror_without_ranges_starts_the_file_over(hub):
    interrupted(hub)
    hub.ranges = False
    hub.sent.clear()
    fetched(hub)
    assert hub.sent == [len(WEIGHTS)]


def test_beginnings_of_older_versions_and_of_the_hubs_client_are_removed(hub):
    blobs = interrupted(hub).parent
    (config,) = set(blobs.iterdir()) - set(hub.unfinished())
    config.with_suffix(".0a1b2c3d.incomplete").write_text("{")
    (hub.folder / FILES.repository / "net/weights.bin").write_bytes(WEIGHTS[::-1])
    fetched(hub, WEIGHTS[::-1])


def test_workers_that_share_a_cache_download_once(hub):
    with ThreadPoolExecutor() as pool:
        (folder,) = set(pool.map(lambda _: fetch(FILES, Runtime(Options())), range(3)))
    assert (folder / "net/weights.bin").read_bytes() == WEIGHTS
    assert sum(hub.sent) == SIZE


def test_a_full_disk_is_reported_before_and_during_a_download(hub, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(DiskFull, match="too little for the download"):
        fetch(FILES, Runtime(Options()))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(DiskFull, match="too little for its"):
        fetch(FILES, Runtime(Options()))
