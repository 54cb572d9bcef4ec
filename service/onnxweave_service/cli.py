"""`onnxweave-service`. Each command imports what it needs: the server takes a second to load."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import onnxweave
from onnxweave_service import logs

_app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_DataDir = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="The folder for jobs, results and scratch files.",
        show_default="onnxweave-data",
    ),
]


@_app.callback()
def _commands() -> None:
    """The onnxweave job service: POST a model, download it fused."""


@_app.command()
def serve(
    host: Annotated[
        str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="The port. 0 picks a free one.", show_default="8000")
    ] = None,
    data_dir: _DataDir = None,
    allow_anonymous: Annotated[
        bool,
        typer.Option(
            "--allow-anonymous",
            help="Serve beyond loopback without tokens. Anyone who connects can use every job.",
        ),
    ] = False,
    worker: Annotated[
        bool | None, typer.Option(help="Run jobs in this process too.", show_default="--worker")
    ] = None,
) -> None:
    """Serve the API and the dashboard, and run jobs."""
    from onnxweave_service.settings import check_exposure, load_settings

    settings = load_settings(
        host=host,
        port=port,
        data_dir=data_dir,
        allow_anonymous=allow_anonymous or None,
        worker=worker,
    )
    check_exposure(settings)
    from onnxweave_service import server

    logs.configure(settings.log_format)
    server.serve(settings)


@_app.command()
def worker(data_dir: _DataDir = None) -> None:
    """Run jobs for a server that has the same job store and storage."""
    from onnxweave_service.settings import load_settings
    from onnxweave_service.worker.runner import work

    settings = load_settings(data_dir=data_dir)
    logs.configure(settings.log_format)
    work(settings)


@_app.command()
def submit(
    model: Annotated[
        str, typer.Argument(help="An ONNX file, a folder, a zip or a Hugging Face name.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="The file or folder to write.")
    ],
    url: Annotated[
        str, typer.Option(envvar="ONNXWEAVE_URL", help="The service's address.")
    ] = "http://127.0.0.1:8000",
    token: Annotated[
        str | None, typer.Option(envvar="ONNXWEAVE_TOKEN", help="One of its tokens, if it has any.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Also write the full report.")
    ] = None,
    inputs: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Sample inputs.")] = None,
    file_name: Annotated[
        list[str] | None, typer.Option(metavar="NAME.onnx", help="A graph to take from the folder.")
    ] = None,
    folder: Annotated[
        bool, typer.Option("--folder", help="Give back a zip's whole folder, not its model alone.")
    ] = False,
    dim: Annotated[
        list[str] | None, typer.Option(metavar="NAME=N[,N...]", help="Typical sizes.")
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="INPUT=1x128", help="A typical shape.")
    ] = None,
    static: Annotated[bool, typer.Option("--static", help="Freeze those sizes.")] = False,
    target: Annotated[str | None, typer.Option(metavar="NAME", help="A GPU, such as H100.")] = None,
    arch: Annotated[
        list[str] | None, typer.Option(metavar="sm_90", help="An architecture to build for.")
    ] = None,
    strategy: Annotated[str, typer.Option(help="How a group becomes one kernel.")] = "auto",
    matmul: Annotated[str, typer.Option(help="Whether products stay with cuBLAS.")] = "auto",
    precision: Annotated[
        str | None, typer.Option(metavar="fp16", help="Convert an fp32 model.")
    ] = None,
    tf32: Annotated[
        bool, typer.Option(help="Our matrix kernels use TF32 if the session does.")
    ] = True,
    tune_seconds: Annotated[
        float | None, typer.Option(metavar="N", help="With a GPU: how long to search.")
    ] = None,
    preemptible: Annotated[
        bool, typer.Option("--preemptible", help="Long kernels can give way to an urgent model.")
    ] = False,
    priority: Annotated[
        int, typer.Option(metavar="N", help="From -100 to 100. Higher runs first.")
    ] = 0,
    gpu: Annotated[bool, typer.Option("--gpu", help="Wait for a worker with a GPU.")] = False,
    reuse: Annotated[bool, typer.Option(help="Take an identical job's result.")] = True,
    option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Any other field of the form.")
    ] = None,
) -> None:
    """Send a model with its external data to a service, and download it fused."""
    from onnxweave_service.client import command, signals

    repeated = {"dim": dim, "shape": shape, "arch": arch}
    single: dict[str, object] = {
        "static": static,
        "target": target,
        "strategy": strategy,
        "matmul": matmul,
        "precision": precision,
        "tf32": tf32,
    }
    single |= {"tune_seconds": tune_seconds, "preemptible": preemptible}
    single |= {"priority": priority, "gpu": gpu, "reuse": reuse}
    options = [
        *((name, value) for name, values in repeated.items() for value in values or ()),
        *((name, str(value)) for name, value in single.items() if value is not None),
        *((name, value) for name, _, value in (each.partition("=") for each in option or ())),
    ]
    with signals.exiting_on_signals():
        command.submit(url, token, model, file_name or (), inputs, options, output, report, folder)


def main() -> None:
    try:
        _app(prog_name="onnxweave-service")
    except onnxweave.Error as error:
        print(f"error: {logs.printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, onnxweave.InvalidInput | onnxweave.Unsupported) else 1)
