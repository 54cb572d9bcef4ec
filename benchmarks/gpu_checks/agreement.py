"""The check that the hardware computes what the emulator does."""

from __future__ import annotations

import re
import tempfile
from functools import partial
from pathlib import Path

import onnx

import onnxweave
from benchmarks.gpu_checks.compare import close, identical
from benchmarks.gpu_checks.outcome import Finding, Outcome, Parts
from benchmarks.gpu_checks.samples import sample_feeds, sample_models
from benchmarks.gpu_checks.target import Target
from onnxweave.options import STRATEGIES
from onnxweave.runtime.format import DOMAIN, unpack_code
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import device_session

TYPICAL_ROWS = 128
ROWS = (TYPICAL_ROWS, 1, 37)

_INEXACT = re.compile(r"\.approx\b|\bdiv\.full\b")


def parts(target: Target) -> Parts:
    return {
        f"{sample.graph.name}, {strategy}": partial(compare_model, target, sample, strategy)
        for strategy in STRATEGIES
        for sample in sample_models()
    }


def compare_model(target: Target, sample: onnx.ModelProto, strategy: str) -> Outcome:
    """Fuses `sample`, and runs the result through the library on both."""
    subject = f"{sample.graph.name}, {strategy}"
    with tempfile.TemporaryDirectory() as folder:
        original, fused = Path(folder, "original.onnx"), Path(folder, "fused.onnx")
        onnx.save(sample, original)
        try:
            report = onnxweave.optimize(
                original,
                fused,
                dims={"rows": TYPICAL_ROWS},
                arch=target.gpu.arch,
                strategy=strategy,
                tune_seconds=0,
                tuning_db=Path(folder, "empty"),
            )
        except onnxweave.Error as error:
            return Outcome([Finding(subject, False, str(error))])
        model = onnx.load(fused)
    if not report["groups"]:
        return Outcome([Finding(subject, False, f"nothing was fused: {report['skipped']}")])

    options = ort.SessionOptions()
    options.log_severity_level = 3  # Quiet about the copies, which are the point here.
    stored = model.SerializeToString()
    on_target = device_session(stored, "gpu" if target.is_hardware else "emulator", options)
    emulated = device_session(stored, "emulator")
    compare = close if _INEXACT.search(_ptx_of(model)) else identical
    findings = []
    for rows in ROWS:
        feeds = sample_feeds(model, rows)
        results = on_target.run(None, feeds), emulated.run(None, feeds)
        findings.append(compare(f"{subject}, {rows} rows", *results))
    return Outcome(findings)


def _ptx_of(model: onnx.ModelProto) -> str:
    names = {node.input[0] for node in model.graph.node if node.domain == DOMAIN}
    codes = [onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.name in names]
    return "".join(unpack_code(code.tobytes()).ptx for code in codes)
