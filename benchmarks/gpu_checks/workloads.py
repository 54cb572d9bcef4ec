"""A model's one fused group as launches at fixed sizes, in each form that can be timed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from benchmarks.gpu_checks.device import Array, Call
from benchmarks.gpu_checks.samples import sample_feeds
from onnxweave.build import kernels as build
from onnxweave.kernel import Kernel
from onnxweave.kernels.generate import Source
from onnxweave.kernels.region import Part, Region, Step
from onnxweave.kernels.variants import Variant, variants
from onnxweave.model import protos
from onnxweave.options import STRATEGIES
from onnxweave.planner.groups import find_groups
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.regions import lift
from onnxweave.runtime.sessions import session
from onnxweave.sizes import Size
from onnxweave.verification.expansions import expand
from onnxweave.weaver import Fused, Member, fuse

UNFUSED = "unfused"  # A generated kernel for each operator.
MEMBERS = "members"  # A kernel for each independent chain of operators, not yet woven.


@dataclass(frozen=True)
class Workload:
    name: str
    outputs: list[Array]
    expected: list[Array]  # What ORT makes of the original on the CPU.
    forms: dict[str, Callable[[], list[Call]]]  # A strategy's may raise Unsupported.


def workload(model: onnx.ModelProto, rows: int) -> Workload:
    feeds = sample_feeds(model, rows)
    graph = ir.from_proto(model).graph
    # Planned at one row: the planner splits a large group, and the times show whether it should.
    (group,) = find_groups(graph, _facts(graph, sample_feeds(model, 1)), {}).groups
    site = lift(group, _facts(graph, feeds))
    region = site.region
    arrays = [feeds[str(value.name)] for value in site.inputs[: region.input_count]]
    arrays += [
        np.zeros([region.at_typical(size) for size in tensor.shape], tensor.dtype.numpy())
        for tensor in region.tensors[region.input_count :]
    ]
    forms: dict[str, Callable[[], list[Call]]] = {
        MEMBERS: partial(_members, region, arrays),
        UNFUSED: lambda: [call for step in region.steps for call in _alone(step, region, arrays)],
        **{strategy: partial(_fused, region, arrays, strategy) for strategy in STRATEGIES},
    }
    expand(reference := protos.copy(model))
    original = session(reference.SerializeToString(), "cpu")
    expected = original.run([value.name for value in site.outputs], feeds)
    outputs = [arrays[tensor] for tensor in region.outputs]
    return Workload(f"{graph.name}, {rows} rows", outputs, expected, forms)


def _facts(graph: ir.Graph, feeds: Mapping[str, Array]) -> KernelFacts:
    return KernelFacts.under(graph, {name: array.shape for name, array in feeds.items()}, None)


def _members(region: Region, arrays: Sequence[Array]) -> list[Call]:
    sources = _typical_variant(region).sources
    return [Call(_kernel(build.member(s), region), _arguments(s, region, arrays)) for s in sources]


def _alone(step: Step, region: Region, arrays: Sequence[Array]) -> list[Call]:
    read = [tensor for tensor in dict.fromkeys(step.inputs) if tensor is not None]
    used = [*read, *step.outputs]
    inputs = tuple(None if tensor is None else used.index(tensor) for tensor in step.inputs)
    outputs = tuple(range(len(read), len(used)))
    rows = [step.operator.rows_of(number, step.operator.rows) for number in range(len(outputs))]
    alone = replace(
        region,
        tensors=tuple(region.tensors[tensor] for tensor in used),
        input_count=len(read),
        steps=(replace(step, inputs=inputs, outputs=outputs),),
        parts=tuple(
            Part(tuple(t for t, own in zip(outputs, rows, strict=True) if own == along), along)
            for along in dict.fromkeys(rows)
        ),
    )
    return _members(alone, [arrays[tensor] for tensor in used])


def _fused(region: Region, arrays: Sequence[Array], strategy: str) -> list[Call]:
    sources = _typical_variant(region).sources
    fused = fuse(list(map(build.member, sources)), strategy)
    own = (argument for source in sources for argument in _arguments(source, region, arrays))
    extra = (_scalar(size, 32, region) for size in fused.extra_arguments)
    return [Call(_kernel(fused, region), (*own, *extra))]


def _typical_variant(region: Region) -> Variant:
    """The one that the runtime would choose."""
    return next(v for v in variants(region)[-1] if region.at_typical(v.condition))


def _kernel(launch: Member | Fused, region: Region) -> Kernel:
    gx, gy, gz, bx, by, bz = map(region.at_typical, (*launch.grid, *launch.block))
    shared_bytes = region.at_typical(launch.shared_bytes)
    return Kernel(launch.ptx, launch.entry, (gx, gy, gz), (bx, by, bz), shared_bytes)


def _arguments(
    source: Source, region: Region, arrays: Sequence[Array]
) -> tuple[Array | np.generic, ...]:
    scalars = (_scalar(size, bits, region) for size, bits in source.scalars)
    return (*(arrays[tensor] for tensor in source.tensors), *scalars)


def _scalar(size: Size, bits: int, region: Region) -> np.generic:
    return (np.uint64 if bits == 64 else np.uint32)(region.at_typical(size) % 2**bits)
