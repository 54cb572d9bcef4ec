"""`GoPTX_link`, `GoPTX_merge` and `onnxweave ptx`."""

import io
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from onnxweave import Kernel, cli, emulate
from onnxweave.cli import goptx
from onnxweave.cuda.assemble import assemble
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.ptx import parse
from onnxweave.weaver import STRATEGIES

PROGRAMS = {"onnxweave": cli.main, "GoPTX_link": goptx.link_main, "GoPTX_merge": goptx.merge_main}
SOURCES = {
    "a.ptx": "__global__ void namea(int* a) { a[0] += 1; }",
    "b.ptx": "__global__ void nameb(float* b) { b[0] += 1; }",
    "two.ptx": """
        __global__ void add(int* x) { x[blockIdx.x * blockDim.x + threadIdx.x] += 5; }
        __global__ void grow(int* x) { x[threadIdx.y * blockDim.x + threadIdx.x] *= 3; }""",
}
MERGED = "_Z5nameaPi_sa__Z5namebPf_sb_merged"
SHAPE = "--grid 1 --block 1"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds `SOURCES`, and `c.ptx`, the first two linked."""

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", line.split())
        found = 0
        try:
            PROGRAMS[sys.argv[0]]()
        except SystemExit as end:
            found = end.code
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name, source in SOURCES.items():
        Path(name).write_text(compile_ptx(source))
    Path("c.ptx").write_text(run("GoPTX_link a.ptx b.ptx _sa _sb").out)
    return run


def test_goptx_documented_example(run):
    text = run("GoPTX_merge c.ptx $1_$2_merged namea nameb").out
    module = parse(text)
    assert list(module.entries) == ["_Z5nameaPi_sa", "_Z5namebPf_sb", MERGED]
    entry = module.entries[MERGED]
    assert [p.name for p in entry.parameters] == [
        "_Z5nameaPi_param_0_saf",
        "_Z5namebPf_param_0_sbs",
    ]
    both = ["ld.param", "cvta.to", "ld.global", "add", "st.global"]
    order = [step for step in both for _ in "ab"] + ["ret"]
    for instruction, step in zip(entry.instructions, order, strict=True):
        assert instruction.mnemonic.startswith(step)
    registers = [re.search(r"%\w+", repr(i))[0] for i in entry.instructions[:-1]]
    assert [re.sub(r"%\w+_|\d", "", name) for name in registers] == ["saf", "sbs"] * 5
    assert {"%r_saf1", "%rd_sbs1"} <= set(registers)
    assert MERGED in assemble(text, "sm_80").resources


@pytest.mark.parametrize("strategy", range(5))
def test_every_goptx_strategy_does_both_kernels_work(run, strategy):
    text = run(f"GoPTX_merge c.ptx both namea nameb {strategy}").out
    a, b = np.int32([1]), np.float32([5])
    emulate(Kernel(text, "both", block=(1, 1, 2 if strategy == 2 else 1)), a, b)
    assert (a[0], b[0]) == (2, 6)


def test_every_match_is_fused_with_every_match(run):
    entries = list(parse(run("GoPTX_merge c.ptx m$2$1 (name)[ab] Pf").out).entries)
    assert entries[2:] == ["m_Z5namebPf_sb_Z5nameaPi_sa", "m_Z5namebPf_sb_Z5namebPf_sb"]


@pytest.mark.parametrize("flag", ["-G", "-lineinfo"])
def test_modules_with_debug_information_merge_and_assemble(run, flag):
    Path("g.ptx").write_text(compile_ptx(SOURCES["two.ptx"], flags=[flag]))
    assert "both" in assemble(run("GoPTX_merge g.ptx both add grow").out, "sm_90").resources


def test_link_takes_many_files_and_standard_input(run, monkeypatch):
    saved = Path("b.ptx").read_text().replace("\n", "\r\n").encode("utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved)))
    assert run("onnxweave ptx link a.ptx - two.ptx -o all.ptx").out == ""
    assert len(assemble(Path("all.ptx").read_text(), "sm_90").resources) == 4
    linked = run("onnxweave ptx link a.ptx b.ptx --suffix _sa --suffix _sb").out
    assert linked == Path("c.ptx").read_text()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_merge_gives_a_kernel_and_its_launch(run, strategy):
    shapes = "--grid 3 --grid 1 --block 32 --block 16x4"
    line = f"onnxweave ptx merge two.ptx:add two.ptx:grow {shapes} --strategy {strategy}"
    result = json.loads(run(f"{line} --arch 8.0 --json").out)
    assert result["strategy"] == strategy or (strategy == "auto" and result["reason"])
    x, y = np.arange(96, dtype=np.int32), np.arange(64, dtype=np.int32)
    fields = (result[key] for key in ("ptx", "entry", "grid", "block", "shared_bytes"))
    emulate(Kernel(*fields), x, y)
    assert (x.tolist(), y.tolist()) == (list(range(5, 101)), list(range(0, 192, 3)))


def test_merge_chooses_for_the_arch_given(run):
    printed = run(f"onnxweave ptx merge a.ptx b.ptx {SHAPE} --arch sm_120 --json")
    assert "RTX-PRO-6000" in json.loads(printed.out)["reason"]


def test_the_view_puts_each_instruction_under_its_kernel(run):
    printed = run(f"onnxweave ptx merge a.ptx b.ptx {SHAPE} --strategy weave --view -o f.ptx")
    heading, *rows = ([cell.strip() for cell in r.split("|")] for r in printed.out.splitlines())
    assert heading == ["line", "(added)", "_Z5nameaPi", "_Z5namebPf"]
    lines = Path("f.ptx").read_text().splitlines()
    columns = {}
    for number, *cells in (row for row in rows if row[0]):
        (column,) = (index for index, cell in enumerate(cells) if cell)
        assert lines[int(number) - 1].strip().startswith(cells[column])
        columns[cells[column].split()[0]] = column
    assert (columns["add.s32"], columns["add.rn.f32"], columns["ret;"]) == (1, 2, 0)
    advice = "Launch fused with grid [1, 1, 1], block [1, 1, 1], shared_bytes 0."
    assert advice in printed.err and lines[-1] == f"// {advice}"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("GoPTX_link a.ptx a.ptx", "modules 1 and 2 both define _Z5nameaPi"),
        ("GoPTX_link a.ptx none.ptx", "cannot read none.ptx: No such file"),
        ("GoPTX_link a.ptx .", "cannot read .: Is a directory"),
        ("GoPTX_link a.ptx empty.ptx", "empty.ptx: it is empty"),
        ("GoPTX_link a.ptx bad.ptx", "bad.ptx: PTX line 2, column 9: unexpected '#'"),
        ("GoPTX_link a.ptx a.cubin", "a.cubin: it is a cubin"),
        ("GoPTX_merge c.ptx m namea namec", "no entry matches 'namec'; the entries: _Z5nameaPi_sa"),
        ("GoPTX_merge c.ptx m name( nameb", "'name(' is not a regular expression"),
        ("GoPTX_merge c.ptx m name nameb", "two fused entries would be named m"),
        ("GoPTX_merge c.ptx $1 namea nameb", "_Z5nameaPi_sa"),
        ("GoPTX_merge c.ptx a;b namea nameb", "'a;b' cannot be the name"),
        ("GoPTX_merge c.ptx m namea nameb 5", "unknown strategy 5"),
        ("onnxweave ptx link a.ptx b.ptx --suffix _a", "once for each of the 2 files"),
        ("onnxweave ptx link a.ptx b.ptx -o a.ptx", "would overwrite an input"),
        ("onnxweave ptx link a.ptx b.ptx -o no/c.ptx", "there is no folder no"),
        (f"onnxweave ptx merge a.ptx {SHAPE}", "at least two kernels"),
        (f"onnxweave ptx merge a.ptx two.ptx {SHAPE} -o f.ptx", "two.ptx has 2 entries: give"),
        (f"onnxweave ptx merge a.ptx two.ptx:sub {SHAPE}", "has no entries like 'sub'"),
        (f"onnxweave ptx merge a.ptx b.ptx {SHAPE} --strategy fast", "unknown strategy 'fast'"),
        (f"onnxweave ptx merge a.ptx b.ptx {SHAPE} --grid 1 --grid 2", "give --grid once, or"),
        ("onnxweave ptx merge a.ptx b.ptx --grid 1,024 --block 1", "'1,024' is not one to three"),
        ("onnxweave ptx merge a.ptx b.ptx --grid 1 --block 64x64", "more than 1024 threads"),
    ],
)
def test_a_wrong_call_gets_one_line_and_leaves_nothing(run, line, cause):
    Path("empty.ptx").touch()
    Path("bad.ptx").write_text(".version 8.0\n.target #")
    Path("a.cubin").write_bytes(b"\x7fELF")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    printed = run(line, status=2)
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert cause in printed.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_installed_programs_work_in_a_pipe(run):
    folder = Path(sys.executable).parent
    link = [folder / "GoPTX_link", "a.ptx", "b.ptx", "_sa", "_sb"]
    merge = [folder / "GoPTX_merge", "-", "$1_$2_merged", "namea", "nameb"]
    linked = subprocess.run(link, capture_output=True, check=True).stdout
    merged = subprocess.run(merge, input=linked, capture_output=True, check=True).stdout
    assert MERGED in parse(merged.decode()).entries
