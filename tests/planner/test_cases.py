"""Small graphs of the kinds that have broken other optimisers. Each file says what it is about."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.helpers import fuse, normal, parse, stock

CASES = Path(__file__).with_name("cases")

# The groups that each case must give, where that is part of the point.
GROUPS = {
    "captured_by_branch": [{"t", "z"}],
    "cast_chain": [{"i", "y"}],
    "independent_pair": [{"y", "z"}],
    "inner_output": [{"s", "y"}],
    "large_integers": [{"t", "y"}],
    "mislabelled_dims": [{"t", "y"}],
    "nan_passes_through": [{"t", "y", "z"}],
    "overridable_initializer": [{"e", "y"}],
    "scalars": [{"t", "y", "z"}],
}


def case(name):
    return parse((CASES / f"{name}.onnxtxt").read_text())


def feeds_for(model, size):
    weights = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for number, value in enumerate(v for v in model.graph.input if v.name not in weights):
        kind = value.type.tensor_type
        shape = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else size
            for d in kind.shape.dim
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        feeds[value.name] = np.asarray(normal(*shape, seed=number) * 3).astype(dtype)
    return feeds


@pytest.mark.parametrize("name", sorted(path.stem for path in CASES.iterdir()))
def test_the_fused_model_computes_the_same(name, tmp_path):
    model = case(name)
    fused = fuse(model, tmp_path)
    for size in (0, 1, 7, 64):
        fused.check(feeds_for(model, size))
    assert fused.groups == GROUPS.get(name, fused.groups)
    assert fused.report["launches"]["after"] <= fused.report["launches"]["before"]
    assert [v.name for v in fused.model.graph.output] == [v.name for v in model.graph.output]
    inputs = [[v.name for v in stock(path).get_inputs()] for path in (fused.path, fused.original)]
    assert inputs[0] == inputs[1]


@pytest.mark.parametrize("name", ["minus_one_dims", "mislabelled_dims"])
def test_dimensions_with_one_name_may_still_broadcast(name, tmp_path):
    fused = fuse(case(name), tmp_path)
    fused.check(x=normal(1, 4), u=normal(3, 4))
    fused.check(x=normal(3, 4), u=normal(1, 4))
    fused.check(x=normal(0, 4), u=normal(1, 4))
    with pytest.raises(Exception, match="Add: the shapes of its inputs cannot be broadcast"):
        fused.emulated.run(None, {"x": normal(2, 4), "u": normal(3, 4)})


def test_an_initializer_can_still_be_overridden(tmp_path):
    fuse(case("overridable_initializer"), tmp_path).check(x=normal(4), w=normal(4, seed=1))


def test_both_branches_see_the_captured_value(tmp_path):
    fused = fuse(case("captured_by_branch"), tmp_path)
    for branch in (True, False):
        fused.check(x=normal(4), c=np.array(branch))


def test_functions_and_metadata_survive(tmp_path):
    model = fuse(case("local_function"), tmp_path).model
    assert "Swish" in [function.name for function in model.functions]
    assert [(p.key, p.value) for p in model.metadata_props] == [("labels", "cat,dog")]
    assert model.doc_string == "kept"
