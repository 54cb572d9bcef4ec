"""What ORT will launch for a whole model, at any size and on any GPU."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx import helper
from onnx_ir.passes import common

from onnxweave.analysis.case import Case, Shapes
from onnxweave.analysis.dependences import all_nodes, has_body
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.placement import LARGEST_HOST_CONSTANT
from onnxweave.cost.gpus import Target
from onnxweave.cost.libraries import stream_time
from onnxweave.forecast.calls import plan_steps
from onnxweave.forecast.cuda_rewrites import rewrite_for_cuda
from onnxweave.forecast.halves import true_types
from onnxweave.forecast.needs import Needs, needs_of
from onnxweave.forecast.operation import UNKNOWN, Operation, Tensor, operation_of
from onnxweave.forecast.operators import is_free, operation_times, runs_on_cpu
from onnxweave.forecast.optimiser import optimise
from onnxweave.forecast.origins import origins
from onnxweave.forecast.provider import ProviderOptions, Transposes
from onnxweave.forecast.stand_ins import MARK
from onnxweave.forecast.step import Step as Step
from onnxweave.model.workspace import Workspace
from onnxweave.runtime.decode import decode_plan
from onnxweave.runtime.plan import LaunchPlan


class _Call(NamedTuple):
    attributes: Mapping[str, object]
    body: list[ir.Node]
    results: list[str]


class _Sized(NamedTuple):
    """What does not depend on the GPU."""

    shapes: Shapes
    case: Case
    operations: dict[int, Operation]
    plans: dict[object, LaunchPlan]


class Forecast:
    """Runs ORT's optimiser once. After that, any size and any target is cheap.

    A fused call counts as its stored plan says, or with `fallback` as stock ORT runs its function.
    Each body of an If, Loop or Scan counts once.
    """

    def __init__(
        self, model: onnx.ModelProto, typical: Shapes, workspace: Workspace, fallback: bool = False
    ) -> None:
        self.optimised = optimised = optimise(model, workspace, inline_calls=fallback)
        self._graph = graph = _graph_of(optimised.model, workspace)
        self._facts = facts = Facts.of(graph, typical)
        nodes = list(all_nodes(graph))
        dtypes = true_types(nodes, facts, optimised.float_types)
        named = {node.name: node for node in nodes}
        self._calls = {
            named[name]: _Call(
                {a.name: helper.get_attribute_value(a) for a in call.node.attribute},
                [named[inner] for inner in call.body if inner in named],
                list(call.node.output),
            )
            for name, call in optimised.calls.items()
        }
        # Like layers have like operations, which are then sized and timed once.
        numbers: dict[Operation, int] = {}
        self._numbers = {
            node: numbers.setdefault(operation_of(node, facts, dtypes), len(numbers))
            for node in nodes
        }
        self._operations = list(numbers)
        last = {call.body[-1]: node for node, call in self._calls.items() if call.body}
        placed = (last.get(node, node) for node in nodes)  # A call comes when its body is done.
        outer = [node for node in dict.fromkeys(placed) if not str(node.name).startswith(MARK)]
        self._names = names = origins(optimised.given, outer)
        self._outer, self._dtypes = outer, dtypes
        self._provider, self._transposes = ProviderOptions(), Transposes((), facts)
        self._launching = {
            node: (str(node.name),) if node in self._calls else names[node]
            for node in outer
            if node in self._calls or not is_free(node, self._symbolic(node), facts)
        }
        self._working = [node for node in nodes if self._works(node)]
        self._weights = dict(self._find_weights())
        self._last: _Sized | None = None

    def under(self, provider: ProviderOptions) -> Forecast:
        """For a session with these options."""
        other = copy.copy(self)
        inside = {node for call in self._calls.values() for node in call.body}
        nodes = (node for node in self._outer if provider.prefer_nhwc and node not in inside)
        other._provider, other._transposes = provider, Transposes(nodes, self._facts)
        return other

    def steps(self, shapes: Shapes, target: Target) -> list[Step]:
        sized, target = self._sized(shapes), self.as_run(shapes, target)
        steps: list[Step] = []
        fetcher: ir.Node | None = None
        turns = self._transposes
        for node in self._outer:
            steps += self._transposing(node, turns.before.get(node, ()), sized, target)
            if (names := self._launching.get(node)) is None or node in turns.cancelled:
                continue
            op = self._provider.applied(turns.operation(node, self._operation(node, sized)))
            if node in self._calls and UNKNOWN not in op.inputs:
                body = functools.partial(self._needs_of_call, node, sized)
                arrived = steps[-1].prefetched_bytes if steps else 0
                if arrived and fetcher and not self._prefetches_for(fetcher, node):
                    arrived = 0
                plan, fetcher = self._plan(node, sized), node
                steps += plan_steps(names[0], plan, sized.case.size, target, body, arrived)
            else:
                times = operation_times(op, target)
                steps += (Step(names, node.op_type, time, runs_on_cpu(op)) for time in times)
            steps += self._transposing(node, turns.after.get(node, ()), sized, target)
        return steps

    def floor(self, shapes: Shapes, target: Target) -> float:
        """The hardware's limit in microseconds, which fusing does not change.

        Weights, inputs and outputs move once, and the products run at the peak rate.
        """
        sources = {*self._graph.inputs, *self._weights}
        needs = self._needs(self._working, sources, self._graph.outputs, self._sized(shapes))
        estimate = sum(step.time.microseconds for step in self.steps(shapes, target))
        return min(needs.floor(self.as_run(shapes, target)), estimate)

    def as_run(self, shapes: Shapes, target: Target) -> Target:
        """`target`, with as much of this model's weights in its L2 as stay there."""
        evaluate = self._sized(shapes).case.size
        return replace(target, use_tf32=self._provider.use_tf32).with_resident_weights(
            sum(t.at(evaluate).bytes for t in self._weights.values())
        )

    @property
    def shapeless(self) -> list[str]:
        """The nodes whose results have no known shape, so that little but their launch counts."""
        unknown = (node for node in self._launching if node not in self._calls)
        return [self._launching[n][-1] for n in unknown if self._symbolic(n).y == UNKNOWN]

    @property
    def control_flow(self) -> list[str]:
        return [str(node.name) for node in all_nodes(self._graph) if has_body(node)]

    def _transposing(
        self, node: ir.Node, values: Iterable[ir.Value], sized: _Sized, target: Target
    ) -> Iterator[Step]:
        for value in filter(self._facts.types.__contains__, values):
            kind = self._facts.types[value]
            tensor = Tensor(self._dtypes.get(value, kind.dtype), kind.shape).at(sized.case.size)
            yield Step(self._names[node], "Transpose", stream_time(2 * tensor.bytes, target))

    def _symbolic(self, node: ir.Node) -> Operation:
        return self._operations[self._numbers[node]]

    def _prefetches_for(self, fetcher: ir.Node, call: ir.Node) -> bool:
        """What a call prefetches are its last inputs."""
        return any(fetcher.inputs[-1] in inner.inputs for inner in self._calls[call].body)

    def _works(self, node: ir.Node) -> bool:
        known = node.outputs[0] in self._facts.constant or node.outputs[0] in self._facts.on_host
        return not (known or node in self._calls or has_body(node))

    def _find_weights(self) -> Iterator[tuple[ir.Value, Tensor]]:
        """An input that is the right operand of a product is read as weights are."""
        for node in self._working:
            op = self._symbolic(node)
            for position, (value, tensor) in enumerate(zip(node.inputs, op.inputs, strict=True)):
                if value is None or tensor is None:
                    continue
                if value in self._facts.constant:
                    if tensor.at(self._facts.at_typical).count > LARGEST_HOST_CONSTANT:
                        yield value, tensor
                elif value.is_graph_input() and position == 1 and op.name in ("MatMul", "Gemm"):
                    yield value, tensor

    def _sized(self, shapes: Shapes) -> _Sized:
        fixed = {name: tuple(shape) for name, shape in shapes.items()}
        if self._last is None or self._last.shapes != fixed:
            self._last = _Sized(fixed, self._facts.case(fixed), {}, {})
        return self._last

    def _operation(self, node: ir.Node, sized: _Sized) -> Operation:
        if (number := self._numbers[node]) not in sized.operations:
            sized.operations[number] = self._operations[number].at(sized.case.size)
        return sized.operations[number]

    def _plan(self, node: ir.Node, sized: _Sized) -> LaunchPlan:
        attributes = self._calls[node].attributes
        shapes = tuple(tensor.shape for tensor in self._operation(node, sized).inputs if tensor)
        if (key := (attributes.get("plan_hash"), shapes)) not in sized.plans:
            sized.plans[key] = decode_plan(attributes, shapes)
        return sized.plans[key]

    def _needs_of_call(self, node: ir.Node, sized: _Sized) -> Needs:
        call = self._calls[node]
        results = (v for inner in call.body for v in inner.outputs if v.name in call.results)
        return self._needs(
            filter(self._works, call.body), {*filter(None, node.inputs)}, results, sized
        )

    def _needs(
        self,
        nodes: Iterable[ir.Node],
        sources: set[ir.Value],
        results: Iterable[ir.Value],
        sized: _Sized,
    ) -> Needs:
        sized_nodes = ((node, self._operation(node, sized)) for node in nodes)
        return needs_of(sized_nodes, sources, set(results), self._weights)


def _graph_of(model: onnx.ModelProto, workspace: Workspace) -> ir.Graph:
    """Sorted, with constants as initializers. An input that has a default is taken to keep it."""
    graph = (loaded := workspace.deserialize(model)).graph
    fed = [value for value in graph.inputs if not value.is_initializer()]
    graph.inputs.clear()
    graph.inputs.extend(fed)
    graph.sort()
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(loaded)
    rewrite_for_cuda(graph)
    return graph
