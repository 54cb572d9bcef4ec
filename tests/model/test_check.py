"""`check_model` takes and refuses the same options as a job does."""

import ast
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxweave
from onnxweave.model.sample_file import write_samples
from tests.helpers import parse, save

ONES = np.ones((2, 3), np.float32)
SUMS = parse(
    "g (float[n, 3] x, float[n] y) => (float[n, 3] p, float[n] q) { p = Neg(x) q = Neg(y) }"
)
SUMS.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "past + n"
SUMS.graph.output[1].type.tensor_type.ClearField("shape")
UNRANKED = parse("g (float[] x) => (float[] y) { y = Neg(x) }")
COUNTS = parse("g (int64[n] x) => (int64[n] y) { y = Neg(x) }")
SEQUENCE = parse("g (seq(float[n, 3]) s) => (float[m, 3] y) { y = ConcatFromSequence<axis=0>(s) }")
MAP = parse(
    """<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 3]>
    g (map(int64, float[]) m) => (float[1, 5] y) {
        y = ai.onnx.ml.DictVectorizer<int64_vocabulary = [1, 2, 3, 4, 5]>(m)
    }"""
)
_DEFAULT = "g (float[n, 3] x, float[2, 3] w) => (float[2, 3] y) { y = Add(x, w) }"
DEFAULT, OLD = parse(_DEFAULT, w=ONES), parse(_DEFAULT, opset=8, w=ONES)
OLD.ir_version = 3


@pytest.mark.parametrize(
    ("model", "options", "field"),
    [
        (SUMS, {"dims": {"past": 2, "n": [1, 4]}}, None),
        (SUMS, {"dims": {"past + n": 2}}, None),
        (SUMS, {"dims": {"present": 2}}, "dim"),
        (UNRANKED, {"shapes": {"x": [1, 2, 3, 4, 5]}}, None),
        (UNRANKED, {"dims": {"n": 2}}, "dim"),
        (COUNTS, {"inputs": {"x": np.ones(5000)}}, None),
        (COUNTS, {"inputs": {"x": np.full(5000, 0.5)}}, "inputs"),
        (COUNTS, {"inputs": {"x": np.ones(0, np.int8)}}, None),
        (COUNTS, {"inputs": {"x": np.array(1)}}, "inputs"),
        (SEQUENCE, {"inputs": {"s.0": ONES, "s.1": ONES}}, None),
        (SEQUENCE, {"inputs": {"s.0": np.ones((2000, 3)), "s.1": np.ones((3000, 3))}}, None),
        (SEQUENCE, {"inputs": {"s.0": ONES, "s.2": ONES}}, "inputs"),
        (SEQUENCE, {"inputs": {"s": ONES}}, "inputs"),
        (MAP, {"inputs": {"m": np.ones(5)}}, None),
        (DEFAULT, {"inputs": {"w": ONES}, "dims": {"n": 2}}, None),
        (OLD, {"inputs": {"w": ONES}}, "inputs"),
    ],
)
def test_it_agrees_with_a_job(model, options, field, tmp_path):
    def verdict(look):
        try:
            look(path, **options)
        except onnxweave.InvalidInput as error:
            return error.field, str(error)
        return None, ""

    path = save(model, tmp_path)
    if "inputs" in options:
        write_samples(tmp_path / "s.npz", options["inputs"])
        options = options | {"inputs": tmp_path / "s.npz"}
    found = verdict(onnxweave.check_model)
    assert found == verdict(onnxweave.analyze) and found[0] == field


@pytest.mark.parametrize("model", [DEFAULT, OLD])
def test_weights_are_not_among_the_inputs_to_feed(model, tmp_path):
    onnx.save(model, tmp_path / "m.onnx")
    expected = [{"name": "x", "type": "float32", "dims": ["n", 3]}]
    assert onnxweave.check_model(tmp_path / "m.onnx") == expected


def test_only_the_command_line_spells_out_a_flag():
    """Other messages may reach the service's users, so they go through `wording.option`."""
    top, spelled = Path(onnxweave.__file__).parent, set()
    flags = "|".join(["dim", "shape", *vars(onnxweave.Options())]).replace("_", "-")
    for path in top.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = (n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings)
        if any(re.search(rf"--({flags})\b", str(text)) for text in texts):
            spelled.add(path.relative_to(top).as_posix())
    assert {name for name in spelled if not name.startswith("cli/")} <= {"report/terminal.py"}
