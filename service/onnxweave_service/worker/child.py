"""The optimizer's process: the model is run here, where a crash costs one job."""

from __future__ import annotations

import fcntl
import json
import os
import select
import signal
import sys
import traceback
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import onnxweave
from onnxweave_service.intake import archives
from onnxweave_service.intake.external_data import place_data
from onnxweave_service.names import form_folder, fused_name
from onnxweave_service.worker.workspace import REPORT, TASK, Task, private_folder

_MAX_DETAIL_LENGTH = 4000


def main() -> None:
    _die_with_parent()
    os.nice(10)  # Requests come first.
    # A service manager signals every process. The parent then stops this one and keeps the job.
    signal.signal(signal.SIGTERM, lambda *_: None)
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What native code prints goes to the log.

    def send(event: dict[str, Any]) -> None:
        print(json.dumps(event), file=events, flush=True)

    task = Task(**json.loads(Path(TASK).read_text()))
    upload, unpacked, output = Path(task.upload), private_folder(Path()), private_folder(Path())
    folders = (upload, unpacked, output, samples := Path(task.samples))
    try:
        model, names = _model(task, upload, unpacked), task.options.get("file_name", ())
        inputs = samples / task.inputs if task.inputs else None
        place_data(model, names)
        limits = {"max_nodes": task.max_nodes, "max_depth": task.max_depth}
        onnxweave.check_model(model, file_name=names, **limits)
        fused = output / (_folder_name(task.model) if model.is_dir() else fused_name(model.name))
        report = onnxweave.optimize(
            model, fused, progress=_reporter(send), inputs=inputs, **task.options
        )
        text = _without_paths(json.dumps(report, indent=2, ensure_ascii=False), folders)
        Path(REPORT).write_text(text, encoding="utf-8", errors="replace")
        send(
            {
                "is_folder": fused.is_dir(),
                "download": str(_pack(fused)),
                "summary": _without_paths(_summary(report), folders),
                "launches": report["launches"],
            }
        )
    except Exception as error:
        code, detail = _explain(error)
        send({"code": code, "detail": _without_paths(detail, folders)[:_MAX_DETAIL_LENGTH]})


def _model(task: Task, upload: Path, unpacked: Path) -> Path:
    with (upload / task.model).open("rb") as file:
        if archives.is_zip(file, task.model, task.data):
            limit, as_folder = task.max_unpacked_size, task.as_folder
            return archives.unpack_model(file, task.model, unpacked, limit, as_folder=as_folder)
    return upload / (form_folder([task.model, *task.data], task.as_folder) or task.model)


def _summary(report: Mapping[str, Any]) -> str:
    def verdict(one: Mapping[str, Any]) -> str:
        return f"{one['latency']['verdict']} {one['summary']}"

    if not (folder := report.get("folder")):
        return verdict(report)
    parts = [f"{each['model']}: {verdict(each)}" for each in (report, *folder["reports"])]
    if folder["left"]:
        parts.append(f"Copied unchanged: {', '.join(folder['left'])}. `file_name` takes another.")
    return " ".join(parts)[:_MAX_DETAIL_LENGTH]


def _die_with_parent() -> None:
    """Has the kernel kill this process group when the parent's end of standard input closes.

    A watching thread would never get the GIL from native code that hangs, and PR_SET_PDEATHSIG
    would leave the optimizer's own children running.
    """
    fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([0], [], [], 0)[0]:
        sys.exit("the service has already ended")


def _reporter(send: Callable[[dict[str, Any]], None]) -> Callable[[onnxweave.Progress], None]:
    """Only whole percents are passed on."""
    last: dict[str, Any] = {}

    def report(progress: onnxweave.Progress) -> None:
        event = {"stage": progress.stage, "fraction": round(progress.fraction, 2)}
        if event != last:
            last.update(event)
            send(event)

    return report


def _folder_name(upload: str) -> str:
    """After the top folder of the uploaded files, or else after the zip or the model."""
    top, *rest = Path(upload).parts
    return fused_name(f"{top}.onnx" if rest else top).removesuffix(".onnx")


def _pack(result: Path) -> Path:
    """The file to download: a model by itself, or a zip of a folder or of a model with its data."""
    folder = result if result.is_dir() else result.parent
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    if files == [result]:
        return result
    archive = result.with_name(f"{result.name.removesuffix('.onnx')}.zip")
    with zipfile.ZipFile(archive, "w") as target:  # Stored: weights hardly compress.
        for file in files:
            target.write(file, file.relative_to(folder))
            file.unlink()
    return archive


def _explain(error: Exception) -> tuple[str, str]:
    if isinstance(error, MemoryError):
        return "out_of_memory", "the job asked for more memory than the machine has"
    if isinstance(error, onnxweave.InvalidInput):
        return "invalid_input", str(error)
    if isinstance(error, onnxweave.Unsupported):
        return "unsupported", str(error)
    traceback.print_exception(error)
    if isinstance(error, onnxweave.Error):
        return "internal", str(error)
    # Other libraries' messages may hold anything, the server's paths included.
    cause = getattr(error, "strerror", None) or type(error).__name__
    return "internal", f"the optimizer failed ({cause}): the service's log has the details"


def _without_paths(text: str, folders: Iterable[Path]) -> str:
    text = text.replace(f"{Path.cwd()}/", "")
    for folder in folders:
        text = text.replace(f"{folder}/", "").replace(str(folder), ".")
    return text.encode(errors="replace").decode()  # JSON responses cannot carry lone surrogates.


if __name__ == "__main__":
    main()
