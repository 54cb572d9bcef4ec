"""Computing small constants. Large ones are left to ORT, which folds them on loading the model."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx import helper
from onnx.reference import ReferenceEvaluator

from onnxweave.analysis.dependences import is_pure
from onnxweave.analysis.host_values import Array
from onnxweave.kernels import dtypes
from onnxweave.kernels.loops import TensorType

LARGEST_FOLDED = 1 << 16  # Elements.

# ONNX's reference implementation is trusted only with operators that have no subtle cases.
_EVALUATED = frozenset(
    """Abs Add And Cast Ceil Concat ConstantOfShape Cos Div Equal Exp Expand Flatten Floor Gather
    Greater GreaterOrEqual Identity Less LessOrEqual Log Max Min Mod Mul Neg Not Or Pow Range
    Reciprocal ReduceProd Reshape Sin Slice Sqrt Squeeze Sub Tile Transpose Trilu Unsqueeze
    Where""".split()  # noqa: SIM905
)

_FILTERS = threading.Lock()  # Those of warnings are the whole process's.


def is_foldable(node: ir.Node) -> bool:
    """ORT keeps DequantizeLinear, which marks a quantised operator for its other rewrites."""
    return is_pure(node) and node.op_type != "DequantizeLinear"


def evaluate_constant(
    node: ir.Node,
    opsets: Mapping[str, int],
    inputs: Sequence[Array | None],
    outputs: Sequence[TensorType | None],
    in_doubt_too: bool = False,
) -> list[Array]:
    """The node's results, or none if they are large or in doubt."""
    feeds = {v.name: array for v, array in zip(node.inputs, inputs, strict=True) if v is not None}
    kind = outputs[0]
    is_trusted = in_doubt_too or node.op_type in _EVALUATED
    if not is_trusted or any(array is None for array in feeds.values()):
        return []
    if kind is None or kind.dtype not in dtypes.ALL:
        return []
    if not isinstance(kind.count, int) or kind.count > LARGEST_FOLDED:
        return []
    # NumPy takes a power of 0.5 for a square root, which differs at -0 and -inf.
    if node.op_type == "Pow" and inputs[0] is not None and np.signbit(inputs[0]).any():
        return []
    untyped = helper.make_empty_tensor_value_info
    proto = ir.serde.serialize_node(node)
    graph = helper.make_graph(
        [proto], "fold", [untyped(str(n)) for n in feeds], [untyped(proto.output[0])]
    )
    try:
        with _FILTERS, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            (result,) = ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, feeds)  # type: ignore[arg-type]
    except Exception:  # It raises anything, and ORT will name a real fault in its turn.
        return []
    array = np.asarray(result)
    return [array] if (array.dtype, array.shape) == (kind.dtype.numpy(), kind.shape) else []
