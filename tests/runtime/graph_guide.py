"""Runs the code of docs/guides/cuda-graphs.md, on a model that onnxweave fuses whole."""

import contextlib
import io
import re
from pathlib import Path

import onnxweave
from tests.helpers import assert_same, fuse, normal, parse

GUIDE = (Path(__file__).parents[2] / "docs" / "guides" / "cuda-graphs.md").read_text()
FIRST_RUNS, WITH_TORCH = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
(PRINTED,) = re.findall(r"```text\n(.*?)```", GUIDE, re.DOTALL)
MODEL = """g (float[rows, 64] x) => (float[rows, 64] y)
    { a = Mul(x, w) t = Tanh(a) s = Add(t, x) y = Softmax(s) }"""


def write_models(folder, arch):
    fuse(parse(MODEL, w=normal(64)), folder, arch=[arch], dims={"rows": 8})
    (folder / "fused.onnx").rename(folder / "model.fused.onnx")


def follow_the_guide(folder):
    """Returns the names that its first example leaves, and the original on the CPU."""
    names, printed = {}, io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(printed):
        exec(FIRST_RUNS, names)
    assert printed.getvalue() == PRINTED
    original = onnxweave.session(folder / "model.onnx", "cpu")
    assert_same([names["y"]], original.run(None, {"x": names["x"]}))
    return names, original


def check_fused_model(folder):
    names, original = follow_the_guide(folder)
    session = names["session"]
    for seed, rows in enumerate([8, 3, 3, 8, 17, 3, 8]):
        feeds = {"x": normal(rows, 64, seed=seed)}
        assert_same(session.run(None, feeds), original.run(None, feeds))
    assert (session.replays, session.graphs) == (7, 2)
