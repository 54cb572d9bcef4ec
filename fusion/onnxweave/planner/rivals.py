"""Shares out the sizes between a site's kernels, ORT's fused attention and its plain operators."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from onnxweave.analysis.case import Case
from onnxweave.analysis.facts import Facts
from onnxweave.cost.gpus import Target
from onnxweave.planner import ranges
from onnxweave.planner.calls import Branch
from onnxweave.planner.multi_head_branch import MultiHeadBranch
from onnxweave.planner.policy import SLACK
from onnxweave.planner.regions import Site
from onnxweave.planner.times import branch_time, margin, site_time
from onnxweave.tuning.records import Record


class Choice(NamedTuple):
    """It holds for every site of one kind. The library's branch has all other sizes."""

    ours: ranges.Ranges
    multi_head: ranges.Ranges = ()
    fp32: ranges.Ranges = ()  # Where a session without TF32 takes our kernels too.


@dataclass(frozen=True)
class Rivals:
    site: Site
    facts: Facts
    targets: Sequence[Target]
    library: Branch
    multi_head: MultiHeadBranch | None

    def choice(self, ours: Site, record: Record | None) -> Choice:
        """`ours` is the site with the kernels that it ships."""
        site, facts, typical = self.site, self.facts, self.facts.typical

        def beats(case: Case, times: Sequence[float]) -> bool:
            own = (site_time(ours, case, target) * margin(site, case) for target in self.targets)
            return all(a <= b for a, b in zip(own, times, strict=True))

        def wins(case: Case) -> bool:
            return beats(case, [*map(min, self._plain(case), self._fused(case))])

        # The plan counts on our kernel at the typical sizes, unless fused attention is better.
        is_ours = record.wins if record else None
        is_ours = beats(typical, self._fused(typical)) if is_ours is None else is_ours
        found = ranges.winning_ranges(site, facts, wins, typical) if is_ours else ()
        start = self.multi_head and ranges.nearest(site, facts, self._fused_wins)
        fused = ranges.winning_ranges(site, facts, self._fused_never_loses, start) if start else ()
        return Choice(found, fused, self.fp32_ranges() if found and ours.has_tf32 else ())

    def branches(self, ours: Site, choice: Choice) -> list[Branch]:
        ours = self._with_fp32(ours, choice.fp32) if choice.fp32 else ours
        found = [Branch((ours,), ranges.within(self.site, choice.ours))] if choice.ours else []
        if self.multi_head and choice.multi_head:
            condition = self.multi_head.branch.condition * ranges.within(
                self.site, choice.multi_head
            )
            found.append(replace(self.multi_head.branch, condition=condition))
        return [*found, self.library]

    def fp32_ranges(self) -> ranges.Ranges:
        """The plan was made for TF32, so without it our kernels need only not to lose."""
        exact = ranges.near_typical(self.site, use_tf32=False)
        other = replace(self, targets=[replace(one, use_tf32=False) for one in self.targets])

        def ties(case: Case) -> bool:
            rivals = zip(other.targets, other._plain(case), other._fused(case), strict=True)
            return all(site_time(exact, case, t) <= min(a, b) * SLACK for t, a, b in rivals)

        start = self.facts.typical
        return ranges.winning_ranges(self.site, self.facts, ties, start) if ties(start) else ()

    def _with_fp32(self, ours: Site, within: ranges.Ranges) -> Site:
        condition = ranges.within_region(self.site, within)
        exact = ranges.near_typical(self.site, use_tf32=False).launches
        launches = [
            [*own, *(replace(v, condition=v.condition * condition) for v in more if v not in own)]
            for own, more in zip(ours.launches, exact, strict=True)
        ]
        return replace(ours, launches=launches)

    def _plain(self, case: Case) -> list[float]:
        return [branch_time(self.library, self.facts, case, t) for t in self.targets]

    def _fused(self, case: Case) -> list[float]:
        return [
            self.multi_head.time(case, t) if self.multi_head else math.inf for t in self.targets
        ]

    def _fused_wins(self, case: Case) -> bool:
        return all(a <= b for a, b in zip(self._fused(case), self._plain(case), strict=True))

    def _fused_never_loses(self, case: Case) -> bool:
        return math.inf in self._fused(case) or self._fused_wins(case)
