"""The client's HTTP: retries that are safe, and the server's errors raised as their own classes."""

import random
import time
from collections.abc import Iterator
from typing import Any

import httpx
from pydantic import ValidationError

from worldengine.errors import WorldEngineError
from worldengine_server.schemas import Problem

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0
_GATEWAY_STATUSES = (502, 503, 504)


class Unreachable(WorldEngineError):
    """No answer came from the server, so the request may or may not have been applied."""

    code = "unreachable"


class Answer(Exception):
    """The cause of each error that the server reported."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.problem = problem


def problem_of(error: WorldEngineError) -> Problem | None:
    """The server's whole answer. For a failed act, `steps` lists what it committed."""
    return error.__cause__.problem if isinstance(error.__cause__, Answer) else None


def pauses() -> Iterator[float]:
    """Growing waits, jittered so that callers who were refused together do not return together."""
    pause = _FIRST_PAUSE_S
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(2 * pause, _LONGEST_PAUSE_S)


def send(
    http: httpx.Client,
    patience_s: float,
    method: str,
    path: str,
    stream: bool = False,
    **request: Any,
) -> httpx.Response:
    """Send a request that is safe to repeat, for up to `patience_s` after its first failure."""
    deadline, backoff = None, pauses()
    while True:
        pause = next(backoff)
        try:
            response = http.send(http.build_request(method, path, **request), stream=stream)
            if not response.is_success:
                response.read()
        except (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError) as cause:
            error: WorldEngineError = Unreachable(f"No answer from {http.base_url}: {cause!r}.")
            error.__cause__ = cause
        else:
            if response.is_success:
                return response
            error = _error(response)
            if (retry_after := response.headers.get("Retry-After", "")).isdecimal():
                pause += int(retry_after)
            elif problem_of(error) or response.status_code not in _GATEWAY_STATUSES:
                raise error
        deadline = deadline or time.monotonic() + patience_s
        if time.monotonic() + pause > deadline:
            raise error
        time.sleep(pause)


def _error(response: httpx.Response) -> WorldEngineError:
    try:
        problem = Problem.model_validate_json(response.content)
    except ValidationError:
        return Unreachable(
            f"{response.url} answered {response.status_code} {response.reason_phrase}, not as "
            "worldengine does. Check the address and any proxy in between."
        )
    known = (kind for kind in _kinds(WorldEngineError) if kind.code == problem.code)
    error = next(known, WorldEngineError)(problem.detail)
    error.__cause__ = Answer(problem)
    return error


def _kinds(base: type[WorldEngineError]) -> Iterator[type[WorldEngineError]]:
    yield base
    for kind in base.__subclasses__():
        yield from _kinds(kind)
