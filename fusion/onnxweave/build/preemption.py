"""Which launches of a model get a preemptible form, and from what size on a run takes it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxweave import sizes
from onnxweave.kernels.dtypes import HALVES
from onnxweave.kernels.operators.products import Product
from onnxweave.kernels.region import Region
from onnxweave.sizes import Size
from onnxweave.weaver import Fused, Member
from onnxweave.weaver.fusion import prepare_all
from onnxweave.weaver.machines import Machine, machine_for
from onnxweave.weaver.pace import pace
from onnxweave.weaver.persistent import persistent

# About 0.2 ms. A shorter kernel ends soon enough by itself, and the extra launches would show.
LONG_CYCLES = 300_000
MOST_ROUNDS = 16
_MOST_TASKS = 2**30  # So that no launch can carry the state past 32 bits.
_PRODUCTS_PER_CYCLE = 128  # On one SM, as is the next.
_TENSOR_PRODUCTS_PER_CYCLE = 1024


@dataclass(frozen=True)
class Form:
    fused: Fused
    check_every: int  # At the typical sizes, as is the next.
    from_blocks: int
    rounds: Size
    finishing_blocks: Size


def preemptible_form(plain: Fused, region: Region, is_first: bool, arch: str | None) -> Form | None:
    """None for a launch that can never be long, or whose blocks cannot be persistent."""
    entry, machine = f"{plain.entry}_preemptible", machine_for(arch)
    member = Member(plain.ptx, plain.entry, plain.grid, plain.block, plain.shared_bytes)
    (part,) = prepare_all([member], entry)
    tasks = part.blocks
    has_loops = is_first or any(each.rows for each in region.parts)
    estimate, loops = pace(part, machine), _loop_cycles(region, machine) if has_loops else 0
    resident = estimate.resident
    length = sizes.maximum(  # In units of `LONG_CYCLES`: a run may have many blocks, or long ones.
        tasks // _shortest(resident, estimate.block_cycles),
        sizes.less(resident, tasks) * (loops // LONG_CYCLES),
    )
    is_long = sizes.less(0, length) * sizes.less(tasks, _MOST_TASKS)
    if is_long == 0:
        return None
    batch: Size = estimate.check_every
    if loops != 0:
        fitting = sizes.ceil_div(estimate.batch_cycles * tasks, sizes.maximum(loops, 1) * resident)
        batch = sizes.minimum(batch, sizes.maximum(fitting, 1))
    made = persistent(part, sizes.symbol("resident"), batch, entry, machine)
    if made.obstacle:
        return None
    # A round that finds nothing left still costs a launch, so each must be worth twice the least.
    rounds = is_long * sizes.minimum(sizes.maximum(length // 2, 1), MOST_ROUNDS)
    typical = region.at_typical
    block_cycles = max(estimate.block_cycles, typical(loops) / max(typical(tasks), 1))
    from_blocks = _shortest(resident, block_cycles)
    return Form(made.fused, typical(batch), from_blocks, rounds, sizes.ceil_div(tasks, batch))


def _shortest(resident: int, block_cycles: float) -> int:
    """In blocks. Those of a single wave have all started before any could leave."""
    return max(math.ceil(LONG_CYCLES / block_cycles), resident + 1)


def _loop_cycles(region: Region, machine: Machine) -> Size:
    """The least time of rows and products, which their PTX does not show."""
    if not (region.has_products or any(part.rows for part in region.parts)):
        return 0
    tables = {step.inputs[0] for step in region.steps if step.operator.name.startswith("Gather")}
    moved = [region.tensors[n] for n in {*range(region.input_count), *region.outputs} - tables]
    traffic = sum(sizes.product(tensor.shape) * int(tensor.dtype.itemsize) for tensor in moved)
    arithmetic: Size = 0
    for operator in (step.operator for step in region.steps):
        if isinstance(operator, Product):
            size = operator.problem
            is_fast = region.target.tf32 or (region.target.has_mma and operator.dtype in HALVES)
            rate = machine.sms * (_TENSOR_PRODUCTS_PER_CYCLE if is_fast else _PRODUCTS_PER_CYCLE)
            arithmetic += size.batch * size.rows * size.columns * size.depth // rate
    return sizes.maximum(traffic // machine.bytes_per_cycle, arithmetic)
