"""A planned call and its kernels, as the launch plan that the runtime follows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxweave import sizes
from onnxweave.build.kernels import Kernels, Woven
from onnxweave.build.origins import check_origin
from onnxweave.cuda.targets import TENSOR_ARCHITECTURE, capability
from onnxweave.kernels.dtypes import item_bytes
from onnxweave.kernels.lower import scratch_bytes
from onnxweave.planner import calls
from onnxweave.planner.calls import Call, Delegated
from onnxweave.planner.regions import Site
from onnxweave.runtime.plan import (
    Branch,
    Check,
    HostOperand,
    Invoke,
    Launch,
    LaunchPlan,
    Operand,
    Pointer,
    Preemptible,
    Scalar,
    Tensor,
)
from onnxweave.sizes import Expr, Size


def launch_plan(call: Call, kernels: Sequence[Kernels]) -> LaunchPlan:
    """`kernels` are those of `call.sites`."""
    upcoming = iter(kernels)
    variants = (woven.variant for site in kernels for launch in site for woven in launch)
    return LaunchPlan(
        inputs=tuple(_tensor(call, value) for value in call.inputs),
        outputs=tuple(_tensor(call, value) for value in call.outputs),
        branches=tuple(_BranchWriter(call, branch).write(upcoming) for branch in call.branches),
        checks=tuple(Check(c, it.message, check_origin(it)) for c, it in call.checks.items()),
        counters=max((sum(s.counters for s in v.sources) for v in variants), default=0),
    )


@functools.lru_cache(256)
def _binding(symbols: tuple[tuple[Expr, Size], ...]) -> Callable[[Size], Size]:
    """A model's layers bind the same sizes in the same way."""
    return functools.lru_cache(4096)(sizes.substitution(dict(symbols)))


def _tensor(call: Call, value: ir.Value) -> Tensor:
    return Tensor(call.types[value].dtype, call.types[value].shape)


class _BranchWriter:
    """What passes from one step to another lies in scratch."""

    def __init__(self, call: Call, branch: calls.Branch) -> None:
        self._call, self._branch, self._scratch = call, branch, list[Size]()
        self._buffers = {
            **{value: Pointer("input", n) for n, value in enumerate(call.inputs)},
            **{branch.views.get(v, v): Pointer("output", n) for n, v in enumerate(call.outputs)},
        }

    def write(self, kernels: Iterator[Kernels]) -> Branch:
        steps: list[tuple[Launch, ...] | Invoke] = []
        for step in self._branch.steps:
            steps += (
                self._launches(step, next(kernels))
                if isinstance(step, Site)
                else [self._invoke(step)]
            )
        return Branch(self._call.bind(self._branch.condition), tuple(steps), tuple(self._scratch))

    def _buffer(self, value: ir.Value) -> Pointer:
        if (owner := self._branch.views.get(value, value)) not in self._buffers:
            kind = self._call.types[owner]
            self._buffers[owner] = self._new_scratch(kind.count * item_bytes(kind.dtype))
        return self._buffers[owner]

    def _new_scratch(self, size: Size) -> Pointer:
        self._scratch.append(size)
        return Pointer("scratch", len(self._scratch) - 1)

    def _invoke(self, step: Delegated) -> Invoke:
        inputs, outputs = (
            tuple(Operand(self._buffer(v), _tensor(self._call, v)) if v else None for v in values)
            for values in (step.inputs, step.outputs)
        )
        on_host = {
            place: HostOperand((self._call.bind(length),), Tensor(ir.DataType.INT32, ()))
            for place, length in step.lengths.items()
        }
        given = tuple(on_host.get(place, operand) for place, operand in enumerate(inputs))
        version = self._call.opsets.get(step.domain, 1)
        return Invoke(step.op_type, step.domain, version, step.attributes, given, outputs)

    def _launches(self, site: Site, kernels: Kernels) -> list[tuple[Launch, ...] | Invoke]:
        bound = _binding(tuple((own, self._call.bind(size)) for own, size in site.sizes.items()))
        region = site.region
        values = (*enumerate(site.inputs), *zip(region.outputs, site.outputs, strict=True))
        pointers = {tensor: self._buffer(value) for tensor, value in values}
        for tensor, size in enumerate(scratch_bytes(region), len(region.tensors)):
            pointers[tensor] = self._new_scratch(bound(size))

        def own_scratch(variants: Sequence[Woven]) -> dict[int, Pointer]:
            """For each member that needs any, enough for all its variants."""
            needs: dict[int, Size] = {}
            for number, source in (s for one in variants for s in enumerate(one.variant.sources)):
                if source.scratch_bytes != 0:
                    needs[number] = sizes.maximum(needs.get(number, 0), source.scratch_bytes)
            return {number: self._new_scratch(bound(size)) for number, size in needs.items()}

        def launch(kernel: Woven, scratch: Mapping[int, Pointer]) -> Launch:
            fused, variant, arguments = kernel.fused, kernel.variant, list[Pointer | Scalar]()
            counters = 0
            for number, source in enumerate(variant.sources):
                arguments += (pointers[tensor] for tensor in source.tensors)
                arguments += [Pointer("counter", counters)] if source.counters else []
                arguments += [scratch[number]] if source.scratch_bytes != 0 else []
                counters += source.counters
                arguments += (Scalar(bound(v), 64 if b == 64 else 32) for v, b in source.scalars)
            arguments += (Scalar(bound(value), 32) for value in fused.extra_arguments)
            preemptible = None
            if form := kernel.preemptible:
                extras = (Scalar(bound(value), 32) for value in form.fused.extra_arguments)
                counts = bound(form.rounds), bound(form.finishing_blocks)
                preemptible = Preemptible(form.fused.entry, (*arguments, *extras), *counts)
            gx, gy, gz, bx, by, bz = map(bound, (*fused.grid, *fused.block))
            return Launch(
                entry=fused.entry,
                grid=(gx, gy, gz),
                block=(bx, by, bz),
                arguments=tuple(arguments),
                shared_bytes=bound(fused.shared_bytes),
                condition=bound(variant.condition),
                alignment=variant.alignment,
                preemptible=preemptible,
                work=tuple(source.work.map_sizes(bound) for source in variant.sources),
                strategy=fused.strategy,
                needs_tf32=variant.needs_tf32,
                # A T4 would only imitate it, far more slowly than it multiplies in fp32.
                capability=capability(TENSOR_ARCHITECTURE) if variant.needs_tf32 else 0,
            )

        return [
            tuple(launch(form, scratch) for kernel in variants for form in kernel.forms())
            for variants, scratch in zip(kernels, map(own_scratch, kernels), strict=True)
        ]
