"""Whatever a tuner chooses, the result stays right, and the figures describe the real launch."""

import random

import pytest

from onnxweave.kernels.settings import choices
from tests.kernels.matrix.helpers import Kernels, graph

ATTENTION = "s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)"
CASES = {
    "pointwise": (graph("a[N,48] b[48]", "s = Add(a, b)  y = Tanh(s)", y=2), {"N": 50}),
    "rows": (graph("a[N,200]", "s = Neg(a)  y = Softmax(s)", y=2), {"N": 9}),
    "tiles": (graph("a[136,520] b[520,72]", "y = MatMul(a, b)", y=2), {}),
    "thin": (graph("a[2,600] b[600,72]", "y = MatMul(a, b)", y=2), {}),
    "attention": (graph("q[2,70,16] t[2,16,40] v[2,40,16]", ATTENTION, y=3), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_setting_gives_another_kernel_and_the_first_the_default(case):
    text, dims = CASES[case]
    kernels = Kernels(text, dims=dims, multiprocessors=20)
    (found,) = choices(kernels.site.region)
    sampled = [found[0], *random.Random(1).sample(found[1:], min(len(found) - 1, 6))]
    tuned = [kernels.tuned(choice.setting) for choice in sampled]
    assert tuned[0].text == kernels.text
    assert len({one.text for one in tuned}) == len(tuned) > 2
    for choice, one in zip(sampled[1:3], tuned[1:3], strict=True):
        (kernel, *_), *_ = one.check().calls(one.feeds(dims))[0]
        assert (kernel.grid[0], kernel.block[0]) == (choice.blocks, choice.threads)
