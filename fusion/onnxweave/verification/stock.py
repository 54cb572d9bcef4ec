"""A child process that runs a model on stock ORT. It replaces its job file with the results."""

from __future__ import annotations

import functools
import pickle
import sys
from pathlib import Path
from typing import Any

from onnxweave.runtime.ort import ort

_WIDENING = "ConstantFolding", "FuseFp16InitializerToFp32NodeTransformer"  # Of every weight.


def _open(model: Path, level: object, disabled: tuple[str, ...] = ()) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = level
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    providers = ["CPUExecutionProvider"]
    return ort.InferenceSession(
        str(model), options, providers, enable_fallback=False, disabled_optimizers=disabled
    )


def _session(model: Path, level: object, in_pieces: bool) -> Any:
    if not in_pieces:
        return _open(model, level)
    from onnxweave.verification.pieces import Pieces  # onnx is slow to load.

    return Pieces(model, functools.partial(_open, level=level, disabled=_WIDENING))


def main(job: Path) -> None:
    model, in_pieces, samples = pickle.loads(job.read_bytes())
    levels = ort.GraphOptimizationLevel
    # ORT's rewrites must get through the model, but they are no judge of its numbers.
    _session(model, levels.ORT_ENABLE_ALL, in_pieces).run(None, samples[0])
    session = _session(model, levels.ORT_DISABLE_ALL, in_pieces)
    with job.open("wb") as file:
        pickle.dump([session.run(None, feeds) for feeds in samples], file, protocol=5)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except Exception as error:
        sys.exit(str(error))
