"""`onnxweave ptx`: PTX in, PTX out."""

import json
import re
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from onnxweave.cli.side_by_side import side_by_side
from onnxweave.cli.terminal import console
from onnxweave.cuda.targets import check_arch
from onnxweave.errors import InvalidInput
from onnxweave.kernel import Kernel

app = typer.Typer(
    help="Link, fuse and rewrite kernels that are already PTX.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Write here, not to standard output."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_T = TypeVar("_T")


@app.command()
def link(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="PTX modules.")],
    suffix: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Added to each name in a file. Give one for each file."),
    ] = None,
    output: Output = None,
) -> None:
    """Make one module of several.

    Each .extern name is bound to the module that defines it.
    """
    from onnxweave.cli import ptx_files  # The parser is slow to load.
    from onnxweave.ptx import print_module
    from onnxweave.ptx.suffixes import link_with_suffixes

    if suffix and len(suffix) != len(files):
        raise InvalidInput(f"give --suffix once for each of the {len(files)} files, or not at all")
    ptx_files.check_output(output, files)
    modules = [ptx_files.load(name)[1] for name in files]
    ptx_files.write(print_module(link_with_suffixes(modules, suffix or [""] * len(files))), output)


@app.command()
def merge(
    kernels: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE[:ENTRY]...",
            help="A kernel. ENTRY is its name, or a part that only one name has.",
        ),
    ],
    grid: Annotated[
        list[str], typer.Option(metavar="8x2", help="The grid of all kernels, or of each in turn.")
    ],
    block: Annotated[list[str], typer.Option(metavar="256", help="The block, given likewise.")],
    shared: Annotated[
        list[int] | None,
        typer.Option(metavar="BYTES", help="Dynamic shared memory, given likewise."),
    ] = None,
    strategy: Annotated[
        str,
        typer.Option(
            metavar="auto|weave|partition|sequential|split|lockstep",
            help="How the kernels become one.",
        ),
    ] = "auto",
    arch: Annotated[
        str | None,
        typer.Option(
            metavar="sm_90",
            help="The GPU to schedule and choose for. Of a list, the oldest counts.",
        ),
    ] = None,
    name: Annotated[str, typer.Option(metavar="TEXT", help="The fused entry's name.")] = "fused",
    output: Output = None,
    view: Annotated[
        bool,
        typer.Option("--view", help="Show each instruction under the kernel that it came from."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Fuse independent kernels into one, which takes their arguments in turn.

    It also prints the strategy, the reason for it, and the fused kernel's launch shape.
    """
    from onnxweave import sizes, weaver
    from onnxweave.cli import ptx_files

    if len(kernels) < 2:
        raise InvalidInput("give at least two kernels, each as FILE or FILE:ENTRY")
    if view and as_json:
        raise InvalidInput("--view and --json both print to standard output: give one")
    arch = arch and check_arch(arch)
    ptx_files.check_output(output, (_split(kernel)[0] for kernel in kernels))
    members = [
        weaver.Member(k.ptx, k.entry, k.grid, k.block, k.shared_bytes)
        for k in _load(kernels, grid, block, shared or [0])
    ]
    fused = weaver.fuse(members, strategy.strip().lower(), name, arch)
    launch = {
        "grid": [sizes.evaluate(extent, {}) for extent in fused.grid],
        "block": [sizes.evaluate(extent, {}) for extent in fused.block],
        "shared_bytes": sizes.evaluate(fused.shared_bytes, {}),
    }
    advice = f"Launch {name} with " + ", ".join(f"{k} {v}" for k, v in launch.items())
    text = f"{fused.ptx}\n// {advice}.\n"
    if output or not (view or as_json):
        ptx_files.write(text, output)
    if as_json:
        result = {"entry": name, **launch, "strategy": fused.strategy, "reason": fused.reason}
        print(json.dumps(result if output else {**result, "ptx": text}, indent=1))
        return
    if view:
        screen, entries = console(), [member.entry for member in members]
        for row in side_by_side(fused.ptx, name, fused.origins, entries, screen.width):
            screen.print(row, soft_wrap=True)
    print(f"{fused.strategy}: {fused.reason}\n{advice}.", file=sys.stderr)


@app.command()
def preemptible(
    kernel: Annotated[
        str,
        typer.Argument(
            metavar="FILE[:ENTRY]",
            help="A kernel. ENTRY is its name, or a part that only one name has.",
        ),
    ],
    grid: Annotated[str, typer.Option(metavar="8x2", help="The kernel's own grid.")],
    block: Annotated[str, typer.Option(metavar="256", help="The kernel's own block.")],
    shared: Annotated[int, typer.Option(metavar="BYTES", help="Dynamic shared memory.")] = 0,
    blocks: Annotated[
        int | None, typer.Option(metavar="N", help="Persistent blocks. Default: all that fit.")
    ] = None,
    check_every: Annotated[
        int | None, typer.Option(metavar="L", help="Tasks between checks. Default: estimated.")
    ] = None,
    arch: Annotated[
        str | None, typer.Option(metavar="sm_90", help="The GPU to choose the defaults for.")
    ] = None,
    name: Annotated[
        str, typer.Option(metavar="TEXT", help="The new entry's name.")
    ] = "preemptible",
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Make a kernel that can be stopped and resumed. It also takes a state and a flag."""
    from onnxweave import sizes, weaver
    from onnxweave.cli import ptx_files
    from onnxweave.weaver.persistent import make_preemptible

    ptx_files.check_output(output, [_split(kernel)[0]])
    (k,) = _load([kernel], [grid], [block], [shared])
    member = weaver.Member(k.ptx, k.entry, k.grid, k.block, k.shared_bytes)
    made = make_preemptible(member, blocks, check_every, name, arch)
    launch = {
        "grid": [sizes.evaluate(extent, {}) for extent in made.fused.grid],
        "block": list(k.block),
        "shared_bytes": k.shared_bytes,
    }
    advice = f"Launch {name} with " + ", ".join(f"{key} {value}" for key, value in launch.items())
    text = f"{made.fused.ptx}\n// {advice}.\n"
    if output or not as_json:
        ptx_files.write(text, output)
    if as_json:
        facts = {"check_every": made.check_every, "reason": made.fused.reason}
        print(
            json.dumps(
                {"entry": name, **launch, **facts} | ({} if output else {"ptx": text}), indent=1
            )
        )
    else:
        print(f"{made.fused.reason}\n{advice}.", file=sys.stderr)


def _load(
    kernels: Sequence[str], grids: Sequence[str], blocks: Sequence[str], shared: Sequence[int]
) -> list[Kernel]:
    from onnxweave.cli import ptx_files

    launches = zip(
        _each("--grid", [_extents("--grid", grid) for grid in grids], len(kernels)),
        _each("--block", [_extents("--block", block) for block in blocks], len(kernels)),
        _each("--shared", shared, len(kernels)),
        strict=True,
    )
    load, loaded = cache(ptx_files.load), []
    for (file, wanted), launch in zip(map(_split, kernels), launches, strict=True):
        text, module = load(file)
        entries = module.entries
        found = [wanted] if wanted in entries else [name for name in entries if wanted in name]
        if len(found) != 1:
            problem = f"{len(found) or 'no'} entries" + (f" like {wanted!r}" if wanted else "")
            known = ptx_files.some_entries(module)
            raise InvalidInput(f"{file} has {problem}: give {file}:ENTRY; its entries: {known}")
        loaded.append(Kernel(text, found[0], *launch))
    return loaded


def _split(kernel: str) -> tuple[str, str]:
    file, colon, entry = kernel.rpartition(":")
    return (file, entry) if colon and not Path(kernel).exists() else (kernel, "")


def _each(option: str, values: Sequence[_T], count: int) -> Sequence[_T]:
    if len(values) not in (1, count):
        raise InvalidInput(f"give {option} once, or once for each of the {count} kernels")
    return values if len(values) == count else [values[0]] * count


def _extents(option: str, text: str) -> tuple[int, int, int]:
    parts = re.split(r"\s*[xX\u00d7*,]\s*", text.strip().strip("()[]").strip())
    if len(parts) > 3 or not all(re.fullmatch(r"0|[1-9][0-9]{0,9}", part) for part in parts):
        raise InvalidInput(f"{option} {text!r} is not one to three sizes, such as 256 or 16x16")
    x, y, z, *_ = *map(int, parts), 1, 1
    return x, y, z
