"""Downloads, converts or exports a real model, and prints its path: python -m models.fetch minilm

Exports need the `export` extra, here or in the Python that ONNXWEAVE_EXPORT_PYTHON names.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from models import derive
from models.catalogue import DECODERS, MODELS

_BUILDER = "onnxruntime_genai.models.builder"


class ExportFailed(Exception):
    pass


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "onnxweave-models")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def fetch(name: str) -> Path:
    model = MODELS[name]
    if model.origin == "published":
        return Path(hf_hub_download(model.source, model.file))
    path = cache_folder() / f"{name}.onnx"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            made = Path(scratch, path.name)
            if model.origin == "light":
                derive.with_random_weights(model.source, made)
            elif model.origin == "fp16":
                derive.half_precision(fetch(model.source), made)
            else:
                run_with_export_extra(name, "models.export", name, made)
            made.replace(path)
    return path


def fetch_decoder(name: str) -> Path:
    (source, precision), folder = DECODERS[name], cache_folder() / name
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            made, cache = Path(scratch, name), Path(scratch, "downloads")
            flags = "-m", source, "-p", precision, "-e", "cuda", "-o", made, "-c", cache
            run_with_export_extra(name, _BUILDER, *flags, "--extra_options", "hf_token=false")
            made.replace(folder)
    return folder


def options(name: str) -> dict[str, Any]:
    """The model's typical sizes or inputs, as keywords of `onnxweave.optimize`."""
    if name != "piper":
        return {"dims": dict(MODELS[name].dims)}
    path = cache_folder() / "piper.npz"
    if not path.exists():
        # The scales are of the noise, the length and the noise in the durations.
        np.savez(
            path,
            input=np.random.default_rng(0).integers(1, 120, (1, 32)),
            input_lengths=np.array([32]),
            scales=np.array([0.667, 1, 0.8], np.float32),
        )
    return {"inputs": path}


def run_with_export_extra(name: str, module: str, *arguments: object) -> None:
    python = os.environ.get("ONNXWEAVE_EXPORT_PYTHON", sys.executable)
    command, checkout = [python, "-m", module, *map(str, arguments)], Path(__file__).parents[1]
    variables = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
    done = subprocess.run(command, cwd=checkout, env=variables, capture_output=True, text=True)
    if done.returncode:
        last_lines = "\n".join(done.stderr.splitlines()[-20:])
        raise ExportFailed(f"cannot export {name}, which needs the `export` extra:\n{last_lines}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*MODELS, *DECODERS])
    chosen = parser.parse_args().name
    print(fetch_decoder(chosen) if chosen in DECODERS else fetch(chosen))
