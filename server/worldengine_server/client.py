"""A typed client for the HTTP API. It loads no torch.

with Client("http://localhost:8000") as client, client.create("photo.jpg") as session:
    session.act({"keys": "w", "seconds": 2})
    frame = session.frame()
"""

import io
import time
import warnings
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import httpx
import numpy as np
from PIL import Image

from worldengine.actions import ActionLike, parse_action
from worldengine.arrays import Depth, Pixels
from worldengine.errors import InvalidInput
from worldengine.io.clip_files import zipped
from worldengine.io.equirectangular import Projection
from worldengine.io.files import appearing_whole
from worldengine.io.photo import File, open_image, read_file
from worldengine.io.scene import Intrinsics
from worldengine.io.sizes import SizeLike, size_text
from worldengine.settings import Settings, validated
from worldengine_server.errors import NotFound
from worldengine_server.schemas import (
    EXACT_HEADER,
    ActProgress,
    ActResult,
    ModelInfo,
    ModelList,
    SessionList,
    SessionView,
    Share,
)
from worldengine_server.transport import Unreachable, pauses, problem_of, send

__all__ = ["Client", "PendingAct", "Session", "Unreachable", "problem_of"]

_HOLD_S = 20  # shorter than the idle timeouts of common proxies
_TIMEOUT = httpx.Timeout(120, connect=5)
_PAGE = 100


class Client(AbstractContextManager["Client"]):
    """Safe to share between threads.

    A call that is refused for now, or gets no answer, is repeated for up to `patience_s`.
    Further keywords go to `httpx.Client`, such as `verify`.
    """

    def __init__(
        self,
        url: str = "http://localhost:8000",
        api_key: str | None = None,
        *,
        patience_s: float = 60,
        **http: Any,
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise InvalidInput(f"The address must start with http:// or https://, unlike {url!r}.")
        self.patience_s = patience_s
        self._http = httpx.Client(base_url=url, **{"timeout": _TIMEOUT, **http})
        if api_key:
            self._http.headers["Authorization"] = f"Bearer {api_key.strip()}"

    def models(self) -> list[ModelInfo]:
        """The default first."""
        return ModelList.model_validate_json(self.fetch("/models")).models

    def create(
        self,
        photo: File | Pixels | None = None,
        *,
        model: str | None = None,
        prompt: str = "",
        size: SizeLike | None = None,
        fps: int | None = None,
        depth: File | Depth | None = None,
        depth_scale: float | None = None,
        intrinsics: Intrinsics | None = None,
        projection: Projection | None = None,
        clip: File | None = None,
        idempotency_key: str | None = None,
        **settings: Any,
    ) -> "Session":
        """Start from a photo or a posed `clip`. Further keywords are the fields of `Settings`."""
        if intrinsics is not None and not isinstance(intrinsics, str):
            intrinsics = ",".join(map(str, intrinsics))
        fields: dict[str, Any] = {"model": model, "prompt": prompt, "intrinsics": intrinsics}
        fields |= {"size": size and size_text(size), "fps": fps, "depth_scale": depth_scale}
        fields |= validated(Settings, settings).model_dump(exclude_unset=True)
        fields["projection"] = projection
        files = {} if photo is None else {"image": _photo_bytes(photo)}
        if clip is not None:
            files["clip"] = zipped(clip)
        if depth is not None:
            files["depth"] = _depth_bytes(depth)
        form = {name: value for name, value in fields.items() if value is not None}
        return self._opened(self._post("/sessions", idempotency_key, data=form, files=files))

    def session(self, id: str) -> "Session":
        """One that exists already."""
        return Session(self, id)

    def sessions(self) -> list[SessionView]:
        """This key's sessions, last used first."""
        views: dict[str, SessionView] = {}
        for offset in count(0, _PAGE):
            listed = self.fetch(f"/sessions?limit={_PAGE}&offset={offset}")
            page = SessionList.model_validate_json(listed)
            views |= {view.id: view for view in page.sessions}
            if offset + _PAGE >= page.total:
                break
        return list(views.values())

    def fetch(self, url: str) -> bytes:
        """The bytes behind a URL in one of the server's answers, such as `video_url`."""
        response = self._send("GET", url)
        if response.headers.get(EXACT_HEADER) == "no":
            warnings.warn("The server could not give exactly what the model made.", stacklevel=2)
        return response.content

    def close(self) -> None:
        self._http.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, method: str, path: str, **request: Any) -> httpx.Response:
        return send(self._http, self.patience_s, method, path, **request)

    def _post(
        self, path: str, key: str | None, headers: dict[str, str] | None = None, **request: Any
    ) -> httpx.Response:
        """Every attempt carries the same key, so the server applies the request once."""
        headers = {"Idempotency-Key": key or uuid4().hex, **(headers or {})}
        return self._send("POST", path, headers=headers, **request)

    def _opened(self, response: httpx.Response) -> "Session":
        return Session(self, SessionView.model_validate_json(response.content).id)


@dataclass
class PendingAct:
    """An act that the server has accepted."""

    client: Client
    status: ActProgress | ActResult

    def poll(self, wait_s: int = 0) -> ActResult | None:
        """The result if the act has ended, or ends within `wait_s`. A failed act raises."""
        if isinstance(self.status, ActProgress):
            self.status = _status(
                self.client._send("GET", self.status.url, headers=_prefer(wait_s))
            )
        return self.status if isinstance(self.status, ActResult) else None

    def result(self) -> ActResult:
        """Wait for as long as the act takes."""
        backoff = pauses()
        while (result := self.poll(_HOLD_S)) is None:
            time.sleep(next(backoff))
        return result


