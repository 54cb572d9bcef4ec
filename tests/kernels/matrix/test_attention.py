import numpy as np
import pytest

from onnxweave.kernels.matrix import attention as schedules
from onnxweave.kernels.matrix.attention_work import AttentionTile
from onnxweave.sizes import Evaluator
from tests.kernels.matrix.helpers import Kernels, graph, ints

TURN = "t = Transpose<perm = [0, 1, 3, 2]>(k) "
SCORES = "s = MatMul(q, t)  m = Add(s, mask)  p = Softmax(m) "
ZEROES = (
    "n = IsNaN(p)  zero = Constant<value_float = 0.0>()  w = Where(n, zero, p)  y = MatMul(w, v)"
)


def attention(rows, keys, size, value_size, turned=False, last="y = MatMul(p, v)"):
    k = f"t[2,2,{size},{keys}]" if turned else f"k[2,2,{keys},{size}]"
    inputs = f"q[2,2,{rows},{size}] {k} v[2,2,{keys},{value_size}] mask[2,1,{rows},{keys}]"
    return graph(inputs, ("" if turned else TURN) + SCORES + last, y=4)


@pytest.mark.parametrize(
    ("kind", "shape", "target"),
    [
        ("float", (37, 150, 24, 40), {}),
        ("float", (20, 44, 128, 100, True), {}),
        ("float16", (150, 72, 32, 16, True), {"multiprocessors": 4}),
        ("bfloat16", (33, 70, 20, 64), {}),
        ("float16", (12, 9, 8, 8), {"has_mma": False}),
        ("float", (20, 77, 8, 40), {"tf32": True}),
        ("float", (10, 20, 160, 160), {"tf32": True}),
    ],
)
def test_tiles(kind, shape, target):
    assert "attend_tile" in Kernels(attention(*shape), kind, **target).check().text


def with_tile(kernels, monkeypatch, **tile):
    monkeypatch.setattr(schedules, "attention_tiles", lambda *_: {AttentionTile(**tile): None})
    return kernels


@pytest.mark.parametrize(
    ("size", "tile"),
    [
        (80, {"rows": 32, "keys": 64}),
        (160, {"rows": 32, "keys": 64, "stages": 1}),
        (64, {"rows": 64, "keys": 128, "stacks": 2, "threads": 128}),
    ],
)
def test_large_tiles_also_run_in_48_kb(size, tile, monkeypatch):
    """V is computed, so it waits in registers while K is copied."""
    text = attention(20, 264, size, size, last="w = Neg(v)  y = MatMul(p, w)")
    with_tile(Kernels(text, "float16"), monkeypatch, **tile).check().check(tight=True)


@pytest.mark.parametrize("threads", [128, 256])
@pytest.mark.parametrize("keys", [65, 66, 68])
def test_keys_that_come_in_short_vectors_fill_every_line(keys, threads, monkeypatch):
    kernels = Kernels(attention(20, keys, 16, 16, turned=True), "float16")
    with_tile(kernels, monkeypatch, rows=64, keys=64, threads=threads).check()


@pytest.mark.parametrize("last", ["y = MatMul(p, v)", ZEROES])
def test_blocks_that_share_their_rows_join_the_keys(last, monkeypatch):
    text = attention(18, "L", 24, 40, last=last)
    kernels = with_tile(Kernels(text, dims={"L": 140}), monkeypatch, rows=32, keys=32, parts=3)
    assert "KeysElsewhere" in kernels.text
    feeds = kernels.feeds({"L": 140})
    feeds["mask"][0, :, :, :100] = feeds["mask"][1, :, 0] = -np.inf
    feeds["mask"][1, :, 2, 5], feeds["mask"][1, :, 3, 139] = np.nan, np.inf
    feeds["v"][0, 0, 3, 2] = np.nan
    kernels.check(feeds=feeds).check(L=4).check(L=0)


