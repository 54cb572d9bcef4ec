"""Tiles that a causal mask or a window hides are left out, unless they would change the result."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import onnxweave
from onnxweave.analysis.facts import Facts
from onnxweave.attention.hiding import find_band
from onnxweave.attention.match import find_attention
from onnxweave.attention.plain import unfold
from onnxweave.cost.gpus import DEFAULT_TARGETS
from onnxweave.cost.launch import launch_time
from onnxweave.emulator.traffic import count_traffic
from onnxweave.kernels.matrix.band import Band, Edge
from onnxweave.model.editor import Editor
from onnxweave.passes.simplify import simplify
from tests.helpers import parse
from tests.kernels.matrix.helpers import Kernels, graph, ints
from tests.kernels.matrix.test_attention import TURN, ZEROES, with_tile

LOWEST = float(np.finfo(np.float32).min)
CAUSAL, WITH_PAST = Band(None, Edge(0)), Band(None, Edge(0, has_past=True))
POSITIONS = f"""{ints(first=[0], second=[1])}  nil = Constant<value_float = 0.0>()
    nought = Constant<value_int = 0>()  one = Constant<value_int = 1>()
    two = Constant<value_int = 2>()  width = Constant<value_int = 20>()
    of_q = Shape(q)  of_k = Shape(k)  new = Gather(of_q, two)  l = Gather(of_k, two)
    old = Sub(l, new)  r = Range(old, l, one)  rows = Unsqueeze(r, second)
    keys = Range(nought, l, one)
    o1 = Unsqueeze(old, first)  l1 = Unsqueeze(l, first)  n1 = Unsqueeze(new, first) """
TRIANGLE = np.tril(np.ones((300, 300), np.float32))
SLICED = "a = Slice(table, o1, l1, first)  b = Slice(a, first, l1, second) "
# Each has the operators from the scores `s` to `m`, and its band.
SPELLINGS = {
    "added": (
        "seen = LessOrEqual(keys, rows)  b = Where(seen, nil, low)  m = Add(s, b)",
        WITH_PAST,
    ),
    "replaced": ("later = Greater(keys, rows)  m = Where(later, low, s)", WITH_PAST),
    "with padding": (
        "a = Less(rows, keys)  c = Not(a)  seen = And(c, keep)  b = Where(seen, nil, low)"
        " m = Add(s, b)",
        WITH_PAST,
    ),
    "trilu": (
        "shape = Concat<axis = 0>(n1, l1)  full = Expand(low, shape)  above = Add(old, one)"
        " b = Trilu(full, above)  c = Add(b, bias)  m = Add(s, c)",
        WITH_PAST,
    ),
    "window": (
        "back = Sub(rows, keys)  a = Less(back, width)  c = GreaterOrEqual(back, nought)"
        " seen = And(a, c)  b = Where(seen, nil, low)  m = Add(s, b)",
        Band(Edge(-19, has_past=True), Edge(0, has_past=True)),
    ),
    "buffer": (
        SLICED + "seen = Cast<to = 9>(b)  w = Where(seen, s, low)  m = Add(w, bias)",
        WITH_PAST,
    ),
    "multiplied": (
        SLICED + "unit = Constant<value_float = 1.0>()  high = Constant<value_float = 1e4>()"
        " w = Mul(s, b)  c = Sub(unit, b)  d = Mul(high, c)  m = Sub(w, d)",
        WITH_PAST,
    ),
    "padding alone": ("b = Where(keep, nil, low)  m = Add(s, b)", None),
    "a mild slope": ("later = Greater(keys, rows)  m = Where(later, nil, s)", None),
}


def masked(name, low=LOWEST, last="y = MatMul(p, v)", lengths=("S", "L")):
    (rows, keys), scores = lengths, SPELLINGS[name][0]
    inputs = f"q[1,2,{rows},16] k[1,2,{keys},16] v[1,2,{keys},16]"
    inputs += f" keep[{keys}]" * ("keep" in scores) + f" bias[{keys}]" * ("bias" in scores)
    body = f"low = Constant<value_float = {low}>() {POSITIONS} {TURN} s = MatMul(q, t) {scores}"
    return graph(inputs, f"{body} p = Softmax(m) {last}", y=4)


def band_of(text, opset=17, **dims):
    model = ir.from_proto(parse(text, opset, table=TRIANGLE))
    shapes = {v.name: [dims.get(str(d), d) for d in v.shape] for v in model.graph.inputs}
    for _ in range(2):
        simplify(model, shapes)
        (found,) = find_attention(model.graph, facts := Facts.of(model.graph, shapes))
        if found.is_operator:
            unfold(found, facts, Editor(model))
    return find_band(found, facts)


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_band_is_found_in_every_spelling(name):
    assert band_of(masked(name).replace("{T}", "float"), S=40, L=100) == SPELLINGS[name][1]


@pytest.mark.parametrize(("rows", "keys"), [(40, 100), (280, 290)])
@pytest.mark.parametrize("name", ["added", "trilu", "buffer"])
def test_the_band_is_found_in_a_mask_that_is_folded(name, rows, keys):
    text = masked(name, lengths=(rows, keys)).replace("{T}", "float")
    assert band_of(text) == Band(None, Edge(keys - rows))


@pytest.mark.parametrize(
    ("operator", "opset", "band"),
    [
        ("Attention<is_causal = 1, q_num_heads = 2, kv_num_heads = 2>(x, x, x)", 23, CAUSAL),
        (
            "Attention<is_causal = 1, q_num_heads = 2, kv_num_heads = 2>(x, x, x, keep)",
            23,
            CAUSAL,
        ),
        (
            "com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, z, z)",
            17,
            CAUSAL,
        ),
        ("com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x)", 17, None),
    ],
)
def test_the_band_of_an_operator(operator, opset, band):
    text = graph("x[1,S,32] z[1,L,32] keep[S,S]", f"y = {operator}", y=3).replace("{T}", "float")
    assert band_of(text, opset, S=40, L=40) == band


def skipping(name, monkeypatch, **settings):
    kernels = Kernels(
        masked(name, **settings), dims={"S": 96, "L": 112}, weights={"table": TRIANGLE}
    )
    assert "survey<" in with_tile(kernels, monkeypatch, rows=32, keys=32).text
    return kernels


def requests(kernels, feeds):
    """To shared memory, which only tiles that are multiplied pass through."""
    ((kernel, *arguments),), _ = kernels.calls(feeds)
    lines = count_traffic(kernel, *arguments, blocks=kernel.grid[0]).lines
    return sum(line.requests for line in lines if line.space == "shared")


@pytest.mark.parametrize(
    ("name", "low"), [("added", -1e4), ("window", "-inf"), ("multiplied", 0), ("trilu", LOWEST)]
)
def test_hidden_tiles_are_left_out_only_where_they_do_not_count(name, low, monkeypatch):
    kernels = skipping(name, monkeypatch, low=low)
    kernels.check().check(S=70, L=8 * 20).check(S=40, L=40)

    def changed(**places):
        feeds = kernels.feeds(kernels.dims)
        for tensor, number in places.items():
            feeds[tensor][0, :, -1, 3] = number
        return feeds

    assert requests(kernels, changed()) < 0.85 * requests(kernels, changed(v=np.inf))
    for special in (np.nan, np.inf):
        kernels.check(feeds=changed(k=special)).check(feeds=changed(v=special))
    kernels.check(feeds=changed(k=1e6))  # It outweighs -1e4.


@pytest.mark.parametrize("last", ["y = MatMul(p, v)", ZEROES])
@pytest.mark.parametrize("low", [LOWEST, "-inf"])
def test_a_row_that_padding_hides_wholly_weighs_the_later_keys_too(low, last, monkeypatch):
    kernels = skipping("with padding", monkeypatch, low=low, last=last)
    feeds = kernels.feeds(kernels.dims)
    feeds["keep"][:20] = False
    kernels.check(feeds=feeds)


def test_data_that_is_added_to_the_mask_can_bring_a_key_back(monkeypatch):
    kernels = skipping("buffer", monkeypatch, low=-1e4)
    for number in (1e4, np.nan):
        feeds = kernels.feeds(kernels.dims)
        feeds["q"], feeds["bias"][-1] = feeds["q"] * 0, number
        kernels.check(feeds=feeds)


def test_keys_whose_scores_are_replaced_are_not_even_read(monkeypatch):
    kernels = skipping("replaced", monkeypatch)
    feeds, sectors = kernels.feeds(kernels.dims), []
    feeds["k"][0, :, -1] = np.nan
    kernels.check(feeds=feeds)
    for one in (kernels, Kernels(masked("a mild slope"), dims=kernels.dims)):
        ((kernel, *arguments),), _ = one.calls(feeds)
        sectors.append(count_traffic(kernel, *arguments).sectors_touched)
    # In each head, the first two tiles of rows leave out 48 and 16 keys of two sectors.
    assert sectors[1] - sectors[0] == pytest.approx(2 * (48 + 16) * 2, rel=0.1)


def test_the_work_follows_and_the_longest_rows_come_first(monkeypatch):
    works = []
    for name in ("added", "a mild slope"):
        kernels = Kernels(masked(name), dims={"S": 16384, "L": 16384})
        (source,) = with_tile(kernels, monkeypatch, rows=64, keys=64).launches[0][0].sources
        works.append(source.work.map_sizes(kernels.site.region.at_typical))
    assert works[0].operations == pytest.approx(works[1].operations / 2, rel=0.02)
    causal, full = (launch_time([work], DEFAULT_TARGETS[0]).microseconds for work in works)
    assert 0.5 * full < causal < 0.75 * full

    kernels = skipping("added", monkeypatch)
    ((kernel, *arguments),), results = kernels.calls(kernels.feeds(kernels.dims))
    onnxweave.emulate(replace(kernel, grid=(2,)), *arguments)
    assert np.isnan(results["y"][0, :, :64]).all() and np.isfinite(results["y"][0, :, 64:]).all()
