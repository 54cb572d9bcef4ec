"""Nodes that ORT's CPU provider cannot run pass through, and the rest of the model is fused."""

import numpy as np
import onnx
import pytest

import onnxweave
from onnxweave.model import protos
from tests.helpers import assert_same, fuse, normal, parse, planned, save, stock

DOMAINS = ("com.microsoft", "trt.plugins", "ai.onnx.preview.training", "own")
AFTER = "v = Neg(p)  y = Exp(v)"
BOTH = [{"t", "u"}, {"v", "y"}]


def model_with(rest, declared="", x="float[N,4]", y=None, opset=18, functions=""):
    imports = ", ".join(f'"{domain}": 1' for domain in DOMAINS)
    return parse(
        f"""<ir_version: 9, opset_import: ["": {opset}, {imports}]>
        g ({x} x) => ({y or x} y) {f"<{declared}>" if declared else ""}
        {{ t = Tanh(x)  u = Abs(t)  {rest} }} {functions}"""
    )


WHOLE = {
    "Plugin_TRT": model_with(f'p = Plugin_TRT <size = 3, mode = "x"> (u)  {AFTER}'),
    "Old_TRT": model_with(f"p = Old_TRT(u)  {AFTER}", opset=7),
    "Half_TRT": model_with(f"p = Half_TRT(u)  {AFTER}", x="bfloat16[N,4]"),
    "Custom": model_with(f"p = trt.plugins.Custom(u)  {AFTER}"),
    "Unknown": model_with(f"p = com.microsoft.Unknown(u)  {AFTER}"),
    "Adagrad": model_with(f"p, z = ai.onnx.preview.training.Adagrad(u, t, x)  {AFTER}"),
    "Upsample": model_with(f"p = Upsample(u, s)  {AFTER}", "float[2] s = {1, 2}", y="float[N,8]"),
    "Tan": model_with("p = Tan(u)  v = Add(p, t)  y = Exp(v)", x="double[N,4]"),
    "BiasSoftmax": model_with(
        "p = com.microsoft.BiasSoftmax <is_inner_broadcast = 0> (u, x)  v = Add(p, t)  y = Exp(v)"
    ),
    "EfficientNMS_TRT": model_with(
        f"count, p = EfficientNMS_TRT <class_agnostic = 1> (u, t)  {AFTER}", y="float[N,10,4]"
    ),
    "Pair_TRT": model_with(
        "i, p = Pair_TRT(u)  v = Gather(x, i)  y = Add(v, p)", "int64[N] i, float[N,4] p"
    ),
}


def whole_checks(fused):
    checks = fused.report["verification"]["checks"]
    return {check["subject"] for check in checks} & {"model", "fallback"}


def node_of(model, op_type):
    (node,) = (node for node in protos.all_nodes(model) if node.op_type == op_type)
    return node


@pytest.mark.parametrize("op_type", WHOLE)
def test_the_node_stays_as_it_is_and_its_neighbours_are_fused(op_type, tmp_path):
    fused = fuse(WHOLE[op_type], tmp_path)
    assert fused.groups == BOTH
    kept, given = (node_of(model, op_type) for model in (fused.model, WHOLE[op_type]))
    assert onnx.printer.to_text(kept) == onnx.printer.to_text(given) and not kept.metadata_props
    assert whole_checks(fused) == {"model", "fallback"}
    assert any(op_type in line for line in fused.report["verification"]["unchecked"])


def test_the_fused_model_is_right_once_something_runs_the_plugin(tmp_path):
    model = WHOLE["Plugin_TRT"]
    fused, x = fuse(model, tmp_path).model, {"x": normal(5, 4)}
    for one in (original := protos.copy(model), fused):
        node_of(one, "Plugin_TRT").CopyFrom(onnx.helper.make_node("Cos", ["u"], ["p"]))
    found = onnxweave.session(fused.SerializeToString(), "emulator").run(None, x)
    assert_same(found, stock(original).run(None, x))


def test_an_operator_with_a_spelling_for_the_cpu_is_fused_itself(tmp_path):
    text = f"""g (float16[n,3,64] x, float16[64] bias) => (float16[n,3,32] y) {{
        t = Tanh(x)  u = Abs(t)  p = com.microsoft.BiasSplitGelu(u, bias)  {AFTER} }}"""
    assert fuse(text, tmp_path).groups == [set("tupvy")]


