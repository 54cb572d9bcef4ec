"""`onnxweave-service submit`: one model through a service, with a progress bar."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from onnxweave import Error, InvalidInput
from onnxweave_service.client import files
from onnxweave_service.client.connection import Connection
from onnxweave_service.logs import printable


def submit(
    url: str,
    token: str | None,
    model: Path,
    inputs: Path | None,
    options: Sequence[tuple[str, str]],
    output: Path,
    report: Path | None = None,
) -> None:
    try:
        parts = files.gather(model, inputs)
        files.check_targets(model, parts, output, report)
        bar = _Bar()
        with (
            contextlib.closing(Connection(url, token, bar.note)) as service,
            files.folder_beside(output) as folder,
            bar,
        ):
            job = service.submit(parts, options, lambda *sizes: bar.show("upload", *sizes))
            job = _wait(service, job, bar)
            download = (folder / "result").with_suffix(Path(job["result"]["filename"]).suffix)
            service.download(job, download, lambda *sizes: bar.show("download", *sizes))
            content = report and service.get(job["links"]["report"])
            # Minutes may have passed, and only now is it certain whether there is a data file.
            files.check_targets(download, parts, output, report)
            files.install(download, output)
            if report:
                files.install_report(json.dumps(content, indent=2) + "\n", report)
    except OSError as error:
        raise InvalidInput(f"cannot use {error.filename or output}: {error.strerror}") from None
    print(printable(job["result"]["summary"]))


def _wait(service: Connection, job: Any, bar: _Bar) -> Any:
    def show(job: Any) -> None:
        bar.show(job["stage"] or job["status"], job["progress"], 1)

    try:
        bar.note(f"Job {job['id']}")
        return service.wait(job, show)
    except (KeyboardInterrupt, SystemExit):
        try:
            service.cancel(job)
            bar.note("The job is cancelled.")
        except Error as error:
            bar.note(f"The job may not be cancelled: {error}")
        raise


class _Bar(Progress):
    """Where standard error is no terminal, a line for each step."""

    def __init__(self) -> None:
        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        step = TextColumn("{task.description:<9}", markup=False)
        columns = (step, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self.add_task("", total=None)

    def note(self, text: str) -> None:
        self.console.print(printable(text), soft_wrap=True)

    def show(self, step: str, done: float, total: float) -> None:
        if (step := printable(step)) != self.tasks[0].description:
            self.reset(self._task, description=step)
            if self.disable:
                self.console.print(step)
        self.update(self._task, completed=done, total=total)
