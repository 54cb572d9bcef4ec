"""The example inputs run."""

import json
import tracemalloc

import numpy as np
import pytest

import onnxweave
from tests.helpers import fuse, normal, parse, save, stock
from tests.model.test_no_option import CASES
from tests.report.consistency import example_feeds


def run(model, folder, **options):
    report = onnxweave.analyze(path := save(model, folder), **options)
    stock(path).run(None, feeds := example_feeds(report))
    return {item["name"]: item for item in report["inputs"]}, feeds


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_models_that_refuse_the_usual_inputs_take_them(path, tmp_path):
    model = parse(path.read_text())
    assert list(run(model, tmp_path)[0]) == [value.name for value in stock(model).get_inputs()]


def test_each_type_is_described_and_fed_to_the_fused_model(tmp_path):
    text = """g (int32[b,s] ids, int64[b,s] attention_mask, float16[b,?] h, float f, bool flag,
        string[2] words, uint8[3] u, float[4] w) => (float[b,s,4] y, float16[b,?] z, string[2] t,
        uint8[3] v) {
        rows = Gather(table, ids)  m = Cast<to = 1>(attention_mask)
        axis = Constant<value_ints = [2]>()
        wide = Unsqueeze(m, axis)  kept = Mul(rows, wide)  chosen = Where(flag, kept, f)
        y = Add(chosen, w)  z = Neg(h)  t = Identity(words)  v = Identity(u)
    }"""
    fused = fuse(parse(text, table=normal(5, 4), w=normal(4)), tmp_path, dims={"s": 9})
    assert [(item["name"], item["type"], item["dims"]) for item in fused.report["inputs"]] == [
        ("ids", "int32", ["b", "s"]),
        ("attention_mask", "int64", ["b", "s"]),
        ("h", "float16", ["b", None]),
        ("f", "float32", []),
        ("flag", "bool", []),
        ("words", "str", [2]),
        ("u", "uint8", [3]),
    ]
    fused.check(feeds := example_feeds(fused.report))
    assert feeds["ids"].shape == (1, 9) and feeds["attention_mask"].all()


def test_frozen_dimensions_are_numbers(tmp_path):
    text = "g (float[N,4] x) => (float[N,4] y) { y = Exp(x) }"
    assert run(text, tmp_path, static=True, dims={"N": 3})[0]["x"]["dims"] == [3, 4]


def test_sequences_optionals_and_maps(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>
    g (seq(float[2]) items, optional(float[3]) maybe, map(string, float) table)
        => (float[?] y, float[3] z, float[1,2] v) {
        y = ConcatFromSequence<axis = 0>(items)  z = OptionalGetElement(maybe)
        v = ai.onnx.ml.DictVectorizer<string_vocabulary = ["secret", "b"]>(table)
    }"""
    found, feeds = run(text, tmp_path)
    assert [(item["kind"], item["dims"]) for item in found.values()] == [
        ("sequence", [2]),
        ("optional", [3]),
        ("map", []),
    ]
    assert [type(item) for item in feeds.values()] == [list, np.ndarray, dict]
    assert "secret" not in json.dumps(found)


def test_a_category_that_the_model_lists_is_no_text_in_the_code(tmp_path):
    model = parse("""<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>
    g (string[2] x) => (float[2,1] y) {
        y = ai.onnx.ml.OneHotEncoder<cats_strings = ["x"], zeros = 0>(x)
    }""")
    model.graph.node[0].attribute[0].strings[0] = (text := '"); exit() # é\n').encode()
    found, feeds = run(model, tmp_path)
    assert "exit" not in found["x"]["example"] and feeds["x"].tolist() == [text] * 2


def test_of_a_sample_only_sizes_are_shown(tmp_path):
    text = """g (float[N] x, int64[2] shape, int64[2] ids, int64[3] account, seq(float[?]) parts)
        => (float[?,?] y, float[2] z, int64[3] a, float[?] p) {
        y = Reshape(x, shape)  z = Gather(table, ids)  a = Neg(account)
        p = ConcatFromSequence<axis = 0>(parts)
    }"""
    arrays = {"x": np.full(15, 0.8125), "shape": [5, 3], "ids": [77, 78], "account": [90210] * 3}
    np.savez(path := tmp_path / "x.npz", **arrays, **{"parts.0": [0.8125], "parts.1": [1.0, 2]})
    found, feeds = run(parse(text, table=normal(100)), tmp_path, inputs=path)
    assert feeds["shape"].tolist() == [5, 3] and [len(part) for part in feeds["parts"]] == [1, 2]
    assert not any(number in json.dumps(found) for number in ("8125", "77", "78", "90210"))


def test_a_type_that_numpy_lacks_has_no_example(tmp_path):
    text = "g (bfloat16[4] x) => (float[4] y) { w = Cast<to = 1>(x)  y = Exp(w) }"
    (item,) = onnxweave.analyze(save(text, tmp_path))["inputs"]
    assert (item["type"], item["example"]) == ("bfloat16", "None")


@pytest.mark.parametrize(("new", "cached"), [(1, 20), (6, 0)])
def test_a_decoder_gets_the_lengths_of_its_step(new, cached, tmp_path):
    text = """g (float[b,s,16] q, float[b,2,p,8] key, float[b,2,p,8] value, int32[b] seqlens_k,
        int32 total) => (float[b,s,16] y, float[b,2,?,8] k, float[b,2,?,8] v) {
        y, k, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
            q, q, q, key, value, seqlens_k, total)
    }"""
    _, feeds = run(text, tmp_path, dims={"b": 2, "s": new, "p": cached})
    assert feeds["seqlens_k"].tolist() == [feeds["total"] - 1] * 2
    assert feeds["key"].shape[2] == cached and feeds["total"] in (cached, cached + new)


def test_a_threshold_is_one_that_the_model_took(tmp_path):
    text = """g (float[1,1,4] boxes, float[1,1,1] scores, int64[1] most, float[1] iou,
        float[1] least) => (int64[?,3] y) {
        y = NonMaxSuppression(boxes, scores, most, iou, least)
    }"""
    assert 0 <= run(text, tmp_path)[1]["iou"] <= 1


def test_huge_inputs_are_described_without_being_made(tmp_path):
    text = """g (int64[b,s] ids, float[b,s,64] x) => (float[b,s,64] y) {
        rows = Gather(table, ids)  y = Add(rows, x)
    }"""
    path = save(parse(text, table=normal(100, 64)), tmp_path)
    tracemalloc.start()
    ids, _ = onnxweave.analyze(path, dims={"b": 1024, "s": 8192})["inputs"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ids["example"] == "rng.integers(0, 100, (1024, 8192), dtype=np.int64)" and peak < 1 << 26


def test_small_numbers_of_a_sample_are_not_taken_for_sizes(tmp_path):
    text = """g (int64[1,s] ids, int64[1] age, int64[1] kind, float[1,128] x)
        => (float[1,s,128] y, int64[1] z) {
        rows = Gather(table, ids)  y = Add(rows, x)  z = Add(age, kind)
    }"""

    def examples(**arrays):
        np.savez(path := tmp_path / "x.npz", **arrays)
        return run(parse(text, table=normal(200, 128)), tmp_path, inputs=path)[0]

    one = examples(ids=[[101, 77, 54]], age=[42], kind=[0])
    assert one == examples(ids=[[9, 8, 7]], age=[61], kind=[1])
