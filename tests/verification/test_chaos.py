"""Models that amplify rounding are held to their own noise, and to nothing looser."""

import re

import numpy as np
import pytest

import onnxweave
from onnxweave.verification.compare import FLOAT_TOLERANCE, compare
from onnxweave.verification.records import failure
from tests.helpers import fuse, normal, parse, published_model, save

RIGHT = normal(4000)


def noisy(size, seed, share=1.0):
    return RIGHT + size * normal(4000, seed=seed) * (np.arange(4000) < share * 4000)


def problem(actual, noise, share=1.0, may_be_chaotic=True):
    neighbours = [[noisy(noise, seed, share)] for seed in range(6)]
    return compare(["y"], [actual], [RIGHT], FLOAT_TOLERANCE, neighbours, may_be_chaotic).problem


def test_noise_that_is_everywhere_excuses_an_error_of_its_size_in_a_whole_model():
    assert not problem(noisy(0.1, 9), noise=0.1)
    assert problem(noisy(0.1, 9), noise=0.1, may_be_chaotic=False)
    assert problem(noisy(0.25, 9), noise=0.1)


def test_noise_in_a_few_elements_does_not_excuse_the_rest():
    assert problem(noisy(0.02, 9), noise=0.1, share=0.1)


def test_great_noise_excuses_no_more_than_itself():
    assert not problem(noisy(0.55, 9), noise=0.6)
    assert problem(np.zeros_like(RIGHT), noise=0.6)


def amplifier(gain):
    text = """g (int64[64] ids) => (float[64, 16] y) {
        a = Gather(table, ids)  b = Tanh(a)
        p = MatMul(b, same)     c = Mul(p, gain)  y = Sin(c)
    }"""
    same, gain = np.eye(16, dtype=np.float32), np.full(16, gain + 0.5, np.float32)
    return parse(text, table=normal(500, 16), same=same, gain=gain)


def test_the_noise_of_a_model_with_integer_inputs_is_measured_and_stated(tmp_path):
    verification = fuse(amplifier(3e4), tmp_path, matmul="library").report["verification"]
    whole = next(check for check in verification["checks"] if check["subject"] == "model")
    assert FLOAT_TOLERANCE < whole["relative_error"] < whole["noise_floor"] < 0.1
    assert "held only to that noise" in verification["notes"][0]


def test_a_model_that_is_all_noise_is_not_called_verified_as_a_whole(tmp_path):
    fused = fuse(amplifier(1e9), tmp_path, matmul="library")
    assert "only the groups count as verified" in fused.report["verification"]["notes"][0]
    again = onnxweave.verify(fused.original, fused.path)
    assert not again["passed"] and not again["notes"]
    assert re.search("cannot be told from noise.*--inputs", failure(again["checks"][0]))


def verified(folder, kind, right, wrong, c):
    text = "g (float[8, 16] x) => (%s[8, 16] y) { %s }"
    original = save(parse(text % (kind, right), c=c), folder).rename(folder / "original.onnx")
    return onnxweave.verify(original, save(parse(text % (kind, wrong), c=c), folder))


GATHER = "i = Cast<to = 7>(c)  a = Gather<axis = 1>(x, i)"


@pytest.mark.parametrize(
    ("right", "wrong", "c"),
    [
        ("y = Pow(x, c)", "a = Log(x)  b = Mul(a, c)  y = Exp(b)", np.full(16, 2)),
        (f"{GATHER}  y = Identity(a)", f"{GATHER}  y = Relu(a)", np.arange(16)),
    ],
)
def test_whole_numbers_do_not_make_an_ordinary_model_look_noisy(tmp_path, right, wrong, c):
    result = verified(tmp_path, "float", right, wrong, np.float32(c))
    assert not result["passed"]
    assert result["checks"][0]["noise_floor"] < FLOAT_TOLERANCE


def test_an_integer_that_only_moved_weights_excuse_is_stated(tmp_path):
    twice = "s = Sign(x)  i = Cast<to = 7>(s)  f = Cast<to = 1>(i)  a = Mul(f, c)  b = Add(a, a)"
    right, wrong = f"{twice}  y = Cast<to = 7>(b)", f"{twice}  y = Cast<to = 7>(a)"
    result = verified(tmp_path, "int64", right, wrong, np.full(16, 0.5, np.float32))
    assert result["passed"]
    assert "some elements miss the tolerance" in result["notes"][0]


def test_a_miss_in_a_noisy_model_asks_for_real_inputs(tmp_path):
    original = save(amplifier(3e4), tmp_path).rename(tmp_path / "original.onnx")
    checks = onnxweave.verify(original, save(amplifier(2e4), tmp_path))["checks"]
    assert not checks[0]["passed"]
    assert re.search("The original itself moves.*--inputs", failure(checks[0]))


def test_quantised_minilm(tmp_path):
    report = fuse(published_model("minilm-int8"), tmp_path, static=True).report
    assert report["launches"]["after"] < report["launches"]["before"] / 2
