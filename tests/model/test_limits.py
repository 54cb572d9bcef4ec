"""What is too large is refused before it takes memory or time, and what is real is not."""

import multiprocessing
import re
import resource
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxweave
from onnxweave import InvalidInput, Unsupported
from onnxweave.model import value_limits
from onnxweave.model.normalise import normalise
from onnxweave.model.workspace import Workspace
from tests.helpers import parse, save, stock

_RESULT = r"\be ="
CAP = 3 << 30
HUGE = 2 * 10**8
GROWING = {
    "Expand": "e = Expand(one, shape)",
    "ConstantOfShape": "e = ConstantOfShape(shape)",
    "Tile": "e = Tile(one, shape)",
    "Range": "e = Range(zero, end, step)",
    "Pad": "e = Pad(one, pads)",
    "Resize": 'e = Resize(one, "", "", shape)',
    "Expand, by a sum": "size = ReduceSum(pads)  e = Expand(one, size)",
    "Expand, by a node": f"n = Constant <value_ints = [{HUGE}]> ()  e = Expand(one, n)",
}
OUTER = "g (float[{}] x, float[{}] z) => (y) {{ e = MatMul(x, z)  t = Tanh(e)  y = ReduceMax(t) }}"


@pytest.fixture(scope="module")
def capped():
    """Calls a function in a process with little memory."""
    limit = resource.RLIMIT_DATA, (CAP, CAP)
    with multiprocessing.get_context("spawn").Pool(1, resource.setrlimit, limit) as pool:
        yield lambda *call, **keywords: pool.apply_async(job, call, keywords).get(120)


def job(command, path, **options):
    others = {"optimize": [path.with_name("fused.onnx")], "verify": [path]}.get(command, [])
    return getattr(onnxweave, command)(path, *others, **options)


def growing(body, count=HUGE):
    numbers = {"one": [1], "zero": 0, "end": count, "step": 1}
    weights = {name: np.float32(number) for name, number in numbers.items()}
    text = f"g (float[1] x, bool c) => (y) {{ {body}  r = ReduceSum(e)  y = Add(x, r) }}"
    return parse(text, shape=np.int64([count]), pads=np.int64([0, count]), **weights)


def in_a_body(line):
    return f"""e = If (c) <then_branch = a () => (float[?] t) {{ {re.sub(_RESULT, "t =", line)} }},
                           else_branch = b () => (float[?] f) {{ f = Neg(x) }}>"""


def nested(depth, last="y = Tanh(x)", start="l.f0"):
    head = '<domain: "l", opset_import: ["": 17, "l": 1]>'
    calls = [f"a = l.f{n + 1}(x)  y = l.f{n + 1}(a)" for n in range(depth)]
    functions = (f"{head} f{n} (x) => (y) {{ {body} }}" for n, body in enumerate([*calls, last]))
    return parse(f"""<ir_version: 9, opset_import: ["": 17, "l": 1]>
        g (float[4] x) => (float[4] y) {{ y = {start}(x) }} {" ".join(functions)}""")


@pytest.mark.parametrize("command", ["optimize", "analyze", "estimate", "verify"])
@pytest.mark.parametrize("operator", GROWING)
def test_a_huge_constant(capped, operator, command, tmp_path):
    for body in (GROWING[operator], in_a_body(GROWING[operator])):
        with pytest.raises(Unsupported, match=rf"constant '[et]' \({operator[:3]}\w*\) .* \[2000"):
            capped(command, save(growing(body), tmp_path))


@pytest.mark.parametrize("command", ["optimize", "verify"])
@pytest.mark.parametrize("operator", ["Expand", "Tile", "Pad", "Resize"])
def test_a_huge_intermediate(capped, operator, command, tmp_path):
    line = GROWING[operator].replace("one", "x")
    for body in (line, in_a_body(line)):
        with pytest.raises(Unsupported, match=rf"'[et]' \({operator}\) of shape .* No option"):
            capped(command, save(growing(body), tmp_path))


