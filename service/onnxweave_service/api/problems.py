"""Every error response is an RFC 9457 problem document."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import compile_path

import onnxweave
from onnxweave_service.intake.archives import TooLarge
from onnxweave_service.logs import fields
from onnxweave_service.storage import STORAGE_ERRORS, is_disk_full
from onnxweave_service.store.database import STORE_ERRORS, cause
from onnxweave_service.store.jobs import QueueFull
from onnxweave_service.store.sign_ins import SignedOut
from onnxweave_service.store.uploads import FilesGone

MEDIA_TYPE = "application/problem+json"
CHALLENGE = {"WWW-Authenticate": "Bearer"}

_RETRY = {"Retry-After": "10"}
_EXAMPLES = {
    400: "the multipart body is malformed: it ends before its last boundary",
    401: "the token is missing or wrong: send the header `Authorization: Bearer TOKEN`",
    403: "a page from another origin may not change jobs",
    404: "there is no job 'unknown'",
    408: "the upload stalled for 120 s",
    409: "the job has no result: it is running",
    413: "the upload is over the limit of 20,000,000,000 bytes",
    416: "the range is outside the file, which has 143,323 bytes",
    422: "model.onnx needs its external data file 'weights.bin', which is missing",
    429: "the queue is at its limit of 1,000 jobs: try again later",
    503: "the service's storage is full: try again later",
}

_log = logging.getLogger(__name__)


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause, as a sentence for people.")
    field: str | None = Field(
        default=None, description="The form's field at fault, if just one is.", examples=["dim"]
    )


def _document(status: int, detail: str, field: str | None = None) -> dict[str, Any]:
    detail = detail.encode(errors="replace").decode()  # JSON cannot carry a lone surrogate.
    document = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, field=field)
    return document.model_dump(exclude_none=True)


def problem(
    status: int, detail: str, headers: Mapping[str, str] | None = None, field: str | None = None
) -> JSONResponse:
    return JSONResponse(_document(status, detail, field), status, headers, MEDIA_TYPE)


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """A route's refusals, for OpenAPI."""
    schema = {"$ref": "#/components/schemas/Problem"}
    return {
        status: {
            "description": HTTPStatus(status).phrase,
            "content": {
                MEDIA_TYPE: {"schema": schema, "example": _document(status, _EXAMPLES[status])}
            },
        }
        for status in statuses
    }


def install(app: FastAPI) -> None:
    describe = app.openapi

    def openapi() -> dict[str, Any]:
        document = describe()
        document["components"]["schemas"]["Problem"] = Problem.model_json_schema()
        return document

    app.openapi = openapi  # type: ignore[method-assign]

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> JSONResponse:
        detail, headers, path = error.detail, error.headers, request.scope["path"]
        if detail == HTTPStatus(error.status_code).phrase:  # The router's own 404 and 405.
            detail = f"there is no route for {request.method} {path}"
        if error.status_code == 405:  # The router names only the first route's methods.
            for pattern, methods in openapi()["paths"].items():
                if compile_path(pattern)[0].match(path):
                    headers = {"Allow": ", ".join(methods).upper()}
        return problem(error.status_code, detail, headers)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        return problem(422, f"{first['loc'][1]} is {first.get('input')!r}: {first['msg']}")

    @app.exception_handler(onnxweave.InvalidInput)
    @app.exception_handler(onnxweave.Unsupported)
    async def invalid(_: Request, error: onnxweave.Error) -> JSONResponse:
        return problem(413 if isinstance(error, TooLarge) else 422, str(error), field=error.field)

    @app.exception_handler(FilesGone)
    async def gone(_: Request, error: FilesGone) -> JSONResponse:
        return problem(409, str(error))

    @app.exception_handler(QueueFull)
    async def crowded(_: Request, error: QueueFull) -> JSONResponse:
        return problem(429, str(error), _RETRY)

    @app.exception_handler(SignedOut)
    async def signed_out(_: Request, error: SignedOut) -> JSONResponse:
        return problem(401, str(error), CHALLENGE)

    @app.exception_handler(ClientDisconnect)
    async def abandoned(_: Request, error: ClientDisconnect) -> JSONResponse:
        return problem(400, "the upload was cut off")

    async def unavailable(request: Request, error: Exception) -> JSONResponse:
        what = "job store is failing" if isinstance(error, STORE_ERRORS) else "storage is failing"
        if is_disk_full(error):
            what = "storage is full"
        about = {"path": request.scope["path"], **request.path_params, "cause": cause(error)}
        _log.error("a request failed: the %s", what, extra=fields(**about))
        return problem(503, f"the service's {what}: try again later", _RETRY)

    for kind in STORE_ERRORS + STORAGE_ERRORS:
        app.add_exception_handler(kind, unavailable)

    @app.exception_handler(Exception)
    async def broken(_: Request, error: Exception) -> JSONResponse:
        return problem(500, "the service failed: its log has the cause")
