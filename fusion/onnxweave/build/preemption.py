"""Which launches of a model get a preemptible form, and from what size on a run takes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from onnxweave import sizes
from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import launch_time
from onnxweave.cost.work import Work
from onnxweave.sizes import Size
from onnxweave.weaver import Fused, Member
from onnxweave.weaver.fusion import prepare_all
from onnxweave.weaver.machines import machine_for
from onnxweave.weaver.pace import pace
from onnxweave.weaver.persistent import persistent

LONG_NS = 200_000  # A shorter kernel ends soon enough by itself, and the extra launches would show.
MOST_ROUNDS = 16
_MOST_TASKS = 2**30  # So that no launch can carry the state past 32 bits.
_PLENTY = 2**40  # Of bytes or operations, beside which nothing else in a launch counts.


@dataclass(frozen=True)
class Form:
    fused: Fused
    check_every: int  # At the typical sizes, as is the next.
    from_blocks: int
    rounds: Size
    finishing_blocks: Size


def preemptible_form(
    plain: Fused, works: Sequence[Work], typical: Callable[[Size], int], arch: str | None
) -> Form | None:
    """None for a launch that can never be long, or whose blocks cannot be persistent."""
    entry, machine = f"{plain.entry}_preemptible", machine_for(arch)
    member = Member(plain.ptx, plain.entry, plain.grid, plain.block, plain.shared_bytes)
    (part,) = prepare_all([member], entry)
    estimate, tasks = pace(part, machine), part.blocks
    resident, total_ns = estimate.resident, sum(_busy_ns(work, machine.gpu) for work in works)
    length = sizes.maximum(  # In units of `LONG_NS`: a run may have many blocks, or long ones.
        tasks // _shortest(resident, estimate.block_ns),
        sizes.less(resident, tasks) * (total_ns // LONG_NS),
    )
    is_long = sizes.less(0, length) * sizes.less(tasks, _MOST_TASKS)
    if is_long == 0:
        return None
    fitting = sizes.ceil_div(estimate.batch_ns * tasks, sizes.maximum(total_ns, 1) * resident)
    batch = sizes.minimum(estimate.check_every, sizes.maximum(fitting, 1))
    made = persistent(part, sizes.symbol("resident"), batch, entry, machine)
    if made.obstacle:
        return None
    # A round that finds nothing left still costs a launch, so each must be worth twice the least.
    rounds = is_long * sizes.minimum(sizes.maximum(length // 2, 1), MOST_ROUNDS)
    block_ns = max(estimate.block_ns, typical(total_ns) / max(typical(tasks), 1))
    from_blocks = _shortest(resident, block_ns)
    return Form(made.fused, typical(batch), from_blocks, rounds, sizes.ceil_div(tasks, batch))


def _shortest(resident: int, block_ns: float) -> int:
    """In blocks. Those of a single wave have all started before any could leave."""
    return max(math.ceil(LONG_NS / block_ns), resident + 1)


def _busy_ns(work: Work, gpu: Target) -> Size:
    """On a full GPU. A run cannot evaluate the model of time, so it gets that model's rates."""
    idle = Work(work.unit, 1024 * gpu.multiprocessors, 1024, 0, 0, 0)

    def alone(amount: Size, busy: Work) -> Size:
        return amount // max(round(_PLENTY / launch_time([busy], gpu).microseconds / 1000), 1)

    memory = sizes.maximum(
        alone(work.bytes, replace(idle, bytes=_PLENTY)),
        alone(work.traffic, replace(idle, traffic=_PLENTY)),
    )
    return sizes.maximum(memory, alone(gpu.issued(work), replace(idle, operations=_PLENTY)))
