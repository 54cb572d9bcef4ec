"""All the commands of `onnxweave`."""

import sys
from typing import Annotated

import typer

import onnxweave
from onnxweave.cli import doctor, estimate, models, ptx, tuning
from onnxweave.cuda import ort_build

app = typer.Typer(
    help="Fuses the GPU kernels of ONNX models for ONNX Runtime's CUDA provider.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(models.app)
app.add_typer(estimate.app)
app.add_typer(doctor.app)
app.add_typer(ptx.app, name="ptx")
app.add_typer(tuning.app, name="tuning")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"onnxweave {onnxweave.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    if damage := ort_build.ort_damage():
        print(f"onnxweave: warning: {damage}", file=sys.stderr)
