"""A loop nest to the CUDA C++ of its kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.resources import files

from onnxweave.cost.work import Work
from onnxweave.cuda.targets import PTX_ARCHITECTURE, TENSOR_ARCHITECTURE
from onnxweave.kernels.dtypes import memory_type
from onnxweave.kernels.emit import Emitter
from onnxweave.kernels.loops import Nest
from onnxweave.kernels.matrix.attention import schedule_attention
from onnxweave.kernels.matrix.gemm import schedule_product
from onnxweave.kernels.matrix.nests import AttentionNest, MatrixNest, ProductNest
from onnxweave.kernels.matrix.scheduled import ROOMY, Scheduled
from onnxweave.kernels.pointwise import schedule_pointwise
from onnxweave.kernels.rows import schedule_rows
from onnxweave.kernels.writer import Writer
from onnxweave.sizes import Size

ENTRY = "kernel"


@dataclass(frozen=True)
class Style:
    """What a kernel may assume."""

    index_bits: int
    alignment: int  # Of every tensor's address.
    may_bound: bool = False  # That rows are not much longer than typical.
    may_be_thin: bool = False  # That a matrix with few rows at the typical sizes always has few.
    may_be_small: bool = False  # That a product has too few results for large tiles.


@dataclass(frozen=True)
class Source:
    """A kernel that takes the addresses of `tensors`, then `scalars` of the given widths."""

    text: str
    blocks: Size
    tensors: tuple[int, ...]
    scalars: tuple[tuple[Size, int], ...]
    condition: Size
    arch: str  # The oldest that it can be compiled for.
    threads: int
    work: Work
    counters: int = 0  # If it uses any of the plan's, it takes their address after the tensors.
    scratch_bytes: Size = 0  # If it has memory of its own, it takes that address next.
    shared_bytes: int = 0  # Dynamic ones.
    tight: Source | None = None  # The same text, for a GPU that has fewer.

    def map_sizes(self, change: Callable[[Size], Size]) -> Source:
        return replace(
            self,
            blocks=change(self.blocks),
            scalars=tuple((change(value), bits) for value, bits in self.scalars),
            work=self.work.map_sizes(change),
            scratch_bytes=change(self.scratch_bytes),
            tight=self.tight and self.tight.map_sizes(change),
        )


def generate(nest: Nest | MatrixNest, style: Style, at_typical: Callable[[Size], int]) -> Source:
    writer = Writer(style.index_bits)
    emitter = Emitter(writer, style.alignment)
    if isinstance(nest, ProductNest):
        kernel = schedule_product(nest, emitter, at_typical, style.may_be_thin, style.may_be_small)
    elif isinstance(nest, AttentionNest):
        kernel = schedule_attention(
            nest, emitter, at_typical, style.may_be_thin, style.may_be_small
        )
    elif nest.column:
        kernel = Scheduled("", *schedule_rows(nest, emitter, at_typical, style.may_bound))
    else:
        kernel = Scheduled("", schedule_pointwise(nest, emitter))
    work, threads = kernel.work, at_typical(kernel.work.threads)
    parameters = [
        *(f"const {memory_type(t)}* __restrict__ t{n}" for n, t in emitter.loaded.items()),
        *(f"{memory_type(t)}* __restrict__ t{n}" for n, t in emitter.stored.items()),
        *(["u32* counters", "float* scratch"] if kernel.counters else []),
        *(f"u{bits} {name}" for (_, bits), name in writer.parameters.items()),
    ]
    bounds = f"block_threads, {kernel.least_resident}" if kernel.least_resident else "block_threads"
    header = f'extern "C" __global__ void __launch_bounds__({bounds}) {ENTRY}('
    lines = [
        prelude(kernel.header, writer.index_type, threads),
        header + ", ".join(parameters) + ") {",
        *writer.lines,
        "}\n",
    ]
    tensors = (*emitter.loaded, *emitter.stored)
    arch = TENSOR_ARCHITECTURE if kernel.uses_mma else PTX_ARCHITECTURE
    text, memory = "\n".join(lines), (kernel.counters, kernel.scratch_bytes)

    def form(work: Work, is_roomy: int) -> Source:
        scalars = tuple((is_roomy if v == ROOMY else v, bits) for v, bits in writer.parameters)
        dynamic = at_typical(work.shared_bytes) if kernel.tight else 0
        launch = kernel.condition, arch, threads, work
        return Source(text, work.blocks, tensors, scalars, *launch, *memory, dynamic)

    return replace(form(work, 1), tight=form(kernel.tight, 0) if kernel.tight else None)


@functools.cache
def prelude(matrix_headers: str, index_type: str, threads: int) -> str:
    folder = files(__package__)
    texts = [
        f"constexpr int block_threads = {threads};",
        (folder / "prelude.cuh").read_text(),
    ]
    if matrix_headers:
        names = "operands.cuh", "mma.cuh", "split.cuh", *matrix_headers.split()
        texts += [
            f"using Index = {index_type};",
            *((folder / "matrix" / n).read_text() for n in names),
        ]
    return "\n".join(texts)
