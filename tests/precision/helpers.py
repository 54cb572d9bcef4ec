from dataclasses import dataclass

import numpy as np
import onnx

from onnxweave.model import protos
from onnxweave.precision.convert import Conversion, convert_file
from tests.helpers import normal, parse, save, stock

HALF, FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


def weight(*shape, seed=None):
    return normal(*shape, seed=seed) / np.float32(shape[0] ** 0.5)


def between(nodes, inputs="", opset=17, **weights):
    """`nodes` make `b` of `a`, between two products."""
    text = f"""g (float[N, 16] x{inputs}) => (float[N, 16] y) {{
        a = MatMul(x, first)\n {nodes}\n y = MatMul(b, last) }}"""
    ends = {"first": weight(16, 16, seed=1), "last": weight(16, 16, seed=2)}
    return parse(text, opset, **{**ends, **weights})


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@dataclass
class Converted:
    original: onnx.ModelProto
    model: onnx.ModelProto
    done: Conversion

    @property
    def causes(self):
        return {item["node"]: item["cause"] for item in self.done.kept}

    @property
    def weights(self):
        return {t.name: t.data_type for t in protos.all_tensors(self.model)}

    def type_of(self, name):
        inferred = onnx.shape_inference.infer_shapes(self.model)
        values = (v for g in protos.all_graphs(inferred) for v in (*g.value_info, *g.output))
        return next(value.type.tensor_type.elem_type for value in values if value.name == name)

    def check(self, tolerance=3e-3, **feeds):
        feeds = feeds or {"x": normal(5, 16)}
        pairs = zip(*(stock(m).run(None, feeds) for m in (self.model, self.original)), strict=True)
        for actual, expected in pairs:
            assert actual.dtype == expected.dtype and error(actual, expected) < tolerance


def converted(model, folder, **options):
    done = convert_file(save(model, folder), folder / "half.onnx", **options)
    result = onnx.load(folder / "half.onnx")
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    return Converted(model, result, done)
