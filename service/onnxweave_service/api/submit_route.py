"""The routes that make a job: from an upload, or from the files of an earlier job."""

import asyncio
import hashlib
import logging
import uuid
from collections.abc import Coroutine, Mapping
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Header, Request, Response
from starlette.requests import ClientDisconnect

from onnxweave_service.api.access import Owner, sign_in_of
from onnxweave_service.api.dependencies import TheInspector, TheService
from onnxweave_service.api.envelope import Envelope, envelope
from onnxweave_service.api.job_routes import TheJob
from onnxweave_service.api.options import FIELDS, RERUN_FIELDS, Field, option_schemas
from onnxweave_service.api.problems import documented
from onnxweave_service.api.uploads import URLENCODED, Upload
from onnxweave_service.jobs import Job
from onnxweave_service.logs import fields
from onnxweave_service.store.database import STORE_ERRORS
from onnxweave_service.store.uploads import FilesGone

router = APIRouter(tags=["jobs"], responses=documented(400, 401, 403, 408, 413, 422, 429, 503))

_T = TypeVar("_T")

_log = logging.getLogger(__name__)

_FILE = {"type": "string", "format": "binary"}
_FILES = {
    "model": _FILE | {"description": "An ONNX file, or a zip of its folder."},
    "data": {"type": "array", "items": _FILE, "description": "The files that go with it."},
    "inputs": _FILE | {"description": "Sample inputs, as an .npz file."},
}
_NEW_INPUTS = {
    "inputs": _FILE | {"description": "Sample inputs in place of the job's, as an .npz."}
}

_Key = Annotated[
    str,
    Header(
        alias="Idempotency-Key",
        max_length=255,
        description="A repeated request with the same key returns the same job.",
        examples=["build-2041"],
    ),
]


def _form(options: Mapping[str, Field], **files: Any) -> dict[str, Any]:
    properties = files | option_schemas(options)
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _request(
    options: Mapping[str, Field], bodies: dict[str, Any], required: bool
) -> dict[str, Any]:
    """The body is streamed, so FastAPI cannot derive these."""
    schemas = option_schemas(options).items()
    content = {media_type: {"schema": schema} for media_type, schema in bodies.items()}
    return {
        "parameters": [{"name": name, "in": "query", "schema": each} for name, each in schemas],
        "requestBody": {"required": required, "content": content},
    }


_UPLOAD = {
    "multipart/form-data": _form(FIELDS, **_FILES) | {"required": ["model"]},
    "application/octet-stream": _FILE,
}
_RERUN = {
    "multipart/form-data": _form(RERUN_FIELDS, **_NEW_INPUTS),
    URLENCODED: _form(RERUN_FIELDS),
}


class _Door:
    def __init__(
        self,
        request: Request,
        response: Response,
        service: TheService,
        inspector: TheInspector,
        owner: Owner,
        idempotency_key: _Key = "",
    ) -> None:
        self._request, self._response = request, response
        self._service, self._inspector, self._owner = service, inspector, owner
        self._key = (
            hashlib.sha256(idempotency_key.encode()).hexdigest() if idempotency_key else None
        )

    async def admit(self, earlier: Job | None = None) -> Envelope:
        """Makes a job of the request, which may take its files from an `earlier` one."""
        request, service, job_id = self._request, self._service, uuid.uuid4().hex
        ask, limit = service.database.ask, service.settings.max_upload_size
        lender, lent = (earlier.id, earlier.submission) if earlier else (None, None)
        upload = Upload(request, job_id, service.storage, limit, lent)
        await ask(service.jobs.check_room, self._owner, self._key)
        try:
            submission = await upload.receive()
            check = self._inspector.checked(job_id, submission, upload.advice())
            submission = await _while_connected(request, check)
            context = self._key, sign_in_of(request), lender
            job = await ask(service.jobs.add, job_id, self._owner, submission, *context)
        except STORE_ERRORS:
            raise  # The job may have been stored all the same, and then needs its files.
        except Exception:
            await upload.discard()
            raise
        await upload.discard(but=job.submission.files)
        if job.id == job_id:
            about = fields(job_id=job_id, model=submission.model.name, reused_from=job.reused_from)
            _log.info("job accepted", extra=about)
            service.submitted.set()
        else:
            self._response.headers["Idempotent-Replayed"] = "true"
        accepted = envelope(job, service.settings)
        self._response.headers["Location"] = accepted.links.self
        return accepted


_TheDoor = Annotated[_Door, Depends()]


@router.post("/optimize", status_code=202, openapi_extra=_request(FIELDS, _UPLOAD, required=True))
async def optimize(door: _TheDoor) -> Envelope:
    """Takes a multipart form, or the model as the body. Options are fields or query parameters.

    The model, the options and the sample inputs are checked against each other before it answers.
    """
    return await door.admit()


@router.post(
    "/jobs/{job_id}/rerun",
    status_code=202,
    responses=documented(404, 409),
    openapi_extra=_request(RERUN_FIELDS, _RERUN, required=False),
)
async def rerun_job(job: TheJob, door: _TheDoor, service: TheService) -> Envelope:
    """Makes a new job from the files of this one, in any state, without another upload.

    The options replace the job's wholly. Either job can be deleted without harm to the other.
    """
    if not (job.has_files and await service.storage.has(job.submission.files)):
        raise FilesGone
    return await door.admit(job)


async def _while_connected(request: Request, work: Coroutine[Any, Any, _T]) -> _T:
    """Gives up if the client leaves: nobody could learn of its job, or cancel it.

    The server reads from the socket, and so sees it close, only while someone waits to receive.
    """

    async def watch() -> Any:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    tasks = watching, working = asyncio.create_task(watch()), asyncio.create_task(work)
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return (watching if watching.done() else working).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
