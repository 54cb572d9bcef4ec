"""The checks, the most valuable first: correctness, then the times that users ask about."""

from benchmarks.gpu_checks import (
    agreement,
    bandwidth,
    decode,
    gpu_tests,
    layers,
    matrix,
    preemption,
    speed,
    time_model,
    whole_model,
)
from benchmarks.gpu_checks.outcome import Check
from benchmarks.pairs import on_gpu

CHECKS = (
    Check("tests", gpu_tests.parts, share=10, patience_seconds=120),
    Check("agreement", agreement.parts, share=10),
    Check("layers", layers.parts, share=15),
    Check("decode", decode.parts, share=10, patience_seconds=300),
    Check("whole-model", whole_model.parts, share=10, patience_seconds=240),
    Check("time-model", time_model.parts, share=10, conclude=time_model.conclusions),
    Check("matrix", matrix.of_models, share=5, summarise=matrix.means),
    Check("speed", speed.parts, share=5),
    Check("bandwidth", bandwidth.parts, share=5),
    Check("preemption", preemption.parts, share=5),
    Check("pairs-small", on_gpu.small_parts, share=5),
    Check("matrix-waves", matrix.of_waves, share=5, summarise=matrix.means),
    Check("pairs-large", on_gpu.large_parts, share=5),
)
