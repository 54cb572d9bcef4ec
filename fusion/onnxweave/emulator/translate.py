"""A PTX entry, and the functions that it calls, as an LLVM module that runs one thread."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxweave import ptx
from onnxweave.emulator.abi import HELPER_PREFIX
from onnxweave.emulator.call_graph import CallGraph
from onnxweave.emulator.frame import Frame, Unit
from onnxweave.emulator.layout import Global, Layout, Placed, Relocation
from onnxweave.emulator.products import Products
from onnxweave.emulator.semantics import calls, control, handler_for, races
from onnxweave.emulator.step import Step
from onnxweave.emulator.values import UNLIKELY
from onnxweave.errors import InvalidInput, Unsupported
from onnxweave.ptx import ir

ENTRY_SYMBOL = "onnxweave_entry"
_CLUSTER_DIRECTIVES = ("reqnctapercluster", "explicitcluster")


@dataclass(frozen=True)
class Description:
    """What a launch needs beside the code. The parameters are the first of the `variables`."""

    variables: tuple[Placed, ...]
    globals: tuple[Global, ...]
    relocations: tuple[Relocation, ...]
    constants: str  # In hexadecimal.
    sizes: dict[str, int]  # By state space.
    parameter_count: int
    site_count: int
    stack_bytes: int
    cell_shift: int
    max_threads: int
    required_block: tuple[int, ...]
    helpers: tuple[str, ...]


def translate(module: ir.Module, name: str, traced: bool = False) -> tuple[str, Description]:
    entry = module.entries.get(name)
    if entry is None or entry.body is None:
        known = ", ".join(module.entries) or "none"
        raise InvalidInput(f"the PTX has no entry named {name!r}; it has: {known}")
    if module.address_size != 64:
        raise Unsupported("the emulator needs .address_size 64")
    if any(directive.name in _CLUSTER_DIRECTIVES for directive in entry.directives):
        raise Unsupported(f"PTX line {entry.line}: the emulator cannot launch clusters")

    graph = CallGraph(module)
    reached = (entry, *graph.reached_from(entry).values())
    cell_bytes = races.cell_bytes(module, reached)
    unit = Unit(graph, Layout(module.variables, graph.addresses), cell_bytes, traced)
    definitions, stack_bytes = [], 0
    for function in reached:
        frame = Frame(unit, ptx.flatten(function), function.name in graph.reached_from(function))
        definitions.append(_define(frame))
        stack_bytes += _stack_bytes(frame) * (calls.MAX_CALL_DEPTH + 1 if frame.recursive else 1)

    layout, required = unit.layout, entry.directive("reqntid")
    description = Description(
        variables=layout.finish(),
        globals=tuple(layout.globals.values()),
        relocations=tuple(layout.relocations),
        constants=layout.constants.hex(),
        sizes=layout.sizes,
        parameter_count=len(entry.parameters),
        site_count=unit.site_count,
        stack_bytes=stack_bytes,
        cell_shift=max(cell_bytes.bit_length() - 1, 0),
        max_threads=math.prod(entry.directive("maxntid") or (0,)),
        required_block=(*required, 1, 1)[:3] if required else (0, 0, 0),
        helpers=tuple(called for called in unit.declared if called.startswith(HELPER_PREFIX)),
    )
    return "\n".join((*definitions, *unit.declared.values(), f"!0 = {UNLIKELY}")), description


def _stack_bytes(frame: Frame) -> int:
    """More than LLVM can need: a spill slot for every value, and room for each call's arguments."""
    passed = sum(frame.declaration(name).size + 16 for name in frame.pointers)
    return 256 + 8 * len(frame.builder.prologue) + 4 * frame.builder.count + passed


def _define(frame: Frame) -> str:
    function, builder = frame.function, frame.builder
    position = 0
    for statement in function.body or ():
        position += isinstance(statement, ir.Instruction)
        if isinstance(statement, ir.Label):
            if statement.name in frame.labels:
                raise InvalidInput(f"PTX line {statement.line}: {statement.name} is defined twice")
            frame.labels[statement.name] = position
    if frame.unit.traced:
        control.find_loops(frame)

    if function.kind == "entry":
        for parameter in function.parameters:
            frame.place(parameter)
        head = f"define i1 @{ENTRY_SYMBOL}(ptr %thread, ptr %block, ptr %sites"
    else:
        passed = "".join(f", {pointer}" for pointer in calls.begin_function(frame))
        head = f"define internal i1 {calls.symbol(function)}(ptr %thread, ptr %block, ptr %sites"
        head += passed

    products = Products(frame)
    for statement in function.body or ():
        if isinstance(statement, ir.Label):
            products.flush()
            builder.enter(frame.label(statement.name))
        elif isinstance(statement, ir.Instruction):
            try:
                _emit(frame, statement, products)
            except (InvalidInput, Unsupported) as error:
                where = f"PTX line {statement.line}: {statement.mnemonic}"
                raise type(error)(f"{where}: {error}") from None
            frame.position += 1
    products.flush()
    calls.end_function(frame)
    return f"{head}) nounwind {{\n{builder.body()}\n}}"


def _emit(frame: Frame, instruction: ir.Instruction, products: Products) -> None:
    handler = handler_for(instruction)
    if products.defer(instruction):
        return
    step = Step(frame, instruction, None)
    if guard := instruction.guard:
        holds = step.read(ir.Name(guard.register), "pred")
        holds = ~holds if guard.negated else holds
        if ptx.describe(instruction).pure:
            step.guard = holds
            handler(step)
        else:
            with frame.builder.when(holds):
                handler(step)
    else:
        handler(step)
    step.finish()
