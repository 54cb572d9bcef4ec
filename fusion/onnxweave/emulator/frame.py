"""One function while it is translated: what its names stand for."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from onnxweave import ptx
from onnxweave.emulator import abi, special_registers
from onnxweave.emulator.call_graph import CallGraph
from onnxweave.emulator.layout import Layout, Placed
from onnxweave.emulator.spans import find_spans
from onnxweave.emulator.values import Builder, Value
from onnxweave.errors import InvalidInput, Unsupported
from onnxweave.ptx import ir
from onnxweave.ptx.instructions import is_special_register

_FLOAT_TYPES = {"f32": "float", "f64": "double"}
# These cannot tell one NaN from another.
_NAN_BLIND = frozenset({"add", "sub", "mul", "fma", "mad", "div", "rcp", "sqrt", "ex2", "setp"})


@dataclass
class Unit:
    """What an entry shares with the functions that it calls."""

    calls: CallGraph
    layout: Layout
    cell_bytes: int  # The race detector's unit, or 0 if there is no shared memory.
    traced: bool  # Every access is recorded.
    declared: dict[str, str] = field(default_factory=dict)
    site_count: int = 0
    aligned_count: int = 0


@dataclass(frozen=True)
class Register:
    pointer: Value
    type: str  # LLVM's.
    bits: int

    def held(self) -> Value:
        """In the register's own type; the same object for as long as it is known not to change."""
        return self.pointer.builder.fetch(self.pointer, self.type)

    def read(self) -> Value:
        return self.held().as_integer()

    def write(self, value: Value) -> None:
        self.pointer.builder.assign(self.pointer, value.cast("bitcast", self.type))


class Frame:
    def __init__(self, unit: Unit, function: ir.Function, recursive: bool) -> None:
        self.unit, self.function, self.recursive = unit, function, recursive
        self.builder = builder = Builder(unit.declared)
        self.thread, self.block, self.sites = (
            Value(builder, "ptr", name) for name in ("%thread", "%block", "%sites")
        )
        self.instructions = function.instructions
        self.position = 0  # Of the instruction being translated.
        self.labels: dict[str, int] = {}  # The position that each stands before.
        self.loops: dict[range, Value] = {}  # When tracing: the trips made, by positions spanned.
        self.carry = builder.variable("i1", builder.constant("i1", 0))
        self.pointers: dict[str, Value] = {}  # To the `.param` variables of calls.
        self.stacked: dict[str, Value] = {}  # The addresses of the variables on the stack.
        self.callers_top: Value | None = None  # Of the stack, if this function uses it.
        self.spans = {} if unit.traced else find_spans(function)
        self.origins: dict[Value, tuple[Value, int]] = {}  # The vector and lane it was loaded in.
        self._declarations = ptx.declarations(function)
        self._registers: dict[ir.Name, Register] = {}
        self.bits_observed = {
            name.name
            for each in self.instructions
            if each.opcode not in _NAN_BLIND or each.types != ("f32",)
            for name in ptx.reads(each)
        } | {variable.name for variable in function.returns}

    def own(self, name: str) -> ir.Variable | None:
        """What the function itself declares by that name."""
        found = self._declarations.find(name)
        return found[0] if found else None

    def declaration(self, name: str) -> ir.Variable:
        if variable := self.own(name) or self.unit.layout.module_variables.get(name):
            return variable
        raise InvalidInput(f"{name} is not declared")

    def vector_length(self, name: str) -> int:
        """1 for all but a vector register."""
        if declared := self.own(name):
            return declared.vector if declared.space == "reg" else 1
        return 4 if name in special_registers.VECTORS else 1

    def is_word_register(self, name: ir.Name) -> bool:
        declared = self.own(name.name)
        return bool(
            declared and declared.space == "reg" and declared.size == 4 * declared.vector == 4
        )

    def register(self, name: ir.Name) -> Register:
        if name.component in ("r", "g", "b", "a"):
            name = ir.Name(name.name, "xyzw"[special_registers.AXES[name.component]])
        if name not in self._registers:
            declared = self.declaration(name.name)
            components = tuple("xyzw"[: declared.vector]) if declared.vector > 1 else ("",)
            if declared.space != "reg" or name.component not in components:
                raise InvalidInput(f"{name.name} is not a scalar register")
            if not self.own(name.name):
                raise Unsupported(f"{name.name} is a register outside every function")
            bits = ir.TYPE_BITS[declared.type]
            type = _FLOAT_TYPES.get(declared.type, f"i{bits}")
            # Reading a register too early gives a definite value that is likely to be noticed.
            poison = self.builder.constant(f"i{bits}", 0 if bits == 1 else -1)
            self._registers[name] = Register(self.builder.variable(type, poison), type, bits)
        return self._registers[name]

    def value(self, name: ir.Name) -> tuple[Value, bool]:
        """The bits that `name` stands for, and whether they come from a declared register."""
        if name in self._registers:
            return self._registers[name].read(), True
        if not self.own(name.name):
            if is_special_register(name.name):
                return special_registers.read(self, self.unit.layout, name), False
            if address := self.unit.calls.addresses.get(name.name):
                return self.builder.constant("i64", address), False
        if self.declaration(name.name).space == "reg":
            return self.register(name).read(), True
        return self.address(name.name), False

    def address(self, name: str) -> Value:
        """Within the variable's own state space."""
        if name in self.stacked:
            return self.stacked[name]
        variable = self.declaration(name)
        if variable.space != "global":
            return self.builder.constant("i64", self.place(variable).address)
        index = self.unit.layout.global_index(self._key(variable), variable)
        return self.block.at(abi.BlockState.globals.offset).load("ptr").at(8 * index).load("i64")

    def place(self, variable: ir.Variable) -> Placed:
        key = self._key(variable)
        if variable.space == "param" and not self.is_kernel_parameter(variable):
            if variable not in (*self.function.returns, *self.function.parameters):
                raise InvalidInput(f"{variable.name} belongs to a call, and has no address")
            variable = replace(variable, space="local")  # Taking its address moves it there.
        return self.unit.layout.place(key, variable)

    def is_kernel_parameter(self, variable: ir.Variable) -> bool:
        return self.function.kind == "entry" and variable in self.function.parameters

    def parameter(self, variable: ir.Variable) -> Value:
        """A host pointer to a `.param` variable."""
        if self.is_kernel_parameter(variable):
            parameters = self.block.at(abi.BlockState.parameters.offset).load("ptr")
            return parameters.at(self.place(variable).offset)
        if variable.name not in self.pointers:
            type = f"[{variable.size} x i8]"
            zero = Value(self.builder, type, "zeroinitializer")
            self.pointers[variable.name] = self.builder.variable(type, zero)
        return self.pointers[variable.name]

    def local_memory(self) -> Value:
        return self.thread.at(abi.ThreadState.local.offset).load("ptr")

    def label(self, name: str) -> str:
        if name not in self.labels:
            raise InvalidInput(f"there is no label {name}")
        return f'"L{name}"'

    def _key(self, variable: ir.Variable) -> str:
        return f"{self.function.name}.{variable.name}" if self.own(variable.name) else variable.name

    def state(self, name: str, index: int = 0) -> Value:
        """A 32-bit field of the thread's state, or else the block's."""
        if hasattr(abi.ThreadState, name):
            return self.thread.at(getattr(abi.ThreadState, name).offset + 4 * index).load("i32")
        return self.block.at(getattr(abi.BlockState, name).offset + 4 * index).load("i32")
