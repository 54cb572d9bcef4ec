"""How a stored launch plan shows that a layer has reached the kernel that it was chosen for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.gpu_checks.stored import Stored, StoredCall
from onnxweave.cost.gpus import Target
from onnxweave.cost.work import Unit
from onnxweave.runtime.plan import Launch, Pointer
from onnxweave.sizes import Evaluator

_SIZE = Evaluator({})


@dataclass(frozen=True)
class Feature:
    name: str
    shows: Callable[[StoredCall, Launch], bool]

    def is_in(self, stored: Stored, target: Target) -> bool:
        return any(self.shows(*taken) for taken in stored.launches(target))


def _is_split(_: StoredCall, launch: Launch) -> bool:
    return any(isinstance(each, Pointer) and each.kind == "counter" for each in launch.arguments)


def _is_lighter(call: StoredCall, launch: Launch) -> bool:
    """Than the variant for large sizes, which follows it."""
    first, *others = call.plan.launches()
    registers = [_SIZE(each.work[0].registers) for each in (first, *others[:1])]
    return launch is first and registers[0] < registers[-1]


def a_kernel_for(operator: str) -> Feature:
    return Feature(f"a kernel for {operator}", lambda call, _: operator in call.operators)


def one_launch_of(*operators: str) -> Feature:
    def shows(call: StoredCall, _: Launch) -> bool:
        return len(call.plan.branches[0].steps) == 1 and set(call.operators) >= set(operators)

    return Feature(f"one launch of {' and '.join(operators)}", shows)


def fewer_operations_than(count: float) -> Feature:
    def shows(_: StoredCall, launch: Launch) -> bool:
        return 0 < sum(_SIZE(work.operations) for work in launch.work) < count

    return Feature("a kernel that skips hidden tiles", shows)


SPLIT = Feature("a depth split in one launch", _is_split)
ROOMY = Feature("tiles of over 48 KB", lambda _, launch: _SIZE(launch.shared_bytes) > 48 << 10)
SMALL = Feature("the variant for small sizes", _is_lighter)
TF32 = Feature("TF32", lambda _, launch: launch.needs_tf32 and launch.work[0].unit == Unit.TF32)
