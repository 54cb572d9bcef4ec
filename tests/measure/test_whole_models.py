"""The whole loop on a made-up GPU, with ORT's real CUDA provider on stand-in libraries."""

import onnx
import pytest

import onnxweave
from onnxweave.measure.bench import Race, fused_is_better
from onnxweave.measure.measurer import ModelTiming
from onnxweave.measure.sessions import TENSORRT_PROVIDER, Mode, tensorrt_options
from onnxweave.measure.timing import Timing
from onnxweave.report.tuning import _of_model
from onnxweave.runtime.sessions import CUDA_PROVIDER
from onnxweave.tuning import Database
from tests.helpers import fuse, normal, parse
from tests.report.consistency import assert_consistent

MODEL = """g (float[rows, 64] x) => (float[rows, 64] y) {
    p = MatMul(x, w)
    b = Add(p, bias)
    t = Tanh(b)
    y = Mul(t, x)
}"""
OPTIONS = {"dims": {"rows": 32}, "matmul": "library", "tune_seconds": 0.001}


def model():
    return parse(MODEL, w=normal(64, 64), bias=normal(64))


def test_a_group_that_beats_ort_stays_and_the_model_is_benchmarked(
    cuda_provider, machine, tmp_path
):
    machine()
    fused = fuse(model(), tmp_path, **OPTIONS)
    assert fused.groups == [{"b", "t", "y"}]
    (record,) = Database().export()
    assert "CUDA provider" in record["rival"]
    assert (record["median_us"], record["rival_us"]) == (10, 30)
    assert not fused.report["tuning"]["kept_original"]

    alone = onnxweave.bench(fused.original, fused.path, dims={"rows": 32}, tf32=False)
    assert (fused.report["bench"]["tf32"], alone["tf32"]) == (True, False)
    for bench in (fused.report["bench"], alone):
        assert [(row["model"], row["provider"], row["cuda_graph"]) for row in bench["rows"]] == [
            (name, CUDA_PROVIDER, graph)
            for graph in (False, True)
            for name in ("original", "fused")
        ]
        assert {(row["p50_ms"], row["problem"]) for row in bench["rows"]} == {
            (None, "this is not a GPU, so it has no times")
        }


def test_a_group_that_ort_runs_faster_goes(cuda_provider, machine, tmp_path):
    machine(launch_us=30)
    fused = fuse(model(), tmp_path, **OPTIONS)
    assert fused.groups == []
    assert Database().export()[0]["wins"] is False


def test_a_slower_model_is_not_handed_over(cuda_provider, machine, tmp_path):
    machine(mixed_us=100)
    fused = fuse(model(), tmp_path, **OPTIONS)
    assert Database().export()[0]["wins"]
    assert fused.report["tuning"]["kept_original"]
    assert "the output is the original" in fused.report["summary"]
    assert fused.report["launches"]["after"] == fused.report["launches"]["before"]
    assert fused.groups == []
    assert_consistent(fused.report)
    assert {node["fate"] for node in fused.report["original"]} == {"kept"}
    original = onnx.load(fused.original).graph
    assert fused.model.graph.node == original.node
    fused.check(x=normal(5, 64))


def test_a_converted_model_that_fusing_slows_is_written_unfused(cuda_provider, machine, tmp_path):
    machine(mixed_us=100)
    report = (fused := fuse(model(), tmp_path, precision="fp16", **OPTIONS)).report
    assert_consistent(report)
    assert "the output is the unfused fp16 model" in report["summary"] and fused.groups == []
    assert report["latency"]["after_us"] == report["precision"]["unfused_us"]
    assert {node.domain for node in fused.model.graph.node} == {""}
    assert onnx.TensorProto.FLOAT16 in {t.data_type for t in fused.model.graph.initializer}
    assert onnxweave.verify(fused.original, fused.path)["passed"]


def test_a_mode_that_ort_refuses_gets_the_reason(cuda_provider, machine, tmp_path):
    machine()
    path = tmp_path / "on_the_cpu.onnx"
    text = "g (float[4, 4] x) => (float y) { r = Relu(x) d = Det(r) y = Neg(d) }"
    onnx.save(parse(text), path)
    rows = onnxweave.bench(path, path)["rows"]
    assert ["graph capture" in row["problem"] for row in rows] == [False, False, True, True]


def test_bench_needs_the_cuda_provider(machine, tmp_path):
    machine()
    with pytest.raises(onnxweave.Unsupported, match="CUDA provider"):
        onnxweave.bench(tmp_path / "a.onnx", tmp_path / "b.onnx")


def time(median, spread=0.0):
    return Timing(median, spread, median, 9)


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([(time(10), time(9)), (time(10), time(10))], True),
        ([(time(10), time(9.9))], False),
        ([(time(10, 0.6), time(9, 0.6))], False),
        ([(time(10), time(5)), (time(4), time(5))], False),
        ([(time(10), time(5)), (time(4), "it failed")], False),
        ([(time(10), time(5)), ("refused", "refused")], True),
        ([("refused", time(5))], None),
    ],
)
def test_fused_must_win_once_and_never_lose(pairs, expected):
    rival = Race(Mode(TENSORRT_PROVIDER), time(1), time(2))
    assert fused_is_better([rival, *(Race(Mode(), *pair) for pair in pairs)]) is expected


def test_the_statement_gives_both_times():
    rows = [
        {"model": name, "provider": CUDA_PROVIDER, "cuda_graph": graph, "p50_ms": ms}
        for name, graph, ms in [("original", True, 1), ("original", False, 2), ("fused", False, 3)]
    ]
    assert _of_model(ModelTiming(keeps_original=True), rows) == (
        "Fusing did not make the whole model faster: 1.000 ms became a failure with CUDA graphs,"
        " and 2.000 ms became 3.000 ms without CUDA graphs. The output is the original."
    )


@pytest.mark.parametrize(("kind", "allowed"), [("float", {}), ("float16", {"fp16": "True"})])
def test_tensorrt_may_use_the_precision_that_the_model_is_written_in(tmp_path, kind, allowed):
    onnx.save(parse(f"g ({kind}[4] x) => ({kind}[4] y) {{ y = Neg(x) }}"), tmp_path / "m.onnx")
    options = tensorrt_options(tmp_path / "m.onnx", Mode(TENSORRT_PROVIDER, cuda_graph=True))
    expected = {"cuda_graph": "True", **allowed}
    assert options == {f"trt_{name}_enable": value for name, value in expected.items()}
