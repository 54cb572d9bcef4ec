"""Layout operators and windows at sizes that are known only at run time."""

import numpy as np
import onnx
import pytest

from tests.helpers import fuse, normal, parse


def with_outputs(text, opset=19, **weights):
    """Every value whose name starts with y is an output."""
    model = parse(text, opset, **weights)
    names = [name for node in model.graph.node for name in node.output if name.startswith("y")]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    return model


def assert_all_fused(fused):
    assert not {node for node in fused.reasons if node.startswith("y")}, fused.reasons


def test_slices_with_every_kind_of_bound(tmp_path):
    big = 2**63 - 1
    ranges = [
        (0, big, 1),
        (1, -1, 1),
        (-3, big, 2),
        (5, 2, 1),
        (-1, -big, -1),
        (4, 0, -2),
        (99, -99, -3),
        (-99, 3, 1),
        (-1, big, -1),
    ]
    weights = {
        f"{k}{n}": np.array([v])
        for n, r in enumerate(ranges)
        for k, v in zip("abc", r, strict=True)
    }
    body = " ".join(f"y{n} = Slice(x, a{n}, b{n}, zero, c{n})" for n in range(len(ranges)))
    model = with_outputs(f"g (float[N,4] x) => () <int64[1] zero = {{0}}> {{ {body} }}", **weights)
    fused = fuse(model, tmp_path)
    assert_all_fused(fused)
    for length in (0, 1, 2, 5, 120):
        fused.check(x=normal(length, 4))


def test_sizes_from_shape_arithmetic(tmp_path):
    model = with_outputs(
        """g (float[B,S] x, float[B,P] past) => ()
        <int64 one = {1}, int64[1] first = {1}, int64[1] zero = {0}> {
            xs = Shape(x)  ps = Shape(past)  s = Gather(xs, one)
            p = Gather(ps, one)  total = Add(s, p)
            y0 = Range(p, total, one)
            y1 = Concat<axis = 1>(past, x)
            end = Unsqueeze(s, zero)  y2 = Slice(table, zero, end, first)
            square = Concat<axis = 0>(end, end)
            ones = ConstantOfShape<value = float[1] {1}>(square)
            y3 = Trilu<upper = 0>(ones, p)
            y4 = Tile(x, square)
            rows = Concat<axis = 0>(end, xs)  y5 = Expand(x, rows)
            y6 = CumSum<reverse = 1>(x, one)
        }""",
        table=normal(3, 50),
    )
    fused = fuse(model, tmp_path, dims={"S": 4, "P": 12})
    assert_all_fused(fused)
    assert {node.op_type for node in fused.model.graph.node} == {"Fused_0"}
    for new, old in [(1, 0), (3, 9), (60, 4)]:
        fused.check(x=normal(2, new), past=normal(2, old))


def test_pads_splits_and_resizes(tmp_path):
    model = with_outputs(
        """g (float[1,2,H,W] x) => ()
        <int64[8] pads = {0, 0, 1, 2, 0, 0, 2, 0},
         int64[8] crops = {0, 0, -1, 2, 0, 0, 0, -1}, float fill = {7},
         float[4] twice = {1, 1, 2, 2}, float[4] odd = {1, 1, 0.5, 1.5},
         int64[4] fixed = {1, 2, 5, 9}> {
            y0 = Pad<mode = "reflect">(x, pads)  y1 = Pad<mode = "edge">(x, pads)
            y2 = Pad<mode = "wrap">(x, pads)  y3 = Pad(x, crops, fill)
            y4, y5 = Split<axis = 3, num_outputs = 2>(x)
            y6 = Resize<coordinate_transformation_mode = "asymmetric",
                nearest_mode = "floor">(x, "", twice)
            y7 = Resize<mode = "linear">(x, "", odd)
            y8 = Resize<mode = "linear",
                coordinate_transformation_mode = "align_corners">(x, "", "", fixed)
            y9 = Resize(x, "", "", fixed)
        }"""
    )
    fused = fuse(model, tmp_path, dims={"H": 8, "W": 8})
    assert_all_fused(fused)
    for size in [(3, 3), (4, 11), (17, 6)]:
        fused.check(x=normal(1, 2, *size))


@pytest.mark.parametrize("opset", [12, 19])
def test_pools(opset, tmp_path):
    settings = [
        "pads = [1, 0, 1, 2]",
        "ceil_mode = 1",
        "ceil_mode = 1, pads = [1, 1, 1, 1]",
        'auto_pad = "SAME_LOWER"',
        'auto_pad = "VALID"',
    ]
    pools = [
        f"{op}kernel_shape = [3, 3], strides = [2, 3], {more}>(x)"
        for op in ("MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1, ")
        for more in settings
    ]
    pools += ["LRN<size = 3>(x)", "GlobalMaxPool(x)", "LpPool<kernel_shape = [2, 2], p = 3>(x)"]
    body = " ".join(f"y{n} = {pool}" for n, pool in enumerate(pools))
    fused = fuse(
        with_outputs(f"g (float[1,3,H,W] x) => () {{ {body} }}", opset),
        tmp_path,
        dims={"H": 12, "W": 12},
    )
    assert_all_fused(fused)
    for size in [(3, 3), (2, 2), (4, 10), (9, 8)]:
        fused.check(x=normal(1, 3, *size))


def test_an_index_out_of_range_reads_nothing_outside(tmp_path):
    model = with_outputs(
        """g (int64[N,1] i) => () {
            y0 = Gather(table, i)  y1 = GatherElements<axis = 0>(table, i)  y2 = GatherND(table, i)
        }""",
        table=normal(5, 8) + 10,
    )
    fused = fuse(model, tmp_path)
    assert_all_fused(fused)
    fused.check(i=np.array([[0], [4], [-5]]))
    for result in fused.emulated.run(None, {"i": np.array([[1], [5], [-6], [2**32], [-(2**63)]])}):
        assert result[0].all() and not result[1:].any()


def test_quantise_and_dequantise_pairs(tmp_path):
    model = parse(
        """g (float[N,4] x) => (float[N,4] y) <float s = {0.05}, uint8 z = {120}> {
            q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
            w = DequantizeLinear<axis = 1>(weights, scales)  p = MatMul(d, w)
            r = Relu(p)  q2 = QuantizeLinear(r, s, z)  y = DequantizeLinear(q2, s, z)
        }""",
        weights=(normal(4, 4) * 40).astype(np.int8),
        scales=np.float32([0.01, 0.02, 0.03, 0.04]),
    )
    fused = fuse(model, tmp_path, dims={"N": 50}, matmul="library")
    assert fused.groups == [{"q", "d", "w"}, {"r", "q2", "y"}]
    fused.check(x=normal(33, 4) * 4)
