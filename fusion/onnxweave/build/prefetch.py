"""Which launches prefetch the weights of the next, and how much of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis.case import Case
from onnxweave.analysis.contrib_shapes import TOTAL_LENGTH
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.weights import is_weight
from onnxweave.attention.grouped import POSITIONS, is_grouped
from onnxweave.build.sharing import Weaving
from onnxweave.cost.gpus import Target
from onnxweave.cost.prefetch import prefetch_work, time_in_turn
from onnxweave.cost.work import Work
from onnxweave.forecast.calls import steps_taken
from onnxweave.kernels.matrix.tiles import THIN
from onnxweave.planner.calls import Call
from onnxweave.planner.times import products_of
from onnxweave.runtime.plan import Invoke, Launch, LaunchPlan, Pointer, Scalar, Tensor
from onnxweave.sizes import Evaluator, Expr, Size
from onnxweave.weaver import Member
from onnxweave.weaver.prefetch import prefetch_arguments, with_prefetch

_HEADROOM = 2  # Times the bytes of the largest typical size at which it pays.
_MOST_BUFFERS = 12
_PARTS = 8  # The shares of the weights that are tried.
_LEAST_GAIN_US = 0.1  # It costs a further kernel in the file, and in verification.


Planned = tuple[Call, LaunchPlan]


class _Length(NamedTuple):
    """An attention cache's true length, which only the GPU knows: a CUDA graph has the longest."""

    input: int  # Of the call. It holds the last position.
    total: Size  # What the shapes say.


@dataclass(frozen=True)
class Prefetch:
    launch: Launch  # Of the call's plan. A variant of it that prefetches is put before it.
    sizes: Mapping[ir.Value, int]  # How many of each weight's first bytes.
    condition: Size
    work: Work
    limit: tuple[Pointer, Scalar] | None  # It is skipped unless that length is below this.


class _Kernel(NamedTuple):
    """A launch at one set of sizes."""

    works: tuple[Any, ...]
    strategy: str
    results: int  # The elements of the call's first output.
    length: int | None


class _Pair(NamedTuple):
    """Two launches in a row, at the typical sizes at which they meet. Equal layers share one."""

    kernels: tuple[tuple[_Kernel, _Kernel], ...]
    weights: int  # The bytes of the second's.


class _Choice(NamedTuple):
    size: int
    largest: _Kernel  # Of the first launch, among the sizes at which it pays.


def prefetches(plans: Sequence[Planned], weaving: Weaving) -> dict[str, Prefetch]:
    """By the name of the call that does it."""
    cases = [weaving.facts.typical, *map(weaving.facts.case, weaving.other_cases)]
    found, choices, arrived = [], dict[_Pair, _Choice | None](), dict[str, int]()
    for first, second in _neighbours(plans, weaving.facts):
        if meeting := _meeting(first, second, cases, weaving):
            launch, weights, pair = meeting
            # The last of equal layers decides for all: it has had its own weights prefetched.
            choices[pair] = choice = _choose(pair, arrived.get(first[0].name, 0), weaving.targets)
            arrived[second[0].name] = choice.size if choice else 0
            found.append((first, launch, weights, pair))
    return {
        call.name: _prefetch(call, plan, launch, weights, choice, weaving)
        for (call, plan), launch, weights, pair in found
        if (choice := choices[pair])
    }


