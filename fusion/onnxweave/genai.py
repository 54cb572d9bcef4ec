"""`genai_config.json`, by which onnxruntime-genai finds a folder's decoder and our library."""

from __future__ import annotations

import copy
import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from onnxweave.errors import InvalidInput, Unsupported

CONFIG = "genai_config.json"
LIBRARY = "libonnxweave_runtime.so"

_MOST_BYTES = 1 << 24


@dataclass(frozen=True)
class Config:
    path: Path
    document: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Config:
        path = folder / CONFIG
        if not path.is_file():
            raise InvalidInput(f"{folder} is a folder with no {CONFIG}: give the .onnx file itself")
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise InvalidInput(f"{path} has over {_MOST_BYTES:,} bytes")
            config = cls(path, json.loads(path.read_bytes()))
            _encoded(config.document)  # Python reads some things that are not JSON.
        except OSError as error:
            raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{path} is not valid JSON: {error}") from None
        return config

    @property
    def decoder(self) -> PurePosixPath:
        """Its file, within the folder."""
        name = self._section("model", "decoder").get("filename")
        location = PureWindowsPath(name if isinstance(name, str) and name.isprintable() else "")
        if not location.parts:
            raise InvalidInput(f"{self.path} names no file in model.decoder.filename")
        if location.anchor or ".." in location.parts:
            raise InvalidInput(f"{self.path} names a model outside its folder: {name!r}")
        return PurePosixPath(*location.parts)

    def fused(self, decoder: PurePosixPath) -> bytes:
        """The file as it is in a result, whose decoder is there."""
        result = Config(self.path, copy.deepcopy(self.document))
        section = result._section("model", "decoder")
        if section.get("shared_initializers"):
            raise Unsupported(
                f"{self.path} has shared_initializers, which point into the weights' file."
                " Fusing moves the weights"
            )
        section.setdefault("session_options", {})
        options = result._section("model", "decoder", "session_options")
        other = str(options.get("custom_ops_library") or LIBRARY)
        if PureWindowsPath(other).name != LIBRARY:
            raise Unsupported(
                f"{self.path} already names the custom_ops_library {other!r}, and has room for one"
            )
        section["filename"] = str(decoder)
        # genai looks for the library in the folder, and hands ORT the keys that it does not know.
        options.update({"custom_ops_library": LIBRARY, "onnxweave.optional": "1"})
        # With it MatMulNBits packs its weights beforehand, which it cannot do inside a fused call.
        options.pop("ep.cuda.fpa_intb_gemm", None)
        return _encoded(result.document)

    def _section(self, *keys: str) -> dict[str, Any]:
        found: Any = self.document
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        if not isinstance(found, dict):
            raise InvalidInput(f"{self.path} needs an object at {'.'.join(keys)}")
        return found


def model_file(path: Path) -> Path:
    """The model that is meant by a file, or by a folder."""
    return path / Config.read(path).decoder if path.is_dir() else path


def _encoded(document: Any) -> bytes:
    return json.dumps(document, indent=4, ensure_ascii=False, allow_nan=False).encode() + b"\n"
