"""Putting the API together, and serving it."""

import socket
from collections.abc import Sequence
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from worldengine.errors import InvalidInput
from worldengine_server.api import acts, exports, problems, sessions, site, stream
from worldengine_server.api.access import Access, is_loopback, shared_key
from worldengine_server.api.guard import Guard, needs_key
from worldengine_server.api.service import Service
from worldengine_server.schemas import Problem
from worldengine_server.state.database import Database
from worldengine_server.state.sessions import Limits

SHUTDOWN_S = 20

_DOCS_POLICY = "default-src 'self' 'unsafe-inline' data: blob:; frame-ancestors 'none'"


class Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds what the guard and the error handlers do outside the routes."""
        schema = super().openapi()
        components = schema["components"]
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        problem = Problem.model_json_schema(ref_template="#/components/schemas/{model}")
        components["schemas"] |= problem.pop("$defs") | {"Problem": problem}
        for path, operations in schema["paths"].items():
            for operation in operations.values() if needs_key(path) else ():
                operation["security"] = [{"key": []}, {}]
        return schema


def create_app(service: Service) -> FastAPI:
    app = Api(
        title="worldengine",
        summary="Give it one photo and walk through it.",
        description="Live control and video use the WebSocket at `/sessions/{id}/stream`.",
        version=version("worldengine-server"),
        docs_url=None,
        redoc_url=None,
        responses=problems.DOCUMENTED,
        generate_unique_id_function=lambda route: route.name,
        # Text fields and the start of each file are held in memory.
        form_limits={"max_files": 4, "max_fields": 50, "max_part_size": 50_000},
        lifespan=lambda _: service.running(),
    )
    app.state.service = service
    app.add_middleware(Guard, service.access, service.metrics)
    problems.install(app)
    for module in (sessions, acts, exports, stream, site):
        app.include_router(module.router)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        page = get_swagger_ui_html(
            openapi_url="/openapi.json",
            title="worldengine API",
            swagger_js_url="/docs/swagger-ui-bundle.js",
            swagger_css_url="/docs/swagger-ui.css",
            swagger_favicon_url="/docs/favicon.png",
        )
        page.headers["Content-Security-Policy"] = _DOCS_POLICY
        return page

    app.mount("/docs", StaticFiles(directory=str(files("fastapi_offline") / "static")))
    app.router.default = StaticFiles(directory=_page_folder(), html=True)
    return app


def run_api(db: Database, host: str, port: int, keys: Sequence[str], limits: Limits) -> None:
    keys = [key.strip() for key in keys if key.strip()]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listening = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InvalidInput(f"Cannot listen: {error.strerror}. Try another --port.") from error
    # Accepted sockets inherit this. Without it, small answers wait 40 ms for an acknowledgement.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    print(f"worldengine is at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    if not keys and not is_loopback(host):
        keys = [shared_key(db)]
        print(f"API key: {keys[0]}", flush=True)
    config = uvicorn.Config(
        create_app(Service(db, Access(db, keys, limits.rate), limits)),
        http="h11",  # httptools would hold a header of any length
        log_config=None,
        access_log=False,
        server_header=False,
        ws_per_message_deflate=False,
        ws_max_size=stream.MAX_MESSAGE_BYTES,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=SHUTDOWN_S,
    )
    uvicorn.Server(config).run([listening])


def _page_folder() -> Path:
    """Inside the package in a wheel, and `web/` in a checkout."""
    package = Path(__file__).parents[1]
    return package / "static" if (package / "static").is_dir() else package.parents[1] / "web"
