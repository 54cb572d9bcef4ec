"""Checks each group on its real inputs, since a network's last layers can hide a wrong one."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from onnxweave.analysis.facts import Facts
from onnxweave.build.compiled import BuiltCall
from onnxweave.build.early import after_late_writer, starts_early
from onnxweave.build.inject import isolate
from onnxweave.build.launch_plan import launch_plan
from onnxweave.errors import Error, Unsupported
from onnxweave.kernels.lower import spread_choices
from onnxweave.model import protos
from onnxweave.model.foreign import foreign_nodes
from onnxweave.model.workspace import Workspace
from onnxweave.parallel import in_parallel
from onnxweave.planner.calls import Call
from onnxweave.planner.policy import Rejections
from onnxweave.planner.regions import Site
from onnxweave.runtime.flags import LEAVE_WITHOUT_WAITING, RUN
from onnxweave.runtime.plan import Launch
from onnxweave.verification.attention_steps import AttentionSteps
from onnxweave.verification.compare import Verdict, shows_something
from onnxweave.verification.coverage import Sample
from onnxweave.verification.group_sizes import at_other_sizes
from onnxweave.verification.in_place import InPlace
from onnxweave.verification.intermediates import real_inputs, with_weights
from onnxweave.verification.pieces import is_large
from onnxweave.verification.records import Comparison, problem
from onnxweave.verification.reference import Reference
from onnxweave.verification.runner import Device, RunFailed, Runner
from onnxweave.verification.samples import Feeds, random_array
from onnxweave.verification.search import WIDE, Search
from onnxweave.verification.substitutes import front_of

_QUICK_BYTES = 1 << 20  # With more, only the best kernel gets the harsher samples.


@dataclass(frozen=True)
class Unchecked:
    """A group whose original operators run, or give numbers, on no inputs that we have."""

    group: str
    reason: str
    stays_fused: bool = False  # The shape of an empty output is all that there is to get wrong.


@dataclass(frozen=True)
class GroupChecks:
    passed: Sequence[Comparison] = ()
    unchecked: Sequence[str] = ()
    rejections: Rejections = field(default_factory=Rejections)

    @classmethod
    def of(cls, results: Iterable[Comparison | Unchecked], calls: Sequence[Call]) -> GroupChecks:
        passed, unchecked, faults = list[Comparison](), list[str](), dict[str, Error]()
        for result in results:
            if isinstance(result, Unchecked) and result.stays_fused:
                unchecked.append(f"{result.group}: {result.reason}")
            elif isinstance(result, Unchecked):
                faults.setdefault(result.group, Unsupported(result.reason))
            elif result["passed"]:
                passed.append(result)
            else:
                faults[result["subject"]] = Error(problem(result))
        failed = (Rejections.of_fault(c.nodes, faults[c.name]) for c in calls if c.name in faults)
        return cls(passed, unchecked, Rejections.joined(failed))


def check_groups(
    model: onnx.ModelProto,
    calls: Sequence[BuiltCall],
    facts: Facts,
    samples: Sequence[Sample],
    workspace: Workspace,
    device: Device,
) -> Iterator[Comparison | Unchecked]:
    """`model` still has the groups' nodes. A group that no sample reaches gets generated inputs."""
    alike: dict[bytes, list[BuiltCall]] = defaultdict(list)
    for call in calls:
        alike[isolate(model, call, facts).SerializeToString()].append(call)
    real: dict[str, list[tuple[str, list[Any]]]] = defaultdict(list)
    for sample in samples:
        part = model if foreign_nodes(sample.model) else front_of(model)
        present = {node.name for node in protos.all_nodes(part)}
        reached = [call for call in calls if present >= {node.name for node in call.nodes}]
        for call, inputs in real_inputs(part, reached, sample.feeds, workspace):
            real[call.name].append((sample.kind, inputs))

    def checks(equals: Sequence[BuiltCall]) -> Iterator[Comparison | Unchecked]:
        first, *others = equals
        checker = _Checker(model, first, facts, workspace, device)
        try:
            yield from checker.check_thoroughly(real.pop(first.name, []))
        except RunFailed as error:
            reason = f"no inputs to check it with are known: {error}"
            yield from (Unchecked(call.name, reason) for call in equals)
            return
        for call in others:
            for kind, inputs in real.pop(call.name, []):
                with suppress(RunFailed):
                    yield from checker.check(call, kind, with_weights(call, inputs), runners=1)

    # Several groups of a large model would take too much memory.
    is_small = device == "emulator" and not is_large(model)
    for results in in_parallel(lambda equals: list(checks(equals)), alike.values(), is_small):
        yield from results


