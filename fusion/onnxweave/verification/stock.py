"""A child process that runs a model on stock ORT. It replaces its job file with the results."""

from __future__ import annotations

import pickle
import sys
from pathlib import Path
from typing import Any

from onnxweave.runtime.ort import ort
from onnxweave.verification.session_options import lean_options

_WIDENING = "ConstantFolding", "FuseFp16InitializerToFp32NodeTransformer"  # Of every weight.


def _session(model: Path, optimised: bool, in_pieces: bool) -> Any:
    def opened(path: Path) -> ort.InferenceSession:
        options = lean_options(optimised)
        if optimised and not in_pieces:  # As a user would run it.
            options.execution_order = ort.ExecutionOrder.DEFAULT
        return ort.InferenceSession(
            str(path),
            options,
            ["CPUExecutionProvider"],
            enable_fallback=False,
            disabled_optimizers=_WIDENING * in_pieces,
        )

    if not in_pieces:
        return opened(model)
    from onnxweave.verification.pieces import Pieces  # onnx is slow to load.

    return Pieces(model, opened)


def main(job: Path) -> None:
    model, in_pieces, is_random, samples = pickle.loads(job.read_bytes())
    # ORT's rewrites must get through the model, but they are no judge of its numbers.
    _session(model, True, in_pieces).run(None, samples[0])
    results = []
    for batch in [[feeds] for feeds in samples] if is_random else [samples]:
        session = _session(model, False, in_pieces)  # Its random generators start anew.
        results += [session.run(None, feeds) for feeds in batch]
    with job.open("wb") as file:
        pickle.dump(results, file, protocol=5)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except Exception as error:
        sys.exit(str(error))
