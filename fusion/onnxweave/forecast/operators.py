"""What ORT's CUDA provider launches for one node. The tests hold this to the launch counter."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping

import onnx_ir as ir

from onnxweave.analysis.case import Case
from onnxweave.analysis.dependences import has_body
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.placement import is_left_to_cpu
from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import Time
from onnxweave.cost.libraries import stream_time
from onnxweave.forecast import attention, products, rows
from onnxweave.forecast.operation import UNKNOWN, VIEWS, Operation, operation_of
from onnxweave.forecast.step import Step
from onnxweave.kernels.instructions import instructions
from onnxweave.kernels.operators import channels_last

_Rule = Callable[[Operation, Target], list[Time]]

_BUS_BYTES = 31_500  # In a microsecond: PCIe 4.0 with 16 lanes.
# What a rule raises for shapes that were guessed, or that ORT would refuse.
_MISFITS = (ArithmeticError, IndexError, ValueError)


def node_steps(node: ir.Node, facts: Facts, case: Case, target: Target) -> list[Step]:
    """None for views, constants and arithmetic on shapes, nor for a node that holds bodies."""
    op = operation_of(node, facts)
    if is_free(node, op, facts):
        return []
    times, on_cpu = operation_times(op.at(case.size), target), runs_on_cpu(op)
    return [Step((node.name or node.op_type,), node.op_type, time, on_cpu) for time in times]


def is_free(node: ir.Node, op: Operation, facts: Facts) -> bool:
    """A view costs a copy if it is an output."""
    result = node.outputs[0]
    if result in facts.constant or result in facts.on_host or has_body(node):
        return True
    return is_view(op) and not result.is_graph_output()


def is_view(op: Operation) -> bool:
    return op.name in VIEWS or (op.name == "Cast" and op.x.dtype == op.y.dtype != UNKNOWN.dtype)


def runs_on_cpu(op: Operation) -> bool:
    return is_left_to_cpu(op.name, op.opset, op.x.dtype)


@functools.lru_cache(1 << 14)
def operation_times(op: Operation, target: Target) -> tuple[Time, ...]:
    """Of each launch, for sizes that are numbers."""
    if not any(tensor.count for tensor in op.outputs if tensor):
        return ()
    if runs_on_cpu(op):
        return (_round_trip_to_cpu(op, target),)
    if UNKNOWN not in (*op.inputs[:2], op.y) and op.x.count:
        with contextlib.suppress(*_MISFITS):
            return tuple(_RULES.get(op.name, _stream)(op, target))
    return tuple(_stream(op, target))


def multiplied(op: Operation) -> int:
    """The operations of its matrix products."""
    rule = products.RULES.get(op.name) or attention.RULES.get(op.name)
    with contextlib.suppress(*_MISFITS):
        return rule.product(op).operations if rule else 0
    return 0


def _round_trip_to_cpu(op: Operation, target: Target) -> Time:
    """Only the two copies: nothing is known of the CPU."""
    bus = (op.x.bytes + op.written) / _BUS_BYTES
    return Time(2 * stream_time(0, target).microseconds + bus, 0, "latency")


def _stream(op: Operation, target: Target) -> list[Time]:
    each = instructions(f"{_FUNCTIONS[op.name]}(x)") if op.name in _FUNCTIONS else 0
    return [stream_time(op.moved, target, instructions=each * op.y.count)]


def _after_small_kernel(op: Operation, target: Target) -> list[Time]:
    return [stream_time(0, target), *_stream(op, target)]


def _scatter(op: Operation, target: Target) -> list[Time]:
    return [stream_time(2 * op.written, target), stream_time(op.read(1) + 2 * op.read(2), target)]


def _variadic(op: Operation, target: Target) -> list[Time]:
    """Operands that broadcast are taken two at a time."""
    is_uniform = len(set(op.inputs)) == 1
    pairs = range(1, 1 if is_uniform else len(op.inputs))
    return [stream_time(op.read(n) + 2 * op.written, target) for n in pairs] or _stream(op, target)


def _expand(op: Operation, target: Target) -> list[Time]:
    """With nothing to expand, ORT copies the input and then runs its kernel all the same."""
    return _stream(op, target) * (1 + (op.x.shape == op.y.shape))


def _between_transposes(op: Operation, target: Target) -> list[Time]:
    """A node of ours that has its channels last, and that no kernel of ours takes."""
    before, after = (stream_time(2 * bytes, target) for bytes in (op.x.bytes, op.written))
    return [before, *_stream(op, target), after]


def _embedding(op: Operation, target: Target) -> list[Time]:
    """The lengths come from the mask, or are cleared."""
    return (_after_small_kernel if any(op.outputs[1:2]) else _stream)(op, target)


# Those whose arithmetic can outlast their bytes, with what our own kernels call for them.
_FUNCTIONS = {
    **{name: name.lower() for name in ("Cos", "Erf", "Log", "Sigmoid", "Sin", "Tanh")},
    # ORT calls the library's erf or tanh, where our exact GELU has a shorter formula.
    **dict.fromkeys(
        ["Gelu", *(f"com.microsoft.{kind}Gelu" for kind in ("", "Bias", "Fast"))], "tanh_gelu"
    ),
    **dict.fromkeys(["com.microsoft.QuickGelu", "com.microsoft.SwiGLU"], "sigmoid"),
}
_RULES: Mapping[str, _Rule] = {
    **{name: rule.times for name, rule in attention.RULES.items()},
    **{name: rule.times for name, rule in products.RULES.items()},
    **rows.RULES,
    **dict.fromkeys(["GatherND", "Resize", "Upsample"], _after_small_kernel),  # For the indices.
    **dict.fromkeys(["Scatter", "ScatterElements", "ScatterND"], _scatter),
    **dict.fromkeys(["Max", "Min", "Sum"], _variadic),
    **{f"{channels_last.DOMAIN}.{name}": _between_transposes for name in channels_last.OPERATORS},
    "Expand": _expand,
    "com.microsoft.EmbedLayerNormalization": _embedding,
}