@pytest.mark.parametrize("source", ["one", "x"])
def test_many_that_are_each_below_the_limit(capped, source, tmp_path):
    lines = (f"e{n} = Expand({source}, shape)  r{n} = ReduceSum(e{n})" for n in range(100))
    body = f"{' '.join(lines)}  e = Sum({', '.join(f'r{n}' for n in range(100))})"
    with pytest.raises(Unsupported, match=r"'e\d+' \(Expand\) .* brings .* over the limit"):
        capped("optimize", save(growing(body, 6 * 10**7), tmp_path))


@pytest.mark.parametrize("command", ["optimize", "analyze", "verify", "check_model"])
@pytest.mark.parametrize("shape", [f"{2**40}", f"N,{2**62},{2**62}", f"0,{2**62}"])
def test_a_huge_declared_input(capped, shape, command, tmp_path):
    with pytest.raises(Unsupported, match=r"input 'x' .*2,147,483,648"):
        capped(command, save(f"g (float[{shape}] x) => (y) {{ y = Tanh(x) }}", tmp_path))


def test_sizes_that_this_much_memory_cannot_hold(capped, tmp_path):
    path = save("g (float[100000000] x) => (y) { y = Tanh(x) }", tmp_path)
    with pytest.raises(Unsupported, match=r"input 'x' .* GB of memory, and 3.2 GB is all"):
        capped("optimize", path)
    assert capped("analyze", path)["groups"] is not None


def test_a_huge_size_that_only_a_declaration_has_does_no_harm(capped, tmp_path):
    text = "g (float[N] x) => (float[{0}] y) <float[{0}] a> {{ a = Neg(x)  y = Tanh(a) }}"
    assert capped("optimize", save(text.format(2**40), tmp_path))["verification"]["passed"]


def test_a_huge_declared_result_of_an_unknown_operator(capped, tmp_path):
    model = parse(f"""<ir_version: 9, opset_import: ["": 17, "org.example": 1]>
        g (float[4] x) => (y) <float[{2**40}] a>
        {{ a = org.example.Op(x)  n = Neg(a)  y = Exp(n) }}""")
    with pytest.raises(Unsupported, match=r"'a' \(Op\) of shape \[1099511627776\]"):
        capped("optimize", save(model, tmp_path))


def test_the_flags_of_a_refusal_are_accepted(capped, tmp_path):
    path = save(OUTER.format('"my rows",1', "1,?"), tmp_path)
    with pytest.raises(Unsupported, match=r"'e' \(MatMul\)") as refusal:
        capped("optimize", path, dims={"my rows": 10**6}, shapes={"z": (1, 10**6)})
    flags = shlex.split(re.search("such as (.*)", str(refusal.value))[1])
    assert flags == ["--dim", "my rows=8192", "--shape", "z=1x8192"]
    graph = normalise(onnx.load(path), Workspace(tmp_path)).graph
    assert value_limits.can_run(graph, {"x": (8192, 1), "z": (1, 8192)})
    assert not value_limits.can_run(graph, {"x": (16384, 1), "z": (1, 16384)})


@pytest.mark.parametrize("command", ["optimize", "estimate", "check_model"])
def test_a_weight_that_is_larger_than_its_file(capped, command, tmp_path):
    model = parse("g (float[1] x) => (y) { y = Add(x, w) }", w=np.float32([1]))
    model.graph.initializer[0].dims[0] = 2**40
    with pytest.raises(InvalidInput, match=r"damaged tensor: 'w' has the shape \[1099511627776\]"):
        capped(command, save(model, tmp_path))
    parts = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [HUGE]))
    model.graph.ClearField("initializer")
    with pytest.raises(Unsupported, match=r"when dense.* 'w', of shape \[200000000\]"):
        capped(command, save(model, tmp_path))


@pytest.mark.parametrize("command", ["optimize", "analyze", "estimate", "verify", "check_model"])
def test_functions_that_multiply(capped, command, tmp_path):
    with pytest.raises(Unsupported, match="50,331,647 nodes once its functions are written out"):
        capped(command, save(nested(24), tmp_path))
    with pytest.raises(InvalidInput, match="calls itself: f0 -> f1 -> f2 -> f0"):
        capped(command, save(nested(2, "y = l.f0(x)"), tmp_path))
    constant = f"c = Constant <value_floats = [{'1.0, ' * 99999}1.0]> ()  y = Add(x, c)"
    with pytest.raises(Unsupported, match=r"grows by \d+\.\d GB"):
        capped(command, save(nested(14, constant), tmp_path))


