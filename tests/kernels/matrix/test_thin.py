"""The thin kernel: its numbers, and what its speed rests on."""

import itertools

import numpy as np
import pytest

from onnxweave.cuda import sass
from onnxweave.cuda.assemble import assemble
from onnxweave.emulator.traffic import count_traffic
from onnxweave.kernels.matrix import ranking
from onnxweave.kernels.matrix.tiles import Problem, Streams
from onnxweave.kernels.matrix.work import Code
from onnxweave.kernels.settings import choices
from tests.helpers import normal
from tests.kernels.matrix.helpers import Kernels, graph

NORM = "a, , , sum = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, scale)"
GATE = "s = Sigmoid(gate)  act = Mul(gate, s)  y = Mul(act, up)"


def product(name, columns, depth, bits=0, block=32, zero=None, bias=False, turned=True):
    """The text of `name` = a @ weights, and those weights."""
    rng, w = np.random.default_rng(len(name)), f"{name}_w"
    if not bits:
        weights = normal(columns, depth, seed=len(name)) / depth**0.5
        text = f"{name} = com.microsoft.FusedMatMul<transB = {int(turned)}>(a, {w})"
        return text, {w: weights if turned else weights.T}
    blocks = -(-depth // block)
    weights = {
        w: rng.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        f"{name}_s": rng.uniform(-4, 4, (columns, blocks)) / 2**bits / depth**0.5,
    }
    if zero == "packed":
        weights[f"{name}_z"] = rng.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)
    elif zero == "float":
        weights[f"{name}_z"] = rng.uniform(0, 2**bits, (columns, blocks))
    inputs = [*weights]
    if bias:
        weights[f"{name}_b"] = normal(columns)
        inputs += [""] * (4 - len(inputs)) + [f"{name}_b"]
    form = f"K = {depth}, N = {columns}, bits = {bits}, block_size = {block}"
    return f"{name} = com.microsoft.MatMulNBits<{form}>(a, {', '.join(inputs)})", weights


def alone(columns, depth, kind="float16", rows=1, **form):
    text, weights = product("y", columns, depth, **form)
    return Kernels(graph(f"a[M,{depth}]", text, y=2), kind, {"M": rows}, weights=weights)


def gated(columns, depth, kind="float16", rows=1, **form):
    (gate, first), (up, second) = (product(n, columns, depth, **form) for n in ("gate", "up"))
    text = graph(f"x[1,M,{depth}] skip[1,M,{depth}]", f"{NORM}  {gate}  {up}  {GATE}", y=3, sum=3)
    weights = {**first, **second, "scale": normal(depth)}
    return Kernels(text, kind, {"M": rows}, weights=weights)


@pytest.mark.parametrize(
    ("columns", "depth", "form"),
    [
        (40, 576, {"bits": 4}),
        (19, 112, {"bits": 4, "block": 16, "zero": "packed", "bias": True}),
        (24, 640, {"bits": 4, "block": 128, "zero": "float", "kind": "float"}),
        (16, 328, {"bits": 4, "block": 256, "rows": 3}),
        (9, 35, {"bits": 4, "zero": "packed", "bias": True}),
        (24, 192, {"bits": 8, "block": 64, "zero": "packed", "kind": "bfloat16"}),
        (8, 8448, {"bits": 8, "block": 16}),
    ],
)
def test_quantised_weights(columns, depth, form):
    kernels = alone(columns, depth, **form).check().check(M=5)
    assert ("Codes<" in kernels.text) == (depth % 8 == 0)


def test_quantised_weights_in_the_tiled_and_the_general_kernel():
    alone(20, 96, bits=4, zero="packed").check(M=40).check(general=True)


@pytest.mark.parametrize(
    ("depth", "form"),
    [
        (576, {}),
        (200, {"turned": False, "rows": 3, "kind": "float"}),
        (256, {"bits": 4, "zero": "packed", "bias": True}),
        (1160, {"rows": 8, "kind": "bfloat16"}),
    ],
)
def test_norm_gate_and_up_are_one_kernel_for_any_rows(depth, form):
    kernels = gated(24, depth, **form).check().check(M=11).check(M=0)
    assert [part.partner is not None for part in kernels.site.region.parts] == [True, False]


