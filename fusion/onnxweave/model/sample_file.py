"""The `.npz` file of real inputs that `--inputs` names."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxweave.errors import InvalidInput


def read_samples(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("save the inputs with numpy.savez(file, name=array, ...)")
            file.seek(0)
            arrays = dict(np.load(file, allow_pickle=False))
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise ValueError("it holds other files than arrays")
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InvalidInput(f"{path} is not a usable .npz file: {error}") from None
    return arrays
