"""Cookies that were signed out before their time.

A cookie is named by its stamp, which starts with its expiry, so stamps sort by age. Only an owner's
newest `KEPT` sign-outs are listed. Once the list is full, every older cookie is void as well.
"""

from worldengine_server.state.database import Database
from worldengine_server.state.records import META

KEPT = 100


def add(db: Database, owner: str, stamp: str) -> None:
    while True:
        listed = db.get(META, _key(owner))
        newest = sorted({stamp, *(listed or "").split()})[-KEPT:]
        if db.change().swap(META, _key(owner), listed, " ".join(newest)).apply():
            return


def includes(db: Database, owner: str, stamp: str) -> bool:
    listed = (db.get(META, _key(owner)) or "").split()
    return stamp in listed or (len(listed) == KEPT and stamp < listed[0])


def _key(owner: str) -> str:
    return f"signed-out:{owner}"
