"""The launches of a fused call: the branch and the variants of its plan that the sizes take."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import Time
from onnxweave.cost.prefetch import prefetched_bytes, time_in_turn
from onnxweave.cost.work import Unit, Work
from onnxweave.cuda.targets import capability
from onnxweave.forecast.needs import Needs
from onnxweave.forecast.operation import Operation, Tensor, settings
from onnxweave.forecast.operators import operation_times
from onnxweave.forecast.step import FUSED, Step
from onnxweave.runtime import plan as plans
from onnxweave.runtime.plan import Invoke, Launch, LaunchPlan
from onnxweave.sizes import Size

Evaluate = Callable[[Size], int]


def plan_steps(
    name: str,
    plan: LaunchPlan,
    evaluate: Evaluate,
    target: Target,
    body: Callable[[], Needs] | None = None,
    arrived: int = 0,
) -> list[Step]:
    """`body` tells what the call's function needs, for launches that were stored without work.

    The launch before the call has prefetched `arrived` bytes of its weights.
    """
    steps: list[Step] = []
    for step in steps_taken(plan, evaluate, target):
        if isinstance(step, Invoke):
            steps += (Step((name,), step.op_type, t) for t in invoke_times(step, evaluate, target))
        elif math.prod(map(evaluate, step.grid)):
            members = [work.map_sizes(evaluate) for work in step.work]
            if not members:  # A second launch only adds up the parts of the first.
                needs = body() if body and not steps else _streaming(plan.outputs, evaluate)
                members = [_guessed_work(step, needs, plan, evaluate)]
            time = time_in_turn(members, target, step.strategy, 0 if steps else arrived)
            blocks = sum(evaluate(work.blocks) for work in members if not work.is_prefetch)
            steps.append(Step((name,), FUSED, time, False, prefetched_bytes(members), blocks))
    return steps


def invoke_times(step: Invoke, evaluate: Evaluate, target: Target) -> list[Time]:
    inputs, outputs = (
        tuple(_operand(operand, evaluate) if operand else None for operand in operands)
        for operands in (step.inputs, step.outputs)
    )
    name = f"{step.domain}.{step.op_type}" if step.domain else step.op_type
    op = Operation(name, step.version, settings(step.attributes.items()), inputs, outputs)
    return list(operation_times(op, target))


def steps_taken(plan: LaunchPlan, evaluate: Evaluate, target: Target) -> list[Launch | Invoke]:
    """With no branch to take, the run fails before it launches."""

    def applies(launch: Launch) -> bool:
        """ORT's buffers are aligned."""
        is_there = launch.capability <= capability(target.arch)
        is_there &= target.use_tf32 or not launch.needs_tf32
        fits = evaluate(launch.shared_bytes) <= target.chip.block_shared_bytes
        return is_there and fits and evaluate(launch.condition) != 0

    for branch in (branch for branch in plan.branches if evaluate(branch.condition)):
        chosen = [
            step if isinstance(step, Invoke) else next(filter(applies, step), None)
            for step in branch.steps
        ]
        if all(chosen):
            return [step for step in chosen if step]
    return []


def _tensor(tensor: plans.Tensor, evaluate: Evaluate) -> Tensor:
    return Tensor(ir.DataType(tensor.element_type), tensor.shape).at(evaluate)


def _operand(operand: plans.Operand | plans.HostOperand, evaluate: Evaluate) -> Tensor:
    length = evaluate(operand.values[0]) if isinstance(operand, plans.HostOperand) else None
    return _tensor(operand.tensor, evaluate)._replace(length=length)


def _streaming(outputs: Sequence[plans.Tensor], evaluate: Evaluate) -> Needs:
    return Needs(2 * sum(_tensor(output, evaluate).bytes for output in outputs), 0, Counter())


def _guessed_work(launch: Launch, needs: Needs, plan: LaunchPlan, evaluate: Evaluate) -> Work:
    """For format 1. A product is taken to be tiled in squares, and TF32 not to be asked for."""
    blocks, threads = (math.prod(map(evaluate, sizes)) for sizes in (launch.grid, launch.block))
    operations, results = needs.operations.total(), [_tensor(t, evaluate) for t in plan.outputs]
    side = math.sqrt(max(sum(result.count for result in results) / blocks, 1))
    unit = next((unit for unit in needs.operations if unit != Unit.TF32), Unit.FP32)
    traffic = results[0].bytes_of(int(operations / side))
    shared, trips = evaluate(launch.shared_bytes), 1 + bool(operations)
    work = unit, blocks, threads, needs.moved, operations, trips, traffic
    return Work(*work, shared_bytes=shared, weights=needs.weights)
