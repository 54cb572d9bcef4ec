"""What a job came to, and who saved what."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxweave.analysis.case import Shapes
from onnxweave.build.compiled import BuiltCall
from onnxweave.cost.gpus import Target
from onnxweave.forecast.operators import node_steps
from onnxweave.forecast.step import microseconds, with_main_nodes
from onnxweave.forecast.timeline import Forecast, Step
from onnxweave.kernels.operators import PRODUCTS
from onnxweave.measure.measurements import Measurements
from onnxweave.model.input_shapes import Inputs
from onnxweave.model.lineage import Lineage, chained, unchanged
from onnxweave.options import Options
from onnxweave.passes.run import SIMPLIFY, Prepared
from onnxweave.planner.plan import Plan
from onnxweave.planner.policy import Policy
from onnxweave.precision.convert import Conversion
from onnxweave.verification.groups import GroupChecks


@dataclass
class Saving:
    launches: int = 0
    microseconds: float = 0

    def add(self, sign: int, steps: Sequence[Step]) -> None:
        self.launches += sign * sum(not step.on_cpu for step in steps)
        self.microseconds += sign * microseconds(steps)


@dataclass(frozen=True)
class Result:
    options: Options
    inputs: Inputs
    policy: Policy
    measurements: Measurements
    prepared: Prepared
    plan: Plan
    calls: Sequence[BuiltCall]
    before: Forecast
    after: Forecast
    checks: GroupChecks
    notes: Sequence[str]
    given: Forecast  # It differs from `before` if the model was converted.
    conversion: Conversion | None
    inlined: Lineage  # From the model as it was given to its normal form.
    unfused: Callable[[], Prepared]  # What is written if the fused model is not faster.

    @functools.cached_property
    def lineage(self) -> Lineage:
        """From that normal form to the prepared graph."""
        if self.conversion is None:
            return self.prepared.lineage
        return chained(self.conversion.lineage, self.prepared.lineage)

    @functools.cached_property
    def steps(self) -> tuple[list[Step], list[Step]]:
        """Before and after, at the leading size on the leading target."""
        return self.steps_at(self.policy.cases[0], self.policy.targets[0])

    def steps_at(self, shapes: Shapes, target: Target) -> tuple[list[Step], list[Step]]:
        return self.before.steps(shapes, target), self.after.steps(shapes, target)

    @functools.cached_property
    def given_steps(self) -> list[Step]:
        return self.given.steps(self.policy.cases[0], self.policy.targets[0])

    @property
    def is_converted(self) -> bool:
        return self.given is not self.before

    @property
    def launches(self) -> list[int]:
        """Of the model as it was given, and of the output."""
        return [sum(not s.on_cpu for s in steps) for steps in (self.given_steps, self.steps[1])]

    @functools.cached_property
    def savings(self) -> Mapping[str, Saving]:
        return self.savings_at(self.policy.cases[0], self.policy.targets[0])

    @functools.cached_property
    def _products(self) -> set[str]:
        nodes = {**self.prepared.lineage, **unchanged(self.prepared.graph)}
        return {name for name, node in nodes.items() if node.operator in PRODUCTS}

    def savings_at(self, shapes: Shapes, target: Target) -> Mapping[str, Saving]:
        """By the name of a call or a pass. Each launch has one owner, so they add up.

        Whatever has no other is credited to `SIMPLIFY`.
        """
        rewrites, both = self.prepared.rewrites, self.steps_at(shapes, target)
        facts, case = self.prepared.facts, self.prepared.facts.case(shapes)
        owners = {
            **{name: rewrite.source.name for rewrite in rewrites for name in rewrite.touched},
            **{str(node.name): call.name for call in self.calls for node in call.nodes},
            **{call.name: call.name for call in self.calls},
        }
        products = self._products
        savings: dict[str, Saving] = defaultdict(Saving)
        for sign, steps in zip((1, -1), both, strict=True):
            for name, step in with_main_nodes(steps, products):
                names = [name] if name in products else reversed(step.nodes)
                savings[next(filter(None, map(owners.get, names)), SIMPLIFY)].add(sign, [step])
        # A product that a pass made is charged to it at ORT's price, even if a call computes it.
        made = {name: r.source.name for r in rewrites for name in r.touched}
        originals = {name for step in both[0] for name in step.nodes}
        for call, node in ((each, node) for each in self.calls for node in each.nodes):
            if node.name in products and node.name in made and node.name not in originals:
                steps = node_steps(node, facts, case, target)
                savings[call.name].add(1, steps)
                savings[made[str(node.name)]].add(-1, steps)
        return savings
