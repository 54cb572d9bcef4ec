"""How far a converted model is from the original, and which nodes to give up if it is too far."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from onnxweave.analysis.dependences import all_nodes, operator_name, values_read
from onnxweave.model import protos
from onnxweave.model.workspace import Workspace
from onnxweave.precision.choose import Chooser
from onnxweave.precision.operators import DECISIONS, Floats
from onnxweave.precision.rewrite import add_rounding
from onnxweave.verification.compare import HALF_TOLERANCE, HUGE, arrays_in, shows_something
from onnxweave.verification.runner import RunFailed, Runner
from onnxweave.verification.samples import Feeds

LIMIT = HALF_TOLERANCE


class Accuracy:
    """Rounding may tip a close decision, such as the order of two detections, however small it is.

    So an output that comes of a last decision is `decided`, and the scores are judged in its place.
    """

    def __init__(
        self,
        model: ir.Model,
        chooser: Chooser,
        floats: Floats,
        samples: Sequence[Feeds],
        workspace: Workspace,
    ) -> None:
        self._floats, self._samples, self._workspace = floats, samples, workspace
        self._model = workspace.serialize(model)
        self.outputs = [output.name for output in self._model.graph.output]
        scores, self.decided = _last_decisions(model.graph, chooser, floats)
        self._scores = [name for name in scores if name not in self.outputs]
        self._expected = self._results(protos.copy(self._model))

    @property
    def blind(self) -> list[str]:
        """What is held to the limit, but has no number on any sample."""
        named = zip([*self.outputs, *self._scores], zip(*self._expected, strict=True), strict=True)
        empty = (name for name, results in named if not any(map(shows_something, results)))
        return [name for name in empty if name not in self.decided]

    def errors(self, narrow: Collection[ir.Node]) -> dict[str, float]:
        """Of each output and score, if every operator rounds, as on the CUDA provider."""
        model = self._workspace.deserialize(self._model)
        operands = {str(node.name): [*self._floats.operands(node)] for node in narrow}
        add_rounding(
            model, operands, {str(v.name) for n in narrow for v in self._floats.results(n)}
        )
        names = [*self.outputs, *self._scores]
        try:
            return errors_of(names, self._results(self._workspace.serialize(model)), self._expected)
        except RunFailed:  # A rounded value became a size or an index that does not fit.
            return dict.fromkeys(names, math.inf)

    def worst(self, errors: Mapping[str, float]) -> float:
        return max((e for name, e in errors.items() if name not in self.decided), default=0.0)

    def _results(self, model: onnx.ModelProto) -> list[list[Any]]:
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, self._scores))
        runner = Runner(model, self._workspace)
        return [runner.run(feeds) for feeds in self._samples]


def culprits(names: Sequence[str], is_fine: Callable[[set[str]], bool], trials: int) -> list[str]:
    """Those to leave out, given that all together are not fine. Large parts are tried first."""
    accepted, parts = set[str](), deque(_halves(names))
    while parts and trials:
        part, trials = parts.popleft(), trials - 1
        if is_fine({*accepted, *part}):
            accepted.update(part)
        else:
            parts += _halves(part)
    return [name for name in names if name not in accepted]


def errors_of(
    names: Sequence[str], actual: Iterable[Sequence[Any]], expected: Iterable[Sequence[Any]]
) -> dict[str, float]:
    """For each output, the largest on any sample."""
    errors = dict.fromkeys(names, 0.0)
    for ours, theirs in zip(actual, expected, strict=True):
        for name, a, b in zip(names, ours, theirs, strict=True):
            a, b = list(arrays_in(a)), list(arrays_in(b))
            found = map(_error, a, b) if len(a) == len(b) else [math.inf]
            errors[name] = max([errors[name], *found])
    return errors


def _error(actual: Any, expected: Any) -> float:
    """Relative L2, apart from the huge numbers of a mask. Of integers, the share that differ."""
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return np.count_nonzero(actual != expected) / max(expected.size, 1)
    ordinary = np.abs(expected.astype(np.float64)) < HUGE
    if not np.allclose(actual[~ordinary], expected[~ordinary], LIMIT, equal_nan=True):
        return math.inf
    reference = expected[ordinary].astype(np.float64)
    lost, whole = (float(np.linalg.norm(x)) for x in (actual[ordinary] - reference, reference))
    return 0.0 if lost == 0 else lost / whole if whole and math.isfinite(lost) else math.inf


def _halves(names: Sequence[str]) -> list[Sequence[str]]:
    return [names[: len(names) // 2], names[len(names) // 2 :]] if len(names) > 1 else []


def _last_decisions(
    graph: ir.Graph, chooser: Chooser, floats: Floats
) -> tuple[list[str], frozenset[str]]:
    """The scores of the decisions that no product follows, and the outputs that come of them."""
    early: set[ir.Value] = set()
    for node in reversed(graph):
        holds_seed = not chooser.seeds.isdisjoint(all_nodes(ir.GraphView([], [], nodes=[node])))  # type: ignore[arg-type]
        if holds_seed or not early.isdisjoint(node.outputs):
            early.update(values_read(node))
    scores, decided = list[ir.Value](), set[ir.Value]()
    for node in (node for node in graph if early.isdisjoint(node.outputs)):
        read = [value for value in values_read(node) if value in chooser.inner]
        makes_integers = (
            node.op_type == "Cast" and ir.DataType(node.attributes.get_int("to", 0)).is_integer()
        )
        decides = read and (operator_name(node) in DECISIONS or makes_integers)
        if decides or not decided.isdisjoint(values_read(node)):
            scores += (value for value in read if value not in decided)
            decided.update(node.outputs)
    names = dict.fromkeys(str(value.name) for value in scores if value in floats)
    return list(names), frozenset(str(value.name) for value in graph.outputs if value in decided)
