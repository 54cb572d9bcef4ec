"""A model that commit 70ab724 stored: `ORIGINAL`, made preemptible, with `own` products, for sm_80.

It was planned at M = 32, N = 4 and S = 64. Never make it again with later code.
"""

import lzma
from pathlib import Path

import onnx
import pytest
from onnx import helper

from onnxweave.runtime.decode import decode_plan
from onnxweave.runtime.flags import RUN
from onnxweave.runtime.format import plan_hash
from onnxweave.runtime.sessions import device_session
from tests.helpers import assert_same, normal, parse, plain_options, spoiled, stock
from tests.runtime.helpers import emulated

ORIGINAL = """g (float[M, 4096] x, float[4096, 16] w, float[N, S] z)
        => (float[M, 16] y, float[N, S] p) {
    a = MatMul(x, w)  y = Relu(a)  q = Mul(z, z)  p = Softmax(q)
}"""


@pytest.fixture
def model():
    stored = Path(__file__).with_name("version_1.onnx.xz").read_bytes()
    return onnx.load_from_string(lzma.decompress(stored))


def attributes_of(model):
    (call,) = model.graph.node
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in call.attribute}


def check(session, rows, shape):
    feeds = {"x": normal(rows, 4096) / 64, "w": normal(4096, 16), "z": normal(*shape)}
    assert_same(session.run(None, feeds), stock(parse(ORIGINAL)).run(None, feeds))


def test_its_kernels_and_its_body_give_the_originals_results(model):
    assert attributes_of(model)["format_version"] == 1
    for session in (emulated(spoiled(model)), stock(model)):
        check(session, 32, (4, 64))
        check(session, 1, (3, 1001))
        check(session, 0, (0, 5))


def test_its_plan_is_read_as_one_branch(model):
    plan = decode_plan(attributes_of(model), [(32, 4096), (4096, 16), (2**20, 1)])
    (branch,) = plan.branches
    assert [output.shape for output in plan.outputs] == [(32, 16), (2**20, 1)]
    assert (list(map(len, branch.steps)), branch.scratch_bytes) == ([2, 3], (16384,))
    assert [launch.preemptible.rounds for launch in plan.launches()] == [0, 0, 1, 3, 1]


def with_rounds(model, rounds):
    """A session with a flag, in which the first kernel's preemptible form has so many rounds."""
    attributes = attributes_of(model)
    words, strings = attributes["plan"], attributes["strings"].decode()
    entry = next(decode_plan(attributes, [(1, 1)] * 3).launches()).preemptible.entry
    start = [0, 0, strings.split("\n").index(entry)]  # The step, the variant and the name.
    place = max(n for n in range(len(words)) if words[n : n + 3] == start) + 3
    words[place] = words[0] + words[1]  # The value of one more instruction, which is a constant.
    end = 2 + 3 * words[1]
    words = [words[0], words[1] + 1, *words[2:end], 0, rounds, 0, *words[end:]]
    changed = spoiled(model)
    for attribute in changed.graph.node[0].attribute:
        if attribute.name == "plan":
            attribute.ints[:] = words
        elif attribute.name == "plan_hash":
            attribute.i = plan_hash(words, strings)
    return device_session(changed.SerializeToString(), "emulator", plain_options(), RUN)


def test_its_preemptible_forms_run(model):
    check(with_rounds(model, 2), 32, (4, 64))
    with pytest.raises(Exception, match=r"a count is out of range \(2000\)"):
        check(with_rounds(model, 2000), 32, (4, 64))