def test_a_plugin_in_a_function_or_a_body(tmp_path):
    function = '<domain: "own", opset_import: ["": 18]> Wrap (a) => (b) { b = Plugin_TRT(a) }'
    model = model_with(f"p = own.Wrap(u)  {AFTER}", functions=function)
    assert fuse(model, tmp_path).groups == BOTH
    loop = """y = Loop(three, , u) <body = b (int64 i, bool c, float[N,4] s) =>
        (bool c, float[N,4] o) { d = Neg(s)  e = Exp(d)  o = Plugin_TRT(e) }>"""
    fused = fuse(model_with(loop, "int64 three = {3}"), tmp_path)
    assert len(fused.groups) == 2 and whole_checks(fused)


def test_readers_of_an_undeclared_result_are_fused_only_if_they_fix_its_type_and_rank(tmp_path):
    broadcasts = model_with("p = Plugin_TRT(u)  v = Add(p, t)  y = Exp(v)")
    assert planned(broadcasts, tmp_path)[0] == [{"t", "u"}]
    convolves = model_with("p = Plugin_TRT(u)  v = Neg(p)  r = Exp(v)  y = Conv(r, w)", x="float[]")
    convolves.graph.initializer.append(onnx.numpy_helper.from_array(normal(4, 4, 3, 3), "w"))
    convolves.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", 1, [1, 4, 8, 8]))
    assert any({"v", "r"} <= group for group in planned(convolves, tmp_path)[0])


@pytest.mark.parametrize(
    ("rest", "declared"),
    [
        ("p = Plugin_TRT(u)  s = Add(p, t)  v = Mul(s, x)  y = Exp(v)", "float[batch,seq,4] s"),
        (
            "i = Plugin_TRT(u)  g = Gather(x, i)  v = Mul(g, x)  y = Exp(v)",
            "float[batch,seq,4] g",
        ),
    ],
)
def test_without_a_substitute_the_groups_before_it_still_get_real_values(rest, declared, tmp_path):
    model = model_with(rest, declared, x="float[batch,seq,4]")
    fused = fuse(model, tmp_path)
    assert fused.groups == BOTH and not whole_checks(fused)
    verification = fused.report["verification"]
    assert "the whole model was not run" in verification["unchecked"][0]
    samples = {(check["subject"], check["sample"]) for check in verification["checks"]}
    assert ("onnxweave_group_0", "generated inputs") not in samples
    assert ("onnxweave_group_1", "generated inputs") in samples
    assert len(onnxweave.estimate(fused.original)["launches"]) == 6
    with pytest.raises(onnxweave.Error, match=r"cannot be compared.*Plugin_TRT"):
        onnxweave.verify(fused.original, fused.path)


def test_verify_sees_a_fault_on_either_side_of_a_plugin_and_in_it(tmp_path):
    text = "p = Plugin_TRT <size = 3> (u)  v = Neg(p)  y = Sub(v, p)"
    model = model_with(text, "int32[N,4] p", y="int32[N,4]")
    fused = fuse(model, tmp_path)
    assert onnxweave.verify(fused.original, fused.path)["passed"]

    def passes(original, old, new):
        onnx.save(original, first := tmp_path / "first.onnx")
        changed = parse(onnx.printer.to_text(original).replace(old, new))
        return onnxweave.verify(first, save(changed, tmp_path))["passed"]

    assert not passes(model, "Abs", "Neg")
    assert not passes(WHOLE["Plugin_TRT"], "Exp", "Sin")
    with pytest.raises(onnxweave.Error, match="differ in Plugin_TRT"):
        passes(model, "= 3", "= 4")


def test_no_pass_changes_a_product_without_a_kernel(tmp_path):
    text = """g (double[1,2,4,4] x) => (double[1,2,4,4] y) {
        a = Conv(x, w, bias)  b = Conv(x, k, bias)  s = Add(a, b)  y = Tanh(s) }"""
    shapes = {"w": (2, 2, 1, 1), "k": (2, 2, 1, 1), "bias": (2,)}
    weights = {n: normal(*s, dtype=np.float64, seed=ord(n[0])) for n, s in shapes.items()}
    fused = fuse(parse(text, **weights), tmp_path)
    assert fused.groups == [{"s", "y"}]
    assert [len(n.input) for n in fused.model.graph.node if n.op_type == "Conv"] == [3, 3]


def test_a_malformed_standard_node_is_no_plugin(tmp_path):
    with pytest.raises(onnxweave.InvalidInput, match="Unrecognized attribute"):
        fuse(model_with("y = Relu <size = 3> (u)"), tmp_path)


def test_a_conversion_is_not_judged_on_a_substitute(tmp_path):
    with pytest.raises(onnxweave.Error, match=r"must run the model.*Plugin_TRT"):
        fuse(WHOLE["Plugin_TRT"], tmp_path, precision="fp16")
