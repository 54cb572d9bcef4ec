"""Where the custom-op library is."""

import warnings
from importlib import resources
from pathlib import Path

from onnxweave.cuda import ort_build
from onnxweave.cuda.libraries import load_libraries
from onnxweave.errors import Error
from onnxweave.genai import LIBRARY


def runtime_library() -> Path:
    """The library to give to `SessionOptions.register_custom_ops_library`.

    On a machine with an NVIDIA driver, this also loads what ORT's CUDA provider will need.
    """
    if damage := ort_build.ort_damage():
        warnings.warn(damage, stacklevel=2)
    load_libraries()
    return library_path()


def library_path() -> Path:
    library = resources.files("onnxweave") / "lib" / LIBRARY
    if not library.is_file():
        raise Error("onnxweave's runtime library was not built: install the package with pip")
    return Path(str(library))
