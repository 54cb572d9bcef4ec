"""What the schedules of the matrix kernels have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxweave import sizes
from onnxweave.cost.work import Work
from onnxweave.kernels.accesses import bytes_read, bytes_written, round_trips
from onnxweave.kernels.matrix.lambdas import Lambdas
from onnxweave.kernels.matrix.nests import ProductNest
from onnxweave.kernels.matrix.work import Code
from onnxweave.kernels.writer import Writer
from onnxweave.sizes import Size


@dataclass(frozen=True)
class Scheduled:
    """A kernel whose body has been written. It is right if `condition` holds."""

    header: str
    work: Work
    condition: Size = 1
    uses_mma: bool = False  # Or cp.async.
    least_resident: int = 0  # Blocks that must fit a multiprocessor, which bounds the registers.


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
