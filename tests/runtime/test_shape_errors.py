"""A run whose sizes do not fit names the original model's node, and those sizes."""

import numpy as np
import onnx
import pytest

from onnxweave.runtime.format import DOMAIN
from tests.helpers import fuse, normal, parse

LAYERS = """g (float[A,4] x, float[B,4] u, float[C,4] v) => (y) {
    s1 = Sin(x)   a1 = Add(s1, u)   t1 = Tanh(a1)   between = Round(t1)   kept = Hardmax(between)
    s2 = Sin(kept)   a2 = Add(s2, v)   t2 = Tanh(a2)   y = Round(t2) }"""


def failure(fused, **shapes):
    with pytest.raises(Exception, match="Non-zero status") as caught:
        fused.emulated.run(None, {name: normal(*shape) for name, shape in shapes.items()})
    return str(caught.value).partition("Status Message: onnxweave: ")[2]


def test_each_of_two_equal_layers_names_its_own_node(tmp_path):
    fused = fuse(LAYERS, tmp_path)
    first, second = (node for node in fused.model.graph.node if node.domain == DOMAIN)
    assert (first.op_type, first.input[0]) == (second.op_type, second.input[0])
    cause = "Add: the shapes of its inputs cannot be broadcast together"
    assert failure(fused, x=(2, 4), u=(3, 4), v=(1, 4)) == (
        f"node 'a1' (Add, output 'a1'), given shape [2, 4], shape [3, 4]: {cause}"
    )
    assert failure(fused, x=(1, 4), u=(3, 4), v=(5, 4)) == (
        f"node 'a2' (Add, output 'a2'), given shape [3, 4], shape [5, 4]: {cause}"
    )


def test_the_sizes_are_those_that_the_node_itself_gets(tmp_path):
    text = """g (float[N] x, float[M,6] u) => (y) {
        e = Exp(x)  rows = Reshape(e, target)  sum = Add(rows, u)  y = Mul(sum, u) }"""
    model = parse(text, target=np.int64([-1, 6]))
    for node in model.graph.node:
        node.ClearField("name")
    fused = fuse(model, tmp_path, dims={"N": 12, "M": 2})
    assert "(Reshape, output 'rows'), given shape [13], values [-1, 6]: " in failure(
        fused, x=(13,), u=(2, 6)
    )
    assert "(Add, output 'sum'), given shape [3, 6], shape [2, 6]: " in failure(
        fused, x=(18,), u=(2, 6)
    )


@pytest.mark.parametrize(
    ("name", "shown"),
    [("é\n%s {0}", r"'é\n%s \x7b0}'"), ("層" * 2000 + "/add", "層層/add'")],
    ids=["odd", "long"],
)
def test_a_name_stays_text(name, shown, tmp_path):
    model = parse("g (float[A] x, float[B] u) => (y) { a = Add(x, u)  y = Tanh(a) }")
    model.graph.node[0].name = name
    message = failure(fuse(model, tmp_path), x=(2,), u=(3,))
    assert f"{shown} (Add, output 'a'), given shape [2], shape [3]: " in message


def test_a_node_that_a_rewrite_replaced_keeps_its_name(tmp_path):
    text = "g (float[N,K] x) => (y) { q = MatMul(x, u)  k = MatMul(x, v)  y = Add(q, k) }"
    model = parse(text, u=normal(64, 64), v=normal(64, 64, seed=1))
    fused = fuse(model, tmp_path, matmul="own", dims={"N": 256, "K": 64})
    assert any("/" in name for group in fused.groups for name in group)
    message = failure(fused, x=(2, 63))
    assert message.startswith("node 'q' (MatMul, output 'q'), given shape [2, 63], shape [")


def test_another_failure_names_the_calls_nodes_and_inputs(tmp_path):
    text = """g (float[N] x, int64[?] s) => (y) <float[a,b] r>
        { r = Reshape(x, s)  e = Exp(r)  y = Tanh(e) }"""
    np.savez(samples := tmp_path / "in.npz", x=normal(6), s=np.int64([2, 3]))
    fused = fuse(text, tmp_path, inputs=samples)
    with pytest.raises(Exception, match="Non-zero status") as caught:
        fused.emulated.run(None, {"x": normal(6), "s": np.int64([1, 2, 3])})
    assert str(caught.value).endswith(
        "nodes 'e' (Exp, output 'e'), 'y' (Tanh, output 'y'), given the shapes [1, 2, 3]:"
        " input 0 has rank 3, not 2"
    )


@pytest.mark.parametrize("origins", [None, "", "call", "call\n{99999} {", "\n{-1}\n", "a\n{"])
def test_origins_that_are_missing_or_damaged_leave_the_cause(origins, tmp_path):
    fused = fuse("g (float[A] x, float[B] u) => (y) { a = Add(x, u)  y = Tanh(a) }", tmp_path)
    (call,) = fused.model.graph.node
    call.attribute.remove(next(a for a in call.attribute if a.name == "origins"))
    if origins is not None:
        call.attribute.append(onnx.helper.make_attribute("origins", origins))
    message = failure(fused, x=(2,), u=(3,))
    assert message.endswith("cannot be broadcast together")
    assert bool(origins) or message.startswith("the fused call, given the shapes [2], [3]: ")
