"""The process that looks at uploads: a JSON request a line in, a verdict a line out.

It rebuilds the upload's folder with the model in outline and the data files hollow, and has
`onnxweave.check_model` look at that. So it reads little of an upload, however large.
"""

from __future__ import annotations

import json
import os
import resource
import signal
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

import onnxweave
from onnxweave_service.intake import archives
from onnxweave_service.intake.external_data import place_data
from onnxweave_service.intake.outline import Malformed, outline
from onnxweave_service.jobs import Submission
from onnxweave_service.names import GENAI_CONFIG, genai_folder
from onnxweave_service.storage import Storage

_MEMORY_LIMIT = 2 << 30
_PROTOBUF_LIMIT = 2**31 - 1
_HEAD_BYTES = 256  # Enough to tell what a file is.
_CONFIG_BYTES = 1 << 24
_MAX_DETAIL_LENGTH = 4000


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It ends with its standard input.
    check_model = onnxweave.check_model
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    verdicts = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        request = json.loads(line)
        verdict: dict[str, Any] = {}
        with tempfile.TemporaryDirectory(dir=request["scratch"]) as folder:
            try:
                model = _rebuild(request, Path(folder))
                place_data(model)
                check_model(model, max_nodes=request["max_nodes"], max_depth=request["max_depth"])
            except (onnxweave.InvalidInput, onnxweave.Unsupported) as error:
                detail = str(error).replace(f"{folder}/", "")[:_MAX_DETAIL_LENGTH]
                verdict = {"refusal": detail, "too_large": isinstance(error, archives.TooLarge)}
            except Exception as error:
                verdict = {"undecided": repr(error)[:_MAX_DETAIL_LENGTH]}
        print(json.dumps(verdict), file=verdicts, flush=True)


def _rebuild(request: dict[str, Any], folder: Path) -> Path:
    storage = Storage(request["storage_url"])
    submission = Submission.model_validate(request["submission"])
    model, data = submission.model, submission.data
    with storage.open(model) as file:
        if archives.is_zip(file, model.name, [each.name for each in data]):
            limit = request["max_unpacked_size"]
            return archives.unpack_model(file, model.name, folder, limit, _outline, _hollow)
        (folder / model.name).parent.mkdir(parents=True, exist_ok=True)
        _outline(file, model.size, folder / model.name)
    for each in data:
        (folder / each.name).parent.mkdir(parents=True, exist_ok=True)
        with storage.open(each) as file:
            _hollow(file, each.size, folder / each.name)
    return folder / (genai_folder(each.name for each in data) or model.name)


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
