"""A stored call's launch plan, of any format, for inputs of given shapes."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, TypeVar

from onnxweave import sizes
from onnxweave.cost.work import Unit, Work
from onnxweave.errors import InvalidInput, Unsupported
from onnxweave.runtime import encode
from onnxweave.runtime.format import FORMAT_VERSION, plan_hash
from onnxweave.runtime.plan import (
    Attribute,
    Branch,
    Check,
    HostOperand,
    Invoke,
    Launch,
    LaunchPlan,
    Operand,
    Pointer,
    Preemptible,
    Scalar,
    Step,
    Tensor,
)

_OPERATIONS = {"add": operator.add, "multiply": operator.mul, **sizes.OPERATIONS}
_UNARY = ("ceil_log2", "reciprocal32", "reciprocal64")
_LIMIT = 2**127  # As in the library, where a value past it has overflowed.
_MOST_SIZES = 1 << 16
_DAMAGED = "the fused model is damaged: its plan is malformed"

_Item = TypeVar("_Item")


def decode_plan(
    attributes: Mapping[str, Any], shapes: Sequence[Sequence[int]], dims: Sequence[int] = ()
) -> LaunchPlan:
    """The plan with every size a number. `shapes` are those of the inputs after `code` and `dims`.

    A plan of format 1 has one branch, and its launches have no `work`.
    """
    try:
        version, words, text = (attributes[name] for name in ("format_version", "plan", "strings"))
        if version > FORMAT_VERSION:
            raise Unsupported(f"the fused model has format version {version}: upgrade onnxweave")
        strings = text.decode() if isinstance(text, bytes) else text
        if plan_hash(words, strings) != attributes["plan_hash"]:
            raise InvalidInput(_DAMAGED)
        arriving = [*dims, *(int(size) for shape in shapes for size in shape)]
        return _Decoder(version, words, strings).plan(arriving)
    except (LookupError, TypeError, ValueError, OverflowError, struct.error):
        raise InvalidInput(_DAMAGED) from None


def has_tf32(attributes: Mapping[str, Any]) -> bool:
    """Whether any of a stored call's kernels waits for a session with TF32."""
    with suppress(InvalidInput, LookupError, TypeError):  # A run says what is wrong.
        words = attributes["plan"]  # The first is the number of sizes that arrive.
        return decode_plan(attributes, [[1] * min(words[0], _MOST_SIZES)]).has_tf32
    return False


