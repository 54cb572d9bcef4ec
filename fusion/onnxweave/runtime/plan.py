"""What a fused operator does when it runs, as sizes over the shapes of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from onnxweave.cost.work import Work
from onnxweave.sizes import Expr, Size

Attribute: TypeAlias = int | float | str | tuple[int, ...] | tuple[float, ...]


@dataclass(frozen=True)
class Tensor:
    element_type: int  # ONNX's number for it.
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class Check:
    """The run fails with `message`, before anything is launched, if `condition` is 0."""

    condition: Size
    message: str
    origin: tuple[str | Size, ...] = ()  # Text and sizes: what node it is for, and with what.


@dataclass(frozen=True)
class Pointer:
    """The device address of a buffer. Scratch is counted within its branch.

    A counter is a 32-bit word that is 0 when a kernel starts, and that the kernel must leave at 0.
    The later counters follow it in memory.
    """

    kind: Literal["input", "output", "scratch", "counter"]
    index: int


@dataclass(frozen=True)
class Scalar:
    """The low `bits` of `value`, as a kernel argument."""

    value: Size
    bits: Literal[32, 64]


@dataclass(frozen=True)
class Preemptible:
    """What a session with a priority launches instead, unless `rounds` is 0.

    The kernel takes `arguments`, then the state and the flag. After `rounds` launches that the flag
    can cut short, one of `finishing_blocks` blocks without a flag does what is left.
    """

    entry: str
    arguments: tuple[Pointer | Scalar, ...]
    rounds: Size
    finishing_blocks: Size


@dataclass(frozen=True)
class Launch:
    """One kernel launch. A grid without blocks launches nothing.

    It applies if `condition` is not 0, every buffer that it takes is at a multiple of `alignment`,
    the GPU has `shared_bytes` for a block, and `needs_tf32` and `capability` are met.
    """

    entry: str
    grid: tuple[Size, Size, Size]
    block: tuple[Size, Size, Size]
    arguments: tuple[Pointer | Scalar, ...]
    shared_bytes: Size = 0
    condition: Size = 1
    alignment: int = 1
    preemptible: Preemptible | None = None
    work: tuple[Work, ...] = ()  # Of each member. This and `strategy` serve only for estimates.
    strategy: str = "partition"
    needs_tf32: bool = False  # Whether the session's `use_tf32` must be on.
    capability: int = 0  # The oldest target whose code has this kernel: 90 for sm_90.
    # Whether it may start before the previous kernel ends. Its code for sm_90 and later must then
    # execute `griddepcontrol.wait` before it writes, or reads anything but an initializer.
    starts_early: bool = False


@dataclass(frozen=True)
class Operand:
    """A buffer seen with this type and shape."""

    buffer: Pointer
    tensor: Tensor


@dataclass(frozen=True)
class HostOperand:
    """An int32 or int64 tensor of these values, for an operator that reads it on the CPU."""

    values: tuple[Size, ...]
    tensor: Tensor


@dataclass(frozen=True)
class Invoke:
    """One of ORT's own operators. It is skipped if all of its outputs are empty."""

    op_type: str
    domain: str
    version: int  # The model's opset for `domain`.
    attributes: Mapping[str, Attribute]
    inputs: tuple[Operand | HostOperand | None, ...]
    outputs: tuple[Operand | None, ...]  # Only the last ones can be omitted.


Step: TypeAlias = tuple[Launch, ...] | Invoke  # A kernel's variants, best first, or an operator.


@dataclass(frozen=True)
class Branch:
    """One way to compute a call. Each kernel step runs the first of its variants that applies."""

    condition: Size
    steps: tuple[Step, ...]
    scratch_bytes: tuple[Size, ...] = ()


@dataclass(frozen=True)
class LaunchPlan:
    """A run takes the first branch whose condition is not 0 and whose steps can all run.

    An input dimension that is a lone symbol defines that symbol where it first appears, and so does
    each entry of `dims`, which name the elements of the `dims` tensor. Every other input dimension,
    and each input's rank and type, is checked against the tensor that arrives.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    branches: tuple[Branch, ...]
    checks: tuple[Check, ...] = ()
    dims: tuple[Expr, ...] = ()
    counters: int = 0

    def launches(self) -> Iterator[Launch]:
        """Every variant of every branch, in order."""
        for branch in self.branches:
            for step in branch.steps:
                if not isinstance(step, Invoke):
                    yield from step

    @property
    def has_tf32(self) -> bool:
        return any(launch.needs_tf32 for launch in self.launches())

    def without_tf32(self) -> LaunchPlan:
        """What is left for a session whose `use_tf32` is off."""
        plan = self.with_variants(lambda every: tuple(v for v in every if not v.needs_tf32))
        return replace(plan, branches=tuple(b for b in plan.branches if all(b.steps)))

    def with_variants(
        self, change: Callable[[tuple[Launch, ...]], tuple[Launch, ...]]
    ) -> LaunchPlan:
        """With `change` applied to each kernel step."""
        branches = tuple(
            replace(b, steps=tuple(s if isinstance(s, Invoke) else change(s) for s in b.steps))
            for b in self.branches
        )
        return replace(self, branches=branches)