@dataclass(frozen=True)
class Session(AbstractContextManager["Session"]):
    """One world on the server. Leaving its `with` block deletes it."""

    client: Client
    id: str

    def view(self) -> SessionView:
        """Its step, pose, camera and settings, as they are now."""
        return SessionView.model_validate_json(self.client.fetch(self._url()))

    def act(
        self, action: ActionLike, prompt: str | None = None, *, idempotency_key: str | None = None
    ) -> ActResult:
        """Apply an action, however long it takes. A new `prompt` holds from then on."""
        return self._submit(action, prompt, idempotency_key, _HOLD_S).result()

    def submit(
        self, action: ActionLike, prompt: str | None = None, *, idempotency_key: str | None = None
    ) -> PendingAct:
        """Queue an action and return at once."""
        return self._submit(action, prompt, idempotency_key, 0)

    def undo(
        self, step: int | str | None = None, *, idempotency_key: str | None = None
    ) -> SessionView:
        """Take back the last act, or go to a step by its number or id."""
        response = self.client._post(self._url("/undo"), idempotency_key, json={"step": step})
        return SessionView.model_validate_json(response.content)

    def fork(
        self, step: int | str | None = None, *, idempotency_key: str | None = None
    ) -> "Session":
        """A new session from here, or from a step by its number or id."""
        response = self.client._post(self._url("/fork"), idempotency_key, json={"step": step})
        return self.client._opened(response)

    def continue_(
        self, model: str | None = None, *, idempotency_key: str | None = None
    ) -> "Session":
        """A new world from this one's last picture, with a model that the server has now."""
        response = self.client._post(self._url("/continue"), idempotency_key, json={"model": model})
        return self.client._opened(response)

    def frame(self, at: ActResult | SessionView | None = None) -> Pixels:
        """The current frame, or the one that an act ended on, lossless: `[H, W, 3]`."""
        return self._picture((at or self.view()).frame_url)

    def frames(self, act: ActResult) -> Pixels:
        """Every frame of an act, lossless: `[T, H, W, 3]`, one for each of its `poses`."""
        return np.stack(
            [
                self._picture(self._url(f"/steps/{step.id}/frame.png?index={index}"))
                for step in act.steps
                for index in range(step.frames)
            ]
        )

    def depth(self, at: ActResult | SessionView | None = None) -> Depth:
        """The depth of `frame`, in metres: `[H, W]`."""
        depth: Depth = np.load(io.BytesIO(self.client.fetch((at or self.view()).depth_url)))
        return depth

    def video(self) -> bytes:
        """The whole walk, as an MP4."""
        return self.client.fetch(self._url("/video.mp4"))

    def cloud(self) -> bytes:
        """The remembered points, as a PLY file."""
        return self.client.fetch(self._url("/cloud.ply"))

    def write_dataset(self, path: str | PathLike[str]) -> None:
        """Download the photo and every frame, with depth, masks and poses, as a zip."""
        response = self.client._send("GET", self._url("/dataset.zip"), stream=True)
        with closing(response), appearing_whole(Path(path)) as partial, partial.open("wb") as file:
            try:
                file.writelines(response.iter_bytes())
            except httpx.TransportError as error:
                raise Unreachable(f"The dataset broke off ({error}). Ask for it again.") from error

    def trajectory(self) -> str:
        return self.client.fetch(self._url("/trajectory.txt")).decode()

    def share(self) -> Share:
        """A view-only link."""
        return Share.model_validate_json(self.client._send("POST", self._url("/share")).content)

    def unshare(self) -> None:
        self.client._send("DELETE", self._url("/share"))

    def delete(self) -> None:
        """Remove the session and its data, if it is still there."""
        with suppress(NotFound):
            self.client._send("DELETE", self._url())

    def __exit__(self, *_: object) -> None:
        self.delete()

    def _url(self, route: str = "") -> str:
        return f"/sessions/{quote(self.id, safe='')}{route}"

    def _submit(
        self, action: ActionLike, prompt: str | None, key: str | None, wait_s: int
    ) -> PendingAct:
        body = parse_action(action).model_dump(exclude_none=True)
        if prompt is not None:
            body["prompt"] = prompt
        response = self.client._post(self._url("/act"), key, _prefer(wait_s), json=body)
        return PendingAct(self.client, _status(response))

    def _picture(self, url: str) -> Pixels:
        return np.array(Image.open(io.BytesIO(self.client.fetch(url))))


def _prefer(wait_s: int) -> dict[str, str]:
    return {"Prefer": f"respond-async, wait={wait_s}"}


def _status(response: httpx.Response) -> ActProgress | ActResult:
    kind = ActProgress if response.status_code == httpx.codes.ACCEPTED else ActResult
    return kind.model_validate_json(response.content)


def _photo_bytes(photo: File | Pixels) -> bytes:
    if not isinstance(photo, np.ndarray):
        return read_file(photo, "photo")
    buffer = io.BytesIO()
    open_image(photo, "photo").save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _depth_bytes(depth: File | Depth) -> bytes:
    if not isinstance(depth, np.ndarray):
        return read_file(depth, "depth map")
    buffer = io.BytesIO()
    np.save(buffer, depth, allow_pickle=False)
    return buffer.getvalue()
