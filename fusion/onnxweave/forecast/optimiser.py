"""Asks ORT's optimiser what it will make of a model: which nodes it absorbs, and what is left.

It runs for the CPU provider, without that provider's own rewrites. The launches are counted from
the resulting graph, so they are an estimate; benchmarks/launch_count measures them.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxweave.analysis.placement import LARGEST_HOST_CONSTANT, stays_on_host
from onnxweave.errors import InvalidInput
from onnxweave.kernels.operators import OPERATORS
from onnxweave.model import protos
from onnxweave.model.precision import widened
from onnxweave.model.workspace import Workspace, data_bytes
from onnxweave.runtime.ort import ort

ORT_DOMAINS = frozenset({"", "ai.onnx", "ai.onnx.ml", "com.microsoft"})

_CPU_ONLY_REWRITES = (
    "ConvActivationFusion",
    "GemmActivationFusion",
    "MatMulIntegerToFloatFusion",
    "DynamicQuantizeMatMulFusion",
    "QDQSelectorActionTransformer",
    "QDQS8ToU8Transformer",
    "CastElimination",  # It would remove the casts that only our fp32 copy makes idle.
)
# A fused kernel does the work of these at no cost, so the planner gets the nodes first.
_YIELDING_REWRITES = (
    *("TransposeOptimizer", "ReshapeFusion", "DoubleQDQPairsRemover"),
    *("MatMulAddFusion", "GemmSumFusion", "MatMul_BatchNormalization_Fusion"),
    *("ConvAddFusion", "ConvMulFusion", "ConvBNFusion", "EmbedLayerNormFusion"),
    "AttentionFusion",  # It needs to see the norm before it. Our own rewrites find attention.
)
_VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout"})
_BIAS_POSITIONS = {"Conv": 2, "ConvTranspose": 2, "Gemm": 2}  # The bias is a launch of its own.
# Beyond this, ORT is shown the model without its matrices, and misses rewrites that change them.
_LARGEST_WEIGHTS = 1 << 29
_MATRIX_BYTES = 1 << 18
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_GELU_CONSTANTS = (math.sqrt(2), math.sqrt(2 / math.pi), 0.044715)


@dataclass(frozen=True)
class Survey:
    """What ORT does with a model's nodes, by name."""

    absorbed: frozenset[str]  # Folded into an operator that we have no kernel for.
    kernels: Mapping[str, str]  # Those whose results still exist, with the kernel that makes them.


def estimate_launches(model: onnx.ModelProto, workspace: Workspace) -> int:
    """Each body of an If, Loop or Scan counts once."""
    graph, foreign = _optimised(model, workspace, ())
    graphs = list(protos.graphs_in(graph))
    results = {output.name for scope in protos.graphs_in(model.graph) for output in scope.output}
    weights = (tensor for scope in graphs for tensor in scope.initializer)
    small = {t.name for t in weights if math.prod(t.dims) <= LARGEST_HOST_CONSTANT}
    on_host: set[str] = set()
    launches = foreign
    for node in _plain_nodes(graph):
        inputs = list(filter(None, node.input))
        if node.op_type in ("Shape", "Size") or stays_on_host(
            node.op_type, inputs, on_host, small.__contains__
        ):
            on_host.update(node.output)
        elif node.op_type not in _VIEWS or node.output[0] in results:  # An output is copied.
            launches += 1 + (len(inputs) > _BIAS_POSITIONS.get(node.op_type, len(inputs)))
    return launches


def survey(model: onnx.ModelProto, workspace: Workspace) -> Survey:
    before = _plain_nodes(model.graph)
    makers = _makers(_plain_nodes(_optimised(model, workspace, ())[0]))
    kernels = {n.name: makers[o].output[0] for n in before for o in n.output if o in makers}
    after = _plain_nodes(_optimised(model, workspace, _YIELDING_REWRITES)[0])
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
    return Survey(frozenset(absorbed), kernels)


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
    model: onnx.ModelProto, workspace: Workspace, disabled: Iterable[str]
) -> tuple[onnx.GraphProto, int]:
    model = protos.copy(model)
    foreign = _cut_foreign_nodes(model)
    _drop_large_weights(model.graph)
    # The CPU provider wraps half-precision operators in casts, and then fuses none of them.
    _unround_constants(model)
    model = widened(model, workspace, _HALVES)
    path = workspace.new_path()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "probe"
    )
    try:
        ort.InferenceSession(
            str(workspace.write(model)),
            options,
            ["CPUExecutionProvider"],
            enable_fallback=False,
            disabled_optimizers={*_CPU_ONLY_REWRITES, *disabled},
        )
    except Exception as error:  # ORT's errors share no narrower base.
        raise InvalidInput(f"ONNX Runtime refuses the model: {workspace.tidy(error)}") from None
    return onnx.load(path, load_external_data=False).graph, foreign


def _cut_foreign_nodes(model: onnx.ModelProto) -> int:
    """What they read becomes an output and what they make an input: no rewrite crosses them."""
    graph, foreign = model.graph, foreign_nodes(model)
    declared = {value.name: value for value in (*graph.value_info, *graph.output)}
    computed = {name for node in graph.node for name in node.output}
    read = {name: None for node in foreign for name in protos.names_read(node) if name in computed}
    made = [name for node in foreign for name in node.output if name]
    for name in made:
        unknown = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        graph.input.append(
            declared[name] if name in declared and declared[name].HasField("type") else unknown
        )
    for name in (*made, *(output.name for output in graph.output)):
        read.pop(name, None)
    graph.output.extend(map(helper.make_empty_tensor_value_info, read))
    gone = {node.name for node in foreign}
    protos.assign(graph.node, (node for node in graph.node if node.name not in gone))
    del model.functions[:]
    return len(foreign)


def _unround_constants(model: onnx.ModelProto) -> None:
    """ORT knows a GELU by its constants, to the precision of their type."""
    for tensor in protos.all_tensors(model):
        if tensor.data_type in _HALVES and math.prod(tensor.dims) == 1:
            array = numpy_helper.to_array(tensor)
            for exact in (c for c in _GELU_CONSTANTS if np.asarray(c, array.dtype) == array):
                wide = np.full(array.shape, exact, np.float32)
                tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))


def _drop_large_weights(graph: onnx.GraphProto) -> None:
    if sum(map(data_bytes, graph.initializer)) > _LARGEST_WEIGHTS:
        inputs = {value.name for value in graph.input}
        for tensor in graph.initializer:
            if data_bytes(tensor) > _MATRIX_BYTES and tensor.name not in inputs:
                graph.input.append(
                    helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                )
        protos.assign(
            graph.initializer, (t for t in graph.initializer if data_bytes(t) <= _MATRIX_BYTES)
        )
