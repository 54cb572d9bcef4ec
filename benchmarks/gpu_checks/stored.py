"""What a fused model's stored launch plans come to at some sizes, so that no ORT is needed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper, numpy_helper

import onnxweave
from benchmarks.gpu_checks.device import Array
from onnxweave.cost.gpus import Target
from onnxweave.forecast.calls import plan_steps, steps_taken
from onnxweave.forecast.step import microseconds
from onnxweave.measure.programs import ProgramWriter
from onnxweave.runtime.decode import decode_plan
from onnxweave.runtime.format import DOMAIN
from onnxweave.runtime.plan import Launch, LaunchPlan
from onnxweave.sizes import Evaluator

_SIZE = Evaluator({})


@dataclass(frozen=True)
class StoredCall:
    plan: LaunchPlan  # With numbers for its sizes.
    operators: Sequence[str]  # Those of its function.


@dataclass(frozen=True)
class Stored:
    writer: ProgramWriter
    inputs: dict[str, Array]  # The feeds and the weights.
    calls: Sequence[StoredCall]

    @classmethod
    def of(cls, model: onnx.ModelProto, feeds: Mapping[str, Array]) -> Stored:
        stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        # ORT folds these when it loads the model. A tied embedding of 4 bits has one.
        nodes = model.graph.node
        views = [n for n in nodes if n.op_type == "Reshape" and stored.keys() >= {*n.input}]
        stored |= {n.output[0]: stored[n.input[0]].reshape(stored[n.input[1]]) for n in views}
        bodies = {function.name: function.node for function in model.functions}
        writer, calls = ProgramWriter(inputs := {**stored, **feeds}), []
        for node in (node for node in nodes if node not in views):
            if node.domain != DOMAIN:
                raise onnxweave.Unsupported(
                    f"ONNX Runtime's {node.op_type} cannot be replayed alone"
                )
            code, _, *operands = node.input
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            plan = decode_plan(attributes, [writer.tensors[name].shape for name in operands])
            writer.call(plan, stored[code].tobytes(), operands, node.output)
            calls.append(StoredCall(plan, [inner.op_type for inner in bodies[node.op_type]]))
        return cls(writer, inputs, calls)

    def launches(self, target: Target) -> list[tuple[StoredCall, Launch]]:
        steps = ((call, s) for call in self.calls for s in steps_taken(call.plan, _SIZE, target))
        return [(call, step) for call, step in steps if isinstance(step, Launch)]

    def microseconds(self, target: Target) -> float:
        """An estimate."""
        return sum(microseconds(plan_steps("", call.plan, _SIZE, target)) for call in self.calls)
