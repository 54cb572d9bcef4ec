"""Our convolutions on tensors, and with weights, whose channels are the last axis."""

import pytest

from onnxweave.emulator.traffic import count_traffic
from onnxweave.kernels.operators.channels_last import to_first, to_last
from tests.helpers import normal
from tests.kernels.matrix.helpers import Kernels, graph
from tests.kernels.matrix.test_machine_code import hold


def turned(operator, x, w, attributes, filters=0, is_last=True, **options):
    """With `is_last`, the model's own input and output have the channels last."""
    rank = len(w)
    orders = (to_first(rank), to_last(rank)) if is_last else [range(rank)] * 2
    before, after = (f"Transpose<perm = {list(order)}>" for order in orders)
    body = f"t = {before}(x)  c = {operator}<{attributes}>(t, w, b)  r = Relu(c)  y = {after}(r)"
    weights = {"w": normal(*w), "b": normal(filters or w[0])}
    kernels = Kernels(
        graph(f"x[{x}]", body, y=rank), weights=weights, channels_last=True, **options
    )
    assert any("channels_last" in step.operator.name for step in kernels.site.region.steps)
    return kernels


@pytest.mark.parametrize(
    ("x", "w", "attributes", "kind"),
    [
        ("2,9,7,5", (11, 5, 3, 2), "pads = [1,0,2,1], strides = [2,1], dilations = [1,2]", "float"),
        ("1,7,7,16", (24, 8, 3, 3), "group = 2, pads = [1,1,1,1]", "float16"),
        ("3,21,4", (10, 4, 4), 'strides = [2], auto_pad = "SAME_LOWER"', "float"),
        ("1,4,5,3,8", (9, 8, 2, 3, 1), "pads = [1,1,0,0,1,0]", "float16"),
        ("2,1,2,24", (40, 24, 1, 1), "group = 1", "float"),
        ("2,9,8,4", (8, 1, 3, 3), "group = 4, pads = [1,2,1,0], strides = [1,2]", "float"),
    ],
)
def test_strides_padding_dilation_groups_and_ranks(x, w, attributes, kind):
    turned("Conv", x, w, attributes, kind=kind).check()


@pytest.mark.parametrize(
    ("x", "w", "attributes", "filters"),
    [
        ("2,5,4,8", (8, 12, 2, 2), "strides = [2,2]", 12),
        ("1,5,4,6", (6, 5, 3, 4), "strides = [2,2], pads = [1,1,1,1], output_padding = [1,0]", 5),
        ("2,9,4", (4, 3, 3), "strides = [3], dilations = [2], group = 2, pads = [2,2]", 6),
        ("1,4,4,3", (3, 9, 3, 1), "strides = [2,3]", 9),
    ],
)
def test_transposed_convolutions(x, w, attributes, filters):
    turned("ConvTranspose", x, w, attributes, filters).check()


def test_the_transposes_at_both_ends_join_the_kernel():
    attributes, dims = 'strides = [2,2], auto_pad = "SAME_UPPER"', {"N": 1, "H": 8, "W": 8}
    kernels = turned("Conv", "N,3,H,W", (9, 3, 3, 3), attributes, is_last=False, dims=dims)
    kernels.check(N=2, H=5, W=6).check(N=1, H=1, W=3).check(N=0, H=3, W=3)


@pytest.mark.parametrize("strides", [[1, 1], [2, 2]])
def test_windows_are_copied_in_whole_vectors_and_sectors(strides):
    attributes = f"pads = [1,1,1,1], strides = {strides}"
    kernels = turned("Conv", "1,16,16,32", (64, 32, 3, 3), attributes, kind="float16")
    assert kernels.text.count("return Copy<f16, 8>") == 2
    assert not hold(kernels, {"LDGSTS", "LDSM", "HMMA"}, "sm_90").wasteful


def test_a_depthwise_kernel_reads_vectors_of_channels():
    kernels = turned(
        "Conv", "1,16,16,32", (32, 1, 3, 3), "group = 32, pads = [1,1,1,1]", kind="float16"
    )
    ((kernel, *arguments),), _ = kernels.check().calls(kernels.feeds({}))
    loads = [line for line in kernel.ptx.splitlines() if "ld.global" in line]
    assert loads and all(".v4." in line for line in loads)
    assert not count_traffic(kernel, *arguments, blocks=1).wasteful
