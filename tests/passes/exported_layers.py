"""Layers as TorchScript exports them, in the spellings that ORT's own rewrites look for."""

import numpy as np

from tests.helpers import normal, parse

WIDTH = 64
NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "tiny": 1e-5, "hidden": -10000}
NUMBERS |= {"cubic": 0.044715, "slope": 0.7978845608, "root": 32**0.5}
INTEGERS = {"i0": 0, "i1": 1, "rest": [-1], "width": [WIDTH]}
INTEGERS |= {"heads": [2, 32], "rows": [-1, WIDTH]}


def _norm(x, y):
    return f"""{y}m = ReduceMean<axes = [-1]>({x})  {y}d = Sub({x}, {y}m)  {y}p = Pow({y}d, two)
        {y}v = ReduceMean<axes = [-1]>({y}p)  {y}e = Add({y}v, tiny)  {y}r = Sqrt({y}e)
        {y}n = Div({y}d, {y}r)  {y}g = Mul({y}n, gain)  {y} = Add({y}g, bias)"""


def _reshape(x, like, tail, y):
    sizes = (
        f"""{y}s{n} = Shape({like})  {y}g{n} = Gather({y}s{n}, i{n})
        {y}u{n} = Unsqueeze<axes = [0]>({y}g{n})"""
        for n in (0, 1)
    )
    target = f"{y}t = Concat<axis = 0>({y}u0, {y}u1, {tail})"
    return f"{'  '.join(sizes)}  {target}  {y} = Reshape({x}, {y}t)"


def _gemm(x, name, y):
    bias = "long" if name == "qkv" else "bias"
    flat = f"{y}f = Reshape({x}, rows)  {y}o = Gemm({y}f, {name}, {bias})"
    return f"{flat}  {_reshape(f'{y}o', x, 'rest', y)}"


def _heads(x, y, order="0, 2, 1, 3"):
    return f"{_reshape(x, x, 'heads', f'{y}h')}  {y} = Transpose<perm = [{order}]>({y}h)"


def _attention(mask):
    return f"""ma = Unsqueeze<axes = [1]>({mask})  mb = Unsqueeze<axes = [2]>(ma)
        mc = Cast<to = 1>(mb)  md = Sub(one, mc)  me = Mul(md, hidden)
        s = MatMul(q, kt)  sd = Div(s, root)  sm = Add(sd, me)  p = Softmax<axis = 3>(sm)
        o = MatMul(p, v)  ot = Transpose<perm = [0, 2, 1, 3]>(o)
        {_reshape("ot", "ot", "width", "j")}"""


def _model(text, **shapes):
    arrays = {name: normal(*shape, seed=n) / 8 for n, (name, shape) in enumerate(shapes.items())}
    arrays |= {name: np.float32(number) for name, number in NUMBERS.items()}
    arrays |= {name: np.int64(number) for name, number in INTEGERS.items()}
    arrays |= {"gain": normal(WIDTH, seed=0), "bias": normal(WIDTH)}
    return parse(text, 11, **arrays)


def decoder():
    text = f"""g (float[B, S, 64] x, int64[B, T] mask, float[B, 2, P, 32] pk, float[B, 2, P, 32] pv)
        => (float[B, S, 64] y, float[B, 2, T, 32] k, float[B, 2, T, 32] v) {{
        {_norm("x", "a")}  {_gemm("a", "qkv", "b")}  bq, bk, bv = Split<axis = 2>(b)
        {_heads("bq", "q")}  {_heads("bk", "nk")}  {_heads("bv", "nv")}
        k = Concat<axis = 2>(pk, nk)  v = Concat<axis = 2>(pv, nv)
        kt = Transpose<perm = [0, 1, 3, 2]>(k)  {_attention("mask")}
        {_gemm("j", "wo", "c")}  d = Add(c, x)  {_norm("d", "e")}  {_gemm("e", "up", "f")}
        g1 = Mul(f, half)  g2 = Pow(f, three)  g3 = Mul(g2, cubic)  g4 = Add(f, g3)
        g5 = Mul(g4, slope)  g6 = Tanh(g5)  g7 = Add(g6, one)  g = Mul(g1, g7)
        {_gemm("g", "down", "h")}  y = Add(d, h)
    }}"""
    square = dict.fromkeys(("wo", "up", "down"), (WIDTH, WIDTH))
    return _model(text, qkv=(WIDTH, 3 * WIDTH), long=(3 * WIDTH,), **square)


def encoder():
    """ORT makes one operator of its embeddings, and one of its attention."""
    products = (f"{n}0 = MatMul(a, w{n})  {n}1 = Add({n}0, b{n})" for n in "qkv")
    text = f"""g (int64[B, S] ids, int64[B, S] kinds, int64[B, S] mask) => (float[B, S, 64] y) {{
        shape = Shape(ids)  length = Gather(shape, i1)  count = Cast<to = 7>(length)
        range = Range(i0, count, i1)  row = Unsqueeze<axes = [0]>(range)
        again = Shape(ids)  places = Expand(row, again)
        e0 = Gather(words, ids)  e1 = Gather(positions, places)  e2 = Gather(segments, kinds)
        e3 = Add(e0, e1)  e4 = Add(e3, e2)  {_norm("e4", "a")}  {"  ".join(products)}
        {_heads("q1", "q")}  {_heads("k1", "kt", "0, 2, 3, 1")}  {_heads("v1", "v")}
        {_attention("mask")}
        c0 = MatMul(j, wo)  c1 = Add(c0, bo)  c2 = Add(c1, a)  {_norm("c2", "y")}
    }}"""
    tables = {"words": (50, WIDTH), "positions": (512, WIDTH), "segments": (2, WIDTH)}
    layers = {f"{kind}{n}": (WIDTH,) * rank for n in "qkvo" for kind, rank in (("w", 2), ("b", 1))}
    return _model(text, **tables, **layers)
