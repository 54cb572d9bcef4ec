"""`POST /optimize`."""

import hashlib
import logging
import uuid
from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from starlette.requests import ClientDisconnect

from onnxweave_service.api.access import Owner, sign_in_of
from onnxweave_service.api.dependencies import TheInspector, TheService
from onnxweave_service.api.envelope import Envelope, envelope
from onnxweave_service.api.options import option_schemas
from onnxweave_service.api.problems import documented
from onnxweave_service.api.uploads import Upload
from onnxweave_service.logs import fields
from onnxweave_service.store.database import STORE_ERRORS

router = APIRouter(tags=["jobs"])

_log = logging.getLogger(__name__)

_FILE = {"type": "string", "format": "binary"}
_FORM = {
    "type": "object",
    "required": ["model"],
    "additionalProperties": False,
    "properties": {
        "model": _FILE | {"description": "An ONNX file, or a zip of its folder."},
        "data": {"type": "array", "items": _FILE, "description": "The files that go with it."},
        "inputs": _FILE | {"description": "Sample inputs, as an .npz file."},
        **option_schemas(),
    },
}
# The body is streamed, so FastAPI cannot derive these.
_REQUEST = {
    "parameters": [
        {"name": name, "in": "query", "schema": schema} for name, schema in option_schemas().items()
    ],
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {"schema": _FORM},
            "application/octet-stream": {"schema": _FILE},
        },
    },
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


@router.post(
    "/optimize",
    status_code=202,
    responses=documented(400, 401, 403, 408, 413, 422, 429, 503),
    openapi_extra=_REQUEST,
)
async def optimize(
    request: Request,
    response: Response,
    service: TheService,
    inspector: TheInspector,
    owner: Owner,
    idempotency_key: _Key = "",
) -> Envelope:
    """Takes a multipart form, or the model as the body. Options are fields or query parameters."""
    job_id, ask = uuid.uuid4().hex, service.database.ask
    key = hashlib.sha256(idempotency_key.encode()).hexdigest() if idempotency_key else None
    upload = Upload(request, job_id, service.storage, service.settings.max_upload_size)
    await ask(service.jobs.check_room, owner, key)
    try:
        submission = await upload.receive()
        await inspector.check(job_id, submission, upload.advice())
        if await request.is_disconnected():  # Nobody could learn of the job, or cancel it.
            raise ClientDisconnect
        job = await ask(service.jobs.add, job_id, owner, submission, key, sign_in_of(request))
    except STORE_ERRORS:
        raise  # The job may have been stored all the same, and then needs its files.
    except Exception:
        await upload.discard()
        raise
    if job.id != job_id or job.reused_from:
        await upload.discard()
    if job.id == job_id:
        about = fields(job_id=job_id, model=submission.model.name, reused_from=job.reused_from)
        _log.info("job accepted", extra=about)
        service.submitted.set()
    else:
        response.headers["Idempotent-Replayed"] = "true"
    accepted = envelope(job, service.settings)
    response.headers["Location"] = accepted.links.self
    return accepted
