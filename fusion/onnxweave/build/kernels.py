"""From a region to the code and the launch plan of its call: generate, weave, assemble."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxweave import sizes
from onnxweave.build.inject import Call
from onnxweave.build.preemption import Form, preemptible_form
from onnxweave.cuda.assemble import Cubin, assemble
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.errors import InvalidInput
from onnxweave.kernels.generate import ENTRY, Source
from onnxweave.kernels.lower import scratch_bytes
from onnxweave.kernels.region import Region
from onnxweave.kernels.settings import choices, tuned
from onnxweave.kernels.variants import Variant, variants
from onnxweave.options import STRATEGIES
from onnxweave.planner.regions import Site
from onnxweave.runtime.format import pack_code
from onnxweave.runtime.plan import (
    Branch,
    Check,
    Launch,
    LaunchPlan,
    Pointer,
    Preemptible,
    Scalar,
    Tensor,
)
from onnxweave.sizes import Size
from onnxweave.weaver import Fused, Member, combine, fuse

# A tuner's choices for a region: those of its kernels, and the weaver's two. Empty is the default.
Setting = Mapping[str, int]
STRATEGY = "strategy"  # A place in `STRATEGIES`.
REGISTERS = "max_registers"  # 0 leaves it to the weaver.


@dataclass(frozen=True)
class Generated:
    variant: Variant
    members: tuple[Member, ...]
    is_typical: bool  # Whether the runtime takes this variant at the typical sizes.


@dataclass(frozen=True)
class Woven:
    variant: Variant
    fused: Fused
    preemptible: Form | None = None


@dataclass(frozen=True)
class Built:
    launches: tuple[tuple[Woven, ...], ...]  # The variants of each, best first.
    cubins: tuple[Cubin, ...]
    code: bytes


def with_setting(site: Site, setting: Setting) -> Site:
    """A key such as `0.width` is a setting of the region's first part."""
    by_part: dict[str, dict[str, int]] = defaultdict(dict)
    for key, value in setting.items():
        if key not in (STRATEGY, REGISTERS):
            part, _, name = key.partition(".")
            by_part[part][name] = value
    if not by_part:
        return site
    known = {str(n): [c.setting for c in found] for n, found in enumerate(choices(site.region))}
    if any(own not in known.get(part, ()) for part, own in by_part.items()):
        raise InvalidInput(f"the tuning database has a setting that no kernel has: {dict(setting)}")
    return replace(site, region=tuned(site.region, {int(n): own for n, own in by_part.items()}))


def generate(region: Region, typical_only: bool = False) -> list[list[Generated]]:
    def member(source: Source) -> Member:
        ptx = compile_ptx(source.text, source.arch)
        return Member(ptx, ENTRY, (source.blocks, 1, 1), (source.threads, 1, 1))

    def generated(launch: Sequence[Variant]) -> Iterator[Generated]:
        typical = next((v for v in launch if region.at_typical(v.condition)), launch[-1])
        for variant in [typical] if typical_only else launch:
            yield Generated(variant, tuple(map(member, variant.sources)), variant is typical)

    return [list(generated(launch)) for launch in variants(region)]


def weave(
    launches: Sequence[Sequence[Generated]],
    strategy: str,
    setting: Setting | None = None,
    arch: str | None = None,
) -> list[list[Woven]]:
    """`setting` holds only for the variants that it was measured on."""
    names = (f"onnxweave_fused_v{number}" for number in itertools.count())

    def woven(generated: Generated) -> Woven:
        chosen = setting if setting and generated.is_typical else {}
        measured = dict(enumerate(STRATEGIES)).get(chosen.get(STRATEGY) or -1)
        cap = chosen.get(REGISTERS) or None
        fused = fuse(generated.members, measured or strategy, next(names), arch, max_registers=cap)
        if measured and len(generated.members) > 1:
            fused = replace(fused, reason="It was the fastest of the strategies that were timed.")
        return Woven(generated.variant, fused)

    return [list(map(woven, launch)) for launch in launches]


def with_preemptible(
    launches: Sequence[Sequence[Woven]], region: Region, arch: str | None
) -> list[list[Woven]]:
    return [
        [replace(k, preemptible=preemptible_form(k.fused, region, not step, arch)) for k in launch]
        for step, launch in enumerate(launches)
    ]


