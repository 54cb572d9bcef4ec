"""A group as one launch for each operator, with cuBLAS for its products.

It stands in for ORT's own kernels where ORT has no CUDA provider.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx_ir as ir

from onnxweave.build.compiled import BuiltCall, typical_call
from onnxweave.cuda.blas import Gemm
from onnxweave.cuda.stream import Array
from onnxweave.errors import Unsupported
from onnxweave.kernels.operators.base import Kind
from onnxweave.measure.programs import Buffer, Program, ProgramWriter
from onnxweave.planner.groups import Group
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.regions import Site, lift


def unfused_program(
    site: Site, inputs: Mapping[str, Array], facts: KernelFacts, arch: str
) -> Program:
    writer = ProgramWriter(inputs)
    for node in site.group.nodes:
        if facts.operators[node].kind is Kind.MATRIX:
            _multiply(node, writer, facts)
        elif node in site.group.launching:
            alone = typical_call(site_of_one(node, facts), facts, {}, "auto", arch)
            for value in alone.inputs[len(alone.sites[0].inputs) :]:  # Only their shapes are read.
                shape_only = Buffer("", _shape(value, facts), facts.types[value].dtype.numpy())
                writer.tensors.setdefault(_name(value), shape_only)
            write_call(alone, writer)
        else:
            write_view(node, writer, facts)
    return writer.finish(list(map(_name, site.outputs)))


def site_of_one(node: ir.Node, facts: KernelFacts) -> Site:
    outputs = tuple(value for value in node.outputs if value.uses() or value.is_graph_output())
    return lift(Group((node,), outputs, (node,), (0,)), facts.among(frozenset()))


def write_call(call: BuiltCall, writer: ProgramWriter) -> None:
    inputs, outputs = (list(map(_name, values)) for values in (call.inputs, call.outputs))
    writer.call(call.plan, call.code.image, inputs, outputs)


def write_view(node: ir.Node, writer: ProgramWriter, facts: KernelFacts) -> None:
    writer.view(_name(node.inputs[0]), _name(node.outputs[0]), _shape(node.outputs[0], facts))


def _multiply(node: ir.Node, writer: ProgramWriter, facts: KernelFacts) -> None:
    """As ORT calls cuBLAS, with its default of TF32."""
    attributes = node.attributes
    if node.op_type not in ("MatMul", "Gemm", "FusedMatMul") or any(node.inputs[2:]):
        raise Unsupported(f"one call of cuBLAS cannot stand in for its {node.op_type}")
    a, b = (writer.tensors[_name(value)] for value in node.inputs[:2])
    flips = [bool(attributes.get_int(f"trans{side}")) for side in "AB"]
    stacks = math.prod(a.shape[:-2]), math.prod(b.shape[:-2])
    if (
        min(len(a.shape), len(b.shape)) < 2
        or any(attributes.get_int(f"transBatch{side}") for side in "AB")
        or (1 not in stacks and a.shape[:-2] != b.shape[:-2])
    ):
        raise Unsupported(f"one call of cuBLAS cannot stand in for the broadcast in {node.name}")
    m, k = a.shape[-2:][:: -1 if flips[0] else 1]
    n, batch = b.shape[-2 if flips[1] else -1], max(stacks)
    if stacks[1] == 1 and not flips[0]:
        m, batch = m * batch, 1
    gemm = Gemm(
        *(a.dtype.name, m, n, k, batch),
        a_is_transposed=flips[0],
        b_is_transposed=flips[1],
        a_is_shared=stacks[0] == 1,
        b_is_shared=stacks[1] == 1,
        alpha=attributes.get_float("alpha", 1.0) or 0.0,
        tf32=True,
    )
    result = node.outputs[0]
    names = _name(node.inputs[0]), _name(node.inputs[1]), _name(result)
    writer.multiply(gemm, *names, _shape(result, facts))


def _name(value: ir.Value | None) -> str:
    assert value is not None
    return str(value.name)


def _shape(value: ir.Value, facts: KernelFacts) -> tuple[int, ...]:
    return tuple(map(facts.at_typical, facts.types[value].shape))
