"""One contract for both stores, and one for blobs in a folder and behind a URL."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.redis import RedisServer, free_port
from worldengine.errors import DiskFull, InvalidInput, UnreadableSnapshot
from worldengine_server.errors import StoreUnavailable
from worldengine_server.stores import open_store
from worldengine_server.stores.base import START, WriteBatch
from worldengine_server.stores.blobs import Blobs


@pytest.fixture(params=["redis", "sqlite"])
def connect(request, tmp_path):
    if request.param == "sqlite":
        yield lambda: open_store(None, str(tmp_path))
    else:
        with RedisServer(tmp_path) as redis:
            yield lambda: open_store(redis.url, str(tmp_path))


@pytest.fixture
def store(connect):
    return connect()


def test_values_come_back_as_they_went_in(store, connect):
    values = {"empty": b"", "bytes": bytes(range(256)), "'\"\n 雪": b"x" * 2**20}
    assert store.apply(WriteBatch(writes=[("t", key, value) for key, value in values.items()]))
    assert connect().items("t") == values
    assert store.keys("t") == set(values)
    assert store.get("t", ["empty", "missing"]) == [b"", None]
    assert store.get("t", []) == []
    assert store.items("other") == {}


def test_one_read_gathers_cells_and_whole_tables(store):
    store.apply(WriteBatch(writes=[("t", "a", b"1"), ("t", "e", b""), ("u", "雪", b"\0")]))
    cells = [("t", "missing"), ("t", "e"), ("none", None), ("t", None), ("u", "雪")]
    assert store.gather(cells) == [{}, {"e": b""}, {}, {"a": b"1", "e": b""}, {"雪": b"\0"}]


@pytest.mark.parametrize(("key", "expected"), [("a", b"2"), ("a", None), ("b", b""), ("e", None)])
def test_a_failed_expectation_changes_nothing(store, key, expected):
    store.apply(WriteBatch(writes=[("t", "a", b"1"), ("t", "e", b"")]))
    batch = WriteBatch(
        [("t", "a", b"1"), ("t", key, expected)], [("u", "a", b"3")], [("s", 4, b"x")], ["t"]
    )
    assert not store.apply(batch)
    assert (len(store.items("t")), store.items("u"), store.read({"s": START})) == (2, {}, [])


def test_racing_writers_each_win_once(connect):
    def add_fifty(store):
        for _ in range(50):
            while True:
                (before,) = store.get("t", ["n"])
                after = b"%d" % (int(before or 0) + 1)
                if store.apply(WriteBatch([("t", "n", before)], [("t", "n", after)])):
                    break

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add_fifty, [connect(), connect()] * 2))
    assert connect().get("t", ["n"]) == [b"200"]


def test_streams_keep_their_newest_entries_in_order(store):
    for number in range(12):
        store.apply(WriteBatch(posts=[("s", 3, b"%d" % number), ("other", 1, b"")]))
    entries = store.read({"s": START})
    assert [entry.data for entry in entries] == [b"9", b"10", b"11"]
    assert store.read({"s": entries[0].cursor}) == entries[1:]
    assert store.read({"s": entries[-1].cursor}, 0.01) == []


def test_a_waiting_reader_is_woken_by_another_connection(store, connect):
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(connect().read, {"a": START, "b": START}, 4)
        time.sleep(0.05)
        store.apply(WriteBatch(posts=[("b", 1, b"news")]))
        assert [(entry.stream, entry.data) for entry in waiting.result()] == [("b", b"news")]


def test_a_cursor_outlives_its_dropped_stream(store):
    store.apply(WriteBatch(writes=[("t", "a", b"1")], posts=[("s", 2, b"old")]))
    (old,) = store.read({"s": START})
    store.apply(WriteBatch(drops=["s", "t"]))
    assert (store.items("t"), store.read({"s": START})) == ({}, [])
    time.sleep(0.002)
    store.apply(WriteBatch(posts=[("s", 2, b"new")]))
    assert [entry.data for entry in store.read({"s": old.cursor})] == [b"new"]


def test_the_clock_is_unix_time(store):
    assert store.now() == pytest.approx(time.time(), abs=2)


def test_another_format_is_refused(store, connect):
    store.apply(WriteBatch(writes=[("meta", "format", b"3")]))
    with pytest.raises(UnreadableSnapshot, match="upgrade"):
        connect()


def test_an_absent_redis_is_named_without_its_password(tmp_path):
    with pytest.raises(StoreUnavailable, match="Redis") as caught:
        open_store(f"redis://:hunter2@127.0.0.1:{free_port()}", str(tmp_path))
    assert "hunter2" not in str(caught.value)


def test_sqlite_needs_a_local_folder():
    with pytest.raises(InvalidInput, match="--redis"):
        open_store(None, "memory://data")


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_blobs_are_copied_listed_and_cleared(scheme, tmp_path):
    blobs = Blobs(f"{scheme}{tmp_path}")
    for name in ("a/1", "a/2", "a/3"):
        blobs.put(name, name.encode())
    blobs.copy("a/1", "b/1")
    blobs.remove(["a/3", "a/never"])
    assert blobs.matching("a/*") == {"a/1", "a/2"}
    blobs.clear("a", keep=["a/2"])
    assert blobs.matching("*/*") == {"a/2", "b/1"}
    blobs.clear("a")
    blobs.clear("never")
    assert blobs.get("b/1") == b"a/1"
    with pytest.raises(FileNotFoundError):
        blobs.get("a/2")


def test_a_full_disk_is_named_and_leaves_no_half_blob(tmp_path, monkeypatch):
    def fill_up(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    blobs = Blobs(str(tmp_path))
    monkeypatch.setattr("pathlib.Path.write_bytes", fill_up)
    with pytest.raises(DiskFull, match="full"):
        blobs.put("a/1", b"data")
    assert blobs.matching("*/*") == set()


def test_a_blob_and_the_names_that_lead_to_it_are_synced(tmp_path, monkeypatch):
    blobs, synced = Blobs(str(tmp_path)), set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    blobs.put("a/1", b"data")
    blobs.copy("a/1", "b/1")
    assert synced == {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))}


def test_a_full_redis_refuses_only_what_grows(tmp_path):
    with RedisServer(tmp_path) as redis:
        open_store(redis.url, str(tmp_path)).apply(WriteBatch(writes=[("t", "a", b"1")]))
        redis.client.config_set("maxmemory", 1)
        store, writes = open_store(redis.url, str(tmp_path)), [("t", "a", None), ("t", "b", b"2")]
        with pytest.raises(DiskFull, match="Redis"):
            store.apply(WriteBatch(writes=writes, grows=True))
        assert store.items("t") == {"a": b"1"}
        assert store.apply(WriteBatch([("t", "a", b"1")], writes, [("s", 1, b"")]))
        assert store.items("t") == {"b": b"2"}


def test_a_data_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidInput, match="--data"):
        Blobs(str(tmp_path / "file"))
