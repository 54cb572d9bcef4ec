"""Assignments to slices, as PyTorch's exporters spell them."""

import numpy as np
import pytest

from tests.helpers import fuse, normal
from tests.kernels.exact import model_of
from tests.passes.rewriting import rewritten

NUMBERS = {"zero": np.array(0), "one": np.array(1), "last": np.int64([-1])}


def box(shape, *slices):
    """The indices of `x[slices]`."""
    return np.moveaxis(np.indices(shape[: len(slices)]), 0, -1)[slices].astype(np.int64)


def scattering(shape, indices, opset=17, reduction=""):
    updates = (*indices.shape[:-1], *shape[indices.shape[-1] :])
    inputs = f"float{list(shape)} x, float{list(updates)} u"
    body = f"n = Neg(u) s = ScatterND{reduction}(x, i, n) y = Relu(s)"
    model = model_of(inputs, body, "y", opset, i=indices)
    return model, {"x": normal(*shape, seed=1), "u": normal(*updates, seed=2)}


S = np.s_
SHAPE = 6, 40, 9


@pytest.mark.parametrize(
    ("shape", "indices", "opset"),
    [
        (SHAPE, box(SHAPE, S[:], S[:], S[:2]), 11),
        (SHAPE, box(SHAPE, S[:], S[3:30]), 17),
        (SHAPE, box(SHAPE, S[:], S[3:30]) - [0, 40], 17),
        (SHAPE, box(SHAPE, S[:], S[:], S[1::2]), 17),
        (SHAPE, box(SHAPE, S[:], -1, S[:]), 12),
        (SHAPE, box(SHAPE, S[1:], S[2:], S[3:4]), 17),
        (SHAPE, box(SHAPE, S[:], S[:]), 17),
        ((300, 200), box((300, 200), S[:], S[20:]), 17),  # Too large for a small constant.
    ],
)
def test_constant_indices_that_are_a_box(shape, indices, opset, tmp_path):
    model, feeds = scattering(shape, indices, opset)
    result = rewritten(model, tmp_path)
    assert "assign slices" in result.kept, result.rewrites
    assert "ScatterND" not in result.operators
    result.check(**feeds)


@pytest.mark.parametrize(
    ("indices", "reduction"),
    [
        (box(SHAPE, S[:], S[::-1]), ""),
        (box(SHAPE, S[:], S[:])[:, [0, 1, 3, 4, 5, 6]], ""),
        (box(SHAPE, S[:], S[:]).swapaxes(0, 1), ""),
        (box(SHAPE, S[:], S[:]) + np.int64([0, 1]), ""),
        (box(SHAPE, S[:], S[:]) - np.int64([0, 1]), ""),
        (box(SHAPE, S[:], S[:])[..., [0, 0]], ""),
        (box(SHAPE, S[:], S[3:]), '<reduction="add">'),
    ],
    ids=["reversed", "uneven", "transposed", "too far", "wrapping", "repeated", "summed"],
)
def test_other_indices_stay(indices, reduction, tmp_path):
    model, _ = scattering(SHAPE, np.ascontiguousarray(indices), reduction=reduction)
    assert not rewritten(model, tmp_path).rewrites


def test_one_assignment_after_another(tmp_path):
    """As YOLOv5 decodes its boxes."""
    body = "a = Neg(u) s = ScatterND(x, i, a) b = Abs(u) t = ScatterND(s, j, b) y = Tanh(t)"
    places = {"i": box((50, 8), S[:], S[:2]), "j": box((50, 8), S[:], S[2:4])}
    fused = fuse(model_of("float[50,8] x, float[50,2] u", body, "y", 17, **places), tmp_path)
    assert fused.report["launches"]["after"] == 1
    fused.check(x=normal(50, 8), u=normal(50, 2))


def test_dynamic_slices_leave_no_indices_behind(tmp_path):
    """`x[:, past : past + new] = u`, where the updates take their shape from the indices."""
    body = """
        sx = Shape(x) su = Shape(u) sp = Shape(past)
        b = Gather(sx, zero) p = Gather(sp, zero) n = Gather(su, one) e = Add(p, n)
        rows = Range(zero, b, one) columns = Range(p, e, one) tall = Unsqueeze(rows, last)
        both = Add(tall, columns) sb = Shape(both)
        r = Expand(tall, sb) c = Expand(columns, sb) r1 = Unsqueeze(r, last) c1 = Unsqueeze(c, last)
        i = Concat<axis=-1>(r1, c1)
        width = Shape<start=2>(x) target = Concat<axis=0>(sb, width) shaped = Reshape(u, target)
        s = ScatterND(x, i, shaped) y = Relu(s)"""
    model = model_of("float[B,L,4] x, float[B,N,4] u, uint8[P] past", body, "y", 17, **NUMBERS)
    fused = fuse(model, tmp_path, dims={"B": 2, "L": 24, "N": 9, "P": 10})
    assert fused.report["launches"]["after"] == 1

    def feeds(past, new):
        return {"x": normal(3, 7, 4), "u": normal(3, new, 4), "past": np.zeros(past, np.uint8)}

    for past, new in [(0, 7), (0, 2), (2, 3), (6, 1), (9, 0)]:
        fused.check(feeds(past, new))
    with pytest.raises(Exception, match="Split"):
        fused.emulated.run(None, feeds(6, 2))
