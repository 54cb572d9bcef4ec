"""From a call's kernels as CUDA C++ to the code that ships: compile, weave, assemble."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnxweave.build.preemption import Form, preemptible_form
from onnxweave.build.sharing import Sharing, Weaving, check_shared_memory, sharings
from onnxweave.cuda import turing
from onnxweave.cuda.assemble import Cubin, assemble
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.cuda.targets import PTX_ARCHITECTURE, capability
from onnxweave.kernels.generate import ENTRY, Source
from onnxweave.kernels.matrix.tiles import SHARED_BYTES
from onnxweave.kernels.variants import Variant
from onnxweave.planner.regions import Site
from onnxweave.runtime.format import pack_code
from onnxweave.weaver import Fused, Member, combine, fuse
from onnxweave.weaver.early import FIRST_TARGET


@dataclass(frozen=True)
class Woven:
    variant: Variant
    fused: Fused
    preemptible: Form | None = None

    def forms(self) -> Iterator[Woven]:
        """Itself, and then the same kernel for a GPU that has too little shared memory for that."""
        yield self
        if tight := self.variant.tight:  # Its members lie over one another in shared memory.
            yield Woven(tight, replace(self.fused, shared_bytes=SHARED_BYTES), self.preemptible)


Kernels = Sequence[Sequence[Woven]]  # For each launch of a site, its variants.


@dataclass(frozen=True)
class Code:
    kernels: Sequence[Kernels]  # For each site of a call.
    ptx: str = ""
    early_ptx: str = ""  # For sm_90 and later, if the kernels start early there.
    cubins: tuple[Cubin, ...] = ()
    image: bytes = b"\0"


def member(source: Source) -> Member:
    ptx = compile_ptx(source.text, source.arch)
    return Member(ptx, ENTRY, (source.blocks, 1, 1), (source.threads, 1, 1), source.shared_bytes)


def outline(sites: Sequence[Site], weaving: Weaving) -> Code:
    """Without compiling anything, which is enough to estimate a time."""
    kernels = [
        [list(map(_outlined, launch)) for launch in sharings(site, weaving)] for site in sites
    ]
    return Code(kernels)


def _outlined(sharing: Sharing) -> Woven:
    """Machine code may overrule what `auto` expects, so only a partition is promised."""
    variant, strategy = sharing.variant, sharing.strategy
    reason = sharing.reason or "That strategy was asked for."
    if len(variant.sources) == 1:
        strategy, reason = "single", "The kernel has no partner."
    elif demand := sharing.demand:
        verdict = "optimize may do better" if demand.winners() else "There is no clear gain"
        strategy, reason = "partition", f"{verdict}: {demand.outlook()}."
    blocks, threads = zip(*((s.blocks, s.threads) for s in variant.sources), strict=True)
    grid, block = (sum(blocks), 1, 1), (max(threads), 1, 1)
    shared_bytes = max(source.shared_bytes for source in variant.sources)
    return Woven(variant, Fused("", ENTRY, grid, block, shared_bytes, (), strategy, reason))


def weave(sites: Sequence[Site], weaving: Weaving) -> list[Kernels]:
    names, arch = (f"onnxweave_fused_v{number}" for number in itertools.count()), weaving.arch

    def fused_by(sharing: Sharing) -> Fused:
        members, cap = list(map(member, sharing.variant.sources)), sharing.register_cap
        made = fuse(
            members, sharing.strategy, next(names), arch, max_registers=cap, demand=sharing.demand
        )
        assert isinstance(made.shared_bytes, int)
        if not sharing.variant.tight:
            check_shared_memory(made.strategy, made.shared_bytes, weaving.architectures)
        return replace(made, reason=sharing.reason or made.reason)

    def forms(sharing: Sharing) -> Iterator[tuple[Variant, Fused]]:
        made = fused_by(sharing)
        if made.strategy != "partition" and sharing.similar and sharing.similar != sharing.variant:
            yield sharing.similar, made
            made = fused_by(replace(sharing, strategy="partition"))
        yield sharing.variant, made

    def woven(site: Site, variant: Variant, made: Fused) -> Woven:
        if not weaving.is_preemptible:
            return Woven(variant, made)
        works = [source.work for source in variant.sources]
        return Woven(variant, made, preemptible_form(made, works, site.region.at_typical, arch))

    return [
        [
            [woven(site, *form) for sharing in launch for form in forms(sharing)]
            for launch in sharings(site, weaving)
        ]
        for site in sites
    ]


def linked(kernels: Sequence[Kernels]) -> Code:
    every = [kernel for launches in kernels for variants in launches for kernel in variants]
    forms = [kernel.preemptible for kernel in every if kernel.preemptible]
    ptx = combine([*(k.fused.ptx for k in every), *(form.fused.ptx for form in forms)])
    return Code(kernels, ptx)


def assembled(code: Code, architectures: Sequence[str]) -> Code:
    cubins, image = _packed(code.ptx, code.early_ptx, tuple(architectures))
    return replace(code, cubins=cubins, image=image)


@functools.lru_cache(64)
def _packed(
    ptx: str, early_ptx: str, architectures: tuple[str, ...]
) -> tuple[tuple[Cubin, ...], bytes]:
    """A launch starts early with any image from sm_90 on, so all of those must wait."""
    cubins = tuple(
        assemble(early_ptx if early_ptx and capability(arch) >= FIRST_TARGET else ptx, arch)
        for arch in architectures
    )
    others = [early_ptx] if early_ptx else []
    if PTX_ARCHITECTURE not in architectures and turing.needs_lowering(ptx, PTX_ARCHITECTURE):
        others.append(turing.lowered(ptx))
    return cubins, pack_code(ptx, cubins, others)