class _Checker:
    """For the calls that have the same operators and code as `call`."""

    def __init__(
        self,
        model: onnx.ModelProto,
        call: BuiltCall,
        facts: Facts,
        workspace: Workspace,
        device: Device,
    ) -> None:
        self._call, self._facts, self._workspace, self._device = call, facts, workspace, device
        self._alone = isolate(model, call, facts)
        self._reference = Reference(self._alone, workspace)

        def runners(variants: Iterable[BuiltCall], tf32: bool) -> list[Runner]:
            return [
                Runner(isolate(model, form, facts), workspace, device, flag=flag, tf32=tf32)
                for variant in variants
                for form, flag in _each_form(variant)
            ]

        self._runners = runners(_each_variant(replace(call, plan=call.plan.without_tf32())), False)
        self._tf32: tuple[Reference, list[Runner]] | None = None
        if call.plan.has_tf32:
            variants = filter(_starts_with_tf32, _each_variant(call))
            self._tf32 = Reference(self._alone, workspace, tf32=True), runners(variants, True)
        self._steps = AttentionSteps.of(call, facts)
        self._in_place = [
            InPlace(isolate(model, variant, facts), workspace, device)
            for variant in (_each_variant(call) if self._steps else ())
        ]
        self._shown: set[int] = set()  # The outputs that have had a number in some check.
        self._filled: set[int] = set()  # Those that have had an element.

    def check_thoroughly(
        self, real: Sequence[tuple[str, list[Any]]]
    ) -> Iterator[Comparison | Unchecked]:
        """Every kernel, also at other sizes and with values that the model did not bring it."""
        call, facts, base = self._call, self._facts, None
        for kind, inputs in real:
            yield from self.check(call, kind, feeds := with_weights(call, inputs))
            base = base or (None if self._blind() else feeds)
        if base is None:
            base = with_weights(call, made_up_inputs(call, facts))
            try:
                yield from self.check(call, "generated inputs", base)
            except RunFailed:
                if not real:
                    raise
                base = feeds
        fixed = [n for n, v in zip(base, call.inputs, strict=True) if v in facts.constant]
        search = Search([self._alone], [base], self._workspace)
        search.vary(base, [*fixed, *(self._steps.fixed if self._steps else ())], indices=True)
        is_quick = sum(array.nbytes for array in base.values()) <= _QUICK_BYTES
        for kind, feeds in search.found:
            yield from self.check(call, kind, feeds, None if is_quick else 1, is_harsh=True)
        wide = [feeds for kind, feeds in search.found if kind == WIDE] if is_quick else []
        for kind, feeds in self._steps.samples(base) if self._steps else ():
            with suppress(RunFailed):
                yield from self.check(call, kind, feeds)
        for kind, plain, harsh in () if self._steps else at_other_sizes(call, facts, base, wide):
            is_harsh = bool(wide) and search.shows(harsh)
            with suppress(RunFailed):
                yield from self.check(call, kind, harsh if is_harsh else plain, is_harsh=is_harsh)
        for name, is_empty in self._blind().items():
            if not is_empty:
                raise RunFailed(f"{name} is NaN or infinite on all that were tried")
            yield Unchecked(call.name, f"{name!r} is empty on every sample", stays_fused=True)

    def _blind(self) -> dict[str, bool]:
        """The outputs that have not shown a number, and whether each has had no element at all."""
        return {
            str(value.name): number not in self._filled
            for number, value in enumerate(self._call.outputs)
            if number not in self._shown and self._facts.types[value].count != 0
        }

    def check(
        self,
        call: BuiltCall,
        kind: str,
        feeds: Feeds,
        runners: int | None = None,
        is_harsh: bool = False,
    ) -> Iterator[Comparison]:
        """The best `runners` of each form, and each form at its own tolerance."""
        expected = self._reference.runner.run(feeds)
        results = itertools.chain(
            (runner.run(feeds) for runner in self._runners[:runners]),
            (r.run(feeds, expected) for r in self._in_place[:runners] if r.takes(feeds, expected)),
        )
        judged = functools.partial(self._judged, call, kind, feeds, expected, is_harsh)
        yield from judged(self._reference, results)
        if self._tf32 and call is self._call:  # Other layers' weights show nothing new in TF32.
            reference, rounding = self._tf32
            yield from judged(reference, (runner.run(feeds) for runner in rounding[:runners]))

    def _judged(
        self,
        call: BuiltCall,
        kind: str,
        feeds: Feeds,
        expected: list[Any],
        is_harsh: bool,
        reference: Reference,
        results: Iterable[list[Any]],
    ) -> Iterator[Comparison]:
        """Nothing if it passes only because there is nothing to see."""
        names = [str(value.name) for value in call.outputs]
        try:
            verdicts = [
                reference.judge(names, feeds, expected, actual, is_harsh=is_harsh)
                for actual in results
            ]
        except RunFailed as error:
            verdicts = [Verdict(math.inf, problem=f"it did not run: {error}")]
        worst = max(verdicts, key=lambda verdict: (bool(verdict.problem), verdict.error))
        if not worst.problem and any(verdict.is_moot for verdict in verdicts):
            return
        shown = {number for number, result in enumerate(expected) if shows_something(result)}
        self._shown |= shown
        self._filled |= {number for number, result in enumerate(expected) if result.size}
        if shown or worst.problem:
            yield reference.record(call.name, self._device, kind, feeds, worst)


