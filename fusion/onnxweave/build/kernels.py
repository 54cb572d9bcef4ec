"""From a call's kernels as CUDA C++ to the code that ships: compile, weave, assemble."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnxweave.build.preemption import Form, preemptible_form
from onnxweave.cuda.assemble import Cubin, assemble
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.kernels.generate import ENTRY, Source
from onnxweave.kernels.variants import Variant
from onnxweave.options import STRATEGIES
from onnxweave.planner.regions import Site
from onnxweave.planner.times import variant_taken
from onnxweave.runtime.format import pack_code
from onnxweave.sizes import Evaluator
from onnxweave.weaver import Fused, Member, combine, fuse

# The weaver's two entries in a site's setting.
STRATEGY = "strategy"  # A place in `STRATEGIES`.
REGISTERS = "max_registers"  # 0 leaves it to the weaver.


@dataclass(frozen=True)
class Woven:
    variant: Variant
    fused: Fused
    preemptible: Form | None = None


Kernels = Sequence[Sequence[Woven]]  # For each launch of a site, its variants.


@dataclass(frozen=True)
class Code:
    kernels: Sequence[Kernels]  # For each site of a call.
    cubins: tuple[Cubin, ...]
    image: bytes


def member(source: Source) -> Member:
    ptx = compile_ptx(source.text, source.arch)
    return Member(ptx, ENTRY, (source.blocks, 1, 1), (source.threads, 1, 1))


def typical_variants(site: Site) -> list[Variant]:
    size = Evaluator(site.region.typical)
    return [variant_taken(variants, size) or variants[-1] for variants in site.launches]


def outline(sites: Sequence[Site]) -> Code:
    """Without compiling anything, which is enough to estimate a time."""

    def woven(variant: Variant) -> Woven:
        blocks, threads = zip(*((s.blocks, s.threads) for s in variant.sources), strict=True)
        strategy = "partition" if len(blocks) > 1 else "single"
        grid, block = (sum(blocks), 1, 1), (max(threads), 1, 1)
        return Woven(variant, Fused("", ENTRY, grid, block, 0, (), strategy, ""))

    return Code([[list(map(woven, each)) for each in site.launches] for site in sites], (), b"\0")


def weave(
    sites: Sequence[Site], strategy: str, arch: str | None, is_preemptible: bool = False
) -> list[Kernels]:
    names = (f"onnxweave_fused_v{number}" for number in itertools.count())

    def woven(site: Site, variant: Variant, is_typical: bool, is_first: bool) -> Woven:
        setting = site.setting if is_typical else {}  # It holds only where it was measured.
        measured = dict(enumerate(STRATEGIES)).get(setting.get(STRATEGY) or -1)
        members, cap = list(map(member, variant.sources)), setting.get(REGISTERS) or None
        fused = fuse(members, measured or strategy, next(names), arch, max_registers=cap)
        if measured and len(members) > 1:
            fused = replace(fused, reason="It was the fastest of the strategies that were timed.")
        form = preemptible_form(fused, site.region, is_first, arch) if is_preemptible else None
        return Woven(variant, fused, form)

    def launches(site: Site) -> Iterator[list[Woven]]:
        for step, typical in enumerate(typical_variants(site)):
            yield [woven(site, v, v is typical, not step) for v in site.launches[step]]

    return [list(launches(site)) for site in sites]


def assemble_all(kernels: Sequence[Kernels], architectures: Sequence[str]) -> Code:
    every = [kernel for launches in kernels for variants in launches for kernel in variants]
    forms = [kernel.preemptible for kernel in every if kernel.preemptible]
    ptx = combine([*(k.fused.ptx for k in every), *(form.fused.ptx for form in forms)])
    cubins = tuple(assemble(ptx, arch) for arch in architectures)
    return Code(kernels, cubins, pack_code(ptx, cubins))
