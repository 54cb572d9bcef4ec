import numpy as np
import pytest

from onnxweave.model.workspace import Workspace
from onnxweave.verification.compare import FLOAT_TOLERANCE, compare
from onnxweave.verification.reference import Reference
from tests.helpers import normal, parse

RIGHT = normal(100_000)


def problem(actual, expected=RIGHT, neighbours=()):
    return compare(["y"], [actual], [expected], FLOAT_TOLERANCE, [[n] for n in neighbours]).problem


def changed(value, array=RIGHT):
    result = array.copy()
    result[7] = value
    return result


def test_rounding_passes():
    assert not problem(RIGHT * np.float32(1 + 1e-6))


@pytest.mark.parametrize(
    ("actual", "cause"),
    [
        (RIGHT * np.float32(1.001), "relative error"),
        (changed(RIGHT[7] + 0.02), "1 of 100000 elements"),
        (changed(np.nan), "NaN or infinite"),
        (changed(np.inf), "NaN or infinite"),
        (RIGHT.reshape(1, -1), "[1, 100000]"),
        (RIGHT.astype(np.float64), "float64"),
    ],
)
def test_each_kind_of_difference_fails(actual, cause):
    assert cause in problem(actual)


def test_infinities_must_have_the_same_sign():
    assert problem(changed(np.inf), changed(-np.inf))


def test_a_mask_value_does_not_hide_other_errors():
    assert problem(changed(-3e38, RIGHT * np.float32(1.01)), changed(-3e38))


def test_integers_are_exact_unless_the_original_wavers_too():
    right = np.arange(2**60, 2**60 + 10)
    assert problem(changed(right[7] + 1, right), right)
    assert not problem(changed(0, right), right, [changed(0, right)])


def test_noise_excuses_only_the_elements_that_have_it():
    assert not problem(changed(5), RIGHT, [changed(5)])
    assert problem(np.roll(changed(5), 1), np.roll(RIGHT, 1), [np.append(9, np.roll(RIGHT, 1)[1:])])


@pytest.mark.parametrize(("length", "is_moot"), [(3.0, True), (2.5, False)])
def test_tf32_may_change_a_shape_only_where_rounding_does(length, is_moot, tmp_path):
    model = parse("""g (float x) => (float[n] y) <float zero = {0}, float one = {1}> {
      y = Range(zero, x, one) }""")
    judged = (
        ["y"],
        {"x": np.array(length, np.float32)},
        *([np.arange(n, dtype="f")] for n in (3, 4)),
    )
    verdict = Reference(model, Workspace(tmp_path), tf32=True).judge(*judged)
    assert (verdict.is_moot, bool(verdict.problem)) == (is_moot, not is_moot)
    assert Reference(model, Workspace(tmp_path)).judge(*judged).problem
