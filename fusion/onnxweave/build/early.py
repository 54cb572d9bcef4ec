"""A call whose kernels may start before the previous one has ended, and a way to test that."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis.weights import is_weight
from onnxweave.build.compiled import BuiltCall
from onnxweave.build.kernels import assembled
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.cuda.targets import PTX_ARCHITECTURE, capability
from onnxweave.runtime.plan import Branch, Invoke, Launch, Pointer, Scalar, Step, Tensor
from onnxweave.sizes import Size
from onnxweave.weaver.early import FIRST_TARGET, Buffers, with_early_start

_WRITER = "onnxweave_late_writer"
_WRITER_THREADS = 256
_WRITER_SOURCE = """
using u64 = unsigned long long;
__device__ __forceinline__ void flip(char* buffer, u64 size) {
  for (u64 at = threadIdx.x; at < size / 16; at += blockDim.x) {
    uint4 word = reinterpret_cast<uint4*>(buffer)[at];
    reinterpret_cast<uint4*>(buffer)[at] = {~word.x, ~word.y, ~word.z, ~word.w};
  }
  if (threadIdx.x < size %% 16) buffer[size / 16 * 16 + threadIdx.x] ^= 255;
}
extern "C" __global__ void %(entry)s(%(parameters)s) {
  %(flips)s
  __threadfence();
  __syncthreads();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  __nanosleep(200000);
#endif
  %(flips)s
}
"""

_with_early_start = functools.lru_cache(64)(
    lambda ptx, entries: with_early_start(ptx, dict(entries))
)


def starts_early(call: BuiltCall) -> bool:
    return bool(call.code.early_ptx)


def started_early(call: BuiltCall) -> BuiltCall:
    """In each branch that has only kernels of ours. Preemptible forms stay as they are."""
    own = [b for b in call.plan.branches if not any(isinstance(s, Invoke) for s in b.steps)]
    launches = list(replace(call.plan, branches=tuple(own)).launches())
    if not launches:
        return call
    entries = {launch.entry: _buffers(launch, call) for launch in launches}
    early_ptx = _with_early_start(call.code.ptx, tuple(entries.items()))
    code = assembled(replace(call.code, early_ptx=early_ptx), [c.arch for c in call.code.cubins])
    plan = call.plan.with_variants(
        lambda variants: tuple(replace(v, starts_early=v.entry in entries) for v in variants)
    )
    return replace(call, code=code, plan=plan)


def after_late_writer(call: BuiltCall) -> BuiltCall:
    """With the worst previous launch before each of its early ones. The results must be the same.

    That launch inverts every buffer but the weights, lets the next one start, and restores them a
    while later. So a kernel that waits too late reads or leaves wrong numbers on a GPU, and is
    reported for a race in the emulator.
    """
    plan = call.plan
    common = {
        **{Pointer("input", n): _bytes(t) for n, t in enumerate(plan.inputs)},
        **{Pointer("output", n): _bytes(t) for n, t in enumerate(plan.outputs)},
        **({Pointer("counter", 0): 4 * plan.counters} if plan.counters else {}),
    }
    common = {pointer: size for pointer, size in common.items() if not _is_steady(pointer, call)}
    count = len(common) + max(len(branch.scratch_bytes) for branch in plan.branches)

    def steps(branch: Branch) -> Iterator[Step]:
        scratch = ((Pointer("scratch", n), size) for n, size in enumerate(branch.scratch_bytes))
        unused = [(Pointer("output", 0), 0)] * count
        buffers = [*common.items(), *scratch, *unused][:count]
        arguments = tuple(a for pointer, size in buffers for a in (pointer, Scalar(size, 64)))
        for step in branch.steps:
            if not isinstance(step, Invoke) and any(launch.starts_early for launch in step):
                yield (Launch(_WRITER, (1, 1, 1), (_WRITER_THREADS, 1, 1), arguments),)
            yield step

    code = replace(
        call.code,
        ptx=call.code.ptx + _writer(count, PTX_ARCHITECTURE),
        early_ptx=call.code.early_ptx + _writer(count, f"sm_{FIRST_TARGET}"),
    )
    later = [cubin.arch for cubin in code.cubins if capability(cubin.arch) >= FIRST_TARGET]
    branches = tuple(replace(branch, steps=tuple(steps(branch))) for branch in plan.branches)
    return replace(call, code=assembled(code, later), plan=replace(plan, branches=branches))


def _is_steady(pointer: Pointer, call: BuiltCall) -> bool:
    return pointer.kind == "input" and is_weight(call.inputs[pointer.index])


def _buffers(launch: Launch, call: BuiltCall) -> Buffers:
    pointers = {n: a for n, a in enumerate(launch.arguments) if isinstance(a, Pointer)}
    return Buffers(tuple(pointers), tuple(n for n, p in pointers.items() if _is_steady(p, call)))


def _bytes(tensor: Tensor) -> Size:
    bits = ir.DataType(tensor.element_type).bitwidth
    return sizes.ceil_div(sizes.product(tensor.shape) * bits, 8)


def _writer(buffers: int, arch: str) -> str:
    """Its PTX, without a module's header."""
    source = _WRITER_SOURCE % {
        "entry": _WRITER,
        "parameters": ", ".join(f"char* p{n}, u64 size{n}" for n in range(buffers)),
        "flips": " ".join(f"flip(p{n}, size{n});" for n in range(buffers)),
    }
    ptx = compile_ptx(source, arch)
    return ptx[ptx.index("\n.visible .entry") :]
