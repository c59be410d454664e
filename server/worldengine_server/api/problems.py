"""Every error as `application/problem+json`."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, get_args

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from worldengine.actions import Action
from worldengine.errors import InvalidInput, WorldEngineError
from worldengine.settings import explain
from worldengine_server.schemas import Problem

MEDIA_TYPE = "application/problem+json"
_ACTION_TAGS = {kind.__name__ for kind in get_args(Action)}

DOCUMENTED: dict[int | str, dict[str, Any]] = {
    statuses: {
        "description": description,
        "content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
    }
    for statuses, description in {"4XX": "Refused", "5XX": "Failed or unavailable"}.items()
}


class Failed(WorldEngineError):
    """What a worker has reported. It is final, so it carries no `Retry-After`."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.detail)
        self.problem = problem


def problem_of(error: Exception) -> Problem:
    match error:
        case Failed():
            return error.problem
        case WorldEngineError():
            return Problem.of(error)
        case RequestValidationError():
            return Problem.of(InvalidInput(_first_fault(error)))
        case HTTPException(__cause__=WorldEngineError() as cause):
            return Problem.of(cause)
        case HTTPException(status_code=400):
            return Problem.of(InvalidInput(f"Cannot read the request: {error.detail}"))
        case HTTPException():
            status = HTTPStatus(error.status_code)
            detail = f"{status.phrase}. /docs lists the routes."
            return Problem(
                status=status.value, title=status.phrase, code=status.name.lower(), detail=detail
            )
    return Problem.of(WorldEngineError("Something went wrong; the server's log has the cause."))


def respond(error: Exception) -> Response:
    problem = problem_of(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if problem.status in (429, 503) and not isinstance(error, Failed):
        headers["Retry-After"] = "1" if problem.status == 429 else "5"
    if problem.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if problem.status == 408:
        headers["Connection"] = "close"
    body = json.dumps(problem.model_dump(exclude_none=True))
    return Response(body, problem.status, headers, MEDIA_TYPE)


def install(app: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> Response:
        return respond(error)

    for kind in (WorldEngineError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)


def _first_fault(error: RequestValidationError) -> str:
    fault: Mapping[str, Any] = error.errors()[0]
    if fault["type"] == "json_invalid":
        return f"The body is not JSON: {fault['ctx']['error']}."
    if isinstance(fault.get("input"), bytes):
        return "Send the body with Content-Type: application/json."
    # The members of the union of actions mean nothing to a caller.
    path = [str(part) for part in fault["loc"][1:] if part not in _ACTION_TAGS]
    where, message = ".".join(path), explain(fault)
    if message.startswith("Expected UploadFile"):
        message = "send this as a file, like `curl -F image=@photo.jpg`."
    return f"{where[:100] or fault['loc'][0]}: {message}"