def _each_variant(call: BuiltCall) -> Iterator[BuiltCall]:
    """The call as it ships, then without its best kernels and branches, so that all others run."""
    yield from _without_the_best(call, 0)
    if (other := _spread_otherwise(call)) is not None:
        yield from _without_the_best(other, 1)  # The best assume that rows are spread as planned.


def _starts_with_tf32(call: BuiltCall) -> bool:
    steps = call.plan.branches[0].steps
    return any(step[0].needs_tf32 for step in steps if isinstance(step, tuple))


def _spread_otherwise(call: BuiltCall) -> BuiltCall | None:
    """Rows that are typically whole are always spread, and the reverse, so small samples do."""

    def changed(site: Site) -> Site:
        choices = {
            choice: 1 - site.region.at_typical(choice) for choice in spread_choices(site.region)
        }
        return replace(site, sizes={**site.sizes, **choices})

    if not any(spread_choices(site.region) for site in call.sites):
        return None
    branches = tuple(
        replace(b, steps=tuple(changed(s) if isinstance(s, Site) else s for s in b.steps))
        for b in call.branches
    )
    plan = launch_plan(replace(call, branches=branches), call.code.kernels)
    return replace(call, plan=plan if call.plan.has_tf32 else plan.without_tf32())


def _without_the_best(call: BuiltCall, least: int) -> Iterator[BuiltCall]:
    branches = call.plan.branches
    for first, branch in enumerate(branches):
        rest = replace(call, plan=replace(call.plan, branches=branches[first:]))
        counts = (len(step) for step in branch.steps if isinstance(step, tuple))
        for skipped in range(least, max(counts, default=1)):
            yield _with_variants(rest, functools.partial(_without_first, skipped))


def _without_first(count: int, launches: tuple[Launch, ...]) -> tuple[Launch, ...]:
    return launches[count:] or launches[-1:]


def _with_variants(
    call: BuiltCall, change: Callable[[tuple[Launch, ...]], tuple[Launch, ...]]
) -> BuiltCall:
    return replace(call, plan=call.plan.with_variants(change))


def _each_form(call: BuiltCall) -> Iterator[tuple[BuiltCall, int | None]]:
    """Plain, then preemptible at any size: undisturbed, and left to its finishing launch."""

    def forced(launch: Launch) -> Launch:
        form = launch.preemptible
        return replace(launch, preemptible=form and replace(form, rounds=1))

    yield after_late_writer(call) if starts_early(call) else call, None
    if any(launch.preemptible for launch in call.plan.launches()):
        for flag in (RUN, LEAVE_WITHOUT_WAITING):
            yield _with_variants(call, lambda launches: tuple(map(forced, launches))), flag


def made_up_inputs(call: BuiltCall, facts: Facts) -> list[Any]:
    """None stands for a constant."""
    rng = np.random.default_rng(0)
    return [
        None
        if value.const_value is not None
        else random_array(
            facts.types[value].dtype, tuple(map(facts.at_typical, facts.types[value].shape)), rng
        )
        for value in call.inputs
    ]
