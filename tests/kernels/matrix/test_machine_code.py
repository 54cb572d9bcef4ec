"""What can be seen of the kernels' speed without a GPU: their SASS, banks and sectors."""

from collections import Counter

import numpy as np
import pytest

from onnxweave.cuda import sass
from onnxweave.cuda.assemble import assemble
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.emulator.traffic import count_traffic
from onnxweave.kernels.matrix.tiles import ROW_TILES, TILES
from tests.kernels.matrix.helpers import Kernels, force_tile, graph
from tests.kernels.matrix.test_attention import attention, with_tile
from tests.kernels.matrix.test_products import gemm

CORES = {"fp32": {}, "tf32": {"tf32": True}, "fp16": {"kind": "float16"}}
# Every tile, and each core with both layouts. The largest tile is the likeliest to spill.
TILED = [(list(CORES)[(n + 1) % 3], tile, n % 2) for n, tile in enumerate(TILES)]
TILED += [
    ("fp16", TILES[2], 1),
    ("fp16", TILES[4], 1),
    ("fp32", TILES[9], 0),
    ("fp32", TILES[10], 1),
    *((core, tile, 0) for tile in ROW_TILES for core in ("fp16", "tf32")),
]
CONV = graph("x[1,16,16,16] w[64,16,3,3]", "y = Conv<pads = [1, 1, 1, 1]>(x, w)", y=4)
OTHERS = {
    "thin": (gemm(1, 64, 4096), "float", {"FFMA", "LDG"}),
    "thin, transposed": (gemm(1, 16, 32768, 0, 1), "float16", {"FFMA", "LDG"}),
    "attention": (attention(32, 128, 64, 64), "float", {"FFMA", "LDGSTS"}),
    "decoding": (attention(1, 256, 64, 64), "float16", {"FFMA", "LDG"}),
    "convolution": (CONV, "bfloat16", {"HMMA", "LDGSTS"}),
    "transposed store": (
        graph("a[64,256] b[256,64]", "p = MatMul(a, b)  y = Transpose(p)", y=2),
        "float16",
        {"HMMA", "LDGSTS"},
    ),
}


def in_loops(code):
    """The opcodes between each backward branch and its target."""
    for end, instruction in enumerate(code):
        if instruction.opcode == "BRA" and instruction.target is not None:
            yield Counter(one.opcode for one in code[instruction.target : end])


def hold(kernels, in_main_loop, arch):
    ((kernel, *arguments),), _ = kernels.calls(kernels.feeds({}))
    traffic = count_traffic(kernel, *arguments, blocks=1)
    assert any(line.space == "shared" for line in traffic.lines) and not traffic.bank_conflicts
    cubin = assemble(kernel.ptx, arch)
    assert cubin.resources[kernel.entry].spill_bytes == 0
    if not sass.is_available():
        pytest.skip("needs nvdisasm")
    assert any(
        loop.keys() >= in_main_loop for loop in in_loops(sass.disassemble(cubin, kernel.entry))
    )
    return traffic


@pytest.mark.parametrize(("core", "tile", "turned"), TILED)
def test_tiles(core, tile, turned, monkeypatch):
    force_tile(monkeypatch, tile)
    kernels = Kernels(gemm(tile.rows, tile.columns, 192, turned, turned), **CORES[core]).check()
    wanted = {"LDGSTS", "FFMA"} if core == "fp32" else {"LDGSTS", "HMMA", "LDSM"}
    assert not hold(kernels, wanted, "sm_90" if turned else "sm_80").wasteful


@pytest.mark.parametrize("tile", ROW_TILES)
@pytest.mark.parametrize("core", ["fp16", "tf32"])
@pytest.mark.parametrize("shape", [(101, 67, 333), (104, 136, 264)])
def test_row_tiles_at_ragged_edges_with_transposed_weights_and_results(
    shape, core, tile, monkeypatch
):
    force_tile(monkeypatch, tile)
    rows, columns, depth = shape
    body = "r = Relu(a)  p = Gemm<transB = 1>(r, b)  y = Transpose(p)"
    text = graph(f"a[{rows},{depth}] b[{columns},{depth}]", body, y=2)
    Kernels(text, **CORES[core]).check().check(tight=tile.within(48 << 10) != tile)


