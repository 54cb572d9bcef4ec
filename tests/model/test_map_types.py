"""Maps, which onnx_ir cannot read, come out of a job as they went in."""

import onnx
import onnx_ir as ir
import pytest
from onnx import helper
from onnxruntime import datasets

import onnxweave
from onnxweave.model.map_types import declared_type
from onnxweave.model.workspace import Workspace
from tests.helpers import fuse, normal, parse, save, stock

HEADER = '<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>'
CLASSES = "seq(map(int64, float[]))"
ZIP = "ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1, 2]>"


def sequence_of_anything():
    kind = onnx.TypeProto()
    kind.sequence_type.SetInParent()
    return kind


def kinds():
    texts = "map(string, float[N,2])", CLASSES, "optional(seq(map(int64, map(string, int64[]))))"
    found = [parse(f"g ({text} x) => (x) {{}}").graph.input[0].type for text in texts]
    found[0].denotation = 'a "quoted" é'
    opaque = onnx.TypeProto(opaque_type=onnx.TypeProto.Opaque(domain="org.example", name="Tree"))
    return [*found, opaque, helper.make_sequence_type_proto(opaque), sequence_of_anything()]


@pytest.mark.parametrize("kind", kinds(), ids=range(6))
def test_a_type_is_kept_wherever_it_stands(kind, tmp_path):
    x, y, inner, result = (helper.make_value_info(name, kind) for name in ("x", "y", "i", "r"))
    body = helper.make_graph([helper.make_node("Identity", ["i"], ["r"])], "body", [], [result])
    nodes = [
        helper.make_node("Own", ["x"], ["i"], "first", type=kind, types=[kind, kind]),
        helper.make_node("Own", ["i"], ["y"], "second", body=body),
    ]
    model = helper.make_model(helper.make_graph(nodes, "g", [x], [y], value_info=[inner]))
    before, workspace = model.SerializeToString(), Workspace(tmp_path)
    read = workspace.deserialize(model)
    assert model.SerializeToString() == before
    assert not isinstance(read.graph.inputs[0].type, ir.TensorType)
    assert declared_type(read.graph.inputs[0]) == kind
    assert workspace.serialize(read).graph == model.graph


def test_a_classifier_keeps_its_maps(tmp_path):
    model = parse(f"""{HEADER} g (float[n,3] x) => (float[n,3] p, {CLASSES} classes) {{
        t = Tanh (x)  p = Softmax <axis = 1> (t)  classes = {ZIP} (p) }}""")
    fused, feeds = fuse(model, tmp_path), {"x": normal(2, 3)}
    assert fused.groups == [{"t", "p"}]
    assert fused.model.graph.output == model.graph.output
    rows = stock(model).run(["classes"], feeds)[0]
    assert fused.emulated.run(["classes"], feeds)[0] == [pytest.approx(r, 1e-5) for r in rows]
    assert onnxweave.verify(fused.original, fused.path)["passed"]
    assert onnxweave.estimate(fused.path)["microseconds"] > 0


def test_a_model_of_scikit_learn_needs_no_option(tmp_path):
    model = onnx.load(datasets.get_example("logreg_iris.onnx"))
    fused, feeds = fuse(save(model, tmp_path), tmp_path), {"float_input": normal(3, 2)}
    assert fused.model.graph.output == model.graph.output
    assert stock(fused.path).run(None, feeds)[1] == stock(model).run(None, feeds)[1]
