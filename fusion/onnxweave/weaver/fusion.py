"""The weaver's entry points."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from onnxweave import sizes
from onnxweave.errors import InvalidInput, Unsupported
from onnxweave.kernel import Kernel
from onnxweave.ptx import Function, flatten, parse, print_module
from onnxweave.ptx.link import link, make_room, rename
from onnxweave.weaver import registers
from onnxweave.weaver.choose import choose
from onnxweave.weaver.machines import Machine, machine_for
from onnxweave.weaver.members import Fused, Member
from onnxweave.weaver.origins import origins, stamp
from onnxweave.weaver.parts import Part, load, prepare, thread_bound
from onnxweave.weaver.ranking import Demand
from onnxweave.weaver.strategies import BY_NAME, build

STRATEGIES = ("auto", *BY_NAME)


def weave(kernels: Sequence[Kernel], strategy: str = "auto", *, arch: str | None = None) -> Kernel:
    """One kernel that does the work of all `kernels`, and takes their arguments in turn.

    No kernel may write memory that another reads or writes. `strategy` is `auto`, `weave`,
    `partition`, `sequential`, `split` or `lockstep`; one that cannot fuse these kernels safely
    raises `Unsupported`. `arch`, such as `sm_90`, is the GPU to schedule and choose for.
    """
    members = [Member(k.ptx, k.entry, k.grid, k.block, k.shared_bytes) for k in kernels]
    fused = fuse(members, strategy, arch=arch)
    x, y, z, *rest = (
        sizes.evaluate(s, {}) for s in (*fused.grid, *fused.block, fused.shared_bytes)
    )
    return Kernel(fused.ptx, fused.entry, (x, y, z), (rest[0], rest[1], rest[2]), rest[3])


def fuse(
    members: Sequence[Member],
    strategy: str = "auto",
    entry: str = "fused",
    arch: str | None = None,
    *,
    max_registers: int | None = None,
    demand: Demand | None = None,
) -> Fused:
    """`weave` for launches whose sizes may be known only at run time.

    `max_registers` becomes the entry's `.maxnreg`, in place of the weaver's own budget. `auto`
    goes by `demand`, or else by what it can read from the PTX.
    """
    if strategy not in STRATEGIES:
        raise InvalidInput(f"unknown strategy {strategy!r}: choose one of {', '.join(STRATEGIES)}")
    machine = machine_for(arch, max_registers)
    check_name(entry)
    if not members:
        raise InvalidInput("there are no kernels to fuse")
    return _fuse(tuple(members), strategy, entry, machine, demand)


@lru_cache(maxsize=128)
def _fuse(
    members: tuple[Member, ...], strategy: str, entry: str, machine: Machine, demand: Demand | None
) -> Fused:
    if len(members) == 1:
        return _single(members[0], entry, machine.register_cap)
    parts = prepare_all(members, entry)
    if strategy == "auto":
        return choose(parts, entry, machine, demand)
    try:
        built = build(parts, BY_NAME[strategy], entry, machine)
    except Unsupported as refusal:
        raise Unsupported(f"strategy {strategy!r} cannot be used: {refusal}") from None
    return built.because("that strategy was asked for")


def check_name(entry: str) -> None:
    if not re.fullmatch(r"[A-Za-z][\w$]*|[_$][\w$]+", entry, re.ASCII) or entry == "WARP_SZ":
        raise InvalidInput(f"{entry!r} cannot be the name of a PTX entry")


def prepare_all(members: Sequence[Member], entry: str) -> list[Part]:
    mark = "_"
    while re.search(rf"{re.escape(mark)}[efgs]\d", entry):
        mark += "$"
    return [prepare(member, index, mark) for index, member in enumerate(members)]


def combine(modules: Sequence[str]) -> str:
    """One module that holds the entries of all `modules`, whose names must differ."""
    return print_module(link([parse(text) for text in modules]))


def _single(member: Member, entry: str, register_cap: int | None) -> Fused:
    def finished(function: Function) -> Function:
        if register_cap and function.name == entry:
            threads = thread_bound(function, sizes.product(member.block))
            kept = (d for d in function.directives if d.name not in ("maxnreg", "minnctapersm"))
            cap = registers.directive(register_cap, threads)
            function = replace(function, directives=(*kept, cap))
        return stamp(flatten(function), 0)

    module = make_room(load(member.ptx, member.entry), {entry})
    module = rename(module, {member.entry: entry})
    flat = (finished(i) if isinstance(i, Function) else i for i in module.items)
    ptx = print_module(module := replace(module, items=tuple(flat)))
    reason = "The kernel has no partner."
    launch = member.grid, member.block, member.shared_bytes
    return Fused(ptx, entry, *launch, (), "single", reason, origins(module, ptx))
