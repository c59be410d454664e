"""Changes compare values, so a record may gain a field."""

from dataclasses import dataclass

import pytest

from worldengine_server.state.database import Database, json_table


@dataclass(frozen=True)
class Before:
    name: str
    since: float


@dataclass(frozen=True)
class After:
    since: float
    name: str
    title: str = ""


OLD, NEW = json_table("records", Before), json_table("records", After)


@pytest.fixture
def db(tmp_path):
    db = Database.open(None, str(tmp_path))
    db.change().put(OLD, "a", Before("a", 1)).put(OLD, "b", Before("b", 2)).apply()
    return db


def test_a_record_from_before_a_field_was_added_can_be_swapped(db):
    a, b = db.get(NEW, "a"), db.get(NEW, "b")
    assert db.change().swap(NEW, "a", a, None).swap(NEW, "b", b, After(2, "b", "new")).apply()
    assert db.all(NEW) == {"b": After(2, "b", "new")}


def test_a_replica_that_is_not_yet_upgraded_can_swap_a_newer_record(db):
    db.change().put(NEW, "a", After(1, "a", "new")).apply()
    assert db.change().swap(OLD, "a", db.get(OLD, "a"), None).apply()


@pytest.mark.parametrize(
    ("key", "expected"), [("b", After(2, "b", "other")), ("b", None), ("c", After(2, "b"))]
)
def test_another_value_still_fails_the_whole_change(db, key, expected):
    change = db.change().swap(NEW, "a", db.get(NEW, "a"), None).expect(NEW, key, expected)
    assert not change.apply()
    assert db.keys(NEW) == {"a", "b"}
