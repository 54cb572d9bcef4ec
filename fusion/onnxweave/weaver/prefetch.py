"""Weaves into a kernel a prefetch, into L2, of buffers that it does not read itself."""

from __future__ import annotations

from collections.abc import Sequence

from onnxweave import sizes
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.weaver.fusion import fuse
from onnxweave.weaver.members import Fused, Member

_LINE_BYTES = 128

# PTX does not say how much of a line one prefetch brings, so each sector of 32 bytes gets its own.
_SOURCE = """
__device__ __forceinline__ void fetch(const char* buffer, unsigned size, unsigned share) {
  const unsigned start = blockIdx.x * share, end = min(start + share, size);
#pragma unroll 1
  for (unsigned at = start + 32 * threadIdx.x; at < end; at += 32 * blockDim.x) {
    asm volatile("prefetch.global.L2 [%%0];" ::"l"(__cvta_generic_to_global(buffer + at)));
  }
}
extern "C" __global__ void __maxnreg__(32) prefetch(%s) { %s }
"""


def with_prefetch(
    host: Member, buffers: int, blocks: int, entry: str, arch: str | None, is_limited: bool = False
) -> Fused:
    """`blocks` more blocks do it. Being the last to start, they queue behind the host's loads.

    After the host's arguments, it takes each buffer's address and `prefetch_arguments`. If it
    `is_limited`, the address of an int32 and a limit follow, and it prefetches only below that.
    """
    parameters = [f"const char* p{n}, unsigned size{n}, unsigned share{n}" for n in range(buffers)]
    lines = [f"fetch(p{n}, size{n}, share{n});" for n in range(buffers)]
    if is_limited:
        parameters.append("const int* length, int limit")
        lines.insert(0, "if (*length >= limit) return;")
    ptx = compile_ptx(_SOURCE % (", ".join(parameters), " ".join(lines)))
    member = Member(ptx, "prefetch", (blocks, 1, 1), (sizes.product(host.block), 1, 1))
    return fuse([host, member], "partition", entry, arch)


def prefetch_arguments(size: int, blocks: int) -> Sequence[int]:
    """Of 32 bits, for the first `size` bytes of a buffer."""
    return size, -(-size // (blocks * _LINE_BYTES)) * _LINE_BYTES
