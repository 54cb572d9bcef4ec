"""What the schedules of the matrix kernels have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxweave import sizes
from onnxweave.cost.work import Work
from onnxweave.kernels.accesses import bytes_read, bytes_written, round_trips
from onnxweave.kernels.matrix.lambdas import Lambdas
from onnxweave.kernels.matrix.nests import ProductNest
from onnxweave.kernels.matrix.split import Split
from onnxweave.kernels.matrix.tiles import SHARED_BYTES
from onnxweave.kernels.matrix.work import Code
from onnxweave.kernels.writer import Writer
from onnxweave.sizes import Size

# A kernel's argument: 1 if it has all the shared memory that it asks for, and 0 in its tight form.
ROOMY = sizes.symbol("roomy")


@dataclass(frozen=True)
class Scheduled:
    """A kernel whose body has been written. It is right if `condition` holds."""

    header: str  # Or several, with spaces between them.
    work: Work
    condition: Size = 1
    uses_mma: bool = False  # Or cp.async.
    least_resident: int = 0  # Blocks that must fit a multiprocessor, which bounds the registers.
    counters: int = 0  # With any, its code also has `counters` and `scratch`.
    scratch_bytes: Size = 0
    tight: Work | None = None  # With at most `SHARED_BYTES`, if `work` has more.


def code_of(nest: ProductNest, lambdas: Lambdas, at_typical: Callable[[Size], int]) -> Code:
    """With the instructions of the lambdas that have been written so far."""
    results = [store.value for store in nest.stores]
    moved = bytes_read([nest.left, *nest.rights, *results]) + bytes_written(nest.stores)
    count = sizes.product(axis.extent for axis in nest.axes)
    return Code(
        moved,
        bytes_read([nest.weights, *nest.rights[1:]]) if nest.weights else 0,
        left=lambdas.instructions.get("load_left", 0),
        right=lambdas.instructions.get("load_right", 0),
        finish=lambdas.instructions.get("finish", 0),
        is_async=all(lambdas.copies) and nest.target.has_mma,
        lead_trips=round_trips(results),
        has_residual=at_typical(bytes_read(results)) >= at_typical(count),
    )


def batch_index(writer: Writer, batch: Size, count: Size) -> Size:
    return 0 if count == 1 else writer.index(writer.size(batch), count)


def declare_arena(writer: Writer, size: int) -> str:
    """Shared memory named `arena`. Returns the condition that it has that size."""
    if size <= SHARED_BYTES:
        writer.line(f"__shared__ __align__(128) char arena[{size}];")
        return "true"
    writer.line("extern __shared__ __align__(128) char arena[];")
    return writer.host_value(ROOMY, 32)


def place_stretch(writer: Writer, split: Split, depth: Size) -> tuple[Size, str]:
    """The number of this block's tile, and the part of the depth that it sums."""
    block = writer.index("blockIdx.x", split.blocks)
    if split.parts == 1:
        return block, f"Whole{{{writer.size(depth)}}}"
    tile, part = (writer.size(n) for n in (block // split.parts, block % split.parts))
    length, parts = writer.size(split.length), writer.size(split.parts)
    end = f"min(({part} + 1) * {length}, {writer.size(depth)})"
    fields = f"{part} * {length}, {end}, u32({part}), u32({parts}), scratch, counters + {tile}"
    return writer.index(tile, split.tiles), f"Stretch{{{fields}}}"
