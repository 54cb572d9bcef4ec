"""The preemptible form of a kernel (FLEP): blocks that take the original blocks as tasks.

One thread of a block reads the flag and claims a batch of tasks, so the whole block leaves together
and only between batches. Every task below `state` is thus done once the launch has ended.
A null flag makes a finishing launch, in which each block takes one full batch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from onnxweave import sizes
from onnxweave.cuda.assemble import Resources, assemble
from onnxweave.errors import Error, InvalidInput, Unsupported
from onnxweave.kernel import MAX_GRID, Kernel
from onnxweave.ptx import Function, print_module
from onnxweave.ptx.ir import Address, Guard, Integer, Name, Variable
from onnxweave.ptx.link import target_number
from onnxweave.sizes import Size
from onnxweave.weaver import shared_memory
from onnxweave.weaver.builder import Builder
from onnxweave.weaver.early_exits import ALL_LANES, Attendance, attendance
from onnxweave.weaver.fusion import check_name, prepare_all
from onnxweave.weaver.geometry import Launch
from onnxweave.weaver.machines import Machine, machine_for, registers_at
from onnxweave.weaver.members import Fused, Member
from onnxweave.weaver.pace import pace
from onnxweave.weaver.parts import Part, load
from onnxweave.weaver.sequential import inline
from onnxweave.weaver.shared_memory import Layout
from onnxweave.weaver.strategies import Strategy, build
from onnxweave.weaver.synchronisation import needs
from onnxweave.weaver.views import View

_BATCH_BYTES = 8  # Its first task, and the one after its last.
_VERSION, _TARGET = (6, 3), "sm_75"  # Older PTX has no barrier that a divided warp may meet at.


@dataclass(frozen=True)
class Persistent:
    fused: Fused  # The state and the flag follow its `extra_arguments`.
    check_every: Size
    obstacle: str | None  # Why each block takes only one task, if it does.


def preemptible(
    kernel: Kernel,
    blocks: int | None = None,
    check_every: int | None = None,
    *,
    arch: str | None = None,
) -> Kernel:
    """`kernel` as `blocks` persistent blocks that read a flag at least every `check_every` tasks.

    It takes the kernel's arguments, then two uint32 buffers. `state` is 0 at first, and then the
    next original block: a launch with the same state resumes. Blocks on SMs numbered below `flag`
    leave at their next check. The defaults come from the time model for `arch`. A kernel whose
    threads must really exit gets a block for each task instead.
    """
    if not isinstance(kernel, Kernel):
        raise InvalidInput(f"preemptible needs an onnxweave.Kernel, not a {type(kernel).__name__}")
    member = Member(kernel.ptx, kernel.entry, kernel.grid, kernel.block, kernel.shared_bytes)
    fused = make_preemptible(member, blocks, check_every, "preemptible", arch).fused
    grid = sizes.evaluate(fused.grid[0], {}), 1, 1
    return replace(kernel, ptx=fused.ptx, entry=fused.entry, grid=grid)


def make_preemptible(
    member: Member, blocks: int | None, check_every: int | None, entry: str, arch: str | None
) -> Persistent:
    check_name(entry)
    blocks, check_every = _count("blocks", blocks), _count("check_every", check_every)
    machine, (part,) = machine_for(arch), prepare_all([member], entry)
    if isinstance(part.blocks, int) and part.blocks > MAX_GRID[0]:
        raise Unsupported(f"the grid has {part.blocks} blocks, more than {MAX_GRID[0]}")
    if not (blocks and check_every):
        estimate = pace(part, machine)
        blocks = blocks or sizes.evaluate(sizes.minimum(estimate.resident, part.blocks), {})
        check_every = check_every or estimate.check_every
    return persistent(part, blocks, check_every, entry, machine)


def persistent(
    part: Part, blocks: Size, check_every: Size, entry: str, machine: Machine
) -> Persistent:
    """The code is right for any number of blocks if `blocks` is a symbol."""
    write: Callable[[Builder, Sequence[Part]], tuple[Launch, Layout]]
    rules = attendance(part)
    if isinstance(rules, str):
        write, check_every = _one_task_each, 1
        why = f"the kernel {rules}"
        summary, obstacle = "Each block takes one task", rules
    else:
        write = partial(_looping, rules=rules, blocks=blocks, batch=check_every)
        why = "its threads can wait for each other between tasks"
        summary = f"Each block stays, and takes up to {check_every} tasks for each look at the flag"
        obstacle = None

    def within(register_cap: int | None) -> Fused:
        capped = replace(machine, register_cap=register_cap)
        return build([part], Strategy("preemptible", write, summary), entry, capped).because(why)

    return Persistent(_keeping_occupancy(within, part, machine), check_every, obstacle)


def _keeping_occupancy(
    within: Callable[[int | None], Fused], part: Part, machine: Machine
) -> Fused:
    """Left to itself, ptxas hoists so much out of the loop that fewer blocks fit on an SM."""
    free, member, threads = within(None), part.member, part.thread_bound

    def resources(ptx: str, entry: str) -> Resources:
        return assemble(ptx, machine.arch).resources[entry]

    try:
        plain = resources(print_module(load(member.ptx, member.entry)), member.entry)
        resident = machine.resident(threads, plain.registers, shared_memory.footprint(part))
        cap = registers_at(threads, resident)
        if resources(free.ptx, free.entry).registers <= cap:
            return free
        capped = within(cap)
        spills = resources(capped.ptx, capped.entry).spill_bytes > plain.spill_bytes
    except Error:  # The PTX is for another architecture.
        return free
    return free if spills else capped


def _count(name: str, given: int | None) -> int | None:
    try:
        count = None if given is None else operator.index(given)
    except TypeError:
        count = 0
    if count is not None and not 1 <= count <= MAX_GRID[0]:
        raise InvalidInput(f"{name} must be a whole number from 1 to {MAX_GRID[0]}, not {given!r}")
    return count


def _one_task_each(builder: Builder, parts: Sequence[Part]) -> tuple[Launch, Layout]:
    (part,) = parts
    launch = Launch((part.blocks, 1, 1), part.member.block, part.member.shared_bytes)
    claims = _Claims(builder, part)
    task, _ = claims.take(1, "bar.sync", Integer(0))
    body = View(builder, claims.part, launch, block=task).localise()
    builder.code += body
    builder.finish()
    return launch, claims.layout


def _looping(
    builder: Builder, parts: Sequence[Part], rules: Attendance, blocks: Size, batch: Size
) -> tuple[Launch, Layout]:
    part = _attending(builder, _modern(parts[0]), rules)
    launch = Launch((blocks, 1, 1), part.member.block, part.member.shared_bytes)
    claims = _Claims(builder, part)
    builder.place(next_batch := builder.label("batch"))
    task, end = claims.take(batch, "barrier.sync", rules.barrier)
    builder.place(next_task := builder.label("task"))
    body = View(builder, claims.part, launch, block=task).localise()
    inline(builder, body, builder.label("done"))
    if any(instruction.opcode == "cp" for instruction in part.instructions):
        builder.emit("cp.async.wait_all")
    rules.wait_for_the_rest(builder)
    if not (part.shared or needs(part.instructions)):
        builder.emit("bar.warp.sync", ALL_LANES)  # A `bra.uni` needs its lanes in the same task.
    elif not rules.barriers:
        builder.emit("barrier.sync", rules.barrier)
    builder.emit("add.u32", task, task, Integer(1))
    builder.emit("bra", next_task, guard=builder.test("lt", task, end))
    builder.emit("bra", next_batch, guard=claims.flag()[1])
    builder.finish()
    return launch, claims.layout


def _modern(part: Part) -> Part:
    support, (target, *options) = part.support, part.support.target
    if target_number(target) >= target_number(_TARGET):
        return part
    version = max(support.version, _VERSION)
    return replace(part, support=replace(support, version=version, target=(_TARGET, *options)))


def _attending(builder: Builder, part: Part, rules: Attendance) -> Part:
    def called(function: Function) -> Function:
        function = rules.rewrite(own := Builder(function.name, builder.machine), part, function)
        return replace(function, body=(*own.declarations, *(function.body or ())))

    items = (called(i) if isinstance(i, Function) and i.body else i for i in part.support.items)
    support = replace(part.support, items=tuple(items))
    return replace(part, entry=rules.rewrite(builder, part, part.entry), support=support)


class _Claims:
    """Hands a block its tasks. `part` is the kernel without the variable that carries them."""

    def __init__(self, builder: Builder, part: Part) -> None:
        self._builder = builder
        self._state, self._flag = builder.trailing = [
            Variable("param", "u64", f"{builder.entry}_{name}") for name in ("state", "flag")
        ]
        # Between tasks the kernel's own shared memory is free, and more could cost occupancy.
        own = Variable("shared", "u32", f"{builder.entry}_batch", shape=(_BATCH_BYTES // 4,))
        roomy = (variable for variable in part.shared if _has_room(variable, part))
        slot = max(roomy, key=lambda variable: variable.alignment, default=own)
        self._slot, self.part = Name(slot.name), _without(part, slot)
        slot = replace(slot, align=max(slot.alignment, 4))
        self.layout = replace(shared_memory.overlay(builder, [part]), variables=(slot,))

    def take(self, batch: Size, barrier: str, number: Integer) -> tuple[Name, Name]:
        """The block's next tasks, from the first up to the second. Without any, the block ends."""
        builder, claimed = self._builder, self._builder.label("claimed")
        x, y, z = (builder.compute("mov.u32", Name("%tid", axis)) for axis in "xyz")
        thread = builder.compute("or.b32", builder.compute("or.b32", x, y), z)
        builder.emit("bra", claimed, guard=builder.test("ne", thread, Integer(0)))
        for offset, value in zip((0, 4), self._claim(batch), strict=True):
            builder.emit("st.shared.u32", Address(self._slot, offset), value)
        builder.place(claimed)
        builder.emit(barrier, number)
        first, end = (builder.compute("ld.shared.u32", Address(self._slot, n)) for n in (0, 4))
        builder.emit(barrier, number)
        builder.emit("ret", guard=builder.test("ge", first, end))
        return first, end

    def flag(self) -> tuple[Name, Guard]:
        """Its address, and whether there is one."""
        address = self._pointer(self._flag)
        return address, Guard(self._builder.compute("setp.ne.u64", address, Integer(0)).name)

    def _claim(self, batch: Size) -> tuple[Name, Name]:
        builder = self._builder
        compute, take, done = builder.compute, builder.label("take"), builder.label("taken")
        first, end, count = (compute("mov.u32", builder.size(n)) for n in (0, 0, batch))
        total, state = builder.size(self.part.blocks), self._global(self._pointer(self._state))
        seen = compute("ld.volatile.global.u32", state)
        builder.emit("bra", done, guard=builder.test("ge", seen, total))
        flag, has_flag = self.flag()
        builder.emit("bra", take, guard=~has_flag)
        # A volatile load is a relaxed one at system scope: no cache hides the host's store.
        wanted = compute("ld.volatile.global.u32", self._global(flag))
        sm = compute("mov.u32", Name("%smid"))
        builder.emit("bra", done, guard=builder.test("lt", sm, wanted))
        # Batches shrink towards the end, so that the blocks finish together.
        left, blocks = compute("sub.u32", total, seen), compute("mov.u32", Name("%nctaid", "x"))
        portion = compute("max.u32", compute("div.u32", left, blocks), Integer(1))
        builder.emit("min.u32", count, count, portion)
        builder.place(take)
        builder.emit("atom.global.add.u32", first, state, count)
        builder.emit("add.u32", end, first, count)
        builder.emit("red.global.min.u32", state, total, guard=builder.test("gt", end, total))
        builder.emit("min.u32", end, end, total)
        builder.place(done)
        return first, end

    def _pointer(self, parameter: Variable) -> Name:
        pointer = self._builder.register("b64")
        self._builder.emit("ld.param.u64", pointer, Address(Name(parameter.name)))
        return pointer

    def _global(self, pointer: Name) -> Address:
        self._builder.emit("cvta.to.global.u64", address := self._builder.register("b64"), pointer)
        return Address(address)


def _has_room(variable: Variable, part: Part) -> bool:
    size = part.member.shared_bytes if variable.linkage == "extern" else variable.size
    return variable.count is None and isinstance(size, int) and size >= _BATCH_BYTES


def _without(part: Part, variable: Variable) -> Part:
    """With no declaration of `variable`, which may be the module's or any function's."""

    def stripped(function: Function) -> Function:
        body = function.body and tuple(s for s in function.body if s is not variable)
        return replace(function, body=body)

    kept = (item for item in part.support.items if item is not variable)
    items = tuple(stripped(item) if isinstance(item, Function) else item for item in kept)
    return replace(part, entry=stripped(part.entry), support=replace(part.support, items=items))
