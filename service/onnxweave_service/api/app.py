"""The FastAPI application."""

from __future__ import annotations

from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

import onnxweave
from onnxweave_service.api import access, health_routes, job_routes, problems, submit_route
from onnxweave_service.api.browser_guard import BrowserGuard
from onnxweave_service.api.downloads import BINARY
from onnxweave_service.api.sign_in_watch import SignInWatch
from onnxweave_service.intake.inspector import Inspector
from onnxweave_service.service import Service

_DASHBOARD = Path(__file__).parent.parent / "dashboard"


def create_app(service: Service, inspector: Inspector) -> FastAPI:
    app = FastAPI(
        title="onnxweave",
        summary="POST an ONNX model, follow its job, and download the model with fused kernels.",
        version=onnxweave.__version__,
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
        docs_url=None,  # Both pages load their scripts from a CDN.
        redoc_url=None,
    )
    app.state.service, app.state.inspector = service, inspector
    problems.install(app)
    settings = service.settings
    app.add_middleware(SignInWatch)
    app.add_middleware(BrowserGuard, any_host=bool(settings.allow_anonymous or settings.tokens))
    for routes in (submit_route, job_routes, health_routes, access):
        app.include_router(routes.router)
    app.mount("/static", StaticFiles(directory=_DASHBOARD))

    @app.head("/runtime", include_in_schema=False)
    @app.get("/runtime", tags=["files"], response_class=FileResponse, responses={200: BINARY})
    def runtime() -> FileResponse:
        """The custom-op library, for `register_custom_ops_library`."""
        library = onnxweave.runtime_library()
        return FileResponse(library, media_type="application/octet-stream", filename=library.name)

    @app.head("/example.onnx", include_in_schema=False)
    @app.get("/example.onnx", tags=["files"], response_class=FileResponse, responses={200: BINARY})
    async def example() -> FileResponse:
        """A small model to try, with the dimensions `batch` and `sequence`."""
        return FileResponse(_DASHBOARD / "example.onnx", media_type="application/octet-stream")

    @app.head("/", include_in_schema=False)
    @app.get("/", include_in_schema=False)
    async def dashboard() -> FileResponse:
        return FileResponse(_DASHBOARD / "index.html")

    return app
