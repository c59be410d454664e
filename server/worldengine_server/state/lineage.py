"""A session's past: each step has a parent, back to the photo."""

from collections.abc import Mapping

from worldengine_server.errors import NotFound
from worldengine_server.state.database import Database
from worldengine_server.state.records import STEPS, SessionRecord, StepRecord

_MOST_SINGLE_READS = 500


def steps_up_to(
    db: Database, session: SessionRecord, last: StepRecord, first: int
) -> list[StepRecord]:
    """The steps from number `first` to `last`."""
    table = STEPS.of(session.family)
    loaded = db.all(table) if last.number - first > _MOST_SINGLE_READS else {}
    line = [last]
    while line[-1].number > first and (parent := line[-1].parent):
        line.append(loaded.get(parent) or read_step(db, session, parent))
    return line[::-1]


def ancestry(steps: Mapping[str, StepRecord], last: str | None) -> set[str]:
    """The ids from `last` back to the photo, as far as `steps` has them."""
    found = set()
    while step := steps.get(last or ""):
        found.add(step.id)
        last = step.parent
    return found


def first_of_act(step: StepRecord) -> int:
    return step.act.start_number + 1 if step.act else 0


def read_step(db: Database, session: SessionRecord, step_id: str) -> StepRecord:
    if step := db.get(STEPS.of(session.family), step_id):
        return step
    raise NotFound("This session has no such step.")


def find_step(db: Database, session: SessionRecord, step_id: str) -> StepRecord:
    """A step that a caller names: the session's own or one it inherited, never a sibling's."""
    step = read_step(db, session, step_id)
    if step.session == session.id:
        return step
    if session.origin:
        origin = read_step(db, session, session.origin)
        if steps_up_to(db, session, origin, step.number)[0].id == step.id:
            return step
    raise NotFound("This session has no such step.")
