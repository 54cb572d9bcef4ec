"""Sparse initializers and constants count as the dense ones that ORT makes of them."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxweave
from onnxweave.model.load import load
from onnxweave.model.workspace import Workspace
from tests.helpers import fuse, normal, parse, save, stock

SHAPE = (3, 2048)
CHAIN = "g (float[3,2048] x) => (float[3,2048] y) { a = Add(x, w)  y = Tanh(a) }"
IN_A_BODY = """g (float[3,2048] x, bool c) => (float[3,2048] y) {
    y = If (c) <then_branch = a () => (float[3,2048] t) { s = Add(x, w)  t = Tanh(s) },
                else_branch = b () => (float[3,2048] e) { e = Neg(x) }> }"""


def sparse(values, places, shape=SHAPE):
    parts = numpy_helper.from_array(values, "w"), numpy_helper.from_array(np.asarray(places))
    return helper.make_sparse_tensor(*parts, shape)


def weight(by_axis=False):
    places = np.random.default_rng(0).integers(0, 3 * 2048, 2000)  # Unsorted, and some twice.
    return sparse(normal(2000), np.stack(np.unravel_index(places, SHAPE), 1) if by_axis else places)


def with_weight(tensor, text=CHAIN):
    (model := parse(text)).graph.sparse_initializer.append(tensor)
    return model


@pytest.mark.parametrize("by_axis", [False, True])
def test_an_initializer_in_either_layout(by_axis, tmp_path):
    model = with_weight(weight(by_axis))
    model.graph.value_info.append(helper.make_sparse_tensor_value_info("w", 1, SHAPE))
    fused = fuse(model, tmp_path)
    assert fused.groups == [{"a", "y"}]
    fused.check(x=normal(*SHAPE))
    assert onnxweave.estimate(fused.original)["microseconds"] > 0


def test_an_initializer_of_a_body(tmp_path):
    model = parse(IN_A_BODY)
    in_order = sparse(normal(2000), np.arange(2000) * 3)  # In a body, ORT insists on that.
    model.graph.node[0].attribute[0].g.sparse_initializer.append(in_order)
    fused = fuse(model, tmp_path)
    assert len(fused.groups) == 1
    fused.check(x=normal(*SHAPE), c=np.array(True))


def test_a_constant(tmp_path):
    model = parse(CHAIN)
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=weight(True)))
    fuse(model, tmp_path).check(x=normal(*SHAPE))


def test_external_values_and_indices_are_read_and_kept(tmp_path):
    tensor = weight()
    for name, part in (("values", tensor.values), ("places", tensor.indices)):
        (tmp_path / name).write_bytes(part.raw_data)
        onnx.external_data_helper.set_external_data(part, name)
        part.ClearField("raw_data")
    fused, feeds = fuse(with_weight(tensor), tmp_path), {"x": normal(*SHAPE)}
    expected = stock(with_weight(weight())).run(None, feeds)
    np.testing.assert_allclose(fused.emulated.run(None, feeds), expected, 1e-5, 1e-5)
    with pytest.raises(onnxweave.InvalidInput, match="overwrite an input"):
        onnxweave.optimize(fused.original, tmp_path / "values")
    (tmp_path / "places").unlink()
    with pytest.raises(onnxweave.InvalidInput, match="'places', which is missing"):
        onnxweave.check_model(fused.original)


@pytest.mark.parametrize(
    "tensor",
    [
        sparse(np.float16([1, 2]), np.int8([[1, 0], [100, 1]]), (101, 300)),
        sparse(np.int64([1, 2, 3]), [2**20, 5, 2**20 - 1], (3, 2**19)),
        sparse(np.array([True]), [0], ()),
        sparse(np.float32([]), np.int64([]), (2, 2)),
    ],
    ids=["narrow indices", "several parts", "a scalar", "no value"],
)
def test_the_dense_form_is_that_of_ort(tensor, tmp_path):
    model = with_weight(tensor, "g () => (y) { y = Identity(w) }")
    (dense,) = load(save(model, tmp_path), Workspace(tmp_path)).proto.graph.initializer
    (expected,) = stock(model).run(None, {})
    np.testing.assert_array_equal(
        numpy_helper.to_array(dense, str(tmp_path)), expected, strict=True
    )


@pytest.mark.parametrize(
    ("places", "cause"),
    [([-1], "outside its shape"), ([[0, 2048]], "outside its shape"), ([1, 2], "one index for")],
)
def test_wrong_indices_are_named(places, cause, tmp_path):
    with pytest.raises(onnxweave.InvalidInput, match=f"damaged tensor: .*'w'.*{cause}"):
        onnxweave.analyze(save(with_weight(sparse(normal(1), places)), tmp_path))


def test_an_output_that_ort_hands_out_sparse_is_not_made_dense(tmp_path):
    model = with_weight(weight(), CHAIN.replace(" y) {", " y, float[3,2048] w) {"))
    with pytest.raises(onnxweave.Unsupported, match=r"output 'w' .* is a sparse constant"):
        onnxweave.check_model(save(model, tmp_path))