def test_scores_that_keep_rising_or_lie_far_from_zero(monkeypatch):
    kernels = with_tile(Kernels(attention(9, 200, 8, 8)), monkeypatch, rows=64, keys=16)
    feeds = kernels.feeds({})
    feeds["q"] = np.round(feeds["q"])  # So that large scores are exact.
    feeds["k"] = np.round(feeds["k"])
    for row, slope in enumerate([0.125, 0.25, 1, 64, -1]):
        feeds["mask"][:, :, row] = slope * np.arange(200)
    feeds["mask"][:, :, 5:] = np.array([-1e4, 1e4, -1e30, 3e38])[:, None]
    kernels.check(feeds=feeds)


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_scaled_keys_are_still_copied(kind):
    body = """c0 = Constant<value_float = 0.375>()  c = CastLike(c0, q)  a = Mul(q, c)
        b = Mul(c, k)  t = Transpose<perm = [0, 2, 1]>(b)  s = MatMul(a, t)  d = Div(s, c)
        p = Softmax(d)  y = MatMul(p, v)"""
    kernels = Kernels(graph("q[2,12,16] k[2,20,16] v[2,20,16]", body, y=3), kind).check()
    assert kernels.text.count("return Copy<") == 2 + (kind == "float16")


def test_many_more_rows_than_expected_get_a_larger_tile():
    body = "s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)"
    kernels = Kernels(graph("q[12,S,64] t[12,64,S] v[12,S,64]", body, y=3), "float16", {"S": 128})
    rows = []
    for length in (128, 4096):
        at = Evaluator(dict.fromkeys(kernels.site.region.typical, length))
        (source,) = next(v for v in kernels.launches[0] if at(v.condition)).sources
        rows.append(12 * length // at(source.blocks))
    assert rows[0] <= 32 and rows[1] == 128


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("last", ["y = MatMul(p, v)", ZEROES])
def test_hidden_keys(rows, last):
    kernels = Kernels(attention(rows, 140, 8, 8, last=last))
    feeds = kernels.feeds({})
    feeds["mask"][0, :, :, :100] = -np.inf  # Left padding, longer than a tile.
    feeds["mask"][1, :, 0] = -np.inf
    feeds["mask"][1, :, 1:2] = np.finfo(np.float32).min
    feeds["mask"][1, :, 2:3, 5] = np.nan
    feeds["mask"][1, :, 3:4, 7] = np.inf
    kernels.check(feeds=feeds)


@pytest.mark.parametrize("rows", [1, 9])
def test_the_guard_of_the_weights_does_not_hide_nan_in_the_values(rows):
    kernels = Kernels(attention(rows, 140, 8, 8, last=ZEROES))
    for special in (-np.inf, np.nan, np.inf):
        feeds = kernels.feeds({})
        feeds["mask"][0, :, 0], feeds["mask"][1, :, 0, 70] = special, special
        feeds["v"][:, 0, 3, 2] = np.nan
        kernels.check(feeds=feeds)


def test_any_lengths_and_any_function_of_the_scores():
    body = """s = MatMul(q, t)  c = Tanh(s)  low = Constant<value_float = -1e4>()
        m = Where(keep, c, low)  p = Softmax(m)  y = MatMul(p, v)"""
    text = graph("q[2,S,8] t[2,8,L] v[2,L,8] keep[S,L]", body, y=3)
    kernels = Kernels(text, dims={"S": 1, "L": 16})
    assert "attend_row" in kernels.text
    kernels.check(S=3, L=5).check(S=40, L=67).check(S=2, L=0).check(S=10, L=0)


@pytest.mark.parametrize(
    "inputs", ["q[4,12,8] t[1,8,10] v[1,10,8]", "q[3,12,8] t[3,8,10] v[N,10,8]"]
)
def test_heads_may_share_their_values(inputs):
    text = graph(inputs, "s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)", y=3)
    assert "attend_tile" in Kernels(text, dims={"N": 1}).check().check(N=3).text


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_decoding_with_grouped_heads_reads_the_cache_in_place(kind):
    body = ints(axis=[2], wide=[1, 1, 3, 1, 1], heads=[1, 6, -1, 64])
    for name in "kv":
        body += f"""all_{name} = Concat<axis = 2>(past_{name}, new_{name})
            u{name} = Unsqueeze(all_{name}, axis)  e{name} = Expand(u{name}, wide)
            {name} = Reshape(e{name}, heads) """
    body += TURN + "s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)"
    inputs = "q[1,6,1,64] past_k[1,2,P,64] new_k[1,2,1,64] past_v[1,2,P,64] new_v[1,2,1,64]"
    kernels = Kernels(graph(inputs, body, y=4, all_k=4, all_v=4), kind, {"P": 20})
    assert kernels.text.count("return Copy<") == 3
    kernels.check(P=0).check(P=135)
