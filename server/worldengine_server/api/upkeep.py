"""The chores that every replica does beside answering calls."""

import asyncio
import logging
from collections.abc import Callable
from itertools import chain, repeat

from starlette.concurrency import run_in_threadpool

from worldengine.errors import WorldEngineError
from worldengine_server.api.health import StorageHealth
from worldengine_server.state import cleanup, expiry
from worldengine_server.state.archiving import Archiver
from worldengine_server.state.database import Database

log = logging.getLogger(__name__)

TIDY_S, PROBE_S, EXPIRE_S = 5, 30, 30


async def keep_up(db: Database, health: StorageHealth, expire_days: float) -> None:
    """Runs until it is cancelled. No chore waits for another."""
    chores = [
        _every(TIDY_S, lambda: cleanup.tidy(db)),
        _every(TIDY_S, Archiver(db).run),
        _every(PROBE_S, health.faults),
    ]
    if lifetime_s := expire_days * expiry.DAY_S:
        log.info("Sessions that are unused for %g days are deleted", expire_days)
        starting, period_s = chain([True], repeat(False)), min(EXPIRE_S, lifetime_s / 4 + 0.1)
        chores.append(_every(period_s, lambda: expiry.expire(db, lifetime_s, next(starting))))
    await asyncio.gather(*chores)


async def _every(seconds: float, chore: Callable[[], object]) -> None:
    logged = None
    while True:
        try:
            await run_in_threadpool(chore)
            logged = None
        except WorldEngineError as error:
            if error.code != logged:
                log.warning("A chore is put off: %s", error)
            logged = error.code
        except Exception:
            log.exception("A chore failed")
        await asyncio.sleep(seconds)
