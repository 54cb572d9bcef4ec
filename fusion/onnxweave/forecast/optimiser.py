"""Asks ORT's optimiser what it will make of a model: which nodes it absorbs, and what is left.

It runs for the CPU provider, without that provider's own rewrites, and never sees large weights.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx import helper

from onnxweave.errors import InvalidInput
from onnxweave.forecast.halves import widen
from onnxweave.forecast.origins import Given, name_nodes
from onnxweave.forecast.stand_ins import Call, StandIns
from onnxweave.kernels.operators import OPERATORS
from onnxweave.model import protos
from onnxweave.model.workspace import Workspace, data_bytes
from onnxweave.runtime.format import DOMAIN
from onnxweave.runtime.ort import ort

ORT_DOMAINS = frozenset({"", "ai.onnx", "ai.onnx.ml", "com.microsoft"})

_CPU_ONLY_REWRITES = (
    "ConvActivationFusion",
    "GemmActivationFusion",
    "MatMulIntegerToFloatFusion",
    "DynamicQuantizeMatMulFusion",
    "QDQSelectorActionTransformer",
    "QDQS8ToU8Transformer",
)
# A fused kernel does the work of these at no cost, so the planner gets the nodes first.
_YIELDING_REWRITES = (
    *("TransposeOptimizer", "ReshapeFusion", "DoubleQDQPairsRemover"),
    *("MatMulAddFusion", "GemmSumFusion", "MatMul_BatchNormalization_Fusion"),
    *("ConvAddFusion", "ConvMulFusion", "ConvBNFusion", "EmbedLayerNormFusion"),
    "AttentionFusion",  # It needs to see the norm before it. Our own rewrites find attention.
)
# Beyond this, ORT is not told that the large weights are constant, lest it rewrite gigabytes.
_LARGEST_WEIGHTS = 1 << 29
_CUDA_ONLY_OPERATORS = ("BiasAdd", "BiasSplitGelu", "GroupNorm", "NhwcConv", "SkipGroupNorm")
_LACKED = re.compile(r"(?:find an implementation for|No Op registered for) (\w+)")


@dataclass(frozen=True)
class Optimised:
    """In fp32, and unsorted. The nodes that ORT was not shown are back in it."""

    model: onnx.ModelProto
    given: list[Given]
    calls: Mapping[str, Call]
    float_types: Mapping[str, ir.DataType]  # Those that the model declared, if any is a half.


def optimise(
    model: onnx.ModelProto, workspace: Workspace, inline_calls: bool, disabled: Iterable[str] = ()
) -> Optimised:
    """Operators that the CPU provider lacks are left as they are."""
    lacked = set(_CUDA_ONLY_OPERATORS)
    while True:
        try:
            return _optimised(model, workspace, disabled, lacked, inline_calls)
        except InvalidInput as error:
            if not (found := _LACKED.search(str(error))) or found[1] in lacked:
                raise
            lacked.add(found[1])


def absorbed_nodes(model: onnx.ModelProto, workspace: Workspace) -> frozenset[str]:
    """The names of those that ORT folds into an operator that we have no kernel for."""
    before = _plain_nodes(model.graph)
    after = _plain_nodes(optimise(model, workspace, False, _YIELDING_REWRITES).model.graph)
    names = {node.name for node in after}
    makers = _makers(after)
    absorbed = set()
    # A node that is gone went into whatever makes its result, or the next result that still exists.
    for node in reversed(before):
        if maker := next((makers[output] for output in node.output if output in makers), None):
            into = f"{maker.domain}.{maker.op_type}".lstrip(".")
            if node.name not in names and into not in OPERATORS:
                absorbed.add(node.name)
            makers.update({name: maker for name in node.input if name and name not in makers})
    return frozenset(absorbed)


def foreign_nodes(model: onnx.ModelProto, known: Collection[str] = ()) -> list[onnx.NodeProto]:
    """The main graph's nodes that are, or hold, operators from outside ORT and `known` domains."""

    def is_foreign(node: onnx.NodeProto) -> bool:
        inner = (child for graph in protos.subgraphs(node) for child in graph.node)
        return (node.domain not in ORT_DOMAINS and node.domain not in known) or any(
            map(is_foreign, inner)
        )

    return [node for node in model.graph.node if is_foreign(node)]


