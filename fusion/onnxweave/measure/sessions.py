"""Experiments that time models in ONNX Runtime with their tensors on the GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from onnxweave.cuda.libraries import load_libraries
from onnxweave.cuda.stream import Array
from onnxweave.measure.inputs import rotation
from onnxweave.measure.timing import Timing, in_turn
from onnxweave.measure.timing_setup import TimingSetup
from onnxweave.model.precision import uses_types
from onnxweave.model.protos import all_nodes
from onnxweave.runtime.library import library_path
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CUDA_PROVIDER, provider_obstacle

TENSORRT_PROVIDER = "TensorrtExecutionProvider"

_MOST_SECONDS = 10  # For the rounds of one experiment, unless that would leave too few.
_LEAST_ROUNDS = 20
_RUNS_TO_CAPTURE = 3


@dataclass(frozen=True)
class Mode:
    provider: str = CUDA_PROVIDER
    cuda_graph: bool = False
    tf32: bool = True  # As in ORT by default.


@dataclass(frozen=True)
class Entrant:
    model: Path
    runs_our_kernels: bool
    shares: Mapping[str, str] = field(default_factory=dict)  # The input with an output's buffer.


def obstacle_to(setup: TimingSetup, provider: str) -> str:
    return provider_obstacle(provider)


def model_times(
    setup: TimingSetup, inputs: Path, entrants: Sequence[Entrant], mode: Mode, rounds: int
) -> list[Timing | str]:
    """For each, the time of one inference, or why it has none."""
    load_libraries()
    sets = rotation(inputs, setup.most_repeats)
    timers: dict[int, Callable[[], float]] = {}
    results: dict[int, Timing | str] = {}
    for number, entrant in enumerate(entrants):
        try:
            session = _open(entrant, mode)
            timers[number] = _timer(setup, session, sets, entrant.shares, mode.cuda_graph)
        except Exception as error:  # ORT's errors share no narrower base.
            results[number] = str(error).strip() or repr(error)
    each_round = sum(timer() for timer in timers.values()) / 1e6
    rounds = min(rounds, max(int(_MOST_SECONDS / max(each_round, 1e-6)), _LEAST_ROUNDS))
    warm_up = max(setup.warm_up, rounds // 10)
    results.update(zip(timers, in_turn(list(timers.values()), warm_up, rounds), strict=True))
    return [results[number] for number in range(len(entrants))]


def _open(entrant: Entrant, mode: Mode) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if entrant.runs_our_kernels:
        options.register_custom_ops_library(str(library_path()))
    cuda = {"use_tf32": str(int(mode.tf32))}
    if mode.provider == TENSORRT_PROVIDER:  # What it cannot take goes to the CUDA provider.
        chain = [(mode.provider, tensorrt_options(entrant.model, mode))]
    else:
        chain, cuda["enable_cuda_graph"] = [], str(int(mode.cuda_graph))
    chain.append((CUDA_PROVIDER, cuda))
    session = ort.InferenceSession(str(entrant.model), options, chain, enable_fallback=False)
    if session.get_providers()[0] != mode.provider:
        raise RuntimeError(f"{mode.provider} did not load")
    return session


def tensorrt_options(path: Path, mode: Mode) -> dict[str, str]:
    """TensorRT uses a precision only if it is allowed to, even one that the model is written in."""
    model = onnx.load(path, load_external_data=False)
    precisions = {
        "trt_fp16_enable": uses_types(model, [onnx.TensorProto.FLOAT16]),
        "trt_bf16_enable": uses_types(model, [onnx.TensorProto.BFLOAT16]),
        "trt_int8_enable": any(node.op_type == "DequantizeLinear" for node in all_nodes(model)),
    }
    wanted = {name: "True" for name, is_used in precisions.items() if is_used}
    return {"trt_cuda_graph_enable": str(mode.cuda_graph), **wanted}


def _timer(
    setup: TimingSetup,
    session: ort.InferenceSession,
    sets: Sequence[Mapping[str, Array]],
    shares: Mapping[str, str],
    is_graph: bool,
) -> Callable[[], float]:
    """Inputs change in place between runs, because a graph holds their addresses."""
    binding = session.io_binding()
    on_gpu = {name: _on_gpu(array) for name, array in sets[0].items()}
    for name, value in on_gpu.items():
        binding.bind_ortvalue_input(name, value)
    outputs = [output.name for output in session.get_outputs()]

    def bind_outputs() -> None:
        binding.clear_binding_outputs()
        for name in outputs:
            if name in shares:
                binding.bind_ortvalue_output(name, on_gpu[shares[name]])
            else:
                binding.bind_output(name, "cuda")

    def run() -> None:
        session.run_with_iobinding(binding)

    bind_outputs()
    for _ in range(_RUNS_TO_CAPTURE if is_graph else 1):
        run()
    if not is_graph:
        bind_outputs()
    timed, upcoming = setup.stopwatch(run), itertools.cycle(sets)

    def timer() -> float:
        for name, array in next(upcoming).items():
            if array.size and array.dtype in (np.float32, np.float16):
                on_gpu[name].update_inplace(array)
        binding.synchronize_inputs()
        if not is_graph:  # The shape of an output may depend on values.
            bind_outputs()
        return timed()

    return timer


def _on_gpu(array: Array) -> ort.OrtValue:
    if array.dtype.name != "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy(array, "cuda")
    kind = onnx.TensorProto.BFLOAT16
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, kind, "cuda")
    bits = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), kind)
    value.update_inplace(bits)
    return value
