"""A zip of a model's folder."""

from __future__ import annotations

import contextlib
import lzma
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

import onnxweave
from onnxweave import InvalidInput, Unsupported
from onnxweave_service.intake import deflate64
from onnxweave_service.names import (
    GENAI_CONFIG,
    MAX_FILES,
    check_distinct,
    is_graph,
    relative_name,
    zipped_folder,
)

_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
# Folders, and what macOS adds: resource forks, and a folder's icon and view.
_NO_CONTENT = re.compile(r"(?:\A|[/\\])(?:|\._[^/\\]*|Icon\r|\.DS_Store)\Z")
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeDecodeError)

# Takes an entry's content and size, and the path to make of it.
Writer = Callable[[IO[bytes], int, Path], None]


class TooLarge(InvalidInput):
    """The upload is over a limit of size."""


def is_zip(file: IO[bytes], name: str, data: Sequence[str] = ()) -> bool:
    """`data` names the files that came with it."""
    found = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    file.seek(0)
    if found and data:
        raise InvalidInput(f"{name} is a zip: put {data[0]} inside it")
    return found


def has_content(name: str) -> bool:
    return not _NO_CONTENT.search(name)


def _copy(content: IO[bytes], size: int, path: Path) -> None:
    with path.open("xb") as file:
        shutil.copyfileobj(content, file, 1 << 20)


def unpack_model(
    file: IO[bytes],
    archive: str,
    folder: Path,
    max_size: int,
    write_model: Writer = _copy,
    write_data: Writer = _copy,
    as_folder: bool = False,
) -> Path:
    """Unpacks the folder of the zip's one model into `folder`, and returns what to optimise.

    That is the model's file, or `folder` itself if the zip holds a `zipped_folder`.
    """
    try:
        with zipfile.ZipFile(file) as source:
            entries = _entries(source, archive)
            whole = zipped_folder(entries, as_folder)
            first = whole / GENAI_CONFIG if whole else _only_model(list(entries), archive)
            wanted = {
                folder / name.relative_to(first.parent): entry
                for name, entry in entries.items()
                if name.is_relative_to(first.parent)
            }
            # zipfile reads no more of an entry than the size that it declares.
            if (size := sum(entry.file_size for entry in wanted.values())) > max_size:
                raise TooLarge(
                    f"{archive} unpacks to {size:,} bytes, over the limit of {max_size:,}"
                )
            for entry in wanted.values():
                _check_entry(entry)
            graphs = {*filter(is_graph, wanted)}
            if (config := folder / GENAI_CONFIG) in wanted:
                _write(source, wanted.pop(config), config, write_data)
                graphs |= {*onnxweave.ModelFolder(folder).graphs}
            for path, entry in wanted.items():
                _write(source, entry, path, write_model if path in graphs else write_data)
    except _DAMAGE as error:
        raise InvalidInput(f"{archive} is a damaged or truncated zip: {error}") from None
    except NotImplementedError as error:
        raise Unsupported(f"cannot read {archive}: {error}. Zip it with Deflate") from None
    return folder if whole else folder / first.name


def _write(source: zipfile.ZipFile, entry: zipfile.ZipInfo, path: Path, write: Writer) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with _open(source, entry) as content:
        write(content, entry.file_size, path)


def _open(source: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    if entry.compress_type == deflate64.METHOD:
        return deflate64.open_entry(source, entry)
    return source.open(entry)


def _entries(source: zipfile.ZipFile, archive: str) -> dict[PurePosixPath, zipfile.ZipInfo]:
    files = [entry for entry in source.infolist() if has_content(entry.filename)]
    if len(files) > MAX_FILES:
        raise TooLarge(f"{archive} holds {len(files):,} files, over the limit of {MAX_FILES:,}")
    names = [relative_name(_name(entry)) for entry in files]
    check_distinct(names)
    return dict(zip(map(PurePosixPath, names), files, strict=True))


def _name(entry: zipfile.ZipInfo) -> str:
    if not entry.flag_bits & _UTF8_NAME:  # macOS writes UTF-8 without saying so.
        with contextlib.suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _only_model(names: list[PurePosixPath], archive: str) -> PurePosixPath:
    models = sorted(filter(is_graph, names))
    if not models and any(name.name == "data.pkl" for name in names):
        raise InvalidInput(f"{archive} is a PyTorch file: export the model to ONNX first")
    if not models:
        some = ", ".join(repr(str(name)) for name in names[:5]) + (", ..." if names[5:] else "")
        raise InvalidInput(f"{archive} is a zip with no .onnx file: it holds {some or 'nothing'}")
    if len(models) > 1:
        some = ", ".join(repr(str(model)) for model in models[:5])
        raise InvalidInput(
            f"{archive} holds {len(models)} models ({some}): send one at a time, or with"
            " `folder=true` if they belong together",
            field="folder",
        )
    return models[0]


def _check_entry(entry: zipfile.ZipInfo) -> None:
    if entry.flag_bits & _ENCRYPTED:
        raise Unsupported(f"{entry.filename!r} is encrypted: zip it without a password")
    if stat.S_ISLNK(entry.external_attr >> 16):
        raise InvalidInput(f"{entry.filename!r} in the zip is a symbolic link: zip the file itself")
