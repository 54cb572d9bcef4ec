"""What the library asks of the driver on ORT's CUDA provider, from the stand-ins' log."""

import numpy as np

import onnxweave
from benchmarks.launch_count.calls import take_calls
from onnxweave.runtime.ort import ort
from tests.preemption.models import feeds


def calls_of_a_run(model, rows, graph=False, **priority):
    """Those of the driver API, in the run that is captured if there is a graph."""
    session = onnxweave.session(
        model, "cuda", provider_options={"enable_cuda_graph": str(int(graph))}, **priority
    )
    created = [call for call in take_calls() if call.function == "cuStreamCreateWithPriority"]
    binding, given = session.io_binding(), feeds(rows)
    for (name, array), output in zip(given.items(), "ab", strict=True):
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array, "cuda"))
        result = ort.OrtValue.ortvalue_from_numpy(np.zeros_like(array), "cuda")
        binding.bind_ortvalue_output(output, result)
    if not graph:
        session.run_with_iobinding(binding)
    take_calls()
    session.run_with_iobinding(binding)
    calls = [call for call in take_calls() if call.during_capture == graph]
    if graph:
        assert not [
            c for c in calls if c.kind in ("allocations", "synchronisations", "module_loads")
        ]
    ours = [call for call in calls if not call.function.startswith("cuda")]
    assert all(call.on_captured_stream == graph for call in ours)
    urgency = {call.stream: call.detail for call in created}
    return [call.function for call in ours], {urgency.get(call.stream) for call in ours}


def loads_of_a_first_run(model):
    """How many modules are loaded when a session opens, and in its first run."""
    session = onnxweave.session(model, "cuda", priority=1)
    at_opening = take_calls()
    session.run(None, feeds(1))
    return [sum(c.kind == "module_loads" for c in calls) for calls in (at_opening, take_calls())]
