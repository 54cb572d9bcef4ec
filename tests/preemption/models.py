"""A fused model whose kernels count as long from a few blocks on."""

from functools import cache
from tempfile import TemporaryDirectory
from unittest import mock

from tests.helpers import fuse, normal, spoiled

FROM_BLOCKS = 4
TEXT = """g (float[N, 256] x, float[M] z) => (float[N, 256] a, float[M] b) {
    s = Softmax(x)
    a = Add(s, x)
    r = Relu(z)
    b = Mul(r, z)
}"""


def short_kernels_count():
    return mock.patch("onnxweave.build.preemption._shortest", return_value=FROM_BLOCKS)


@cache
def preemptible_model():
    """Only its kernels give the right results."""
    with TemporaryDirectory() as folder, short_kernels_count():
        fused = fuse(TEXT, folder, preemptible=True, dims={"N": 8, "M": 512})
        assert all(group["preemptible"] for group in fused.report["groups"])
        return spoiled(fused.model).SerializeToString()


def feeds(rows):
    return {"x": normal(rows, 256), "z": normal(rows * 7)}