def typical_call(site: Site, setting: Setting, strategy: str, arch: str) -> Call:
    """With only the variants that a measurement needs."""
    site = with_setting(site, setting)
    generated = generate(site.region, typical_only=True)
    built = assemble_all(weave(generated, strategy, setting, arch), [arch])
    return Call("typical", site, built.code, launch_plan(site, built.launches))


def assemble_all(launches: Sequence[Sequence[Woven]], architectures: Sequence[str]) -> Built:
    kernels = [kernel for launch in launches for kernel in launch]
    forms = [kernel.preemptible for kernel in kernels if kernel.preemptible]
    ptx = combine([*(k.fused.ptx for k in kernels), *(form.fused.ptx for form in forms)])
    cubins = tuple(assemble(ptx, arch) for arch in architectures)
    return Built(tuple(map(tuple, launches)), cubins, pack_code(ptx, cubins))


def launch_plan(site: Site, launches: Sequence[Sequence[Woven]]) -> LaunchPlan:
    def bound(size: Size) -> Size:
        return sizes.substitute(size, site.bindings)

    def extents(shape: tuple[Size, Size, Size]) -> tuple[Size, Size, Size]:
        return bound(shape[0]), bound(shape[1]), bound(shape[2])

    region = site.region
    scratch = scratch_bytes(region)
    pointers = {
        **{tensor: Pointer("input", tensor) for tensor in range(region.input_count)},
        **{tensor: Pointer("output", number) for number, tensor in enumerate(region.outputs)},
        **{
            len(region.tensors) + number: Pointer("scratch", number)
            for number in range(len(scratch))
        },
    }

    def preemptible(form: Form, arguments: tuple[Pointer | Scalar, ...]) -> Preemptible:
        extras = (Scalar(bound(value), 32) for value in form.fused.extra_arguments)
        counts = bound(form.rounds), bound(form.finishing_blocks)
        return Preemptible(form.fused.entry, (*arguments, *extras), *counts)

    def launch(kernel: Woven) -> Launch:
        arguments = tuple(
            Scalar(bound(argument.value), argument.bits)
            if isinstance(argument, Scalar)
            else argument
            for argument in _arguments(kernel, pointers)
        )
        return Launch(
            entry=kernel.fused.entry,
            grid=extents(kernel.fused.grid),
            block=extents(kernel.fused.block),
            arguments=arguments,
            shared_bytes=bound(kernel.fused.shared_bytes),
            condition=bound(kernel.variant.condition),
            alignment=kernel.variant.alignment,
            preemptible=preemptible(kernel.preemptible, arguments) if kernel.preemptible else None,
        )

    outputs = (region.tensors[tensor] for tensor in region.outputs)
    conditions = {bound(condition): message for condition, message in _conditions(site)}
    steps = tuple(tuple(map(launch, kernels)) for kernels in launches)
    return LaunchPlan(
        inputs=tuple(Tensor(kind.dtype, kind.shape) for kind in site.input_types),
        outputs=tuple(Tensor(kind.dtype, tuple(map(bound, kind.shape))) for kind in outputs),
        branches=(Branch(1, steps, tuple(map(bound, scratch))),),
        checks=tuple(Check(*item) for item in conditions.items() if item[0] != 1),
    )


def _arguments(kernel: Woven, pointers: Mapping[int, Pointer]) -> Iterator[Pointer | Scalar]:
    for source in kernel.variant.sources:
        yield from (pointers[tensor] for tensor in source.tensors)
        yield from (Scalar(value, 64 if bits == 64 else 32) for value, bits in source.scalars)
    yield from (Scalar(value, 32) for value in kernel.fused.extra_arguments)


def _conditions(site: Site) -> Iterator[tuple[Size, str]]:
    """Together they keep every access in bounds, whatever arrives."""
    yield from site.region.conditions()
    yield from site.index_checks
    for expected, actual in zip(
        site.region.tensors[: site.region.input_count], site.input_types, strict=False
    ):
        for extents in zip(expected.shape, actual.shape, strict=True):
            yield sizes.equal(*extents), "the shapes of its inputs do not belong together"
