"""The `.npz` file of real inputs that the option `inputs` names."""

from __future__ import annotations

import math
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from onnxweave.errors import Error, InvalidInput, Unsupported
from onnxweave.model.limits import MOST_INPUT_ELEMENTS, gigabytes, memory_bytes, span

_HOW = "save the inputs with numpy.savez(file, name=array, ...)"
_COPIES = 8  # A job takes more than this many times the bytes of its samples.
_GLANCE = 4096  # Elements.


@dataclass(frozen=True)
class Sample:
    shape: tuple[int, ...]
    values: NDArray[Any]  # After a glance, only the first few, in a vector.


def read_samples(path: str | os.PathLike[str] | None, is_glance: bool = False) -> dict[str, Sample]:
    """A glance reads the start of each array, so it takes no longer for a large one."""
    if path is None:
        return {}
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}", field="inputs") from None
    try:
        with file, _archive(file) as archive:
            members = archive.infolist()
            if not is_glance:
                _check_size(members, Path(path))
            return {m.filename.removesuffix(".npy"): _read(archive, m, is_glance) for m in members}
    except (Error, MemoryError):
        raise
    except Exception as error:  # zipfile, its decompressors and NumPy share no narrower base.
        raise InvalidInput(f"{path} is not a usable .npz file: {error}", field="inputs") from None


def write_samples(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """`numpy.savez` would take an input named `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


def _archive(file: IO[bytes]) -> zipfile.ZipFile:
    head = file.read(2)
    try:
        return zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        cause = {b"": "it is empty", b"PK": "it is truncated or damaged"}.get(head, _HOW)
        raise ValueError(cause) from None


def _check_size(members: list[zipfile.ZipInfo], path: Path) -> None:
    """zipfile inflates no member beyond the size that it declares."""
    size, most = sum(member.file_size for member in members), memory_bytes() // _COPIES
    if size > most:
        largest = max(members, key=lambda member: member.file_size).filename.removesuffix(".npy")
        raise Unsupported(
            f"the samples in {path} take {gigabytes(size)}, and the memory here is enough for"
            f" {gigabytes(most)}: save smaller ones. The largest is {largest!r}"
        )


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo, is_glance: bool) -> Sample:
    name = member.filename.removesuffix(".npy")
    if name == member.filename:
        raise ValueError(f"it holds other files than arrays, such as {name!r}")
    try:
        with archive.open(member) as file:
            is_first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
            if (problem := _problem(shape, dtype, member.file_size - file.tell())) is None:
                if is_glance:
                    count = min(math.prod(shape), _GLANCE)
                    return Sample(
                        shape, np.ndarray(count, dtype, file.read(count * dtype.itemsize))
                    )
                file.seek(0)
                return Sample(shape, npy.read_array(file, allow_pickle=False))
    except MemoryError:
        raise
    except Exception as error:  # As above.
        problem = f"is damaged: {str(error) or 'its data ends early'}"
    raise ValueError(f"its array {name!r} {problem}")


def _problem(shape: tuple[int, ...], dtype: np.dtype[Any], stored: int) -> str | None:
    """NumPy allocates what the header says, and zipfile checks a CRC only at a member's end."""
    if dtype.hasobject:
        return "holds pickled Python objects: save numbers, or text with dtype=str"
    if stored != math.prod(shape) * dtype.itemsize:
        return f"is damaged: it has {stored:,} bytes for the shape {list(shape)} of {dtype}"
    if span(shape) > MOST_INPUT_ELEMENTS:
        return f"has the shape {list(shape)}, over the limit of {MOST_INPUT_ELEMENTS:,} elements"
    return None
