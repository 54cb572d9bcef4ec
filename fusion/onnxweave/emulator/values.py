"""Writes a function's LLVM IR as text, through typed values whose operators emit code.

Nothing here can make poison: arithmetic wraps, and a shift's amount is checked or clamped.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from onnxweave.emulator.abi import HELPER_PREFIX

FLOAT_BITS = {"half": 16, "float": 32, "double": 64}


class Value:
    """A typed LLVM value. Its operators emit code; a Python number takes the other side's type."""

    __slots__ = ("builder", "text", "type")

    def __init__(self, builder: Builder, type: str, text: str) -> None:
        self.builder, self.type, self.text = builder, type, text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def is_float(self) -> bool:
        return self.type in FLOAT_BITS

    @property
    def bits(self) -> int:
        return FLOAT_BITS.get(self.type) or int(self.type[1:])

    def like(self, other: Term) -> Value:
        return other if isinstance(other, Value) else self.builder.constant(self.type, other)

    def binary(self, operation: str, other: Term) -> Value:
        return self.builder.value(self.type, f"{operation} {self}, {self.like(other).text}")

    def __add__(self, other: Term) -> Value:
        return self.binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Term) -> Value:
        return self.binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Term) -> Value:
        return self.binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Term) -> Value:
        return self.binary("fdiv", other)

    def __and__(self, other: Term) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Term) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Term) -> Value:
        return self.binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return self.builder.value(self.type, f"fneg {self}") if self.is_float else ~self + 1

    def __lshift__(self, amount: Value | int) -> Value:
        return self._shift("shl", amount)

    def __rshift__(self, amount: Value | int) -> Value:
        return self._shift("lshr", amount)

    def signed_shift(self, amount: Value) -> Value:
        return self.binary("ashr", amount.intrinsic("umin", self.bits - 1).resize(self.bits))

    def _shift(self, operation: str, amount: Value | int) -> Value:
        if isinstance(amount, int):
            return self.binary(operation, amount) if amount < self.bits else self.like(0)
        shifted = self.binary(operation, amount.resize(self.bits) & self.bits - 1)
        return amount.compare("ult", self.bits).select(shifted, 0)

    def compare(self, relation: str, other: Term) -> Value:
        operation = "fcmp" if self.is_float else "icmp"
        return self.builder.value("i1", f"{operation} {relation} {self}, {self.like(other).text}")

    def is_nan(self) -> Value:
        return self.compare("uno", self)

    def select(self, chosen: Term, otherwise: Term) -> Value:
        """`chosen` where this condition holds. One of the two must be a `Value`."""
        typed = chosen if isinstance(chosen, Value) else otherwise
        assert isinstance(typed, Value)
        choice = f"select {self}, {typed.like(chosen)}, {typed.like(otherwise)}"
        return self.builder.value(typed.type, choice)

    def cast(self, operation: str, type: str) -> Value:
        if type == self.type:
            return self
        return self.builder.value(type, f"{operation} {self} to {type}")

    def resize(self, bits: int, signed: bool = False) -> Value:
        return self.cast("trunc" if bits < self.bits else "sext" if signed else "zext", f"i{bits}")

    def as_integer(self) -> Value:
        return self.cast("bitcast", f"i{self.bits}")

    def intrinsic(self, name: str, *others: Term) -> Value:
        suffix = f"f{self.bits}" if self.is_float else self.type
        return self.builder.call(self.type, f"llvm.{name}.{suffix}", self, *map(self.like, others))

    def split(self, count: int) -> list[Value]:
        """Equal parts, the least significant first."""
        bits = self.bits // count
        return [(self >> part * bits if part else self).resize(bits) for part in range(count)]

    def lane(self, index: int) -> Value:
        """An element of a vector of floats."""
        return self.builder.value("float", f"extractelement {self}, i32 {index}")

    def at(self, offset: Value | int) -> Value:
        index = offset if isinstance(offset, Value) else f"i64 {offset}"
        return self.builder.value("ptr", f"getelementptr i8, {self}, {index}") if offset else self

    def load(self, type: str) -> Value:
        return self.builder.value(type, f"load {type}, {self}, align 1")

    def store(self, value: Value) -> None:
        self.builder.emit(f"store {value}, {self}, align 1")


Term: TypeAlias = Value | int | float


def join(parts: list[Value]) -> Value:
    """The inverse of `Value.split`."""
    bits = parts[0].bits
    whole = parts[0].resize(bits * len(parts))
    for index, part in enumerate(parts[1:], 1):
        whole |= part.resize(whole.bits) << index * bits
    return whole


STUB_ATTRIBUTES = "#0"  # jit.py defines them.
UNLIKELY = '!{!"branch_weights", i32 1, i32 100000}'


