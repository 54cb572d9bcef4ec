"""The files of the PTX commands. `-` is standard input."""

import sys
from collections.abc import Iterable
from pathlib import Path

from onnxweave.errors import Error, InvalidInput, Unsupported
from onnxweave.outputs import check_writable, write_text
from onnxweave.ptx import Module, parse, source


def load(name: str) -> tuple[str, Module]:
    """The file's text and its module. An error names the file."""
    try:
        if name == "-":
            text = source.read(sys.stdin.buffer)
        else:
            with Path(name).open("rb") as stream:
                text = source.read(stream)
        if not text:
            raise InvalidInput("it is empty")
        return text, parse(text)
    except OSError as error:
        raise InvalidInput(f"cannot read {name}: {error.strerror}") from None
    except (InvalidInput, Unsupported) as error:
        raise type(error)(f"{name}: {error}") from None


def some_entries(module: Module) -> str:
    names = list(module.entries)
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return (", ".join(names[:8]) or "none") + more


def check_output(path: Path | None, inputs: Iterable[str]) -> None:
    if path is not None and not _is_stream(path):
        check_writable(path, map(Path, inputs), "PTX", _is_ptx)


def write(text: str, path: Path | None) -> None:
    """To standard output, or to `path` whole or not at all."""
    if path is None:
        sys.stdout.write(text)
    elif _is_stream(path):
        try:
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror}") from None
    else:
        write_text(path.resolve(), text)


def _is_stream(path: Path) -> bool:
    """A pipe or a device, which is written to and never replaced."""
    return path.exists() and not (path.is_file() or path.is_dir())


def _is_ptx(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(1 << 16)
    return b"\0" not in head and b".version" in head
