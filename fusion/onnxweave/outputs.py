"""Writing a file whole or not at all, and never in place of one that is not ours to replace."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxweave.errors import Error, InvalidInput
from onnxweave.supervisor import temporary_folder

STAGING = ".onnxweave-"  # The start of the name of a folder that is being written.


def check_writable(
    path: Path, needed: Iterable[Path], kind: str, is_of_kind: Callable[[Path], bool]
) -> None:
    """A file that is in the way must be empty or an earlier result, and not one of `needed`."""
    try:
        if path.is_dir():
            problem = "it is a folder"
        elif path.exists() and not path.is_file():  # The result would take its place.
            problem = "it is a device or a pipe"
        elif not path.parent.is_dir():
            problem = f"there is no folder {path.parent}"
        elif not os.access(path.parent, os.W_OK):
            problem = "its folder is read-only"
        elif any(is_same_file(path, other) for other in needed):
            problem = "that would overwrite an input or another output of this job"
        elif path.exists() and path.stat().st_size and not is_of_kind(path):
            problem = (
                f"that would overwrite a file that is not {kind}. Remove it or use another name"
            )
        else:
            return
    except OSError as error:
        problem = str(error.strerror)
    raise InvalidInput(f"cannot write {path}: {problem}")


def is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def json_in(path: Path) -> Any:
    """None if it holds something else, such as gigabytes of weights."""
    with path.open("rb") as file:
        if file.read(1) not in b"{[":
            return None
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return None


@contextmanager
def staging(path: Path, obsolete: Iterable[Path] = ()) -> Iterator[Path]:
    """A folder whose files are moved beside `path` if the block succeeds, `path` itself last.

    The `obsolete` files go at that moment too.
    """
    try:
        with temporary_folder(STAGING, path.parent) as folder:
            (new := folder / "new").mkdir()
            yield new
            # Freeing a large file is slow, so it waits until the new ones belong together.
            moves = [(old, folder / f"old {old.name}") for old in obsolete]
            for file in sorted(new.iterdir(), key=lambda file: file.name == path.name):
                moves.append((file, path.with_name(file.name)))
            _move_all(moves)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Even if a signal comes between two of them."""
    try:
        while moves:
            source, target = moves[0]
            if os.path.lexists(source):
                source.replace(target)
            del moves[0]
    except (KeyboardInterrupt, SystemExit):
        _move_all(moves)
        raise


def write_text(path: Path, text: str) -> None:
    with staging(path) as folder:
        (folder / path.name).write_text(text, encoding="utf-8")
