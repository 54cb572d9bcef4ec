"""Float arithmetic that picks a pixel or a size must round as ORT's does.

`ONNXWEAVE_TEST_SEEDS=500` tries every form, at more sizes.
"""

import itertools
import os

import numpy as np

from tests.helpers import fuse, normal
from tests.kernels.exact import assert_exact, fused_nodes, model_of

SEEDS = int(os.environ.get("ONNXWEAVE_TEST_SEEDS", "20"))
THOROUGH = "ONNXWEAVE_TEST_SEEDS" in os.environ
COORDINATES = """half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric
    tf_half_pixel_for_nn"""
NEAREST = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
MODES = ['mode="linear"', *(f'nearest_mode="{name}"' for name in NEAREST)]
FORMS = [
    f'Resize<{mode}, coordinate_transformation_mode="{name}">'
    for name, mode in itertools.product(COORDINATES.split(), MODES)
]
# Every other form has each mode and each kind of coordinate; every sixth has each mode.
FORMS, FEW = (FORMS, FORMS) if THOROUGH else (FORMS[::2], FORMS[::6])
# Each has a position within a few units in the last place of a tie or of a whole number.
CLOSE = [(14, 19), (14, 39), (14, 1), (7, 2), (7, 38), (7, 19), (3, 11), (11, 29), (19, 41)]


def fuse_resizes(inputs, calls, folder, before="", **weights):
    names = [f"y{n}" for n in range(len(calls))]
    body = " ".join(f"{name} = {call}" for name, call in zip(names, calls, strict=True))
    fused = fuse(model_of(inputs, before + body, names, 19, **weights), folder)
    assert fused_nodes(fused) == set(names), fused.reasons
    return fused


def ramp(width):
    return np.arange(width, dtype=np.float32)[None]


def test_every_form_at_sizes_given_at_run_time(tmp_path):
    calls = [f"{form}(x, , , size)" for form in FORMS]
    fused = fuse_resizes("float[1, W] x, float[1, V] like", calls, tmp_path, "size = Shape(like) ")
    rng = np.random.default_rng(0)
    for old, new in [*CLOSE, *rng.integers(1, 70, (SEEDS, 2)), *rng.integers(1, 3000, (SEEDS, 2))]:
        assert_exact(fused, {"x": ramp(old), "like": ramp(new)}, 1e-6)


def test_scales_at_any_size(tmp_path):
    scales = {f"s{n}": np.float32([1, s]) for n, s in enumerate((0.375, 0.75, 1.25, 1.75, 3, 7))}
    calls = [f"{form}(x, , s{n % len(scales)})" for n, form in enumerate(FEW)]
    fused = fuse_resizes("float[1, W] x", calls, tmp_path, **scales)
    for width in range(3, SEEDS + 3):
        assert_exact(fused, {"x": ramp(width)}, 1e-6)


def test_fixed_sizes_and_scales(tmp_path):
    targets = {"wide": np.int64([1, 39]), "near": np.int64([1, 19])}
    targets |= {"down": np.float32([1, 1 / 3.5]), "up": np.float32([1, 19 / 14])}
    rest = itertools.cycle([", , wide", ", down", ", , near", ", up"])
    calls = [f"{form}(x, {next(rest)})" for form in FEW]
    assert_exact(fuse_resizes("float[1, 14] x", calls, tmp_path, **targets), {"x": ramp(14)}, 1e-6)


def test_sizes_that_onnx_infers_differently_from_ort(tmp_path):
    calls = [
        'Resize<mode="cubic">(x, , scales)',
        "Range(start, limit, step)",
        'MaxPool<kernel_shape=[1, 3], auto_pad="SAME_UPPER", dilations=[1, 2]>(x)',
    ]
    numbers = {"scales": [1, 1, 1, 0.7], "start": -0.7, "limit": 1, "step": 0.1}
    weights = {name: np.float32(number) for name, number in numbers.items()}
    body = " ".join(f"r{n} = {call} y{n} = Mul(r{n}, k)" for n, call in enumerate(calls))
    model = model_of("float[1, 1, 2, 10] x, float k", body, ["y0", "y1", "y2"], 19, **weights)
    fused = fuse(model, tmp_path)
    assert fused.groups == [{"y0", "y1", "y2"}]
    assert_exact(fused, {"x": normal(1, 1, 2, 10), "k": np.ones((), np.float32)})
