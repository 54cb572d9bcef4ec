import os
import resource

import onnxweave
from tests.helpers import fuse, normal, parse, save


def test_a_constant_may_be_both_folded_and_read_by_a_kernel(tmp_path):
    """As DETR's object queries are."""
    text = """g (float[8, 256] x) => (float[8, 256] y, float[8, 256] z) {
        z = MatMul(queries, w)  a = Add(x, queries)  y = Tanh(a)
    }"""
    fused = fuse(parse(text, queries=normal(8, 256), w=normal(256, 256) / 16), tmp_path)
    assert {"a", "y"} in fused.groups
    fused.check(x=normal(8, 256, seed=1))


def test_weights_keep_no_files_open(tmp_path):
    steps = "  ".join(f"v{n + 1} = Add(v{n}, w{n})" for n in range(100))
    weights = {f"w{n}": normal(2048, seed=n) for n in range(100)}
    path = save(
        parse(f"g (float[2048] v0) => (float[2048] v100) {{ {steps} }}", **weights), tmp_path
    )
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 50, limits[1]))  # noqa: PTH208
    try:
        assert onnxweave.analyze(path)["groups"]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
