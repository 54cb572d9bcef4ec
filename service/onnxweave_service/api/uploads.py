"""Turns a request into a submission, streaming its files to storage."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable
from pathlib import PurePosixPath
from urllib.parse import parse_qsl

from fastapi import HTTPException, Request

from onnxweave import InvalidInput
from onnxweave_service.api.multipart import MultipartReader, decode
from onnxweave_service.api.options import FIELDS, RERUN_FIELDS, check_name, parse_options
from onnxweave_service.jobs import File, Submission
from onnxweave_service.names import MAX_FILES, check_distinct, form_folder, relative_name
from onnxweave_service.storage import Storage, upload_key

URLENCODED = "application/x-www-form-urlencoded"

_MAX_OPTIONS = 1000
_MAX_OPTION_BYTES = 4096
_STALL_SECONDS = 120
_TEXT_TYPES = (URLENCODED, "application/json", "text/")
_NOT_A_FILE = (
    ". The request's body was taken for the model's content: with curl, send that with"
    " -F model=@FILE or --data-binary @FILE, since -d sends text"
)


class Upload:
    """With an `earlier` submission, the request brings only options and sample inputs."""

    def __init__(
        self,
        request: Request,
        job_id: str,
        storage: Storage,
        max_size: int,
        earlier: Submission | None,
    ) -> None:
        self._request = request
        self._job_id = job_id
        self._storage = storage
        self._max_size = max_size
        self._keys: list[str] = []
        self._files: dict[str, list[File]] = {"model": [], "data": [], "inputs": []}
        self._earlier, self._known = earlier, RERUN_FIELDS if earlier else FIELDS
        self._options = request.query_params.multi_items()
        self._has_newline = False

    async def receive(self) -> Submission:
        # Whatever can be refused before the body is read, is.
        announced = int(self._request.headers.get("content-length", 0))
        self._check_size(announced)
        self._storage.check_room(announced)
        parse_options(self._options, self._known)
        content_type = self._request.headers.get("content-type", "")
        if content_type.lower().startswith("multipart/form-data"):
            await self._read_form(MultipartReader(content_type, self._body()))
        elif self._earlier:
            await self._read_text(content_type.lower())
        else:
            await self._store("model", "model.onnx", self._body())
            if not self._files["model"][0].size:
                raise InvalidInput("the request is empty: send an ONNX model", field="model")
        return self._submission()

    def advice(self) -> str:
        """To follow a refusal of the model. Every ONNX file has the byte that `curl -d` drops."""
        is_text = self._request.headers.get("content-type", "").lower().startswith(_TEXT_TYPES)
        return _NOT_A_FILE if is_text and not (self._has_newline or self._earlier) else ""

    async def discard(self, but: Iterable[File] = ()) -> None:
        """Deletes what this request has stored."""
        await self._storage.discard({*self._keys} - {file.key for file in but})

    async def _body(self) -> AsyncIterator[bytes]:
        size, stream = 0, self._request.stream()
        while True:
            try:
                async with asyncio.timeout(_STALL_SECONDS):
                    chunk = await anext(stream, None)
            except TimeoutError:
                raise HTTPException(408, f"the upload stalled for {_STALL_SECONDS} s") from None
            if chunk is None:
                return
            size += len(chunk)
            self._check_size(size)
            self._has_newline = self._has_newline or b"\n" in chunk
            yield chunk

    def _check_size(self, size: int) -> None:
        if size > self._max_size:
            raise HTTPException(413, f"the upload is over the limit of {self._max_size:,} bytes")

    async def _read_form(self, form: MultipartReader) -> None:
        while part := await form.next_part():
            if part.field not in self._files:
                self._add_option(part.field, await _up_to(form.content(), _MAX_OPTION_BYTES))
            elif part.filename:
                await self._store(part.field, relative_name(part.filename), form.content())
            elif await anext(form.content(), b""):  # A browser sends unused inputs, empty.
                raise InvalidInput(
                    f"{part.field} must be a file: with curl, -F {part.field}=@FILE",
                    field=part.field,
                )

    async def _read_text(self, content_type: str) -> None:
        body = await _up_to(self._body(), _MAX_OPTIONS * _MAX_OPTION_BYTES)
        if body and not content_type.startswith(URLENCODED):
            raise InvalidInput("send the options as a form, or as query parameters")
        if len(body) > _MAX_OPTIONS * _MAX_OPTION_BYTES:
            raise HTTPException(413, f"the form is over {_MAX_OPTIONS * _MAX_OPTION_BYTES:,} bytes")
        for name, value in parse_qsl(decode(body), keep_blank_values=True):
            self._add_option(name, value.encode())

    def _add_option(self, name: str, value: bytes) -> None:
        check_name(name, self._known)
        if len(self._options) >= _MAX_OPTIONS:
            raise InvalidInput(f"there are more than {_MAX_OPTIONS:,} options")
        if len(value) > _MAX_OPTION_BYTES:
            raise InvalidInput(f"{name} is longer than {_MAX_OPTION_BYTES:,} bytes", field=name)
        self._options.append((name, decode(value)))
        parse_options(self._options[-1:], self._known)

    async def _store(self, field: str, name: str, content: AsyncIterator[bytes]) -> None:
        if self._earlier and field != "inputs":
            raise InvalidInput(
                "a job runs again on its own model: send another to /optimize", field=field
            )
        if field != "data" and self._files[field]:
            raise InvalidInput(f"{field} is given twice: a job takes one", field=field)
        if len(self._keys) >= MAX_FILES:
            raise HTTPException(413, f"the upload has more than {MAX_FILES:,} files")
        key = upload_key(self._job_id, len(self._keys))
        self._keys.append(key)
        self._files[field].append(await self._storage.write(name, key, content))

    def _submission(self) -> Submission:
        files, given = self._files, parse_options(self._options, self._known)
        inputs = next(iter(files["inputs"]), None)
        if earlier := self._earlier:
            files = {"model": [earlier.model], "data": [file.as_sent() for file in earlier.data]}
            if given.pop("keep_inputs", True):
                inputs = inputs or earlier.inputs
        if not files["model"]:
            raise InvalidInput("the form has no file named model", field="model")
        if not (model := files["model"][0]).size:
            raise InvalidInput(f"{model.name} is empty", field="model")
        submission = Submission(model=model, data=tuple(files["data"]), inputs=inputs, **given)
        if not submission.asks_for_folder:
            whole = form_folder((file.name for file in submission.model_files), False)
            folder = PurePosixPath(model.name).parent if whole is None else whole
            data = tuple(_inside(folder, file) for file in submission.data)
            submission = submission.model_copy(update={"data": data})
        check_distinct(file.name for file in submission.model_files)
        return submission


async def _up_to(content: AsyncIterator[bytes], size: int) -> bytes:
    """It stops reading once it has more than `size` bytes."""
    found = bytearray()
    while len(found) <= size and (chunk := await anext(content, None)) is not None:
        found += chunk
    return bytes(found)


def _inside(folder: PurePosixPath, data: File) -> File:
    """A model may be sent under its path, and its data under the location that the model gives."""
    if PurePosixPath(data.name).is_relative_to(folder):
        return data
    name = relative_name(str(folder / data.name))
    return data.model_copy(update={"name": name, "sent_name": data.name})