class _Decoder:
    def __init__(self, version: int, words: Sequence[int], strings: str) -> None:
        self._version, self._strings = version, strings.split("\n")
        self._words = list(words)[::-1]
        self._values: list[int] = []
        self._buffers: list[Pointer] = []

    def plan(self, arriving: Sequence[int]) -> LaunchPlan:
        if (count := self._word()) != len(arriving):
            raise InvalidInput(f"a fused call takes {count} sizes, and got {len(arriving)}")
        self._values += arriving
        self._list(lambda: self._values.append(self._instruction()))
        self._list(self._value)  # The sizes that `dims` must equal.
        inputs = self._list(self._tensor)
        checks = self._list(lambda: Check(self._value(), self._string()))
        outputs = self._list(self._tensor)
        self._buffers = [Pointer("input", n) for n in range(len(inputs))]
        self._buffers += [Pointer("output", n) for n in range(len(outputs))]
        if self._version == 1:
            return LaunchPlan(inputs, outputs, (self._only_branch(),), checks)
        counters = self._word()
        branches = self._list(lambda: self._branch(self._value()))
        self._word()  # The length of the notes.
        branches = tuple(replace(b, steps=tuple(map(self._noted, b.steps))) for b in branches)
        return LaunchPlan(inputs, outputs, branches, checks, counters=counters)

    def _word(self) -> int:
        return self._words.pop()

    def _list(self, read: Callable[[], _Item]) -> tuple[_Item, ...]:
        return tuple([read() for _ in range(self._word())])

    def _value(self) -> int:
        return self._values[self._word()]

    def _string(self) -> str:
        return self._strings[self._word()]

    def _instruction(self) -> int:
        name, a, b = encode.OPCODES[self._word()], self._word(), self._word()
        if name == "constant":
            return b * 2**64 + a % 2**64
        operands = [self._values[a]] if name in _UNARY else [self._values[a], self._values[b]]
        return max(-_LIMIT, min(int(_OPERATIONS[name](*operands)), _LIMIT))

    def _tensor(self) -> Tensor:
        return Tensor(self._word(), self._list(self._value))

    def _branch(self, condition: int) -> Branch:
        scratch = self._list(self._value)
        self._buffers = [buffer for buffer in self._buffers if buffer.kind != "scratch"]
        self._buffers += [Pointer("scratch", n) for n in range(len(scratch))]
        return Branch(condition, self._list(self._step), scratch)

    def _only_branch(self) -> Branch:
        """Format 1 lists the preemptible forms after the steps, if there are any."""
        branch = self._branch(1)
        steps = [list(step) for step in branch.steps if isinstance(step, tuple)]
        for _ in range(self._word() if self._words else 0):
            step, variant = steps[self._word()], self._word()
            step[variant] = replace(step[variant], preemptible=self._preemptible())
        return replace(branch, steps=tuple(map(tuple, steps)))

    def _step(self) -> Step:
        if self._version > 1 and self._word() == encode.OPERATOR:
            return self._invoke()
        return self._list(self._launch)

    def _launch(self) -> Launch:
        entry, condition, alignment = self._string(), self._value(), self._word()
        grid, block = ((self._value(), self._value(), self._value()) for _ in range(2))
        shared, arguments = self._value(), self._list(self._argument)
        launch = Launch(entry, grid, block, arguments, shared, condition, alignment)
        if self._version == 1:
            return launch
        capability, flags = self._word(), self._word()
        return replace(
            launch,
            capability=capability,
            needs_tf32=bool(flags & encode.NEEDS_TF32),
            starts_early=bool(flags & encode.STARTS_EARLY),
            preemptible=next(iter(self._list(self._preemptible)), None),
        )

    def _preemptible(self) -> Preemptible:
        entry, rounds, finishing_blocks = self._string(), self._value(), self._value()
        return Preemptible(entry, self._list(self._argument), rounds, finishing_blocks)

    def _argument(self) -> Pointer | Scalar:
        if (kind := self._word()) == encode.BUFFER:
            return self._buffers[self._word()]
        if kind == encode.COUNTER:
            return Pointer("counter", self._word())
        return Scalar(self._value(), 64 if kind == encode.SCALAR64 else 32)

    def _invoke(self) -> Invoke:
        op_type, domain, version = self._string(), self._string(), self._word()
        self._list(lambda: (self._string(), self._word()))  # The type constraints.
        attributes = dict(self._list(lambda: (self._string(), self._attribute())))
        inputs, outputs = self._list(self._operand), self._list(self._operand)
        made = tuple(operand for operand in outputs if isinstance(operand, Operand))
        return Invoke(op_type, domain, version, attributes, inputs, made)

    def _attribute(self) -> Attribute:
        if (kind := self._word()) == encode.STRING:
            return self._string()
        items: tuple[float, ...] = self._list(self._word)
        if kind in (encode.FLOAT, encode.FLOATS):
            items = struct.unpack(f"<{len(items)}f", struct.pack(f"<{len(items)}I", *items))
        return items[0] if kind in (encode.INT, encode.FLOAT) else items

    def _operand(self) -> Operand | HostOperand | None:
        if (kind := self._word()) == encode.OMITTED:
            return None
        tensor = self._tensor()
        if kind == encode.ON_HOST:
            return HostOperand(self._list(self._value), tensor)
        return Operand(self._buffers[self._word()], tensor)

    def _noted(self, step: Step) -> Step:
        if isinstance(step, Invoke):
            return step
        return tuple(replace(v, strategy=self._string(), work=self._list(self._work)) for v in step)

    def _work(self) -> Work:
        """A later release may store more fields than these."""
        return Work(Unit(self._word()), *self._list(self._value)[: len(fields(Work)) - 1])
