"""The process that looks at uploads: a JSON request a line in, a verdict a line out.

It rebuilds the upload's folder with the model in outline and the data files hollow, and has
`onnxweave.check_model` look at that with the job's options. So it reads little of a model,
however large.
"""

from __future__ import annotations

import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path
from typing import IO, Any

import onnxweave
from onnxweave_service.intake import archives
from onnxweave_service.intake.external_data import place_data
from onnxweave_service.intake.outline import Malformed, outline
from onnxweave_service.jobs import File, Submission
from onnxweave_service.names import GENAI_CONFIG, form_folder, is_graph
from onnxweave_service.storage import Storage, check_space

_MEMORY_LIMIT = 2 << 30
_PROTOBUF_LIMIT = 2**31 - 1
_HEAD_BYTES = 256  # Enough to tell what a file is.
_CONFIG_BYTES = 1 << 24
_COPY_BYTES = 4 << 20
_MAX_DETAIL_LENGTH = 4000


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It ends with its standard input.
    check_model = onnxweave.check_model  # Loaded before the first request.
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    verdicts = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        request = json.loads(line)
        folder, samples = (Path(request["scratch"], name) for name in ("upload", "samples"))
        try:
            submission = Submission.model_validate(request["submission"])
            storage = Storage(request["storage_url"])
            folder.mkdir(parents=True)
            model = _rebuild(submission, storage, request["max_unpacked_size"], folder)
            place_data(model, submission.options.get("file_name", ()))
            limits = {name: request[name] for name in ("max_nodes", "max_depth")}
            inputs = None
            if submission.inputs:
                check_space(folder, submission.inputs.size + request["min_free_space"])
                inputs = _copy(submission.inputs, storage, samples)
            found = check_model(model, inputs=inputs, **limits, **submission.options)
            verdict: dict[str, Any] = {"inputs": found}
        except (onnxweave.InvalidInput, onnxweave.Unsupported) as error:
            detail = str(error).replace(f"{folder}/", "").replace(f"{samples}/", "")
            verdict = {
                "refusal": detail.replace(str(folder), "the upload")[:_MAX_DETAIL_LENGTH],
                "field": error.field or "model",
                "too_large": isinstance(error, archives.TooLarge),
            }
        except Exception as error:
            verdict = {"undecided": repr(error)[:_MAX_DETAIL_LENGTH]}
        print(json.dumps(verdict), file=verdicts, flush=True)


def _copy(file: File, storage: Storage, folder: Path) -> Path:
    (path := folder / file.name).parent.mkdir(parents=True)
    with storage.open(file) as source, path.open("xb") as target:
        shutil.copyfileobj(source, target, _COPY_BYTES)
    return path


def _rebuild(submission: Submission, storage: Storage, limit: int, folder: Path) -> Path:
    model, is_asked = submission.model, submission.asks_for_folder
    names = [each.name for each in submission.data]
    with storage.open(model) as file:
        if archives.is_zip(file, model.name, names):
            return archives.unpack_model(
                file, model.name, folder, limit, _outline, _hollow, is_asked
            )
    whole = form_folder([model.name, *names], is_asked)
    for each in submission.model_files:
        (path := folder / each.name).parent.mkdir(parents=True, exist_ok=True)
        with storage.open(each) as file:
            write = _outline if each is model or (whole and is_graph(path)) else _hollow
            write(file, each.size, path)
    return folder / (whole or model.name)


def _outline(content: IO[bytes], size: int, path: Path) -> None:
    if size > _PROTOBUF_LIMIT:
        _hollow(content, size, path, always_head=True)
        return
    try:
        path.write_bytes(outline(content, size))
    except Malformed:
        content.seek(0)
        path.write_bytes(content.read(_HEAD_BYTES))


def _hollow(content: IO[bytes], size: int, path: Path, always_head: bool = False) -> None:
    """A sparse file of the right size. A config keeps its content, as does a possible pointer."""
    with path.open("xb") as file:
        if path.name == GENAI_CONFIG:
            file.write(content.read(_CONFIG_BYTES))
        elif always_head or size <= _HEAD_BYTES:
            file.write(content.read(_HEAD_BYTES))
        file.truncate(size)


if __name__ == "__main__":
    main()
