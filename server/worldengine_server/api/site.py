"""Routes about the server itself: models, samples, signing in and health."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Field

from worldengine.errors import ModelUnavailable
from worldengine.samples import SAMPLES
from worldengine.settings import Frozen
from worldengine_server.api.access import COOKIE, COOKIE_S
from worldengine_server.api.service import NO_WORKER, App
from worldengine_server.errors import NotFound
from worldengine_server.schemas import Health, Login, ModelList, SampleInfo, SampleList
from worldengine_server.state import jobs

router = APIRouter(tags=["server"])


class Credentials(Frozen):
    key: str = Field(max_length=1000)


@router.get("/models")
def list_models(app: App) -> ModelList:
    """What the living workers offer."""
    pool = jobs.read_pool(app.db)
    note = next((worker.note for worker in pool.workers.values() if worker.note), "")
    return ModelList(models=list(pool.models().values()), note=note if pool.workers else NO_WORKER)


@router.get("/samples")
async def list_samples() -> SampleList:
    """Photos to start from: fetch their files and post them."""
    samples = [
        SampleInfo(
            name=sample.name,
            title=sample.title,
            credit=sample.credit,
            image_url=f"/samples/{sample.image.name}",
            depth_url=f"/samples/{sample.depth.name}" if sample.depth else None,
            intrinsics=",".join(map(str, sample.intrinsics)) if sample.intrinsics else None,
        )
        for sample in SAMPLES.values()
    ]
    return SampleList(samples=samples)


@router.get("/samples/{file}", response_class=FileResponse)
async def sample_file(file: str) -> Path:
    """A sample's photo or depth."""
    for sample in SAMPLES.values():
        for path in (sample.image, sample.depth):
            if path and path.name == file:
                return path
    raise NotFound("There is no such sample; /samples lists them.")


@router.get("/login", response_model_exclude_none=True)
async def login_state(request: Request, app: App) -> Login:
    """Whether the server wants a key, and whether this caller has given one."""
    owner = await app.access.owner(request)
    return Login(required=app.access.required, signed_in=owner is not None, owner=owner)


@router.post("/login", status_code=204)
async def sign_in(body: Credentials, request: Request, response: Response, app: App) -> None:
    """Trade a key for a cookie that scripts cannot read and other sites cannot send."""
    if app.access.required:
        cookie, secure = app.access.cookie_for(body.key), request.url.scheme == "https"
        response.set_cookie(
            COOKIE, cookie, COOKIE_S, secure=secure, httponly=True, samesite="strict"
        )


@router.delete("/login", status_code=204)
def sign_out(request: Request, response: Response, app: App) -> None:
    """Void the cookie and any copy of it, and close the streams that it opened."""
    app.access.sign_out(request)
    response.delete_cookie(COOKIE, httponly=True, samesite="strict")


@router.get("/healthz")
async def healthy() -> Health:
    """The process answers."""
    return Health()


@router.get("/readyz")
def ready(app: App) -> Health:
    """The store and the data can take a step, and a worker has a warmed model."""
    app.health.check()
    if not any(model.state == "ready" for model in jobs.read_pool(app.db).models().values()):
        raise ModelUnavailable("No worker has a model ready yet; /models says why.")
    return Health()


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def metrics(app: App) -> Response:
    """For Prometheus. Every replica reports the whole pool."""
    return Response(generate_latest(app.metrics.registry), media_type=CONTENT_TYPE_LATEST)
