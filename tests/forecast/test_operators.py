"""The table of launches, held to ORT's real CUDA provider on the launch counter."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

from benchmarks.launch_count import count_launches
from onnxweave.analysis.facts import Facts
from onnxweave.cost.gpus import target_named
from onnxweave.forecast.calls import invoke_times
from onnxweave.forecast.operators import node_steps
from onnxweave.runtime.plan import Invoke, Operand, Pointer, Tensor
from tests.helpers import parse

H100 = target_named("H100")
F, H, B = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BOOL
I32, I64 = TensorProto.INT32, TensorProto.INT64


def case(operator, *inputs, outputs=1, **attributes):
    """An input is a type and its sizes, an array for a weight, or None."""
    return operator, inputs, outputs, attributes


def attention_cases(t):
    short, long, odd = ((t, 1, length, 512) for length in (128, 256, 264))
    one, past, heads = (t, 1, 1, 512), (t, 1, 8, 511, 64), (t, 1, 8, 128, 64)
    weights = (t, 512, 1536), (t, 1536)
    for inputs in [
        [short] * 3,
        [long] * 3,
        [(t, 1, 128, 160)] * 3,
        [long, long, long, (t, 1536)],
        [long, long, long, None, (I32, 1, 256)],
        [long, long, long, None, (I32, 1)],
        [long, long, long, None, None, (t, 1, 1, 256, 256)],
        [odd, odd, odd, None, None, (t, 1, 1, 264, 264)],
        [one, past, past],
    ]:
        yield case(".MultiHeadAttention", *inputs, num_heads=8)
    for bias in (None, (t, 1, 1, 1, 512)):
        inputs = one, one, one, None, None, bias, past, past
        yield case(".MultiHeadAttention", *inputs, outputs=3, num_heads=8)
    for x in (short, long, (t, 1, 1024, 512)):
        for mask in (None, (I32, 1), (I32, 1, x[2])):
            yield case(".Attention", x, *weights, mask, num_heads=8)
    for mask in (None, (B, 1, 1, 128, 128), (t, 1, 1, 128, 128)):
        yield case("Attention", heads, heads, heads, mask)
    yield case("Attention", long, long, long, q_num_heads=8, kv_num_heads=8)
    query, new, shared = (t, 1, 8, 1, 64), (t, 1, 2, 1, 64), (t, 1, 2, 127, 64)
    yield case("Attention", query, new, new, None, shared, shared, outputs=3)


def grouped(queries, past, t=H):
    cache, total = (t, 1, 3, past, 64), np.array(past + queries, np.int32)
    inputs = (t, 1, queries, 960), None, None, cache, cache, (I32, 1), total
    return case(".GroupQueryAttention", *inputs, outputs=3, num_heads=9, kv_num_heads=3)


def in_place(queries, total, group=4, size=64, has_norms=False, rows=None, **attributes):
    cache = H, 1, 2, rows or total, size
    inputs = (H, 1, queries, (2 * group + 4) * size), None, None, cache, cache, (I32, 1)
    inputs += np.array(total, np.int32), *([None] * 7 + [(H, size)] * 2) * has_norms
    attributes |= {"num_heads": 2 * group, "kv_num_heads": 2}
    return case(".GroupQueryAttention", *inputs, outputs=3, **attributes)


def packed(rows):
    weights = np.zeros((64, 4, 16), np.uint8), np.ones(256, np.float16)
    return case(".MatMulNBits", (H, rows, 128), *weights, K=128, N=64, bits=4, block_size=32)


SUMS = [(F, 128, 384), (F, 1, 384), (F, 8, 50000), (F, 1, 128, 384), (F, 4, 128, 384), (I64, 1, 8)]
EMBEDDING = (I32, 1, 8), None, (H, 9, 64), (H, 9, 64), None, (H, 64), (H, 64)
CASES = [
    *attention_cases(F),
    *attention_cases(H),
    *(grouped(*lengths) for lengths in [(1, 127), (1, 4095), (128, 0), (1, 7, F)]),
    *map(packed, [1, 8, 16, 17, 512]),
    *(case(name, x, np.array([1])) for name in ("ReduceSum", "ReduceMean") for x in SUMS),
    *(case(f"Reduce{name}", SUMS[0], np.array([1])) for name in ["Max", "Min", "L1", "L2", "Prod"]),
    *(case("ArgMax", x, axis=1) for x in [(F, 1, 50257), (F, 64, 10), (F, 1, 21, 64, 64)]),
    *(case("Softmax", x, axis=1) for x in [(F, 1, 50257), (F, 1, 21, 64, 64)]),
    *(case("InstanceNormalization", (t, n, 8, 64), (t, 8), (t, 8)) for t in (F, H) for n in (1, 2)),
    *(case(name, (F, 1, 8, 9, 9), (F, 8, 8, 3, 3), (F, 8)) for name in ("Conv", "ConvTranspose")),
    *(case("Gemm", (F, 4, 8), (F, 8, 8), bias) for bias in [None, (F, 8)]),
    *(case("Expand", (F, 1, 8), np.array([rows, 8])) for rows in (1, 4)),
    *(case("Sum", (F, 4, 8), other, other) for other in [(F, 4, 8), (F, 8)]),
    *(case(name, (F, 1, 4, 8)) for name in ["Tan", "Hardmax", "Tanh", "Flatten"]),
    case("MatMul", (H, 2, 4, 8), (H, 8, 8)),
    case("Einsum", (F, 2, 8, 64, 32), (F, 2, 8, 48, 32), equation="bhid,bhjd->bhij"),
    case("LayerNormalization", (F, 128, 384), (F, 384)),
    case("ScatterND", (F, 400, 8), (I64, 4, 1), (F, 4, 8)),
    case("GatherND", (F, 400, 8), (I64, 4, 1)),
    case("Resize", (F, 1, 4, 16, 16), None, np.array([1, 1, 2, 2], np.float32)),
    case("Relu", (F, 0, 8)),
    case("Relu", (I32, 8)),
    case("Tile", (B, 4), np.array([2])),
    case("MaxPool", (F, 1, 4, 8, 8), kernel_shape=[2, 2]),
    *(case("GridSample", (t, 1, 2, 4, 4), (t, 1, 3, 3, 2)) for t in (F, H)),
    case("ScatterND", (H, 400, 8), (I64, 4, 1), (H, 4, 8), reduction="add"),
    case(".BiasAdd", (H, 1, 4, 320), (H, 320), (H, 1, 4, 320)),
    case(".BiasSplitGelu", (H, 1, 4, 2560), (H, 2560)),
    *(case(".EmbedLayerNormalization", *EMBEDDING, m, outputs=2) for m in (None, (I32, 1, 8))),
    case(".EmbedLayerNormalization", *EMBEDDING, mask_index_type=0),
    case(".SkipGroupNorm", (H, 1, 8, 8, 64), (F, 64), (F, 64), (H, 1, 64), groups=32, activation=0),
    case(".GroupNorm", (H, 1, 8, 8, 320), (F, 320), (F, 320), groups=32, activation=1),
]
WINDOW = {"rows": 64, "local_window_size": 64, "sliding_window_cache": 1}
IN_PLACE = [
    *(in_place(1, total, group) for total in (129, 4096) for group in (3, 4)),
    *(in_place(1, 129, size=size, softcap=50.0) for size in (64, 96, 256)),
    in_place(1, 129, 3, rows=4096),
    in_place(1, 129, 3, has_norms=True),
    in_place(1, 4096, 3, local_window_size=1024),
    *(in_place(1, 129, softcap=cap, **WINDOW) for cap in (0.0, 50.0)),
    in_place(60, 60, **WINDOW),
    in_place(4, 129),
    in_place(128, 128),
]


def model_of(cases, opset=23):
    graph = onnx.GraphProto(name="cases")
    for number, (operator, inputs, outputs, attributes) in enumerate(cases):
        names = ["" if given is None else f"x{number}_{n}" for n, given in enumerate(inputs)]
        for name, given in zip(names, inputs, strict=True):
            if isinstance(given, tuple):
                graph.input.append(helper.make_tensor_value_info(name, given[0], given[1:]))
            elif given is not None:
                graph.initializer.append(numpy_helper.from_array(given, name))
        results = [f"y{number}_{n}" for n in range(outputs)]
        domain = "com.microsoft" if operator.startswith(".") else ""
        node = operator.lstrip("."), names, results, f"{number} {operator}", None, domain
        graph.node.append(helper.make_node(*node, **attributes))
        graph.output.extend(map(helper.make_empty_tensor_value_info, results))
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def steps_of(model, target=H100):
    graph = ir.serde.deserialize_model(model).graph
    facts = Facts.of(graph, {})
    return [step for node in graph for step in node_steps(node, facts, facts.typical, target)]


def microseconds(*description, **attributes):
    steps = steps_of(model_of([case(*description, **attributes)]))
    return sum(step.time.microseconds for step in steps)


@pytest.mark.parametrize(("gpu", "opset"), [("T4", 23), ("A100", 23), ("H100", 23), ("H100", 21)])
def test_each_operator_has_the_launches_that_ort_makes(gpu, opset, tmp_path):
    cases = IN_PLACE + [each for each in CASES if opset >= 23 or each[0] != "Attention"]
    shares = {f"x{n}_{side + 2}": f"y{n}_{side}" for n in range(len(IN_PLACE)) for side in (1, 2)}
    target, model = target_named(gpu), model_of(cases, opset)
    onnx.save(model, tmp_path / "cases.onnx")
    report = count_launches(tmp_path / "cases.onnx", arch=target.arch, shares=shares, trace=True)
    ignored = ("h2d_copies", "d2h_copies", "synchronisations")
    counted = Counter(call["node"] for call in report["trace"] if call["kind"] not in ignored)
    assert Counter(s.nodes[0] for s in steps_of(model, target) if not s.on_cpu) == counted


def test_an_operator_costs_the_same_inside_a_fused_call():
    graph = ir.serde.deserialize_model(model_of(CASES)).graph
    facts = Facts.of(graph, {})

    def operand(value):
        kind = facts.types.get(value)
        return kind and Operand(Pointer("input", 0), Tensor(kind.dtype, kind.shape))

    for node in graph:
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        operands = (tuple(map(operand, values)) for values in (node.inputs, node.outputs))
        call = Invoke(node.op_type, node.domain, facts.opsets[node.domain], attributes, *operands)
        times = [step.time for step in node_steps(node, facts, facts.typical, H100)]
        assert invoke_times(call, facts.at_typical, H100) == times, node.name


def test_views_constants_and_arithmetic_on_shapes_launch_nothing():
    model = parse(
        """g (float[N,8] x) => (float[N,8] y, float[N,8] copy) {
            s = Shape(x)  doubled = Add(s, s)  again = Sub(doubled, s)
            viewed = Reshape(x, again)  same = Cast<to = 1>(viewed)
            k = Neg(w)  y = Add(same, k)  copy = Identity(y)
        }""",
        w=np.ones(8, np.float32),
    )
    assert [step.nodes for step in steps_of(model)] == [("y",), ("copy",)]


def test_a_lookup_costs_its_rows_and_not_the_table():
    small, large = (microseconds("Gather", (F, n, 384), (I64, 128)) for n in (1000, 1_000_000))
    assert small == large


def test_one_long_row_is_slower_than_its_elements_in_many_rows():
    assert microseconds("Softmax", (F, 1, 262144)) > 3 * microseconds("Softmax", (F, 256, 1024))


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [("bij,bjk->bik", (4, 64, 32), (4, 32, 48)), ("...ij,...jk", (2, 2, 64, 32), (2, 2, 32, 48))],
)
def test_an_einsum_holds_the_product_that_it_spells(equation, left, right):
    (product,) = steps_of(model_of([case("MatMul", (F, *left), (F, *right))]))
    steps = steps_of(model_of([case("Einsum", (F, *left), (F, *right), equation=equation)]))
    assert product.time in [step.time for step in steps]


def test_a_recurrent_layer_pays_for_each_step():
    weights = (F, 1, 256, 64), (F, 1, 256, 64)
    short, long = (microseconds("LSTM", (F, n, 1, 64), *weights, hidden_size=64) for n in (10, 100))
    assert 5 * short < long < 11 * short


@pytest.mark.parametrize(
    "odd",
    [
        case("Unheard", (F, 4, 8)),
        case("MatMul", (F,), (F,)),
        case("Softmax", (F,)),
        case("Einsum", (F, 4, 4), equation="ii->i"),
        case(".MultiHeadAttention", (F, 1, 4, 8)),
        case("Identity", (TensorProto.STRING, 4)),
    ],
)
def test_what_no_rule_fits_is_one_launch(odd):
    assert len(steps_of(model_of([odd]))) == 1
