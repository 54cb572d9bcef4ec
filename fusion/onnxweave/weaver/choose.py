"""What `auto` chooses.

`partition` changes the least, so it wins unless the cost model expects a clear gain from another
strategy and no loss, whatever the unknown sizes and trip counts are. That strategy is then
assembled, and must still win with its real registers and the load waits in its machine code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import mean

from onnxweave import sizes
from onnxweave.cuda import sass
from onnxweave.cuda.assemble import assemble
from onnxweave.errors import Error, Unsupported
from onnxweave.kernel import MAX_BLOCK_THREADS
from onnxweave.sizes import Size
from onnxweave.weaver import cost, registers, shared_memory
from onnxweave.weaver.cost import Footprint, Load
from onnxweave.weaver.machines import WARP, Machine
from onnxweave.weaver.members import Fused
from onnxweave.weaver.parts import Part
from onnxweave.weaver.strategies import BY_NAME, Built, assembler_target, build
from onnxweave.weaver.synchronisation import needs

MIN_MEAN_GAIN = 0.05
MAX_LOSS = 0.03
MAX_SIZE_RATIO = 2
_PORTABLE_SHARED_BYTES = 63 << 10  # What a block may have on every GPU, less room for padding.
_RIVALS = ("weave", "sequential", "split")
_WAVES = (0.25, 32)  # The sizes at which a grid known only at run time is judged.
_FEW_TRIPS, _SOME_TRIPS, _MANY_TRIPS = 1, 8, 64


@dataclass(frozen=True)
class _Forecast:
    """Time saved against `partition`, as a share of it."""

    mean: float
    worst: float

    @property
    def wins(self) -> bool:
        return self.mean >= MIN_MEAN_GAIN and self.worst >= -MAX_LOSS

    def __str__(self) -> str:
        def saved(share: float) -> str:
            amount = f"{abs(share):.0%} {'less' if share >= 0 else 'more'}"
            return f"{amount if round(share, 2) else 'the same'} time"

        spread = round(self.mean, 2) != round(self.worst, 2)
        return saved(self.mean) + f" (at worst {saved(self.worst)})" * spread


class _Model:
    def __init__(self, parts: Sequence[Part], machine: Machine) -> None:
        self.parts, self.machine = parts, machine
        self.registers = [registers.pressure(part.entry) for part in parts]
        self.cases = list(self._cases())

    def footprint(self, strategy: str) -> Footprint:
        """As expected from the members' PTX."""
        threads = [-(-part.thread_bound // WARP) * WARP for part in self.parts]
        shared = [shared_memory.footprint(part) for part in self.parts]
        together = sum(self.registers) - registers.OVERHEAD * (len(self.parts) - 1)
        return Footprint(
            sum(threads) if strategy == "split" else max(threads),
            together if strategy == "weave" else max(self.registers),
            max(shared) if strategy in ("partition", "sequential") else sum(shared),
        )

    def forecast(self, strategy: str, footprint: Footprint, baseline: Footprint) -> _Forecast:
        gains = [
            1
            - cost.cycles(strategy, loads, footprint, self.machine)
            / cost.cycles("partition", loads, baseline, self.machine)
            for loads in self.cases
        ]
        return _Forecast(mean(gains), min(gains))

    def _cases(self) -> Iterator[list[Load]]:
        parts, machine = self.parts, self.machine
        looping = [index for index, part in enumerate(parts) if part.flow.loops]
        trips = [[_SOME_TRIPS] * len(parts)]
        for index in looping[:2]:
            trips.append([_MANY_TRIPS if n == index else _FEW_TRIPS for n in range(len(parts))])
        # Waits overlap in straight-line code, or in loops that are jammed.
        alike = len(looping) in (0, len(parts))
        overlaps = [alike and not (needs(part.instructions) or part.called) for part in parts]
        warps = [max(-(-part.thread_bound // WARP), 1) for part in parts]
        for counts in trips:
            works = [cost.work(p.flow, n, machine) for p, n in zip(parts, counts, strict=True)]
            for grids in self._grids(machine.sms * machine.threads // WARP // max(warps)):
                yield list(map(Load, works, grids, warps, overlaps))

    def _grids(self, wave: int) -> Iterator[list[int]]:
        counts = [part.blocks for part in self.parts]
        if known := [count for count in counts if isinstance(count, int)]:
            yield [count if isinstance(count, int) else max(known) for count in counts]
            return
        for waves in _WAVES:
            yield [int(wave * waves)] * len(counts)
            if len(set(counts)) > 1:
                yield [
                    int(wave * waves) // (MAX_SIZE_RATIO if c != counts[0] else 1) for c in counts
                ]


def choose(parts: Sequence[Part], entry: str, machine: Machine) -> Fused:
    try:
        plain = build(parts, BY_NAME["partition"], entry, machine)
    except Unsupported as refusal:
        return _any_other(parts, entry, machine, refusal)
    if not (_comparable([p.blocks for p in parts]) and _comparable([p.threads for p in parts])):
        return plain.because("the members' launches may differ widely in size")
    model = _Model(parts, machine)
    baseline = model.footprint("partition")
    forecasts = {
        name: model.forecast(name, footprint, baseline)
        for name in _RIVALS
        if (footprint := model.footprint(name)).threads <= MAX_BLOCK_THREADS
        and footprint.shared_bytes <= max(baseline.shared_bytes, _PORTABLE_SHARED_BYTES)
    }
    ranked = sorted(forecasts, key=lambda name: -forecasts[name].mean)
    objections = []
    for name in (name for name in ranked if forecasts[name].wins):
        try:
            rival = build(parts, BY_NAME[name], entry, machine)
            return rival.because(_confirm(model, rival, plain))
        except Unsupported as objection:
            objections.append(f"under {name} {objection}")
    best = f"the best other strategy, {ranked[0]}, is estimated to take {forecasts[ranked[0]]}"
    return plain.because(
        "; ".join(objections) or f"{best} on {machine.arch}, which is no clear gain"
    )


def _confirm(model: _Model, rival: Built, plain: Built) -> str:
    """Why `rival` is better, going by its machine code. Raises `Unsupported` if it is not."""
    fused, name = rival.fused, rival.strategy.name
    if rival.notes:
        raise Unsupported(rival.notes[0])
    if rival.shared_bytes > max(plain.shared_bytes, shared_memory.DEFAULT_LIMIT):
        raise Unsupported(
            f"a block would have to opt in to {rival.shared_bytes} bytes of shared memory"
        )
    arch = assembler_target(model.parts, model.machine)
    try:
        cubin, other = assemble(fused.ptx, arch), assemble(plain.fused.ptx, arch)
    except Error as refusal:
        raise Unsupported(f"the machine code could not be checked ({refusal})") from None
    own, theirs = cubin.resources[fused.entry], other.resources[fused.entry]
    if own.spill_bytes > theirs.spill_bytes:
        raise Unsupported(f"a thread would spill {own.spill_bytes} bytes of registers")
    footprint = replace(
        model.footprint(name), registers=own.registers, shared_bytes=rival.shared_bytes
    )
    facts = f"{own.registers} registers against {theirs.registers}"
    straight = not any(part.flow.loops for part in model.parts)
    if name == "weave" and straight and sass.is_available():
        footprint = replace(footprint, waits=sass.load_waits(cubin, fused.entry))
        facts += f" and {footprint.waits} load wait{'s' * (footprint.waits != 1)} in a row"
    baseline = replace(model.footprint("partition"), registers=theirs.registers)
    forecast = model.forecast(name, footprint, baseline)
    verdict = f"its machine code for {arch} has {facts}, and is estimated to take {forecast}"
    if not forecast.wins:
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


def _comparable(counts: Sequence[Size]) -> bool:
    """Whether all are known, or none can be more than `MAX_SIZE_RATIO` times another."""
    distinct = set(counts)
    return all(isinstance(count, int) for count in distinct) or all(
        a == b or sizes.is_nonnegative(a * MAX_SIZE_RATIO - b) for a in distinct for b in distinct
    )
