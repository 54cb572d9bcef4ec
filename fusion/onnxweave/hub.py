"""A model by its name on Hugging Face."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from onnxweave.cache import cached
from onnxweave.errors import Error, InvalidInput
from onnxweave.genai import CONFIG
from onnxweave.layout import choose
from onnxweave.wording import option

_SCHEME = "hf://"
_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w.%-]+))?(?P<folder>(/[^/]+)*)/?",
    re.ASCII,
)
_REFUSALS = (401, 403, 404)


def fetch(model: str | os.PathLike[str], file_name: Sequence[str] = ()) -> Path:
    """Where `model` is on this machine. A name is first downloaded into Hugging Face's cache.

    A name is the text `OWNER/NAME[@REVISION]`, unless there is a local `OWNER`, or it ends like a
    model's file. `hf://OWNER/NAME[@REVISION][/FOLDER]` is always one. A path object never is.
    A repository that has no graph, or none of `file_name`, is refused before its download.
    """
    if not isinstance(model, str):
        return Path(model)
    parts = _NAME.fullmatch(model.removeprefix(_SCHEME))
    if not model.startswith(_SCHEME):
        is_file = model.lower().endswith((".onnx", ".zip"))
        if not parts or parts["folder"] or is_file or os.path.lexists(model.partition("/")[0]):
            return Path(model)
    elif not parts or ".." in parts["folder"].split("/"):
        raise InvalidInput(f"{model!r} is not of the form {_SCHEME}OWNER/NAME[@REVISION][/FOLDER]")
    return _download(model, parts, file_name)


def _download(given: str, parts: re.Match[str], file_name: Sequence[str]) -> Path:
    import huggingface_hub as hub

    repository, folder = parts["repository"], PurePosixPath(parts["folder"].lstrip("/"))
    revision = parts["revision"] and parts["revision"].replace("%2F", "/")
    if folder.suffix.lower() == ".onnx":
        raise InvalidInput(
            f"{given} is a file: give its folder, and {option('file_name', folder.name)}"
        )
    try:
        listed = [*map(PurePosixPath, hub.list_repo_files(repository, revision=revision))]
    except Exception:  # The download below takes the cache's copy, or says what is wrong.
        listed = []
    names = [name.relative_to(folder) for name in listed if folder in name.parents]
    if listed and PurePosixPath(CONFIG) not in names:
        choose(names, file_name, _SCHEME + given.removeprefix(_SCHEME).rstrip("/"))
    pattern = f"{glob.escape(str(folder))}/*" if folder.parts else None
    try:
        snapshot = hub.snapshot_download(repository, revision=revision, allow_patterns=pattern)
    except Exception as error:  # Its errors, and its HTTP clients', share no narrower base.
        raise _explained(given, error) from None
    place = Path(snapshot, folder)

    def seen_whole() -> bytes:  # Other programs leave single files in the cache.
        if not listed:
            raise InvalidInput(
                f"Hugging Face cannot be reached, and its cache may hold only a part of {given}."
                f" If that is all of it, give the folder: {place}"
            )
        return b""

    cached("snapshot", [str(place)], seen_whole)
    return place


def _explained(given: str, error: Exception) -> Error:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    local = "" if given.startswith(_SCHEME) else f"there is no file or folder {given}, and "
    if any(getattr(response, "status_code", None) in _REFUSALS for response in responses):
        return InvalidInput(
            f"{local}Hugging Face gives no model named {given}: check the spelling, and for a"
            " private or gated model run `hf auth login`"
        )
    if isinstance(error, OSError) and error.errno:
        return Error(f"cannot keep {given} in Hugging Face's cache: {error.strerror}")
    cause = " ".join(str(error).split())
    return InvalidInput(f"{local}{given} could not be fetched from Hugging Face: {cause}")