def test_functions_that_multiply_a_body_that_they_are_given(capped, tmp_path):
    model = nested(30, start="l.f0")
    for number, function in enumerate(model.functions):
        choice = helper.make_node("If", ["x"], ["z"])
        for name in ("then_branch", "else_branch"):
            choice.attribute.add(name=name, ref_attr_name="body", type=onnx.AttributeProto.GRAPH)
        body = helper.make_graph([choice], "twice", [], [helper.make_empty_tensor_value_info("z")])
        call = helper.make_node(f"f{number + 1}", ["x"], ["y"], domain="l", body=body)
        function.ClearField("node")
        function.node.append(choice if number == 30 else call)
    with pytest.raises(Unsupported, match="nodes once its functions are written out"):
        capped("check_model", save(model, tmp_path))


def test_calls_nest_as_deep_as_in_ort(tmp_path):
    def chain(depth):
        model = nested(depth - 1)
        for function in model.functions[:-1]:
            function.node.pop()
            function.node[0].output[0] = "y"
        return save(model, tmp_path)

    assert onnxweave.optimize(chain(100), tmp_path / "out.onnx")["verification"]["passed"]
    with pytest.raises(InvalidInput, match="101 deep"):
        onnxweave.check_model(chain(101))
    with pytest.raises(Exception, match="depth 101"):
        stock(chain(101))


def test_functions_that_nothing_calls_cost_nothing(capped, tmp_path):
    assert capped("optimize", save(nested(24, start="Neg"), tmp_path))["verification"]["passed"]


def test_a_callers_limit_counts_the_nodes_of_each_call(tmp_path):
    onnxweave.check_model(path := save(nested(10), tmp_path), max_nodes=3071)
    with pytest.raises(InvalidInput, match=r"3071 nodes .* over the limit of 3070"):
        onnxweave.check_model(path, max_nodes=3070)


def test_a_size_that_the_data_decides_is_not_taken_for_huge(tmp_path):
    text = """g (float[4] x, int64[8] s) => (y) <float[a,b,c,d,e,f,g,h] r>
        { r = Reshape(x, s)  y = Tanh(r) }"""
    graph = normalise(parse(text), Workspace(tmp_path)).graph
    assert value_limits.can_run(graph, {"x": (4,), "s": (8,)})


def test_onnxs_own_model_that_computes_its_weights_is_inside():
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_vgg19.onnx"
    assert onnxweave.estimate(path)["microseconds"] > 0


def test_a_long_chain_of_small_constants(capped, tmp_path):
    chain = " ".join(f"e{n + 1} = Neg(e{n})" for n in range(5000))
    model = growing(f"e0 = Expand(one, shape)  {chain}  e = Abs(e5000)", 65536)
    with pytest.raises(Unsupported, match=r"'e1024' \(Neg\) .* brings the computed constants"):
        capped("optimize", save(model, tmp_path))


def test_a_decoder_of_8b_weights_is_far_inside(tmp_path, monkeypatch):
    """With one layer, so only a sixteenth of its weights widen the limits."""
    model = parse("""g (int64[1,T] ids) => (logits, mixed) {
        wide = Cast <to = 1> (table)   scaled = Mul(wide, scale)   tied = Transpose(scaled)
        h = Gather(scaled, ids)        logits = MatMul(h, tied)
        split = Reshape(h, heads)      q = Transpose <perm = [0, 2, 1, 3]> (split)
        k = Transpose <perm = [0, 2, 3, 1]> (split)       s = MatMul(q, k)
        full = ConstantOfShape(square) mask = Trilu(full) masked = Add(s, mask)
        p = Softmax(masked)            mixed = MatMul(p, q) }""",
        scale=np.float32(0.1), heads=np.int64([1, -1, 32, 128]), square=np.int64([4096, 4096]),
    )  # fmt: skip
    workspace = Workspace(tmp_path)
    table = model.graph.initializer.add(name="table", data_type=3, dims=[128256, 4096])
    workspace.hollow(table)
    monkeypatch.setattr(value_limits, "memory_bytes", lambda: 32 << 30)
    value_limits.check_constants(graph := normalise(model, workspace).graph)
    assert value_limits.can_run(graph, {"ids": (1, 4096)})
