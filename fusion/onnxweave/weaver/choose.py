"""What `auto` chooses.

`partition` changes the least, so it wins unless the model of time expects a clear gain from another
strategy. That strategy is then assembled, and must still win with what its code shows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from onnxweave.cuda import sass
from onnxweave.cuda.assemble import assemble
from onnxweave.errors import Error, Unsupported
from onnxweave.weaver import shared_memory
from onnxweave.weaver.machines import Machine
from onnxweave.weaver.members import Fused
from onnxweave.weaver.parts import Part
from onnxweave.weaver.ranking import Demand, Works
from onnxweave.weaver.strategies import BY_NAME, Built, assembler_target, build
from onnxweave.weaver.synchronisation import needs
from onnxweave.weaver.work import branching, work_of
from onnxweave.wording import counted

_FEW_TRIPS, _SOME_TRIPS, _MANY_TRIPS = 1, 8, 64


def choose(parts: Sequence[Part], entry: str, machine: Machine, demand: Demand | None) -> Fused:
    try:
        plain = build(parts, BY_NAME["partition"], entry, machine)
    except Unsupported as refusal:
        return _any_other(parts, entry, machine, refusal)
    if not (demand := demand or _read_demand(parts, machine)):
        return plain.because("the sizes of the members' launches are not known")
    objections = []
    for name in demand.winners():
        try:
            if name == "weave" and not (gain := demand.gain(name, _as_woven(parts))).is_clear:
                raise Unsupported(f"its branches and waits are estimated to take {gain}")
            rival = build(parts, BY_NAME[name], entry, machine)
            return rival.because(_confirm(parts, demand, machine, rival, plain))
        except Unsupported as objection:
            objections.append(f"under {name} {objection}")
    return plain.because("; ".join(objections) or f"there is no clear gain: {demand.outlook()}")


def _read_demand(parts: Sequence[Part], machine: Machine) -> Demand | None:
    """From the PTX, which does not show how often its loops run."""
    grids = [part.blocks for part in parts if isinstance(part.blocks, int)]
    if len(grids) < len(parts):
        return None
    looping, places = [n for n, part in enumerate(parts) if part.flow.loops], range(len(parts))
    uneven = ([_MANY_TRIPS if n == long else _FEW_TRIPS for n in places] for long in looping[:2])
    typical, *others = (
        tuple(map(work_of, parts, grids, trips)) for trips in ([_SOME_TRIPS] * len(parts), *uneven)
    )
    return Demand((machine.gpu,), (typical,), tuple(others))


def _as_woven(parts: Sequence[Part], least_waits: int = 0) -> Callable[[Works], Works]:
    """Every thread runs every path. Waits overlap in straight-line code, or in jammed loops."""
    alike = len({bool(part.flow.loops) for part in parts}) == 1
    overlapping = [alike and not (needs(part.instructions) or part.called) for part in parts]
    paths = list(map(branching, parts))

    def changed(works: Sequence[Any]) -> Works:
        threads = max(work.threads for work in works)
        trips = [(work.round_trips, o) for work, o in zip(works, overlapping, strict=True)]
        waits = max((n for n, o in trips if o), default=0) + sum(n for n, o in trips if not o)
        return tuple(
            replace(
                work,
                issued=round(max(work.issued, work.operations) * share * threads / work.threads),
                ordinary=round(work.ordinary * share * threads / work.threads),
                round_trips=max(waits, least_waits),
            )
            for work, share in zip(works, paths, strict=True)
        )

    return changed


def _confirm(
    parts: Sequence[Part], demand: Demand, machine: Machine, rival: Built, plain: Built
) -> str:
    """Why `rival` is better, going by its machine code. Raises `Unsupported` if it is not."""
    fused, name = rival.fused, rival.strategy.name
    if rival.notes:
        raise Unsupported(rival.notes[0])
    if rival.shared_bytes > max(plain.shared_bytes, shared_memory.DEFAULT_LIMIT):
        raise Unsupported(
            f"a block would have to opt in to {rival.shared_bytes} bytes of shared memory"
        )
    arch = assembler_target(parts, machine)
    try:
        cubin, other = assemble(fused.ptx, arch), assemble(plain.fused.ptx, arch)
    except Error as refusal:
        raise Unsupported(f"the machine code could not be checked ({refusal})") from None
    own, theirs = cubin.resources[fused.entry], other.resources[fused.entry]
    if own.spill_bytes > theirs.spill_bytes:
        raise Unsupported(f"a thread would spill {own.spill_bytes} bytes of registers")
    facts, waits = f"{own.registers} registers against {theirs.registers}", 0
    if name == "weave" and not any(part.flow.loops for part in parts) and sass.is_available():
        waits = sass.load_waits(cubin, fused.entry)
        facts += f" and {counted(waits, 'load wait')} in a row"
    changed = _as_woven(parts, waits) if name == "weave" else tuple
    gain = demand.gain(name, changed, (own.registers, theirs.registers))
    verdict = f"its machine code for {arch} has {facts}, and is estimated to take {gain}"
    if not gain.is_clear:
        raise Unsupported(f"{verdict}, which is no clear gain")
    return f"{verdict} than a partition of the blocks"


def _any_other(parts: Sequence[Part], entry: str, machine: Machine, refusal: Unsupported) -> Fused:
    refusals = {str(refusal): None}
    for name in ("sequential", "split"):
        try:
            return build(parts, BY_NAME[name], entry, machine).because(f"under partition {refusal}")
        except Unsupported as another:
            refusals[str(another)] = None
    raise Unsupported(f"no strategy can be used: {'; '.join(refusals)}")
