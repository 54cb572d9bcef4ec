"""The `estimate` command."""

import itertools
import json
from collections import defaultdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

import onnxweave
from onnxweave.cli.models import AsJson, Dim, FileName, Model, Shape
from onnxweave.cli.terminal import console
from onnxweave.cost.gpus import DEFAULT_TARGETS
from onnxweave.options import Options
from onnxweave.report.terminal import printable
from onnxweave.wording import counted

if TYPE_CHECKING:
    from onnxweave.forecast.estimate import Case, Estimate, Launch

app = typer.Typer()

_MOST_ROWS = 10
_MOST_INPUTS = 4


@app.command()
def estimate(
    model: Model,
    file_name: FileName = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"The GPU. Default: the local one, or else the {DEFAULT_TARGETS[0].name}.",
        ),
    ] = None,
    dim: Dim = None,
    shape: Shape = None,
    provider_option: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="An option of the CUDA provider: prefer_nhwc, fuse_conv_bias or use_tf32.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate how long a model, fused or not, takes on a GPU. Nothing is run."""
    options = Options.from_text(
        dim=dim or (), shape=shape or (), target=target, file_name=file_name
    )
    settings = (text.partition("=") for text in provider_option or ())
    provider = {key.strip(): value.strip() for key, _, value in settings}
    result = onnxweave.estimate(model, provider_options=provider, **vars(options))
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        _print(result, console())


def _print(result: "Estimate", screen: Console) -> None:
    lead = f"{_time(result['microseconds'])} on {result['target']}, estimated"
    screen.print(printable(f"{result['model']}: {lead}"), style="bold")
    for case in result["cases"]:
        screen.print(printable(_summary(case)))
    if result["launches"]:
        screen.print(_largest(result))
    for note in result["notes"]:
        screen.print(printable(f"Note: {note}"), style="yellow")


def _summary(case: "Case") -> str:
    shapes = case["shapes"]
    sizes = [f"{name} {shape}" for name, shape in itertools.islice(shapes.items(), _MOST_INPUTS)]
    where = ", ".join(sizes + ["..."] * (len(shapes) > _MOST_INPUTS)) or "any size"
    count = sum(not launch["on_cpu"] for launch in case["launches"])
    return (
        f"At {where}: {_time(case['microseconds'])} in {counted(count, 'launch')}."
        f" The hardware's limit is {_time(case['floor_microseconds'])}."
    )


def _largest(case: "Case") -> Table:
    """Launches that are alike, as those of a model's layers are, share a row."""
    alike: dict[tuple[str, str, float], list[Launch]] = defaultdict(list)
    for launch in case["launches"]:
        bound = "the CPU" if launch["on_cpu"] else launch["bound"]
        alike[launch["operator"], bound, launch["microseconds"]].append(launch)
    rows = sorted(alike.items(), key=lambda row: -row[0][2] * len(row[1]))
    titles = "Share", "Time", "Launches", "Operator", "Bound by", "First node"
    table = Table(*titles, box=box.SIMPLE_HEAD)
    for (operator, bound, each), launches in rows[:_MOST_ROWS]:
        total = each * len(launches)
        cells = f"{total / case['microseconds']:.0%}", _time(total), str(len(launches)), operator
        table.add_row(*map(printable, (*cells, bound, launches[0]["nodes"][-1])))
    if rest := sum(len(launches) for _, launches in rows[_MOST_ROWS:]):
        table.caption = f"and {rest} more with --json"
    return table


def _time(microseconds: float) -> str:
    if microseconds >= 1000:
        return f"{microseconds / 1000:,.2f} ms"
    return f"{microseconds:.{1 if microseconds >= 1 else 3}f} us"