def with_variant(
    plan: LaunchPlan, ptx: str, prefetch: Prefetch, tensors: Sequence[Tensor], arch: str | None
) -> tuple[LaunchPlan, str]:
    """The plan, which takes the weights as its last inputs, and the new kernel's PTX.

    Without `ptx` there is none, and the plan is good only for an estimate.
    """
    old, blocks = prefetch.launch, sizes.evaluate(prefetch.work.blocks, {})
    arguments = list(old.arguments)
    for number, size in enumerate(prefetch.sizes.values(), len(plan.inputs)):
        arguments.append(Pointer("input", number))
        arguments += (Scalar(value, 32) for value in prefetch_arguments(size, blocks))
    arguments += prefetch.limit or ()
    is_short = sizes.equal(old.preemptible.rounds, 0) if old.preemptible else 1
    condition, work = old.condition * prefetch.condition * is_short, (*old.work, prefetch.work)
    new = replace(old, condition=condition, work=work, preemptible=None)
    if ptx:
        host = Member(ptx, old.entry, old.grid, old.block, old.shared_bytes)
        entry = f"{old.entry}_prefetching"
        fused = with_prefetch(host, len(tensors), blocks, entry, arch, bool(prefetch.limit))
        arguments += (Scalar(value, 32) for value in fused.extra_arguments)
        shape = {name: getattr(fused, name) for name in ("entry", "grid", "block", "shared_bytes")}
        new, ptx = replace(new, arguments=tuple(arguments), **shape), fused.ptx
    plan = plan.with_variants(
        lambda variants: tuple(v for was in variants for v in ((new, was) if was is old else [was]))
    )
    return replace(plan, inputs=(*plan.inputs, *tensors)), ptx


def _neighbours(plans: Sequence[Planned], facts: Facts) -> Iterator[tuple[Planned, Planned]]:
    """Calls of which the second needs the first, with no other launch that does between them."""
    by_node = {item[0].nodes[-1]: item for item in plans}
    fused = {node for call, _ in plans for node in call.nodes}
    for graph in dict.fromkeys(node.graph for node in by_node):
        last, made = None, set[ir.Value | None]()
        for node in graph or ():
            if item := by_node.get(node):
                if last and not made.isdisjoint(item[0].inputs):
                    yield last, item
                last, made = item, {*item[0].outputs}
            elif not (node in fused or made.isdisjoint(node.inputs)):
                last = last if node.outputs[0] in facts.on_host else None


def _meeting(
    first: Planned, second: Planned, cases: Sequence[Case], weaving: Weaving
) -> tuple[Launch, dict[ir.Value, int], _Pair] | None:
    """Where a launch of ours is followed by a product with few rows that reads all its weights."""
    found: list[tuple[tuple[Launch, _Kernel], tuple[Launch, _Kernel]]] = []
    for case in (case for case in cases if _has_few_rows(second[0], case)):
        host, reader = _launches(*first, case, weaving)[-1:], _launches(*second, case, weaving)[:1]
        found += zip(host, reader, strict=False)
    if not found:
        return None
    (launch, _), (reader_launch, kernel) = found[0]
    given = (a for a in reader_launch.arguments if isinstance(a, Pointer) and a.kind == "input")
    values = dict.fromkeys(second[0].inputs[pointer.index] for pointer in given)
    weights = {
        v: v.const_value.nbytes for v in values if is_weight(v) and v.const_value is not None
    }
    total, read = sum(weights.values()), sum(work.weights for work in kernel.works)
    if (
        not isinstance(sizes.product(launch.block), int)
        or not 0 < len(weights) <= _MOST_BUFFERS
        or not weights.keys().isdisjoint(first[0].inputs)
        or total > 1.1 * read  # One is a table, of which it looks up only a part.
    ):
        return None
    kernels = tuple((host[1], reader[1]) for host, reader in found if host[0] is launch)
    return launch, weights, _Pair(kernels, total)


def _has_few_rows(call: Call, case: Case) -> bool:
    problems = [(site, p.problem) for site in call.sites[:1] for p in products_of(site)]
    return bool(problems) and all(
        min(map(site.evaluator(case), (problem.rows, problem.columns))) <= THIN
        for site, problem in problems
    )


