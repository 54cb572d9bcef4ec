"""A fault is found even if it lies on a path that the planned sizes do not take."""

import pytest

import onnxweave
from onnxweave.kernels import rows, spread
from onnxweave.kernels.operators import merges
from tests.helpers import fuse, save


def forget_to_rescale(monkeypatch):
    monkeypatch.setattr(merges, "_RESCALED", "{0}")


def always_join_chunks(monkeypatch):
    monkeypatch.setattr(spread, "Choose", lambda dtype, condition, joined, alone: joined)


def swap_neighbours_vectors(monkeypatch):
    """Only where a row of unknown length is held in registers."""
    lanes = rows._Walk._lanes

    def swapped(walk, within):
        if walk._team.held:
            writer = walk._emitter.writer
            other = f"({writer.size(within)} ^ 1) % {writer.size(walk._count)}"
            within = writer.index(other, walk._count)
        return lanes(walk, within)

    monkeypatch.setattr(rows._Walk, "_lanes", swapped)


@pytest.mark.parametrize(
    ("plant", "shape", "dims"),
    [
        (forget_to_rescale, "N,S", {"N": 4, "S": 64}),
        (always_join_chunks, "N,30000", {"N": 1}),
        (swap_neighbours_vectors, "N,S", {"N": 4, "S": 64}),
    ],
)
def test_a_fault_in_a_row_kernel_is_caught(plant, shape, dims, tmp_path, monkeypatch):
    text = (
        f"g (float[{shape}] x) => (float[{shape}] y) {{ a = Tanh(x)  b = Softmax(a)  y = Log(b) }}"
    )
    plant(monkeypatch)
    report = onnxweave.optimize(
        save(text, tmp_path), tmp_path / "fused.onnx", dims=dims, arch=["sm_90"], tune_seconds=0
    )
    assert not report["groups"]
    assert all("failed a check" in item["reason"] for item in report["skipped"])


@pytest.mark.parametrize("seed", ["", "<seed=7.0>"])
def test_every_sample_of_a_random_model_meets_the_same_noise(seed, tmp_path):
    text = f"""g (float[N,64] x) => (float[N,64] y) {{
        noise = RandomNormalLike{seed}(x)  a = Add(x, noise)  y = Tanh(a)
    }}"""
    checks = fuse(text, tmp_path, dims={"N": 4}).report["verification"]["checks"]
    errors = [check["relative_error"] for check in checks if check["subject"] == "fallback"]
    assert len(errors) > 1 and not any(errors)
