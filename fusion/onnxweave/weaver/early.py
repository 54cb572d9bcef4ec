"""Lets a kernel start before the previous one has ended: programmatic dependent launch.

Until it has waited, a thread may load only from buffers that no launch writes, and may store
nothing. The wait comes after the loads that need none, and the next launch is let in right after
it. So that one loads its weights while this one works, and no third is kept waiting on the GPU.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from onnxweave.ptx import Function, Instruction, flatten, parse, print_module
from onnxweave.ptx.control_flow import ControlFlow, control_flow
from onnxweave.ptx.instructions import Control, Memory, describe
from onnxweave.ptx.ir import Address, Guard, Item, Label, Statement
from onnxweave.ptx.link import target_number
from onnxweave.ptx.pointers import Pointers

FIRST_TARGET = 90
_FIRST_VERSION = (7, 8)
_PLACE = Instruction("mov")  # It has no operands, and is taken out again.


@dataclass(frozen=True)
class Buffers:
    """The places of an entry's parameters that are addresses, and of those that nothing writes."""

    every: Collection[int]
    steady: Collection[int]


class _Role(Enum):
    NONE = auto()
    FREE = auto()  # A load that gains by coming before the wait.
    DEPENDENT = auto()


def with_early_start(ptx: str, entries: Mapping[str, Buffers]) -> str:
    """The module for sm_90 and later, in which `entries` may be launched early."""

    def changed(item: Item) -> Item:
        if not isinstance(item, Function) or item.body is None:
            return item
        if item.name in entries:
            return _waiting(flatten(item), entries[item.name])
        if item.kind == "entry":
            return item
        return replace(item, body=tuple(map(_coherent, flatten(item).body or ())))

    module = parse(ptx)
    target = max(module.target[0], f"sm_{FIRST_TARGET}", key=target_number), *module.target[1:]
    version, items = max(module.version, _FIRST_VERSION), tuple(map(changed, module.items))
    return print_module(replace(module, version=version, target=target, items=items))


def _waiting(entry: Function, buffers: Buffers) -> Function:
    entry = replace(entry, body=tuple(_with_places(entry)))
    pointers = Pointers(entry, buffers.every)
    roles = {id(i): _role(i, pointers, buffers.steady) for i in entry.instructions}
    guards = dict(_waits(control_flow(entry), roles))
    code: list[Statement] = []
    for statement in entry.body or ():
        if id(statement) in guards:
            actions, guard = ("wait", "launch_dependents"), guards[id(statement)]
            code += (Instruction("griddepcontrol", (action,), (), guard) for action in actions)
        if statement != _PLACE:
            is_free = roles.get(id(statement)) is _Role.FREE
            code.append(statement if is_free else _coherent(statement))
    return replace(entry, body=tuple(code))


def _with_places(entry: Function) -> Iterator[Statement]:
    """Instructions go by identity, and each block ends in one that a wait can stand before."""
    for statement in entry.body or ():
        if isinstance(statement, Label):
            yield replace(_PLACE)
        yield replace(statement)
    if (entry.body or ())[-1:] != (Instruction("ret"),):
        yield Instruction("ret")


def _role(instruction: Instruction, pointers: Pointers, steady: Collection[int]) -> _Role:
    semantics = describe(instruction)
    # Nothing may stand between a call and the stores of its arguments.
    if semantics.control is Control.CALL or instruction.mnemonic.startswith("st.param"):
        return _Role.DEPENDENT
    is_global = instruction.space is None or "global" in instruction.modifiers
    if not (is_global and any(isinstance(operand, Address) for operand in instruction.operands)):
        return _Role.NONE
    copies_in = instruction.opcode == "cp" and instruction.space == "shared"
    only_loads = semantics.memory == Memory.READ or copies_in
    is_free = only_loads and pointers.stays_within(instruction, steady)
    return _Role.FREE if is_free else _Role.DEPENDENT


def _coherent(statement: Statement) -> Statement:
    """ptxas takes what `ld.global.nc` reads to be constant, and may move it above the wait."""
    if not isinstance(statement, Instruction) or statement.opcode not in ("ld", "ldu"):
        return statement
    modifiers = tuple(modifier for modifier in statement.modifiers if modifier != "nc")
    return replace(statement, opcode="ld", modifiers=modifiers)


def _waits(flow: ControlFlow, roles: Mapping[int, _Role]) -> Iterator[tuple[int, Guard | None]]:
    """Each instruction that a wait must precede, with that wait's guard.

    A thread also waits before it ends: the next launch, in waiting for this one, counts on having
    waited for the one before.
    """
    looping = {index for loop in flow.loops for index in loop}
    leading = _leading_to_free_loads(flow, roles)
    on_entry: dict[int, bool] = {}  # Whether every thread has waited by then.
    on_exit: dict[int, bool] = {}
    for index in flow.forward_order:
        block, earlier = flow.blocks[index], [p for p in flow.predecessors[index] if p in on_exit]
        on_entry[index] = on_exit[index] = bool(earlier) and all(on_exit[p] for p in earlier)
        if on_entry[index] or index == flow.exit:
            continue
        first = next((i for i in block.instructions if roles[id(i)] is _Role.DEPENDENT), None)
        last = block.jump or block.instructions[-1]
        can_pass_on = len(block.successors) == 1 and block.successors[0] not in looping
        is_due = not (can_pass_on or index in looping) and leading.isdisjoint(block.successors)
        # Only a loop with several ways in can lead back to a block that counts on a wait.
        is_due |= any(on_entry.get(s) for s in block.successors if s != flow.exit)
        if first or is_due:
            on_exit[index] = True
            yield id(first or last), None
        elif flow.exit in block.successors:
            yield id(last), last.guard


def _leading_to_free_loads(flow: ControlFlow, roles: Mapping[int, _Role]) -> set[int]:
    """The blocks that have, or lead to, a load that on no path follows one that must wait.

    Only a loop's first trip counts.
    """
    late, leading = set[int](), set[int]()
    for index in flow.forward_order:
        own = (roles[id(instruction)] for instruction in flow.blocks[index].instructions)
        accesses = [role for role in own if role is not _Role.NONE]
        is_late = not late.isdisjoint(flow.predecessors[index])
        if not is_late and accesses[:1] == [_Role.FREE]:
            leading.add(index)
        if is_late or _Role.DEPENDENT in accesses:
            late.add(index)
    for index in reversed(flow.forward_order):
        if not leading.isdisjoint(flow.blocks[index].successors):
            leading.add(index)
    return leading