class Builder:
    """The body of one function. `declared` collects the functions that it calls, by name."""

    def __init__(self, declared: dict[str, str]) -> None:
        self.declared = declared
        self.prologue = ["entry:"]
        self.lines: list[str] = []
        self.count = 0
        self._block = "entry"
        # LLVM takes time in proportion to blocks x variables to turn variables into values, so
        # it is shown only those whose value is not known wherever they are read.
        self._known: dict[Value, Value] = {}
        self._learnt: list[Value] = []
        self._loaded: set[Value] = set()
        self._assigned: list[tuple[Value, int]] = []  # With the line that stores it.

    def fresh(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def emit(self, line: str) -> None:
        self.lines.append(line)

    def value(self, type: str, expression: str) -> Value:
        name = f"%{self.fresh()}"
        self.lines.append(f"{name} = {expression}")
        return Value(self, type, name)

    def constant(self, type: str, number: float) -> Value:
        if type in FLOAT_BITS:
            return Value(self, type, f"0x{struct.pack('>d', number).hex()}")
        half = 1 << int(type[1:]) - 1
        return Value(self, type, str((int(number) + half) % (2 * half) - half))

    def word(self, number: int) -> Value:
        return self.constant("i32", number)

    def table(self, words: Sequence[int]) -> Value:
        """A pointer to constant `i32`s."""
        name, items = f"table.{len(self.declared)}", ", ".join(f"i32 {word}" for word in words)
        self.declared[name] = f"@{name} = private constant [{len(words)} x i32] [{items}]"
        return Value(self, "ptr", f"@{name}")

    def variable(self, type: str, initial: Value | None = None) -> Value:
        pointer = Value(self, "ptr", f"%{self.fresh()}")
        self.prologue.append(f"{pointer.text} = alloca {type}")
        if initial:
            self.prologue.append(f"store {initial}, {pointer}")
        return pointer

    def fetch(self, variable: Value, type: str) -> Value:
        if variable not in self._known:
            self._loaded.add(variable)
            self._learn(variable, variable.load(type))
        return self._known[variable]

    def _learn(self, variable: Value, value: Value) -> None:
        self._known[variable] = value
        self._learnt.append(variable)

    def assign(self, variable: Value, value: Value) -> None:
        self._learn(variable, value)
        self._assigned.append((variable, len(self.lines)))
        variable.store(value)

    def body(self) -> str:
        unread = {line for variable, line in self._assigned if variable not in self._loaded}
        kept = (text for line, text in enumerate(self.lines) if line not in unread)
        return "\n".join((*self.prologue, *kept, "unreachable"))

    def call(self, returns: str, name: str, *arguments: Value) -> Value:
        types = ", ".join(argument.type for argument in arguments)
        self.declared[name] = f"declare {returns} @{name}({types}) nounwind"
        expression = f"call {returns} @{name}({', '.join(map(str, arguments))})"
        if returns != "void":
            return self.value(returns, expression)
        self.emit(expression)
        return Value(self, returns, "")

    def helper(self, returns: str, name: str, *arguments: Value | int) -> Value:
        """Calls the C library. A Python integer is an `i32`."""
        values = (each if isinstance(each, Value) else self.word(each) for each in arguments)
        return self.call(returns, HELPER_PREFIX + name, *values)

    def rare_helper(self, condition: Value, usual: Value | None, name: str, *args: Value) -> Value:
        """What a helper returns if `condition` holds, and otherwise `usual`."""
        before = self._block
        with self.when(condition, rarely=True):
            inside = self._block
            rare = self.saving_helper(usual.type if usual else "void", name, *args)
        if not usual:
            return rare
        return self.value(
            usual.type, f"phi {usual.type} [{usual.text}, %{before}], [{rare.text}, %{inside}]"
        )

    def saving_helper(self, returns: str, name: str, *args: Value) -> Value:
        """Calls the C library through a stub that saves every register: for rare paths."""
        stub = f"rare.{name}"
        formals = ", ".join(f"{each.type} %a{index}" for index, each in enumerate(args))
        result = ("%result = ", " %result") if returns != "void" else ("", "")
        helper, types = HELPER_PREFIX + name, ", ".join(each.type for each in args)
        self.declared[helper] = f"declare {returns} @{helper}({types}) nounwind"
        self.declared[stub] = (
            f"define internal preserve_allcc {returns} @{stub}({formals}) {STUB_ATTRIBUTES} {{\n"
            f"{result[0]}call {returns} @{helper}({formals})\nret {returns}{result[1]}\n}}"
        )
        call = f"call preserve_allcc {returns} @{stub}({', '.join(map(str, args))})"
        if returns != "void":
            return self.value(returns, call)
        self.emit(call)
        return Value(self, returns, "")

    def _begin(self, terminator: str, label: str) -> None:
        self.emit(f"{terminator}\n{label}:")
        self._block = label

    def enter(self, label: str) -> None:
        """Falls through into a block that can be branched to."""
        self._begin(f"br label %{label}", label)
        self._known.clear()

    def leave(self, terminator: str) -> None:
        """Ends the block; what follows is reached only through a label."""
        self._begin(terminator, self.fresh())

    def branch(self, condition: Value, target: str) -> None:
        after = self.fresh()
        self._begin(f"br {condition}, label %{target}, label %{after}", after)

    @contextmanager
    def when(self, condition: Value, rarely: bool = False) -> Iterator[None]:
        inside, after, start = self.fresh(), self.fresh(), len(self._learnt)
        weights = ", !prof !0" if rarely else ""
        self._begin(f"br {condition}, label %{inside}, label %{after}{weights}", inside)
        yield
        self._begin(f"br label %{after}", after)
        for variable in self._learnt[start:]:
            self._known.pop(variable, None)
