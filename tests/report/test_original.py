"""Every node of the model as it was given leads to what became of it."""

import random

import onnx
import pytest

import onnxweave
from onnxweave.model import protos
from tests.helpers import EXAMPLE, normal, parse, save
from tests.passes import exported_layers, test_fold_norms, test_join_heads
from tests.passes.attention_models import attention
from tests.planner.random_graphs import RandomGraph, RandomProducts
from tests.planner.test_cases import CASES, case
from tests.report.consistency import assert_consistent

FOLDING = {"matmul": "own", "dims": {"N": 32}}


@pytest.fixture
def fates(tmp_path):
    """By name, each node's fate and the operators that it leads to."""

    def find(model, **options):
        assert_consistent(report := onnxweave.analyze(save(model, tmp_path), **options))
        operators = {n["name"]: n["operator"].rpartition(".")[2] for n in report["graph"]["nodes"]}
        find.into = {node["name"]: node["into"] for node in report["original"]}
        return {n["name"]: (n["fate"], *map(operators.get, n["into"])) for n in report["original"]}

    return find


def test_products_that_are_joined_lead_to_the_one_product(fates):
    found = fates(onnx.load(EXAMPLE))
    assert {found[name] for name in ("q0", "k0", "v0")} == {("merged", "MatMul", "Split")}
    assert fates.into["q0"] == fates.into["k0"] == fates.into["v0"]


def test_the_parts_of_attention_lead_to_the_operator(fates):
    found = fates(model := attention(), matmul="library")
    for node in model.graph.node:
        if node.op_type in ("MatMul", "Softmax"):
            assert found[node.name][:2] == ("merged", "MultiHeadAttention")


def test_a_folded_norm_leads_to_the_plain_norm_and_its_scale_to_the_product(fates):
    norms = test_fold_norms.NORMS
    found = fates(test_fold_norms.layer(norms["operator"]), **FOLDING)
    assert found["n"] == ("merged", "LayerNormalization")
    assert (found["p"], found["q"]) == (("kept", "MatMul"), ("merged", "Add"))
    found = fates(test_fold_norms.layer(norms["divided"]), **FOLDING)
    assert fates.into["scaled"] == fates.into["n"] == ["p"] and found["mean"][0] == "kept"


def test_of_two_products_that_are_rewritten_together_each_leads_to_its_own(fates):
    found = fates(test_join_heads.model(1, 12, [1, 12, 8]), matmul="library")
    assert found["m"] == found["t"] == ("merged", "FusedMatMul")
    assert found["o"][1] == "FusedMatMul" and fates.into["o"][0] != fates.into["m"][0]


def test_a_convolution_leads_to_its_bias_too_and_not_to_its_neighbours(fates):
    text = """g (float[1,16,32,32] x) => (float[1,16,32,32] y) {
        e = Exp(x)  a = Conv(e, w, b)  r = Relu(a)  c = Conv(r, v, b)  t = Tanh(c)  y = Abs(t)
    }"""
    weights = {"w": normal(16, 16, 1, 1), "v": normal(16, 16, 1, 1, seed=1), "b": normal(16)}
    found = fates(parse(text, **weights), matmul="own")
    assert found["a"] == found["c"] == ("kept", "Conv", "Add") and found["r"] == ("kept", "Relu")
    assert fates.into["a"][1] != fates.into["c"][1]


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}])
def test_a_removed_node_leads_to_its_users(fates, options):
    text = """g (float[N,8] x) => (float[N,8] y) {
        two = Constant<value_float = 2.0>()  four = Mul(two, two)  idle = Identity(x)
        turned = Transpose(w)  a = Exp(idle)  again = Exp(x)  unused = Neg(a)
        scaled = Mul(again, four)  sum = Add(a, scaled)  y = MatMul(sum, turned)
    }"""
    found = fates(parse(text.replace(",8]", ",128]"), w=normal(128, 128) / 16), **options)
    gone = {name: fates.into[name] for name, (fate, *_) in found.items() if fate == "removed"}
    users = {"two": ["scaled"], "four": ["scaled"], "idle": ["a"], "again": ["scaled"]}
    assert gone == {**users, "turned": ["y"], "unused": []}


def test_freezing_removes_shape_arithmetic_and_a_branch_that_cannot_run(fates):
    text = """g (float[N] x) => (float[N] y) <int64 one = {1}> {
        n = Size(x)  many = Greater(n, one)
        z = If(many) <then_branch = t () => (float[N] r) { [taken] r = Exp(x) },
                      else_branch = e () => (float[N] r) { [other] r = Neg(x) }>
        y = Abs(z)
    }"""
    assert {fate for fate, *_ in fates(parse(text)).values()} == {"kept"}
    found = fates(parse(text), static=True)
    assert (found["taken"], found["other"]) == (("kept", "Exp"), ("removed",))
    assert found["n"] == found["z"] == ("removed", "Abs")


def test_a_call_leads_to_its_own_copy_of_the_function(fates):
    text = """<ir_version: 9, opset_import: ["": 17, "my": 1]>
    g (float[N] x) => (float[N] y) { a = my.Outer(x)  y = my.Inner(a) }
    <domain: "my", opset_import: ["": 17, "my": 1]>
    Outer (x) => (y) { t = Tanh(x)  [nested] y = my.Inner(t) }
    <domain: "my", opset_import: ["": 17]>
    Inner (x) => (y) { same = Identity(x)  y = Exp(same) }"""
    found = fates(parse(text))
    assert found["a"] == ("merged", "Tanh", "Exp") and found["y"] == ("merged", "Exp")
    assert fates.into["nested"] == fates.into["a"][1:] != fates.into["y"]


