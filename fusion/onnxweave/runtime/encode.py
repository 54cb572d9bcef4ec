"""A launch plan as the integers that the C library reads.

docs/reference/format.md has the layout.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial, reduce
from typing import TypeVar

from onnxweave import sizes
from onnxweave.cost.work import Work
from onnxweave.errors import Error
from onnxweave.runtime.operators import completed, type_constraints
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
from onnxweave.sizes import Atom, Monomial, Size

# Stored in fused models by position: add only at the end.
OPCODES = (
    "constant",
    "add",
    "multiply",
    "div",
    "mod",
    "min",
    "max",
    "equal",
    "less",
    "broadcast",
    "ceil_log2",
    "reciprocal32",
    "reciprocal64",
)
BUFFER, SCALAR32, SCALAR64, COUNTER = range(4)  # A kernel's arguments.
KERNEL, OPERATOR = range(2)  # Steps.
OMITTED, ON_DEVICE, ON_HOST = range(3)  # An operator's operands.
INT, INTS, FLOAT, FLOATS, STRING = range(1, 6)  # Attributes, as in ORT's `OrtOpAttrType`.
NEEDS_TF32, STARTS_EARLY = 1, 2  # A launch's flags.

_OVERFLOWED = -(2**127)

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class EncodedPlan:
    words: list[int]
    strings: str  # Kernel names and messages, a line each.
    origins: list[str]  # For each check, with the number of a value in braces for each size.


def encode_plan(plan: LaunchPlan) -> EncodedPlan:
    return _Encoder(plan).encode()


def one_line(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class _Program:
    """Straight-line instructions that compute sizes from those that arrive, each only once."""

    def __init__(self, arriving: Sequence[Size]) -> None:
        self._size_count = len(arriving)
        self._instructions: dict[tuple[int, int, int], int] = {}
        self._atoms: dict[Atom, int] = {}
        for value, size in enumerate(arriving):
            if (atom := sizes.as_atom(size)) and atom.op == "symbol":
                self._atoms.setdefault(atom, value)

    def words(self) -> list[int]:
        return [self._size_count, *_listed(list(self._instructions), list)]

    def value(self, size: Size) -> int:
        """The number of the value that holds `size`."""
        if isinstance(size, int):
            return self._constant(size)
        return self._fold("add", [self._term(*term) for term in size.terms])

    def _term(self, monomial: Monomial, coefficient: int) -> int:
        factors = [self._atom(atom) for atom in monomial]
        if coefficient != 1 or not factors:
            factors.append(self._constant(coefficient))
        return self._fold("multiply", factors)

    def _atom(self, atom: Atom) -> int:
        if atom not in self._atoms:
            if atom.op == "symbol":
                raise Error(f"a launch plan uses the size {atom}, which none of its inputs defines")
            operands = [self.value(argument) for argument in atom.args]
            self._atoms[atom] = self._fold(
                atom.op, operands * 2 if len(operands) == 1 else operands
            )
        return self._atoms[atom]

    def _constant(self, number: int) -> int:
        high, low = divmod(number if abs(number) < 2**127 else _OVERFLOWED, 2**64)
        return self._emit("constant", low - 2**64 if low >= 2**63 else low, high)

    def _fold(self, operation: str, operands: Sequence[int]) -> int:
        return reduce(partial(self._emit, operation), operands)

    def _emit(self, operation: str, a: int, b: int) -> int:
        number = self._size_count + len(self._instructions)
        return self._instructions.setdefault((OPCODES.index(operation), a, b), number)


class _Encoder:
    """Asks for values in the order that a run does, so that a run can stop computing early."""

    def __init__(self, plan: LaunchPlan) -> None:
        self._plan = plan
        self._program = _Program([*plan.dims, *(n for t in plan.inputs for n in t.shape)])
        self._strings: dict[str, int] = {}
        self._buffers: dict[tuple[str, int], int] = {}  # Of the branch that is being encoded.

    def encode(self) -> EncodedPlan:
        plan = self._plan
        words = [
            *_listed(plan.dims, self._size),
            *_listed(plan.inputs, self._tensor),
            *_listed(plan.checks, self._check),
            *_listed(plan.outputs, self._tensor),
            plan.counters,
            *_listed(plan.branches, self._branch),
        ]
        notes = [word for launch in plan.launches() for word in self._note(launch)]
        strings = "".join(f"{text}\n" for text in self._strings)
        origins = ["".join(map(self._origin_part, check.origin)) for check in plan.checks]
        return EncodedPlan([*self._program.words(), *words, len(notes), *notes], strings, origins)

    def _size(self, size: Size) -> list[int]:
        return [self._program.value(size)]

    def _string(self, text: str) -> int:
        return self._strings.setdefault(one_line(text), len(self._strings))

    def _origin_part(self, part: str | Size) -> str:
        if isinstance(part, str):
            return one_line(part).replace("{", r"\x7b")
        return str(part) if isinstance(part, int) else f"{{{self._program.value(part)}}}"

    def _tensor(self, tensor: Tensor) -> list[int]:
        return [int(tensor.element_type), *_listed(tensor.shape, self._size)]

    def _check(self, check: Check) -> list[int]:
        return [self._program.value(check.condition), self._string(check.message)]

    def _branch(self, branch: Branch) -> list[int]:
        plan = self._plan
        counts = {"input": plan.inputs, "output": plan.outputs, "scratch": branch.scratch_bytes}
        buffers = [(kind, index) for kind, items in counts.items() for index in range(len(items))]
        self._buffers = {buffer: number for number, buffer in enumerate(buffers)}
        return [
            self._program.value(branch.condition),
            *_listed(branch.scratch_bytes, self._size),
            *_listed(branch.steps, self._step),
        ]

    def _step(self, step: Step) -> list[int]:
        if isinstance(step, Invoke):
            return [OPERATOR, *self._invoke(completed(step))]
        return [KERNEL, *_listed(step, self._launch)]

    def _launch(self, launch: Launch) -> list[int]:
        return [
            self._string(launch.entry),
            self._program.value(launch.condition),
            launch.alignment,
            *map(self._program.value, (*launch.grid, *launch.block, launch.shared_bytes)),
            *_listed(launch.arguments, self._argument),
            launch.capability,
            NEEDS_TF32 * launch.needs_tf32 + STARTS_EARLY * launch.starts_early,
            *_listed([launch.preemptible] if launch.preemptible else [], self._preemptible),
        ]

    def _preemptible(self, form: Preemptible) -> list[int]:
        return [
            self._string(form.entry),
            *map(self._program.value, (form.rounds, form.finishing_blocks)),
            *_listed(form.arguments, self._argument),
        ]

    def _argument(self, argument: Pointer | Scalar) -> list[int]:
        if isinstance(argument, Scalar):
            return [SCALAR64 if argument.bits == 64 else SCALAR32, *self._size(argument.value)]
        if argument.kind == "counter":
            return [COUNTER, argument.index]
        return [BUFFER, self._buffers[argument.kind, argument.index]]

    def _invoke(self, step: Invoke) -> list[int]:
        return [
            self._string(step.op_type),
            self._string(step.domain),
            step.version,
            *_listed(type_constraints(step), lambda pair: [self._string(pair[0]), pair[1]]),
            *_listed(sorted(step.attributes.items()), lambda item: self._attribute(*item)),
            *_listed(step.inputs, self._operand),
            *_listed(step.outputs, self._operand),
        ]

    def _attribute(self, name: str, value: Attribute) -> list[int]:
        if isinstance(value, str):
            return [self._string(name), STRING, self._string(value)]
        items = value if isinstance(value, tuple) else (value,)
        if any(isinstance(item, float) for item in items):
            kind = FLOATS if isinstance(value, tuple) else FLOAT
            words = [int.from_bytes(struct.pack("<f", item), "little") for item in items]
        else:
            kind, words = INTS if isinstance(value, tuple) else INT, list(map(int, items))
        return [self._string(name), kind, len(words), *words]

    def _operand(self, operand: Operand | HostOperand | None) -> list[int]:
        if operand is None:
            return [OMITTED]
        tensor = self._tensor(operand.tensor)
        if isinstance(operand, HostOperand):
            return [ON_HOST, *tensor, *_listed(operand.values, self._size)]
        return [ON_DEVICE, *tensor, self._buffers[operand.buffer.kind, operand.buffer.index]]

    def _note(self, launch: Launch) -> list[int]:
        return [self._string(launch.strategy), *_listed(launch.work, self._work)]

    def _work(self, work: Work) -> list[int]:
        amounts = [getattr(work, field.name) for field in fields(work)[1:]]
        return [int(work.unit), *_listed(amounts, self._size)]


def _listed(items: Sequence[_Item], encode: Callable[[_Item], list[int]]) -> list[int]:
    return [len(items), *(word for item in items for word in encode(item))]
