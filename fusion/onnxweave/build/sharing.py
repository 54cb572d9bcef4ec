"""How the members of a launch are to share it, as far as can be said without their code."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from onnxweave import sizes
from onnxweave.analysis.case import Shapes
from onnxweave.analysis.facts import Facts
from onnxweave.cost.chips import CHIPS
from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import footprint
from onnxweave.errors import Unsupported
from onnxweave.kernels.variants import Variant
from onnxweave.options import STRATEGIES
from onnxweave.planner.ranges import probes_of
from onnxweave.planner.regions import Site
from onnxweave.planner.times import variant_taken
from onnxweave.sizes import Evaluator, Size
from onnxweave.weaver.ranking import Demand, Works

# The weaver's two entries in a site's setting.
STRATEGY = "strategy"  # A place in `STRATEGIES`.
REGISTERS = "max_registers"  # 0 leaves it to the weaver.


@dataclass(frozen=True)
class Weaving:
    """What kernels are woven for."""

    facts: Facts
    strategy: str
    architectures: Sequence[str] = ()
    arch: str | None = None  # The one to schedule for.
    targets: tuple[Target, ...] = ()
    other_cases: Sequence[Shapes] = ()  # Beside the typical one of `facts`.
    is_preemptible: bool = False


@dataclass(frozen=True)
class Sharing:
    variant: Variant
    strategy: str
    reason: str = ""  # In place of the weaver's.
    register_cap: int | None = None
    demand: Demand | None = None  # For `auto`, as is the next.
    similar: Variant | None = None  # The sizes that another strategy than a partition may take.


def typical_variants(site: Site) -> list[Variant]:
    size = Evaluator(site.region.typical)
    return [variant_taken(variants, size) or variants[-1] for variants in site.launches]


def works_at(variant: Variant, size: Evaluator) -> Works:
    return tuple(source.work.map_sizes(size) for source in variant.sources)


def sharings(site: Site, weaving: Weaving) -> list[list[Sharing]]:
    """For each variant of each launch. Raises `Unsupported` if a forced strategy cannot fit."""
    return [
        [_sharing(site, variant, variant is typical, weaving) for variant in variants]
        for variants, typical in zip(site.launches, typical_variants(site), strict=True)
    ]


def check_shared_memory(strategy: str, needed: int, architectures: Sequence[str]) -> None:
    if small := _too_small(needed, architectures):
        raise Unsupported(
            f"strategy {strategy!r} needs {needed} bytes of shared memory in a block, and "
            f"{small} has {CHIPS[small].block_shared_bytes}: choose another strategy or arch"
        )


def _too_small(needed: int, architectures: Sequence[str]) -> str | None:
    return next((arch for arch in architectures if CHIPS[arch].block_shared_bytes < needed), None)


def _sharing(site: Site, variant: Variant, is_typical: bool, weaving: Weaving) -> Sharing:
    setting = site.setting if is_typical else {}  # It holds only where it was measured.
    plain = Sharing(variant, weaving.strategy, register_cap=setting.get(REGISTERS) or None)
    if len(variant.sources) == 1:
        return plain
    measured = dict(enumerate(STRATEGIES)).get(setting.get(STRATEGY) or -1)
    if tight := variant.tight:
        if (measured or weaving.strategy) in ("auto", "partition"):
            reason = "Each block runs one member, so that it has all the shared memory."
            return replace(plain, strategy="partition", reason=reason)
        variant, plain = tight, replace(plain, variant=tight)
    works = works_at(variant, Evaluator(site.region.typical))
    if measured and not _too_small(footprint(works, measured).shared_bytes, weaving.architectures):
        reason = "It was the fastest of the strategies that were timed."
        return replace(plain, strategy=measured, reason=reason)
    if weaving.strategy != "auto":
        needed = footprint(works, weaving.strategy).shared_bytes
        check_shared_memory(weaving.strategy, needed, weaving.architectures)
        return plain
    if not is_typical:
        return replace(plain, strategy="partition", reason="It is for other sizes.")
    similar = replace(variant, condition=variant.condition * _is_like_typical(site, variant))
    return replace(plain, demand=_demand(site, similar, works, weaving), similar=similar)


def _is_like_typical(site: Site, variant: Variant) -> Size:
    """With few blocks, or one member with most of them, a partition fills the GPU better."""
    grids, typical = [source.blocks for source in variant.sources], site.region.at_typical
    total = sum(grids)
    shares = (sizes.less(typical(own) * total, 2 * own * typical(total)) for own in grids)
    return sizes.less(typical(total), 2 * total) * sizes.product(shares)


def _demand(site: Site, variant: Variant, lead: Works, weaving: Weaving) -> Demand:
    def where_it_applies(every: Iterable[Evaluator]) -> tuple[Works, ...]:
        conditions = [variant.condition, *(c for c, _ in site.region.conditions())]
        found = (works_at(variant, size) for size in every if all(map(size, conditions)))
        return tuple(dict.fromkeys(found))

    cases = map(site.evaluator, map(weaving.facts.case, weaving.other_cases))
    demand = Demand(weaving.targets, (lead, *where_it_applies(cases)))
    if not demand.winners():
        return demand
    probes = map(site.evaluator, probes_of(site, weaving.facts))
    return replace(demand, others=where_it_applies(probes))
