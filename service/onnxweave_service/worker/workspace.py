"""The scratch folder of one attempt, and what a worker and its child process say about it."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Relative to the workspace, which is the child's working directory.
TASK = "task.json"
LOG = "optimizer.log"
REPORT = "report.json"
TEMPORARY = "tmp"


@dataclass(frozen=True)
class Task:
    """What the child is to do. `model` and `data` are names in `upload`, and `inputs` in `samples`.

    The child answers on standard output, with a JSON object a line: any number of
    `{"stage", "fraction"}`, then `{"download", "is_folder", "summary", "launches"}` or
    `{"code", "detail"}`.
    """

    upload: str
    samples: str
    model: str
    data: list[str]
    inputs: str | None
    as_folder: bool
    options: dict[str, Any]
    max_unpacked_size: int
    max_nodes: int
    max_depth: int


def private_folder(workspace: Path) -> Path:
    """A new folder for users' files, with a name that can be cut from messages without mistake.

    They stay out of the working directory, where Python and the dynamic loader may look for code.
    """
    folder = workspace / secrets.token_hex(8)
    folder.mkdir()
    return folder