@pytest.mark.parametrize("name", OTHERS)
def test_other_kernels(name):
    text, kind, wanted = OTHERS[name]
    assert not hold(Kernels(text, kind), wanted, "sm_90").wasteful


@pytest.mark.parametrize("name", ["plain", "norm"])
def test_the_main_loop_has_no_more_instructions_than_the_model_of_time_counts(name, monkeypatch):
    if not sass.is_available():
        pytest.skip("needs nvdisasm")
    tile = next(tile for tile in TILES if tile.rows == tile.columns == 64)
    force_tile(monkeypatch, tile)
    body = (
        "n = LayerNormalization(a, ones)  y = MatMul(n, b)"
        if name == "norm"
        else "y = MatMul(a, b)"
    )

    def source(depth):
        text, weights = graph(f"a[128,{depth}] b[{depth},128]", body, y=2), {"ones": np.ones(depth)}
        return Kernels(text, "float16", opset=23, weights=weights).launches[0][0].sources[0]

    short, long = source(704), source(768)
    code = sass.disassemble(assemble(compile_ptx(long.text, long.arch), "sm_80"), "kernel")
    loops = filter(None, in_loops(code))
    rare = next(loops) if name == "norm" else Counter()  # For rows that are far from zero.
    counts = next(loops) - rare
    multiplied = 2 * 64 * (tile.area + 24 * tile.rows * (name == "norm"))
    assert long.work.issued - short.work.issued == multiplied * long.blocks
    charged = (long.work.ordinary - short.work.ordinary) // long.blocks
    assert "LDL" not in counts
    others = counts.total() - counts["HMMA"] - counts["LDSM"]
    assert counts["HMMA"] >= 16 and others <= charged / 256


@pytest.mark.parametrize(
    ("core", "size", "tile"),
    [
        ("fp16", 32, {"rows": 16, "keys": 128}),
        ("fp16", 64, {"rows": 128, "keys": 64, "stacks": 2, "threads": 128}),
        ("fp16", 80, {"rows": 64, "keys": 64, "parts": 2}),
        ("tf32", 64, {"rows": 64, "keys": 32}),
    ],
)
def test_attention_on_tensor_cores(core, size, tile, monkeypatch):
    text = attention(tile["rows"], 384, size, size)
    kernels = with_tile(Kernels(text, **CORES[core]), monkeypatch, **tile)
    assert not hold(kernels, {"HMMA", "LDGSTS", "LDSM", "LDG"}, "sm_80").wasteful


@pytest.mark.parametrize(("rows", "stacks"), [(128, 2), (32, 1)])
def test_attentions_loop_has_about_the_instructions_that_are_counted(rows, stacks, monkeypatch):
    if not sass.is_available():
        pytest.skip("needs nvdisasm")

    def source(keys):
        kernels = Kernels(attention(rows, keys, 64, 64), "float16")
        tile = {"rows": rows, "keys": 128 // stacks, "stacks": stacks}
        return with_tile(kernels, monkeypatch, **tile).launches[0][0].sources[0]

    short, long = source(512), source(512 + 128 // stacks)
    code = sass.disassemble(assemble(compile_ptx(long.text, long.arch), "sm_80"), "kernel")
    vote = next(n for n, one in enumerate(code) if one.opcode == "VOTE")
    rescaling = next(one.target - n for n, one in enumerate(code) if n > vote and one.target)
    counts = next(loop for loop in in_loops(code) if loop["HMMA"])
    assert long.work.issued - short.work.issued == 2 * rows * 128 // stacks * 128 * long.blocks
    slots = (long.work.ordinary - short.work.ordinary) / long.blocks / 256
    assert 0.75 * slots < counts.total() - counts["HMMA"] - rescaling <= slots
