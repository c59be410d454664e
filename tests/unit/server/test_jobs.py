from dataclasses import asdict, replace

import pytest

from worldengine.actions import Keys
from worldengine.camera import Camera
from worldengine.models.preview.specs import PREVIEW
from worldengine.settings import Settings
from worldengine_server.schemas import ModelInfo
from worldengine_server.state import jobs
from worldengine_server.state.database import Database
from worldengine_server.state.records import (
    HEADS,
    JOBS,
    OUTCOMES,
    SESSIONS,
    WORKERS,
    Head,
    Job,
    Offer,
    SessionRecord,
    SetupRecord,
    StepRecord,
    WorkerStatus,
)

SESSION = SessionRecord("s", "owner", "s", "preview", 16, 0.0, 1000, 1000)
ROOT = StepRecord("r", "s", None, None, 0, 0, b"", "", "r", "r", "r", {})
HEAD = Head(SetupRecord(Camera.centred(16, 16), Settings(), "layout", "r"), ROOT)
JOB = Job("j", "act", action=Keys(keys="w"))


@pytest.mark.parametrize(
    ("state", "gone_s", "withdrawn"),
    [("ready", 20, False), ("loading", -1, False), ("ready", 40, True), ("failed", -1, True)],
)
def test_a_job_waits_only_so_long_for_a_worker(tmp_path, state, gone_s, withdrawn):
    db = Database.open(None, str(tmp_path))
    job = replace(JOB, queued=db.now() - 100)
    offers = {"preview": Offer(ModelInfo(**asdict(PREVIEW), state=state))}
    change = db.change().put(WORKERS, "w", WorkerStatus(db.now() - gone_s, offers))
    change.put(SESSIONS, "s", SESSION).put(HEADS, "s", HEAD).put(JOBS.of("s"), "j", job).apply()

    jobs.withdraw_if_stranded(db, SESSION, job)
    outcomes = [outcome.problem.code for outcome in db.all(OUTCOMES.of("s")).values()]
    assert outcomes == ["model_unavailable"] * withdrawn

    # It never ran, so a retry queues it afresh.
    jobs.submit(db, SESSION, JOB)
    assert (db.get(JOBS.of("s"), "j") != job, db.all(OUTCOMES.of("s"))) == (withdrawn, {})
