"""The commands that take an ONNX model."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import progress as bars

import onnxweave
from onnxweave.cli.terminal import console
from onnxweave.cli.tuning import TuningDb
from onnxweave.cost.gpus import DEFAULT_TARGETS
from onnxweave.cuda.targets import DEFAULT_ARCHITECTURES
from onnxweave.options import MATMUL_MODES, PRECISIONS, STRATEGIES, Options
from onnxweave.outputs import write_text
from onnxweave.progress import Progress
from onnxweave.report.schema import Report
from onnxweave.report.terminal import (
    print_bench,
    print_folder,
    print_report,
    print_verification,
    printable,
)

app = typer.Typer()

Model = Annotated[str, typer.Argument(help="An ONNX file, its folder, or a Hugging Face name.")]
FileName = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME.onnx", help="A graph to take from a folder. Default: the plain form of each."
    ),
]
Dim = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=N[,N...]",
        help="Typical sizes of a dimension, to plan and verify at. The model stays dynamic.",
    ),
]
Shape = Annotated[
    list[str] | None, typer.Option(metavar="INPUT=1x128", help="The typical shape of an input.")
]
Static = Annotated[bool, typer.Option("--static", help="Freeze the typical sizes into the model.")]
Samples = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE.npz",
        help="Real inputs, saved under their names by numpy.savez. Missing ones are generated.",
    ),
]
Arch = Annotated[
    list[str] | None,
    typer.Option(
        metavar="sm_90",
        help="An architecture to build for, or several with commas. Default: that of --target or"
        f" the local GPU, or else {', '.join(DEFAULT_ARCHITECTURES)}.",
    ),
]
TargetGpu = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The GPU to plan and build for. Default: the local one, or else a plan that is good"
        f" on {', '.join(gpu.name for gpu in DEFAULT_TARGETS)}.",
    ),
]
Dump = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write each stage's result there, as text.")
]
Strategy = Annotated[
    str, typer.Option(metavar="|".join(STRATEGIES), help="How independent kernels become one.")
]
Matmul = Annotated[
    str,
    typer.Option(
        metavar="|".join(MATMUL_MODES),
        help='"library" leaves MatMul, Gemm and Conv to cuBLAS and cuDNN, and "own" takes our'
        ' kernels. "auto" takes ours at the sizes where they are measured or estimated to win.',
    ),
]
Tf32 = Annotated[
    bool,
    typer.Option(help="Let our matrix kernels round fp32 to TF32 if the session's use_tf32 is on."),
]
Precision = Annotated[
    str | None,
    typer.Option(
        metavar="|".join(PRECISIONS),
        help="Convert an fp32 model. Its inputs and outputs keep their types.",
    ),
]
Preemptible = Annotated[
    bool, typer.Option("--preemptible", help="Let long kernels give way to an urgent model.")
]
TuneSeconds = Annotated[
    float,
    typer.Option(
        metavar="N", help="How long to search for faster kernels on a GPU. 0 measures nothing."
    ),
]
Fused = Annotated[str, typer.Argument(help="Its fused form.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@app.command()
def optimize(
    context: typer.Context,
    model: Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="The file or folder to write.")
    ],
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Also write the full report.")
    ] = None,
    file_name: FileName = None,
    dim: Dim = None,
    shape: Shape = None,
    static: Static = False,
    inputs: Samples = None,
    target: TargetGpu = None,
    arch: Arch = None,
    strategy: Strategy = "auto",
    matmul: Matmul = "auto",
    precision: Precision = None,
    tf32: Tf32 = True,
    preemptible: Preemptible = False,
    tune_seconds: TuneSeconds = Options.tune_seconds,
    tuning_db: TuningDb = None,
    dump: Dump = None,
) -> None:
    """Fuse a model, verify the result, and only then write it."""
    options, names = _options(context), file_name or ()
    source = onnxweave.fetch(model, names)
    if report:
        others = filter(None, [inputs, onnxweave.tuning.Database(tuning_db).path])
        onnxweave.check_outputs(source, output, report=report, others=others, file_name=names)
    with _progress_bar() as progress:
        result = onnxweave.optimize(source, output, progress=progress, **options)
    if report:
        write_text(report, json.dumps(result, indent=1) + "\n")
    print_report(result, console())
    if result["folder"]:
        print_folder(result, console())
    console().print(printable(f"Wrote {output}. {_how_to_run(result, str(output))}."))


@app.command()
def analyze(
    context: typer.Context,
    model: Model,
    as_json: AsJson = False,
    file_name: FileName = None,
    dim: Dim = None,
    shape: Shape = None,
    static: Static = False,
    inputs: Samples = None,
    target: TargetGpu = None,
    arch: Arch = None,
    strategy: Strategy = "auto",
    matmul: Matmul = "auto",
    precision: Precision = None,
    tf32: Tf32 = True,
    preemptible: Preemptible = False,
    tuning_db: TuningDb = None,
    dump: Dump = None,
) -> None:
    """Show what would be fused, and why the rest would not.

    No kernel is compiled or verified, so optimize may still drop a group that fails its check.
    """
    with _progress_bar() as progress:
        result = onnxweave.analyze(model, progress=progress, **_options(context))
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        print_report(result, console())


@app.command()
def verify(
    context: typer.Context,
    original: Model,
    fused: Fused,
    as_json: AsJson = False,
    file_name: FileName = None,
    dim: Dim = None,
    shape: Shape = None,
    inputs: Samples = None,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="fp16",
            help="Another tool converted the fused model. Our own conversion is recognised.",
        ),
    ] = None,
    tf32: Annotated[
        bool,
        typer.Option("--tf32", help="The fused model is of format 1, and was built with --tf32."),
    ] = False,
) -> None:
    """Check that a fused model computes what the original does.

    This runs the code that the fused model holds. Use it to try other sizes or inputs.
    """
    with _progress_bar() as progress:
        result = onnxweave.verify(original, fused, progress=progress, **_options(context))
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        print_verification(result, console())
    raise typer.Exit(0 if result["passed"] else 1)


@app.command()
def bench(
    context: typer.Context,
    original: Model,
    fused: Fused,
    as_json: AsJson = False,
    file_name: FileName = None,
    dim: Dim = None,
    shape: Shape = None,
    inputs: Samples = None,
    tf32: Annotated[
        bool, typer.Option(help="The CUDA provider's use_tf32, for both models.")
    ] = True,
) -> None:
    """Time a model and its fused form on the GPU, and with TensorRT if it is installed."""
    with _progress_bar() as progress:
        result = onnxweave.bench(original, fused, progress=progress, **_options(context))
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        print_bench(result, console())
    timed = {row["model"] for row in result["rows"] if row["runs"]}
    raise typer.Exit(0 if timed == {"original", "fused"} else 1)


def _how_to_run(report: Report, output: str) -> str:
    folder = report["folder"]
    if folder and folder["is_for_genai"]:
        return f"Run it with onnxruntime_genai.Model({output!r})"
    framework = "give your framework onnxweave.session_options()"
    if folder and folder["reports"]:
        return f"To run it, {framework}"
    return f"Run it with onnxweave.session({output!r})" + f", or {framework}" * bool(folder)


def _options(context: typer.Context) -> dict[str, Any]:
    names = ("dim", "shape", *(field.name for field in dataclasses.fields(Options)))
    given = {name: value for name in names if (value := context.params.get(name)) is not None}
    return vars(Options.from_text(**given))


@contextmanager
def _progress_bar() -> Iterator[Callable[[Progress], None]]:
    screen = console(stderr=True)
    columns = (
        bars.TextColumn("{task.description:9}"),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(
        *columns, console=screen, transient=True, disable=not screen.is_terminal
    ) as bar:
        task = bar.add_task("start", total=1)
        yield lambda progress: bar.update(
            task, description=progress.stage, completed=progress.fraction
        )
