"""The `sequential` strategy: each thread runs one member after the other."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnxweave.cost.launch import MAX_SEPARATE_BYTES
from onnxweave.errors import Unsupported
from onnxweave.ptx import Instruction
from onnxweave.ptx.ir import Integer, Name, Statement
from onnxweave.weaver import geometry, shared_memory
from onnxweave.weaver.builder import Builder
from onnxweave.weaver.geometry import Launch
from onnxweave.weaver.parts import Part
from onnxweave.weaver.shared_memory import Layout
from onnxweave.weaver.synchronisation import confine_smaller, hazard, is_barrier, presence
from onnxweave.weaver.views import View


def sequential(builder: Builder, parts: Sequence[Part]) -> tuple[Launch, Layout]:
    users = [part for part in parts if part.shared]
    overlaid = len(users) > 1 and (
        sum(map(shared_memory.footprint, users)) > MAX_SEPARATE_BYTES
        or sum(not isinstance(part.member.shared_bytes, int) for part in users) > 1
    )
    layout = (shared_memory.overlay if overlaid else shared_memory.separate)(builder, parts)
    launch = geometry.enclosing(parts, layout.dynamic_bytes)

    # The last member's returns stay real exits, so it alone may synchronise as it likes.
    hazards = [hazard(part, presence(part, launch)) for part in layout.parts]
    if len(found := list(filter(None, hazards))) > 1:
        raise Unsupported(f"{found[0]}, and {found[1]}: only one such member can run last")
    order = sorted(range(len(parts)), key=lambda index: bool(hazards[index]))
    *earlier, last = (layout.parts[index] for index in order)
    confined = confine_smaller(builder, earlier, launch)
    for index, part in zip(order, confined, strict=False):
        run_whole(builder, part, launch)
        if overlaid and parts[index].shared:
            _hand_over(builder, part)
    if confined != earlier and any(map(is_barrier, last.instructions)):
        builder.emit("bar.sync", Integer(0))  # It may use the numbers that they were given.
    if active := geometry.active(builder, last, launch):
        builder.emit("ret", guard=~active)
    body = View(builder, last, launch).localise()
    builder.code += body
    builder.finish()
    return launch, layout


def run_whole(builder: Builder, part: Part, launch: Launch) -> None:
    """Emits the member with its own branches. The thread goes on when the member returns."""
    end = builder.label("after")
    if active := geometry.active(builder, part, launch):
        builder.emit("bra", end, guard=~active)
    inline(builder, View(builder, part, launch).localise(), end)


def inline(builder: Builder, body: Iterable[Statement], end: Name) -> None:
    for statement in body:
        if isinstance(statement, Instruction) and statement.opcode in ("ret", "exit"):
            builder.emit("bra", end, guard=statement.guard)
        else:
            builder.code.append(statement)
    builder.place(end)


def _hand_over(builder: Builder, part: Part) -> None:
    """Waits until nothing of the member can touch shared memory any more."""
    for instruction in part.instructions:
        if instruction.opcode == "cp" and "bulk" in instruction.modifiers:
            raise part.refusal("may leave a bulk copy running in shared memory", instruction)
    if any(instruction.opcode == "cp" for instruction in part.instructions):
        builder.emit("cp.async.wait_all")
    builder.emit("bar.sync", Integer(0))