@pytest.mark.parametrize(
    ("depth", "form"),
    [(1160, {}), (2080, {"bits": 4}), (272, {"bits": 8, "zero": "packed", "kind": "bfloat16"})],
)
def test_a_small_batch_reads_the_weights_once_on_tensor_cores(depth, form):
    kernels = gated(40, depth, **form).check(M=3)
    (kernel, *arguments), _ = kernels.calls(kernels.feeds({"M": 8}))[0]
    assert "mma.sync" in kernel.ptx and kernel.grid[0] <= 40 / 8
    assert assemble(kernel.ptx, "sm_80").resources[kernel.entry].spill_bytes == 0
    staging = [
        line for line in count_traffic(kernel, *arguments, blocks=1).lines if not line.stores
    ]
    assert all(line.used == line.needed for line in staging if line.space == "shared")


def test_the_general_kernel_takes_a_gate_too():
    gated(10, 48, bits=4).check(general=True)


def test_a_norm_of_a_norm_is_reduced_once_each():
    text, weights = product("y", 16, 256)
    inner = "skip = SimplifiedLayerNormalization(u, scale)"
    text = graph("x[1,1,256] u[1,1,256] scale[256]", f"{inner}  {NORM}  {text}", y=3)
    assert Kernels(text, weights=weights).check().text.count("across_row") == 2


def test_every_setting_of_a_quantised_gate():
    kernels = gated(70, 1024, bits=4)
    settings = [choice.setting for choice in choices(kernels.site.region)[0]]
    assert len(settings) > 3
    for setting in settings:
        kernels.tuned(setting).check()


def test_every_shape_has_a_tile_whose_warps_read_whole_lines():
    formats = [(2, 16, 8), (2, 4, 32), (2, 4, 16), (4, 8, 16), (4, 4, 32), (4, 32, 4), (2, 16, 1)]
    gpu = alone(8, 8).site.region.target.gpu
    for (item, bits, width), rows, depth, count, along in itertools.product(
        formats, (1, 3, 8), (1, 40, 576, 14336), (1, 2), (True, False)
    ):
        streams, problem = Streams(item, bits, width, along, count), Problem(1, rows, 4096, depth)
        if along or not streams.is_quantised:
            tiles = ranking.thin_choices(problem, streams, Code.plain(problem, item), False, gpu)
            reach = min(tile.slices for tile in tiles) * width
            assert not along or reach * bits >= 8 * 128 or reach >= min(depth, 32 * width)


def bytes_in_flight(code):
    """Of a thread's weights, while its block joins the norm's sums or the staged operand."""
    first, second, *_ = (n for n, instruction in enumerate(code) if instruction.opcode == "BAR")
    loads = [n for n in range(first) if "LDG.E.128 " in code[n].text]  # Others are .CONSTANT.
    awaited = (code[n].write_scoreboard in one.waits_for for n in loads for one in code[n:second])
    return 0 if any(awaited) else 16 * len(loads)


@pytest.mark.skipif(not sass.is_available(), reason="needs nvdisasm")
@pytest.mark.parametrize(
    ("make", "depth", "form", "arch"),
    [
        (gated, 2048, {}, "sm_90"),
        (gated, 4096, {"bits": 4, "zero": "packed"}, "sm_80"),
        (alone, 8192, {}, "sm_90"),
        (alone, 8192, {"bits": 4}, "sm_90"),
    ],
)
def test_the_weights_are_in_flight_before_the_norm(make, depth, form, arch):
    kernels = make(32, depth, **form).tuned({"thin_columns": 16, "filled": 0})
    (kernel, *arguments), *_ = kernels.calls(kernels.feeds(kernels.dims))[0]
    cubin = assemble(kernel.ptx, arch)
    code, resources = sass.disassemble(cubin, kernel.entry), cubin.resources[kernel.entry]
    assert bytes_in_flight(code) == (64 if "bits" in form else 128)
    assert resources.spill_bytes == 0 and resources.registers <= 128
    assert sum(one.opcode == "I2F" for one in code) <= 4  # For zero points, never for a code.
    traffic = count_traffic(kernel, *arguments, blocks=1)
    assert not traffic.bank_conflicts and not traffic.wasteful