def _makers(nodes: Iterable[onnx.NodeProto]) -> dict[str, onnx.NodeProto]:
    return {output: node for node in nodes for output in node.output if output}


def _plain_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """With the nodes of each body in place of the node that holds it."""
    nodes = []
    for node in graph.node:
        bodies = list(protos.subgraphs(node))
        nodes += [inner for body in bodies for inner in _plain_nodes(body)] if bodies else [node]
    return nodes


def _optimised(
    model: onnx.ModelProto,
    workspace: Workspace,
    disabled: Iterable[str] = (),
    lacked: Collection[str] = (),
    inline_calls: bool = False,
) -> Optimised:
    model = protos.copy(model)
    given = name_nodes(model.graph)
    is_large = sum(map(data_bytes, model.graph.initializer)) > _LARGEST_WEIGHTS
    workspace.hollow_weights(model)
    model, float_types = widen(model, workspace)
    hidden = _hide_weights(model.graph, workspace) if is_large else {}
    stand_ins = StandIns(model, _cutter(model, lacked, inline_calls))
    # Casts that only the fp32 copy makes idle must stay.
    result = _run(model, workspace, {*disabled, *["CastElimination"] * bool(float_types)})
    workspace.hollow_weights(result)
    protos.assign(result.graph.input, (v for v in result.graph.input if v.name not in hidden))
    result.graph.initializer.extend(hidden.values())
    calls = stand_ins.restore(result)
    # A message keeps the memory of cleared fields for as long as it lives.
    return Optimised(type(result).FromString(result.SerializeToString()), given, calls, float_types)


def _run(model: onnx.ModelProto, workspace: Workspace, disabled: Iterable[str]) -> onnx.ModelProto:
    source, path = workspace.write(model), workspace.new_path()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        ort.InferenceSession(
            str(source),
            options,
            ["CPUExecutionProvider"],
            enable_fallback=False,
            disabled_optimizers={*_CPU_ONLY_REWRITES, *disabled},
        )
    except Exception as error:  # ORT's errors share no narrower base.
        raise InvalidInput(f"ONNX Runtime refuses the model: {workspace.tidy(error)}") from None
    result = onnx.load(path, load_external_data=False)
    path.unlink()
    return onnx.shape_inference.infer_shapes(result)  # ORT does not write all that it inferred.


def _cutter(
    model: onnx.ModelProto, lacked: Collection[str], inline_calls: bool
) -> Callable[[onnx.NodeProto], bool]:
    """Tells the nodes that ORT is not shown. It inlines the calls of any other function."""
    shown = {(f.domain, f.name): f for f in model.functions if inline_calls or f.domain != DOMAIN}

    def is_cut(node: onnx.NodeProto) -> bool:
        is_known = node.domain in ORT_DOMAINS or (node.domain, node.op_type) in shown
        return node.op_type in lacked or not is_known

    while holders := [key for key, function in shown.items() if any(map(is_cut, function.node))]:
        shown = {key: function for key, function in shown.items() if key not in holders}
    return is_cut


def _hide_weights(graph: onnx.GraphProto, workspace: Workspace) -> dict[str, onnx.TensorProto]:
    inputs = {value.name for value in graph.input}
    hidden = {
        t.name: t for t in graph.initializer if workspace.is_hollow(t) and t.name not in inputs
    }
    graph.input.extend(
        helper.make_tensor_value_info(n, t.data_type, t.dims) for n, t in hidden.items()
    )
    protos.assign(graph.initializer, (t for t in graph.initializer if t.name not in hidden))
    return hidden
