"""Looks for samples that exercise what the first ones do not, and knows what none does."""

from __future__ import annotations

import hashlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxweave.model import protos
from onnxweave.model.normalise import freeze_inputs, normalise
from onnxweave.model.workspace import Workspace, data_bytes
from onnxweave.passes.simplify import simplify
from onnxweave.verification import variations
from onnxweave.verification.compare import shows_something
from onnxweave.verification.goals import Branch, Goal, Goals
from onnxweave.verification.probes import with_branches, with_probes
from onnxweave.verification.runner import RunFailed, Runner, TooLong
from onnxweave.verification.samples import Feeds

WIDE = "widely spread values"

# A search makes as many runs as fit its work, in bytes of weights and their like.
_WORK, _WORK_OF_A_NODE, _WORK_OF_AN_INPUT_BYTE = 1 << 31, 1 << 14, 256
_FEWEST_RUNS, _MOST_RUNS = 6, 160
_MOST_SECONDS = 60
_MOST_HASHED = 1 << 20
# An epsilon shows only beside tiny values, and a guard against overflow only with huge ones.
_EXTREMES = ("tiny values", 2.0**-9), ("huge values", 2.0**9)
_ENOUGH_ELEMENTS, _RUNS_FOR_A_REPEAT = 512, 8
# A changed sample may keep a Loop from ending. After a few such, the search gives up.
_LOOP_SECONDS, _SLOWDOWN, _MOST_OVERRUNS = 0.5, 10, 2


@dataclass(frozen=True)
class Seen:
    met: frozenset[Goal | int]  # A number stands for an output that shows something.
    hazards: frozenset[Goal]


class Probed:
    """A model that tells which of its goals a sample meets."""

    def __init__(
        self, model: onnx.ModelProto, workspace: Workspace, frozen: Feeds | None = None
    ) -> None:
        """`frozen` has the only shapes that the model must take."""
        simple = normalise(model, workspace)
        shapes = {name: array.shape for name, array in (frozen or {}).items()}
        freeze_inputs(simple, shapes)
        simplify(simple, shapes)
        self.goals = Goals(simple.graph)
        self.model, self._workspace = workspace.serialize(simple), workspace
        goals = [*self.goals.wanted, *self.goals.hazards]
        self._probed, self._order = with_probes(protos.copy(self.model), goals)
        self.runner = Runner(self._probed, workspace)
        self.overruns = 0

    def observe(
        self, feeds: Feeds, seconds: float | None = None, forced: Sequence[Branch] = ()
    ) -> Seen | None:
        """None if the model refuses the sample. One that shows in no output meets no goal."""
        runner = Runner(with_branches(self._probed, forced), self._workspace) if forced else None
        try:
            *results, flags = (runner or self.runner).run(feeds, seconds)
        except RunFailed as error:
            self.overruns += isinstance(error, TooLong)
            return None
        met = {goal for goal, flag in zip(self._order, flags, strict=True) if flag > 0}
        hazards = frozenset(met.intersection(self.goals.hazards))
        shown = {number for number, result in enumerate(results) if shows_something(result)}
        return Seen(frozenset([*shown, *(met - hazards)] if shown else []), hazards)

    def measure(
        self, gauges: Sequence[Goal], samples: Sequence[Feeds]
    ) -> list[dict[Goal, float]] | None:
        bodies = [goal for goal in self.goals.wanted if goal.body is not None]
        model, order = with_probes(protos.copy(self.model), [*bodies, *gauges])
        runner = Runner(model, self._workspace)
        try:
            return [dict(zip(order, runner.run(feeds)[-1], strict=True)) for feeds in samples]
        except RunFailed:
            return None