def test_a_fused_model_can_be_given_again(fates, tmp_path):
    onnxweave.optimize(save(case("cast_chain"), tmp_path), path := tmp_path / "fused.onnx")
    assert fates(onnx.load(path))["onnxweave_group_0"] == ("merged", "Cast", "Cast")


def test_a_long_chain_of_removed_nodes_has_short_lists(fates):
    steps = (f"c{n + 1} = Add(c{n}, c0)  x{n + 1} = Mul(x{n}, c{n + 1})" for n in range(80))
    fates(parse(f"g (float[4] x0) => (float[4] x80) <float c0 = {{1}}> {{ {' '.join(steps)} }}"))
    assert fates.into["c1"][0] == "x1" and max(map(len, fates.into.values())) == 64


@pytest.mark.parametrize("name", sorted(path.stem for path in CASES.iterdir()))
def test_nodes_without_names_are_called_the_same_everywhere(name, tmp_path):
    for node in protos.all_nodes(model := case(name)):
        node.name = ""
    assert_consistent(report := onnxweave.analyze(save(model, tmp_path)))
    given = [node.op_type for graph in protos.graphs_in(model.graph) for node in graph.node]
    listed = [node["operator"].rpartition(".")[2] for node in report["original"]]
    assert all(listed.count(operator) >= given.count(operator) for operator in given)
    operators = {node["name"]: node["operator"] for node in report["original"]}
    assert all(operators.get(s["node"], s["operator"]) == s["operator"] for s in report["skipped"])


def after_each(edges, count):
    """For each position in a sorted graph, itself and all that it reaches."""
    reached = [{position} for position in range(count)]
    for source, user in sorted(edges, reverse=True):
        reached[source] |= reached[user]
    return reached


REWRITTEN = (
    (exported_layers.encoder, {"static": True, "matmul": "library"}),
    (lambda: onnx.load(EXAMPLE), {}),
    (attention, {"matmul": "library"}),
    (lambda: test_fold_norms.layer(test_fold_norms.NORMS["divided"]), FOLDING),
    (lambda: test_fold_norms.layer(test_fold_norms.NORMS["rms"]), FOLDING),
)


@pytest.mark.parametrize("seed", range(16))
def test_a_node_leads_to_nodes_at_its_own_place_in_the_graph(seed, tmp_path):
    if seed < len(REWRITTEN):
        model, options = REWRITTEN[seed][0](), REWRITTEN[seed][1]
    else:
        model = (RandomProducts if seed % 2 else RandomGraph)(seed, steps=12).model()
        options = {"static": seed % 4 < 2, "matmul": ("library", "own", "auto")[seed % 3]}
    nodes, rng = list(model.graph.node), random.Random(seed)
    for node in rng.sample(nodes, len(nodes) // 3):
        # ORT refuses a repeated name, and some rewrites are kept only if it runs the original.
        node.name = "" if seed < len(REWRITTEN) else rng.choice(["", "twice", "onnxweave_group_0"])
    assert_consistent(report := onnxweave.analyze(save(model, tmp_path), **options))
    fates = report["original"]
    assert seed >= len(REWRITTEN) or any(fate["fate"] == "merged" for fate in fates)
    assert [fate["operator"].rpartition(".")[2] for fate in fates] == [n.op_type for n in nodes]
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    edges = [(makers[v], n) for n, node in enumerate(nodes) for v in node.input if v in makers]
    places = {node["name"]: place for place, node in enumerate(report["graph"]["nodes"])}
    old, new = after_each(edges, len(nodes)), after_each(report["graph"]["edges"], len(places))
    kept = {n: places[fate["name"]] for n, fate in enumerate(fates) if fate["fate"] == "kept"}
    for n, fate in enumerate(fates):
        later, into = {kept[m] for m in old[n] if m in kept}, {places[x] for x in fate["into"]}
        if fate["fate"] == "removed":
            assert into & {*kept.values()} <= later, fate
        elif fate["fate"] == "merged":
            users = {kept[user] for source, user in edges if source == n and user in kept}
            assert all(any(user in new[heir] for heir in into) for user in users), fate
            assert not any(into & new[place] - {place} for place in later), fate


def test_a_new_cast_does_not_pass_for_a_node_that_was_removed(fates):
    text = "g (float[64,256] x) => (float[64,256] y) { i = Identity(x)  y = MatMul(i, w) }"
    model = parse(text, w=normal(256, 256) / 16)
    model.graph.node[0].name = "x/fp16"
    assert fates(model, precision="fp16")["x/fp16"] == ("removed", "MatMul")


def test_the_result_of_a_constant_condition_takes_no_other_nodes_name(fates):
    model = parse("""g (float[4] x) => (float[4] y, float[4] z) {
        c = Constant<value = bool {1}>()  z = Hardmax(x)
        y = If(c) <then_branch = t () => (float[4] p) { p = Exp(x) },
                   else_branch = e () => (float[4] q) { q = Neg(x) }>
    }""")
    model.graph.node[1].name = "y/Identity"
    assert fates(model)["y/Identity"] == ("kept", "Hardmax")