def _launches(
    call: Call, plan: LaunchPlan, case: Case, weaving: Weaving
) -> list[tuple[Launch, _Kernel]]:
    """None, if ORT's operators take part."""
    extents = (
        pair
        for value, tensor in zip(call.inputs, plan.inputs, strict=True)
        for pair in zip(tensor.shape, weaving.facts.types[value].shape, strict=True)
    )
    size = Evaluator({own: case.size(ours) for own, ours in extents if isinstance(own, Expr)})
    steps = steps_taken(plan, size, weaving.targets[0])
    if any(isinstance(step, Invoke) for step in steps):
        return []
    length = _length_of(call, weaving.facts)
    extent = size(_results(plan)), length and size(length.total)
    return [
        (step, _Kernel(tuple(work.map_sizes(size) for work in step.work), step.strategy, *extent))
        for step in steps
        if isinstance(step, Launch) and all(map(size, step.grid))
    ]


def _results(plan: LaunchPlan) -> Size:
    return sizes.product(plan.outputs[0].shape)


def _length_of(call: Call, facts: Facts) -> _Length | None:
    node = call.nodes[-1]
    if not is_grouped(node):
        return None
    total = facts.length(node.inputs[TOTAL_LENGTH])
    assert total is not None, "else it would have stayed with ORT"
    return _Length(call.inputs.index(node.inputs[POSITIONS["last_positions"]]), call.bind(total))


@functools.lru_cache(256)
def _choose(pair: _Pair, arrived: int, targets: tuple[Target, ...]) -> _Choice | None:
    """What gains most at the first size, on average, and loses on no target."""

    def gain(size: int, host: _Kernel, reader: _Kernel) -> float:
        fetch = _work(size, host, targets[0])
        each = [
            time_in_turn(host.works, gpu, host.strategy, arrived).microseconds
            - time_in_turn((*host.works, fetch), gpu, host.strategy, arrived).microseconds
            + time_in_turn(reader.works, gpu, reader.strategy).microseconds
            - time_in_turn(reader.works, gpu, reader.strategy, size).microseconds
            for gpu in targets
        ]
        return sum(each) / len(each) if min(each) >= 0 else -math.inf

    most = min(pair.weights, *(gpu.weight_room for gpu in targets))
    sizes_tried = (-(-most * parts // _PARTS) for parts in range(1, _PARTS + 1))
    size = max(sizes_tried, key=lambda size: gain(size, *pair.kernels[0]))
    paying = [host for host, reader in pair.kernels if gain(size, host, reader) >= _LEAST_GAIN_US]
    if pair.kernels[0][0] not in paying:
        return None
    return _Choice(size, max(paying, key=lambda host: sum(work.bytes for work in host.works)))


def _work(size: int, host: _Kernel, gpu: Target) -> Work:
    threads = max(work.threads for work in host.works)
    return prefetch_work(size, threads, gpu, reads_length=host.length is not None)


def _prefetch(
    call: Call,
    plan: LaunchPlan,
    launch: Launch,
    weights: Mapping[ir.Value, int],
    choice: _Choice,
    weaving: Weaving,
) -> Prefetch:
    """A launch with far more to do than at the typical sizes has no time to spare."""
    total, typical = sum(weights.values()), choice.largest
    shares = {value: size * choice.size // total for value, size in weights.items()}
    work = _work(sum(shares.values()), typical, weaving.targets[0])
    results = _results(plan)
    has_few_rows = sizes.less(0, results) * sizes.less(results, THIN * typical.results + 1)
    if not ((length := _length_of(call, weaving.facts)) and typical.length):
        moved, usual = (sum(w.bytes for w in works) for works in (launch.work, typical.works))
        condition = has_few_rows * sizes.less(moved, _HEADROOM * usual + 1)
        return Prefetch(launch, shares, condition, work, None)
    longest = _HEADROOM * typical.length * typical.results // sizes.maximum(results, 1)
    longest = sizes.minimum(longest, 2**31 - 1)
    work = replace(work, bytes=work.bytes * sizes.less(length.total, longest + 1))
    limit = Pointer("input", length.input), Scalar(longest, 32)
    return Prefetch(launch, shares, has_few_rows, work, limit)
