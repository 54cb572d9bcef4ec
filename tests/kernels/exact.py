"""Compares kernels with ORT where the tolerance of other tests would hide the point."""

import numpy as np
import onnx

from tests.helpers import parse, stock


def type_name(dtype):
    number = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.TensorProto.DataType.Name(number).lower()


def model_of(inputs, body, outputs, opset=24, **weights):
    """`inputs` is ONNX's text for them. The outputs get whatever types they turn out to have."""
    model = parse(f"g ({inputs}) => () {{ {body} }}", opset, **weights)
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    return model


def wrong_places(ours, theirs, tolerance=2e-5):
    """NaN, the infinities and the sign of a zero must be the same."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    if theirs.dtype.kind != "f":
        return ours != theirs
    bound = max(tolerance, 4 * np.finfo(theirs.dtype).eps) if tolerance else 0
    with np.errstate(all="ignore"):
        close = np.isclose(ours.astype(float), theirs.astype(float), bound, bound, equal_nan=True)
    return ~close | ((ours == 0) & (theirs == 0) & (np.signbit(ours) != np.signbit(theirs)))


def assert_exact(fused, feeds, tolerance=0):
    reference = stock(fused.original)
    results = fused.emulated.run(None, feeds), reference.run(None, feeds)
    for output, ours, theirs in zip(reference.get_outputs(), *results, strict=True):
        wrong = wrong_places(ours, theirs, tolerance)
        assert not wrong.any(), f"{output.name}: {ours[wrong][:8]}, not {theirs[wrong][:8]}"


def fused_nodes(fused):
    return set().union(*fused.groups)
