"""Asks ORT's optimiser what it will make of a model: which nodes it absorbs, and what is left.

It runs for the CPU provider, without that provider's own rewrites, and never sees large weights.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx import helper

from onnxweave.errors import InvalidInput
from onnxweave.forecast.halves import widen
from onnxweave.forecast.lacking import with_foreign_marked
from onnxweave.forecast.origins import Given, name_nodes
from onnxweave.forecast.stand_ins import Call, StandIns
from onnxweave.kernels.operators import OPERATORS
from onnxweave.model import protos
from onnxweave.model.barriers import with_barriers
from onnxweave.model.foreign import foreign_nodes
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
    """Operators that the CPU provider lacks are left as they are.

    If a rewrite throws, the model stays as it is too, for a session then needs ORT_DISABLE_ALL.
    """

    def attempt(marked: onnx.ModelProto, rewrites: bool, cuts_untyped: bool = False) -> Optimised:
        lacked = {*_CUDA_ONLY_OPERATORS, *(node.op_type for node in foreign_nodes(marked))}
        is_cut = _cutter(model, lacked, inline_calls)
        is_cut = _with_untyped(model, is_cut) if cuts_untyped else is_cut
        return _optimised(model, workspace, is_cut, disabled if rewrites else None)

    with suppress(InvalidInput):
        return attempt(model, rewrites=True)
    marked = with_foreign_marked(model, workspace, lambda one: _hollow_fp32(one, workspace))
    for rewrites, cuts_untyped in ((True, False), (True, True), (False, False)):
        with suppress(InvalidInput):
            return attempt(marked, rewrites, cuts_untyped)
    return attempt(marked, rewrites=False, cuts_untyped=True)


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
    is_cut: Callable[[onnx.NodeProto], bool],
    disabled: Iterable[str] | None,
) -> Optimised:
    """If `disabled` is None, all rewrites are."""
    model = protos.copy(model)
    given = name_nodes(model.graph)
    model = with_barriers(model)
    is_large = sum(map(data_bytes, model.graph.initializer)) > _LARGEST_WEIGHTS
    workspace.hollow_weights(model)
    model, float_types = widen(model, workspace)
    hidden = _hide_weights(model.graph, workspace) if is_large else {}
    stand_ins = StandIns(model, is_cut)
    # Casts that only the fp32 copy makes idle must stay.
    idle = ["CastElimination"] * bool(float_types)
    result = _run(model, workspace, None if disabled is None else [*disabled, *idle])
    workspace.hollow_weights(result)
    protos.assign(result.graph.input, (v for v in result.graph.input if v.name not in hidden))
    result.graph.initializer.extend(hidden.values())
    calls = stand_ins.restore(result)
    # A message keeps the memory of cleared fields for as long as it lives.
    return Optimised(type(result).FromString(result.SerializeToString()), given, calls, float_types)


def _hollow_fp32(model: onnx.ModelProto, workspace: Workspace) -> onnx.ModelProto:
    workspace.hollow_weights(model)
    return widen(model, workspace)[0]


def _run(
    model: onnx.ModelProto, workspace: Workspace, disabled: Iterable[str] | None
) -> onnx.ModelProto:
    levels = ort.GraphOptimizationLevel
    source, path = workspace.write(model), workspace.new_path()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = (
        levels.ORT_DISABLE_ALL if disabled is None else levels.ORT_ENABLE_EXTENDED
    )
    options.optimized_model_filepath = str(path)
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        ort.InferenceSession(
            str(source),
            options,
            ["CPUExecutionProvider"],
            enable_fallback=False,
            disabled_optimizers={*_CPU_ONLY_REWRITES, *(disabled or ())},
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


def _with_untyped(
    model: onnx.ModelProto, is_cut: Callable[[onnx.NodeProto], bool]
) -> Callable[[onnx.NodeProto], bool]:
    """Also whatever reads an undeclared result of such a node, which ORT would take for floats."""
    values = (v for graph in protos.all_graphs(model) for v in (*graph.value_info, *graph.output))
    declared = {"", *(value.name for value in values if value.type.WhichOneof("value"))}
    untyped: set[str] = set()

    def is_also_cut(node: onnx.NodeProto) -> bool:
        return is_cut(node) or not untyped.isdisjoint(node.input)

    def visit(graph: onnx.GraphProto) -> None:
        for node in graph.node:
            for body in protos.subgraphs(node):
                visit(body)
            untyped.update(set(node.output) - declared if is_also_cut(node) else ())

    visit(model.graph)
    return is_also_cut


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