class Search:
    """`found` has each new sample with what is particular to it."""

    def __init__(
        self,
        models: Sequence[onnx.ModelProto],
        samples: Sequence[Feeds],
        workspace: Workspace,
        static: bool = False,
    ) -> None:
        """The first model is the original. What the others test for is sought too."""
        self.found: list[tuple[str, Feeds]] = []
        self.probed = [Probed(m, workspace, samples[0] if static else None) for m in models]
        self._outputs = range(len(models[0].graph.output))
        self._met: set[Goal | int] = set()
        self._hazards: set[Goal] = set()
        self._tried = set(map(_digest, samples))
        start = time.monotonic()
        for probed, feeds in itertools.product(self.probed, samples):
            if seen := probed.observe(feeds):
                self._met |= seen.met
                self._hazards |= seen.hazards
        self._runs, self._patience = _affordable_runs(models[0], samples[0]), None
        if self.probed[0].runner.first_limit:  # The work of a Loop shows only in its time.
            seconds = time.monotonic() - start
            self._runs = max(_FEWEST_RUNS, min(self._runs, int(_LOOP_SECONDS / seconds)))
            self._patience = _SLOWDOWN * seconds + _LOOP_SECONDS

    def vary(self, base: Feeds, fixed: Collection[str] = (), indices: bool = False) -> list[str]:
        """Adds harsher forms of `base`, then any that meet more goals. Returns what was refused.

        Inputs that are `fixed` keep their values, and unless `indices` is set, so do indices that
        no goal needs.
        """
        numbers = [name for name, array in base.items() if array.dtype.kind not in "OSUc"]
        masks = [n for n in numbers if n not in fixed and variations.is_mask(n, base[n])]
        setters = {name for probed in self.probed for name in probed.goals.size_setters}
        free = [name for name in numbers if name not in {*fixed, *masks, *setters}]
        refused = []
        for feeds in variations.with_whole_rows(base, masks) if masks else ():
            if not self.add("whole rows of a mask alike", [feeds]):
                refused = ["the model refuses a mask with a whole row alike, or gives only NaN"]
        kept = () if indices else self.probed[0].goals.indices
        if wide := [name for name in free if name not in kept or variations.is_float(base[name])]:
            self._widen(base, wide)
        switches = [name for name in masks if base[name].dtype.kind == "b"]
        self.seek("values that reach a test", lambda: self._candidates(base, free, switches))
        return refused

    def add(self, kind: str, candidates: Iterable[Feeds], only_if_new: bool = False) -> bool:
        """Takes the first that the original runs, without a hazard that the first samples lack."""
        for feeds in candidates:
            if any(probed.overruns >= _MOST_OVERRUNS for probed in self.probed):
                break
            if (digest := _digest(feeds)) in self._tried:
                return True
            self._runs -= only_if_new
            seen = self.probed[0].observe(feeds, self._patience)
            if only_if_new:
                self._tried.add(digest)
            if seen and seen.met and seen.hazards <= self._hazards:
                others = (probed.observe(feeds, self._patience) for probed in self.probed[1:])
                goals = (g for other in others if other for g in other.met if isinstance(g, Goal))
                met = seen.met.union(goals)
                if not (only_if_new and met <= self._met):
                    self._met |= met
                    self._tried.add(digest)
                    self.found.append((kind, feeds))
                    return True
        return False

    def count(self, feeds: Feeds) -> None:
        """For a sample that is run anyway: what it meets need not be sought."""
        for probed in self.probed if self._is_open() else ():
            if seen := probed.observe(feeds):
                self._met |= {
                    g for g in seen.met if isinstance(g, Goal) or probed is self.probed[0]
                }

    def shows(self, feeds: Feeds) -> bool:
        seen = self.probed[0].observe(feeds, self._patience)
        return bool(seen and seen.met and seen.hazards <= self._hazards)

    def seek(self, kind: str, candidates: Callable[[], Iterator[Feeds]]) -> None:
        end = time.monotonic() + _MOST_SECONDS
        for feeds in candidates() if self._is_open() else ():
            self.add(kind, [feeds], only_if_new=True)
            if self._runs <= 0 or time.monotonic() > end or not self._is_open():
                return

    def force(self, goal: Goal, feeds: Feeds) -> bool:
        """Whether every model shows that branch when made to take it. It then counts as met."""
        met: set[Goal | int] = set()
        for probed in self.probed:
            seen = probed.observe(feeds, self._patience, goal.path)
            goals = [other for other in (seen.met if seen else ()) if isinstance(other, Goal)]
            if not any(other.path == goal.path for other in goals):
                return False
            met.update(goals)
        self._met |= met
        return True

    def unmet(self, model: int | None = None) -> list[Goal]:
        """Without those in a body that never ran."""
        chosen = self.probed if model is None else [self.probed[model]]
        return [
            goal
            for probed in chosen
            for goal in probed.goals.wanted
            if goal not in self._met and (goal.parent is None or goal.parent in self._met)
        ]

    def close(self) -> None:
        for probed in self.probed:
            probed.runner.close()

    def _widen(self, base: Feeds, names: Sequence[str]) -> None:
        tested = (goal for probed in self.probed for goal in probed.goals.wanted)
        constants = sorted({c for goal in tested if goal.near_inputs for c in goal.constants})
        # A small input has too few elements to bring each kind of value to each place.
        repeats = _ENOUGH_ELEMENTS // max(*(base[name].size for name in names), 1)
        repeats = max(1, min(repeats, self._runs // _RUNS_FOR_A_REPEAT))
        for seed in range(repeats):
            self.add(WIDE, variations.widened(base, names, constants, seed))
        floats = [name for name in names if variations.is_float(base[name])]
        if floats and self._runs > _FEWEST_RUNS:
            for (kind, factor), seed in itertools.product(_EXTREMES, range(-(-repeats // 4))):
                self.add(kind, [variations.scaled(base, floats, factor, seed)])

    def _is_open(self) -> bool:
        return bool(self.unmet()) or not self._met.issuperset(self._outputs)

    def _candidates(self, base: Feeds, free: list[str], switches: list[str]) -> Iterator[Feeds]:
        """Those for all goals take turns with those for one."""

        def aimed() -> Iterator[Feeds]:
            done: set[Goal] = set()
            while goal := next((g for g in self.unmet() if g not in done), None):
                done.add(goal)
                # A goal in a body needs a sample that gets there.
                start = self._reaching(goal.parent) or base
                flipped = ({**start, n: ~start[n]} for n in switches if n in goal.inputs)
                for feeds in itertools.chain(flipped, variations.aimed_at(goal, start, free)):
                    if goal in self._met:
                        break
                    yield feeds

        shows_all = self._met.issuperset(self._outputs)
        needed = {name for goal in self.unmet() for name in goal.inputs}
        general = variations.shifted(base, [n for n in free if n in needed or not shows_all])
        for pair in itertools.zip_longest(general, aimed()):
            yield from filter(None, pair)
        yield from aimed()  # Those that the last samples have opened.

    def _reaching(self, body: Goal | None) -> Feeds | None:
        for _, feeds in self.found if body else ():
            if any(seen and body in seen.met for seen in (p.observe(feeds) for p in self.probed)):
                return feeds
        return None


def described(goals: Iterable[Goal]) -> list[str]:
    alike: dict[tuple[str, str], dict[str | None, None]] = defaultdict(dict)
    for goal in goals:
        alike[goal.node.op_type, goal.outcome][goal.node.name] = None
    return [
        f"{operator} {next(iter(names))!r}{f' and {len(names) - 1} more' * (len(names) > 1)}:"
        f" no sample {outcome}"
        for (operator, outcome), names in alike.items()
    ]


def _affordable_runs(model: onnx.ModelProto, feeds: Feeds) -> int:
    work = sum(map(data_bytes, protos.all_tensors(model)))
    work += _WORK_OF_A_NODE * sum(1 for _ in protos.all_nodes(model))
    work += _WORK_OF_AN_INPUT_BYTE * sum(array.nbytes for array in feeds.values())
    return max(_FEWEST_RUNS, min(_WORK // max(work, 1), _MOST_RUNS))


def _digest(feeds: Feeds) -> Any:
    """A large array that cannot be written to is a mapped weight, which no sample changes."""
    return tuple(
        (n, a.shape, id(a) if a.nbytes > _MOST_HASHED and not a.flags.writeable else _hash(a))
        for n, a in feeds.items()
    )


def _hash(array: Any) -> bytes:
    return hashlib.sha1(array.tobytes()).digest()
