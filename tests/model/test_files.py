"""Models in and out: what is refused, what is kept, and what is left on disk."""

import io
import os
import zipfile

import numpy as np
import onnx
import pytest

import onnxweave
from onnxweave import InvalidInput
from tests.helpers import EXAMPLE, fuse, normal, parse, save, stock

CHAIN = "g (float[N,2048] x) => (float[N,2048] y) { a = Add(x, w)  y = Tanh(a) }"


def zip_bytes():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", "")
    return buffer.getvalue()


def with_external_data(folder, location="weights é.bin"):
    path = folder / "model.onnx"
    onnx.save(parse(CHAIN, w=normal(2048)), path, save_as_external_data=True, location=location)
    return path


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "web page"),
        (zip_bytes(), "PyTorch checkpoint"),
        (b'\x10\0\0\0\0\0\0\0{"w": {}}', "safetensors"),
        (b"\x14\0\0\0ORTM\0\0", r"\.ort format"),
        (bytes(range(256)), "not an ONNX model"),
    ],
    ids=range(7),
)
def test_a_file_of_another_kind_is_named(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InvalidInput, match=cause):
        onnxweave.analyze(tmp_path / "m.onnx")


def test_a_model_cut_off_anywhere_is_called_truncated(tmp_path):
    whole = parse(CHAIN.replace(", w)", ", x)")).SerializeToString()[: -len("com.microsoft") - 7]
    for length in range(1, len(whole) - 5):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        with pytest.raises(InvalidInput, match="truncated"):
            onnxweave.analyze(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Relu(nowhere)", "nothing produces the value 'nowhere'"),
        ("a = Add(x, y)  y = Relu(a)", "cycle"),
        ("y = Add(x)", "input size 1"),
    ],
)
def test_a_broken_graph_is_refused(tmp_path, body, cause):
    with pytest.raises(InvalidInput, match=cause) as error:
        onnxweave.optimize(
            save(f"g (float[4] x) => (float[4] y) {{ {body} }}", tmp_path), tmp_path / "o"
        )
    assert "onnxweave-" not in str(error.value)
    assert not (tmp_path / "o").exists()


def test_external_data_goes_in_and_comes_out(tmp_path):
    fused = fuse(with_external_data(tmp_path), tmp_path)
    fused.check(x=normal(3, 2048))
    assert fused.groups == [{"a", "y"}]
    (tmp_path / "weights é.bin").unlink()
    assert (tmp_path / "fused.onnx.data").exists() and stock(fused.path)


def test_missing_truncated_and_outside_data_are_named(tmp_path):
    path = with_external_data(tmp_path, "w.bin")
    (tmp_path / "w.bin").write_bytes(b"short")
    with pytest.raises(InvalidInput, match=r"'w\.bin' .* is truncated"):
        onnxweave.analyze(path)
    (tmp_path / "w.bin").unlink()
    with pytest.raises(InvalidInput, match=r"'w\.bin', which is missing"):
        onnxweave.analyze(path)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../w.bin"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InvalidInput, match="outside its folder"):
        onnxweave.analyze(path)


def test_no_input_is_ever_overwritten(tmp_path):
    path = with_external_data(tmp_path, "out.onnx.data")
    for output in (path, tmp_path / "out.onnx"):
        with pytest.raises(InvalidInput, match="would overwrite"):
            onnxweave.optimize(path, output)
    with pytest.raises(InvalidInput, match="there is no folder"):
        onnxweave.optimize(path, tmp_path / "missing" / "out.onnx")


def test_a_pipe_is_not_replaced_by_the_result(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(InvalidInput, match="it is a device or a pipe"):
        onnxweave.optimize(EXAMPLE, pipe)
    assert pipe.is_fifo()


def test_the_report_can_still_read_the_weights(tmp_path):
    text = """g (float[64, 32] x) => (float[40, 64, 32] y) {
        folded = Neg(table)  too_large_to_fold = Tile(folded, copies)
        p = MatMul(x, w)  y = Add(p, too_large_to_fold)
    }"""
    weights = {"w": normal(32, 32), "table": normal(1, 64, 32), "copies": np.int64([40, 1, 1])}
    fused = fuse(parse(text, **weights), tmp_path)
    assert fused.report["matmul"]["launches_with_own"]
    assert onnxweave.analyze(fused.original)["matmul"] == fused.report["matmul"]


def test_fusing_again_starts_from_the_bodies_and_never_reads_the_old_code(tmp_path):
    first = fuse(EXAMPLE, tmp_path, dims={"sequence": 8})
    for tensor in first.model.graph.initializer:
        if tensor.name.startswith("onnxweave_code"):
            tensor.raw_data = bytes(len(tensor.raw_data))
    (tmp_path / "again").mkdir()
    second = fuse(first.model, tmp_path / "again", dims={"sequence": 8})
    second.check(x=normal(2, 5, 64))
    assert second.report["launches"]["after"] == first.report["launches"]["after"]
    assert len(second.model.functions) == len(first.model.functions)


def test_static_freezes_the_sizes(tmp_path):
    fused = fuse(EXAMPLE, tmp_path, shapes={"x": (2, 8, 64)}, static=True)
    fused.check(x=normal(2, 8, 64))
    session = stock(fused.path)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 8, 64]
    assert onnxweave.verify(EXAMPLE, fused.path)["passed"]


def test_old_opsets_keep_their_number(tmp_path):
    text = """<ir_version: 3, opset_import: ["": 7]>
    g (float[N,6] x, int64[3] s) => (float[3,N,2] y) <int64[3] s = {0, 2, 3}> {
        a = Relu(x)  r = Reshape(a, s)  y = Transpose<perm = [2, 0, 1]>(r)
    }"""
    fused = fuse(text, tmp_path)
    fused.check(x=normal(5, 6))
    assert fused.groups == [{"a", "r", "y"}]
    assert (fused.model.ir_version, fused.model.opset_import[0].version) == (8, 7)


def test_sample_inputs_set_the_sizes_and_mistakes_in_them_are_named(tmp_path):
    samples = tmp_path / "samples.npz"
    np.savez(samples, x=normal(2, 6, 64, dtype=np.float64))
    assert onnxweave.analyze(EXAMPLE, inputs=samples)["shapes"] == {"x": [2, 6, 64]}
    for arrays, cause in [
        ({"X": normal(1)}, "no input named 'X'"),
        ({"x": normal(2, 6, 63)}, "declared as"),
    ]:
        np.savez(samples, **arrays)
        with pytest.raises(InvalidInput, match=cause):
            onnxweave.analyze(EXAMPLE, inputs=samples)
    with pytest.raises(InvalidInput, match=r"not a usable \.npz"):
        onnxweave.analyze(EXAMPLE, inputs=EXAMPLE)
